"""How the collectives that one replica traces reach all the others.

In a global step that trains, a host speaks once. Its replicas meet in the graph: by NCCL for sums on GPUs, and
otherwise at their leader. Only the leader then calls Python, and only if there are other hosts.

In any other step, each replica calls Python for itself. Steps of the user's own may take different paths, and steps
that only evaluate may fail while training goes on. Only messages with labels can show the one and survive the other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.comm.by_host import ByHost
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import Counts
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.siblings import Siblings
from autodist_ray.runtime.sync.tf_collectives import TensorFlowCarrier
from autodist_ray.runtime.sync.weights import StepWeights

Tensors = Sequence[tf.Tensor]
Specs = Sequence[tf.TensorSpec]
Between = Callable[[Tensors], Pending]
"""Takes what a host has to say, and gives what all hosts have."""


@dataclass(frozen=True)
class Reach:
    """Its methods run while tracing."""

    rank: int
    size: int
    cpu: str
    hosts: Collectives
    """Among those who speak, in Python."""
    peers: Peers
    """On those collectives."""
    siblings: Siblings | None = None
    """None if this replica speaks for itself alone."""
    devices: TensorFlowCarrier | None = None
    """Sums floats where they are: among all replicas, or among this host's."""
    behind: Sequence[Sequence[int]] = ()
    """For each of those who speak, the ranks that it speaks for. Empty if each speaks for itself."""

    @property
    def speakers(self) -> Sequence[Sequence[int]]:
        return self.behind or [[rank] for rank in range(self.size)]

    @property
    def local(self) -> Sequence[int]:
        """The ranks for which one replica speaks."""
        return self.siblings.ranks if self.siblings else [self.rank]

    def through_leader(
        self,
        own: Tensors,
        specs: Specs,
        merge: Callable[[Sequence[Tensors]], Tensors],
        between: Between,
        results: Specs,
        finish: Callable[[Tensors], Tensors] = list,
    ) -> Pending:
        """The leader `merge`s its host's tensors, which fit the `specs`, and trades the result `between` hosts.

        All then get what `finish` makes of that, which fits the `results`.
        """
        siblings, (leader, *others) = self.siblings, self.local
        if siblings is None:
            return self._among_hosts(merge([own]), between).followed_by(finish)
        if self.rank != leader:
            siblings.send(self.rank, leader, own)
            return self._from_leader(siblings, results)

        def finish_on_host(tensors: Tensors) -> Tensors:
            with tf.device(self.cpu):
                return finish(tensors)

        with tf.device(self.cpu):
            merged = merge([own, *(siblings.receive(rank, leader, specs) for rank in others)])
        return self._among_hosts(merged, between).followed_by(finish_on_host, self._shared)

    def start_sum(self, flat: tf.Tensor, between: Between, keys: Callable[[], int]) -> Pending:
        """Of floats, whose shape is static. `keys` gives one for a TensorFlow collective, the same on all replicas."""
        spec = [tf.TensorSpec.from_tensor(flat)]
        if self.devices is None:
            return self.through_leader([flat], spec, added, between, spec)
        total = self.devices.total(flat, keys())
        if self.devices.size == self.size:
            return Pending(outputs=[total])
        assert self.siblings is not None
        if self.rank != self.local[0]:
            return self._from_leader(self.siblings, spec)
        return between([total]).followed_by(self._shared)

    def _among_hosts(self, tensors: Tensors, between: Between) -> Pending:
        return Pending(outputs=tensors) if len(self.local) == self.size else between(tensors)

    def _from_leader(self, siblings: Siblings, specs: Specs) -> Pending:
        return Pending().followed_by(lambda _: siblings.receive(self.local[0], self.rank, specs))

    def _shared(self, tensors: Tensors) -> Tensors:
        assert self.siblings is not None
        for rank in self.local[1:]:
            self.siblings.send(self.rank, rank, tensors)
        return tensors


def by_hosts(
    everyone: Collectives,
    by_host: ByHost,
    hosts: Sequence[Sequence[int]],
    cpu: str,
    siblings: Siblings | None,
    devices: TensorFlowCarrier | None,
) -> Reach:
    """For terms of one sum. `hosts` has the ranks of each."""
    leaders = by_host.leaders
    counts = StepWeights(leaders.rank, leaders.size)
    counts.set_all(Counts([1.0] * leaders.size))
    behind = hosts if leaders is not everyone else ()
    peers = Peers(leaders, counts, ByHost(leaders, [], behind))
    return Reach(everyone.rank, everyone.size, cpu, leaders, peers, siblings, devices, behind)


def added(by_replica: Sequence[Tensors]) -> Tensors:
    """Half-width floats are summed in float32."""

    def total(terms: Tensors) -> tf.Tensor:
        wide = tf.float32 if terms[0].dtype in (tf.float16, tf.bfloat16) else terms[0].dtype
        return tf.cast(tf.add_n([tf.cast(term, wide) for term in terms]), terms[0].dtype)

    return by_replica[0] if len(by_replica) == 1 else list(map(total, zip(*by_replica)))


def stacked(by_replica: Sequence[Tensors]) -> Tensors:
    """Along the first axis."""
    return by_replica[0] if len(by_replica) == 1 else [tf.concat(terms, 0) for terms in zip(*by_replica)]

"""Carries the collectives inside a step. Those that are ready together share one message."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Optional, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm import any_dtype
from autodist_ray.comm.collectives import Arrays
from autodist_ray.comm.means import Counts
from autodist_ray.comm.schedule import EARLY_BYTES, IN_PAIRS_BYTES, takes_one_round
from autodist_ray.comm.work import Work, ready
from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.exchanges import Collect, Request, SliceExchanges
from autodist_ray.compiler.partition.placements import Reduction
from autodist_ray.errors import TrainingError
from autodist_ray.runtime.steps import combining
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.reach import Reach, Tensors
from autodist_ray.runtime.sync.weights import StepWeights

Elsewhere = Callable[[Node, Sequence[tf.Tensor]], Optional["list[tf.Tensor]"]]
# Below the labels of optimizer calls.
_FIRST_LABEL = -2
# Of TensorFlow's collectives, for one trace. A trace that fails on one replica must not shift the keys of the next.
_KEYS = 1 << 14


class Messages:
    """The `Exchanges` of one trace. With no `reach`, the replica is by itself.

    If the step `trains`, its large sums are gradients, whoever applies them, and so each leaves as soon as the backward
    pass has made it. Other steps begin every message with a gather, in whose place a replica that has failed can give
    up.
    """

    def __init__(self, reach: Reach | None, elsewhere: Elsewhere, trains: bool = False) -> None:
        self.rank, self.size = (reach.rank, reach.size) if reach else (0, 1)
        self.slices: SliceExchanges | None = None
        self._reach, self._elsewhere, self._trains = reach, elsewhere, trains
        self._labels = itertools.count(_FIRST_LABEL, -1)
        first_key = reach.devices.take_keys(_KEYS) if reach and reach.devices else 0
        self._keys = iter(range(first_key, first_key + _KEYS))

    def elsewhere(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        return self._elsewhere(node, inputs)

    def has_data(self) -> tf.Tensor:
        return tf.constant(True)

    def exchange(self, requests: Sequence[Request]) -> list[tf.Tensor]:
        reach = self._reach
        if reach is None:
            return FakeExchanges(0, 1).exchange(requests)
        buckets = _buckets(requests) if self._trains else []
        terms = {at: requests[at].tensor for bucket in buckets for at in bucket}
        started = [
            self._start_sum(reach, [terms[at] for at in bucket], requests, bucket, is_large=True) for bucket in buckets
        ]
        on_devices = {
            at: _term_for_devices(reach, each) for at, each in enumerate(requests) if reach.devices and at not in terms
        }
        for dtype in (tf.float32, tf.float64):
            own = {at: term for at, term in on_devices.items() if term is not None and term.dtype == dtype}
            if own:
                buckets.append(list(own))
                started.append(self._start_sum(reach, list(own.values()), requests, list(own), is_large=False))
        summed = {at for bucket in buckets for at in bucket}
        if others := [at for at in range(len(requests)) if at not in summed]:
            buckets.insert(0, others)
            started.insert(0, self._start_message(reach, [requests[at] for at in others]))
        bridge.wait_together(started)
        results = {
            at: result for bucket, pending in zip(buckets, started) for at, result in zip(bucket, pending.outputs)
        }
        return [combining.for_rank(request, results[at], self.rank) for at, request in enumerate(requests)]

    def _start_sum(
        self, reach: Reach, terms: Tensors, requests: Sequence[Request], places: Sequence[int], is_large: bool
    ) -> Pending:
        """Of floats with static shapes, as one flat tensor."""
        label, shapes = next(self._labels), [requests[at].shape for at in places]

        def send(own: np.ndarray) -> Work[Arrays]:
            total = reach.hosts.all_reduce(own, Counts([1.0] * reach.hosts.size), label)
            return Work(lambda: [total.wait()])

        def between(own: Tensors) -> Pending:
            pending = Pending(send, own, [tf.TensorSpec.from_tensor(own[0])])
            return bridge.sent_early(pending, reach.cpu) if is_large else pending

        def apart(total: Tensors) -> Tensors:
            pieces = tf.split(total[0], [shape.num_elements() for shape in shapes])
            return [
                combining.of_total(requests[at], tf.reshape(x, shape)) for at, x, shape in zip(places, pieces, shapes)
            ]

        flat = tf.concat([tf.reshape(term, [shape.num_elements()]) for term, shape in zip(terms, shapes)], 0)
        return reach.start_sum(flat, between, self._keys.__next__).followed_by(apart)

    def _start_message(self, reach: Reach, requests: Sequence[Request]) -> Pending:
        """A host's message has its folded terms, and then each replica's tensors that are gathered."""
        folds = [at for at, request in enumerate(requests) if combining.reduction_of(request)]
        gathers = [at for at in range(len(requests)) if at not in folds]
        parts = [combining.own_part(requests[at], self.rank, self.size) for at in (*folds, *gathers)]
        specs = [spec for at in (*folds, *gathers) for spec in combining.part_specs(requests[at], self.size)]
        count, label = len(folds), next(self._labels)

        def merge(by_replica: Sequence[Tensors]) -> Tensors:
            totals = [combining.folded(requests[at], terms) for at, terms in zip(folds, zip(*by_replica))]
            return [*totals, *(each for own in by_replica for each in own[count:])]

        def between(own: Tensors) -> Pending:
            send = functools.partial(_trade, reach, self._trains, label, [_fold_of(requests[at]) for at in folds])
            dtypes = [each.dtype for each in (*own[:count], *specs[count:] * reach.size)]
            # Python would get a scalar string as bytes, so text has one more axis on its way.
            texts = [each[None] if each.dtype == tf.string else each for each in own]
            pending = Pending(send, texts, [tf.TensorSpec(None, dtype) for dtype in dtypes])
            return pending.followed_by(lambda came: [each[0] if each.dtype == tf.string else each for each in came])

        def finish(came: Tensors) -> Tensors:
            results, given = (
                dict(zip(folds, map(combining.of_total, map(requests.__getitem__, folds), came))),
                iter(came[count:]),
            )
            by_rank = [[list(itertools.islice(given, len(part))) for part in parts[count:]] for _ in range(reach.size)]
            results.update((at, combining.joined(requests[at], own)) for at, own in zip(gathers, zip(*by_rank)))
            return [results[at] for at in range(len(requests))]

        results = [combining.result_spec(request, self.size) for request in requests]
        return reach.through_leader([each for part in parts for each in part], specs, merge, between, results, finish)


class OwnMessages(Messages):
    """For a step of one replica's own code. No other replica shares its batch, so it is rank 0 of one.

    Only its `all_reduce` and `all_gather` reach the others.
    """

    def __init__(self, reach: Reach, weights: StepWeights, elsewhere: Elsewhere) -> None:
        super().__init__(reach, elsewhere)
        self.rank, self.size, self._weights = 0, 1, weights

    def has_data(self) -> tf.Tensor:
        return bridge.call(lambda: [np.array(self._weights.own > 0)], [], [tf.TensorSpec((), tf.bool)])[0]


def _buckets(requests: Sequence[Request]) -> list[list[int]]:
    """The places of the float32 sums, in groups that are worth a send, in the order in which they are made.

    It looks only at what is the same on every replica.
    """
    sizes = {
        at: request.shape.num_elements() * tf.float32.size
        for at, request in enumerate(requests)
        if request.how is Reduction.SUM and request.source and request.shape.is_fully_defined()
        if request.tensor.dtype == tf.float32
    }
    buckets: list[list[int]] = []
    small: list[int] = []
    for at in sorted(sizes, key=lambda at: getattr(requests[at].source, "origin", 0)):
        if sizes[at] > EARLY_BYTES:
            buckets.append([at])  # Joining it to others would copy it.
            continue
        small.append(at)
        if sum(sizes[each] for each in small) > EARLY_BYTES:
            buckets.append(small)
            small = []
    return buckets


def _term_for_devices(reach: Reach, request: Request) -> tf.Tensor | None:
    """None unless a sum of floats, with a static shape, can stand for the collective."""
    if not (request.tensor.dtype.is_floating and request.shape.is_fully_defined() and request.shape.num_elements()):
        return None
    if combining.reduction_of(request) is Reduction.SUM:
        return combining.folded(request, [request.tensor])
    # Between hosts, Python would send all those zeros too.
    is_everywhere = reach.devices is not None and reach.devices.size == reach.size
    term = combining.as_a_term(request) if request.how is Collect.ROWS and is_everywhere else None
    return None if term is None else tf.cast(term, tf.float32 if term.dtype.size < 4 else term.dtype)


def _fold_of(request: Request) -> tuple[np.ufunc, str]:
    reduction = combining.reduction_of(request)
    assert reduction is not None
    return combining.IN_NUMPY[reduction], combining.name_of(request)


def _trade(
    reach: Reach, in_pairs: bool, label: int, folds: Sequence[tuple[np.ufunc, str]], *arrays: np.ndarray
) -> Work[Arrays]:
    """Between those who speak, at each step. The first arrays are folded, and the rest gathered."""
    hosts, count = reach.hosts, len(folds)

    def merge(earlier: Arrays, later: Arrays) -> Arrays:
        for (_, name), first, second in zip(folds, earlier, later):
            if first.shape != second.shape:
                raise TrainingError(f"{combining.why_shapes_matter(name)} They are {first.shape} and {second.shape}.")
        with np.errstate(all="ignore"):
            totals = [np.asarray(fold(first, second)) for (fold, _), first, second in zip(folds, earlier, later)]
        return [*totals, *earlier[count:], *later[count:]]

    large = [at for at, (fold, _) in enumerate(folds) if fold is np.add and _needs_a_ring(arrays[at], hosts.size)]
    # Of a large sum, only the shape goes with the message. A ring of tensors that differ in size would never close.
    told = [np.empty((0, *own.shape), own.dtype) if at in large else own for at, own in enumerate(arrays[:count])]
    told += [part for own in arrays[count:] for part in any_dtype.encoded(own)]
    came = hosts.merged_in_pairs(told, merge, label).wait() if in_pairs else hosts.merged_at_once(told, merge, label)
    results = [*came[:count], *any_dtype.decoded(iter(came[count:]))]
    sums = {at: hosts.all_reduce(arrays[at].reshape(-1), Counts([1.0] * hosts.size), label) for at in large}
    for at, total in sums.items():
        results[at] = total.wait().reshape(arrays[at].shape)
    # What has come as it is may not be aligned.
    return ready([each if each.flags.writeable else np.array(each) for each in results])


def _needs_a_ring(values: np.ndarray, size: int) -> bool:
    return values.dtype.kind == "f" and values.nbytes > IN_PAIRS_BYTES and not takes_one_round(values.nbytes, size)

"""The collectives that lead to and from the replicas' slices of a variable. Everything here runs while tracing."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Arrays
from autodist_ray.comm.schedule import segment
from autodist_ray.comm.work import Work
from autodist_ray.compiler.sharding.ops import Cut
from autodist_ray.compiler.xla import names
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.reach import Reach, Specs, Tensors, added, stacked

# Below the labels of a step's other collectives.
_FIRST_LABEL = -1_000_000
_GATHER, _SCATTER, _ALL_TO_ALL = _KINDS = range(3)


def start_means(reach: Reach, label: int, whole: Tensors) -> Pending:
    """A reduce-scatter along the first axis. The outputs are this replica's slices of the means."""
    of_host = [_rows_of(each.shape[0], reach.local, reach.size) for each in whole]
    specs = [tf.TensorSpec([rows.stop - rows.start, *each.shape[1:]], each.dtype) for rows, each in zip(of_host, whole)]

    def between(terms: Tensors) -> Pending:
        send = functools.partial(reach.peers.slice_means, label)
        return bridge.sent_early_if_large(Pending(send, terms, specs), reach.cpu)

    def own_rows(means: Tensors) -> Tensors:
        own = [_rows_of(each.shape[0], [reach.rank], reach.size) for each in whole]
        return [mean[rows.start - host.start : rows.stop - host.start] for mean, rows, host in zip(means, own, of_host)]

    pending = reach.through_leader(whole, list(map(tf.TensorSpec.from_tensor, whole)), added, between, specs)
    return pending.followed_by(own_rows) if reach.siblings else pending


def start_joining(reach: Reach, label: int, slices: Tensors, specs: Specs, name: str | None = None) -> Pending:
    """An all-gather along the first axis. The outputs fit the `specs`. `name` is that of the op that sends."""
    of_any_rank = [tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) for spec in specs]

    def between(own: Tensors) -> Pending:
        for tensor, spec in zip(own, specs):
            rows = _rows_of(spec.shape[0], reach.local, reach.size)
            tensor.set_shape([rows.stop - rows.start, *spec.shape[1:]])
        # Slices differ in size, so the choice between sending early and late could differ too.
        send = functools.partial(reach.peers.joined_slices, label)
        return bridge.sent_early(Pending(send, own, specs), reach.cpu, name)

    return reach.through_leader(slices, of_any_rank, stacked, between, specs)


class SliceCollectives:
    """Implements `SliceExchanges`.

    Unless the step `trains`, each is one gather or all-to-all that is waited for at once, in whose place a replica that
    has failed can give up.
    """

    def __init__(self, reach: Reach, trains: bool, is_global: bool) -> None:
        self.size, self.is_global = reach.size, is_global
        self._reach, self._trains = reach, trains

    def own(self, length: int) -> slice:
        return segment(length, self._reach.rank, self.size)

    def begin_gather(self, own: tf.Tensor, cut: Cut) -> Callable[[], tf.Tensor]:
        def begin() -> Pending:
            given, shape = _swapped(tf.ensure_shape(own, cut.slice_shape), cut.axis), _swapped_shape(cut)
            spec = tf.TensorSpec(shape, own.dtype)
            return start_joining(self._reach, _label(cut.label, _GATHER), [given], [spec], names.SEND)

        started = begin() if self._trains else None
        return lambda: tf.ensure_shape(_swapped(_waited_for(started or begin())[0], cut.axis), cut.shape)

    def begin_scatter(self, term: tf.Tensor, cut: Cut) -> Callable[[], tf.Tensor]:
        if not self._trains:
            spans = [segment(cut.length, rank, self.size) for rank in range(self.size)]
            parts = tf.split(term, [span.stop - span.start for span in spans], cut.axis)
            return lambda: tf.add_n(self.all_to_all(parts, cut.label))
        started = start_means(self._reach, _label(cut.label, _SCATTER), [_swapped(term, cut.axis)])
        return lambda: _swapped(_waited_for(started)[0], cut.axis)

    def all_to_all(self, by_rank: Tensors, label: int) -> list[tf.Tensor]:
        reach, is_same = self._reach, all(each is by_rank[0] for each in by_rank)
        spec = tf.TensorSpec([None] * by_rank[0].shape.rank, by_rank[0].dtype)
        own = by_rank[:1] if is_same else by_rank
        # A host gets a tensor from each sender for each of its own replicas, or one for all of them.
        receivers = 1 if is_same else len(reach.local)
        results = [spec] * (self.size * receivers)

        def merge(by_replica: Sequence[Tensors]) -> Tensors:
            return [tensor for sent in by_replica for tensor in sent]

        def between(tensors: Tensors) -> Pending:
            return Pending(functools.partial(self._trade, _label(label, _ALL_TO_ALL), is_same), tensors, results)

        came = _waited_for(reach.through_leader(own, [spec] * len(own), merge, between, results))
        return list(came[0 if is_same else reach.local.index(reach.rank) :: receivers])

    def _trade(self, label: int, is_same: bool, *arrays: np.ndarray) -> Work[Arrays]:
        """At each step. The arrays are by sender, and then by receiver."""
        hosts, starts = self._reach.hosts, range(0, len(arrays), self.size)
        if is_same:
            came = hosts.all_gather(arrays, label)
        else:
            by_host = [[arrays[start + rank] for start in starts for rank in ranks] for ranks in self._reach.speakers]
            came = hosts.all_to_all(by_host, label)
        # What has come as it is may not be aligned.
        return Work(lambda: [each if each.flags.writeable else np.array(each) for sent in came.wait() for each in sent])


def _label(variable: int, kind: int) -> int:
    return _FIRST_LABEL - len(_KINDS) * variable - kind


def _waited_for(pending: Pending) -> Tensors:
    bridge.wait_together([pending])
    return pending.outputs


def _order(rank: int, axis: int) -> list[int]:
    order = list(range(rank))
    order[0], order[axis] = axis, 0
    return order


def _swapped(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Messages cut and join along the first axis."""
    return tf.transpose(tensor, _order(tensor.shape.rank, axis)) if axis else tensor


def _swapped_shape(cut: Cut) -> list[int]:
    return [cut.shape[axis] for axis in _order(len(cut.shape), cut.axis)]


def _rows_of(length: int, ranks: Sequence[int], size: int) -> slice:
    return slice(segment(length, ranks[0], size).start, segment(length, ranks[-1], size).stop)

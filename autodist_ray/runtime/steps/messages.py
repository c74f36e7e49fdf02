"""Carries the collectives inside a step. Those that are ready together share one message to each other replica."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Callable, NamedTuple, Optional, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm import any_dtype
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import Counts, total_of
from autodist_ray.comm.schedule import EARLY_BYTES, takes_one_round
from autodist_ray.comm.work import Work
from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.exchanges import Collect, Request
from autodist_ray.compiler.partition.placements import Reduction
from autodist_ray.errors import TrainingError
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.weights import StepWeights

Elsewhere = Callable[[Node, Sequence[tf.Tensor]], Optional["list[tf.Tensor]"]]
# Below the labels of optimizer calls.
_FIRST_LABEL = -2
_FOLDS = {Reduction.MAX: np.maximum, Reduction.MIN: np.minimum, Reduction.PRODUCT: np.multiply}


class _Item(NamedTuple):
    """What Python needs of a request."""

    name: str
    how: Reduction | Collect
    axis: int
    is_interleaved: bool
    """Then the lengths of its runs follow its tensor."""


class Messages:
    """The `Exchanges` of one trace. With no `collectives`, the replica is by itself.

    `cpu` is given for a step that trains. Its large sums are gradients, whoever applies them, and so each leaves as
    soon as the backward pass has made it. The other steps begin every message with a gather, in whose place a replica
    that has failed can give up.
    """

    def __init__(self, collectives: Collectives | None, elsewhere: Elsewhere, cpu: str | None = None) -> None:
        self.rank, self.size = (collectives.rank, collectives.size) if collectives else (0, 1)
        self._collectives, self._elsewhere, self._cpu = collectives, elsewhere, cpu
        self._labels = itertools.count(_FIRST_LABEL, -1)

    def elsewhere(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        return self._elsewhere(node, inputs)

    def has_data(self) -> tf.Tensor:
        return tf.constant(True)

    def exchange(self, requests: Sequence[Request]) -> list[tf.Tensor]:
        if self._collectives is None:
            return FakeExchanges(0, 1).exchange(requests)
        buckets = _buckets(requests) if self._cpu else []
        sent = [self._start_sum([requests[at] for at in bucket]) for bucket in buckets]
        summed = {at for bucket in buckets for at in bucket}
        others = [at for at in range(len(requests)) if at not in summed]
        results = dict(zip(others, self._in_one_message([requests[at] for at in others]))) if others else {}
        bridge.wait_together(sent)
        for bucket, pending in zip(buckets, sent):
            shapes = [requests[at].shape for at in bucket]
            pieces = tf.split(pending.outputs[0], [shape.num_elements() for shape in shapes])
            results.update(zip(bucket, map(tf.reshape, pieces, shapes)))
        return [results[at] for at in range(len(requests))]

    def _start_sum(self, requests: Sequence[Request]) -> bridge.Pending:
        assert self._collectives is not None and self._cpu is not None
        collectives, label, ones = self._collectives, next(self._labels), Counts([1.0] * self.size)

        def send(terms: np.ndarray) -> Work[Sequence[np.ndarray]]:
            total = collectives.all_reduce(terms, ones, label)
            return Work(lambda: [total.wait()])

        flat = tf.concat([tf.reshape(request.tensor, [-1]) for request in requests], 0)
        spec = tf.TensorSpec([sum(request.shape.num_elements() for request in requests)], flat.dtype)
        return bridge.sent_early(bridge.Pending(send, [tf.ensure_shape(flat, spec.shape)], [spec]), self._cpu)

    def _in_one_message(self, requests: Sequence[Request]) -> list[tf.Tensor]:
        assert self._collectives is not None
        items, inputs = [], []
        for request in requests:
            is_interleaved = len(request.runs) > 1 or any(tf.get_static_value(run[0]) != 1 for run in request.runs)
            name = request.source.name if request.source else "the batch"
            # Python would get a scalar string as bytes, so everything has one more axis on its way.
            is_text = request.tensor.dtype == tf.string
            items.append(_Item(name, request.how, request.axis + is_text, is_interleaved))
            inputs.append(request.tensor[None] if is_text else request.tensor)
            inputs += [tf.convert_to_tensor([run[:2] for run in request.runs], tf.int32)] if is_interleaved else []
        run = functools.partial(_exchange, self._collectives, next(self._labels), items)
        outputs = bridge.call(run, inputs, [tf.TensorSpec(None, request.tensor.dtype) for request in requests])
        results = [each[0] if each.dtype == tf.string else each for each in outputs]
        for result, request in zip(results, requests):
            result.set_shape(request.shape)
        return results


class OwnMessages(Messages):
    """For a step of one replica's own code. No other replica shares its batch, so it is rank 0 of one.

    Only its `all_reduce` and `all_gather` reach the others.
    """

    def __init__(self, collectives: Collectives, weights: StepWeights, elsewhere: Elsewhere) -> None:
        super().__init__(collectives, elsewhere)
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


def _exchange(collectives: Collectives, label: int, items: Sequence[_Item], *arrays: np.ndarray) -> list[np.ndarray]:
    given = iter(arrays)
    own = [list(itertools.islice(given, 1 + item.is_interleaved)) for item in items]
    large = [at for at, item in enumerate(items) if _needs_a_ring(item, own[at][0], collectives.size)]
    # Of a large sum, only the shape goes with the message. A ring of tensors that differ in size would never close.
    told = [[np.empty((0, *each[0].shape), each[0].dtype)] if at in large else each for at, each in enumerate(own)]
    sent = collectives.all_gather(
        [part for each in told for array in each for part in any_dtype.encoded(array)], label
    ).wait()
    by_rank = [any_dtype.decoded(iter(each)) for each in sent]
    results = [
        _combined(item, collectives.rank, [[next(parts) for _ in like] for parts in by_rank])
        for item, like in zip(items, told)
    ]
    ones = Counts([1.0] * collectives.size)
    sums = {at: collectives.all_reduce(own[at][0].reshape(-1), ones, label) for at in large}
    for at, total in sums.items():
        results[at] = total.wait().astype(own[at][0].dtype, copy=False).reshape(own[at][0].shape)
    return results


def _needs_a_ring(item: _Item, values: np.ndarray, size: int) -> bool:
    return item.how is Reduction.SUM and values.dtype.kind == "f" and not takes_one_round(values.nbytes, size)


def _combined(item: _Item, rank: int, by_rank: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    terms = [each[0] for each in by_rank]
    if item.how is Collect.FIRST:
        return np.array(terms[0])
    if item.how is Collect.SPAN:
        return np.array([sum(terms[:rank]), sum(terms)], np.int32)
    if item.how is Collect.ROWS:
        item = item._replace(axis=item.axis % terms[0].ndim)
        held = [each for each in by_rank if each[0].shape[item.axis]] or by_rank[:1]
        _check_alike(item, [each[0].shape[: item.axis] + each[0].shape[item.axis + 1 :] for each in held], terms)
        return _interleaved(held, item.axis) if item.is_interleaved else np.concatenate([x for (x,) in held], item.axis)
    _check_alike(item, [term.shape for term in terms], terms)
    if item.how is Collect.MOMENTS:
        return _pooled(terms)
    with np.errstate(all="ignore"):
        return total_of(terms) if item.how is Reduction.SUM else np.array(functools.reduce(_FOLDS[item.how], terms))


def _check_alike(item: _Item, shapes: Sequence[tuple[int, ...]], terms: Sequence[np.ndarray]) -> None:
    if len(set(shapes)) > 1:
        raise TrainingError(
            f"The step looks across the batch at {item.name}, but the replicas hold the shapes "
            f"{[term.shape for term in terms]} of it, which cannot be joined. Pad all batches to one shape."
        )


def _interleaved(held: Sequence[Sequence[np.ndarray]], axis: int) -> np.ndarray:
    """Each replica's slice, with the outer length and the chunk of each of its runs."""
    before, after = held[0][0].shape[:axis], held[0][0].shape[axis + 1 :]
    by_run = []
    for values, runs in held:
        pieces = np.split(values, np.cumsum(runs.prod(axis=1))[:-1], axis)
        by_run.append([piece.reshape(*before, *run, *after) for piece, run in zip(pieces, runs.tolist())])
    joined = [np.concatenate(pieces, axis + 1) for pieces in zip(*by_run)]
    return np.concatenate(
        [each.reshape(*before, math.prod(each.shape[axis : axis + 2]), *after) for each in joined], axis
    )


def _pooled(terms: Sequence[np.ndarray]) -> np.ndarray:
    """The variance of all is the mean of the replicas' variances, plus the variance of their means."""
    counts, means, variances = np.array([term for term in terms if term[0, 0]] or terms, np.float64).swapaxes(0, 1)
    count = counts.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = (counts * means).sum(axis=0) / count
        variance = (counts * (variances + (means - mean) ** 2)).sum(axis=0) / count
    return np.array([count, mean, variance], np.float32)

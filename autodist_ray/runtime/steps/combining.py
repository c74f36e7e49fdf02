"""Makes the result of a collective from the replicas' tensors, in TensorFlow's ops. It runs while tracing.

A sum, a maximum or a set of statistics is *folded*: a host folds its own replicas' terms, and the hosts fold theirs.
Rows are *gathered*: every replica's tensors travel as they are, and are joined at the end.
"""

from __future__ import annotations

import functools
from typing import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.partition.exchanges import Collect, Request
from autodist_ray.compiler.partition.placements import Reduction

Tensors = Sequence[tf.Tensor]
IN_NUMPY: Mapping[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.MAX: np.maximum,
    Reduction.MIN: np.minimum,
    Reduction.PRODUCT: np.multiply,
}
_IN_GRAPH: Mapping[Reduction, Callable[[Tensors], tf.Tensor]] = {
    Reduction.SUM: lambda terms: tf.add_n(list(terms)),
    Reduction.MAX: functools.partial(functools.reduce, tf.maximum),
    Reduction.MIN: functools.partial(functools.reduce, tf.minimum),
    Reduction.PRODUCT: functools.partial(functools.reduce, tf.multiply),
}


def reduction_of(request: Request) -> Reduction | None:
    """None if it is gathered."""
    if isinstance(request.how, Reduction):
        return request.how
    return Reduction.SUM if request.how in (Collect.MOMENTS, Collect.SPAN) else None


def name_of(request: Request) -> str:
    return request.source.name if request.source else "the batch"


def why_shapes_matter(name: str) -> str:
    return (
        f"The step looks across the batch at {name}, but the replicas hold different shapes of it, which cannot be "
        "joined. Pad all batches to one shape."
    )


def own_part(request: Request, rank: int, size: int) -> list[tf.Tensor]:
    """What one replica gives."""
    if request.how is Collect.SPAN:
        return [tf.one_hot(rank, size, dtype=tf.int32) * request.tensor]
    if _is_interleaved(request):
        return [request.tensor, tf.convert_to_tensor([run[:2] for run in request.runs], tf.int32)]
    return [request.tensor]


def part_specs(request: Request, size: int) -> list[tf.TensorSpec]:
    """That any replica's `own_part` fits."""
    if request.how is Collect.SPAN:
        return [tf.TensorSpec([size], tf.int32)]
    if reduction_of(request):
        return [tf.TensorSpec(request.shape, request.tensor.dtype)]
    return [
        tf.TensorSpec(None, request.tensor.dtype),
        *[tf.TensorSpec([len(request.runs), 2], tf.int32)] * _is_interleaved(request),
    ]


def folded(request: Request, terms: Tensors) -> tf.Tensor:
    """In a form that can be folded further, by `reduction_of` the request."""
    if request.how is Collect.MOMENTS:
        return _as_sums(tf.stack(terms))
    reduction, dtype = reduction_of(request), terms[0].dtype
    assert reduction is not None
    if dtype.size < 4:
        terms = [tf.cast(term, tf.float32 if dtype.is_floating else tf.int32) for term in terms]
    if len(terms) == 1:
        return terms[0]
    are_alike = request.how is Collect.SPAN or request.shape.is_fully_defined()
    with tf.control_dependencies([] if are_alike else [_check_alike(request, list(map(tf.shape, terms)))]):
        return _IN_GRAPH[reduction](terms)


def of_total(request: Request, total: tf.Tensor) -> tf.Tensor:
    """From all that was `folded`. It is the same for all replicas."""
    if request.how is not Collect.MOMENTS:
        return tf.cast(total, request.tensor.dtype)
    count, of_means, of_squares = tf.unstack(total, 3)
    mean = of_means / count
    return tf.cast(tf.stack([count, mean, tf.maximum(of_squares / count - tf.square(mean), 0)]), tf.float32)


def result_spec(request: Request, size: int) -> tf.TensorSpec:
    """Of what `of_total` or `joined` gives."""
    return tf.TensorSpec([size] if request.how is Collect.SPAN else request.shape, request.tensor.dtype)


def for_rank(request: Request, result: tf.Tensor, rank: int) -> tf.Tensor:
    if request.how is Collect.SPAN:
        return tf.stack([tf.reduce_sum(result[:rank]), tf.reduce_sum(result)])
    result.set_shape(request.shape)
    return result


def joined(request: Request, by_rank: Sequence[Tensors]) -> tf.Tensor:
    """From every replica's `own_part`."""
    terms = [part[0] for part in by_rank]
    if request.how is Collect.FIRST:
        return terms[0]
    if request.shape.is_fully_defined() and not _is_interleaved(request):
        return tf.concat(terms, request.axis)
    axis, shapes = request.axis % tf.rank(request.tensor), tf.stack(list(map(tf.shape, terms)))
    # A replica with no rows cannot know the other sizes, so it takes those of the longest.
    lengths, others = shapes[:, axis], tf.concat([shapes[:, :axis], shapes[:, axis + 1 :]], 1)
    usual = others[tf.argmax(lengths, output_type=tf.int32)]
    with tf.control_dependencies([_check_alike(request, tf.where(lengths[:, None] > 0, others, usual))]):
        before, after = usual[:axis], usual[axis:]

    def reshaped(values: tf.Tensor, *middle: tf.Tensor | int) -> tf.Tensor:
        return tf.reshape(values, tf.concat([before, tf.stack(middle), after], 0))

    terms = list(map(reshaped, terms, tf.unstack(lengths, len(terms))))
    if not _is_interleaved(request):
        return tf.concat(terms, axis)
    by_run = []
    for values, (_, runs) in zip(terms, by_rank):
        pieces = tf.split(values, tf.reduce_prod(runs, 1), axis, len(request.runs))
        by_run.append([reshaped(piece, runs[number, 0], runs[number, 1]) for number, piece in enumerate(pieces)])
    wholes = [tf.concat(pieces, axis + 1) for pieces in zip(*by_run)]
    return tf.concat([reshaped(each, tf.shape(each)[axis] * tf.shape(each)[axis + 1]) for each in wholes], axis)


def as_a_term(request: Request) -> tf.Tensor | None:
    """A replica's rows among zeros for the others', so that a sum joins them. None if their places are not static."""
    counts = [*request.starts, *(count for run in request.runs for count in run)]
    if not (request.runs and request.shape.is_fully_defined() and all(isinstance(count, int) for count in counts)):
        return None
    axis, shape = request.axis % request.shape.rank, request.shape.as_list()
    before, after, pieces = shape[:axis], shape[axis + 1 :], []
    own_pieces = tf.split(request.tensor, [outer * own for outer, own, _ in request.runs], axis)
    for piece, start, (outer, own, whole) in zip(own_pieces, request.starts, request.runs):
        margins = [[0, 0]] * (axis + 1) + [[start, whole - start - own]] + [[0, 0]] * len(after)
        padded = tf.pad(tf.reshape(piece, [*before, outer, own, *after]), margins)
        pieces.append(tf.reshape(padded, [*before, outer * whole, *after]))
    return tf.concat(pieces, axis)


def _is_interleaved(request: Request) -> bool:
    return len(request.runs) > 1 or any(tf.get_static_value(run[0]) != 1 for run in request.runs)


def _as_sums(statistics: tf.Tensor) -> tf.Tensor:
    """From each replica's count, mean and variance: the sums of 1, of x and of x squared.

    Taking the square of the mean from the last loses digits, which float64 has to spare.
    """
    counts, means, variances = tf.unstack(tf.cast(statistics, tf.float64), 3, 1)
    terms = tf.stack([tf.ones_like(means), means, variances + tf.square(means)])
    # A replica with no rows has no statistics.
    return tf.reduce_sum(tf.math.multiply_no_nan(terms, counts), 1)


def _check_alike(request: Request, shapes: Sequence[tf.Tensor] | tf.Tensor) -> tf.Operation:
    shapes = tf.convert_to_tensor(shapes)
    said = [why_shapes_matter(name_of(request)), shapes]
    return tf.raw_ops.Assert(condition=tf.reduce_all(shapes == shapes[:1]), data=said, summarize=100)

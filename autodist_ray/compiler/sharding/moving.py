"""Emits the products and lookups whose rows move to the slices of a weight. It runs while a function is traced.

A replica's rows may have any axes, and as many rows as it happens to hold. They travel *folded*: with all of those axes
as one, which comes first. Take `x @ w` on n replicas, where `w` is cut along the axis that is summed:

    each replica sends each other the columns of `x` that match the other's slice      all-to-all
    each multiplies the rows of all by its own slice
    each sends those terms back to where the rows came from, which adds them up        all-to-all

Cut along another axis, `x` goes whole to all, and the results are joined. The gradient of `w` needs the columns of `x`
and the whole of the result's gradient. The two other products have already fetched both.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.comm.schedule import segment
from autodist_ray.compiler.ir import Node, Tensor
from autodist_ray.compiler.partition.placements import Facts, Rows, are_alike
from autodist_ray.compiler.sharding.ops import Cut, Detail

if TYPE_CHECKING:
    from autodist_ray.compiler.partition.lower import Scope

_FOLDED = "Z"
"""The letter of the folded axis. Those of a `Detail` are small."""


class _Fetched(NamedTuple):
    values: tf.Tensor
    """The folded rows of all replicas, in rank order."""
    lengths: tf.Tensor
    """How many came from each."""


def has_rows_outside(facts: Facts, letters: str, others: str) -> bool:
    """Whether a factor is split along an axis whose letter is not among the `others`."""
    return isinstance(facts.placement, Rows) and letters[facts.placement.axis] not in others


def sums_over_rows(first: Facts, second: Facts, letters: tuple[str, str]) -> bool:
    """Whether two factors are split alike, along an axis that both have."""
    one, other = first.placement, second.placement
    if not (isinstance(one, Rows) and isinstance(other, Rows)):
        return False
    return letters[0][one.axis] == letters[1][other.axis] and are_alike(one, Rows(one.axis, other.layout))


def times_slice(scope: Scope, node: Node, rows: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    cut, (of_rows, of_weight), result = detail_of(node)
    outer = "".join(letter for letter in of_rows if letter not in of_weight)
    summed = "".join(letter for letter in of_rows if letter in of_weight)
    kept, letter = "".join(letter for letter in of_weight if letter not in of_rows), of_weight[cut.axis]
    fetched = _fetched(scope, node.inputs[0], rows, of_rows, outer, cut, letter if letter in summed else "")
    factors = [fetched.values, weight]
    # One process would add up half-width products in float32, and round once.
    factors = list(map(scope.widened, factors)) if letter in summed else factors
    made = tf.einsum(f"{_FOLDED}{summed},{of_weight}->{_FOLDED}{kept}", *factors)
    came = scope.slices.all_to_all(tf.split(made, fetched.lengths, num=scope.slices.size), cut.label)
    own = tf.add_n(came) if letter in summed else tf.concat(came, 1 + kept.index(letter))
    sizes = [
        *(_size(rows, of_rows.index(each)) for each in outer),
        *(cut.shape[of_weight.index(each)] for each in kept),
    ]
    return _transposed(tf.reshape(tf.cast(own, rows.dtype), sizes), outer + kept, result)


def slice_of_product(scope: Scope, node: Node, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The first factor has the axis that is cut."""
    cut, letters, result = detail_of(node)
    summed = "".join(letter for letter in letters[0] if letter not in result)
    columns = _fetched(scope, node.inputs[0], first, letters[0], summed, cut, result[cut.axis])
    whole = _fetched(scope, node.inputs[1], second, letters[1], summed, cut, "")
    kept = ["".join(letter for letter in own if letter in result) for own in letters]
    return tf.einsum(f"{_FOLDED}{kept[0]},{_FOLDED}{kept[1]}->{result}", columns.values, whole.values)


def look_up(scope: Scope, node: Node, table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Each id goes to the replica that stores its row. `table` is the slice, or its variable's handle."""
    cut, slices = detail_of(node).cut, scope.slices
    flat = tf.reshape(tf.cast(ids, tf.int64), [-1])
    is_wrong = (flat < 0) | (flat >= cut.length)
    said = [f"These indices are not in [0, {cut.length}):", tf.boolean_mask(flat, is_wrong)]
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=~tf.reduce_any(is_wrong), data=said, name=f"{node.name}_n{node.origin}")]
    ):
        flat = tf.identity(flat)
    starts = tf.constant([segment(cut.length, rank, slices.size).start for rank in range(slices.size)], tf.int64)
    holders = tf.searchsorted(starts, flat, "right") - 1
    asked = slices.all_to_all(tf.dynamic_partition(flat - tf.gather(starts, holders), holders, slices.size), cut.label)
    variable, wanted = (
        scope.propagation.step.variables.get(node.inputs[0]),
        tf.ensure_shape(tf.concat(asked, 0), [None]),
    )
    rows = (
        tf.raw_ops.GatherV2(params=table, indices=wanted, axis=0) if variable is None else variable.sparse_read(wanted)
    )
    came = slices.all_to_all(tf.split(rows, _lengths(asked), num=slices.size), cut.label)
    places = tf.concat(tf.dynamic_partition(tf.range(tf.size(flat)), holders, slices.size), 0)
    in_order = tf.gather(tf.concat(came, 0), tf.math.invert_permutation(places))
    return tf.reshape(in_order, [*(_size(ids, axis) for axis in range(ids.shape.rank)), *cut.shape[1:]])


def all_rows(scope: Scope, rows: tf.Tensor, cut: Cut) -> tf.Tensor:
    return tf.concat(scope.slices.all_to_all([rows] * scope.slices.size, cut.label), 0)


def slice_of_row_sums(scope: Scope, cut: Cut, values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """From the rows of all replicas. The op drops a negative id, and refuses one that is too large."""
    own = scope.slices.own(cut.length)
    is_elsewhere = (ids >= own.stop) & (ids < cut.length)
    return tf.math.unsorted_segment_sum(
        values, tf.where(is_elsewhere, -tf.ones_like(ids), ids - own.start), own.stop - own.start
    )


def own_part(scope: Scope, whole: tf.Tensor, axis: int, length: int) -> tf.Tensor:
    """A copy: a slice would share the memory of the whole, and so keep it."""
    own = scope.slices.own(length)
    return tf.raw_ops.GatherV2(params=whole, indices=tf.range(own.start, own.stop), axis=axis)


def detail_of(node: Node) -> Detail:
    assert node.detail is not None
    return node.detail


def _fetched(scope: Scope, tensor: Tensor, own: tf.Tensor, letters: str, outer: str, cut: Cut, letter: str) -> _Fetched:
    """Everyone's rows, with the `outer` axes folded. With a `letter`, only this replica's slice along that axis."""
    inner, size = "".join(each for each in letters if each not in outer), scope.slices.size

    def fetch() -> _Fetched:
        count = tf.reduce_prod(tf.stack([1, *(_size(own, letters.index(each)) for each in outer)]))
        sizes = [cut.length if each == letter else _size(own, letters.index(each)) for each in inner]
        folded = tf.reshape(_transposed(own, letters, outer + inner), [count, *sizes])
        spans = [segment(cut.length, rank, size) for rank in range(size)]
        lengths = [span.stop - span.start for span in spans]
        parts = tf.split(folded, lengths, 1 + inner.index(letter)) if letter else [folded] * size
        came = scope.slices.all_to_all(parts, cut.label)
        return _Fetched(tf.concat(came, 0), _lengths(came))

    # A gradient's product finds here what the forward and backward products have fetched.
    folding = tuple(map(letters.index, outer)), letters.index(letter) if letter else None
    return scope.once((tensor.number, "fetched", folding), fetch)


def _lengths(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.stack([tf.shape(each)[0] for each in tensors])


def _size(tensor: tf.Tensor, axis: int) -> int | tf.Tensor:
    static = tensor.shape[axis] if tensor.shape.rank else None
    return tf.shape(tensor)[axis] if static is None else static


def _transposed(tensor: tf.Tensor, letters: str, wanted: str) -> tf.Tensor:
    return tensor if letters == wanted else tf.transpose(tensor, list(map(letters.index, wanted)))

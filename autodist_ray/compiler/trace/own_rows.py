"""Functions that each replica runs on its own rows, and that the compiler does not look into."""

from __future__ import annotations

from typing import Callable, Hashable, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compiler.capture import OWN_ROWS_MARK
from autodist_ray.compiler.unrolled import row_taken

_CTC_INPUTS = ("logits", "labels", "label_length", "logit_length")


def handlers() -> dict[str, hooks.Handler]:
    """For the parts of Keras that work row by row in a way that no rule can follow."""
    return {"ctc_loss": _ctc_loss, "equalization": _equalized, "elastic": _elastic, "gather_gradient": _spread_back}


def opaque(
    function: Callable[..., list[tf.Tensor]], kind: str, by_rows: Sequence[tf.Tensor], weights: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The compiler's rule says what each `kind` returns."""
    named = lambda *tensors: function(*tensors)
    named.__name__ = f"{OWN_ROWS_MARK}_{len(by_rows)}_{kind}"
    specs = [tf.TensorSpec([None, *each.shape[1:]], each.dtype) for each in by_rows]
    specs += (tf.TensorSpec(each.shape, each.dtype) for each in weights)
    with hooks.handling({}):
        concrete = tf.function(named, autograph=False).get_concrete_function(*specs)
        types = [each.dtype for each in concrete.outputs]
        return tf.raw_ops.PartitionedCall(args=[*by_rows, *weights], Tout=types, f=concrete)


def _ctc_loss(original: Callable[..., tf.Tensor], *args: tf.Tensor, **named: tf.Tensor | int | bool) -> tf.Tensor:
    """`tf.nn.ctc_loss` as Keras calls it. Its loops have lost their shapes."""
    tensors = [named.get(name) for name in _CTC_INPUTS]
    settings = {name: value for name, value in named.items() if name not in _CTC_INPUTS}
    has_rows = all(isinstance(each, tf.Tensor) and each.shape.rank for each in tensors)
    is_plain = settings.get("logits_time_major") is False and all(isinstance(x, int) for x in settings.values())
    if args or not (has_rows and is_plain):
        return original(*args, **named)

    def with_slope(*given: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(given[0])
            losses = original(**dict(zip(_CTC_INPUTS, given)), **settings)
        return [losses, tape.gradient(losses, given[0])]

    @tf.custom_gradient
    def by_rows(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        losses, slope = opaque(with_slope, "loss", list(map(tf.stop_gradient, [logits, *tensors[1:]])), [])
        losses.set_shape(logits.shape[:1])
        slope.set_shape(logits.shape)
        return losses, lambda upstream: tf.convert_to_tensor(upstream)[:, None, None] * slope

    return by_rows(tensors[0])


def _equalized(original: Callable[..., tf.Tensor], layer: keras.Layer, images: tf.Tensor) -> tf.Tensor:
    """Adaptive equalization computes places in one flat table for all its images."""
    slopes = []

    def forward(given: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(given)
            results = original(layer, given)
        slopes.append(tape.gradient(results, given))
        return [results]

    if tf.is_symbolic_tensor(images) and images.shape.rank == 4:
        (results,) = opaque(forward, "", [tf.stop_gradient(images)], [])
        if slopes[0] is None:
            results.set_shape(images.shape)
            return results
    return original(layer, images)


def _elastic(original: Callable[..., tf.Tensor], *args: keras.Layer | tf.Tensor, **named: tf.Tensor) -> tf.Tensor:
    """It resamples one row after another in Python, and stacks them. Each is taken from one loop over all, instead."""
    loops: dict[Hashable, tf.Tensor] = {}

    def resampled(
        one: Callable[..., tf.Tensor], plane: tf.Tensor, coordinates: Sequence[tf.Tensor], **settings: float | str
    ) -> tf.Tensor:
        taken = [row for row in map(row_taken, [plane, *coordinates]) if row]
        # Where the number of rows is open, Keras has coordinates for one, and resamples only the first.
        if len(taken) <= len(coordinates) or len({(row.number, row.total) for row in taken}) > 1:
            return one(plane, coordinates, **settings)
        key = *(row.key for row in taken), *settings.items()
        if key not in loops:
            each_row = lambda given: tf.ensure_shape(one(given[0], given[1:], **settings), coordinates[0].shape)
            loops[key] = tf.map_fn(each_row, [row.of_all() for row in taken], fn_output_signature=plane.dtype)
            loops[key].set_shape([taken[0].total, *coordinates[0].shape])
        return loops[key][taken[0].number]

    with hooks.handling({**hooks.current(), "map_coordinates": resampled}):
        return original(*args, **named)


def _spread_back(
    original: Callable[..., tf.Tensor],
    shape: tf.Tensor,
    values: tf.Tensor,
    indices: tf.Tensor,
    batch_dims: int,
    length: tf.Tensor,
) -> tf.Tensor:
    """The gradient of picking one entry of each row, such as its class's. TensorFlow scatters into one flat table."""
    picks_one = indices.shape.rank is not None and indices.shape[batch_dims:].num_elements() == 1
    if not (batch_dims and picks_one and indices.shape.rank <= batch_dims + 1 and values.shape.rank):
        return original(shape, values, indices, batch_dims, length)
    picked = indices[..., None] if indices.shape.rank == batch_dims else indices
    is_picked = tf.equal(picked, tf.cast(tf.range(length), indices.dtype))
    return tf.where(
        is_picked[(..., *[None] * (values.shape.rank - batch_dims - 1))], values, tf.zeros((), values.dtype)
    )

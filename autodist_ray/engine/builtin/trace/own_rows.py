"""Functions that each replica runs on its own rows, and that the compiler does not look into."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.compiler.capture import OWN_ROWS_MARK
from autodist_ray.engine.builtin.compat import hooks

_CTC_INPUTS = ("logits", "labels", "label_length", "logit_length")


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


def ctc_loss(original: Callable[..., tf.Tensor], *args: tf.Tensor, **named: tf.Tensor | int | bool) -> tf.Tensor:
    """`tf.nn.ctc_loss` as Keras calls it. Its loops have lost their shapes, so no rule could follow the rows."""
    tensors = [named.get(name) for name in _CTC_INPUTS]
    settings = {name: value for name, value in named.items() if name not in _CTC_INPUTS}
    has_rows = all(isinstance(each, tf.Tensor) and each.shape.rank for each in tensors)
    is_plain = settings.get("logits_time_major") is False and all(isinstance(x, int) for x in settings.values())
    if args or not (has_rows and is_plain):
        return original(*args, **named)

    def with_slope(*given: tf.Tensor) -> list[tf.Tensor]:
        count = tf.shape(given[0])[0]
        padded = [tf.pad(each, [[0, 1 - tf.minimum(count, 1)], *[[0, 0]] * (each.shape.rank - 1)]) for each in given]
        padded = [tf.ensure_shape(each, like.shape) for each, like in zip(padded, given)]
        with tf.GradientTape() as tape:
            tape.watch(padded[0])
            losses = original(**dict(zip(_CTC_INPUTS, padded)), **settings)
        return [losses[:count], tape.gradient(losses, padded[0])[:count]]

    @tf.custom_gradient
    def by_rows(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        losses, slope = opaque(with_slope, "loss", list(map(tf.stop_gradient, [logits, *tensors[1:]])), [])
        losses.set_shape(logits.shape[:1])
        slope.set_shape(logits.shape)
        return losses, lambda upstream: tf.convert_to_tensor(upstream)[:, None, None] * slope

    return by_rows(tensors[0])

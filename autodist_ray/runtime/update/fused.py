"""Dense updates by TensorFlow's fused ops, where Keras makes up to a dozen passes over the variable.

Each is Keras's formula. Settings that an op would round too coarsely are left to Keras.
"""

from __future__ import annotations

import math
from typing import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.compat import keras_internals

Kernel = Callable[[tf.Variable, tf.Tensor, tf.Tensor], tf.Operation]
"""Takes the variable, the rate and the gradient."""
# The ops take 1 - beta after rounding beta, and Keras before. For Adam's 0.999, they differ by 1.3e-5.
_MAX_ERROR = 1e-6
_OPS = tf.raw_ops


def kernel_for(optimizer: keras.Optimizer, dtype: tf.DType) -> Kernel | None:
    """For one call of a stock optimizer. Get it in the graph that uses it."""
    make = _MAKERS.get(type(optimizer).update_step)
    settings = [getattr(optimizer, name, 0.0) for name in ("beta_1", "beta_2", "rho", "epsilon", "momentum")]
    if make is None or not all(isinstance(setting, (int, float)) for setting in settings):
        return None
    if make is _sgd and not optimizer.momentum:
        return _descend
    # For float64 variables, Keras still rounds some settings to float32.
    decays = settings[: 1 if make in (_adam, _adamax) else 3]
    return make(_Facts(optimizer)) if dtype == tf.float32 and all(map(_survives_rounding, decays)) else None


def is_one_op(optimizer: keras.Optimizer) -> bool:
    """Of an optimizer that has a kernel."""
    return _MAKERS[type(optimizer).update_step] is not _adam or _survives_rounding(optimizer.beta_2)


def _survives_rounding(decay: float) -> bool:
    return abs(float(np.float32(decay)) - decay) <= _MAX_ERROR * (1 - decay)


class _Facts:
    """An optimizer's settings and state, as the ops take them."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer

    def settings(self, **names: str) -> dict[str, tf.Tensor]:
        return {key: tf.constant(getattr(self.optimizer, name), tf.float32) for key, name in names.items()}

    def power(self, beta: tf.Tensor) -> tf.Tensor:
        return tf.pow(beta, tf.cast(self.optimizer.iterations + 1, tf.float32))

    def kernel(self, op: Callable[..., tf.Operation], slots: Mapping[str, str], **fixed: tf.Tensor | bool) -> Kernel:
        def update(variable: tf.Variable, rate: tf.Tensor, gradient: tf.Tensor) -> tf.Operation:
            state = {key: keras_internals.slot(self.optimizer, kind, variable).handle for key, kind in slots.items()}
            return op(var=variable.handle, lr=rate, grad=gradient, **state, **fixed)

        return update


def _descend(variable: tf.Variable, rate: tf.Tensor, gradient: tf.Tensor) -> tf.Operation:
    if variable.dtype not in (tf.float32, tf.float64):
        return variable.assign_sub(rate * gradient)
    return _OPS.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)


def _sgd(facts: _Facts) -> Kernel:
    settings = {"use_nesterov": bool(facts.optimizer.nesterov), **facts.settings(momentum="momentum")}
    return facts.kernel(_OPS.ResourceApplyKerasMomentum, {"accum": "sgd momentum"}, **settings)


def adam_op(optimizer: keras.Optimizer, decay: tf.Tensor | None = None) -> Kernel:
    """`decay` replaces `beta_2`, but not in the bias correction."""
    facts = _Facts(optimizer)
    settings = facts.settings(beta1="beta_1", beta2="beta_2", epsilon="epsilon")
    settings.update(beta1_power=facts.power(settings["beta1"]), beta2_power=facts.power(settings["beta2"]))
    op, slots = _OPS.ResourceApplyAdam, {"m": "momentum", "v": "velocity"}
    if optimizer.amsgrad:
        op, slots["vhat"] = _OPS.ResourceApplyAdamWithAmsgrad, "largest velocity"
    return facts.kernel(op, slots, **{**settings, **({} if decay is None else {"beta2": decay})})


def _adam(facts: _Facts) -> Kernel:
    optimizer = facts.optimizer
    if is_one_op(optimizer):
        return adam_op(optimizer)
    # With a decay of 1, the op leaves the velocity as it finds it.
    rest = adam_op(optimizer, tf.constant(1.0))
    weight = tf.constant(optimizer.beta_2 - 1, tf.float32)

    def update(variable: tf.Variable, rate: tf.Tensor, gradient: tf.Tensor) -> tf.Operation:
        velocity = keras_internals.slot(optimizer, "velocity", variable).handle
        change = _OPS.Sub(x=_OPS.Square(x=gradient), y=_OPS.ReadVariableOp(resource=velocity, dtype=tf.float32))
        _OPS.ResourceApplyGradientDescent(var=velocity, alpha=weight, delta=change)
        return rest(variable, rate, gradient)

    return update


def _adamax(facts: _Facts) -> Kernel:
    settings = facts.settings(beta1="beta_1", beta2="beta_2", epsilon="epsilon")
    slots = {"m": "adamax momentum", "v": "adamax norm"}
    return facts.kernel(_OPS.ResourceApplyAdaMax, slots, beta1_power=facts.power(settings["beta1"]), **settings)


def _adadelta(facts: _Facts) -> Kernel:
    slots = {"accum": "mean squares", "accum_update": "mean squared changes"}
    return facts.kernel(_OPS.ResourceApplyAdadelta, slots, **facts.settings(rho="rho", epsilon="epsilon"))


def _adagrad(facts: _Facts) -> Kernel | None:
    """The op adds epsilon after the root, and Keras before. Beside sums that start well above it, either is lost."""
    epsilon, least = facts.optimizer.epsilon, facts.optimizer.initial_accumulator_value
    if not epsilon < 2 * least * _MAX_ERROR:
        return None
    outside = tf.constant(epsilon / (2 * math.sqrt(least)), tf.float32)
    return facts.kernel(_OPS.ResourceApplyAdagradV2, {"accum": "sums"}, epsilon=outside)


def _rmsprop(facts: _Facts) -> Kernel | None:
    """The ops need a momentum to write to."""
    if not facts.optimizer.momentum > 0:
        return None
    settings = facts.settings(rho="rho", momentum="momentum", epsilon="epsilon")
    slots = {"ms": "velocity", "mom": "momentum"}
    if facts.optimizer.centered:
        return facts.kernel(_OPS.ResourceApplyCenteredRMSProp, {**slots, "mg": "mean gradient"}, **settings)
    return facts.kernel(_OPS.ResourceApplyRMSProp, slots, **settings)


_MAKERS: Mapping[Callable[..., None], Callable[[_Facts], Kernel | None]] = {
    keras.optimizers.SGD.update_step: _sgd,
    keras.optimizers.Adam.update_step: _adam,
    keras.optimizers.Adamax.update_step: _adamax,
    keras.optimizers.Adadelta.update_step: _adadelta,
    keras.optimizers.Adagrad.update_step: _adagrad,
    keras.optimizers.RMSprop.update_step: _rmsprop,
}

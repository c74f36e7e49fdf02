"""What stands in for Keras's loops, their step functions and their iterator while a block is open."""

from __future__ import annotations

import functools
import inspect
from typing import Callable, Iterable

import keras
import tensorflow as tf

from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.keras_internals import counter, inner
from autodist_ray.compat.keras_loops import has_own_strategy
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compiler.ir import Nest
from autodist_ray.driver.distribute import blocks
from autodist_ray.driver.distribute import call as calls
from autodist_ray.driver.distribute.call import KerasCall
from autodist_ray.driver.fit.batch_hooks import Callbacks
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.messages import Phase


def _patched(event: str, original: Handler) -> Handler:
    if event == "iterator":
        return functools.partial(_iterator, original)
    phase, _, kind = event.partition("_")
    return {"": _loop, "function": _maker, "on_batch": _on_batch}[kind](original, Phase(phase))


applied = PatchSet("distribute", _patched).applied


def _loop(original: Handler, phase: Phase) -> Handler:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def loop(model: keras.Model, *args: Nest, **kwargs: Nest) -> Nest:
        callbacks, call = signature.bind(model, *args, **kwargs).arguments.get("callbacks"), calls.current()
        run = functools.partial(original, model, *args, **kwargs)
        if call and call.model is model and phase is Phase.TEST and isinstance(callbacks, keras.callbacks.CallbackList):
            return call.as_validation(run)
        return _call(run, model, phase, callbacks, in_loop=False)

    return loop


def _on_batch(original: Handler, phase: Phase) -> Handler:
    @functools.wraps(original)
    def on_batch(model: keras.Model, *args: Nest, **kwargs: Nest) -> Nest:
        return _call(functools.partial(original, model, *args, **kwargs), model, phase, None, in_loop=True)

    return on_batch


def _call(run: Callable[[], Nest], model: keras.Model, phase: Phase, callbacks: Callbacks, in_loop: bool) -> Nest:
    block = blocks.current()
    # A layer may call `predict_on_batch` while it is being traced.
    if block and tf.executing_eagerly():
        why = _why_it_stays(model, phase, in_loop)
        if not why:
            with blocks.BriefErrors(), blocks.claimed(block) as is_ours:
                if is_ours:
                    with KerasCall(block, model, phase, callbacks, in_loop):
                        return run()
            why = "another thread in a call" if phase is Phase.TRAIN else None
        if why:
            block.notices.stays(f"With {why}, the model {model.name} runs on the driver alone.", phase is Phase.TRAIN)
    counted = block.tally if block and phase is Phase.TRAIN and tf.executing_eagerly() else None
    before = _steps_of(model) if counted else 0
    try:
        with blocks.on_driver():
            return run()
    finally:
        if counted:
            counted.steps_on_driver += max(_steps_of(model) - before, 0)


def _steps_of(model: keras.Model) -> int:
    """A model that keeps its optimizers to itself, as a GAN may, shows none."""
    optimizer = getattr(model, "optimizer", None)
    return int(counter(inner(optimizer))) if isinstance(optimizer, keras.Optimizer) else 0


def _why_it_stays(model: keras.Model, phase: Phase, in_loop: bool) -> str | None:
    if has_own_strategy(model):
        raise UnsupportedError(
            f"{model.name} was made or is used in the scope of a tf.distribute strategy that distribute() does not "
            "stand in for. Remove that scope, or if it is a mirrored strategy, make it inside the block."
        )
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return "run_eagerly=True"
    outer = calls.current()
    if outer and phase is Phase.TRAIN and (outer.is_recorded or not in_loop):
        return "its training started by a callback"
    makers = {f"make_{each.function}" for each in (phase, Phase.TEST if phase is Phase.TRAIN else phase)}
    own = [name for name in sorted(makers) if getattr(type(model), name) is not getattr(keras.Model, name)]
    return f"its own {own[0]}" if own else None


def _maker(original: Handler, phase: Phase) -> Handler:
    @functools.wraps(original)
    def make(model: keras.Model, *args: bool, **kwargs: bool) -> Nest:
        before = getattr(model, phase.function)
        made, call = original(model, *args, **kwargs), calls.current()
        if call and call.model is model and blocks.current():
            call.wrap(phase, is_new=getattr(model, phase.function) is not before)
        return made

    return make


def _iterator(original: Handler, **arguments: Nest) -> Iterable[Nest]:
    call = calls.current()
    return call.iterator(**arguments) if call and blocks.current() else original(**arguments)

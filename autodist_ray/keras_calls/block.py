"""`distribute()`, and the patches to Keras that last as long as its block."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any, Callable, Iterator
from unittest import mock

import keras
import tensorflow as tf

from autodist_ray.engine.builtin.compat.keras_compile import noting_auto
from autodist_ray.engine.builtin.compat.keras_loops import (
    EPOCH_ITERATOR,
    LOOPS,
    TRAINER,
    has_own_strategy,
    loop_replaced,
)
from autodist_ray.errors import AutodistRayError, ConfigError, UnsupportedError
from autodist_ray.fit.hooks import Phase
from autodist_ray.keras_calls.call import Call
from autodist_ray.keras_calls.programs import Programs

_METHODS = {"fit": Phase.TRAIN, "evaluate": Phase.TEST, "predict": Phase.PREDICT}
_blocks: list[Programs] = []
"""Those that are open, on any thread."""
_patches, _patching = contextlib.ExitStack(), threading.Lock()


class _Thread(threading.local):
    call: Call | None = None
    """The call that is on the cluster, if this thread made it."""
    is_on_driver = False
    """In a call that is left to Keras."""

    def __init__(self) -> None:
        self.blocks: list[Programs] = []

    @property
    def block(self) -> Programs | None:
        """A thread that has opened none works in the latest."""
        return next(reversed(self.blocks or _blocks[:]), None)


_thread = _Thread()


class Distribution:
    """What `distribute()` yields."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def explain(self) -> str:
        """As `TFTrainer.explain`, for the model that trained last. It still answers after the block."""
        return self._programs.explain()


@contextlib.contextmanager
def distribute(
    strategy_builder: object = None,
    *,
    scaling_config: object = None,
    failure_config: object = None,
    batch_statistics: str = "global",
) -> Iterator[Distribution]:
    """Inside the block, Keras's `fit`, `evaluate` and `predict` run on the cluster. docs/keras.md has the rules.

    The arguments are `TFTrainer`'s. The first call takes the hosts, and leaving the block frees them.
    """
    if keras.backend.backend() != "tensorflow":
        raise ConfigError(
            f"distribute() needs Keras's TensorFlow backend, but KERAS_BACKEND is {keras.backend.backend()}."
        )
    programs = Programs(strategy_builder, scaling_config, failure_config, batch_statistics)
    if _thread.blocks and _thread.call is None:
        _thread.blocks[-1].close()  # The inner block may need its hosts.
    with contextlib.closing(programs), _opened(programs):
        yield Distribution(programs)


@contextlib.contextmanager
def _opened(programs: Programs) -> Iterator[None]:
    own = _thread.blocks
    with _patching:
        if not _blocks:
            _patch(_patches)
        _blocks.append(programs)
    own.append(programs)
    try:
        yield
    finally:
        own.remove(programs)
        # A call of another thread's may be running in this block, and needs the patches to its end.
        with programs.in_use, _patching:
            _blocks.remove(programs)
            if not _blocks:
                _patches.close()


def _patch(stack: contextlib.ExitStack) -> None:
    def replace(owner: object, name: str, make: Callable[..., object], *arguments: object) -> None:
        stack.enter_context(mock.patch.object(owner, name, make(getattr(owner, name), *arguments)))

    stack.enter_context(noting_auto())
    for name, phase in _METHODS.items():
        stack.enter_context(loop_replaced(name, functools.partial(_loop, phase=phase)))
        replace(TRAINER, f"make_{phase.function}", _maker, phase)
    replace(LOOPS, EPOCH_ITERATOR, _iterator)


def _loop(original: Callable[..., object], phase: Phase) -> Callable[..., object]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def loop(model: keras.Model, *args: object, **kwargs: object) -> object:
        callbacks, call = signature.bind(model, *args, **kwargs).arguments.get("callbacks"), _thread.call
        run = functools.partial(original, model, *args, **kwargs)
        if call and call.model is model and phase is Phase.TEST and isinstance(callbacks, keras.callbacks.CallbackList):
            return _as_validation(call, run)
        block = None if _thread.is_on_driver else _thread.block
        if not block or _stays_here(block, model, phase) or call or not block.in_use.acquire(blocking=False):
            return _on_driver(run)
        try:
            block.connect()
            with Call(block, model, phase, callbacks) as _thread.call:
                return run()
        except AutodistRayError as error:
            # Its text has the frames that matter.
            raise error.with_traceback(None) from error.__cause__
        finally:
            _thread.call = None
            block.in_use.release()

    return loop


def _as_validation(call: Call, run: Callable[[], object]) -> object:
    before, call.phase = call.phase, Phase.TEST
    try:
        return run()
    finally:
        call.phase = before


def _on_driver(run: Callable[[], object]) -> object:
    before, _thread.is_on_driver = _thread.is_on_driver, True
    try:
        return run()
    finally:
        _thread.is_on_driver = before


def _stays_here(block: Programs, model: keras.Model, phase: Phase) -> bool:
    if has_own_strategy(model):
        raise UnsupportedError(
            f"{model.name} was made or is used in the scope of a tf.distribute strategy. Remove that scope: "
            "distribute() takes its place."
        )
    makers = {f"make_{each.function}" for each in (phase, Phase.TEST if phase is Phase.TRAIN else phase)}
    own = [name for name in sorted(makers) if getattr(type(model), name) is not getattr(TRAINER, name)]
    why = "run_eagerly=True" if model.run_eagerly or tf.config.functions_run_eagerly() else own and f"its own {own[0]}"
    if why:
        block.say_once(f"With {why}, a model runs on the driver alone.")
    return bool(why)


def _maker(original: Callable[..., object], phase: Phase) -> Callable[..., object]:
    @functools.wraps(original)
    def make(model: keras.Model, *args: object, **kwargs: object) -> object:
        made = original(model, *args, **kwargs)
        if _thread.call and _thread.call.model is model:
            _thread.call.wrap(phase)
        return made

    return make


def _iterator(original: Callable[..., object]) -> Callable[..., object]:
    def make(**arguments: Any) -> object:
        is_ours = _thread.call and not _thread.is_on_driver
        return _thread.call.reading(**arguments) if _thread.call and is_ours else original(**arguments)

    return make

"""`distribute()`: patches Keras's `fit`, `evaluate` and `predict` for as long as its block is open."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Callable, Iterable, Iterator

import keras
import tensorflow as tf

from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.keras_compile import noting_auto
from autodist_ray.compat.keras_loops import has_own_strategy
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compiler.ir import Nest
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.distribute import call as calls
from autodist_ray.driver.distribute.call import KerasCall
from autodist_ray.driver.distribute.programs import Programs
from autodist_ray.errors import AutodistRayError, ConfigError, UnsupportedError
from autodist_ray.protocol.messages import Phase

_blocks: list[Programs] = []
"""Those that are open, on any thread."""


class _Thread(threading.local):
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
    strategy_builder: Builder = None,
    *,
    scaling_config: Scaling = None,
    failure_config: Failure = None,
    batch_statistics: Statistics = "global",
) -> Iterator[Distribution]:
    """Inside the block, Keras's `fit`, `evaluate` and `predict` run on the cluster. docs/keras.md has the rules.

        with autodist_ray.distribute():
            model.fit(x, y, epochs=3)

    The arguments are `TFTrainer`'s. The first call takes the hosts, and leaving the block frees them.
    """
    if keras.backend.backend() != "tensorflow":
        raise ConfigError(
            f"distribute() needs Keras's TensorFlow backend, but KERAS_BACKEND is {keras.backend.backend()}."
        )
    programs = Programs(strategy_builder, scaling_config, failure_config, batch_statistics)
    own = _thread.blocks
    if own and calls.current() is None:
        own[-1].close()  # The inner block may need its hosts.
    with contextlib.closing(programs), noting_auto(), _PATCHES.applied():
        _blocks.append(programs)
        own.append(programs)
        try:
            yield Distribution(programs)
        finally:
            own.remove(programs)
            # A call of another thread's may be running in this block, and needs the patches to its end.
            with programs.in_use:
                _blocks.remove(programs)


def _patched(event: str, original: Handler) -> Handler:
    if event == "iterator":
        return functools.partial(_iterator, original)
    phase, _, is_maker = event.partition("_")
    return (_maker if is_maker else _loop)(original, Phase(phase))


_PATCHES = PatchSet("distribute", _patched)


def _loop(original: Handler, phase: Phase) -> Handler:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def loop(model: keras.Model, *args: object, **kwargs: object) -> object:
        callbacks, call = signature.bind(model, *args, **kwargs).arguments.get("callbacks"), calls.current()
        run = functools.partial(original, model, *args, **kwargs)
        if call and call.model is model and phase is Phase.TEST and isinstance(callbacks, keras.callbacks.CallbackList):
            return _as_validation(call, run)
        block = None if _thread.is_on_driver else _thread.block
        if not block or _stays_here(block, model, phase) or call or not block.in_use.acquire(blocking=False):
            return _on_driver(run)
        try:
            block.connect()
            with KerasCall(block, model, phase, callbacks):
                return run()
        except AutodistRayError as error:
            # Its text has the frames that matter.
            raise error.with_traceback(None) from error.__cause__
        finally:
            block.in_use.release()

    return loop


def _as_validation(call: KerasCall, run: Callable[[], object]) -> object:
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
    own = [name for name in sorted(makers) if getattr(type(model), name) is not getattr(keras.Model, name)]
    why = "run_eagerly=True" if model.run_eagerly or tf.config.functions_run_eagerly() else own and f"its own {own[0]}"
    if why:
        block.say_once(f"With {why}, a model runs on the driver alone.")
    return bool(why)


def _maker(original: Handler, phase: Phase) -> Handler:
    @functools.wraps(original)
    def make(model: keras.Model, *args: bool, **kwargs: bool) -> Nest:
        made, call = original(model, *args, **kwargs), calls.current()
        if call and call.model is model:
            call.wrap(phase)
        return made

    return make


def _iterator(original: Handler, **arguments: Nest) -> Iterable[Nest]:
    call = calls.current()
    return call.iterator(**arguments) if call and not _thread.is_on_driver else original(**arguments)

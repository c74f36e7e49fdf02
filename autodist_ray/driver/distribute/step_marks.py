"""Checksums of what goes into a step, by which `--checkpoint-dir` tells whether a step is the one on record."""

from __future__ import annotations

import zlib
from typing import Iterable, NamedTuple

import keras
import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.compiler import digests
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.payload.batches import SentBatch, checksum
from autodist_ray.payload.steps import for_sending

_TRACE_FORMAT = 1
"""Raise it whenever a change to the tracer gives the same step another digest."""


class StepMark(NamedTuple):
    batch: int
    trace: int
    tracer: int
    """Of the libraries and devices that the step was traced with. Under others, the same step gives another trace."""
    settings: int
    """Of the rates and other numbers that the script may set between steps."""

    def change_since(self, recorded: StepMark) -> str | None:
        if self.batch != recorded.batch:
            return "its data has changed"
        if self.tracer == recorded.tracer and self.trace != recorded.trace:
            return "the model, its loss or its optimizer has changed"
        return None if self.settings == recorded.settings else "a rate or another variable of the script's has changed"


class StepMarker:
    """For the steps of one `fit`."""

    def __init__(self) -> None:
        self._traces: dict[WholeStep, tuple[int, int]] = {}
        self._changed_by_steps: set[int] = set()

    def marks(self, whole: WholeStep, batches: Iterable[SentBatch]) -> list[StepMark]:
        """Of steps between which the script does not run."""
        if whole not in self._traces:
            self._meet(whole)
        rates = [keras_internals.rate_variable(call.optimizer) for call in whole.step.calls]
        read = [*whole.step.variables.values(), *(keras_internals.raw(rate) for rate in rates if rate is not None)]
        # Their values are on the driver, so reading them costs no call.
        settings = [each for each in read if each.shape.rank == 0 and id(each) not in self._changed_by_steps]
        of_settings = checksum(each.numpy() for each in settings)
        return [StepMark(batch.checksum(), *self._traces[whole], of_settings) for batch in batches]

    def _meet(self, whole: WholeStep) -> None:
        step = whole.step
        self._changed_by_steps.update(map(id, whole.written))
        for call in step.calls:
            rate = keras_internals.rate_variable(call.optimizer)
            state = [each for each in call.optimizer.variables if each is not rate]
            self._changed_by_steps.update(id(keras_internals.raw(each)) for each in (*call.variables, *state))
        sent = for_sending(whole).whole.step
        tables = [sent.constants[key] for key in sent.constants if key.dtype is tf.resource and sent.constants[key]]
        # A table exports its entries in any order.
        entries = [sorted(zip(*(each.numpy().tolist() for each in table))) for table in tables]
        optimizers = [(_settings_of(call.optimizer), list(call.widths)) for call in step.calls]
        trace = zlib.crc32(repr((optimizers, entries)).encode(), zlib.crc32(digests.of_step(step)))
        tracer = _TRACE_FORMAT, tf.__version__, keras.__version__, whole.settings.on_gpus
        self._traces[whole] = trace, zlib.crc32(repr(tracer).encode())


def _settings_of(optimizer: keras.Optimizer) -> list[tuple[str, list[tuple[str, str]]]]:
    """The class and the plain attributes of the optimizer, of any that it wraps, and of its schedule."""
    inner = keras_internals.inner(optimizer)
    rate = keras_internals.python_attributes(inner)["_learning_rate"]
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    found = []
    for holder in (optimizer, inner, *[rate] * is_schedule):
        public = {name: value for name, value in vars(holder).items() if name != "built" and not name.startswith("_")}
        plain = [(name, repr(value)) for name, value in sorted(public.items()) if _is_plain(value)]
        found.append((type(holder).__name__, plain))
    return found


def _is_plain(value: float | list[float] | keras.Variable | None) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(isinstance(each, (int, float)) for each in value)
    return value is None or isinstance(value, (int, float))

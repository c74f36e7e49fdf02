"""The hosts of one block, and the few models that are kept ready on them."""

from __future__ import annotations

import logging
import weakref
from collections import defaultdict
from typing import Callable

import keras

from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import shapes_wanted
from autodist_ray.cluster.pool import Pool
from autodist_ray.config import FailureConfig, as_config
from autodist_ray.driver import arguments
from autodist_ray.driver.training import Training
from autodist_ray.engine.builtin.compat import tf_internals
from autodist_ray.engine.builtin.data.sent import SentBatch
from autodist_ray.engine.builtin.model.variables import ModelVariables
from autodist_ray.errors import UnsupportedError
from autodist_ray.fit.hooks import Phase
from autodist_ray.job import Code
from autodist_ray.keras_calls.program import Program, build
from autodist_ray.keras_calls.reading import Pace
from autodist_ray.strategy import AllReduce

logger = logging.getLogger("autodist_ray")
_MAX_PROGRAMS = 3


class Programs:
    """It checks the arguments at once, and takes hosts at the first call."""

    def __init__(self, builder: object, scaling: object, failure: object) -> None:
        engine, _, ready = arguments.choose_engine(builder)
        if engine != arguments.BUILTIN:
            raise UnsupportedError("distribute() needs Keras 3, and a builder from autodist_ray.strategy.")
        as_config("failure_config", failure, FailureConfig)
        self._builder, self._request, self._failure = builder, arguments.as_request(scaling, ready), failure
        self._pool = Pool()
        self._connection: Connection | None = None
        self._programs: list[Program] = []
        """The one that was used last comes first."""
        self._paces: weakref.WeakKeyDictionary[keras.Model, dict[Phase, Pace]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def connect(self) -> None:
        self._connection = self._connection or Connection(sum(cpus for cpus, _ in shapes_wanted(self._request)))

    def pace(self, model: keras.Model, phase: Phase) -> Pace:
        return self._paces.setdefault(model, defaultdict(Pace))[phase]

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning(text)

    def find(self, function: object) -> Program | None:
        for program in self._programs:
            if program.is_alive and (program.function is function or program.has_step(function)):
                return self._used(program)
        return None

    def make(
        self, model: keras.Model, phase: Phase, function: object, batch: SentBatch, before_starting: Callable[[], None]
    ) -> Program:
        """A step that does not train goes where the model's variables already are, if it can."""
        predicts = phase is Phase.PREDICT
        if phase is not Phase.TRAIN:
            found = ModelVariables([model])
            parts = found.layers if predicts else [*found.layers, *found.metrics]
            if not all(getattr(part, "built", True) for part in parts):
                build(model.predict_step if predicts else model.test_step, batch)
            own = {id(member.variable) for member in ModelVariables([model]).members}
            for program in self._programs:
                if program.is_alive and program.holds(own) and program.add_step(model, function, predicts, batch):
                    return self._used(program)
        before_starting()
        is_replaced = lambda old: (
            not old.is_alive or (old.model is model and (phase is Phase.TRAIN or not old.function))
        )
        kept = [program for program in self._programs if not is_replaced(program)][: _MAX_PROGRAMS - 1]
        self._keep(kept)
        program = self._used(Program(model, function if phase is Phase.TRAIN else None, batch, self._start))
        if phase is not Phase.TRAIN:
            program.add_step(model, function, predicts, batch)
        return program

    def close(self) -> None:
        """Frees the hosts. A later call takes them again."""
        connection, self._connection = self._connection, None
        try:
            self._keep([])
        finally:
            self._pool.close()
            if connection:
                connection.close()

    def _used(self, program: Program) -> Program:
        self._programs = [program, *(other for other in self._programs if other is not program)]
        return program

    def _keep(self, kept: list[Program]) -> None:
        before, self._programs = self._programs, kept
        for program in before:
            if program not in kept:
                program.close()

    def _start(self, code: Code, trains: bool) -> Training:
        seed = tf_internals.global_seed()
        builder = self._builder if trains else AllReduce()
        return Training(builder, code, self._request, self._failure, seed and seed % 2**32, pool=self._pool)

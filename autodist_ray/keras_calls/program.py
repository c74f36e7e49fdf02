"""A user's model on the hosts: a run that holds its variables, and the steps that have been traced on them."""

from __future__ import annotations

import functools
import itertools
import pickle
from dataclasses import dataclass
from typing import Callable, Collection, Iterator, Sequence

import keras
import ray
import tensorflow as tf

from autodist_ray.cluster.shipping import pack
from autodist_ray.driver import stretches
from autodist_ray.driver.mirror import Mirror, changed_by_training
from autodist_ray.driver.startup import Run
from autodist_ray.driver.supervisor import State
from autodist_ray.driver.training import Training
from autodist_ray.engine.builtin import export, summaries
from autodist_ray.engine.builtin.batch.study import dry_trace
from autodist_ray.engine.builtin.compat import watching
from autodist_ray.engine.builtin.compat.keras_internals import raw
from autodist_ray.engine.builtin.data.sent import Given, SentBatch
from autodist_ray.engine.builtin.data.sources import types_of
from autodist_ray.engine.builtin.model import randomness, sending
from autodist_ray.engine.builtin.model.variables import ModelVariables
from autodist_ray.engine.builtin.trace.tracer import Tracer
from autodist_ray.engine.builtin.update import introspect
from autodist_ray.engine.protocol import Added, Dealing, FullEngine, Logs, Outcome, Steps, joined
from autodist_ray.errors import UnsupportedError
from autodist_ray.job import Code, Context

_NUMBERS = itertools.count()
_MAX_ADDED = 8


@dataclass
class _Step:
    """An added step, and what the hosts need to trace it again after a restart."""

    function: object
    number: int
    arguments: tuple[ray.ObjectRef, bool, bytes, bool]
    added: Added | None = None
    run: Run | None = None


class Program:
    """With `function`, the model's `train_function`, it can train. Steps are traced again only when Keras's are."""

    def __init__(
        self, model: keras.Model, function: object, batch: SentBatch, start: Callable[[Code, bool], Training]
    ) -> None:
        self.model, self.function = model, function
        self._dealing = Dealing.BY_ROWS if can_split(model) else Dealing.ONE_REPLICA
        code: dict[str, object] = {"train_step": lambda *_: None, "data_creator": lambda: 0}
        used = build(model.train_step, batch) if function else []
        large = _of_sharded_tables(model)
        sent, reached = sending.send(model, valueless=large)
        _check_all_were_sent(used, reached.variables)
        if function:
            example = Given(batch.load())
            code = {"data_creator": functools.partial(_example, example, self._dealing is Dealing.BY_ROWS)}
        self._training = start({**code, "model_creator": functools.partial(_open, sent)}, bool(function))
        self.supervisor, self._variables = self._training.supervisor, reached.variables
        description, inventory = self.supervisor.run.description, ModelVariables(_as_models(reached))
        if "training" in description.unmergeable:
            self.close()
            raise UnsupportedError(description.unmergeable["training"])
        by_key = export.variables_by_key(
            inventory, export.held_optimizers(inventory, description.step), description.step
        )
        self.mirror = Mirror(self.supervisor, by_key, inventory.metric_variables())
        self.mirror.send(key for key, variable in by_key.items() if id(variable) in large)
        self._trained = changed_by_training(description.step, by_key)
        self._steps: list[_Step] = []

    @property
    def is_alive(self) -> bool:
        return self.supervisor.state is State.RUNNING and self.supervisor.run.team.is_alive

    def train(self, batches: Sequence[SentBatch], first: int) -> Logs:
        """`first` counts the steps of this call so far."""
        with self.supervisor.lock:
            outcome = joined(
                [*self.supervisor.train(self._next(batches, first), None, batches, self._dealing).values()]
            )
            assert outcome is not None
            return self._take(outcome, self._trained).batch_logs

    def holds(self, ids: Collection[int]) -> bool:
        return set(map(id, self._variables)).issuperset(ids)

    def has_step(self, function: object) -> bool:
        return any(step.function is function for step in self._steps)

    def add_step(self, model: keras.Model, function: object, predicts: bool, batch: SentBatch) -> bool:
        """False if the model has variables that this program does not hold whole."""
        sent, reached = sending.send(model, self._variables)
        if reached.variables:
            return False
        splits = can_split(model)
        types = pickle.dumps(types_of(((batch if predicts else _share(batch, splits, self._size, 0)).load(),)))
        step = _Step(function, next(_NUMBERS), (ray.put(pack({"code": {"model": sent}})), predicts, types, splits))
        self._steps.append(step)
        can_run = self.supervisor.guarded(lambda run: self._traced(run, step)).can_run
        if not can_run or len(self._steps) > _MAX_ADDED:
            number = self._steps.pop(0 if can_run else -1).number
            self.supervisor.guarded(lambda run: run.team.everywhere(FullEngine.drop_step, number))
        return can_run

    def run_step(self, function: object, batches: Sequence[SentBatch], first: int) -> Outcome:
        step = next(step for step in self._steps if step.function is function)

        def run_it(run: Run) -> Outcome | Exception:
            by_host = stretches.by_host(run, steps, batches, self._traced(run, step).dealing)
            calls = [run.team.submit(at, FullEngine.run_added, step.number, own) for at, own in enumerate(by_host)]
            return stretches.answer(run, calls)

        with self.supervisor.lock:
            steps = self._next(batches, first)
            outcome = self.supervisor.change(run_it)
            written = [f"model/{position}" for position in step.added.written] if step.added else []
            if isinstance(outcome, Exception):
                self.mirror.mark_stale(written)
                raise outcome
            return self._take(outcome, written)

    def close(self) -> None:
        self.supervisor.close(gently=True)
        self._training.close()

    @property
    def _size(self) -> int:
        return len(self.supervisor.run.replicas)

    def _traced(self, run: Run, step: _Step) -> Added:
        if step.run is not run or step.added is None:
            step.added, step.run = run.team.everywhere(FullEngine.add_step, step.number, *step.arguments)[run.lead], run
        assert step.added is not None
        return step.added

    def _next(self, batches: Sequence[SentBatch], first: int) -> Steps:
        self.mirror.push()
        return Steps(
            len(batches),
            fresh=False,
            to_end=True,
            measured=True,
            first=first,
            takes_summaries=watching.has_summary_writer(),
            takes_metric_state=True,
            metric_state=self.mirror.take_metric_state(),
        )

    def _take(self, outcome: Outcome, changed: Sequence[str]) -> Outcome:
        self.mirror.note(changed, outcome.metric_state)
        summaries.write(outcome.summaries)
        return outcome


def can_split(model: keras.Model) -> bool:
    """False if it is built for one size of batch."""
    is_stateful = any(getattr(layer, "stateful", False) for layer in ModelVariables([model]).layers)
    return not is_stateful and all(given.shape[:1] in ((), (None,)) for given in getattr(model, "inputs", None) or ())


def build(step: Callable[..., object], batch: SentBatch) -> list[tf.Variable]:
    """Make what Keras makes when it first traces a step: layers, metrics and optimizer state. Returns all it uses."""
    # A graph refers to its variables weakly, and only the tracer holds the state of `tf.random`.
    tracer = Tracer("", randomness.StepRandomness(0, 0))
    traced = dry_trace(tracer, step, types_of((batch.load(),)))
    for call in traced.calls:
        if not call.optimizer.built:
            call.optimizer.build(call.variables)
            call.optimizer.built = True
    return list(traced.concrete.graph.variables)


def _of_sharded_tables(model: keras.Model) -> set[int]:
    """The `id`s of those variables and their optimizer state, whose rows go only to the hosts that hold them."""
    found = ModelVariables([model])
    tables = {id(raw(table)) for table in found.sharded.values()}
    slots = (each for optimizer in found.optimizers for each in introspect.slot_state(optimizer))
    return tables | {id(slot) for _, variable, slot in slots if id(variable) in tables and slot.shape.rank == 2}


def _check_all_were_sent(used: Sequence[tf.Variable], sent: Sequence[tf.Variable]) -> None:
    known = set(map(id, sent))
    for variable in used:
        if id(variable) not in known and variable.dtype.is_floating and variable.trainable:
            raise UnsupportedError(
                f"The step uses the variable {variable.name}, which an installed package or a SavedModel holds, so the "
                "hosts would have another. Make it an attribute of the model."
            )


def _as_models(reached: sending.Reached) -> tuple[object, ...]:
    """The lists come first, and so fix every position."""
    return tuple(reached)


def _open(sent: sending.SentModel) -> tuple[object, ...]:
    return _as_models(sent.open())


def _share(batch: SentBatch, splits: bool, size: int, rank: int) -> SentBatch:
    """One to trace for, even on a replica that gets no row of this batch."""
    return (batch.share(rank, size) or batch.share(0, size) or batch) if splits else batch


def _example(batch: SentBatch, splits: bool, context: Context) -> Iterator[object]:
    return iter([_share(batch, splits, context.num_replicas, context.rank).load()])

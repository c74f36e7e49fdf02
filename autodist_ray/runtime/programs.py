"""What an engine is given to run. A *program* is one replica's variables, its steps, and where its batches come from.

`TFTrainer` gives creators, from which each replica makes its own model, traces its own steps and reads its own data.
`distribute()` sends variables and steps that the driver has traced, and then the batches with each chunk.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Mapping, Protocol, Sequence

import keras

from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.trace.own import OwnTracer
from autodist_ray.compiler.trace.tracer import Tracer
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.data.batch import Batch, Sharding, as_batch
from autodist_ray.model import tables, variable_files
from autodist_ray.model.sending import SentModel
from autodist_ray.model.user_code import UserCode
from autodist_ray.payload.steps import Shipped
from autodist_ray.protocol.job import DatasetShard, Job, Models, as_arguments
from autodist_ray.runtime.analysis import first_traces
from autodist_ray.runtime.analysis.dry_step import DryStep, DrySteps, ReplicaModels, Semantics
from autodist_ray.runtime.data.feed import Feed
from autodist_ray.runtime.data.inputs import Inputs, open_inputs
from autodist_ray.runtime.steps.providers import TracedHere
from autodist_ray.runtime.steps.questions import Questions
from autodist_ray.runtime.steps.sent import SentSteps

_FIRST_BATCHES = 4


class Program(ReplicaModels, Protocol):
    compiled: keras.Model | None
    """The compiled model among its models, which then has the logs."""
    is_compiled: bool
    """Whether it trains by that model's own `train_step`."""
    is_waited_for: bool
    """As in the `Steps` that will come first."""

    @property
    def shards_itself(self) -> bool:
        """Whether each replica reads a shard of its own, which may be empty."""

    def open_inputs(self, seed: int, datasets: Mapping[str, DatasetShard], tick: Callable[[], None]) -> Inputs:
        """The data that the replica reads for itself. `tick` is called for every element."""

    def dry_steps(self, tracer: Tracer, seed: int, firsts: Sequence[Sequence[Types]]) -> DrySteps:
        """`firsts` has the types of every rank's first training batch, and then of its first validation batch."""

    def first_batches(self, inputs: Inputs, training: DryStep) -> list[Batch]:
        """To time the step on. They stay to come."""


class CreatedProgram(UserCode):
    """The `Program` of a `TFTrainer`."""

    is_waited_for = False

    def __init__(self, job: Job, rank: int, size: int) -> None:
        super().__init__(job.parcel.load("code"), rank, size, job.seed)
        self._local_statistics = job.batch_statistics == "local"

    def open_inputs(self, seed: int, datasets: Mapping[str, DatasetShard], tick: Callable[[], None]) -> Inputs:
        return open_inputs(self, seed, datasets, tick)

    def dry_steps(self, tracer: Tracer, seed: int, firsts: Sequence[Sequence[Types]]) -> DrySteps:
        with variable_files.in_use():  # The first trace may build the model.
            return first_traces.dry_steps(self, tracer, seed, self._local_statistics, firsts)

    def first_batches(self, inputs: Inputs, training: DryStep) -> list[Batch]:
        return [batch for batch in map(inputs.training.peek, range(_FIRST_BATCHES)) if batch is not None]


class SentProgram:
    """The `Program` of `distribute()`. The driver adds steps to it, by number. Step 0 is the one that trains."""

    compiled: keras.Model | None = None
    is_compiled = shards_itself = False

    def __init__(self, job: Job, rank: int, size: int, questions: Questions) -> None:
        with tables.left_unallocated(tables.Purpose.CREATING):
            arrived = job.parcel.load("code")["model"].open()
        self._shipped: Shipped = arrived.model
        self._known = arrived.known
        self.rank, self.size, self.is_waited_for = rank, size, self._shipped.is_waited_for
        self.models: Sequence[Models] = as_arguments(self._shipped.state)
        self.steps: dict[int, SentSteps] = defaultdict(lambda: SentSteps(questions, rank))

    def add_trace(self, number: int, trace: SentModel) -> WholeStep:
        return self.steps[number].add(trace.open(self._known).model)

    def open_inputs(self, seed: int, datasets: Mapping[str, DatasetShard], tick: Callable[[], None]) -> Inputs:
        return Inputs(seed, {}, Feed((), lambda passes: (), 0, 1, tick), None)

    def dry_steps(self, tracer: Tracer, seed: int, firsts: Sequence[Sequence[Types]]) -> DrySteps:
        shipped = self._shipped
        if shipped.first is None or shipped.example is None:
            # A model that only infers gets the plan of a step that does nothing.
            empty = TracedHere(OwnTracer(lambda: None, Draws(seed), self.size), TraceSettings())
            return DrySteps(DryStep(self, tracer, empty, empty.for_types(()), None, False, Semantics.OWN))
        whole = self.steps[0].add(shipped.first)
        split = shipped.example.split(self.size, len(whole.step.graph.inputs)) if self.size > 1 else None
        return DrySteps(DryStep(self, tracer, self.steps[0], whole, split, shipped.jit_compile, is_lazy=True))

    def first_batches(self, inputs: Inputs, training: DryStep) -> list[Batch]:
        if self._shipped.example is None:
            return [as_batch(())]
        part = self._shipped.example.part(self.rank, training.split)
        return [as_batch((part.load(),))._replace(sharding=Sharding(training.whole.number, training.split))]

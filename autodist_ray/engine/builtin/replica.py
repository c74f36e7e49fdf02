"""A replica that is ready to train: all that the earlier phases made, and its traced steps."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Sequence

import tensorflow as tf

from autodist_ray.engine.builtin.compat import hooks
from autodist_ray.engine.builtin.data import position
from autodist_ray.engine.builtin.data.inputs import Inputs, open_inputs
from autodist_ray.engine.builtin.data.sources import Types
from autodist_ray.engine.builtin.devices import Status
from autodist_ray.engine.builtin.metrics import Metrics
from autodist_ray.engine.builtin.model.user_code import UserCode
from autodist_ray.engine.builtin.plan import SyncPlan
from autodist_ray.engine.builtin.profiling import Timeline
from autodist_ray.engine.builtin.state.bindings import Binding
from autodist_ray.engine.builtin.state.replica_state import ReplicaOptimizers, ReplicaVariables
from autodist_ray.engine.builtin.sync.build import Links, build_step
from autodist_ray.engine.builtin.sync.marks import TimelineMarks
from autodist_ray.engine.builtin.sync.step import SyncedStep
from autodist_ray.engine.builtin.trace.analysis import DryStep, StepAnalysis, dry_trace
from autodist_ray.engine.builtin.trace.cache import TraceCache
from autodist_ray.engine.builtin.trace.tracer import Traced
from autodist_ray.engine.protocol import Metadata


@dataclass(frozen=True)
class Placed:
    """A replica that has taken on a plan, and waits for its first values."""

    code: UserCode
    inputs: Inputs
    analysis: StepAnalysis
    plan: SyncPlan
    variables: ReplicaVariables
    links: Links
    status: Status
    has_empty_peer: bool
    """Whether some replica's shard has no training data."""


class Traces:
    """A step with its communication, for each shape of batch."""

    def __init__(self, placed: Placed, dry: DryStep, synced: SyncedStep) -> None:
        self._analysis, self._remote, self._dry, self._synced = placed.analysis, placed.plan.remote, dry, synced
        self.cache = TraceCache(self._trace)

    def prepare(self) -> None:
        self.cache.for_types(self._dry.types)

    @functools.cached_property
    def idle(self) -> Traced:
        """The step of a replica that has no batch."""

        @hooks.unconverted
        def idle() -> None:
            with hooks.handling({}):
                self._synced.idle(self._dry.traced.calls)

        return dry_trace(self._analysis.tracer, idle, ())

    def _trace(self, types: Types) -> Traced:
        if types != self._dry.types:
            self._analysis.check_again(self._dry, types, self._remote)
        return self._analysis.tracer.trace(self._dry.step, types, self._synced.apply, self._synced.lookup)


class Replica:
    """Make it, and call its methods, on the replica's own thread."""

    def __init__(self, placed: Placed) -> None:
        self.code, self.inputs, self.analysis, self.plan = placed.code, placed.inputs, placed.analysis, placed.plan
        self.variables, self.links, self.status = placed.variables, placed.links, placed.status
        self.rank, self.size, self.has_empty_peer = placed.code.rank, placed.code.size, placed.has_empty_peer
        self.has_trained = False
        self.variables.release_tables()
        self.optimizers = ReplicaOptimizers(self.analysis, self.plan, self.variables, self.rank)
        self.timeline = Timeline(self.links.collectives if self.plan.is_lockstep else None)
        synced = build_step(self.plan, self.variables, self.optimizers.copies, self.links)
        self._exchange_state = synced.state()
        training, validation = self.analysis.training, self.analysis.validation
        self.training = Traces(placed, training, synced)
        self.profiling = Traces(placed, training, dataclasses.replace(synced, marks=TimelineMarks(self.timeline)))
        self.metrics = self._metrics(training)
        self.validation = (Traces(placed, validation, synced), self._metrics(validation)) if validation else None

    def compile(self) -> None:
        """Once the optimizers have their first values."""
        self.optimizers.release_unused_state()
        self.training.prepare()

    def bindings(self) -> list[Binding]:
        carried = [self.variables.own_binding(key, value, "residual") for key, value in self._exchange_state.items()]
        return self.variables.bindings() + self.optimizers.bindings() + carried

    def metadata(self) -> Metadata:
        return {
            "data_seed": self.inputs.seed,
            "position": self.inputs.training.position,
            "sums": self.metrics.sums.tolist(),
            "has_trained": self.has_trained,
        }

    def resume(self, saved: Sequence[Metadata]) -> None:
        """Take up where a run left off. `saved` is by rank; the tensors are written afterwards."""
        own = saved[self.rank if len(saved) == self.size else 0]
        self.has_trained = own["has_trained"]
        self.metrics.reset()
        if len(saved) == self.size and len(own["sums"]) == len(self.metrics.sums):
            self.metrics.sums[:] = own["sums"]
        for variable in self._exchange_state.values():
            variable.assign(tf.zeros_like(variable))
        if self.inputs.datasets:
            # A Ray dataset cannot seek, so the pass starts again.
            self.inputs.training.rewind(self.links.collectives)
            return
        place = position.resumed([each["position"] for each in saved], self.rank, self.size, self.code.shards_itself)
        if (own["data_seed"], place) != (self.inputs.seed, self.inputs.training.position):
            self.inputs = open_inputs(self.code, own["data_seed"], self.inputs.datasets, self.status.tick)
            self.inputs.training.seek(place)

    def _metrics(self, step: DryStep) -> Metrics:
        return Metrics(list(step.traced.outputs.scalars), self.analysis.metrics_of(step))

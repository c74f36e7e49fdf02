"""One replica, from calling the creators to being ready for its first step."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from typing import Any, Mapping

import numpy as np

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.engine.builtin.compat import hooks, keras_internals
from autodist_ray.engine.builtin.data.dealing import Feed, types_of
from autodist_ray.engine.builtin.metrics import Metrics
from autodist_ray.engine.builtin.model import randomness
from autodist_ray.engine.builtin.model.user_code import UserCode, adopt_keras_settings
from autodist_ray.engine.builtin.plan import SyncPlan
from autodist_ray.engine.builtin.profiling import Timeline
from autodist_ray.engine.builtin.state.bindings import Binding
from autodist_ray.engine.builtin.state.replica_state import ReplicaState
from autodist_ray.engine.builtin.sync.allreduce import Reducer
from autodist_ray.engine.builtin.sync.ps.client import Client
from autodist_ray.engine.builtin.sync.step import Synchronizer
from autodist_ray.engine.builtin.trace.analysis import StepAnalysis, dry_trace
from autodist_ray.engine.builtin.trace.cache import TraceCache
from autodist_ray.engine.builtin.trace.tracer import Traced, Tracer
from autodist_ray.engine.protocol import Description
from autodist_ray.job import Job
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec


class Replica:
    """Its methods come in the order of a start-up, and all run on the replica's own thread."""

    def __init__(self, job: Job, rank: int, size: int, device: str, cpu: str) -> None:
        self.rank, self.size, self.device, self.cpu = rank, size, device, cpu
        self.ticks = self.rows = self.steps_taken = 0
        self.has_trained = False
        self.endpoint: Endpoint | None = None
        self._job = job

    def tick(self) -> None:
        self.ticks += 1

    def create_model(self) -> int:
        adopt_keras_settings(self._job.keras_settings)
        with randomness.CREATOR_LOCK:
            self.program = UserCode(self._job.parcel.load("code"), self.rank, self.size, self._job.seed)
            return int(np.random.randint(2**31 - 1))

    def open_data(self, seed: int, datasets: Mapping[str, Any]) -> None:
        self.data_seed, self.datasets = seed, datasets
        self.feed: Feed
        self.feed, self.validation_feed = self.program.open_feeds(seed, datasets, self.tick)  # type: ignore[assignment]

    def batch_types(self) -> list[bytes | None]:
        batches = [feed.peek() if feed else None for feed in (self.feed, self.validation_feed)]
        return [pickle.dumps(types_of(batch.inputs)) if batch else None for batch in batches]

    def describe(self, batch_types: list[bytes | None], has_empty: bool) -> Description:
        program = self.program
        self.has_empty = has_empty and program.shards_itself
        self.types, self._validation_types = (pickle.loads(types) if types else () for types in batch_types)
        self.tracer = Tracer(self.device, randomness.StepRandomness(self.data_seed, self.rank))
        self._dry = dry_trace(self.tracer, program.train_step, self.types)
        validating = None
        if self._validation_types:
            validating = dry_trace(self.tracer, program.validation_step, self._validation_types)
        self.probe = probe = StepAnalysis(program.models, self._dry, validating, self.size)
        self.tally = Metrics(list(self._dry.results.scalars), probe.metrics)
        self.validation_tally = Metrics(
            list(validating.results.scalars if validating else ()), probe.validation_metrics
        )
        step_info = probe.step_info()
        trained = [(at, entry) for at, entry in enumerate(step_info.variables) if probe.is_trained(at)]
        settings = [keras_internals.settings(keras_internals.inner(optimizer)) for optimizer in probe.optimizers]
        return Description(
            GraphItem(VariableSpec(e.name, e.shape, e.dtype, step_info.is_table(at)) for at, e in trained),
            signature={
                "variables": [(entry.shape, entry.dtype) for entry in step_info.variables],
                "optimizer calls": step_info.sites,
                "optimizers": [recipe.name for recipe in step_info.recipes],
                "optimizer settings": [{k: v for k, v in s.items() if isinstance(v, (int, float))} for s in settings],
            },
            batch_types=batch_types[0] or b"",
            step_info=step_info,
            is_compiled=program.is_compiled,
            has_validation=validating is not None,
            is_endless=self.feed.is_endless,
            steps_per_epoch=self.feed.steps_per_pass,
        )

    def bind(self, routes: SyncPlan, endpoint: Endpoint) -> None:
        self.routes, self.endpoint = routes, endpoint
        self.group, self.client = Collectives(endpoint, self.size), Client(endpoint, routes)
        self.holdings = ReplicaState(self.probe, routes, self.rank)
        self.reducer = Reducer(routes, self.group, self.cpu, self._job.timeout_s)
        self.timeline = Timeline()
        plain = Synchronizer(routes, self.holdings, self.group, self.reducer, self.client, self.cpu)
        self._synchronizers = plain, dataclasses.replace(plain, timeline=self.timeline)
        self.steps = [TraceCache(functools.partial(self._trace, each, True)) for each in self._synchronizers]
        """Plain, then for profiling."""
        self.validation_steps = TraceCache(functools.partial(self._trace, plain, False))
        self._idle: dict[bool, Traced] = {}

    def compile(self) -> None:
        self.holdings.release_unused_state()
        self.steps[0].for_types(self.types)

    def idle_step(self, profiled: bool) -> Traced:
        def idle() -> None:
            with hooks.handling({}):
                self._synchronizers[profiled].idle(self._dry.calls)

        if profiled not in self._idle:
            vars(idle)["autograph_info__"] = None
            self._idle[profiled] = dry_trace(self.tracer, idle, ())
        return self._idle[profiled]

    def cells(self) -> list[Binding]:
        residuals = [
            self.holdings.own_cell(f"residual/{call}/{slot}/{shard.runs[0][0] if shard.runs else 0}", value, "residual")
            for (call, slot, shard), value in self.reducer.residuals.items()
        ]
        return self.holdings.model_cells() + self.holdings.optimizer_cells() + residuals

    def _trace(self, synchronizer: Synchronizer, is_training: bool, types: Any) -> Traced:
        step = self.program.train_step if is_training else self.program.validation_step
        if types != (self.types if is_training else self._validation_types):
            self.probe.check_again(dry_trace(self.tracer, step, types), is_training, self.routes.remote)
        return self.tracer.trace(step, types, synchronizer.apply, synchronizer.lookup)

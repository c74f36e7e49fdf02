"""One replica: its model, data, links to the others, and traced steps."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat.keras_internals import raw
from autodist_ray.protocol import position
from autodist_ray.protocol.messages import Metadata, Outcome, Steps
from autodist_ray.runtime.analysis.dry_step import DryStep
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.data.backup import Backup
from autodist_ray.runtime.data.inputs import Inputs
from autodist_ray.runtime.data.prefetch import Prefetch
from autodist_ray.runtime.data.scatter import ScatterLink
from autodist_ray.runtime.devices import Status, is_gpu
from autodist_ray.runtime.gate import Gate
from autodist_ray.runtime.profiling import Marks, Timeline
from autodist_ray.runtime.programs import Program
from autodist_ray.runtime.state.bindings import Binding
from autodist_ray.runtime.state.replica_state import ReplicaOptimizers, ReplicaVariables
from autodist_ray.runtime.state.undo import Undo
from autodist_ray.runtime.steps.global_traces import GlobalTraces
from autodist_ray.runtime.steps.local_traces import LocalTraces
from autodist_ray.runtime.steps.logs import KerasLogs, OwnLogs, StepLogs
from autodist_ray.runtime.steps.providers import TracedHere
from autodist_ray.runtime.steps.sums import Sums
from autodist_ray.runtime.steps.traces import StepContext, Traces
from autodist_ray.runtime.summaries import Summaries
from autodist_ray.runtime.sync.build import Links, build_step
from autodist_ray.runtime.sync.plan import SyncPlan


@dataclass(eq=False)
class Replica:
    """One copy of the model, with its data and its links. Call its methods on the replica's own thread.

    It can train after `build`, once its variables have their first values, and `compile`, once its optimizers have.
    """

    program: Program
    inputs: Inputs
    analysis: StepAnalysis
    plan: SyncPlan
    variables: ReplicaVariables
    links: Links
    status: Status
    backup: Backup
    has_empty_peer: bool
    """Whether some replica's shard has no training data."""

    def build(self) -> None:
        self.rank, self.size = self.program.rank, self.program.size
        self.has_trained, self.steps_uncompared = False, 0
        self.starts_passes_together = bool(self.inputs.datasets)
        """The shards of a Ray dataset do, so none can start its training data again by itself."""
        written = self.analysis.written_alike(self.analysis.training)
        self.written_alike = [variable for variable in written if id(variable) not in self.variables.stored]
        self.variables.release_unheld()
        self.optimizers = ReplicaOptimizers(self.analysis, self.plan, self.variables, self.links.collectives)
        self.timeline = Timeline(self.links.collectives if self.plan.is_lockstep else None)
        self.gate, self.summaries = Gate(), Summaries()
        device = self.analysis.tracer.device
        self.prefetch = Prefetch(device if is_gpu(device) else None)
        self.links.endpoint.waits_in_vain = self.gate.waits_in_vain
        synced = build_step(self.plan, self.variables, self.optimizers, self.links)
        self._exchange_state = synced.state()
        self.context = context = StepContext(self.analysis, self.plan, synced, self.links, self.summaries)
        self._metric_variables = self.analysis.model.metric_variables()
        training, validation = self.analysis.training, self.analysis.validation
        self.metrics = self._logs_of(training, self.plan.is_global)
        self.training = self._traces_of(context, training, self.plan.is_global)
        self._waited_for = self.training
        if isinstance(self.training, GlobalTraces):
            source, jit = training.source, training.jit_compile
            self._waited_for = GlobalTraces(context, source, jit, training, frozenset(), defers=False)
        marked = dataclasses.replace(synced, marks=Marks(self.timeline))
        self.profiling = self._traces_of(dataclasses.replace(context, synced=marked), training, self.plan.is_global)
        self.validation = None
        if validation:
            self.validation = (
                self._traces_of(context, validation, validation.is_global),
                self._logs_of(validation, validation.is_global),
            )
        self._has_first_ranks_state = not self.plan.is_global
        self.validating: contextlib.ExitStack | None = None
        """Undoes the validation that is under way."""
        self.undo = Undo(self.analysis, self.plan, self.variables, self.bindings())
        self._settle_inputs()

    def training_for(self, is_waited_for: bool) -> Traces:
        """Where the script waits for every step, the step itself adds up its results and its metrics.

        That is one collective, while the replicas are in step anyway, in place of two after the update.
        """
        return self._waited_for if is_waited_for else self.training

    @property
    def is_stuck_in_tensorflow(self) -> bool:
        """In a collective whose peer has failed."""
        return bool(self.links.tensorflow and self.links.tensorflow.is_waiting and self.gate.waits_in_vain())

    def begin(self, steps: Steps, metrics: StepLogs) -> None:
        """Give the metric variables values that `metrics` will merge to those that the driver has set."""
        self.summaries.is_on = steps.takes_summaries
        if not self._has_first_ranks_state:
            # A generator outside the model, for one, starts differently in each process.
            terms = self.metrics.sums.ids if self.metrics.sums.is_open else ()
            self.take_first_ranks_bits([each for each in self.analysis.outside.values() if id(each) not in terms])
            self._has_first_ranks_state = True
        if len(steps.metric_state) == len(self._metric_variables):
            self.metrics.sums.is_open = False
        for number, value in steps.metric_state.items():
            variable = self._metric_variables[number]
            variable.assign(np.zeros_like(value) if self.rank and metrics.is_summed(variable) else np.array(value))

    def report(self, outcome: Outcome, metrics: StepLogs, steps: Steps) -> Outcome:
        """Add what `steps` asks for. All replicas call it together."""
        if not steps.measured:
            return outcome
        logs, batch_logs = metrics.merged(self.links.collectives)
        state = (
            list(map(metrics.value_of, self._metric_variables)) if steps.takes_metric_state and not self.rank else []
        )
        summaries = self.summaries.take()
        return outcome._replace(metrics=logs, batch_logs=batch_logs, metric_state=state, summaries=summaries)

    def take_first_ranks_bits(self, variables: Sequence[tf.Variable]) -> None:
        """Hosts with other processors or numbers of threads round differently, which must not add up."""
        if not variables or self.size == 1:
            return
        gather = lambda arrays: self.links.collectives.all_gather(arrays).wait()
        own = [np.asarray(variable.numpy()) for variable in variables]
        sums = np.array([sent[0] for sent in gather([np.array([zlib.crc32(values.tobytes()) for values in own])])])
        differing = np.flatnonzero((sums != sums[0]).any(axis=0)).tolist()
        if differing:
            as_bytes = lambda values: [np.array(values.shape, np.int64), np.frombuffer(values.tobytes(), np.uint8)]
            first = gather([] if self.rank else [part for at in differing for part in as_bytes(own[at])])[0]
            for at, shape, data in zip(differing, first[::2], first[1::2]):
                variables[at].assign(np.array(data.view(own[at].dtype).reshape(shape)))

    def end_validation(self) -> None:
        if self.validating:
            self.validating.close()
        self.validating = None

    def compile(self) -> None:
        """Once the optimizers have their first values."""
        self.optimizers.release_unused_state()
        training = self.analysis.training
        reads_state = any(info.scales_dynamically or info.step_reads_state for info in self.plan.step.optimizers)
        if reads_state and isinstance(training.source, TracedHere):
            training.source.tracer.forget()  # The step reads what building an optimizer has made.
        self.training_for(self.program.is_waited_for).prepare()

    def bindings(self) -> list[Binding]:
        carried = [self.variables.own_binding(key, value, "residual") for key, value in self._exchange_state.items()]
        return self.variables.bindings() + self.optimizers.bindings() + carried

    def metadata(self) -> Metadata:
        return {
            "data_seed": self.inputs.seed,
            "position": self.inputs.training.position,
            **self.metrics.save(),
            "has_trained": self.has_trained,
        }

    def resume(self, saved: Sequence[Metadata], known: Mapping[int, position.Known] | None) -> None:
        """Take up where a run left off. `saved` is by rank; the tensors are written afterwards.

        `known` has the rows that this run has read, by stream. It is None for a checkpoint.
        """
        own = saved[self.rank if len(saved) == self.size else 0]
        self.has_trained = own["has_trained"]
        self.metrics.reset()
        self._has_first_ranks_state = not self.plan.is_global
        if len(saved) == self.size:
            self.metrics.load(own)
        for variable in self._exchange_state.values():
            variable.assign(tf.zeros_like(variable))
        if self.inputs.datasets and known is None:
            # Another run's blocks are gone, and may never come the same way, so the pass starts again.
            self.inputs.training.rewind(self.links.collectives)
            return
        place = position.resumed([each["position"] for each in saved], self.rank, self.size, self.program.shards_itself)
        is_there = (own["data_seed"], place) == (self.inputs.seed, self.inputs.training.position)
        has_moved = np.array(bool(known) or not is_there, np.int32)
        if any(sent[0] for sent in self.links.collectives.all_gather([has_moved]).wait()):
            self.inputs = self.program.open_inputs(own["data_seed"], self.inputs.datasets, self.status.tick)
            self._settle_inputs()
            shards = self.inputs.datasets.values()
            self.inputs.training.recall(known or {}, lambda: any(shard.has_stand_ins for shard in shards))
            self.inputs.training.seek(place)

    def _traces_of(self, context: StepContext, dry: DryStep, is_global: bool) -> Traces:
        if is_global and self.size > 1:
            return GlobalTraces(context, dry.source, dry.jit_compile, dry, dry.sums)
        return LocalTraces(context, dry.source, dry.jit_compile, dry)

    def _logs_of(self, dry: DryStep, is_global: bool) -> StepLogs:
        whole = dry.whole
        if not dry.is_own:
            return KerasLogs(self.program.compiled, whole.outputs, Sums(whole.step, self._metric_variables, is_global))
        metrics = self.analysis.metrics_of(whole)
        variables = [raw(variable) for metric in metrics.values() for variable in metric.variables]
        return OwnLogs(metrics, whole.outputs, Sums(whole.step, variables if self.size > 1 else [], False))

    def _settle_inputs(self) -> None:
        feeds = self.inputs.training, self.inputs.validation
        for number, (feed, step) in enumerate(zip(feeds, self.analysis.steps)):
            if feed:
                feed.settle(
                    ScatterLink(self.links.endpoint, self.links.collectives, number),
                    step.first_types,
                    self.program.is_compiled,
                )

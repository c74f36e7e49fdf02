"""The built-in engine: the replicas and the owner of one host, as the driver sees them."""

from __future__ import annotations

import functools
import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Collection, Iterator, Mapping, Sequence, TypeVar, cast

import numpy as np
import ray
import tensorflow as tf

from autodist_ray.checkpoint import mapped
from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import Block, Entry, Span, assemble
from autodist_ray.comm import line, tf_servers
from autodist_ray.comm.admission import is_encrypted
from autodist_ray.comm.deadlocks import Stall, Waits
from autodist_ray.comm.sockets import Gateway, Network
from autodist_ray.comm.tcp import Contact, Endpoint
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.trace.tracer import Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.data.batch import BatchSource
from autodist_ray.errors import AutodistRayError, StrategyError, UnsupportedError, located
from autodist_ray.model import assets, memory, randomness
from autodist_ray.model.variables import ModelVariables
from autodist_ray.payload.lanes import lanes_of
from autodist_ray.payload.shares import Shares
from autodist_ray.protocol import frames
from autodist_ray.protocol.job import DatasetShard, Job
from autodist_ray.protocol.messages import (
    Answer,
    Description,
    HostInfo,
    InferenceOptions,
    Measurements,
    Metadata,
    Needs,
    Outcome,
    Progress,
    Question,
    RankMarks,
    RowCount,
    RowsWanted,
    Stage,
    Steps,
    joined,
)
from autodist_ray.protocol.position import Known
from autodist_ray.runtime import evaluation, training
from autodist_ray.runtime.analysis.description import describe
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.data.backup import Backup
from autodist_ray.runtime.data.inbox import Inbox
from autodist_ray.runtime.data.inputs import Inputs
from autodist_ray.runtime.data.shares import ReplicaShares
from autodist_ray.runtime.devices import Devices, Threads, Worker
from autodist_ray.runtime.evaluation import InferenceStep
from autodist_ray.runtime.programs import CreatedProgram, Program, SentProgram
from autodist_ray.runtime.replica import Replica
from autodist_ray.runtime.state.access import StateAccess
from autodist_ray.runtime.state.bindings import Binding, Bindings
from autodist_ray.runtime.state.changes import Changes
from autodist_ray.runtime.state.owner_state import OwnerState, OwnerVariables
from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.steps.questions import Questions
from autodist_ray.runtime.steps.sent import SentSteps
from autodist_ray.runtime.sync.buckets import Way
from autodist_ray.runtime.sync.build import Links
from autodist_ray.runtime.sync.plan import SyncPlan
from autodist_ray.runtime.sync.ps.server import ParameterServer
from autodist_ray.runtime.sync.siblings import Siblings
from autodist_ray.shipping.parcel import Parcel
from autodist_ray.strategy.auto import Auto, choose
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.plan import compile_plan
from autodist_ray.strategy.resource_spec import DeviceSpec

T = TypeVar("T")
_POLL_S, _ABANDON_S = 0.02, 2.0


class BuiltinEngine(StateAccess):
    """Implements `FullEngine`, which describes each method. Each list has an item for each replica of this host."""

    def __init__(self, job: Job, host: HostInfo) -> None:
        self._bindings, self._changes = Bindings(), Changes()
        self._job, self._host = job, host
        self._devices = Devices(host)
        self._network = Network(host.address, job.secret, job.timeout_s)
        self._endpoints: list[Endpoint] = []
        self._siblings: Siblings | None = None
        self._threads = Threads(host.name, [])
        self._programs: list[Program] = []
        self._inputs: list[Inputs] = []
        self._analyses: list[StepAnalysis] = []
        self._has_empty_shard = False
        self._placed: list[Replica] = []
        self._owner: tuple[OwnerVariables, Endpoint] | None = None
        self._replicas: list[Replica] = []
        self._inference_steps: dict[int, list[InferenceStep]] = {}
        self._questions = Questions()
        self._inbox = Inbox(self._sources_of)
        self._refs: dict[bytes, ray.ObjectRef] = {}
        self._first_values = Bindings()
        self._rows_to_make: Iterator[None] = iter(())

    def create_models(self, replicas: Sequence[DeviceSpec]) -> int | None:
        job, name = self._job, self._host.name
        own = [(rank, device) for rank, device in enumerate(replicas) if device.host_address == name]
        workers = [Worker(rank, self._devices.name_of(device), self._devices.cpu, name) for rank, device in own]
        self._threads = Threads(name, workers)

        def create(worker: Worker) -> tuple[Program, int]:
            with randomness.CREATOR_LOCK:
                job.settings.adopt()
                place = job, worker.rank, len(replicas)
                program = SentProgram(*place, self._questions) if job.is_shipped else CreatedProgram(*place)
                return program, int(np.random.randint(2**31 - 1))

        # In turn, so that a generator seeded at import gives rank 0 the values of one process.
        made = self._threads.in_turn(create)
        self._programs = [program for program, _ in made]
        # The driver now writes the values of a model that it has sent.
        members = (
            each for program in self._programs if job.is_shipped for each in ModelVariables(program.models).members
        )
        self._bindings = Bindings(Binding(member.entry, member.variable, False) for member in members)
        return made[0][1] if made else None

    def assets(self) -> list[Asset]:
        return self._threads.map(lambda program: assets.read(program.models), self._programs[:1])[0]

    def adopt_assets(self, given: Sequence[Asset]) -> list[str]:
        replaced = self._threads.in_turn(lambda worker: assets.adopt(self._program_of(worker).models, given))
        return [name for names in replaced for name in names]

    def open_data(self, seed: int, streams: Mapping[int, Mapping[str, DatasetShard]]) -> list[list[bytes | None]]:
        def open_(program: Program, worker: Worker) -> Inputs:
            return program.open_inputs(seed, streams.get(worker.rank, {}), worker.status.tick)

        self._inputs = self._threads.map(open_, self._programs, self._threads.workers, on_device=False)
        return self._threads.map(Inputs.first_types, self._inputs, on_device=False)

    def describe(self, firsts: Sequence[Sequence[bytes | None]]) -> list[Description]:
        def filled(by_rank: Sequence[bytes | None]) -> list[Types]:
            """A replica that has read nothing yet is taken to be like the first that has."""
            known = next(filter(None, by_rank), None)
            return [pickle.loads(each or known) for each in by_rank] if known else []

        def analyse(worker: Worker) -> StepAnalysis:
            place, tracer = self._threads.workers.index(worker), Tracer(worker.device)
            program, like = self._programs[place], analyses[0].info if analyses and self._job.is_shipped else None
            steps = program.dry_steps(tracer, self._inputs[place].seed, list(map(filled, zip(*firsts))))
            analyses.append(StepAnalysis(program, tracer, steps, like))
            return analyses[-1]

        self._has_empty_shard = any(types[0] is None for types in firsts)
        analyses: list[StepAnalysis] = []
        # Only one thread traces at a time anyway.
        self._analyses = self._threads.in_turn(analyse)
        _check_nothing_is_shared(self._analyses)
        return [describe(*each) for each in zip(self._programs, self._inputs, self._analyses)]

    def build_strategy(self, description: Description, measurements: Measurements | None) -> tuple[bytes, list[str]]:
        builder = self._job.parcel.load("builder")["strategy_builder"]
        if isinstance(builder, Auto):
            measured = (measurements.cluster, measurements.step) if measurements else None
            strategy, reasons = choose(builder, description.graph_item, self._host.resources, measured)
        else:
            strategy, reasons = builder.build(description.graph_item, self._host.resources), []
        if not isinstance(strategy, Strategy):
            raise StrategyError(
                f"{type(builder).__name__}.build must return a Strategy, not {type(strategy).__name__}."
            )
        return strategy.to_bytes(), reasons

    def needs(self, strategy: bytes, description: Description) -> Needs:
        plan = self._plan(strategy, description)
        replicas = plan.strategy.replicas
        has_servers = plan.uses_tf_collectives and len(plan.ranks) > 1
        uses_nccl = plan.uses_tf_collectives and plan.device_way is Way.NCCL
        return Needs(
            replicas,
            has_servers,
            rebuild=has_servers,
            is_global=plan.is_global,
            is_sharded=bool(plan.sharded),
            uses_nccl=uses_nccl,
        )

    def reserve_port(self) -> str:
        return tf_servers.free_address(self._host.address)

    def join_servers(self, addresses: Mapping[str, str], sources: Collection[str]) -> None:
        self._programs, self._inputs, self._analyses = [], [], []
        self._devices.join_collectives(addresses)
        tf_servers.admit_only(addresses[self._host.name], sources)

    def listen(self, strategy: bytes, description: Description) -> Mapping[int, Contact]:
        host, plan, workers = self._host.name, self._plan(strategy, description), self._threads.workers
        if (
            plan.sums_on_gpus(host) or (plan.uses_tf_collectives and len(plan.ranks) == 1)
        ) and not self._job.names_nccl:
            # NCCL's devices find each other by a socket, even inside a host.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if plan.remote or plan.sharded:
            # After a lost host, the slices are larger than the holes that the earlier engine's have left.
            # That engine's variables may still hang in cycles, which its threads let go of only after it was closed.
            gc.collect()
            memory.return_freed_memory()
        gateway = Gateway(self._network) if len(workers) > 1 else None
        endpoints = [self._endpoint(worker.rank, f"rank {worker.rank} on {host}", gateway) for worker in workers]
        if plan.is_global and len(workers) > 1:
            self._siblings = Siblings(plan.ranks[host], self._devices.cpu, endpoints[0])
        others = [rank for rank, device in enumerate(plan.strategy.replicas) if device.host_address != host]
        peer = min(others, key=lambda rank: (rank - workers[0].rank) % plan.size, default=None) if workers else None

        def place(
            program: Program, inputs: Inputs, analysis: StepAnalysis, worker: Worker, endpoint: Endpoint
        ) -> Replica:
            links = Links(plan, endpoint, self._devices.cpu, self._host.group_key, self._siblings)
            worker.status.waiting_for = links.waiting_for
            variables = ReplicaVariables(analysis, plan, worker.rank)
            has_empty = self._has_empty_shard and program.shards_itself
            backup = Backup(endpoint, peer, self._job.secret)
            return Replica(program, inputs, analysis, plan, variables, links, worker.status, backup, has_empty)

        self._placed = self._threads.map(place, self._programs, self._inputs, self._analyses, workers, endpoints)
        self._inputs = []
        found = [binding for placed in self._placed for binding in placed.variables.bindings()]
        if plan.owned_by(host):
            with tf.device(self._devices.cpu):
                variables = OwnerVariables(plan, host)
            self._owner = variables, self._endpoint(plan.owner_number(host), f"the owner on {host}")
            found += variables.bindings()
        self._bindings = Bindings(found)
        self._rows_to_make = self._bindings.make_rows(plan.step)
        return {endpoint.number: endpoint.contact for endpoint in self._endpoints}

    def connect(self, contacts: Mapping[int, Contact]) -> None:
        for endpoint in self._endpoints:
            endpoint.contacts = contacts

    def make_rows(self) -> bool:
        until = time.monotonic() + 1
        return any(time.monotonic() > until for _ in self._rows_to_make)

    def initial_entries(self, stage: Stage) -> list[Entry]:
        if stage is Stage.MODEL:
            self._first_values = Bindings(self._placed[0].variables.first_values(self._job.is_shipped))
        else:
            self._first_values = Bindings(self._replicas[0].optimizers.first_values())
        return self._first_values.entries()

    def read_initial(self, spans: Sequence[Span]) -> list[Block]:
        mapped.drop_pages()
        return assemble(spans, self._first_values.read(spans))

    def finish_stage(self, stage: Stage) -> None:
        self._first_values = Bindings()
        if stage is Stage.OPTIMIZER:
            self._threads.map(Replica.compile, self._replicas)
            if any(replica.plan.remote or replica.plan.sharded for replica in self._replicas):
                memory.return_freed_memory()
            return
        self._threads.map(Replica.build, self._placed)
        self._replicas, self._placed = self._placed, []
        found = [binding for replica in self._replicas for binding in replica.bindings()]
        if self._owner:
            variables, endpoint = self._owner
            with tf.device(self._devices.cpu):
                state = OwnerState(variables)
            self._threads.serve(ParameterServer(variables.plan, state, endpoint).serve, self._devices.cpu)
            for replica in self._replicas if all(shard.rule.exact for _, shard in variables.plan.served) else ():
                replica.links.client.at_hand[endpoint.number] = state.rows
            found, self._changes = found + state.bindings(), state.changes
        self._bindings = Bindings(found)

    def train(self, steps: Steps) -> Outcome | None:
        def run(replica: Replica, source: BatchSource) -> Outcome:
            return training.train(replica, source, steps)

        outcomes = self._chunk(run, self._replicas, self._sources(steps))
        return joined(outcomes) if outcomes else None

    def open_line(self) -> line.Address:
        return line.serve(self._network, self._job.secret, functools.partial(frames.answer, self._call, self._refs))

    def keep_refs(self, refs: Sequence[ray.ObjectRef]) -> None:
        self._refs.clear()
        self._refs.update((ref.binary(), ref) for ref in refs)

    def validate(self, steps: Steps, in_fit: bool) -> Outcome | AutodistRayError | None:
        return self._of_host(self._chunk(lambda replica: evaluation.validate(replica, steps, in_fit), self._replicas))

    def add_trace(self, number: int, parcel: Parcel, how: InferenceOptions | None) -> bool:
        parcel.install()

        def add(replica: Replica) -> tuple[WholeStep, SentSteps]:
            program = cast(SentProgram, replica.program)
            return program.add_trace(number, parcel.load("code")["trace"]), program.steps[number]

        added = self._threads.map(add, self._replicas)
        if how and number not in self._inference_steps:
            make = lambda replica, pair: InferenceStep(replica, pair[1], pair[0], how)
            self._inference_steps[number] = self._threads.map(make, self._replicas, added)
        return all(replica.context.can_run(whole) for replica, (whole, _) in zip(self._replicas, added))

    def expect(self, shares: Sequence[ray.ObjectRef]) -> None:
        self._inbox.expect(shares[0])

    def sees_files(self, files: Sequence[ray.ObjectRef]) -> bool:
        return not self._threads.workers or ray.get(files[0]).are_here()

    def count_rows(self, wanted: Sequence[RowsWanted]) -> list[RowCount]:
        with ThreadPoolExecutor(self._host.threads, "autodist-lane") as threads:
            return list(threads.map(lanes_of(self._host.name).count, wanted))

    def infer(self, number: int, steps: Steps) -> Outcome | AutodistRayError | None:
        return self._of_host(
            self._chunk(
                lambda step, source: step.run(source, steps), self._inference_steps[number], self._sources(steps)
            )
        )

    def drop_step(self, number: int) -> None:
        self._inference_steps.pop(number, None)
        for replica in self._replicas:
            cast(SentProgram, replica.program).steps.pop(number, None)

    def next_question(self, answer: Answer | None) -> Question | None:
        return self._questions.next(answer)

    def hold(self) -> int:
        return max((replica.gate.hold() for replica in self._replicas), default=0)

    def release(self, limit: int | None) -> None:
        for replica in self._replicas:
            replica.gate.release(limit)

    def halt(self, limit: int) -> None:
        for replica in self._replicas:
            replica.gate.halt(limit)
        self._questions.halt()
        self._threads.halt()

    def roll_back(self, limit: int) -> bool:
        for replica, worker in zip(self._replicas, self._threads.workers):
            while worker.is_busy and not replica.is_stuck_in_tensorflow:
                self._end_vain_waits()
                time.sleep(_POLL_S)
        return all(replica.undo.roll_back(replica.gate.done, limit) for replica in self._replicas)

    def abandon(self) -> bool:
        self.halt(0)
        until = time.monotonic() + _ABANDON_S
        while any(worker.is_busy for worker in self._threads.workers):
            if time.monotonic() > until:
                return False
            self._end_vain_waits()
            time.sleep(_POLL_S)
        return not self._devices.has_servers

    def close(self) -> None:
        if self._siblings:
            self._siblings.close()
        for replica in self._replicas:
            replica.links.endpoint.close()
        for worker in self._threads.workers:
            worker.close()
        self._network.close()
        self._threads.join_owner(_ABANDON_S)

    def prepare_profile(self) -> None:
        self._threads.map(lambda replica: replica.profiling.prepare(), self._replicas)
        for endpoint in self._endpoints:
            endpoint.bytes_sent = 0

    def bytes_profiled(self) -> int:
        return sum(endpoint.bytes_sent for endpoint in self._endpoints)

    def metadata(self) -> dict[int, Metadata]:
        return {replica.rank: replica.metadata() for replica in self._replicas}

    def resume(self, saved: Sequence[Metadata], known: Mapping[int, Mapping[int, Known]] | None) -> None:
        resume = lambda replica: replica.resume(saved, None if known is None else known.get(replica.rank, {}))
        self._threads.map(resume, self._replicas, on_device=False)

    def last_marks(self) -> list[RankMarks]:
        own = {replica.rank: replica.inputs.training.take_marks(again=True) for replica in self._replicas}
        return [own, *(replica.backup.take() for replica in self._replicas)]

    def progress(self) -> Sequence[Progress]:
        self._network.watched_at = time.monotonic()
        for endpoint in list(self._endpoints):
            endpoint.beat()
        return self._threads.progress()

    def stalls(self, has_returned: bool) -> list[Stall]:
        resting = {worker.rank for worker in self._threads.workers if not worker.is_busy}
        # If no replica is at work, this host's call may still be on its way here.
        has_begun = has_returned or len(resting) < len(self._threads.workers)
        found = []
        for endpoint in list(self._endpoints):
            if endpoint.number not in resting:
                found.append(endpoint.stall)
            elif has_begun:
                found.append(endpoint.describe_stall(Waits.FOR_NOBODY))
        return [stall for stall in found if stall]

    def _end_vain_waits(self) -> None:
        """After a `halt`, once no replica here can finish another step."""
        busy = [replica for replica, worker in zip(self._replicas, self._threads.workers) if worker.is_busy]
        if self._siblings and all(replica.gate.waits_in_vain() for replica in busy):
            self._siblings.close()

    def _call(self, method: str, arguments: frames.Arguments) -> frames.Result:
        """A call on the direct line."""
        steps = arguments[0]
        try:
            if isinstance(steps, Steps) and steps.is_waited_for and len(self._replicas) == 1:
                # Waking another thread, and being woken by it, would add half a millisecond to every step.
                arguments_here = self._replicas[0], self._sources(steps)[0], steps
                return self._threads.workers[0].run(training.train, *arguments_here, on_device=False)
            return getattr(self, method)(*arguments)
        except Exception as error:
            raise located(error, self._host.name, None) from None

    def _sources(self, steps: Steps) -> Sequence[BatchSource]:
        """Where each replica takes a chunk's batches from."""
        return self._inbox.take(steps.shares) if steps.shares else [each.inputs.training for each in self._replicas]

    def _sources_of(self, shares: Shares) -> list[ReplicaShares]:
        lanes = lanes_of(self._host.name)
        hosts = tuple(tuple(ranks) for each in self._replicas[:1] for ranks in each.plan.ranks.values())
        return [
            ReplicaShares(shares, each.links.collectives, hosts, lanes, each.status.tick) for each in self._replicas
        ]

    def _chunk(self, run: Callable[..., T], *by_replica: Sequence[Replica | InferenceStep | BatchSource]) -> list[T]:
        try:
            return self._threads.map(run, *by_replica, on_device=False)
        finally:
            self._questions.end_chunk()

    def _of_host(self, results: Sequence[Outcome | Exception | None]) -> Outcome | AutodistRayError | None:
        for replica, result in zip(self._replicas, results):
            if isinstance(result, Exception):
                return located(result, self._host.name, replica.rank, replica.status.step_number)
        outcomes = [result for result in results if isinstance(result, Outcome)]
        return joined(outcomes) if outcomes else None

    def _program_of(self, worker: Worker) -> Program:
        return self._programs[self._threads.workers.index(worker)]

    def _plan(self, strategy: bytes, description: Description) -> SyncPlan:
        compiled = compile_plan(Strategy.from_bytes(strategy), description.graph_item, self._host.resources)
        named = [Way.RING, Way.NCCL] if self._job.names_nccl else [Way.RING]
        # TensorFlow's servers cannot encrypt.
        return SyncPlan(compiled, description.step, [] if is_encrypted() else named)

    def _endpoint(self, number: int, name: str, gateway: Gateway | None = None) -> Endpoint:
        self._endpoints.append(Endpoint(self._network, number, name, gateway))
        return self._endpoints[-1]


def _check_nothing_is_shared(analyses: Sequence[StepAnalysis]) -> None:
    seen: set[int] = set()
    for analysis in analyses:
        own = {id(m.variable): m.name for m in analysis.model.members if m.position in analysis.trained}
        own.update((id(vars(optimizer)), type(optimizer).__name__) for optimizer in analysis.optimizers)
        for key in seen.intersection(own):
            raise UnsupportedError(
                f"The replicas of this host share {own[key]}, which a module made when it was imported. "
                "Make it in model_creator, so that each replica has its own."
            )
        seen.update(own)

"""The built-in engine: the replicas and the owner of one host, as the driver sees them."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from typing import Any, Callable, Mapping, Sequence

from autodist_ray.checkpoint.state import Block, Entry, Piece, Span
from autodist_ray.comm.tcp import Contact, Endpoint, Network
from autodist_ray.engine import process
from autodist_ray.engine.builtin import calibration, loop
from autodist_ray.engine.builtin.compat.keras_internals import inner, rate_variable
from autodist_ray.engine.builtin.data import position
from autodist_ray.engine.builtin.devices import Devices, Worker
from autodist_ray.engine.builtin.plan import SyncPlan
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.builtin.state.bindings import Bindings
from autodist_ray.engine.builtin.sync import gradients as gradient_shards
from autodist_ray.engine.builtin.sync.allreduce import uses_collectives
from autodist_ray.engine.builtin.sync.ps.server import ParameterServer
from autodist_ray.engine.builtin.trace import tracer
from autodist_ray.engine.protocol import Description, HostInfo, Needs, Outcome, Progress, Steps
from autodist_ray.errors import StrategyError, UnsupportedError, located
from autodist_ray.job import Job
from autodist_ray.strategy.auto import Auto, choose
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.plan import compile_plan
from autodist_ray.strategy.resource_spec import DeviceSpec


def create(job: Job, host_info: HostInfo) -> BuiltinEngine:
    return BuiltinEngine(job, host_info)


class BuiltinEngine:
    """See `Engine` for what each method does."""

    def __init__(self, job: Job, host_info: HostInfo) -> None:
        self._job, self._host_info = job, host_info
        self._devices = Devices(host_info)
        self._network = Network(host_info.address, job.secret, job.timeout_s)
        self._workers: list[Worker] = []
        self._owner: ParameterServer | None = None
        self._owner_failure: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._endpoints: list[Endpoint] = []
        self._cells, self._first = Bindings(), Bindings()
        tracer.install_hooks()

    def create_models(self, replicas: Sequence[DeviceSpec]) -> int | None:
        name, devices = self._host_info.name, self._devices
        self._workers = [
            Worker(Replica(self._job, rank, len(replicas), devices.name_of(device), devices.cpu), name)
            for rank, device in enumerate(replicas)
            if device.host_address == name
        ]
        # In turn, so that a generator seeded at import gives rank 0 the values of one process.
        seeds = [self._wait([worker.submit(Replica.create_model, on_device=True)])[0] for worker in self._workers]
        return seeds[0] if seeds else None

    def open_data(self, seed: int, streams: Mapping[int, Mapping[str, Any]]) -> list[list[bytes | None]]:
        self._each(lambda replica: replica.open_data(seed, streams.get(replica.rank, {})), on_device=False)
        return self._each(Replica.batch_types, on_device=False)

    def describe(self, batch_types: list[bytes | None], has_empty: bool) -> list[Description]:
        descriptions = self._each(Replica.describe, batch_types, has_empty)
        seen: set[int] = set()
        for worker in self._workers:
            probe = worker.replica.probe
            own = {id(m.variable): m.name for m in probe.inventory.members if probe.is_trained(m.position)}
            own.update((id(vars(optimizer)), type(optimizer).__name__) for optimizer in probe.optimizers)
            for key in seen.intersection(own):
                raise UnsupportedError(
                    f"The replicas of this host share {own[key]}, which a module made when it was imported. "
                    "Make it in model_creator, so that each replica has its own."
                )
            seen.update(own)
        return descriptions

    def measure_rows(self) -> list[Any]:
        found = {
            worker.replica: result for worker, result in zip(self._workers, self._each(calibration.rows)) if result
        }
        self._timers = {replica: timer for replica, (_, timer) in found.items()}
        return [rows for rows, _ in found.values()]

    def measure_step(self) -> list[float]:
        """Apart from the tracing, so that all hosts compute at once, as they will in training."""
        timers, self._timers = self._timers, {}
        return self._each(lambda replica: timers[replica]() if replica in timers else 0.0)

    def open_gauge(self, number: int) -> Contact:
        self._gauge = Endpoint(self._network, number, f"host {self._host_info.name}")
        return self._gauge.contact

    def measure_host(self, contacts: Mapping[int, Contact], description: Description) -> Any:
        self._gauge.contacts = contacts
        return calibration.host(self._gauge, description.step_info)

    def build_strategy(self, description: Description, measurements: Any) -> tuple[bytes, list[str]]:
        builder = self._job.parcel.load("builder")["strategy_builder"]
        if isinstance(builder, Auto):
            strategy, reasons = choose(builder, description.graph_item, self._host_info.resources, measurements)
        else:
            strategy, reasons = builder.build(description.graph_item, self._host_info.resources), []
        if not isinstance(strategy, Strategy):
            raise StrategyError(
                f"{type(builder).__name__}.build must return a Strategy, not {type(strategy).__name__}."
            )
        return strategy.to_bytes(), reasons

    def needs(self, strategy: bytes, description: Description) -> Needs:
        plan = self._routes(strategy, description).plan
        spans_hosts = len({device.host_address for device in plan.replicas}) > 1
        servers = spans_hosts and uses_collectives(plan)
        return Needs(plan.replicas, servers, rebuild=servers)

    def reserve_port(self) -> str:
        return process.free_address(self._host_info.address)

    def join_servers(self, addresses: Mapping[str, str]) -> None:
        self._workers = []
        self._devices.join_collectives(list(addresses.values()), list(addresses).index(self._host_info.name))

    def listen(self, strategy: bytes, description: Description) -> Mapping[int, Contact]:
        host, routes = self._host_info.name, self._routes(strategy, description)
        by_rank = {
            w.replica.rank: self._endpoint(w.replica.rank, f"rank {w.replica.rank} on {host}") for w in self._workers
        }
        self._each(lambda replica: replica.bind(routes, by_rank[replica.rank]))
        if any(getattr(shard.rule, "owner", None) == host for _, shard in routes.served):
            endpoint = self._endpoint(routes.owner_number(host), f"the owner on {host}")
            self._owner = ParameterServer(host, routes, endpoint, self._devices.cpu)
        self._collect_cells(lambda replica: replica.holdings.model_cells())
        return {endpoint.number: endpoint.contact for endpoint in self._endpoints}

    def connect(self, contacts: Mapping[int, Contact]) -> None:
        for endpoint in self._endpoints:
            endpoint.contacts = contacts

    def initial_entries(self, stage: str) -> list[Entry]:
        holdings = self._workers[0].replica.holdings
        self._first = Bindings(holdings.first_weights() if stage == "model" else holdings.first_optimizer_state())
        return self._first.entries()

    def read_initial(self, spans: Sequence[Span]) -> list[Piece]:
        return self._first.read(spans)

    def finish_stage(self, stage: str) -> None:
        self._first = Bindings()
        if stage == "model":
            self._each(lambda replica: replica.holdings.build_optimizers())
            if self._owner:
                self._owner.make_updaters()
                threading.Thread(target=self._serve, args=(self._owner,), name="autodist-owner", daemon=True).start()
            self._collect_cells(Replica.cells)
        else:
            self._each(Replica.compile)
            if any(worker.replica.routes.remote for worker in self._workers):
                gradient_shards.return_freed_memory()

    def train(self, steps: Steps) -> Outcome | None:
        outcomes = self._each(loop.train, steps, on_device=False)
        if not outcomes:
            return None
        spans = {rank: own for outcome in outcomes for rank, own in outcome.spans.items()}
        value = next((outcome.value for outcome in outcomes if outcome.value is not None), None)
        return outcomes[0]._replace(value=value, rows=sum(outcome.rows for outcome in outcomes), spans=spans)

    def validate(self, limit: int | None) -> list[Any]:
        results = self._each(loop.validate, limit, on_device=False)
        return [
            located(result, self._host_info.name, worker.replica.rank) if isinstance(result, Exception) else result
            for worker, result in zip(self._workers, results)
        ]

    def learning_rate(self) -> float | None:
        optimizers = self._workers[0].replica.probe.optimizers
        return float(inner(optimizers[0]).learning_rate) if optimizers else None

    def set_learning_rate(self, rate: float) -> None:
        for worker in self._workers:
            rate_variable(worker.replica.probe.optimizers[0]).assign(rate)

    def prepare_profile(self) -> None:
        self._each(lambda replica: replica.steps[True].for_types(replica.types))
        for endpoint in self._endpoints:
            endpoint.bytes_sent = 0

    def bytes_profiled(self) -> int:
        return sum(endpoint.bytes_sent for endpoint in self._endpoints)

    def entries(self) -> list[Entry]:
        return self._cells.entries()

    def read(self, spans: Sequence[Span]) -> list[Piece]:
        return self._cells.read(spans)

    def write(self, blocks: Sequence[Block]) -> None:
        self._cells.write(blocks)

    def bookmarks(self) -> dict[int, Any]:
        return {worker.replica.rank: position.bookmark(worker.replica) for worker in self._workers}

    def return_to(self, marks: Sequence[Mapping[str, Any]]) -> None:
        self._each(position.return_to, marks, on_device=False)

    def progress(self) -> Sequence[Progress]:
        self._network.watched_at = time.monotonic()
        if self._owner_failure.done():
            self._owner_failure.result()
        return [worker.progress() for worker in self._workers]

    def _routes(self, strategy: bytes, description: Description) -> SyncPlan:
        plan = compile_plan(Strategy.from_bytes(strategy), description.graph_item, self._host_info.resources)
        return SyncPlan(plan, description.step_info)

    def _endpoint(self, number: int, name: str) -> Endpoint:
        self._endpoints.append(Endpoint(self._network, number, name))
        return self._endpoints[-1]

    def _collect_cells(self, of_replica: Callable[[Replica], list[Any]]) -> None:
        found = [cell for worker in self._workers for cell in of_replica(worker.replica)]
        self._cells = Bindings(found + (self._owner.cells() if self._owner else []))

    def _serve(self, owner: ParameterServer) -> None:
        try:
            owner.serve()
        except BaseException as error:
            self._owner_failure.set_exception(located(error, self._host_info.name, None))

    def _each(self, function: Callable[..., Any], *args: Any, on_device: bool = True) -> list[Any]:
        return self._wait([worker.submit(function, *args, on_device=on_device) for worker in self._workers])

    def _wait(self, futures: Sequence[concurrent.futures.Future[Any]]) -> list[Any]:
        """The first error ends the wait: the other replicas may be waiting for the one that failed."""
        pending = set(futures)
        while pending:
            done, _ = concurrent.futures.wait({*pending, self._owner_failure}, return_when="FIRST_COMPLETED")
            for future in done:
                future.result()
            pending -= done
        return [future.result() for future in futures]

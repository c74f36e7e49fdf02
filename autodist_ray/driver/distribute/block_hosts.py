"""The hosts of one `distribute()` block: takes them, starts runs on them, and frees them."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Callable

import ray

from autodist_ray.cluster import devices, placement
from autodist_ray.cluster.config import Failure, FailureConfig, Scaling, Statistics, as_config
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import choose_hosts, layout_of, shapes_wanted
from autodist_ray.cluster.pool import Pool
from autodist_ray.common.log import announce
from autodist_ray.compat import tf_internals
from autodist_ray.driver import arguments, layout, startup
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.measuring import Remembered
from autodist_ray.driver.monitoring.reporter import Reporter
from autodist_ray.driver.monitoring.tally import Tally
from autodist_ray.driver.startup import Extent, Run
from autodist_ray.driver.state.routes import Routes
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.driver.training import setup_for
from autodist_ray.errors import PlacementError, UnsupportedError
from autodist_ray.model.sending import SentModel
from autodist_ray.payload.batches import SentBatch
from autodist_ray.strategy import AllReduce, Auto, FullySharded, Strategy
from autodist_ray.strategy.message import additions
from autodist_ray.strategy.resource_spec import DeviceType

Start = Callable[[SentModel, int, bool, Callable[[Routes], None]], Supervisor]
"""Takes a program's model, the bytes of its weights, whether it has sharded tables, and its `Setup.first_values`."""
# For a smaller model that only infers, measuring the hosts would take longer than it could save.
_SURELY_FITS_BYTES = 256 << 20


class BlockHosts:
    """The arguments are `distribute`'s, and are checked at once. `script` names the block in the cluster's status."""

    def __init__(
        self,
        builder: Builder,
        scaling: Scaling,
        failure: Failure,
        batch_statistics: Statistics,
        script: str | None = None,
    ) -> None:
        engine, chosen, ready = arguments.choose_engine(builder)
        if engine != arguments.BUILTIN:
            raise UnsupportedError("distribute() needs Keras 3, and a builder from autodist_ray.strategy.")
        self._failure = as_config("failure_config", failure, FailureConfig)
        self._patience = arguments.first_patience(failure, self._failure)
        self._builder, self._request = builder, arguments.as_request(scaling, ready)
        self.is_local = arguments.checked_statistics(batch_statistics) == "local"
        self.on_gpus = False
        """A guess, until a run has started."""
        # With local statistics, the number of replicas would change the answer.
        self.pool = Pool(can_narrow=layout.is_open(self._request, chosen) and not self.is_local)
        self._remembered, self._announced = Remembered(), ""
        self._has_preloaded = False
        self._connection: Connection | None = None
        self.tally = Tally()
        self._reporter = Reporter(self.tally, script)
        self.in_cluster = 0
        """How many hosts could train, when it last connected."""

    def connect(self) -> None:
        if self._connection is None:
            shapes = shapes_wanted(self._request)
            self._connection = Connection(self._request)
            is_free_to = getattr(self._request, "use_gpu", False) is None and "GPU" in ray.cluster_resources()
            self.on_gpus = is_free_to or any(gpus for _, gpus in shapes)
            self.in_cluster = sum(bool(node.gpus if self.on_gpus else node.cpus) for node in placement.nodes_in_reach())
            self._reporter.start()

    def preload(self, only_first: bool) -> None:
        """Once. `only_first` holds where the number of hosts is open."""
        if not self._has_preloaded:
            self._has_preloaded, request = True, devices.settled(self._request, quietly=True)
            is_open = self.pool.can_narrow and not tf_internals.is_deterministic()
            startup.preload(self.pool, request, only_first and is_open)

    def preload_if_harmless(self, only_first: bool) -> None:
        """Before the script has asked for anything. It may still want to call `ray.init`, or need the CPUs itself."""
        if ray.is_initialized():
            with contextlib.suppress(PlacementError):
                wanted = choose_hosts(devices.settled(self._request, quietly=True), placement.nodes_in_reach())
                if not any(host.gpus or 2 * host.cpus > host.node.cpus for host in wanted):
                    self.preload(only_first)

    @property
    def follows_timing(self) -> bool:
        """Whether the layout is ours to choose by what steps take, the driver included."""
        return self.pool.can_narrow and not (self.on_gpus or tf_internals.is_deterministic())

    def has_more_than(self, run: Run) -> bool:
        """Whether `Extent.ALL` would give more hosts than that run has."""
        known = max(len(self._remembered.hosts), len(self.pool.team.hosts) if self.pool.team else 0)
        return self.pool.can_narrow and (self.pool.has_passed_over_hosts or known > len(run.team.hosts))

    def starter(self, trains: bool, extent: Extent, batch: SentBatch, one_host_s: float | None) -> Start:
        """For a `Program`."""

        def start(
            model: SentModel, nbytes: int, is_sharded: bool, first_values: Callable[[Routes], None]
        ) -> Supervisor:
            own = Extent.ALL if is_sharded else extent
            input_s = batch.load_s() if own is Extent.BEST and self.pool.can_narrow else 0.0
            engine, builder, ready = arguments.choose_engine(self._builder if trains else self._for_inference(nbytes))
            setup = setup_for(engine, builder, {"model": model}, self._failure.timeout_s, self.pool, is_shipped=True)
            setup = dataclasses.replace(setup, extent=own, remembered=self._remembered, first_values=first_values)
            setup = dataclasses.replace(setup, one_host_s=one_host_s, input_s=input_s, tally=self.tally)
            supervisor = Supervisor(setup, self._request, ready, self._failure, self._patience)
            run = supervisor.run
            self.on_gpus = all(device.device_type is DeviceType.GPU for device in run.replicas)
            if one_host_s or layout_of(run.team.hosts) != self._announced:
                self._announced = layout_of(run.team.hosts)
                announce(run.layout)
            return supervisor

        return start

    def _for_inference(self, nbytes: int) -> Builder:
        """With no gradients, all that is left to choose is whether weights of so many bytes are sharded."""
        builder = self._builder or Auto()
        if isinstance(builder, Strategy):
            return FullySharded() if "sharding" in additions(builder) else AllReduce()
        is_open = isinstance(builder, Auto) and nbytes >= _SURELY_FITS_BYTES
        return builder if is_open or isinstance(builder, FullySharded) else AllReduce()

    def announce_driver(self, name: str, why: str) -> None:
        self._announced = ""
        announce(f"Running {name} on the driver for now: {why}.")

    def free_if_unused(self) -> None:
        if not self.pool.in_use:
            self.pool.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        try:
            self.pool.close()
        finally:
            self.pool.threads.forget()
            self._remembered, self._has_preloaded = Remembered(), False
            self._reporter.finish()
            if connection:
                connection.close()

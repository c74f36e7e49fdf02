"""Takes reserved hosts to the point where they can train."""

from __future__ import annotations

import contextlib
import enum
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import ray

from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import BATCH_BYTES, Entry
from autodist_ray.cluster import versions
from autodist_ray.cluster.cores import Cores, ThreadChoice
from autodist_ray.cluster.hosts import Request, layout_of, resources_of
from autodist_ray.cluster.placement import Held, Patience, Placement, reserve
from autodist_ray.cluster.pool import Pool
from autodist_ray.cluster.survivors import Survivors
from autodist_ray.cluster.team import PendingCall, Team
from autodist_ray.comm.admission import is_encrypted
from autodist_ray.common import checks
from autodist_ray.common.log import announce, logger
from autodist_ray.driver import measuring
from autodist_ray.driver.balance import Balance
from autodist_ray.driver.measuring import Remembered
from autodist_ray.driver.monitoring.tally import Tally
from autodist_ray.driver.recovery.policy import Hosts
from autodist_ray.driver.state.routes import KeptTables, Routes
from autodist_ray.errors import ConfigError, PlacementError, TrainingError, UnsupportedError
from autodist_ray.protocol.engine import Engine, FullEngine, HostEngine
from autodist_ray.protocol.job import DatasetShard, Job
from autodist_ray.protocol.messages import Description, HostInfo, Measurements, Stage
from autodist_ray.shipping.settings import Settings
from autodist_ray.strategy.auto import Auto
from autodist_ray.strategy.message import Strategy, rename_hosts
from autodist_ray.strategy.plan import in_rank_order
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType, ResourceSpec

if TYPE_CHECKING:
    from ray.data import Dataset

    from autodist_ray.cluster.ray_data.shared import SharedDatasets


# A deadline meant for one step would be too short for loading TensorFlow, or for building a model.
_IMPORT_S, _CREATORS_S = 120.0, 30.0
_REPLACEMENT_S = 30.0
_has_told_of_nccl = False


class Extent(enum.Enum):
    """How many of a pool's hosts a run takes, where that is left open."""

    DRIVER = enum.auto()
    """None, so no run is started: the driver takes the steps."""
    FIRST = enum.auto()
    """One, with nothing measured, which is the soonest start."""
    BEST = enum.auto()
    ALL = enum.auto()


@dataclass(frozen=True)
class Setup:
    job: Job
    auto: Auto | None = None
    """The builder, if it wants measurements."""
    datasets: Mapping[str, Dataset] = field(default_factory=dict)
    assets: Sequence[Asset] | None = None
    """Default: those of rank 0."""
    pool: Pool | None = None
    """Default: hosts and runners of the run's own."""
    shards_itself: bool = False
    """Whether each replica reads a shard of the data that depends on how many there are."""
    shared_datasets: SharedDatasets | None = None
    """Of the `datasets`."""
    threads: ThreadChoice = field(default_factory=ThreadChoice)
    """Those of the `pool`, if there is one."""
    remembered: Remembered = field(default_factory=Remembered)
    tally: Tally = field(default_factory=Tally)
    extent: Extent = Extent.ALL
    one_host_s: float | None = None
    """What real steps have taken there."""
    input_s: float = 0.0
    """For one thread to decode a whole batch, which the replicas do."""
    first_values: Callable[[Routes], None] | None = None
    """For a model that is sent without its values: writes its weights.

    Every replica gets all of them if the step is to be timed. Otherwise they go only to where the strategy puts them.
    """

    def reserve(
        self, request: Request, patience: Patience, prefer: Sequence[str] = (), held: Held | None = None
    ) -> Placement:
        return (self.pool.reserve if self.pool else reserve)(request, patience, prefer, held)


@dataclass
class Run:
    """A team that is ready to train."""

    team: Team
    resources: ResourceSpec
    replicas: Sequence[DeviceSpec]
    description: Description
    strategy: Strategy
    assets: Sequence[Asset] = ()
    reasons: Sequence[str] = ()
    measurements: Measurements | None = None
    entries: list[Entry] | None = None
    compile_s: Sequence[float] = ()
    routes: Routes | None = None
    kept_tables: KeptTables | None = None
    """Of the snapshot from which the owners count their changes."""
    has_warned_of_storage: bool = False
    is_global: bool = False
    """Whether the replicas compute what one process would on their joined batch."""
    is_sharded: bool = False
    """Whether they store some variable in slices, and so take every step together."""
    uses_nccl: bool = False
    """For its gradients."""
    balance: Balance = field(default_factory=Balance)
    """Of the batches that the driver deals."""
    layout: str = ""
    """What it took and why, in one line."""
    is_provisional: bool = False
    """Whether it is on one host only because that starts soonest."""

    @property
    def lead(self) -> int:
        """The index of the host of rank 0."""
        return host_index(self.team, self.replicas[0].host_address)


class Survey(NamedTuple):
    """A team that has traced the step, and has no strategy yet."""

    team: Team
    replicas: Sequence[DeviceSpec]
    description: Description
    assets: Sequence[Asset]
    measurements: Measurements | None


def hold(pool: Pool, request: Request, only_first: bool = False) -> Team:
    """The pool's runners, before any run has loaded an engine. It does not wait for hosts."""
    pool.team = pool.team or Team((pool.reserve_first if only_first else pool.reserve)(request, Patience(0)), _IMPORT_S)
    return pool.team


def preload(pool: Pool, request: Request, only_first: bool) -> None:
    """Have the hosts load TensorFlow while the driver does something else, if they are free now."""
    with contextlib.suppress(PlacementError):
        for runner in hold(pool, request, only_first).runners:
            runner.preload.remote(Settings.of_this_process(with_objects=False))


def host_index(team: Team, name: str) -> int:
    return [host.name for host in team.hosts].index(name)


def start_runners(placement: Placement, setup: Setup, survivors: Survivors | None = None) -> Team:
    """The placement is the team's from here on, and is freed if this fails."""
    job, pool = setup.job, setup.pool
    make = lambda: Team(placement, max(job.timeout_s, _IMPORT_S), survivors)
    team = pool.lend(make, len(placement.hosts)) if pool else make()
    with _closing_on_error(team):
        team.patience_s = max(job.timeout_s, _IMPORT_S)
        # What other jobs hold depends on the moment, which a deterministic run's bits must not.
        minds_others = not job.settings.is_deterministic
        threads = setup.threads.for_hosts(team.hosts, lambda: _cores_of(team), minds_others)
        team.threads = sum(threads)
        differences = versions.differences(versions_of(team))
        if differences:
            logger.warning("Versions differ, which can stop a run or change its results: %s.", differences)
        resources, shared, key = resources_of(team.hosts), ray.put(job), 1 + secrets.randbelow(1 << 30)
        host_infos = [HostInfo(host.name, host.node.address, n, resources, key) for host, n in zip(team.hosts, threads)]
        starts = [runner.start.remote(shared, info, team.slot) for runner, info in zip(team.runners, host_infos)]
        team.gather([PendingCall(index, ref) for index, ref in enumerate(starts)])
    return team


@contextlib.contextmanager
def _closing_on_error(team: Team) -> Iterator[None]:
    try:
        yield
    except BaseException:
        team.close()
        raise


def _cores_of(team: Team) -> list[Cores]:
    return team.gather([PendingCall(index, runner.cores.remote()) for index, runner in enumerate(team.runners)])


def has_chosen_kernels(team: Team) -> bool:
    """Whether a runner has loaded TensorFlow with other kernels than it would use by itself."""
    return any(
        team.gather([PendingCall(at, runner.has_chosen_kernels.remote()) for at, runner in enumerate(team.runners)])
    )


def versions_of(team: Team) -> dict[str, versions.Versions]:
    calls: list[PendingCall[Any]] = [
        PendingCall(index, runner.versions.remote()) for index, runner in enumerate(team.runners)
    ]
    own = versions.installed()
    return {"the driver": own, **{host.name: found for host, found in zip(team.hosts, team.gather(calls))}}


def join_servers(team: Team) -> None:
    team.note_servers()
    if is_encrypted() and len(team.hosts) > 1:
        logger.warning("RAY_USE_TLS is set, but AutoDist sends tensors by TensorFlow's servers, which cannot encrypt.")
    addresses = dict(zip((host.name for host in team.hosts), team.everywhere(HostEngine.reserve_port)))
    nodes = [host.node.address for host in team.hosts]
    asked: list[PendingCall[set[str]]] = [
        PendingCall(at, each.sources_towards.remote(nodes)) for at, each in enumerate(team.runners)
    ]
    team.everywhere(HostEngine.join_servers, addresses, {source for own in team.gather(asked) for source in own})


def start(placement: Placement, setup: Setup, strategy: Strategy | None, survivors: Survivors | None = None) -> Run:
    team = start_runners(placement, setup, survivors)
    if strategy is not None and len(team.hosts) == 1:
        with _closing_on_error(team):
            strategy = rename_hosts(strategy, dict.fromkeys(("localhost", "127.0.0.1"), team.hosts[0].name))
    return make_ready(survey(team, setup, strategy), setup, strategy)


def survey(team: Team, setup: Setup, strategy: Strategy | None = None) -> Survey:
    """It closes the team if it fails, as `make_ready` does."""
    with _closing_on_error(team):
        team.patience_s, resources = max(setup.job.timeout_s, _CREATORS_S), resources_of(team.hosts)
        replicas = in_rank_order(resources.replicas if strategy is None else strategy.graph_config.replicas, resources)
        description, assets = _describe(team, setup, replicas)
        measurements = None
        if setup.auto is not None and strategy is None:
            fits = measuring.fits_whole(team, description)
            if fits and setup.first_values:
                setup.first_values(Routes(team, None))
            measurements = measuring.measure(team, description, setup.job, setup.remembered, fits)
    return Survey(team, replicas, description, assets, measurements)


def make_ready(surveyed: Survey, setup: Setup, strategy: Strategy | None = None) -> Run:
    team = surveyed.team
    with _closing_on_error(team):
        run = _plan(surveyed, setup, strategy)
        contacts = team.everywhere(Engine.listen, ray.put(run.strategy.to_bytes()), run.description)
        team.everywhere(Engine.connect, {number: contact for own in contacts for number, contact in own.items()})
        has_weights = run.measurements and run.measurements.fits_whole and run.description is surveyed.description
        if setup.first_values and not has_weights:
            setup.first_values(Routes.ask(team))
        while run.description.step.first_rows and any(team.everywhere(FullEngine.make_rows)):
            pass
        for stage in Stage:
            _spread_first_values(run, stage)
            team.everywhere(Engine.finish_stage, stage)
        team.patience_s = setup.job.timeout_s
    return run


def _spread_first_values(run: Run, stage: Stage) -> None:
    """From the host of rank 0 to those that hold them."""
    team, entries = run.team, run.team.on(run.lead, Engine.initial_entries, stage)
    is_worth_asking = run.description.step.variables and sum(entry.nbytes for entry in entries) > BATCH_BYTES
    routes = Routes.ask(team) if is_worth_asking else Routes(team, None)
    for spans in routes.batches(entries):
        values = team.submit(run.lead, Engine.read_initial, spans).ref
        team.gather([team.submit(index, Engine.write, values) for index in routes.holders(spans)])


def start_again(before: Run, wanted: Hosts, request: Request, setup: Setup, survivors: Survivors | None) -> Run:
    """It takes over the survivors, or ends them."""
    try:
        return _start_again(before, wanted, request, setup, survivors)
    except TrainingError as error:
        if not (survivors and survivors.were_used):
            raise
        # Some code cannot be imported twice in a process.
        logger.warning("Replacing the runners that were kept, as they could not start again. %s", error)
    finally:
        if survivors:
            survivors.close()
    return _start_again(before, wanted, request, setup, None)


def _start_again(before: Run, wanted: Hosts, request: Request, setup: Setup, survivors: Survivors | None) -> Run:
    hosts, wait_s, reserved = tuple(before.team.hosts), setup.job.timeout_s, None
    held = survivors.held if survivors else None
    try:
        if wanted is not Hosts.ANY:
            waits = {Hosts.SAME: wait_s, Hosts.SAME_THEN_FEWER: min(wait_s, _REPLACEMENT_S)}
            reserved = setup.reserve(hosts, Patience(waits.get(wanted, 0)), held=held)
    except PlacementError:
        if wanted is Hosts.SAME:
            raise
    if reserved is None:
        reserved = setup.reserve(request, Patience(wait_s), [host.node.address for host in hosts], held)
        logger.warning("Going on with %s.", layout_of(reserved.hosts))
        return start(reserved, setup, None, survivors)
    names = {old.name: new.name for old, new in zip(hosts, reserved.hosts)}
    run = start(reserved, setup, rename_hosts(before.strategy, names), survivors)
    run.reasons = before.reasons
    return run


def check_spare_cpu(team: Team) -> None:
    """For Ray Data."""
    if ray.util.get_current_placement_group() is None:
        spare = ray.cluster_resources().get("CPU", 0) - sum(host.cpus for host in team.hosts)
        if spare < 1:
            raise PlacementError(
                "The replicas take all of the cluster's CPUs, which leaves none for Ray Data to read the datasets. "
                "Lower cpus_per_replica or the number of replicas, or add CPUs."
            )


def _plan(surveyed: Survey, setup: Setup, strategy: Strategy | None) -> Run:
    team, replicas, description, assets, measurements = surveyed
    resources = resources_of(team.hosts)
    chief = host_index(team, resources.chief)
    reasons: list[str] = []
    if strategy is None:
        measurements = measurements and measuring.with_xla_trial(team, measurements, setup.job.timeout_s)
        data, reasons = team.on(chief, Engine.build_strategy, description, measurements)
        strategy = Strategy.from_bytes(data)
    needs = team.on(chief, Engine.needs, strategy.to_bytes(), description)
    if needs.warning:
        logger.warning(needs.warning)
    if needs.servers:
        join_servers(team)
    else:
        _tell_of_nccl(needs.replicas, measurements)
    if needs.rebuild or tuple(needs.replicas) != replicas:
        description, assets = _describe(team, setup, needs.replicas)
    for warning in description.warnings:
        logger.warning(warning)
    run = Run(team, resources, needs.replicas, description, strategy, assets, reasons, measurements)
    run.is_global, run.is_sharded, run.uses_nccl = needs.is_global, needs.is_sharded, needs.uses_nccl
    return run


def _tell_of_nccl(replicas: Sequence[DeviceSpec], measurements: Measurements | None) -> None:
    """Once for a process. NCCL between hosts stays the user's choice, as it needs TensorFlow's servers."""
    global _has_told_of_nccl
    is_on_gpus = all(device.device_type is DeviceType.GPU for device in replicas)
    if (
        is_on_gpus
        and len({device.host_address for device in replicas}) > 1
        and not (_has_told_of_nccl or is_encrypted())
    ):
        _has_told_of_nccl = True
        speed = f", at a measured {measurements.cluster.bandwidth * 8e-9:.1f} Gbit/s" if measurements else ""
        announce(
            f"Between hosts, gradients go through each host's memory and over TCP{speed}. "
            'If your network is faster than that, try AllReduce(all_reduce_spec="NCCL").'
        )


def _describe(team: Team, setup: Setup, replicas: Sequence[DeviceSpec]) -> tuple[Description, Sequence[Asset]]:
    team.ranks = [[r for r, device in enumerate(replicas) if device.host_address == host.name] for host in team.hosts]
    lead = host_index(team, replicas[0].host_address)
    drawn = team.everywhere(Engine.create_models, replicas)[lead]
    assets = team.on(lead, Engine.assets) if setup.assets is None else setup.assets
    replaced = (
        {name for host in team.everywhere(Engine.adopt_assets, ray.put(assets)) for name in host} if assets else ()
    )
    seed = (drawn or 0) if setup.job.seed is None else setup.job.seed
    opened = team.everywhere(Engine.open_data, seed, _streams(team, setup))
    firsts = dict(pair for ranks, own in zip(team.ranks, opened) for pair in zip(ranks, own))
    if not any(types[0] for types in firsts.values()):
        raise ConfigError("The training data is empty on every replica.")
    described = team.everywhere(Engine.describe, [firsts[rank] for rank in sorted(firsts)])
    by_rank = {rank: each for ranks, own in zip(team.ranks, described) for rank, each in zip(ranks, own)}
    for rank, other in by_rank.items():
        for what, value in other.signature.items():
            if value != by_rank[0].signature[what]:
                raise UnsupportedError(
                    f"Ranks 0 and {rank} differ in their {what}, so they would not train the same thing: "
                    f"{checks.brief(by_rank[0].signature[what])} against {checks.brief(value)}."
                    + (f" The replicas also made {', '.join(sorted(replaced))} differently." if replaced else "")
                )
        for own, theirs in zip(by_rank[0].digests, other.digests):
            if own[0] != theirs[0]:
                raise UnsupportedError(
                    f"The model's step differs between ranks 0 and {rank}, at {own[1]}, so there is no one model to "
                    "train. Make every constant in it the same on all replicas: not from the rank, nor unseeded."
                )
    return by_rank[0], assets


def _streams(team: Team, setup: Setup) -> dict[int, Mapping[str, DatasetShard]]:
    """One shard of each Ray dataset for each replica. Unequal shards drop no row."""
    if not setup.shared_datasets:
        return {}
    check_spare_cpu(team)
    size = sum(map(len, team.ranks))
    return {rank: setup.shared_datasets.shards(rank, size) for rank in range(size)}

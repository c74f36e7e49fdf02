"""Every call that the driver makes of an engine, and the plain values that pass between them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Collection, Dict, List, Mapping, NamedTuple, Protocol, Sequence

import numpy as np

from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import Block, Entry, Piece, Span
from autodist_ray.engine.builtin.data.position import Known, Marks
from autodist_ray.engine.builtin.trace.step_info import StepInfo
from autodist_ray.errors import AutodistRayError
from autodist_ray.strategy.cost_inputs import ClusterCosts, GpuCosts, StepCosts
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.resource_spec import DeviceSpec, ResourceSpec

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from autodist_ray.cluster.ray_data import Shard
    from autodist_ray.comm.tcp import Contact
    from autodist_ray.engine.builtin.data.sent import SentBatch
    from autodist_ray.engine.builtin.data.sources import Form
    from autodist_ray.parcel import Parcel

Logs = Dict[str, Any]
"""Metrics by name: floats or arrays."""
Metadata = Mapping[str, Any]
"""A replica's state that is not a tensor, as JSON values. docs/recovery.md lists it."""
TableRows = Dict[str, List[np.ndarray]]
"""For each table, the distinct rows of each of a few batches."""
RankMarks = Mapping[int, Mapping[int, Sequence[Marks]]]
"""Of the rows that were read, by rank and then by stream."""


class Stage(enum.Enum):
    """What gets its first values, in this order. The value starts the keys of those tensors."""

    MODEL = "model"
    OPTIMIZER = "optimizer"


class Activity(enum.Enum):
    INPUT = "input"
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    WAITING = "waiting"


class Interval(NamedTuple):
    activity: Activity
    start: float
    end: float


@dataclass(frozen=True)
class HostInfo:
    """A runner's place in the job."""

    name: str
    address: str
    cpus: float
    resources: ResourceSpec
    group_key: int = 1
    """For TensorFlow's collectives, which remember every shape and unfinished call of a group while a process lives."""


class Progress(NamedTuple):
    rank: int | None
    ticks: int
    """Rises with every batch."""
    rows: int = 0
    waiting_for: str | None = None
    stack: str = ""
    """Empty while the replica has no work."""
    steps: int = 0
    """Since the last fresh stretch."""


@dataclass(frozen=True)
class Description:
    """What tracing the step revealed. The driver reads it without importing TensorFlow."""

    graph_item: GraphItem
    signature: Mapping[str, object]
    """Equal on every replica, or they are not training the same thing."""
    batch_types: bytes = b""
    """Pickled."""
    step: StepInfo = StepInfo((), (), ())  # noqa: RUF009
    """Empty on the AutoDist engine."""
    is_compiled: bool = False
    has_validation: bool = False
    is_endless: bool = False
    has_only_arrays: bool = False
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    weights: Sequence[int] = ()
    """The positions of the variables that `get_weights` lists."""
    unmergeable: Mapping[str, str] = field(default_factory=dict)
    """For "training" or "validation", why its metrics cannot be reported."""
    digests: Sequence[tuple[bytes, str]] = ()
    """For each op of a compiled model's steps: what must be equal on every replica, and the op's name."""
    warnings: Sequence[str] = ()


class HostCosts(NamedTuple):
    """What one host measured. Those from `alone_s` to `multiply_s` come from the first host alone."""

    free_bytes: float
    latency_s: float
    bandwidth: float
    send_s_per_byte: float
    crowded_s: float
    """For a sample update, while all hosts make one."""
    alone_s: float = 0.0
    update_s_per_byte: float = 0.0
    add_s_per_byte: float = 0.0
    multiply_s: float = 0.0
    gpus: GpuCosts | None = None


class Measurements(NamedTuple):
    cluster: ClusterCosts
    step: StepCosts


class Needs(NamedTuple):
    """What a strategy asks of the hosts."""

    replicas: Sequence[DeviceSpec]
    servers: bool = False
    """TensorFlow's own servers, joined into a cluster."""
    rebuild: bool = False
    """The models must be made again once the servers are joined."""
    warning: str | None = None
    joins: bool = False
    """Whether the replicas' batches are joined."""


class Steps(NamedTuple):
    """A stretch of steps."""

    length: int
    fresh: bool = True
    """Whether it starts a call of `train` or an epoch, which resets the metrics."""
    to_end: bool = False
    """Stop when the data ends, instead of starting it again."""
    measured: bool = False
    profiled: bool = False
    first: int = 0
    """How many steps came before, for errors to count from."""
    pauses: bool = False
    """For a validation: more of it may follow."""
    hashes_rows: bool = False
    """Whether to return the hashes of the rows that the replicas read, in `Outcome.marks`."""
    takes_summaries: bool = False
    takes_metric_state: bool = False
    metric_state: Mapping[int, np.ndarray] = {}
    """What to set metric variables to first, by their place in `Outcome.metric_state`."""
    shares: Mapping[int, Sequence[SentBatch | None]] = {}
    """By rank, a batch for each step, in place of the replica's own data."""
    forms: Mapping[int, Sequence[Form | None]] = {}
    """Likewise, how the step takes each."""
    rows: Sequence[Sequence[int]] = ()
    """With `shares`: for each step, the rows of every rank's, so that replicas need not tell each other."""


class Summary(NamedTuple):
    """What one replica gave to `tf.summary`."""

    batch: int
    rows: int
    tag: str
    values: np.ndarray
    step: int | None
    metadata: bytes | None


class Adding(NamedTuple):
    """How an added step runs."""

    predicts: bool
    joins: bool
    """If not, the replicas take whole batches in turn."""
    jit_compile: bool


class Question(NamedTuple):
    """A replica asks the driver to run an op of a step. Tensors are serialized."""

    rank: int
    serial: int
    """Counts that replica's questions in the stretch."""
    trace: int
    origin: int
    inputs: Sequence[bytes]


class Answer(NamedTuple):
    rank: int
    outputs: Sequence[bytes]
    error: str = ""


class Outcome(NamedTuple):
    """What one host did in a stretch."""

    steps: int
    value: object = None
    ended: bool = False
    rows: int = 0
    metrics: Logs = {}
    """Over all replicas, since the last fresh stretch."""
    intervals: Mapping[int, Sequence[Interval]] = {}
    """By rank, when profiled."""
    batch_logs: Logs = {}
    """As `metrics`, but what Keras would hand to a batch hook."""
    metric_state: Sequence[np.ndarray] = ()
    """From the host of rank 0: every metric variable of the model, merged."""
    summaries: Sequence[Summary] = ()
    predictions: Mapping[int, object] = {}
    """By the batch's place in the stretch."""
    compile_s: Sequence[float] = ()
    """For each shape of batch that XLA has compiled the training step for, the seconds of its first step."""
    marks: RankMarks = {}


def joined(outcomes: Sequence[Outcome]) -> Outcome | None:
    """What several replicas or hosts did in one stretch. Only rank 0 has logs."""
    if not outcomes:
        return None
    return outcomes[0]._replace(
        value=next((outcome.value for outcome in outcomes if outcome.value is not None), None),
        rows=sum(outcome.rows for outcome in outcomes),
        intervals={rank: own for outcome in outcomes for rank, own in outcome.intervals.items()},
        metrics=next((outcome.metrics for outcome in outcomes if outcome.metrics), {}),
        batch_logs=next((outcome.batch_logs for outcome in outcomes if outcome.batch_logs), {}),
        metric_state=next((outcome.metric_state for outcome in outcomes if outcome.metric_state), ()),
        summaries=[summary for outcome in outcomes for summary in outcome.summaries],
        marks={rank: own for outcome in outcomes for rank, own in outcome.marks.items()},
        predictions={place: own for outcome in outcomes for place, own in outcome.predictions.items()},
    )


class HostEngine(Protocol):
    """What every runner answers. Each method here and below is called on all hosts at once, unless it says."""

    def reserve_port(self) -> str:
        """The address for this host's TensorFlow server, if servers are needed."""

    def join_servers(self, addresses: Mapping[str, str], sources: Collection[str]) -> None:
        """Start that server, for connections from `sources` alone. `addresses` are by host."""

    def progress(self) -> Sequence[Progress]:
        """Called from another thread, while any call may be running."""


class ProgramEngine(HostEngine, Protocol):
    """Runs a whole AutoDist program. `chief` holds the chief's runner, through which the hosts meet."""

    def run_main(self, chief: Sequence[ActorHandle]) -> object:
        """Call the user's function."""

    def run_script(self, chief: Sequence[ActorHandle]) -> None:
        """Run the user's script."""

    def news(self) -> tuple[list[str], list[str]]:
        """From another thread: what the script has printed since the last time, and new warnings."""


class Engine(HostEngine, Protocol):
    """Trains for a `TFTrainer`. The methods come in the order of a start-up."""

    def create_models(self, replicas: Sequence[DeviceSpec]) -> int | None:
        """Call `model_creator`, and return a number from NumPy's generator, to seed the data with."""

    def assets(self) -> list[Asset]:
        """On the host of rank 0: its vocabularies and the like."""

    def adopt_assets(self, given: Sequence[Asset]) -> list[str]:
        """Give them to every model, if there are any. Returns the names of those that were different."""

    def open_data(self, seed: int, streams: Mapping[int, Mapping[str, Shard]]) -> list[list[bytes | None]]:
        """Call `data_creator`. For each replica, the types of its first training and validation batch."""

    def describe(self, firsts: Sequence[Sequence[bytes | None]]) -> list[Description]:
        """Trace the steps on each replica without running them. `firsts` has what `open_data` gave, by rank."""

    def build_strategy(self, description: Description, measurements: Measurements | None) -> tuple[bytes, list[str]]:
        """On the chief: the serialized strategy, and the builder's reasons if it gives any."""

    def needs(self, strategy: bytes, description: Description) -> Needs:
        """On the chief: check the strategy against the step."""

    def listen(self, strategy: bytes, description: Description) -> Mapping[int, Contact]:
        """Take on the strategy, and return how to reach this host's replicas and owner."""

    def connect(self, contacts: Mapping[int, Contact]) -> None:
        """Learn how to reach all the others."""

    def initial_entries(self, stage: Stage) -> list[Entry]:
        """On the host of rank 0: the tensors that all must start from."""

    def read_initial(self, spans: Sequence[Span]) -> list[Block]:
        """On the host of rank 0: their values, which `write` then gives to all."""

    def finish_stage(self, stage: Stage) -> None:
        """All of the stage's values are written."""

    def train(self, steps: Steps) -> Outcome | None:
        """None from a host with no replica."""

    def entries(self) -> list[Entry]:
        """The tensors of the state that this host is a source of."""

    def read(self, spans: Sequence[Span]) -> list[Piece]:
        """What this host holds of them."""

    def write(self, blocks: Sequence[Block]) -> None:
        """Set every copy that this host holds. A tensor's blocks come in order."""

    def metadata(self) -> dict[int, Metadata]:
        """By rank."""

    def resume(self, saved: Sequence[Metadata], known: Mapping[int, Mapping[int, Known]] | None) -> None:
        """Begin a restore, from the metadata of all ranks. The tensors follow.

        For this run's own snapshot, `known` has the rows that were read, by rank and stream.
        """


class FullEngine(Engine, Protocol):
    """What only the built-in engine adds."""

    def measure_rows(self) -> list[TableRows]:
        """Before `build_strategy`, for `Auto`: from each replica that has data."""

    def measure_step(self) -> list[float]:
        """Then each replica's seconds for its gradients, with all computing at once as in training."""

    def compile_step(self) -> list[float]:
        """Then perhaps, from each replica that has data: the seconds that XLA takes to compile those, if it can."""

    def measure_compiled_step(self) -> list[float]:
        """Then perhaps: their time with XLA, over that without."""

    def open_gauge(self, number: int) -> Contact:
        """An endpoint for timing the links."""

    def measure_host(self, contacts: Mapping[int, Contact], description: Description) -> HostCosts:
        """`contacts` are all hosts' gauges."""

    def make_rows(self) -> bool:
        """After `listen`: make the rows of hollow tables for about a second. Returns whether any are left."""

    def validate(self, steps: Steps, in_fit: bool) -> Outcome | AutodistRayError | None:
        """An error of a step is returned, and training can go on. None if it was elsewhere, or there is no replica."""

    def add_trace(self, number: int, parcel: Parcel, how: Adding | None) -> bool:
        """Take a trace from the driver, for the step that trains (0) or another. Returns whether the plan allows it."""

    def train_pickled(self, *pieces: bytes) -> Outcome | None:
        """`train`, for the `Steps` that the pieces are a pickle of."""

    def run_added(self, number: int, steps: Steps) -> Outcome | AutodistRayError | None:
        """On `steps.shares`. It answers as `validate` does."""

    def next_question(self, answer: Answer | None) -> Question | None:
        """From another thread: take the answer to the last question, and wait a moment for another."""

    def drop_step(self, number: int) -> None:
        """Free its traces."""

    def last_marks(self) -> list[RankMarks]:
        """From another thread, after a failure: those that no `Outcome` may have brought."""

    def hold(self) -> int:
        """From another thread: let no further step of `train` begin. Returns how many have."""

    def release(self, limit: int | None) -> None:
        """From another thread: let them go on, and end the stretch after `limit` steps."""

    def halt(self, limit: int) -> None:
        """From another thread, when a replica has failed after `limit` steps: end all waits for it."""

    def roll_back(self, limit: int) -> bool:
        """Then go back to the end of that step. Returns whether the state is whole. It can only be read now."""

    def abandon(self) -> bool:
        """From another thread: end whatever is running. Returns whether the process is then fit for another engine."""

    def close(self) -> None:
        """Free the sockets and threads, in a process that lives on."""

    def prepare_profile(self) -> None:
        """Trace the step with its marks, and start counting bytes."""

    def bytes_profiled(self) -> int:
        """Sent to other hosts since then."""

"""The plain values that pass between the driver and the engines. `engine.py` has the calls."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, NamedTuple, Protocol, Sequence, Union

import numpy as np

from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.protocol.job import Code
from autodist_ray.protocol.position import Marks
from autodist_ray.protocol.step_info import StepInfo
from autodist_ray.strategy.cost_inputs import ClusterCosts, GpuCosts, StepCosts
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.resource_spec import DeviceSpec, ResourceSpec

if TYPE_CHECKING:
    from ray import ObjectRef

Logs = Dict[str, Any]
"""Metrics by name: floats or arrays."""
Metadata = Mapping[str, Any]
"""A replica's state that is not a tensor, as JSON values. docs/recovery.md lists it."""
Returned = Union[np.ndarray, Sequence["Returned"], Mapping[str, "Returned"], None]
"""What a step returned, as NumPy."""
TableRows = Dict[str, List[np.ndarray]]
"""For each table, the distinct rows of each of a few batches."""
RankMarks = Mapping[int, Mapping[int, Sequence[Marks]]]
"""Of the rows that were read, by rank and then by stream."""


class Stage(enum.Enum):
    """What gets its first values, in this order. The value starts the keys of those tensors."""

    MODEL = "model"
    OPTIMIZER = "optimizer"


class Phase(enum.Enum):
    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"

    @property
    def function(self) -> str:
        """The attribute in which a Keras model keeps the traced step."""
        return f"{self.value}_function"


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
    threads: int
    """For computing, of all its replicas together."""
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
    """Since the last fresh chunk."""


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


class Recipe(NamedTuple):
    """What it takes to make the user's model again, outside the runners."""

    code: Code
    seed: int | None
    size: int
    description: Description
    assets: Sequence[Asset]


class HostCosts(NamedTuple):
    """What one host measured. Those from `alone_s` to `multiply_s` come from the first host alone."""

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


class HostMemory(NamedTuple):
    machine: str
    """Equal for the hosts that share `machine_bytes`."""
    machine_bytes: float
    free_bytes: float
    """Those of them that this host may take."""
    taken_bytes: float
    """By its variables, and by timing the step. A plan may use them again."""
    step_bytes: float
    """The most that one replica's step has taken on its device, if it has run."""
    gpu_bytes: float = math.inf
    """That a plan may use on each GPU."""


class Measurements(NamedTuple):
    cluster: ClusterCosts
    step: StepCosts
    fits_whole: bool = True
    """Whether each replica has room for the whole model. If not, the step has not been timed."""


class Needs(NamedTuple):
    """What a strategy asks of the hosts."""

    replicas: Sequence[DeviceSpec]
    servers: bool = False
    """TensorFlow's own servers, joined into a cluster."""
    rebuild: bool = False
    """The models must be made again once the servers are joined."""
    warning: str | None = None
    is_global: bool = False
    """Whether the replicas' batches are joined."""
    is_sharded: bool = False
    """Whether they store some variable in slices."""
    uses_nccl: bool = False


class Payload(Protocol):
    """A host's shares of a chunk's batches, as in `payload/shares.py`."""

    @property
    def nbytes(self) -> int: ...


class Lane(NamedTuple):
    """Some of a pipeline's files, in one pass. Wherever it is read, it gives the same rows in the same order."""

    files: ObjectRef
    """To the `DealtFiles`."""
    seed: int
    """Of the pass."""
    number: int
    among: int


def readers_of(number: int, among: int, ranks: Sequence[Sequence[int]]) -> Sequence[int]:
    """The ranks of the host that reads a lane. `ranks` are by host."""
    hosts = sorted(tuple(own) for own in ranks if own)
    return hosts[number * len(hosts) // among]


class RowsWanted(NamedTuple):
    """Positions in a lane. It is to be read up to `least`, and on towards `most` while that takes little memory."""

    lane: Lane
    start: int
    """Earlier rows have been dealt."""
    least: int
    most: int


class RowCount(NamedTuple):
    rows: int
    """That the lane is now known to have."""
    row_bytes: float
    has_ended: bool
    error: Exception | None = None
    """That it has ended with."""


class Steps(NamedTuple):
    """A chunk of steps."""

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
    backs_up_hashes: bool = False
    """Whether those must outlive the replica's process."""
    takes_summaries: bool = False
    takes_metric_state: bool = False
    metric_state: Mapping[int, np.ndarray] = {}
    """What to set metric variables to first, by their place in `Outcome.metric_state`."""
    shares: Payload | None = None
    """The batches that the driver has chosen, in place of the replicas' own data."""
    balance: int = 0
    """Rises when the driver changes each replica's fraction of the rows."""
    takes_value: bool = False
    """With `shares`: whether `Outcome.value` is wanted."""
    is_waited_for: bool = False
    """Whether the script looks at every step's results before it asks for the next."""


class Summary(NamedTuple):
    """What one replica gave to `tf.summary`."""

    batch: int
    rows: int
    tag: str
    values: np.ndarray
    step: int | None
    metadata: bytes | None


class InferenceOptions(NamedTuple):
    """How a step of `evaluate` or `predict` runs."""

    predicts: bool
    is_global: bool
    """If not, the replicas take whole batches in turn."""
    jit_compile: bool


class Question(NamedTuple):
    """A replica asks the driver to run an op of a step. Tensors are serialized."""

    rank: int
    serial: int
    """Counts that replica's questions in the chunk."""
    trace: int
    origin: int
    inputs: Sequence[bytes]


class Answer(NamedTuple):
    rank: int
    origin: int
    outputs: Sequence[bytes]
    error: str = ""


class Effort(NamedTuple):
    """What a chunk of training took one replica."""

    steps: int
    rows: int
    seconds: float
    busy_s: float
    """Those in which it waited for no peer."""
    input_s: float = 0.0
    """Those of them in which it read or decoded its batches."""
    has_traced: bool = False
    """Whether it has run a trace for the first time, which takes far longer than a step."""
    closing_s: float = 0.0
    """Those after the steps, in which the replicas have summed their metrics and compared their weights."""


class Outcome(NamedTuple):
    """What one host did in a chunk."""

    steps: int
    value: Returned = None
    ended: bool = False
    rows: int = 0
    metrics: Logs = {}
    """Over all replicas, since the last fresh chunk."""
    intervals: Mapping[int, Sequence[Interval]] = {}
    """By rank, when profiled."""
    batch_logs: Logs = {}
    """As `metrics`, but what Keras would hand to a batch hook."""
    metric_state: Sequence[np.ndarray] = ()
    """From the host of rank 0: every metric variable of the model, merged."""
    summaries: Sequence[Summary] = ()
    predictions: Mapping[int, Returned] = {}
    """By the batch's place in the chunk."""
    compile_s: Sequence[float] = ()
    """For each shape of batch that XLA has compiled the training step for, the seconds of its first step."""
    marks: RankMarks = {}
    efforts: Mapping[int, Effort] = {}
    """By rank."""


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """What several replicas or hosts did in one chunk. Only rank 0 has logs."""
    return outcomes[0]._replace(
        value=next((outcome.value for outcome in outcomes if outcome.value is not None), None),
        rows=sum(outcome.rows for outcome in outcomes),
        intervals={rank: own for outcome in outcomes for rank, own in outcome.intervals.items()},
        metrics=next((outcome.metrics for outcome in outcomes if outcome.metrics), {}),
        batch_logs=next((outcome.batch_logs for outcome in outcomes if outcome.batch_logs), {}),
        metric_state=next((outcome.metric_state for outcome in outcomes if outcome.metric_state), ()),
        summaries=[summary for outcome in outcomes for summary in outcome.summaries],
        marks={rank: own for outcome in outcomes for rank, own in outcome.marks.items()},
        efforts={rank: own for outcome in outcomes for rank, own in outcome.efforts.items()},
        predictions={place: own for outcome in outcomes for place, own in outcome.predictions.items()},
    )

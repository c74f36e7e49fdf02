"""Every call that the driver makes of an engine. `messages.py` has the values that they take and return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Collection, Mapping, Protocol, Sequence, TypeVar

from autodist_ray.checkpoint.manifest import Asset, Part
from autodist_ray.checkpoint.state import Block, Entry, Holding, Piece, Span
from autodist_ray.comm.deadlocks import Stall
from autodist_ray.errors import AutodistRayError
from autodist_ray.protocol.job import DatasetShard
from autodist_ray.protocol.messages import (
    Answer,
    Description,
    HostCosts,
    HostMemory,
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
    TableRows,
)
from autodist_ray.protocol.position import Known
from autodist_ray.strategy.cost_inputs import GpuCosts
from autodist_ray.strategy.resource_spec import DeviceSpec

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

    from autodist_ray.checkpoint.storage import Folder
    from autodist_ray.comm.line import Address
    from autodist_ray.comm.tcp import Contact
    from autodist_ray.shipping.parcel import Parcel

T = TypeVar("T")


class HostEngine(Protocol):
    """What every runner answers. Each method here and below is called on all hosts at once, unless it says."""

    def reserve_port(self) -> str:
        """The address for this host's TensorFlow server, if servers are needed."""

    def join_servers(self, addresses: Mapping[str, str], sources: Collection[str]) -> None:
        """Start that server, for connections from `sources` alone. `addresses` are by host."""

    def progress(self) -> Sequence[Progress]:
        """Called from another thread, while any call may be running."""

    def stalls(self, has_returned: bool) -> Sequence[Stall]:
        """The endpoints that only a message can wake. Called as `progress` is, with whether the call has returned."""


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

    def open_data(self, seed: int, streams: Mapping[int, Mapping[str, DatasetShard]]) -> list[list[bytes | None]]:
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


class StateEngine(Engine, Protocol):
    """Moves state from host to host, and to storage, past the driver. Each is called on one host, unless it says.

    `others` are what other hosts' `read` gave for the spans.
    """

    def holdings(self) -> dict[str, set[Holding]]:
        """On all: by key."""

    def blocks(self, spans: Sequence[Span], *others: Sequence[Piece]) -> list[Block]:
        """The values of the spans."""

    def copy(self, value: T) -> T:
        """So that this host's object store has one of its own."""

    def write_as(self, keys: Mapping[str, str], blocks: Sequence[Block]) -> None:
        """`write` the blocks to the tensors that `keys` gives for their own, if it gives one."""

    def take_changes(self) -> dict[str, int | None]:
        """On all: for each tensor whose changes the owner here follows, how many rows did since the last call.

        None if it cannot tell.
        """

    def changed_rows(self, spans: Sequence[Span]) -> list[Piece]:
        """The spans count among those rows."""

    def write_rows(self, pieces: Sequence[Piece]) -> None:
        """Set every copy that this host holds of what `changed_rows` gave."""

    def can_use(self, pickled_folder: bytes, name: str, digest: str, writes: bool) -> bool:
        """On all: whether it finds that file as the driver does, and if it `writes`, can write beside it."""

    def write_part(
        self, folder: Folder, name: str, tables: Collection[str], spans: Sequence[Span], *others: Sequence[Piece]
    ) -> Part:
        """Write `blocks` to a part of a checkpoint."""

    def load_part(self, folder: Folder, part: Part, spans: Sequence[Span], only_checks: bool) -> None:
        """`write` the spans from it."""


class FullEngine(StateEngine, Protocol):
    """What only the built-in engine adds."""

    def measure_rows(self) -> list[TableRows]:
        """Before `build_strategy`, for `Auto`: from each replica that has data."""

    def measure_step(self) -> list[float]:
        """Then each replica's seconds for its gradients, with all computing at once as in training."""

    def measure_memory(self) -> HostMemory:
        """Before the step is timed, to tell whether it can be; and after, for what that has shown."""

    def measure_update(self, description: Description) -> float:
        """The optimizer's seconds for a byte, where the rest of `measure_host` is known."""

    def measure_gpus(self, description: Description) -> GpuCosts | None:
        """Likewise. What is left of their memory depends on the model."""

    def compile_step(self) -> list[float]:
        """Then perhaps, from each host that has data: the seconds that XLA takes to compile those, if it can."""

    def measure_compiled_step(self) -> list[float]:
        """Then perhaps: their time with XLA, over that without."""

    def open_probe(self, number: int) -> Contact:
        """An endpoint for timing the links."""

    def measure_host(self, contacts: Mapping[int, Contact], description: Description) -> HostCosts:
        """`contacts` are all hosts' probes."""

    def make_rows(self) -> bool:
        """After `listen`: make the rows of unallocated tables for about a second. Returns whether any are left."""

    def validate(self, steps: Steps, in_fit: bool) -> Outcome | AutodistRayError | None:
        """An error of a step is returned, and training can go on. None if it was elsewhere, or there is no replica."""

    def add_trace(self, number: int, parcel: Parcel, how: InferenceOptions | None) -> bool:
        """Take a trace from the driver, for the step that trains (0) or another. Returns whether the plan allows it."""

    def open_line(self) -> Address:
        """Take calls of `train`, `validate` and `infer` on a direct line too."""

    def keep_refs(self, refs: Sequence[ObjectRef]) -> None:
        """Those that calls on the line will name, in place of any earlier ones."""

    def expect(self, shares: Sequence[ObjectRef]) -> None:
        """From another thread: fetch the one given, which a coming chunk will name, and begin to load its batches."""

    def sees_files(self, files: Sequence[ObjectRef]) -> bool:
        """From another thread: whether the files of the one `DealtFiles` given are here as they are on the driver."""

    def count_rows(self, wanted: Sequence[RowsWanted]) -> list[RowCount]:
        """From another thread: read ahead in those lanes, and keep the rows for the steps that will take them."""

    def infer(self, number: int, steps: Steps) -> Outcome | AutodistRayError | None:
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
        """From another thread: let them go on, and end the chunk after `limit` steps."""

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

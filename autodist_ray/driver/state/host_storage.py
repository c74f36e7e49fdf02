"""Checkpoints at a storage URI, whose parts the hosts write and read themselves."""

from __future__ import annotations

import functools
import hashlib
import itertools
import pickle
import uuid
from typing import Collection, Sequence, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autodist_ray.checkpoint import files, manifest, parts
from autodist_ray.checkpoint.manifest import Part
from autodist_ray.checkpoint.state import Entry, Span
from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder
from autodist_ray.cluster.team import PendingCall
from autodist_ray.common.log import logger
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import state_io
from autodist_ray.driver.state.routes import in_rounds
from autodist_ray.errors import CheckpointError, TrainingError
from autodist_ray.protocol.engine import StateEngine


def can_write(run: Run, folder: Folder) -> bool:
    if not (folder.is_uri and state_io.routes(run).are_known):
        return False
    name = f"probe-{uuid.uuid4().hex}.tmp"
    try:
        folder.create()
        folder.write(name, name.encode())
        return _can_use(run, folder, name, writes=True)
    except STORAGE_ERRORS as error:
        raise parts.unwritable(folder, error) from None
    finally:
        folder.discard(name)


def write(run: Run, writer: files.Writer, entries: Sequence[Entry]) -> None:
    routes = state_io.routes(run)

    def start(name: str, spans: Sequence[Span]) -> list[PendingCall]:
        others, where = routes.from_others(spans), (writer.folder, name, writer.header.tables)
        own = run.team.submit(
            routes.home(spans), StateEngine.write_part, *where, spans, *(call.value for call in others)
        )
        return [*others, own]

    jobs = [
        (routes.home(spans), functools.partial(start, writer.new_name(), spans)) for spans in routes.batches(entries)
    ]
    writer.parts += [cast(Part, part) for _, part in in_rounds(run.team, jobs)]


class SetAside:
    """A copy of tensors in the hosts' object stores. Writing it needs no runner, so training can go on."""

    def __init__(self, run: Run, entries: Sequence[Entry]) -> None:
        routes, self._timeout_s = state_io.routes(run), max(run.team.patience_s, 60)
        jobs = [
            (routes.home(each), functools.partial(state_io.set_aside, run, each)) for each in routes.batches(entries)
        ]
        self._batches = [(run.team.hosts[call.host].node.id, call.value) for call, _ in in_rounds(run.team, jobs)]

    def write(self, writer: files.Writer) -> None:
        """Raises `TrainingError` if a host is lost."""
        task, names = ray.remote(num_cpus=0, max_retries=0)(parts.write), [writer.new_name() for _ in self._batches]
        by_node: dict[str, list[int]] = {}
        for number, (node, _) in enumerate(self._batches):
            by_node.setdefault(node, []).append(number)
        written: dict[int, Part] = {}
        for turn in itertools.zip_longest(*by_node.values()):
            refs = {}
            for number in (number for number in turn if number is not None):
                node, blocks = self._batches[number]
                there = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
                refs[number] = there.remote(writer.folder, names[number], writer.header.tables, blocks)
            try:
                written.update(zip(refs, ray.get(list(refs.values()), timeout=self._timeout_s)))
            except ray.exceptions.RayTaskError as error:
                is_ours = isinstance(error.cause, CheckpointError)
                raise (error.cause if is_ours else TrainingError(f"A host could not write: {error}")) from None
            except ray.exceptions.RayError as error:
                raise TrainingError(f"A host was lost: {error}") from None
        writer.parts += [written[number] for number in range(len(names))]


class Stored:
    """A checkpoint to load: by the hosts if they can all read it, and otherwise through the driver."""

    def __init__(self, reader: files.Reader) -> None:
        self.header, self._reader = reader.header, reader

    def _is_read_by_hosts(self, run: Run) -> bool:
        folder = self._reader.folder
        try:
            return folder.is_uri and state_io.routes(run).are_known and _can_use(run, folder, manifest.NAME, False)
        except STORAGE_ERRORS as error:
            raise self._reader.refusal(error) from None

    def verify_on_hosts(self, run: Run) -> bool:
        """False if they cannot read it."""
        if not self._is_read_by_hosts(run):
            return False
        listed = self._reader.parts_with({entry.key for entry in self.header.entries})
        self._ask(run, [(number % len(run.team.hosts), *each) for number, each in enumerate(listed)], True)
        return True

    def load_into(self, run: Run, keys: Collection[str]) -> None:
        if self._is_read_by_hosts(run):
            listed, holders = self._reader.parts_with(keys), state_io.routes(run).holders
            self._ask(run, [(host, part, spans) for part, spans in listed for host in holders(spans)], False)
        else:
            state_io.write(run, self._reader.stream(keys))

    def _ask(self, run: Run, jobs: Sequence[tuple[int, Part, list[Span]]], only_checks: bool) -> None:
        def start(host: int, part: Part, spans: list[Span]) -> list[PendingCall]:
            return [run.team.submit(host, StateEngine.load_part, self._reader.folder, part, spans, only_checks)]

        in_rounds(run.team, [(job[0], functools.partial(start, *job)) for job in jobs])


def _can_use(run: Run, folder: Folder, name: str, writes: bool) -> bool:
    try:
        pickled = pickle.dumps(folder)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    answers = run.team.everywhere(
        StateEngine.can_use, pickled, name, hashlib.sha256(folder.read(name)).hexdigest(), writes
    )
    if not all(answers) and state_io.is_bulky(run) and not run.has_warned_of_storage:
        run.has_warned_of_storage, host = True, run.team.hosts[answers.index(False)].name
        logger.warning("Host %s cannot use the checkpoints' storage, so they pass through the driver.", host)
    return all(answers)

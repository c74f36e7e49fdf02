"""Records the logs and weights of a `fit` for `--checkpoint-dir`, and replays them after the driver's loss.

A script's state is anywhere in its Python, so the way back to it is to run the script again. Keras's loop, the data and
the callbacks all do; only the steps are skipped. After each, the script finds the logs, and the values of the variables
that it read, as they were. A position counts the steps so far, those of validation too.

A step is skipped only if it is the recorded one: `step_marks.py` says how that is told. At the first that is not, all
later records are deleted. If the state at that very position is on record, the fit trains on from there. Otherwise the
script has already been shown steps that must now be taken again, so it is run again from its first line.
"""

from __future__ import annotations

import enum
import itertools
import time
import zlib
from collections import defaultdict
from typing import Callable, Collection, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint import files, manifest
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.state import Entry
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.common.log import logger
from autodist_ray.driver.distribute.directory import Directory, RunAgain
from autodist_ray.driver.distribute.step_marks import StepMark
from autodist_ray.driver.state import state_io
from autodist_ray.errors import CheckpointError
from autodist_ray.model.arrays import view
from autodist_ray.payload.batches import SentBatch, checksum
from autodist_ray.protocol.messages import Logs

_FIRST = "first"
# Saving takes about a fiftieth of the time, and a loss costs at most a hundredth of a long fit.
_LEAST_S, _COSTS_APART, _PARTS_OF_A_FIT = 2.0, 50, 100
_MOST_ITEMS, _MOST_BYTES = 5000, 256 << 20
_ROUNDING, _PIECE = 1e-5, 1 << 22


class RecordType(str, enum.Enum):
    """Of a record. All but `SEEN` stand at a position at which every variable's value is on record."""

    SEEN = "seen"
    EPOCH = "epoch"
    INSIDE = "inside"
    END = "end"


class _Record(NamedTuple):
    folder: Folder
    position: int
    kind: RecordType
    digest: int | None
    """Of the batch that came next, in a record from before steps had marks."""


class Tape:
    def __init__(self, directory: Directory) -> None:
        self._directory, (self._number, self._folder) = directory, directory.next_fit()
        self._variables: list[tf.Variable] = []
        self._indices: dict[int, int] = {}
        self._position, self._is_live = 0, False
        self.is_sound = True
        """Whether the hosts' values are those of the position. If not, nothing more is recorded."""
        with directory.storage():
            found = [self._folder.child(name) for name in self._folder.names()]
            self._records = [_record_in(folder) for folder in found if folder.has(manifest.NAME)]
        self._serials = itertools.count(1 + max((int(each.folder.name) for each in self._records), default=0))
        self._points = [record for record in self._records if record.kind is not RecordType.SEEN]
        self._unread, self._read_to = list(self._records), -1
        self._values: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        """To play back, by position or `_FIRST`, and then by the variable's index."""
        self._seen: dict[str, tf.Tensor] = {}
        self._seen_bytes = 0
        self._logs: dict[int, Logs] = {}
        self._marks: dict[int, StepMark] = {}
        """Of the step that follows each position: to compare with while steps are skipped, and afterwards to write."""
        self._recorded_sums: dict[int, int] = {}
        """By index, the checksums of the variables that an earlier fit has used too, as this one first found them."""
        self._new_sums: dict[int, int] = {}
        self._first_on_record: list[int] = []
        self._has_marks = True
        """Whether the first record has them, as all have but those that the first release of the format wrote."""
        self._began = self._saved_at = time.monotonic()
        self._cost_s = 0.0

    def meet(self, variables: Iterable[tf.Variable]) -> None:
        """Before a step that may use them."""
        self._read_on()
        changed = []
        for variable in variables:
            if id(variable) not in self._indices:
                index = self._indices[id(variable)] = len(self._variables)
                self._variables.append(variable)
                if not self._starts_as_recorded(index, variable):
                    changed.append(variable.name)
        if changed and self._is_ahead:
            self._leave_record(f"{changed[0].partition(':')[0]} starts from other values")

    def skips(self, batch: SentBatch, mark: Callable[[], StepMark]) -> bool:
        """Whether the step on this batch is on record. From the first that is not, the fit is recorded."""
        if self._is_ahead:
            recorded = self._marks.pop(self._position, None)
            change = mark().change_since(recorded) if recorded else self._change_without_marks(batch)
            if change is None:
                return True
            self._leave_record(change)
        if not self._is_live:
            self._go_live()
        return False

    def play(self) -> Logs:
        """In place of one step."""
        self._position += 1
        self._read_on()
        self._assign(self._values.pop(str(self._position), {}))
        logs = self._logs.pop(self._position, {})
        return {name: np.array(value) if isinstance(value, list) else value for name, value in logs.items()}

    def advance(self, marks: Sequence[StepMark], logs: Logs) -> None:
        """After those steps have been taken."""
        self._marks.update(enumerate(marks, self._position))
        self._position += len(marks)
        self._logs[self._position] = tf.nest.map_structure(lambda value: np.asarray(value).tolist(), logs)
        if self.is_sound and (len(self._seen) + len(self._marks) > _MOST_ITEMS or self._seen_bytes > _MOST_BYTES):
            self._flush()

    def note(self, variable: tf.Variable) -> None:
        """It has just taken the hosts' value."""
        if id(variable) in self._indices:
            self._hold(f"{self._position}/{self._indices[id(variable)]}", variable)

    def save_if_due(self, starts_epoch: bool, pull: Callable[[], None], trained: Collection[tf.Variable]) -> None:
        """Just before a step that changes all of `trained`. So the script never sees the values fetched here."""
        start = time.monotonic()
        apart_s = max(_LEAST_S, _COSTS_APART * self._cost_s, (start - self._began) / _PARTS_OF_A_FIT)
        lacks_epoch = starts_epoch and (not self._points or self._points[-1].kind is not RecordType.EPOCH)
        if not self.is_sound or not (lacks_epoch or start - self._saved_at > apart_s):
            return
        before = set(self._seen)
        pull()
        keys = {f"{self._position}/{self._indices[id(variable)]}" for variable in trained} - before
        unseen = {key: self._seen.pop(key) for key in keys if key in self._seen}
        self._save(RecordType.EPOCH if starts_epoch else RecordType.INSIDE, unseen)
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - start

    def close(self, error: BaseException | None) -> None:
        """Once every variable has been fetched."""
        self._directory.is_cut_short |= isinstance(error, (KeyboardInterrupt, SystemExit))
        if self._is_live and self.is_sound:
            self._save(RecordType.INSIDE if error else RecordType.END, {})
        elif self._is_ahead and error is None:
            self._leave_record("the fit now ends there")
        while self._is_ahead:  # The script is ending, and may save the newest weights.
            self.play()

    @property
    def _is_ahead(self) -> bool:
        """Whether the record goes on beyond this position."""
        return not self._is_live and bool(self._points) and self._position < self._points[-1].position

    def _starts_as_recorded(self, index: int, variable: tf.Variable) -> bool:
        recorded = self._values[_FIRST].pop(index, None)
        if not self._directory.is_new(variable):
            # An earlier fit has left it its value on record, to the bit, unless the script has changed that.
            self._new_sums[index] = checksum([view(variable.value())])
            return self._recorded_sums.get(index, self._new_sums[index]) == self._new_sums[index]
        # Another processor may round an initializer's values otherwise.
        fits = recorded is None or not self._has_marks or _are_close(view(variable.value()), recorded)
        if recorded is not None and fits:
            self._assign({index: recorded})
        if recorded is None or not fits:
            self._hold(f"{_FIRST}/{index}", variable)
        elif not self._position:
            self._first_on_record.append(index)
        return fits

    def _change_without_marks(self, batch: SentBatch) -> str | None:
        """The first records of format 1 have only a digest of the first batch of the last epoch."""
        start = next((point for point in reversed(self._points) if point.kind is RecordType.EPOCH), None)
        if start is None or start.position != self._position or self._points[-1].kind is RecordType.END:
            return None
        return None if start.digest == _digest(batch) else "its data has changed"

    def _leave_record(self, change: str) -> None:
        self._points = [point for point in self._points if point.position <= self._position]
        fitting = self._points[-1].position if self._points else 0
        self._go_live()
        found = f"Step {self._position + 1} of fit {self._number} is not the one in {self._folder.shown}: {change}."
        if fitting == self._position:
            logger.warning("%s Training on from there.", found)
            return
        self.is_sound = False
        self._directory.run_again = RunAgain(
            f"{found} The folder has gone back to step {fitting}. The same command trains on from there."
        )
        raise self._directory.run_again

    def _go_live(self) -> None:
        kept = self._records.index(self._points[-1]) + 1 if self._points else 0
        with self._directory.writing():
            self._directory.discard_fits_from(self._number + 1)
            for record in reversed(self._records[kept:]):
                self._directory.discard(record.folder)
        for index in () if kept or self._position else self._first_on_record:
            self._hold(f"{_FIRST}/{index}", self._variables[index])
        self._is_live, self._unread, self._logs, self._marks = True, [], {}, {}
        self._values.clear()
        self._began = self._saved_at = time.monotonic()

    def _read_on(self) -> None:
        while self._unread and self._read_to <= self._position:
            record = self._unread.pop(0)
            reader, self._read_to = files.Reader(record.folder), record.position
            for key, values in reader.tensors({entry.key for entry in reader.header.entries}).items():
                place, index = key.split("/")
                self._values[place][int(index)] = values
            facts = reader.header.history[0]
            marks = [StepMark(*each) for each in facts.get("marks", ())]
            self._marks.update(enumerate(marks, record.position - len(marks)))
            self._recorded_sums.update(facts.get("sums", ()))
            self._has_marks &= "marks" in facts
            self._logs.update((row["position"], row["logs"]) for row in reader.header.history[1:])

    def _assign(self, values: Mapping[int, np.ndarray]) -> None:
        for index, own in values.items():
            variable = self._variables[index] if index < len(self._variables) else None
            if variable is None or not variable.shape.is_compatible_with(own.shape) or variable.dtype != own.dtype:
                raise CheckpointError(
                    f"{self._folder.shown} does not fit the model that the script has now made. "
                    "Choose another folder, or delete this one."
                )
            variable.assign(np.array(own))

    def _hold(self, key: str, variable: tf.Variable) -> None:
        """The first value at a position is the hosts'. A later one may be the script's own."""
        if key not in self._seen:
            self._seen[key] = variable.value()
            self._seen_bytes += view(self._seen[key]).nbytes

    def _save(self, kind: RecordType, unseen: Mapping[str, tf.Tensor]) -> None:
        """Then only the newest state is needed, and the newest at the start of an epoch."""
        self._flush()
        self._points.append(self._write(kind, unseen, {}))
        starts = [point for point in self._points if point.kind is RecordType.EPOCH and kind is not RecordType.END]
        # A last record has no values of its own, and may rest on the one before it.
        kept = [p for p in self._points if p in starts[-1:] or p.position == self._position]
        for point in self._points:
            if point not in kept:
                files.remove(point.folder)
        self._points = kept

    def _flush(self) -> None:
        if self._seen or self._logs or self._new_sums:
            self._write(RecordType.SEEN, self._seen, self._logs)
        self._seen, self._seen_bytes, self._logs = {}, 0, {}

    def _write(self, kind: RecordType, tensors: Mapping[str, tf.Tensor], logs: Mapping[int, Logs]) -> _Record:
        """With the marks of the steps since the last record."""
        arrays = {key: view(tensor) for key, tensor in tensors.items()}
        entries = [Entry(key, values.shape, values.dtype.name) for key, values in arrays.items()]
        marks, sums = list(map(list, self._marks.values())), list(map(list, self._new_sums.items()))
        rows: list[Logs] = [{"kind": kind.value, "digest": None, "marks": marks, "sums": sums}]
        rows += [{"position": at, "logs": own} for at, own in logs.items()]
        folder = self._folder.child(f"{next(self._serials):08}")
        with self._directory.writing():
            files.write(folder, Header("script", self._position, entries, [], rows), state_io.blocks_of(arrays))
        self._marks, self._new_sums = {}, {}
        return _Record(folder, self._position, kind, None)


def _are_close(own: np.ndarray, recorded: np.ndarray) -> bool:
    if own.shape != recorded.shape or own.dtype != recorded.dtype:
        return False
    pieces = zip(*(np.array_split(each.reshape(-1), 1 + each.size // _PIECE) for each in (own, recorded)))
    if own.dtype.kind not in "fc":
        return all(np.array_equal(*pair) for pair in pieces)
    return all(np.allclose(first, second, _ROUNDING, _ROUNDING, equal_nan=True) for first, second in pieces)


def _record_in(folder: Folder) -> _Record:
    header = files.Reader(folder).header
    return _Record(folder, header.step, RecordType(header.history[0]["kind"]), header.history[0]["digest"])


def _digest(batch: SentBatch) -> int:
    tensors = (each for each in tf.nest.flatten(batch.load(), expand_composites=True) if each is not None)
    return zlib.crc32(b"".join(tf.io.serialize_tensor(tensor).numpy() for tensor in tensors))

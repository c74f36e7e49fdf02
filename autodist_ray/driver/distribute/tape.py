"""Records the logs and weights of a `fit` for `--checkpoint-dir`, and replays them after the driver's loss.

A script's state is anywhere in its Python, so the way back to it is to run the script again. Keras's loop, the data and
the callbacks all do; only the steps are skipped. After each, the script finds the logs, and the values of the variables
that it read, as they were. A position counts the steps so far, those of validation too.
"""

from __future__ import annotations

import enum
import itertools
import time
import zlib
from collections import defaultdict
from typing import Callable, Collection, Iterable, Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint import files, manifest
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.state import Entry
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.common.log import logger
from autodist_ray.driver.distribute.directory import Directory
from autodist_ray.driver.state import state_io
from autodist_ray.errors import CheckpointError
from autodist_ray.protocol.messages import Logs
from autodist_ray.runtime.data.sent import SentBatch
from autodist_ray.runtime.sync.bridge import view

_FIRST = "first"
# Saving takes about a fiftieth of the time, and a loss costs at most a hundredth of a long fit.
_LEAST_S, _COSTS_APART, _PARTS_OF_A_FIT = 2.0, 50, 100
_MOST_ITEMS, _MOST_BYTES = 5000, 256 << 20


class RecordType(str, enum.Enum):
    """Of a record. All but `SEEN` mark a position at which every variable's value is on record."""

    SEEN = "seen"
    EPOCH = "epoch"
    INSIDE = "inside"
    END = "end"


class _Record(NamedTuple):
    folder: Folder
    position: int
    kind: RecordType
    digest: int | None
    """Of the batch that came next."""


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
        self._began = self._saved_at = time.monotonic()
        self._cost_s = 0.0

    def meet(self, variables: Iterable[tf.Variable]) -> None:
        """Before a step that may use them."""
        self._read_on()
        for variable in variables:
            if id(variable) not in self._indices:
                index = self._indices[id(variable)] = len(self._variables)
                self._variables.append(variable)
                is_new = self._directory.is_new(variable)
                if index in self._values[_FIRST]:
                    self._assign({index: self._values[_FIRST].pop(index)})
                elif is_new:  # Not every initializer follows the seed.
                    self._hold(f"{_FIRST}/{index}", variable)

    def skips(self, batch: SentBatch) -> bool:
        """Whether the step on this batch is on record. From the first that is not, the fit is recorded."""
        if self._is_live:
            return False
        start = next((point for point in reversed(self._points) if point.kind is RecordType.EPOCH), None)
        is_unfinished = start and self._points[-1].kind is not RecordType.END
        if start and is_unfinished and start.position == self._position and start.digest != _digest(batch):
            logger.warning("The data does not come as it did, so the fit goes on from the start of an epoch.")
            self._points = self._points[: self._points.index(start) + 1]
        if self._points and self._position < self._points[-1].position:
            return True
        self._go_live()
        return False

    def play(self) -> Logs:
        """In place of one step."""
        self._position += 1
        self._read_on()
        self._assign(self._values.pop(str(self._position), {}))
        logs = self._logs.pop(self._position, {})
        return {name: np.array(value) if isinstance(value, list) else value for name, value in logs.items()}

    def advance(self, steps: int, logs: Logs) -> None:
        self._position += steps
        self._logs[self._position] = tf.nest.map_structure(lambda value: np.asarray(value).tolist(), logs)
        if self.is_sound and (len(self._seen) + len(self._logs) > _MOST_ITEMS or self._seen_bytes > _MOST_BYTES):
            self._flush()

    def note(self, variable: tf.Variable) -> None:
        """It has just taken the hosts' value."""
        if id(variable) in self._indices:
            self._hold(f"{self._position}/{self._indices[id(variable)]}", variable)

    def save_if_due(
        self, batch: SentBatch, starts_epoch: bool, pull: Callable[[], None], trained: Collection[tf.Variable]
    ) -> None:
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
        self._mark(
            RecordType.EPOCH if starts_epoch else RecordType.INSIDE, unseen, _digest(batch) if starts_epoch else None
        )
        self._saved_at = time.monotonic()
        self._cost_s = self._saved_at - start

    def close(self, error: BaseException | None) -> None:
        """Once every variable has been fetched."""
        self._directory.is_cut_short |= isinstance(error, (KeyboardInterrupt, SystemExit))
        if self._is_live and self.is_sound:
            self._mark(RecordType.INSIDE if error else RecordType.END, {}, None)
        elif not self._is_live and self._points and self._position < self._points[-1].position:
            if error is None:
                logger.warning("This fit ends sooner than it did. The model has the newest weights on record.")
            while self._position < self._points[-1].position:
                self.play()

    def _go_live(self) -> None:
        kept = self._records.index(self._points[-1]) + 1 if self._points else 0
        with self._directory.storage():
            self._directory.discard_fits_from(self._number + 1)
            for record in reversed(self._records[kept:]):
                self._directory.discard(record.folder)
        self._is_live, self._unread, self._logs = True, [], {}
        self._values.clear()
        self._began = self._saved_at = time.monotonic()

    def _read_on(self) -> None:
        while self._unread and self._read_to <= self._position:
            record = self._unread.pop(0)
            reader, self._read_to = files.Reader(record.folder), record.position
            for key, values in reader.tensors({entry.key for entry in reader.header.entries}).items():
                place, index = key.split("/")
                self._values[place][int(index)] = values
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

    def _mark(self, kind: RecordType, unseen: Mapping[str, tf.Tensor], digest: int | None) -> None:
        """Then only the newest mark is needed, and the newest at the start of an epoch."""
        self._flush()
        self._points.append(self._write(kind, unseen, {}, digest))
        starts = [point for point in self._points if point.kind is RecordType.EPOCH and kind is not RecordType.END]
        # A last mark has no values of its own, and may rest on the one before it.
        kept = [p for p in self._points if p in starts[-1:] or p.position == self._position]
        for point in self._points:
            if point not in kept:
                files.remove(point.folder)
        self._points = kept

    def _flush(self) -> None:
        if self._seen or self._logs:
            self._write(RecordType.SEEN, self._seen, self._logs, None)
        self._seen, self._seen_bytes, self._logs = {}, 0, {}

    def _write(
        self, kind: RecordType, tensors: Mapping[str, tf.Tensor], logs: Mapping[int, Logs], digest: int | None
    ) -> _Record:
        arrays = {key: view(tensor) for key, tensor in tensors.items()}
        entries = [Entry(key, values.shape, values.dtype.name) for key, values in arrays.items()]
        rows: list[Logs] = [{"kind": kind.value, "digest": digest}]
        rows += [{"position": at, "logs": own} for at, own in logs.items()]
        folder = self._folder.child(f"{next(self._serials):08}")
        files.write(folder, Header("script", self._position, entries, [], rows), state_io.blocks_of(arrays))
        return _Record(folder, self._position, kind, digest)


def _record_in(folder: Folder) -> _Record:
    header = files.Reader(folder).header
    return _Record(folder, header.step, RecordType(header.history[0]["kind"]), header.history[0]["digest"])


def _digest(batch: SentBatch) -> int:
    tensors = (each for each in tf.nest.flatten(batch.load(), expand_composites=True) if each is not None)
    return zlib.crc32(b"".join(tf.io.serialize_tensor(tensor).numpy() for tensor in tensors))

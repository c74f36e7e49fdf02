"""Whole tensors that lie in files, so that only the rows in use take memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple, Optional

import numpy as np

from autodist_ray.checkpoint import state
from autodist_ray.checkpoint.state import Block, Entry
from autodist_ray.common import process
from autodist_ray.errors import CheckpointError

MAPPED_FROM_BYTES = 64 << 20
_WORTH_DROPPING_BYTES = 4 << 20
# A smaller tensor would waste much of its last page.
_LEAST_PACKED_BYTES = 512 << 10
_PACKED_DTYPES = ("float16", "float32", "float64")
_SHELF_BYTES = 256 << 20
_MAP_FIXED = 0x10


class Stored(NamedTuple):
    """Where a block's bytes are on this machine's disk."""

    path: str
    offset: int


Finder = Callable[[Block], Optional[Stored]]
_shared: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
"""The mappings of which every page is in their own file."""


def drop_pages(moved_bytes: int = 0) -> None:
    """Rows that have been read, or have passed through the object store, count as this process's memory until then.

    It takes a millisecond, so after moving few bytes it does nothing, unless there are mapped tensors.
    """
    if _shared or moved_bytes >= _WORTH_DROPPING_BYTES:
        process.drop_store_pages()
    for mapping in list(_shared.values()):
        mapping.madvise(mmap.MADV_DONTNEED)


def pieces(entry: Entry) -> Iterator[tuple[int, int]]:
    """The starts and stops of a few rows at a time, for going through a mapped tensor."""
    for (span,) in state.batches([entry]):
        yield span.start, span.stop
        drop_pages()


def of_rows(entry: Entry, rows: Callable[[int, int], np.ndarray] | None) -> np.ndarray:
    """A tensor in a temporary file. With no `rows`, it has zeros."""
    try:
        with contextlib.closing(_Stitched(entry)) as file:
            if rows:
                for start, stop in pieces(entry):
                    file.add(Block(entry.key, start, rows(start, stop)), None)
            return file.values
    except OSError as error:
        raise _unmappable(error) from None


def _unmappable(error: OSError) -> CheckpointError:
    return CheckpointError(f"A table cannot be mapped through {tempfile.gettempdir()}: {error}")


def whole_tensors(
    stream: Iterable[list[Block]],
    entries: Mapping[str, Entry],
    tables: Collection[str],
    find: Finder | None = None,
    maps_all: bool = False,
) -> dict[str, np.ndarray]:
    """As `state.whole_tensors`, but each large one of `tables` is an `np.memmap`.

    Its rows are mapped from where `find` says that they are, or else copied to a temporary file. With `maps_all`, so
    are the other tensors of a large state, if the disk has room. That is for values whose predecessors must stay in
    memory until all have come.
    """
    large = [entries[key] for key in tables if key in entries and entries[key].nbytes >= MAPPED_FROM_BYTES]
    packed = _worth_packing([each for each in entries.values() if each not in large]) if maps_all else []
    files: dict[str, _Stitched | _Packed] = {}

    def others() -> Iterator[list[Block]]:
        for blocks in stream:
            for block in (block for block in blocks if block.key in files):
                files[block.key].add(block, find(block) if find else None)
            yield [block for block in blocks if block.key not in files]
            drop_pages()

    try:
        for entry in large:
            files[entry.key] = _Stitched(entry)
        if packed:
            files.update(dict.fromkeys((entry.key for entry in packed), _Packed(packed)))
        in_memory = state.whole_tensors(others(), entries)
        return {**in_memory, **{key: each.tensor(key) for key, each in files.items()}}
    except OSError as error:
        raise _unmappable(error) from None
    finally:
        for each in files.values():
            each.close()


def is_worth_packing(nbytes: int, dtype: str) -> bool:
    return nbytes >= _LEAST_PACKED_BYTES and dtype in _PACKED_DTYPES


def holds(values: np.ndarray) -> bool:
    """Whether they lie in one of this module's temporary files."""
    whole = (np.frombuffer(mapping, np.uint8) for mapping in list(_shared.values()))
    return any(np.may_share_memory(values, each) for each in whole)


class Shelf:
    """Takes tensors one at a time, and packs them into few files. A file goes when the last of its tensors does."""

    def __init__(self) -> None:
        self._file: _Stitched | None = None
        self._end = 0

    def put(self, values: np.ndarray) -> np.ndarray | None:
        """The same values, mapped. None if the disk has too little room."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            if shutil.disk_usage(tempfile.gettempdir()).free < 2 * max(len(data), _SHELF_BYTES):
                return None
            if self._file is None or self._end + len(data) > len(self._file.values):
                self.close()
                self._file, self._end = _Stitched(Entry("", (max(len(data), _SHELF_BYTES),), "uint8")), 0
            start, self._end = self._end, self._end + len(data) + -len(data) % mmap.PAGESIZE
            if data.any():  # An optimizer's new state then takes no room on the disk either.
                self._file.add(Block("", start, data), None)
        except OSError:
            return None
        return self._file.values[start : start + len(data)].view(values.dtype).reshape(values.shape)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def _worth_packing(entries: Iterable[Entry]) -> list[Entry]:
    found = [each for each in entries if is_worth_packing(each.nbytes, each.dtype)]
    total = sum(entry.nbytes for entry in found)
    return found if total >= MAPPED_FROM_BYTES and 2 * total < shutil.disk_usage(tempfile.gettempdir()).free else []


class _Packed:
    """Several tensors in one mapping, since each mapping keeps a file open."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._places: dict[str, tuple[Entry, int]] = {}
        end = 0
        for entry in entries:
            self._places[entry.key] = entry, end
            end += entry.nbytes + -entry.nbytes % mmap.PAGESIZE
        self._file = _Stitched(Entry("", (end,), "uint8"))

    def add(self, block: Block, stored: Stored | None) -> None:
        entry, offset = self._places[block.key]
        self._file.add(block._replace(start=offset + block.start * (entry.nbytes // entry.shape[0])), None)

    def tensor(self, key: str) -> np.ndarray:
        entry, offset = self._places[key]
        return self._file.values[offset : offset + entry.nbytes].view(entry.dtype).reshape(entry.shape)

    def close(self) -> None:
        self._file.close()


class _Stitched:
    """One mapping of a sparse temporary file, with pages of other files in place of some of its own."""

    def __init__(self, entry: Entry) -> None:
        self._file = tempfile.TemporaryFile(prefix="autodist_ray-table-")  # noqa: SIM115
        self._file.truncate(entry.nbytes)
        self.values = np.memmap(self._file, state.numpy_dtype(entry.dtype), "r+", shape=entry.shape)
        if isinstance(self.values.base, mmap.mmap):
            _shared[id(self.values.base)] = self.values.base

    def add(self, block: Block, stored: Stored | None) -> None:
        data, start = (
            np.ascontiguousarray(block.values).reshape(-1).view(np.uint8),
            block.start * self.values.strides[0],
        )
        head = min(-start % mmap.PAGESIZE, len(data))
        length = (len(data) - head) // mmap.PAGESIZE * mmap.PAGESIZE
        if not (stored and self._map(start + head, length, stored.path, stored.offset + head)):
            length = 0
        # Not through the mapping: those pages would count as in use, and a full disk would end the process.
        for low, high in (0, head), (head + length, len(data)):
            self._file.seek(start + low)
            self._file.write(data[low:high].data)
        self._file.flush()

    def tensor(self, key: str) -> np.ndarray:
        return self.values

    def close(self) -> None:
        self._file.close()

    def _map(self, start: int, length: int, path: str, offset: int) -> bool:
        if not length or offset % mmap.PAGESIZE:
            return False
        _shared.pop(id(self.values.base), None)
        address, call = ctypes.c_void_p(self.values.ctypes.data + start), ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        with open(path, "rb") as file:
            modes = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            if call(address, ctypes.c_size_t(length), *modes, file.fileno(), ctypes.c_int64(offset)) != address.value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        return True

"""The settings, memory and stacks of this process."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import inspect
import mmap
import os
import platform
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import Iterator

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Only a shared mapping, whose pages keep their contents when they are dropped.
_STORE_MAPPING = rb"(?m)^(\w+)-(\w+) ...s .*/plasma\w+ \(deleted\)$"
_COLLECTOR_LOCK = threading.Lock()
# Once its input closes, it copies the file that is its output to the standard error.
_LAST_WORDS = "import os; os.read(0, 1); os.lseek(1, 0, 0); os.write(2, os.read(1, os.fstat(1).st_size))"


def keep_freed_memory() -> None:
    """Have glibc reuse gradient-sized buffers; fresh pages at every step cost more than the network."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def drop_pages(address: int, nbytes: int) -> int:
    """Free the whole pages of a buffer whose contents no longer matter. Returns the bytes gained."""
    skipped, before = -address % mmap.PAGESIZE, psutil.Process().memory_info().rss
    length = (nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
    return before - psutil.Process().memory_info().rss


def drop_store_pages() -> None:
    """A page of Ray's object store counts as this process's once touched, even after its object has gone."""
    if sys.platform == "linux":
        for low, high in re.findall(_STORE_MAPPING, Path("/proc/self/maps").read_bytes()):
            length = ctypes.c_size_t(int(high, 16) - int(low, 16))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(int(low, 16)), length, mmap.MADV_DONTNEED)


def in_huge_pages(address: int, nbytes: int) -> memoryview:
    """A buffer that has not been written yet, to write to. Scattered rows of a large table are then found sooner."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE
        )
    return memoryview((ctypes.c_char * nbytes).from_address(address))


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """Hide what TensorFlow prints as it loads, unless that fails or TF_CPP_MIN_LOG_LEVEL=0 asks for it."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with without_lines(rb".*"):
        yield


@contextlib.contextmanager
def without_lines(pattern: bytes) -> Iterator[None]:
    """Hold back the standard error, native code's too, and then drop the lines that match. If it fails, drop none."""
    with tempfile.TemporaryFile() as sink:
        # Native code may end this process on the spot, so another stands by to print what it said.
        command = [sys.executable, "-ISc", _LAST_WORDS]
        witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sink, start_new_session=True)
        original, has_failed = os.dup(2), True
        os.dup2(sink.fileno(), 2)
        try:
            yield
            has_failed = False
        finally:
            os.dup2(original, 2)
            os.close(original)
            witness.kill()
            witness.communicate()
            sink.seek(0)
            os.write(2, b"".join(line for line in sink if has_failed or not re.match(pattern, line)))


@contextlib.contextmanager
def loading_for_good() -> Iterator[None]:
    """Keep the collector off the million objects that importing TensorFlow makes. Each pass over them takes 0.2 s."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def stack_of(thread_id: int) -> str:
    """The innermost frames of a thread, for an error about a stall."""
    with _no_collection():
        # Asked about itself, a thread is in this function.
        is_own = thread_id == threading.get_ident()
        return _shown(inspect.currentframe() if is_own else sys._current_frames().get(thread_id), 4)


def all_stacks() -> str:
    """Those of every other thread of this process."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    with _no_collection():
        frames = {ident: frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()}
        return "\n".join(f"Thread {names.get(ident, ident)}:\n{_shown(frame, 8)}" for ident, frame in frames.items())


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 can collect garbage whenever it makes an object for another thread's frame.

    In `sys._current_frames` it then holds its lock on all threads, so a finalizer deadlocks. In `f_back`, a finalizer
    lets the other thread return from that frame, and the object points at freed memory.
    """
    with _COLLECTOR_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def _shown(frame: FrameType | None, limit: int) -> str:
    frames = traceback.walk_stack(frame) if frame else iter(())
    summary = traceback.StackSummary.extract(frames, limit=limit, lookup_lines=False)
    return "\n".join(f"  {f.filename}, line {f.lineno}, in {f.name}" for f in reversed(summary))


def peak_bytes() -> int:
    """The most that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine() -> str:
    """Equal for processes that share a kernel, as containers do."""
    with contextlib.suppress(OSError):  # Only Linux tells.
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The memory that this process could still take: the machine's, or what is left of a container's limit."""
    free = float(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or a limit of "max".
        limit, used = (int((cgroup / name).read_text()) for name in ("memory.max", "memory.current"))
        statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, limit - used + int(statistics.get("inactive_file", 0)))
    return free

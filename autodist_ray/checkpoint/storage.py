"""A folder on the driver's disk, or on any of pyarrow's file systems."""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Union

import pyarrow as pa
import pyarrow.fs

from autodist_ray.checkpoint import uris
from autodist_ray.common import checks
from autodist_ray.errors import CheckpointError

if TYPE_CHECKING:
    from ray.train import Checkpoint

# pyarrow reports some storage faults as its own exceptions.
STORAGE_ERRORS = (OSError, pa.ArrowException)


class PathOn(str):
    """A path as Ray's results give it, which remembers its file system, so that `Folder.at` can find it again."""

    filesystem: pyarrow.fs.FileSystem
    path: str


Place = Union[str, "os.PathLike[str]", "Checkpoint", "Folder"]
"""A path, a storage URI, or a `ray.train.Checkpoint`."""


@dataclass(frozen=True)
class Folder:
    filesystem: pyarrow.fs.FileSystem
    path: str
    given: str = field(repr=False)
    """The path or URI that opens it again, with any secret."""

    @classmethod
    def at(cls, place: Place) -> Folder:
        if isinstance(place, Folder):
            return place
        if hasattr(place, "filesystem") and hasattr(place, "path"):
            return cls(place.filesystem, place.path.rstrip("/"), place.path)
        if not isinstance(place, (str, os.PathLike)) or not os.fspath(place):
            raise CheckpointError(f"Expected the path or the URI of a folder, not {checks.brief(place)}.")
        text = os.fsdecode(place)
        if "://" not in text:
            path = os.path.abspath(os.path.expanduser(text))
            return cls(pyarrow.fs.LocalFileSystem(), path, path)
        try:
            uri = uris.escaped(uris.with_secrets(text))
            filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
        except (*STORAGE_ERRORS, UnicodeError) as error:
            raise CheckpointError(uris.refusal(text, error)) from None
        return cls(filesystem, path.rstrip("/") or path, uri)

    @property
    def shown(self) -> str:
        """For errors and logs."""
        return uris.without_secrets(self.given) if "://" in self.given else self.given

    @property
    def located(self) -> str:
        """`path`, for a `Result`."""
        if self.is_local:
            return self.path
        path = PathOn(self.path)
        path.filesystem, path.path = self.filesystem, self.path
        return path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pyarrow.fs.LocalFileSystem)

    @property
    def is_uri(self) -> bool:
        """Otherwise it was given as a path on the driver's disk."""
        return "://" in self.given or not self.is_local

    def child(self, name: str) -> Folder:
        given = uris.child(self.given, name) if "://" in self.given else f"{self.given.rstrip('/')}/{name}"
        return Folder(self.filesystem, self._inside(name), given)

    def info(self, name: str = "") -> pyarrow.fs.FileInfo:
        return self.filesystem.get_file_info(self._inside(name) if name else self.path)

    def has(self, name: str = "") -> bool:
        return self.info(name).type != pyarrow.fs.FileType.NotFound

    def names(self) -> list[str]:
        found = self.filesystem.get_file_info(pyarrow.fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in found)

    def create(self) -> None:
        self.filesystem.create_dir(self.path)

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(self._inside(name), compression=None) as stream:
            return stream.read()

    def write(self, name: str, data: bytes) -> None:
        with self.filesystem.open_output_stream(self._inside(name), compression=None) as stream:
            stream.write(data)
        self._flush(self._inside(name))

    def replace(self, name: str, data: bytes) -> None:
        """Write a file so that a reader finds the old one or the new one, whole."""
        scratch = f"{name}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            self.write(scratch, data)
            try:
                self.filesystem.move(self._inside(scratch), self._inside(name))
            except NotImplementedError:
                # Azure with a flat namespace. An object store's copy appears whole, or not at all.
                self.filesystem.copy_file(self._inside(scratch), self._inside(name))
                self.discard(scratch)
        except BaseException:
            self.discard(scratch)
            raise
        self._flush(self.path)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(self._inside(name))

    def discard(self, name: str) -> None:
        """As `delete`, if storage allows."""
        with contextlib.suppress(*STORAGE_ERRORS):
            self.delete(name)

    def discard_if_empty(self) -> None:
        with contextlib.suppress(*STORAGE_ERRORS):
            if not self.names():
                self.filesystem.delete_dir(self.path)

    def _inside(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def _flush(self, path: str) -> None:
        if self.is_local:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

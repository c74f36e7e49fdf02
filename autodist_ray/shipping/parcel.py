"""The user's pickled functions and module sources, and the importer that installs them on a host."""

from __future__ import annotations

import importlib.abc
import linecache
import pickle
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Mapping, NamedTuple


class ModuleText(NamedTuple):
    filename: str
    """As on the driver, so that tracebacks name the file that the user knows."""
    text: str
    is_package: bool = False


@dataclass(frozen=True)
class Parcel:
    pickles: Mapping[str, bytes]
    modules: Mapping[str, ModuleText]
    """The user's own modules, by name."""
    scripts: Mapping[str, str]
    """The text behind functions pickled by value, by file name. AutoGraph cannot convert without it."""

    def install(self) -> None:
        """Make the modules importable in this process, from memory."""
        texts = {**self.scripts, **{source.filename: source.text for source in self.modules.values()}}
        for filename, text in texts.items():
            # With no modification time, the entry is never checked against the disk.
            linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        sys.meta_path.insert(0, _Importer(self.modules))

    def load(self, name: str) -> Any:
        """A fresh copy of what was packed under `name`."""
        return pickle.loads(self.pickles[name])


def installed_modules() -> dict[str, ModuleText]:
    importers = [finder for finder in reversed(sys.meta_path) if isinstance(finder, _Importer)]
    return {name: source for importer in importers for name, source in importer.modules.items()}


def uninstall_all() -> None:
    """So that the modules are imported anew, as in a new process."""
    for name in installed_modules():
        sys.modules.pop(name, None)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Importer)]


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, modules: Mapping[str, ModuleText]) -> None:
        self.modules = modules

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = self.modules.get(fullname)
        if source is None:
            return None
        spec = ModuleSpec(fullname, self, origin=source.filename, is_package=source.is_package)
        spec.has_location = True
        if source.is_package:  # Compiled extensions are not shipped, but load if the host has them there.
            spec.submodule_search_locations = [source.filename.rpartition("/")[0]]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.modules[module.__name__]
        exec(compile(source.text, source.filename, "exec", dont_inherit=True), vars(module))

    def get_source(self, fullname: str) -> str:
        return self.modules[fullname].text

"""Packs the user's functions, and the modules of theirs that those may import."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import io
import linecache
import os
import sys
import tokenize
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping

from ray import cloudpickle

from autodist_ray.common.tracebacks import is_users
from autodist_ray.compat.hooks import jit_compile_of
from autodist_ray.errors import ConfigError
from autodist_ray.shipping.parcel import ModuleText, Parcel, installed_modules

MAX_SOURCE_BYTES = 100 << 20
_PACKAGE = Path(__file__).resolve().parents[1]


def pack(groups: Mapping[str, Mapping[str, Any]], scripts: Iterable[str] = ()) -> Parcel:
    """Pickle each group of named values as one, so that they keep sharing what they share here."""
    modules: set[str] = set()
    filenames = set(scripts)
    pickles = {name: _pickle(dict(values), modules, filenames) for name, values in groups.items()}
    texts = {name: "".join(linecache.getlines(name)) for name in filenames if is_users(name)}
    finder = _Finder([*(os.path.dirname(os.path.abspath(script)) for script in scripts), *sys.path])
    for text in texts.values():
        modules.update(_imports(text))
    finder.collect(modules)
    return Parcel(pickles, finder.found, {name: text for name, text in texts.items() if text})


@dataclass(frozen=True, eq=False)
class Packed:
    """What a `Recorder` has pickled earlier, and the code that it needs."""

    pickled: bytes
    modules: set[str]
    filenames: set[str]


class Recorder(cloudpickle.CloudPickler):
    """Notes the modules and the source files behind what it pickles."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.filenames: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            self.filenames.add(obj.co_filename)
        elif isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, (type, types.FunctionType)):
            self.modules.add(str(obj.__module__))
        elif isinstance(obj, Packed):
            self.modules.update(obj.modules)
            self.filenames.update(obj.filenames)
        elif type(obj).__module__.startswith("tensorflow.") and hasattr(type(obj), "python_function"):
            # Once called, a tf.function holds graphs that cannot be pickled.
            make, jit = sys.modules["tensorflow"].function, jit_compile_of(obj)
            make = make if jit is None else functools.partial(make, jit_compile=jit)
            return make, (obj.python_function, obj.input_signature)
        return super().reducer_override(obj)


def _pickle(values: dict[str, Any], modules: set[str], filenames: set[str]) -> bytes:
    buffer = io.BytesIO()
    recorder = Recorder(buffer)
    try:
        recorder.dump(values)
    except Exception as error:
        culprit = next((name for name, value in values.items() if not _can_pickle(value)), "An argument")
        raise ConfigError(
            f"{culprit} cannot be sent to the hosts: {type(error).__name__}: {error}. "
            "Make such objects (locks, open files, datasets) inside the function instead of capturing them."
        ) from error
    modules.update(recorder.modules)
    filenames.update(recorder.filenames)
    return buffer.getvalue()


def _can_pickle(value: Any) -> bool:
    try:
        Recorder(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


@functools.lru_cache(maxsize=10_000)
def _imports(text: str) -> frozenset[str]:
    """Every module that the text may import. Parsing is most of the time that packing takes."""
    return frozenset(name for name in _names_in(text) if name.partition(".")[0].isidentifier())


def _names_in(text: str) -> Iterator[str]:
    """Those in imports, inside functions too, and short strings."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 200:
            yield node.value


class _Finder:
    """Follows imports from module to module without running any."""

    def __init__(self, search_path: list[str]) -> None:
        self._search_path = [os.path.abspath(entry) for entry in search_path]
        self._size = 0
        # In a Tune trial the user's modules came in a parcel themselves, and are on no disk.
        self.found: dict[str, ModuleText] = installed_modules()

    def collect(self, names: Iterable[str]) -> None:
        queue, seen = list(names), {"__main__", _PACKAGE.name, *sys.builtin_module_names}
        while queue:
            parts = queue.pop().split(".")
            for depth in range(1, len(parts) + 1):
                name = ".".join(parts[:depth])
                if name not in seen and parts[0] != _PACKAGE.name and parts[depth - 1].isidentifier():
                    seen.add(name)
                    for source in self._add(name):
                        queue.extend(sorted(_imports(source.text)))

    def _add(self, name: str) -> list[ModuleText]:
        parent = name.rpartition(".")[0]
        if name in self.found or (parent and parent not in self.found):
            return []
        origin, folders = self._locate(name, parent)
        if origin is not None and origin.endswith(".py") and is_users(origin):
            if folders:
                return self._add_package(name, Path(origin).parent)
            return [self._read(name, Path(origin))]
        if origin is None and folders and all(map(is_users, folders)):
            # A folder without __init__.py may hold data, so its subfolders travel only when imported.
            self.found[name] = ModuleText(os.path.join(folders[0], "__init__.py"), "", True)
            return [self._read(f"{name}.{file.stem}", file) for file in sorted(Path(folders[0]).glob("*.py"))]
        return []

    def _locate(self, name: str, parent: str) -> tuple[str | None, list[str]]:
        module = sys.modules.get(name)
        if isinstance(module, types.ModuleType):
            return vars(module).get("__file__"), list(vars(module).get("__path__", []))
        path = [os.path.dirname(self.found[parent].filename)] if parent else self._search_path
        spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], path)
        if spec is None:
            return None, []
        if spec.origin in (None, "namespace"):
            folders = [os.path.join(entry, name.rpartition(".")[2]) for entry in path]
            return None, [folder for folder in folders if os.path.isdir(folder)]
        return spec.origin, list(spec.submodule_search_locations or [])

    def _add_package(self, name: str, folder: Path) -> list[ModuleText]:
        sources = [self._read(name, folder / "__init__.py")]
        for entry in sorted(folder.iterdir()):
            if entry.suffix == ".py" and entry.stem != "__init__" and entry.is_file():
                sources.append(self._read(f"{name}.{entry.stem}", entry))
            elif (entry / "__init__.py").is_file():
                sources += self._add_package(f"{name}.{entry.name}", entry)
            elif entry.is_dir() and entry.name.isidentifier() and any(entry.glob("*.py")):
                sources += self._add(f"{name}.{entry.name}")
        return sources

    def _read(self, name: str, file: Path) -> ModuleText:
        try:
            with tokenize.open(file) as stream:
                text = stream.read()
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            # Most files found are never imported, so this is an error only for one that is.
            text = f"raise ImportError({f'{file} could not be read on the driver: {error}'!r})"
        self._size += len(text)
        if self._size > MAX_SOURCE_BYTES:
            raise ConfigError(
                f"Your modules come to more than {MAX_SOURCE_BYTES >> 20} MiB of source, at {file}. "
                "Install that package on the hosts and the driver instead."
            )
        self.found[name] = ModuleText(str(file), text, file.name == "__init__.py")
        return self.found[name]

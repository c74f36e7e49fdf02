"""Reads `registry.yaml`, and refuses a version of TensorFlow, Keras or Ray that lacks a private name that we need."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import yaml

from autodist_ray.errors import UnsupportedError

with Path(__file__).with_suffix(".yaml").open("rb") as _file:
    ENTRIES = yaml.load(_file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class Target(NamedTuple):
    """A function to patch. `owner` is the module or the class that defines it."""

    patch_set: str
    event: str
    owner: Any
    name: str
    subclasses: bool
    inside_wrapper: bool


def private(path: str) -> Any:
    """A module, or `module:name`, once its library has been checked."""
    require(max((library for library in ENTRIES if re.match(rf"{library}\b", path)), key=len))
    return _resolve(path)


@functools.lru_cache(maxsize=None)
def require(library: str) -> list[Target]:
    """Check all that is listed for a library, and return its patches."""
    version = importlib.import_module(library.partition(".")[0]).__version__
    targets: list[Target] = []
    for entry in ENTRIES[library]:
        try:
            targets += _checked(entry)
        except (ImportError, AttributeError, TypeError) as error:
            if _numbers(version) >= _numbers(entry.get("since", "0")):
                raise misfit(library, f"{entry['in']}: {error}") from None
    return targets


def misfit(library: str, cause: str) -> UnsupportedError:
    package = importlib.import_module(library.partition(".")[0])
    return UnsupportedError(
        f"autodist_ray does not fit {package.__name__} {package.__version__}, which has changed what it relies on "
        f"({cause}). Install a version that its README lists, or a newer autodist_ray."
    )


def _checked(entry: dict[str, Any]) -> Iterator[Target]:
    found = _resolve(entry["in"])
    for name in entry.get("uses", "").split():
        _check(found, name)
    for patch_set, events in entry.get("patches", {}).items():
        for event, functions in events.items():
            for name, parameters in re.findall(r"(\w+)(\([\w ]*\))?", functions):
                _check(found, name, parameters)
                owner = next((kind for kind in getattr(found, "__mro__", ()) if name in vars(kind)), found)
                yield Target(patch_set, event, owner, name, "subclasses" in entry, "inside_wrapper" in entry)


def _check(holder: Any, name: str, parameters: str = "") -> None:
    if not hasattr(holder, name) and not _mentions(holder, name):
        raise AttributeError(f"it has no {name}")
    function = inspect.unwrap(getattr(holder, name)) if parameters else None
    # A function that the user has put in its place is theirs to get right.
    if function and function.__module__.partition(".")[0] in ENTRIES:
        found = f"({' '.join(inspect.signature(function).parameters)})"
        if found != parameters:
            raise TypeError(f"{name} takes {found}, not {parameters}")


def _mentions(holder: Any, name: str) -> bool:
    """Whether a function, or a method of a class, uses the name. An instance's attributes show no other way."""
    members = [holder, *(member for kind in getattr(holder, "__mro__", ()) for member in vars(kind).values())]
    codes = (inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member))
    return any(name in (*code.co_names, *code.co_varnames, *code.co_consts) for code in codes)


def _resolve(paths: str) -> Any:
    path, _, others = paths.partition(" | ")
    module, _, names = path.partition(":")
    with contextlib.suppress(*(ImportError, AttributeError) if others else ()):
        return functools.reduce(getattr, filter(None, names.split(".")), importlib.import_module(module))
    return _resolve(others)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]

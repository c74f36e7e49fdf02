"""Waits for the script's own import of TensorFlow, which reads the environment that the script has set by then."""

from __future__ import annotations

import contextlib
import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Callable, Iterator, Sequence

_LIBRARIES = ("tensorflow", "keras", "tf_keras")


@contextlib.contextmanager
def after_tensorflow(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` once, as soon as TensorFlow or Keras has been imported, or now if one has."""
    watcher = _Watcher(action)
    sys.meta_path.insert(0, watcher)
    try:
        watcher.act_if_ready()
        yield
    finally:
        sys.meta_path.remove(watcher)


class _Watcher:
    """A finder of modules that finds none itself.

    The libraries import each other, and this package imports them. The action needs all of those whole, so it waits
    until the outermost of their imports has ended.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        self._depth = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._action is None or not (name in _LIBRARIES or name.startswith("autodist_ray.")):
            return None
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def act_if_ready(self) -> None:
        if self._action and not self._depth and not sys.modules.keys().isdisjoint(_LIBRARIES):
            action, self._action = self._action, None
            action()

    def _execute(self, original: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._depth += 1
        try:
            original(module)
        finally:
            self._depth -= 1
        self.act_if_ready()

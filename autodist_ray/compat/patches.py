"""Puts the patches of `registry.yaml` into TensorFlow and Keras, for as long as some thread needs them."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import threading
import types
from typing import Callable, Iterator

from autodist_ray.compat import hooks, registry, tf_internals
from autodist_ray.compat.hooks import Handler


class PatchSet:
    """`make(event, original)` gives what stands in the place of each function that is listed under `name`.

    with PatchSet("compile", lambda event, original: logged(original)).applied():
        model.compile("sgd", "mse")
    """

    def __init__(self, name: str, make: Callable[[str, Handler], Handler | property]) -> None:
        self._name, self._make, self._users = name, make, 0
        # Collecting a trainer ends its use of a set, which can happen while another's begins.
        self._lock, self._undo = threading.RLock(), contextlib.ExitStack()
        self._patched: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Covers the classes that exist on entry. When the last user leaves, the libraries are as they were."""
        try:
            with self._lock:
                self._users += 1
                for library in ("tensorflow", "keras", *{"tf_keras"} & sys.modules.keys()):
                    for target in registry.require(library):
                        if target.patch_set == self._name:
                            self._patch(target)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._patched.clear()
                    self._undo.close()

    def _patch(self, target: registry.Target) -> None:
        owner, name = target.owner, target.name
        if target.inside_wrapper:
            cell = _wrapped_by_keras(owner, name)
            self._replace(cell, "cell_contents", cell.cell_contents, target.event)
        else:
            for each in [owner, *(_overriding(owner, name) if target.subclasses else ())]:
                self._replace(each, name, vars(each).get(name), target.event)

    def _replace(self, owner: object, name: str, original: Handler | None, event: str) -> None:
        if (id(owner), name) not in self._patched:
            setattr(owner, name, self._make(event, original))  # type: ignore[arg-type]
            self._undo.callback(*(delattr, owner, name) if original is None else (setattr, owner, name, original))
            self._patched.add((id(owner), name))


def _overriding(kind: type, name: str) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield from [child] * (name in vars(child))
        yield from _overriding(child, name)


@functools.lru_cache(maxsize=None)
def _wrapped_by_keras(kind: type, name: str) -> types.CellType:
    """Where Keras's filter of tracebacks holds a method. The class may by now have anybody's wrapper in its place."""
    filters = vars(registry.private("keras.src.utils.traceback_utils"))
    candidates = (each for find in (lambda _: [vars(kind)[name]], gc.get_referrers) for each in find(filters))
    for each in filter(inspect.isfunction, candidates):
        if each.__globals__ is filters and each.__qualname__ == f"{kind.__name__}.{name}":
            return next(cell for cell in each.__closure__ or () if callable(cell.cell_contents))
    raise registry.misfit("keras", f"filter_traceback does not wrap {name}")


def _dispatching(event: str, original: Handler) -> Handler:
    may_be_the_scripts = event in ("optimizer.apply", "optimizer.apply_gradients", "foreign_optimizer")
    return hooks.dispatching(event, tf_internals.converted_in_autograph(original) if may_be_the_scripts else original)


tracing = PatchSet("tracing", _dispatching).applied
"""Lets the handlers of `hooks.handling` hear of calls into the libraries."""

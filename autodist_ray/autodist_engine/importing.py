"""Makes `import autodist` work on Python 3.8, and from a script started by a relative path."""

import importlib.abc
import logging
import os
import sys
from typing import Any


class _Logger(logging.Logger):
    """Ignores AutoDist's own `findCaller`, which lacks an argument that Python 3.8 passes."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "findCaller":
            super().__setattr__(name, value)


class _BeforeImport(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        if fullname == "autodist":
            mend()


def mend() -> None:
    """Just before the import. `autodist_ray.pth` calls it for a program that has not imported us yet."""
    logging.getLogger("autodist").__class__ = _Logger
    os.environ.setdefault("AUTODIST_MIN_LOG_LEVEL", "ERROR")
    if sys.argv and os.path.exists(sys.argv[0]):
        sys.argv[0] = os.path.abspath(sys.argv[0])


def prepare() -> None:
    """Does nothing until `autodist` is imported."""
    sys.meta_path.insert(0, _BeforeImport())

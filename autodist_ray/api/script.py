"""Runs an unedited Keras script, once and on the driver, inside `distribute()`."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import random
import runpy
import sys
from typing import NamedTuple, Sequence

import numpy as np

from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.common import checks, imports
from autodist_ray.common.log import logger
from autodist_ray.driver import arguments
from autodist_ray.driver.distribute import directory
from autodist_ray.errors import ConfigError

_MAX_BYTES = 100 << 20


class Flags(NamedTuple):
    """Of `autodist-ray run`."""

    is_module: bool = False
    checkpoint_dir: str | None = None
    verifies: bool = False
    is_strict: bool = False
    explains: bool = False


def run(
    path: str,
    words: Sequence[str],
    builder: arguments.Builder,
    scaling: Scaling,
    failure: Failure,
    statistics: Statistics,
    flags: Flags,
) -> None:
    """As `python path words` would, or `python -m path words`.

    The block opens when the script imports TensorFlow, after any settings for that.
    """
    # A mistake in the flags should show before the script has begun.
    arguments.as_request(scaling, arguments.choose_engine(builder)[2])
    stack = contextlib.ExitStack()

    def open_block() -> None:
        generators = random.getstate(), np.random.get_state()
        from autodist_ray.api.distribute import block_of
        from autodist_ray.driver.distribute.block_hosts import BlockHosts
        from autodist_ray.driver.distribute.session import Session
        from autodist_ray.driver.distribute.verifying import Verifier

        random.setstate(generators[0])
        np.random.set_state(generators[1])
        hosts = BlockHosts(builder, scaling, failure, statistics, os.path.basename(path))
        session = Session(hosts, Verifier() if flags.verifies else None, flags.is_strict, flags.explains)
        stack.enter_context(block_of(session))

    folder = os.getcwd() if flags.is_module else os.path.dirname(os.path.realpath(path))
    before, sys.argv, sys.path = (sys.argv, sys.path), [path, *words], [folder, *sys.path]
    try:
        with contextlib.ExitStack() as saving, stack, imports.after_tensorflow(open_block):
            text = checks.read_file(_file_of(path) if flags.is_module else path, _MAX_BYTES, ConfigError)
            if flags.checkpoint_dir is not None:
                command = hashlib.sha256(ascii((text, *words)).encode()).hexdigest()
                saving.enter_context(directory.in_use(flags.checkpoint_dir, command))
            if flags.is_module:
                runpy.run_module(path, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(path), run_name="__main__")
        if "tensorflow" not in sys.modules:
            logger.warning("Nothing has run on the cluster, as the script has not imported TensorFlow or Keras.")
    except ModuleNotFoundError as error:
        if error.name == "autodist":
            arguments.require_autodist()
        raise
    finally:
        sys.argv, sys.path = before


def _file_of(module: str) -> str:
    """As Python does, it imports the packages that the module is in."""
    try:
        spec = None if module.startswith(".") else importlib.util.find_spec(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}.") and error.name != module:
            raise  # One of those packages imports something that is missing.
        spec = None
    if spec and spec.submodule_search_locations is not None:
        return _file_of(f"{module}.__main__")
    if not (spec and spec.has_location and spec.origin):
        raise ConfigError(f"There is no module named {module!r}, in this folder or among the installed packages.")
    return spec.origin

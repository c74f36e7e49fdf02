"""Runs an unedited Keras script, once and on the driver, inside `distribute()`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import runpy
import sys
from typing import Sequence

import numpy as np

from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.common import checks, imports
from autodist_ray.common.log import logger
from autodist_ray.driver import arguments
from autodist_ray.driver.distribute import directory
from autodist_ray.errors import ConfigError

_MAX_BYTES = 100 << 20


def run(
    path: str,
    words: Sequence[str],
    builder: arguments.Builder,
    scaling: Scaling,
    failure: Failure,
    statistics: Statistics,
    checkpoint_dir: str | None = None,
    verifies: bool = False,
) -> None:
    """As `python path words` would. The block opens when the script imports TensorFlow, after any settings for that."""
    text = checks.read_file(path, _MAX_BYTES, ConfigError)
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
        session = Session(BlockHosts(builder, scaling, failure, statistics), Verifier() if verifies else None)
        stack.enter_context(block_of(session))

    folder = os.path.dirname(os.path.realpath(path))
    command = hashlib.sha256(ascii((text, *words)).encode()).hexdigest()
    saving = contextlib.nullcontext() if checkpoint_dir is None else directory.in_use(checkpoint_dir, command)
    before, sys.argv, sys.path = (sys.argv, sys.path), [path, *words], [folder, *sys.path]
    try:
        with saving, stack, imports.after_tensorflow(open_block):
            runpy.run_path(os.path.abspath(path), run_name="__main__")
        if "tensorflow" not in sys.modules:
            logger.warning("Nothing has run on the cluster, as the script has not imported TensorFlow or Keras.")
    except ModuleNotFoundError as error:
        if error.name == "autodist":
            arguments.require_autodist()
        raise
    finally:
        sys.argv, sys.path = before

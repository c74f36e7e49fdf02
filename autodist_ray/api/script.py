"""Runs an unedited Keras script, once and on the driver, inside `distribute()`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import runpy
import sys
from typing import Sequence

from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.common import checks
from autodist_ray.driver import arguments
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
    """As `python path words` would."""
    text = checks.read_file(path, _MAX_BYTES, ConfigError)
    from autodist_ray.api.distribute import block_of
    from autodist_ray.driver.distribute import directory
    from autodist_ray.driver.distribute.block_hosts import BlockHosts
    from autodist_ray.driver.distribute.programs import Programs
    from autodist_ray.driver.distribute.verifying import Verifier

    programs = Programs(BlockHosts(builder, scaling, failure, statistics), Verifier() if verifies else None)
    folder = os.path.dirname(os.path.realpath(path))
    command = hashlib.sha256(ascii((text, *words)).encode()).hexdigest()
    saving = contextlib.nullcontext() if checkpoint_dir is None else directory.in_use(checkpoint_dir, command)
    before, sys.argv, sys.path = (sys.argv, sys.path), [path, *words], [folder, *sys.path]
    try:
        with saving, block_of(programs):
            runpy.run_path(os.path.abspath(path), run_name="__main__")
    except ModuleNotFoundError as error:
        if error.name == "autodist":
            arguments.require_autodist()
        raise
    finally:
        sys.argv, sys.path = before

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
) -> None:
    """As `python path words` would."""
    text = checks.read_file(path, _MAX_BYTES, ConfigError)
    from autodist_ray.api.distribute import distribute
    from autodist_ray.driver.distribute import directory

    folder = os.path.dirname(os.path.realpath(path))
    command = hashlib.sha256(ascii((text, *words)).encode()).hexdigest()
    saving = contextlib.nullcontext() if checkpoint_dir is None else directory.in_use(checkpoint_dir, command)
    before, sys.argv, sys.path = (sys.argv, sys.path), [path, *words], [folder, *sys.path]
    try:
        with saving, distribute(builder, scaling_config=scaling, failure_config=failure, batch_statistics=statistics):
            runpy.run_path(os.path.abspath(path), run_name="__main__")
    except ModuleNotFoundError as error:
        if error.name == "autodist":
            arguments.require_autodist()
        raise
    finally:
        sys.argv, sys.path = before

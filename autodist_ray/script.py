"""Runs an unedited Keras script, once and on the driver, inside `distribute()`."""

from __future__ import annotations

import os
import runpy
import sys
from typing import Sequence
from unittest import mock

from autodist_ray import checks
from autodist_ray.config import FailureConfig
from autodist_ray.driver import arguments
from autodist_ray.errors import ConfigError

_MAX_BYTES = 100 << 20


def run(
    path: str, words: Sequence[str], builder: object, scaling: object, failure: FailureConfig | None, statistics: str
) -> None:
    """As `python path words` would."""
    checks.read_file(path, _MAX_BYTES, ConfigError)
    from autodist_ray.keras_calls.block import distribute

    folder = os.path.dirname(os.path.realpath(path))
    with mock.patch.multiple(sys, argv=[path, *words], path=[folder, *sys.path]):
        with distribute(builder, scaling_config=scaling, failure_config=failure, batch_statistics=statistics):
            try:
                runpy.run_path(os.path.abspath(path), run_name="__main__")
            except ModuleNotFoundError as error:
                if error.name == "autodist":
                    arguments.require_autodist()
                raise

"""Runs TensorFlow's profiler in a runner's process."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tensorflow as tf

from autodist_ray.compat import tf_internals

_folders: list[tempfile.TemporaryDirectory[str]] = []


def start(options: tf.profiler.experimental.ProfilerOptions | None) -> None:
    folder = tempfile.TemporaryDirectory(prefix="autodist_ray-profile-")
    tf.profiler.experimental.start(folder.name, options)
    _folders.append(folder)
    tf_internals.show_each_op(True)


def stop() -> bytes | None:
    """What TensorFlow writes as an `.xplane.pb` file."""
    if not _folders:
        return None
    tf_internals.show_each_op(False)
    with _folders.pop() as folder:
        tf.profiler.experimental.stop()
        return next(Path(folder).rglob("*.xplane.pb")).read_bytes()

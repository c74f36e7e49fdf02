"""Has Keras trace for the replicas' devices. It chooses cuDNN and some convolutions by those that its process sees."""

from __future__ import annotations

import sys
from typing import Callable

import tensorflow as tf
from keras.src.backend import tensorflow as keras_backend

from autodist_ray.engine.builtin.compat.hooks import Handler, intercept


def install_hooks() -> None:
    intercept(tf.config, "list_logical_devices", "devices")
    # Keras 3.16 moved the backend's ops into a package, and remembers what it saw.
    backend_ops = getattr(keras_backend, "ops", keras_backend)
    intercept(sys.modules[backend_ops.nn.conv.__module__], "_cpu_only", "cpu_only")


def handlers(on_gpus: bool) -> dict[str, Handler]:
    kinds = ["CPU", "GPU"] if on_gpus else ["CPU"]

    def listed(original: Callable[..., object], device_type: str | None = None) -> list[tf.config.LogicalDevice]:
        return [tf.config.LogicalDevice(f"/device:{kind}:0", kind) for kind in kinds if device_type in (None, kind)]

    return {"devices": listed, "cpu_only": lambda original: not on_gpus}

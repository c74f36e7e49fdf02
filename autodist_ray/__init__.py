"""Data-parallel TensorFlow training on Ray, with AutoDist's per-variable strategies."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Callable

from autodist_ray.api.ops import all_gather, all_reduce
from autodist_ray.autodist_engine import importing
from autodist_ray.cluster.config import FailureConfig, ScalingConfig
from autodist_ray.common.chief import IS_AUTODIST_CHIEF, is_chief

if TYPE_CHECKING:
    from autodist_ray import layers
    from autodist_ray.api.distribute import distribute, start, stop
    from autodist_ray.api.launch import run
    from autodist_ray.api.predictor import Predictor
    from autodist_ray.api.trainer import TFTrainer
    from autodist_ray.api.tune import to_tune_trainable
    from autodist_ray.cluster.runner import TFRunner

__all__ = [
    "IS_AUTODIST_CHIEF",
    "FailureConfig",
    "Predictor",
    "ScalingConfig",
    "TFRunner",
    "TFTrainer",
    "all_gather",
    "all_reduce",
    "distribute",
    "is_chief",
    "layers",
    "run",
    "start",
    "stop",
    "to_tune_trainable",
]

# TensorFlow would otherwise take all of a GPU's memory for the driver or a Predictor, and leave none for a runner.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

if sys.version_info < (3, 9):
    importing.prepare()

# Imported on first use, so that `autodist_ray.strategy` loads without Ray.
_MODULES = {
    "Predictor": "api.predictor",
    "TFRunner": "cluster.runner",
    "TFTrainer": "api.trainer",
    "distribute": "api.distribute",
    "run": "api.launch",
    "start": "api.distribute",
    "stop": "api.distribute",
    "to_tune_trainable": "api.tune",
}


def __getattr__(name: str) -> ModuleType | Callable[..., object]:
    if name == "layers":
        return importlib.import_module(f"{__name__}.layers")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

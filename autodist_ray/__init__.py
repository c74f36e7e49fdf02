"""Data-parallel TensorFlow training on Ray, with AutoDist's per-variable strategies."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from autodist_ray.chief import IS_AUTODIST_CHIEF, is_chief
from autodist_ray.config import FailureConfig, ScalingConfig
from autodist_ray.engine.autodist import importing
from autodist_ray.ops import all_gather, all_reduce

if TYPE_CHECKING:
    from autodist_ray import layers
    from autodist_ray.keras_calls.block import distribute
    from autodist_ray.launch import run
    from autodist_ray.predictor import Predictor
    from autodist_ray.runner import TFRunner
    from autodist_ray.trainer import TFTrainer
    from autodist_ray.tune import to_tune_trainable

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
    "to_tune_trainable",
]

# TensorFlow would otherwise take all of a GPU's memory for the driver or a Predictor, and leave none for a runner.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

if sys.version_info < (3, 9):
    importing.prepare()

# Imported on first use, so that `autodist_ray.strategy` loads without Ray.
_MODULES = {
    "Predictor": "predictor",
    "TFRunner": "runner",
    "TFTrainer": "trainer",
    "distribute": "keras_calls.block",
    "run": "launch",
    "to_tune_trainable": "tune",
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module(f"{__name__}.layers")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

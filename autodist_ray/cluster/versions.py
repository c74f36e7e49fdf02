"""The versions of what must be the same on every node."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
from typing import Mapping

from autodist_ray.common import checks

Versions = Mapping[str, str]
_PACKAGES = {
    "autodist_ray": ["autodist_ray"],
    "Ray": ["ray"],
    "TensorFlow": ["tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tf-nightly"],
    "Keras": ["keras"],
    "NumPy": ["numpy"],
}


def installed() -> dict[str, str]:
    found = {"Python": ".".join(platform.python_version_tuple()[:2])}
    for name, distributions in _PACKAGES.items():
        for distribution in distributions:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = found.get(name) or importlib.metadata.version(distribution)
    return found


def differences(by_place: Mapping[str, Versions]) -> str:
    """In words; empty if there are none. A place that lacks a package does not count for it."""
    lines = []
    for name in ("Python", *_PACKAGES):
        places: dict[str, list[str]] = {}
        for place, versions in by_place.items():
            if name in versions:
                places.setdefault(versions[name], []).append(place)
        if len(places) > 1:
            lines.append(f"{name} is " + ", and ".join(f"{v} on {checks.listed(own)}" for v, own in places.items()))
    return "; ".join(lines)

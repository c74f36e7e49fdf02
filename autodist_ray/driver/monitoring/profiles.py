"""Has TensorFlow's profiler capture the hosts too, whenever the script runs it on the driver.

Each runner profiles its own process, and sends the result back by Ray. It lands beside the driver's own file, where
TensorBoard lists it as one more host.
"""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING, Callable, ContextManager

import ray

from autodist_ray.common.log import logger

if TYPE_CHECKING:
    import tensorflow as tf
    from ray.actor import ActorHandle

    from autodist_ray.cluster.team import Team
    from autodist_ray.compat.patches import PatchSet

_ANSWER_S = 120.0


class _Capture:
    def __init__(self, folder: str, options: tf.profiler.experimental.ProfilerOptions | None) -> None:
        self.folder, self.options = folder, options
        self.runners: dict[ActorHandle, str] = {}
        """Those that have begun, each with its host's name."""
        self.profiles: dict[str, bytes] = {}
        """Those that have come, by host."""


_capture: _Capture | None = None


def following() -> ContextManager[None]:
    """Meanwhile, `tf.profiler.experimental.start` and `stop` reach the hosts. It imports TensorFlow and Keras."""
    return _patches().applied()


def before_steps(team: Team) -> None:
    """The hosts join a capture only now, since they may have started after it."""
    if capture := _capture:
        new = {runner: host.name for runner, host in zip(team.runners, team.hosts) if runner not in capture.runners}
        capture.runners.update(new)
        for name, ref in [(name, runner.start_profile.remote(capture.options)) for runner, name in new.items()]:
            _answer(name, ref)


def before_leaving(team: Team) -> None:
    """A capture may outlast the runners."""
    if capture := _capture:
        _collect(capture, [runner for runner in team.runners if runner in capture.runners])


def _collect(capture: _Capture, runners: list[ActorHandle]) -> None:
    for name, ref in [(capture.runners.pop(runner), runner.stop_profile.remote()) for runner in runners]:
        if profile := _answer(name, ref):
            capture.profiles[name] = profile


def _answer(host: str, ref: ray.ObjectRef) -> bytes | None:
    try:
        return ray.get(ref, timeout=_ANSWER_S)
    except Exception as error:
        logger.warning("The profile will lack host %s: %s", host, error)
        return None


def _start(
    original: Callable[..., None], logdir: str, options: tf.profiler.experimental.ProfilerOptions | None = None
) -> None:
    global _capture
    original(logdir, options)
    _capture = _Capture(os.fspath(logdir), options)


def _stop(original: Callable[..., None], save: bool = True) -> None:
    global _capture
    capture, _capture = _capture, None
    try:
        original(save)
    finally:
        if capture:
            _collect(capture, list(capture.runners))
    if capture and save and capture.profiles:
        _write(capture)


def _write(capture: _Capture) -> None:
    import tensorflow as tf

    # The driver's own file has just gone into a folder that is named after the time.
    runs = tf.io.gfile.join(capture.folder, "plugins", "profile")
    folder = tf.io.gfile.join(runs, max(tf.io.gfile.listdir(runs), key=lambda name: (name[:1].isdigit(), name)))
    for host, profile in capture.profiles.items():
        name = re.sub(r"[^\w.-]", "_", host)
        with tf.io.gfile.GFile(tf.io.gfile.join(folder, f"host_{name}.xplane.pb"), "wb") as file:
            file.write(profile)


@functools.lru_cache(maxsize=None)
def _patches() -> PatchSet:
    from autodist_ray.compat.patches import PatchSet

    def patched(event: str, original: Callable[..., None]) -> Callable[..., None]:
        own: dict[str, Callable[..., None]] = {"start": _start, "stop": _stop}
        return functools.wraps(original)(functools.partial(own[event], original))

    return PatchSet("profiles", patched)

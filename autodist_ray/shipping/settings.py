"""Carries Keras's and TensorFlow's global settings to another process. Reading them imports neither."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Callable, Iterator, Mapping, NamedTuple

from ray import cloudpickle

from autodist_ray.common.tracebacks import is_users
from autodist_ray.shipping.packing import pack
from autodist_ray.shipping.parcel import Parcel

_SENT = re.compile("(TF|NCCL)_")
# `TF_CONFIG` describes one machine's task, and Terraform keeps secrets under the same prefix.
_NOT_SENT = re.compile("^TF_(CONFIG$|VAR_|CLOUD_)|TOKEN|SECRET|PASSWORD|_KEY")
_replaced: dict[str, str | None] = {}
"""This process's own values of the variables that were last adopted."""


class Switches(NamedTuple):
    floatx: str
    dtype_policy: str
    epsilon: float
    image_data_format: str
    is_deterministic: bool
    uses_tf32: bool


@dataclass(frozen=True)
class Settings:
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    switches: Switches | None = None
    custom_objects: Parcel | None = None
    """Those that the user's own code has registered with Keras. A library registers its own when it is imported."""

    @classmethod
    def of_this_process(cls, has_keras_3: bool = True, with_objects: bool = True) -> Settings:
        environment = {name: os.environ[name] for name in filter(_SENT.match, os.environ) if not _NOT_SENT.search(name)}
        if not has_keras_3 or not {"keras", "tensorflow"} & sys.modules.keys():
            return cls(environment)
        return cls(environment, _switches(), _custom_objects() if with_objects else None)

    @property
    def is_deterministic(self) -> bool:
        return bool(self.switches and self.switches.is_deterministic)

    def adopt_environment(self) -> None:
        """Before TensorFlow is loaded. A host's own `NCCL_*` stand, as they may name its devices."""
        while _replaced:
            name, own = _replaced.popitem()
            os.environ.pop(name, None)
            os.environ.update({} if own is None else {name: own})
        for name, text in self.environment.items():
            if not (name.startswith("NCCL_") and name in os.environ):
                _replaced[name], os.environ[name] = os.environ.get(name), text

    def adopt(self) -> None:
        """On each thread that makes a model, since Keras keeps its dtype policy by thread."""
        if self.switches:
            _switch(self.switches)
        if self.custom_objects:
            import keras

            self.custom_objects.install()
            keras.saving.get_custom_objects().update(self.custom_objects.load("objects"))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """`adopt`, in a process that is not ours to change."""
        own = _switches()
        self.adopt()
        try:
            yield
        finally:
            _switch(own)


def _switches() -> Switches:
    import keras
    import tensorflow as tf

    from autodist_ray.compat import tf_internals

    config, tf32 = keras.config, tf.config.experimental.tensor_float_32_execution_enabled()
    of_keras = config.floatx(), config.dtype_policy().name, config.epsilon(), config.image_data_format()
    return Switches(*of_keras, tf_internals.is_deterministic(), tf32)


def _switch(switches: Switches) -> None:
    import keras
    import tensorflow as tf

    from autodist_ray.compat import tf_internals

    keras.config.set_floatx(switches.floatx)
    keras.config.set_dtype_policy(switches.dtype_policy)
    keras.config.set_epsilon(switches.epsilon)
    keras.config.set_image_data_format(switches.image_data_format)
    tf_internals.set_deterministic(switches.is_deterministic)
    tf.config.experimental.enable_tensor_float_32_execution(switches.uses_tf32)


def _custom_objects() -> Parcel | None:
    import keras

    own = {name: each for name, each in keras.saving.get_custom_objects().items() if _is_users(each)}
    sendable = {name: each for name, each in own.items() if _can_be_sent(each)}
    return pack({"objects": sendable}) if sendable else None


def _is_users(registered: Callable[..., object]) -> bool:
    name = getattr(registered, "__module__", None) or "__main__"
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or file is None or is_users(file)


def _can_be_sent(registered: Callable[..., object]) -> bool:
    """A run that does not use it should not fail for it. One that does gets Keras's error, with the name."""
    try:
        cloudpickle.dumps(registered)
    except Exception:  # Pickling can fail in any way.
        return False
    return True

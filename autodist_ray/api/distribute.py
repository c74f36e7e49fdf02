"""`distribute()`: patches Keras's loops and `tf.function`'s calls for as long as its block is open."""

from __future__ import annotations

import contextlib
from typing import Iterator

import keras

from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.common.log import logger
from autodist_ray.compat import functions, one_device
from autodist_ray.compat.keras_compile import noting_auto
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.distribute import blocks, keras_patches
from autodist_ray.driver.distribute import call as keras_calls
from autodist_ray.driver.distribute.block_hosts import BlockHosts
from autodist_ray.driver.distribute.loops import calls, eager
from autodist_ray.driver.distribute.session import Session
from autodist_ray.errors import ConfigError
from autodist_ray.model import table_files

_UNUSED = (
    "Nothing in this distribute() block has run on the cluster. It takes Keras 3's fit, evaluate, predict and "
    "*_on_batch, and any tf.function that takes gradients and updates variables."
)


class Distribution:
    """What `distribute()` yields."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def explain(self) -> str:
        """As `TFTrainer.explain`, for the model that trained last. It still answers after the block."""
        return self._session.explain()


@contextlib.contextmanager
def distribute(
    strategy_builder: Builder = None,
    *,
    scaling_config: Scaling = None,
    failure_config: Failure = None,
    batch_statistics: Statistics = "global",
) -> Iterator[Distribution]:
    """Inside the block, training runs on the cluster. docs/keras.md and docs/own-loops.md have the rules.

        with autodist_ray.distribute():
            model.fit(x, y, epochs=3)
            for x, y in dataset:
                loss = step(x, y)  # A tf.function that applies a Keras optimizer.

    The arguments are `TFTrainer`'s. Leaving the block frees the hosts.
    """
    session = Session(BlockHosts(strategy_builder, scaling_config, failure_config, batch_statistics))
    with block_of(session):
        yield Distribution(session)


@contextlib.contextmanager
def block_of(session: Session) -> Iterator[None]:
    if keras.backend.backend() != "tensorflow":
        raise ConfigError(
            f"distribute() needs Keras's TensorFlow backend, but KERAS_BACKEND is {keras.backend.backend()}."
        )
    outer = blocks.own()
    if outer and keras_calls.current() is None:
        outer.close()  # The inner block may need its hosts.
    with contextlib.ExitStack() as stack:
        stack.callback(session.close)
        for patches in (noting_auto, one_device.standing_in, table_files.in_use, keras_patches.applied, eager.noticed):
            stack.enter_context(patches())
        stack.enter_context(functions.diverted(calls.divert, calls.handlers))
        stack.enter_context(blocks.opened(session))
        session.hosts.preload_if_harmless(only_first=session.verifier is None)
        try:
            yield
        except SystemExit as end:
            if not end.code:
                _end_well(session)
            raise
        _end_well(session)


def _end_well(session: Session) -> None:
    if session.verifier:
        session.verifier.finish()
    if not session.has_been_used:
        logger.warning(_UNUSED)

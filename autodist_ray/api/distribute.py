"""`distribute()`: patches Keras's loops and `tf.function`'s calls for as long as its block is open.

`start()` and `stop()` open and close such a block by themselves, for a notebook, whose cells no `with` can span.
"""

from __future__ import annotations

import atexit
import contextlib
from typing import Iterator

import keras

from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.common import checks
from autodist_ray.common.log import announce, logger
from autodist_ray.compat import functions, one_device
from autodist_ray.compat.keras_compile import noting_auto
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.distribute import blocks, keras_patches
from autodist_ray.driver.distribute import call as keras_calls
from autodist_ray.driver.distribute.block_hosts import BlockHosts
from autodist_ray.driver.distribute.loops import calls, eager
from autodist_ray.driver.distribute.session import Session
from autodist_ray.driver.monitoring import profiles
from autodist_ray.driver.monitoring.closing import closing_line
from autodist_ray.errors import ConfigError
from autodist_ray.model import table_files

_UNUSED = (
    "Nothing in this distribute() block has run on the cluster. It takes Keras 3's fit, evaluate, predict and "
    "*_on_batch, and any tf.function that takes gradients and updates variables."
)
_started = contextlib.ExitStack()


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
    strict: bool = False,
) -> Iterator[Distribution]:
    """Inside the block, training runs on the cluster. docs/keras.md and docs/own-loops.md have the rules.

        with autodist_ray.distribute():
            model.fit(x, y, epochs=3)
            for x, y in dataset:
                loss = step(x, y)  # A tf.function that applies a Keras optimizer.

    With `strict`, whatever would train on the driver raises, with the reason. The other arguments are `TFTrainer`'s.
    Leaving the block frees the hosts, and says in one line where the time went.
    """
    hosts = BlockHosts(strategy_builder, scaling_config, failure_config, batch_statistics)
    session = Session(hosts, is_strict=checks.flag("strict", strict))
    with block_of(session):
        yield Distribution(session)


def start(
    strategy_builder: Builder = None,
    *,
    scaling_config: Scaling = None,
    failure_config: Failure = None,
    batch_statistics: Statistics = "global",
    strict: bool = False,
) -> Distribution:
    """Open a `distribute()` block, which lasts until `stop()`.

        run = autodist_ray.start()  # In one cell,
        model.fit(x, y)  # in another,
        autodist_ray.stop()  # and in the last.

    Calling it again first stops the earlier block, unless the arguments are wrong.
    """
    hosts = BlockHosts(strategy_builder, scaling_config, failure_config, batch_statistics)
    session = Session(hosts, is_strict=checks.flag("strict", strict))
    stop()
    _started.enter_context(block_of(session, warns_if_unused=False))
    # Registered last, it runs before Ray's own handler.
    atexit.register(stop)
    return Distribution(session)


def stop() -> None:
    """End the block of `start()`, if one is open. Every variable then has its value, and the hosts are free."""
    atexit.unregister(stop)
    _started.close()


@contextlib.contextmanager
def block_of(session: Session, warns_if_unused: bool = True) -> Iterator[None]:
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
        stack.enter_context(profiles.following())
        stack.enter_context(functions.diverted(calls.divert, calls.handlers))
        stack.enter_context(blocks.opened(session))
        session.hosts.preload_if_harmless(only_first=session.verifier is None)
        try:
            yield
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                _end_well(session, warns_if_unused)
            else:
                session.tally.state = "failed"
            raise
        _end_well(session, warns_if_unused)


def _end_well(session: Session, warns_if_unused: bool) -> None:
    if session.verifier:
        session.verifier.finish()
    if warns_if_unused and not session.has_been_used:
        logger.warning(_UNUSED)
    if session.tally.steps_on_hosts or session.tally.steps_on_driver:
        announce(closing_line(session.tally, session.hosts.in_cluster))

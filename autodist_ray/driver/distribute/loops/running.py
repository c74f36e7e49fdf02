"""Runs one routine on the hosts, and waits for its results."""

from __future__ import annotations

import copy
from typing import Sequence

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat import tf_internals
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver import interrupts
from autodist_ray.driver.distribute.loops.functions import Routine
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.remote_step import Batches, TracedBatch
from autodist_ray.driver.distribute.replay import Replay
from autodist_ray.driver.distribute.session import Session
from autodist_ray.driver.hosting import State
from autodist_ray.errors import AutodistRayError, TrainingError
from autodist_ray.model.arrays import static_bytes
from autodist_ray.protocol.messages import Returned

Tensors = Sequence[tf.Tensor]
# Sending more with every call, and getting it back, costs more than fetching the weights once.
_MOST_PASSED_BYTES = 1 << 20
# One row cannot be split, so the hosts only spare it the fetching, which for smaller weights is a few round trips.
_WORTH_ONE_ROW_BYTES = 16 << 20


def train(block: Session, routine: Routine, given: Tensors) -> list[tf.Tensor]:
    tracing = routine.tracing
    tracing.draws.follow_seeding()
    hosted = routine.hosted(block.settings(tracing))
    batch, whole = hosted.batch_of(given), hosted.whole
    while (found := block.step_for(tracing, whole, batch, in_loop=True)) is None:
        # The hosts' devices are a guess until a program has started.
        whole = routine.hosted(block.settings(tracing)).whole
    program, step = found
    batches = Batches(step, [TracedBatch(batch, whole)], takes_value=True)
    while True:
        try:
            with interrupts.deferred():
                outcome = block.run(tracing, program, batches)
        except TrainingError as error:
            with tracing.as_traced():
                raise _as_alone(error, program, batches) from None
        # A signal may have come before the step began, and its handler have let the script go on.
        if outcome.steps:
            return _as_tensors(outcome.value, whole)


def evaluate(block: Session, routine: Routine, given: Tensors, may_start: bool) -> list[tf.Tensor] | None:
    """Beside the routine's weights, or if it `may_start` a program, wherever they are. None if the driver is to run it.

    It changes nothing on the hosts: each variable that it writes travels with the call, and comes back.
    """
    holder, tracing = block.holder_of(routine.kind.weights), routine.tracing
    if routine.has_failed_on_hosts or not (routine.computes and (holder or may_start)):
        return None
    written = set(map(id, routine.whole.written))
    variables = routine.whole.held
    passed = [each for each in variables if id(each) in written or (holder and id(each) not in holder.readable)]
    if not _is_worth_it(routine, given, passed):
        return None
    hosted = routine.hosted(block.settings(tracing), passed)
    if tracing.why_it_stays(hosted.whole):
        return None
    try:
        found = block.step_beside(holder, tracing, hosted.whole) if holder else None
    except AutodistRayError as error:
        _leave_to_driver(routine, error)  # Such as for an op that no package on the hosts has.
        return None
    if holder and not found:
        return None
    batch = hosted.batch_of(given)
    while found is None:
        hosted = routine.hosted(block.settings(tracing), passed)
        found = block.step_for(tracing, hosted.whole, batch, in_loop=True)
    program, step = found
    batches = Batches(step, [TracedBatch(batch, hosted.whole)])
    try:
        with interrupts.deferred():
            values = block.run(tracing, program, batches).predictions[0]
    except TrainingError as error:
        _leave_to_driver(routine, error)
        if not (hosted.reads or batches.answers or batches.refusals):
            return None
        # Its iterators have moved on, or its Python has run, so TensorFlow's own function cannot be called now.
        try:
            return hosted.results_of(tf.nest.flatten(Replay(hosted.whole).run(batch, batches.answers.values())))
        except tf.errors.OpError as raised:
            raise _of_both_classes(error, raised, batches) from None
    return hosted.results_of(_as_tensors(values, hosted.whole))


def _leave_to_driver(routine: Routine, error: AutodistRayError) -> None:
    """From now on. But if the hosts are lost, so are the weights that it needs."""
    if isinstance(error, TrainingError) and error.is_loss:
        raise error
    logger.debug("%s runs on the driver, as it has failed on the hosts.", routine.tracing.name, exc_info=error)
    routine.has_failed_on_hosts = True


def _is_worth_it(routine: Routine, given: Tensors, passed: Sequence[tf.Variable]) -> bool:
    weights = routine.kind.weights.difference(map(id, passed))
    weight_bytes = sum(static_bytes(each) for each in routine.whole.held if id(each) in weights)
    if not weight_bytes or sum(map(static_bytes, passed)) > _MOST_PASSED_BYTES:
        return False
    if any(each.dtype is tf.variant for each in passed):
        return False
    return routine.reads_data or routine.rows_of(given) > 1 or weight_bytes > _WORTH_ONE_ROW_BYTES


def _as_tensors(values: Returned, whole: WholeStep) -> list[tf.Tensor]:
    """Copies: TensorFlow would keep an aligned array, and with it the object store's memory."""
    dtypes = [spec.dtype for spec in whole.output_types]
    return list(map(tf_internals.eager_tensor, map(copy.copy, tf.nest.flatten(values)), dtypes))


def _as_alone(error: TrainingError, program: Program, batches: Batches) -> Exception:
    """A script may catch TensorFlow's error and go on, as it does at an iterator's end.

    So the driver takes the step up to that error, and what is raised is of both classes.
    """
    supervisor, mirror = program.supervisor, program.mirror
    is_parked = supervisor.kept and supervisor.state is not State.ENDED
    if error.step is None or not is_parked or supervisor.run.description.step.sharded:
        return error
    mirror.pull()
    before = mirror.values()
    try:
        Replay(batches.items[0].whole).run(batches.items[0].batch, batches.answers.values())
    except tf.errors.OpError as raised:
        return _of_both_classes(error, raised, batches)
    mirror.assign(before)
    return error


def _of_both_classes(error: TrainingError, raised: tf.errors.OpError, batches: Batches) -> Exception:
    kind = type(batches.refusals[-1] if batches.refusals else raised)
    both = type(kind.__name__, (kind, TrainingError), {})(None, None, str(error))
    both.host, both.rank, both.step, both.others = error.host, error.rank, error.step, error.others
    return both

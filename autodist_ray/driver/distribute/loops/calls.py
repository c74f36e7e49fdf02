"""Decides where a call of a `tf.function` runs, and runs it on the cluster."""

from __future__ import annotations

import copy
from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.compat import functions, tf_internals
from autodist_ray.compat.functions import FunctionCall
from autodist_ray.compat.keras_loops import is_of_a_strategy
from autodist_ray.compat.tf_internals import ConcreteFunction
from autodist_ray.compiler.ir import Nest
from autodist_ray.driver import interrupts
from autodist_ray.driver.distribute import blocks, notices
from autodist_ray.driver.distribute import call as keras_calls
from autodist_ray.driver.distribute.loops.functions import FunctionTrace, FunctionTracing, Kind, kind_of
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.programs import Programs
from autodist_ray.driver.distribute.remote_step import Batches, TracedBatch
from autodist_ray.driver.distribute.replay import Replay
from autodist_ray.driver.hosting import State
from autodist_ray.errors import TrainingError
from autodist_ray.protocol.messages import Returned


def divert(
    concrete: ConcreteFunction, inputs: Sequence[tf.Tensor], call: FunctionCall | None, here: Callable[[], Nest]
) -> Nest:
    """The result of an eager call. `here` runs it on the driver."""
    block = blocks.current()
    if block is None or kind_of(concrete) is Kind.OTHER:
        return here()
    why = _why_it_stays(concrete)
    if not why:
        with blocks.BriefErrors(), blocks.claimed(block) as is_ours, blocks.on_driver():
            why = "another thread is using the cluster"
            if is_ours:
                tracing = FunctionTracing.of(concrete, call, block.seeding)
                traced = lambda: tracing.trace_for(concrete, inputs, call, block.settings(tracing))
                obstacle = tracing.why_it_stays(traced().whole)
                if not obstacle:
                    return _on_cluster(block, tracing, traced, inputs)
                why = f"it has {obstacle}"
                block.leave_to_driver()
    weights = [variable for variable in concrete.graph.variables if variable.trainable]
    block.notices.trained_here(weights, f"{_name_of(concrete)} trains on the driver alone, as {why}.")
    return here()


def _why_it_stays(concrete: ConcreteFunction) -> str | None:
    if tf.distribute.has_strategy() or any(map(is_of_a_strategy, concrete.graph.variables[:1])):
        return "it is under a tf.distribute strategy that distribute() does not stand in for"
    if functions.is_being_recorded():
        return "a GradientTape is recording the call"
    keras_call = keras_calls.current()
    return "a callback calls it under --checkpoint-dir" if keras_call and keras_call.is_recorded else None


def _name_of(concrete: ConcreteFunction) -> str:
    """A tf_keras model's own function is known by the model."""
    if "autodist_name" not in vars(concrete):
        owners = (frame.f_locals.get("self") for frame in notices.frames() if "tf_keras" in frame.f_code.co_filename)
        model = next((owner for owner in owners if hasattr(owner, "train_on_batch")), None)
        vars(concrete)["autodist_name"] = (
            f"The tf_keras model {model.name}" if model else f"The function {concrete.graph.name}"
        )
    return vars(concrete)["autodist_name"]


def _on_cluster(
    block: Programs,
    tracing: FunctionTracing,
    traced: Callable[[], FunctionTrace],
    inputs: Sequence[tf.Tensor],
) -> Nest:
    """`traced` gives the trace for the hosts' devices, as far as those are known."""
    tracing.draws.follow_seeding()
    batch, found = traced().batch_of(inputs), None
    while found is None:
        trace = traced()
        found = block.step_for(tracing, trace.whole, batch, in_loop=True)
    program, step = found
    batches = Batches(step, [TracedBatch(batch, trace.whole)], takes_value=True)
    dtypes = [spec.dtype for spec in trace.whole.output_types]
    while True:
        try:
            with interrupts.deferred():
                outcome = block.run(tracing, program, batches)
        except TrainingError as error:
            raise _as_alone(error, program, batches) from None
        # A signal may have come before the step began, and its handler have let the script go on.
        if outcome.steps:
            return trace.concrete.function_type.pack_output(_as_tensors(outcome.value, dtypes))


def _as_tensors(values: Returned, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    """Copies: TensorFlow would keep an aligned array, and with it the object store's memory."""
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
        kind = type(batches.refusals[-1] if batches.refusals else raised)
        both = type(kind.__name__, (kind, TrainingError), {})(None, None, str(error))
        both.host, both.rank, both.step, both.others = error.host, error.rank, error.step, error.others
        return both
    mirror.assign(before)
    return error

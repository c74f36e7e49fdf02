"""Decides where a call of a `tf.function` runs: on the hosts if it trains, or if they have the weights that it uses."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Mapping, Sequence

import tensorflow as tf

from autodist_ray.compat import functions, hooks
from autodist_ray.compat.functions import FunctionCall
from autodist_ray.compat.keras_loops import is_of_a_strategy
from autodist_ray.compat.tf_internals import ConcreteFunction
from autodist_ray.compiler import draws, ir
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace import marking
from autodist_ray.driver.distribute import blocks, notices
from autodist_ray.driver.distribute import call as keras_calls
from autodist_ray.driver.distribute.loops import running
from autodist_ray.driver.distribute.loops.data_loops import DataLoop
from autodist_ray.driver.distribute.loops.functions import FunctionTrace, Routine, ScriptFunction, ordinary
from autodist_ray.driver.distribute.loops.kinds import is_of_tf_keras, kind_of
from autodist_ray.driver.distribute.session import Session
from autodist_ray.errors import AutodistRayError

Tensors = Sequence[tf.Tensor]


def handlers() -> Mapping[str, hooks.Handler]:
    """For a trace that TensorFlow is about to make of a script's function."""
    block = blocks.current()
    return marking.handlers(functools.partial(_has_only_cpus, block), block.hosts.is_local) if block else {}


def _has_only_cpus(block: Session) -> bool:
    # If there is no cluster, the call says so, without AutoGraph's frames around the error.
    with contextlib.suppress(AutodistRayError), blocks.claimed(block) as is_ours:
        return is_ours and not (block.hosts.on_gpus or tf.config.list_logical_devices("GPU"))
    return False


def divert(concrete: ConcreteFunction, inputs: Tensors, call: FunctionCall | None, here: Callable[[], Nest]) -> Nest:
    """The result of an eager call. `here` runs it on the driver."""
    block = blocks.current()
    if block is None:
        return here()
    outputs = (_train if kind_of(concrete).trains else _evaluate)(block, concrete, inputs, call)
    return here() if outputs is None else concrete.function_type.pack_output(outputs)


def _train(block: Session, concrete: ConcreteFunction, inputs: Tensors, call: FunctionCall | None) -> Tensors | None:
    why = _why_the_call_stays(concrete)
    if not why:
        with blocks.BriefErrors(), blocks.claimed(block) as is_ours, blocks.on_driver():
            why = "another thread is using the cluster"
            if is_ours:
                function = ScriptFunction.of(concrete, call, block.seeding)
                trace = function.trace_of(concrete, inputs, call)
                obstacle = _obstacle_in(trace, block, function) if trace else "a graph that cannot be read"
                if trace and not obstacle:
                    return _run(block, trace, inputs, may_start=False)
                why = f"it has {obstacle}"
                block.leave_to_driver()
    weights = [variable for variable in concrete.graph.variables if variable.trainable]
    block.notices.trained_here(weights, f"{_name_of(concrete)} trains on the driver alone, as {why}.")
    block.tally.steps_on_driver += 1
    return None


def _evaluate(block: Session, concrete: ConcreteFunction, inputs: Tensors, call: FunctionCall | None) -> Tensors | None:
    weights, may_start = kind_of(concrete).weights, is_of_tf_keras(call)
    if not (weights and (may_start or block.holder_of(weights))) or _why_the_call_stays(concrete):
        return None
    if may_start and not block.is_free_for_this_thread():
        return None
    with blocks.BriefErrors(), blocks.claimed(block) as is_ours, blocks.on_driver():
        if not is_ours:
            return None
        trace = ScriptFunction.of(concrete, call, block.seeding).trace_of(concrete, inputs, call)
        # It may run on the driver at any call, where TensorFlow's own kernels keep the place in a seeded stream.
        if not trace or trace.has_seeded_draws or not any(routine.computes for routine in trace.routines.values()):
            return None
        return _run(block, trace, inputs, may_start)


def _run(block: Session, trace: FunctionTrace, inputs: Tensors, may_start: bool) -> Tensors | None:
    def on_hosts(routine: Routine, given: Tensors) -> Tensors | None:
        if routine.kind.trains:
            with block.tally.step_of_a_loop():
                return running.train(block, routine, given)
        return running.evaluate(block, routine, given, may_start)

    def anywhere(routine: Routine, given: Tensors) -> Tensors:
        routine.tracing.draws.follow_seeding()
        outputs = on_hosts(routine, given)
        return (routine.on_the_driver(given) or ()) if outputs is None else outputs

    if trace.items:
        return DataLoop(trace, anywhere).run(inputs)
    return on_hosts(trace.routines[trace.whole.step.graph], ordinary(inputs))


def _why_the_call_stays(concrete: ConcreteFunction) -> str | None:
    if tf.distribute.has_strategy() or any(map(is_of_a_strategy, concrete.graph.variables[:1])):
        return "it is under a tf.distribute strategy that distribute() does not stand in for"
    if functions.is_being_recorded():
        return "a GradientTape is recording the call"
    keras_call = keras_calls.current()
    return "a callback calls it under --checkpoint-dir" if keras_call and keras_call.is_recorded else None


def _obstacle_in(trace: FunctionTrace, block: Session, function: ScriptFunction) -> str | None:
    """What keeps a function that trains on the driver. It is known before any of the function runs."""
    tracing, settings = function.training, block.settings(function.training)
    training = [routine for routine in trace.routines.values() if routine.kind.trains]
    if not training:
        return "its updates inside a stage of a tf.data pipeline, or apart from its gradients"
    if trace.items and trace.has_seeded_draws:
        in_stages = (node for node in trace.whole.step.graph.walk() if node.op in (ir.SCAN, ir.TAKE_WHILE, ir.REDUCE))
        if any(draws.has_seeded_draws(body) for node in in_stages for body in node.bodies):
            return "seeded tf.random ops in a loop over a dataset"
        if why := tracing.why_its_draws_stay(trace.whole):
            return why
    return next(filter(None, (tracing.why_it_stays(routine.hosted(settings).whole) for routine in training)), None)


def _name_of(concrete: ConcreteFunction) -> str:
    """A tf_keras model's own function is known by the model."""
    if "autodist_name" not in vars(concrete):
        owners = (frame.f_locals.get("self") for frame in notices.frames() if "tf_keras" in frame.f_code.co_filename)
        model = next((owner for owner in owners if hasattr(owner, "train_on_batch")), None)
        vars(concrete)["autodist_name"] = (
            f"The tf_keras model {model.name}" if model else f"The function {concrete.graph.name}"
        )
    return vars(concrete)["autodist_name"]

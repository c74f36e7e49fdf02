"""Traces the steps of a model that `model_creator` has made on this host, for the replicas' first batches."""

from __future__ import annotations

from typing import Sequence

from autodist_ray.compat import keras_internals
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.partition.split import Split
from autodist_ray.compiler.trace.own import OwnTracer
from autodist_ray.compiler.trace.tracer import Tracer
from autodist_ray.compiler.trace.whole import TraceSettings, WholeTracer
from autodist_ray.errors import AutodistRayError, UnsupportedError
from autodist_ray.model import tables
from autodist_ray.model.user_code import Step, UserCode
from autodist_ray.model.variables import ModelVariables
from autodist_ray.runtime.analysis.dry_step import DryStep, DrySteps, Semantics
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.steps import joining
from autodist_ray.runtime.steps.providers import TracedHere

_NOT_GLOBAL = (
    "The replicas' batches cannot be joined, as {}. So each replica's rows are the batch: gradients are averaged by "
    "rows, and whatever looks across the batch sees one replica's. distribute() has no such limit."
)


def dry_steps(
    code: UserCode, tracer: Tracer, seed: int, local_statistics: bool, firsts: Sequence[Sequence[Types]]
) -> DrySteps:
    """`firsts` has the types of every rank's first training batch, and then, if there is one, validation batch."""
    shared_draws, own_draws = Draws(seed), Draws(seed, code.rank)
    on_gpus = is_gpu(tracer.device)

    def traced(step: Step, by_rank: Sequence[Types], is_training: bool) -> DryStep:
        jit = code.jit_compile(is_training, on_gpus)
        if code.given["train_step" if is_training else "validation_step"] is None:
            source = TracedHere(WholeTracer(step, shared_draws), TraceSettings(on_gpus, local_statistics, bool(jit)))
            return _of_compiled_model(code, tracer, source, by_rank, jit)
        source = TracedHere(OwnTracer(step, own_draws, code.size), TraceSettings(on_gpus, is_compiled=bool(jit)))
        return DryStep(code, tracer, source, source.for_types(by_rank[0]), None, jit, Semantics.OWN)

    with tables.left_unallocated(tables.Purpose.TRACING):
        training = traced(code.train_step, firsts[0], True)
        validation = traced(code.validation_step, firsts[1], False) if firsts[1] and code.validation_step else None
    if validation and validation.traced.calls:
        raise UnsupportedError("The validation step calls an optimizer; it must leave the weights alone.")
    return DrySteps(training, validation)


def _of_compiled_model(
    code: UserCode, tracer: Tracer, source: TracedHere, by_rank: Sequence[Types], jit: bool | None
) -> DryStep:
    """A global step, if the replicas' first batches can be joined. `by_rank` are their types."""
    own, why = by_rank[0], "their tensors differ in length"

    def dry(types: Types, split: Split | None, semantics: Semantics = Semantics.GLOBAL) -> DryStep:
        source.tracer.forget()
        step = DryStep(code, tracer, source, source.for_types(types), split, jit, semantics)
        step.first_types = own
        return step

    if code.size == 1:
        return dry(own, None)
    layers = ModelVariables(code.models).layers
    if any(getattr(layer, "stateful", False) and not layer.built for layer in layers):
        source.for_types(own)  # Each replica's state is for its own rows.
    if joining.can_join(own):
        for attempt in range(2):
            try:
                if attempt and not source.widen_row_state(own, code.models):
                    break
                return dry(*joining.assumed(by_rank))
            except AutodistRayError:
                raise
            except Exception as error:  # If joining was not the cause, the last trace raises it again.
                why = (
                    f"the step fails on a joined batch ({type(error).__name__}: {str(error).strip().splitlines()[-1]})"
                )
    source.tracer.around = lambda types: keras_internals.with_rows([], [], None)
    step = dry(own, None, Semantics.BY_ROWS)
    step.warning = _NOT_GLOBAL.format(why)
    return step

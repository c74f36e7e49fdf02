"""Chooses and makes the dry runs of a replica's training and validation steps."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.trace.tracer import Tracer
from autodist_ray.compiler.trace.whole import TraceSettings, WholeTracer
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import tables
from autodist_ray.model.user_code import Step, UserCode
from autodist_ray.runtime.analysis import joined
from autodist_ray.runtime.analysis.joined import DryJoinedStep
from autodist_ray.runtime.analysis.own import DryStep
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.steps.providers import TracedHere
from autodist_ray.runtime.steps.shipping import SentSteps

AnyDryStep = Union[DryStep, DryJoinedStep]


class DrySteps(NamedTuple):
    training: AnyDryStep
    validation: AnyDryStep | None = None


def of_creators(
    code: UserCode, tracer: Tracer, seed: int, local_statistics: bool, firsts: Sequence[Sequence[Types]]
) -> DrySteps:
    """`firsts` has the types of every rank's first training batch, and then, if there is one, validation batch."""
    draws = Draws(seed)

    def traced(step: Step, by_rank: Sequence[Types], is_training: bool) -> AnyDryStep:
        jit = code.jit_compile(is_training, is_gpu(tracer.device))
        if code.given["train_step" if is_training else "validation_step"] is not None:
            return DryStep(tracer, step, by_rank[0], code.size, jit)
        source = TracedHere(WholeTracer(step, draws), TraceSettings(is_gpu(tracer.device), local_statistics, bool(jit)))
        return joined.of_own_model(code, tracer, source, by_rank, jit)

    with tables.left_unallocated(tables.Purpose.TRACING):
        training = traced(code.train_step, firsts[0], True)
        validation = traced(code.validation_step, firsts[1], False) if firsts[1] and code.validation_step else None
    if validation and validation.traced.calls:
        raise UnsupportedError("The validation step calls an optimizer; it must leave the weights alone.")
    return DrySteps(training, validation)


def of_driver(code: UserCode, tracer: Tracer, source: SentSteps) -> DrySteps:
    """For what `distribute()` has sent. If that does not train, it has a step that does nothing."""
    shipped = code.created
    if shipped.first is None:
        return DrySteps(DryStep(tracer, lambda: None, (), code.size, False))
    whole = source.add(shipped.first)
    split = shipped.example.split(code.size, len(whole.step.graph.inputs)) if code.size > 1 else None
    return DrySteps(DryJoinedStep(code, tracer, source, whole, split, shipped.jit_compile))

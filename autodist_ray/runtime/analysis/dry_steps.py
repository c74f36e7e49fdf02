"""Makes the dry runs of a replica's training and validation steps: traces without their communication."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

from autodist_ray.compat import hooks, keras_internals
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.trace import graph_scan
from autodist_ray.compiler.trace.crossing import Crossing, Marking
from autodist_ray.compiler.trace.tracer import Traced, Tracer
from autodist_ray.compiler.trace.whole import TraceSettings, WholeTracer
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import tables
from autodist_ray.model.user_code import Step, UserCode
from autodist_ray.runtime.analysis import joined
from autodist_ray.runtime.analysis.joined import DryJoinedStep
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.steps.providers import TracedHere
from autodist_ray.runtime.steps.shipping import SentSteps


class DryStep:
    """The dry run of a step of the user's own, for one shape of batch."""

    joins = False

    def __init__(self, tracer: Tracer, step: Step, types: Types, size: int, jit: bool | None) -> None:
        self.step, self.first_types = step, types
        self.traced, self.marks = dry_trace(tracer, step, types, size)
        self.jit_compile = self.traced.asks_for_xla or jit
        """None leaves it to the strategy."""
        self.usage = graph_scan.scan(self.traced.concrete, self.traced.lookups)
        self.changes_tables = self.usage.changes_tables
        self.variables = graph_scan.variables_in_order(self.traced.concrete)


def dry_trace(tracer: Tracer, step: Step, types: Types, size: int = 1) -> tuple[Traced, Marking]:
    """It may build the model."""
    marks: list[Marking] = []

    def handlers() -> dict[str, hooks.Handler]:
        marks.append(Marking())
        return Crossing(marks[-1], size).handlers()

    traced = tracer.trace(step, types, lambda _, call: keras_internals.show_loss_scale(call.optimizer), None, handlers)
    return traced, marks[-1]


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

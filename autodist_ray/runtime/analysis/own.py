"""The dry run of a step of the user's own: traced without its communication."""

from __future__ import annotations

from autodist_ray.compat import hooks, keras_internals
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.trace import graph_scan
from autodist_ray.compiler.trace.crossing import Crossing, Marking
from autodist_ray.compiler.trace.tracer import Traced, Tracer
from autodist_ray.model.user_code import Step


class DryStep:
    """The training or the validation step, for one shape of batch."""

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

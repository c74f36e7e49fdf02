"""Traces a step without its communication, and works out how it must run on a joined batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Mapping

import tensorflow as tf

from autodist_ray.engine.builtin.batch.crossing import Across, Crossing, Marking
from autodist_ray.engine.builtin.batch.flow import RowFlow
from autodist_ray.engine.builtin.batch.joined import Joining
from autodist_ray.engine.builtin.batch.sites import Decision, Kind, Record, Treatment
from autodist_ray.engine.builtin.compat import hooks, keras_internals
from autodist_ray.engine.builtin.data.sources import Types, rows_of_types, with_open_rows
from autodist_ray.engine.builtin.model.user_code import Step
from autodist_ray.engine.builtin.trace.tracer import Traced, Tracer
from autodist_ray.errors import AutodistRayError


@dataclass(frozen=True)
class Study:
    types: Types
    """For the real trace. A compiled model's leave the number of rows open, where the step allows it."""
    traced: Traced
    record: Record
    size: int
    rows: int
    flow: RowFlow | None = None
    """None if the batches are not joined: on one replica, or in a step of the user's own."""

    @property
    def decisions(self) -> Mapping[object, Decision]:
        return self.flow.decisions() if self.flow else {}

    @property
    def communicates(self) -> bool:
        return self.record.crosses or any(d.treatment is Treatment.GLOBAL for d in self.decisions.values())

    def agreed_ops(self) -> set[tf.Operation]:
        """Those whose results come out the same on every replica, whatever goes in."""
        ops, decisions = set(self.record.crossings), self.decisions
        for site in self.record.sites:
            treatment = decisions[site.key].treatment if site.key in decisions else Treatment.LOCAL
            if treatment is Treatment.GLOBAL or (treatment is Treatment.ESTIMATE and site.kind is Kind.COUNT):
                ops.update(tensor.op for tensor in site.outputs)
        return ops

    def handlers(self, across: Across, in_lockstep: bool) -> Callable[[], Mapping[str, hooks.Handler]]:
        """For the real trace. Replicas that do not wait for each other make do with estimates."""
        decisions = dict(self.decisions)
        for key, decision in decisions.items():
            if decision.treatment is Treatment.GLOBAL and not in_lockstep:
                decisions[key] = decision._replace(treatment=Treatment.ESTIMATE)
        return lambda: _handlers(Record(), across, self.size, self.rows, decisions if self.flow else None)


def study(tracer: Tracer, step: Step, types: Types, size: int, joins: bool) -> Study:
    rows = rows_of_types(types)
    if not (joins and size > 1 and rows != 0):
        return _study(tracer, step, types, size, 0, None)
    try:
        opened = _study(tracer, step, with_open_rows(types), size, rows or 0, True)
        if rows is None or not (opened.flow and opened.flow.needs_static_rows):
            return opened
    except AutodistRayError:
        raise
    except Exception:
        # If the open batch was not the cause, the next trace raises it again.
        if rows is None:
            raise
    return _study(tracer, step, types, size, rows, False)


def dry_trace(tracer: Tracer, step: Step, types: Types) -> Traced:
    """For its effects alone: the step may build the model."""
    return _study(tracer, step, types, 1, 0, None).traced


def _study(tracer: Tracer, step: Step, types: Types, size: int, rows: int, is_open: bool | None) -> Study:
    records: list[Record] = []

    def handlers() -> Mapping[str, hooks.Handler]:
        records.append(Record())
        decisions: Mapping[object, Decision] | None = None if is_open is None else {}
        return _handlers(records[-1], Marking(records[-1]), size, 0 if is_open else rows, decisions)

    traced = tracer.trace(step, types, lambda _, call: keras_internals.show_loss_scale(call.optimizer), None, handlers)
    record, graph = records[-1], traced.concrete.graph
    if is_open is None:
        return Study(types, traced, record, size, 0)
    given: list[tf.Tensor] = [
        getattr(gradient, "values", gradient) for call in traced.calls for gradient in call.gradients
    ]
    record.roots += [tensor for tensor in given if tf.is_symbolic_tensor(tensor) and tensor.graph is graph]
    is_ragged = any(spec is not None and not isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(types))
    return Study(types, traced, record, size, 0 if is_open else rows, RowFlow(graph, record, rows, is_open, is_ragged))


def _handlers(
    record: Record, across: Across, size: int, rows: int, decisions: Mapping[object, Decision] | None
) -> Mapping[str, hooks.Handler]:
    joining = {} if decisions is None else Joining(record, across, decisions, rows).handlers()
    return {**Crossing(across, size).handlers(), **joining}

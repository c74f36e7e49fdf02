"""Tells the driver what tracing found."""

from __future__ import annotations

from autodist_ray.engine.builtin.compat.keras_internals import inner, settings
from autodist_ray.engine.builtin.data.inputs import Inputs
from autodist_ray.engine.builtin.model import assets
from autodist_ray.engine.builtin.model.user_code import UserCode
from autodist_ray.engine.builtin.trace import drift
from autodist_ray.engine.builtin.trace.analysis import StepAnalysis
from autodist_ray.engine.builtin.trace.merging import merges_for
from autodist_ray.engine.protocol import Description
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec


def describe(code: UserCode, inputs: Inputs, analysis: StepAnalysis, batch_types: bytes) -> Description:
    info = analysis.info
    trained = [(at, entry) for at, entry in enumerate(info.variables) if at in analysis.trained]
    numbers = [
        {name: value for name, value in settings(inner(optimizer)).items() if isinstance(value, (int, float))}
        for optimizer in analysis.optimizers
    ]
    return Description(
        GraphItem(VariableSpec(entry.name, entry.shape, entry.dtype, info.is_table(at)) for at, entry in trained),
        signature={
            "variables": [(entry.shape, entry.dtype) for entry in info.variables],
            "optimizer calls": info.calls,
            "optimizers": [optimizer.name for optimizer in info.optimizers],
            "optimizer settings": numbers,
            "values assigned to trainable variables": _assigned_constants(analysis),
            "lookup tables": [each for step in analysis.steps for each in assets.table_digests(step.traced.concrete)],
        },
        batch_types=batch_types,
        step=info,
        is_compiled=code.is_compiled,
        has_validation=analysis.validation is not None,
        is_endless=inputs.training.is_endless,
        has_only_arrays=inputs.training.has_only_arrays,
        steps_per_epoch=inputs.training.steps_per_pass,
        validation_steps=inputs.validation.steps_per_pass if inputs.validation else None,
        weights=analysis.model.weights(code.models),
        unmergeable=_unmergeable(analysis) if code.size > 1 else {},
    )


def _assigned_constants(analysis: StepAnalysis) -> str:
    step, ids = analysis.training, {id(analysis.model.members[at].variable) for at in analysis.info.assigned}
    return drift.constants_written(step.traced.concrete, step.usage, ids, step.study.agreed_ops()) if ids else ""


def _unmergeable(analysis: StepAnalysis) -> dict[str, str]:
    problems = {name: merges_for(analysis, step)[1] for name, step in zip(("training", "validation"), analysis.steps)}
    return {name: problem for name, problem in problems.items() if problem}

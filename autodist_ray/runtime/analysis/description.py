"""Turns a step's analysis into the `Description` that the driver reads."""

from __future__ import annotations

import pickle

from autodist_ray.compat.keras_internals import inner, settings
from autodist_ray.compiler.trace import drift
from autodist_ray.model import assets
from autodist_ray.model.user_code import UserCode
from autodist_ray.protocol.messages import Description
from autodist_ray.runtime.analysis.dry_steps import DryStep
from autodist_ray.runtime.analysis.joined import DryJoinedStep
from autodist_ray.runtime.analysis.merging import merges_for
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.data.inputs import Inputs
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec


def describe(code: UserCode, inputs: Inputs, analysis: StepAnalysis) -> Description:
    info, own = analysis.info, [step for step in analysis.steps if isinstance(step, DryJoinedStep) and step.whole.ops]
    training = analysis.training
    whole = training.whole if isinstance(training, DryJoinedStep) else None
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
            "lookup tables": []
            if code.is_shipped
            else [x for s in analysis.steps for x in assets.table_digests(s.traced.concrete)],
        },
        batch_types=pickle.dumps(whole.types if whole and not whole.row_state else training.first_types),
        step=info,
        is_compiled=code.is_compiled,
        has_validation=analysis.validation is not None,
        is_endless=inputs.training.is_endless,
        has_only_arrays=inputs.training.has_only_arrays,
        steps_per_epoch=inputs.training.steps_per_pass,
        validation_steps=inputs.validation.steps_per_pass if inputs.validation else None,
        weights=analysis.model.weights(code.models),
        unmergeable=_unmergeable(analysis) if code.size > 1 else {},
        digests=[each for step in own if step.joins and code.size > 1 for each in step.digests()],
        warnings=sorted({step.why_apart for step in own if step.why_apart}),
    )


def _assigned_constants(analysis: StepAnalysis) -> str:
    step, ids = analysis.training, {id(analysis.model.members[at].variable) for at in analysis.info.assigned}
    agreed = step.marks.ops if isinstance(step, DryStep) else ()
    return drift.constants_written(step.traced.concrete, step.usage, ids, agreed) if ids and not step.joins else ""


def _unmergeable(analysis: StepAnalysis) -> dict[str, str]:
    named = zip(("training", "validation"), analysis.steps)
    problems = {name: merges_for(analysis, step)[1] for name, step in named if isinstance(step, DryStep)}
    return {name: problem for name, problem in problems.items() if problem}

"""Turns a step's analysis into the `Description` that the driver reads."""

from __future__ import annotations

import pickle

from autodist_ray.checkpoint.state import is_float
from autodist_ray.compat.keras_internals import inner, settings
from autodist_ray.compiler import varying
from autodist_ray.model import assets
from autodist_ray.protocol.messages import Description
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.data.inputs import Inputs
from autodist_ray.runtime.programs import Program
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec


def describe(program: Program, inputs: Inputs, analysis: StepAnalysis) -> Description:
    info, training = analysis.info, analysis.training
    # What the driver has traced is the same on every replica, and need not be compared.
    traced_here = [step for step in analysis.steps if step.whole.ops]
    trained = [(at, entry) for at, entry in enumerate(info.variables) if at in analysis.trained]
    numbers = [
        {name: value for name, value in settings(inner(optimizer)).items() if isinstance(value, (int, float))}
        for optimizer in analysis.optimizers
    ]
    others = [entry for at, entry in enumerate(info.variables) if at not in analysis.trained]
    frozen = [VariableSpec(entry.name, entry.shape, entry.dtype) for entry in others if is_float(entry.dtype)]
    return Description(
        GraphItem((VariableSpec(e.name, e.shape, e.dtype, info.is_table(at)) for at, e in trained), frozen),
        signature={
            "variables": [(entry.shape, entry.dtype) for entry in info.variables],
            "optimizer calls": info.calls,
            "optimizers": [optimizer.name for optimizer in info.optimizers],
            "optimizer settings": numbers,
            "values assigned to trainable variables": _assigned_constants(analysis),
            "lookup tables": [each for step in traced_here for each in assets.table_digests(step.traced.concrete)],
        },
        batch_types=pickle.dumps(training.first_types if training.whole.row_state else training.whole.types),
        step=info,
        is_compiled=program.is_compiled,
        has_validation=analysis.validation is not None,
        is_endless=inputs.training.is_endless,
        has_only_arrays=inputs.training.has_only_arrays,
        steps_per_epoch=inputs.training.steps_per_pass,
        validation_steps=inputs.validation.steps_per_pass if inputs.validation else None,
        weights=analysis.model.weights(program.models),
        unmergeable=_unmergeable(analysis) if program.size > 1 else {},
        digests=[each for step in traced_here if step.is_global and program.size > 1 for each in step.digests()],
        warnings=sorted({step.warning for step in traced_here if step.warning}),
    )


def _assigned_constants(analysis: StepAnalysis) -> str:
    step, ids = analysis.training, {id(analysis.model.members[at].variable) for at in analysis.info.assigned}
    return varying.constants_written(step.whole.step, ids) if ids and not step.is_global else ""


def _unmergeable(analysis: StepAnalysis) -> dict[str, str]:
    named = zip(("training", "validation"), analysis.steps)
    problems = {name: analysis.why_unmergeable(step) for name, step in named if step.is_own}
    return {name: problem for name, problem in problems.items() if problem}

"""For a step of the user's own, decides how the replicas' copies of each metric variable become one."""

from __future__ import annotations

import numpy as np

from autodist_ray.compat.keras_internals import leaves_of, own_variables, raw
from autodist_ray.compiler.trace.graph_scan import Update
from autodist_ray.runtime.analysis.dry_steps import DryStep
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.metrics import MERGES, Merge


def merges_for(analysis: StepAnalysis, step: DryStep) -> tuple[dict[int, Merge], str | None]:
    """By `id` of the variable; and why the metrics cannot be merged, if so."""
    metrics = analysis.metrics_of(step).values()
    in_step = analysis.in_step(step) if metrics else ()
    merges: dict[int, Merge] = {}
    problem = None
    for metric in (leaf for each in metrics for leaf in leaves_of(each)):
        for variable in own_variables(metric):
            key = id(raw(variable))
            update = step.usage.updates.get(key)
            if update is not None:
                merges[key] = MERGES.get(update, np.mean)
            if update is Update.OTHER and key not in in_step:
                problem = (
                    f"The metric {metric.name} cannot be merged over replicas: its variable {variable.name} is not "
                    "only added to, or kept as a maximum or a minimum. Use autodist_ray.all_gather on its inputs."
                )
    return merges, problem

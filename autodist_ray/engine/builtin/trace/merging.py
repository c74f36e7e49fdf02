"""Decides how the replicas' copies of each metric variable become one."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from autodist_ray.engine.builtin.compat.keras_internals import leaves_of, own_variables, raw
from autodist_ray.engine.builtin.metrics import MERGES, KerasLogs, Merge, Metrics
from autodist_ray.engine.builtin.model.user_code import UserCode
from autodist_ray.engine.builtin.trace.analysis import DryStep, StepAnalysis
from autodist_ray.engine.builtin.trace.graph_scan import Update


def metrics_for(code: UserCode, analysis: StepAnalysis, step: DryStep) -> Metrics:
    traced, merges = step.traced, merges_for(analysis, step)[0] if code.size > 1 else {}
    if not (step.joins and code.compiled):
        return Metrics(list(traced.outputs.scalars), analysis.metrics_of(step), merges)
    flow, known = step.study.flow, step.study.record.results
    dense = {at: tensor for at, tensor in enumerate(traced.tensors) if isinstance(tensor, tf.Tensor)}
    results = {at: known[tensor.ref()] for at, tensor in dense.items() if tensor.ref() in known}
    by_row = [bool(flow and at in dense and flow.has_rows(dense[at])) for at in range(len(traced.tensors))]
    return KerasLogs(code.compiled, traced.outputs, analysis.metrics_of(step), merges, results, by_row)


def merges_for(analysis: StepAnalysis, step: DryStep) -> tuple[dict[int, Merge], str | None]:
    """By `id` of the variable; and why the metrics cannot be merged, if so."""
    metrics, usage, is_joined = analysis.metrics_of(step).values(), step.usage, step.joins
    in_step = analysis.in_step(step) if metrics else ()
    merges: dict[int, Merge] = {}
    problem = None
    for metric in (leaf for each in metrics for leaf in leaves_of(each)):
        written = {id(raw(variable)) for variable in own_variables(metric)}.intersection(usage.updates)
        if is_joined and written.intersection(in_step) and written.difference(in_step):
            problem = (
                f"The metric {metric.name} cannot be merged over replicas: it mixes sums over the batch with values "
                "that only one replica can compute. Use autodist_ray.all_gather on its inputs."
            )
        for variable in own_variables(metric):
            key = id(raw(variable))
            update = usage.updates.get(key)
            if update is None:
                continue
            if key in in_step and is_joined and update not in (Update.MAX, Update.MIN):
                merges[key] = np.mean
            elif update is Update.OTHER:
                merges[key] = np.mean
                if key not in in_step:
                    problem = (
                        f"The metric {metric.name} cannot be merged over replicas: its variable {variable.name} is not "
                        "only added to, or kept as a maximum or a minimum. Use autodist_ray.all_gather on its inputs."
                    )
            else:
                merges[key] = MERGES[update]
    return merges, problem

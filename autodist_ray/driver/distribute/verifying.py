"""`--verify`: takes the first steps of each model on the driver too, from the same values, and compares."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.mapped import MAPPED_FROM_BYTES
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.remote_step import Batches
from autodist_ray.driver.distribute.replay import Replay, needs_replay
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.errors import TrainingError
from autodist_ray.model.values import flat_logs
from autodist_ray.protocol.messages import Outcome, Phase
from autodist_ray.strategy.plan import compile_plan

STEPS = 5
# Of a difference, as a fraction of how far the step has moved those values. GPUs multiply in TF32.
_ON_CPUS, _ON_GPUS, _AT_HALF_WIDTH = 1e-3, 2e-2, 0.2
# Adam makes a whole update of a gradient that is only rounding. Its state shows a wrong gradient more sharply.
_UNDER_SLOTS = 0.3
_ROUNDING = 1e-6
_WEIGHTS, _SLOTS, _RESULTS = "the weights", "the optimizer's state", "the step's results"


class _Difference(NamedTuple):
    largest: float
    fraction: float
    """Of the step's own change, by their norms."""


@dataclass
class _Trial:
    """Of one step function."""

    allowed: float
    why_inexact: str
    differences: list[Mapping[str, _Difference]] = field(default_factory=list)
    seconds: list[tuple[float, float]] = field(default_factory=list)
    """On the cluster, and alone."""
    replays: dict[WholeStep, Replay] = field(default_factory=dict)


class Verifier:
    """The run goes on from the cluster's values, so it ends as it would have."""

    def __init__(self) -> None:
        self._trials: dict[Tracing, _Trial | None] = {}
        """None once it has been reported."""

    def wants(self, tracing: Tracing) -> bool:
        return tracing not in self._trials or self._trials[tracing] is not None

    def run(self, tracing: Tracing, program: Program, batches: Batches, first: int) -> Outcome:
        """As `program.run`, for one batch."""
        whole, mirror, step = batches.items[0].whole, program.mirror, program.supervisor.run.description.step
        if any(step.variables[at].nbytes >= MAPPED_FROM_BYTES for at in step.sharded):
            self._pass_over(tracing, "a step alone would need its whole ShardedEmbedding in the driver's memory")
            return program.run(batches, first)
        trial = self._trials.get(tracing) or _Trial(_allowed(whole), _why_inexact(program, whole))
        self._trials[tracing] = trial
        mirror.pull()
        before, start = mirror.values(), time.perf_counter()
        outcome, cluster_s = program.run(batches, first), time.perf_counter() - start
        if not (outcome.steps or batches.step.how):  # A signal came first.
            return outcome
        mirror.pull()
        ours = mirror.values()
        try:
            mirror.assign(before)
            run_alone, start = _alone(tracing, trial, batches), time.perf_counter()
            returned, alone_s = run_alone(), time.perf_counter() - start
            theirs = mirror.values()
        except tf.errors.OpError as error:
            self._pass_over(tracing, f"its step fails on the driver ({error.message.strip().splitlines()[-1]})")
            return outcome
        finally:
            mirror.assign(ours)
        trained = {step.variables[at].key for at in step.forms}
        groups: dict[str, list[Sequence[np.ndarray]]] = defaultdict(list)
        for key in before:
            if before[key].dtype != tf.string and before[key].shape == ours[key].shape == theirs[key].shape:
                name = _WEIGHTS if key in trained else _SLOTS if "/slot/" in key else "other variables"
                groups[name].append([np.asarray(each[key]) for each in (before, ours, theirs)])
        results = zip(_numbers(_returned(tracing, outcome)), _numbers(_as_returned(tracing, returned)))
        groups[_RESULTS] = [(np.zeros_like(other), own, other) for own, other in results]
        trial.differences.append({name: _difference(own) for name, own in groups.items()})
        trial.seconds.append((cluster_s, alone_s))
        if len(trial.seconds) == STEPS:
            self._report(tracing, trial)
        return outcome

    def finish(self) -> None:
        """Report on those that took fewer steps."""
        for tracing, trial in list(self._trials.items()):
            if trial and trial.seconds:
                self._report(tracing, trial)

    def _pass_over(self, tracing: Tracing, why: str) -> None:
        self._trials[tracing] = None
        _say(f"{_title(tracing)} is not verified, as {why}.")

    def _report(self, tracing: Tracing, trial: _Trial) -> None:
        self._trials[tracing] = None
        found = [(difference.largest, name) for each in trial.differences for name, difference in each.items()]
        largest, place = max(found)
        # The first step of each is mostly tracing.
        cluster_s, alone_s = map(statistics.median, zip(*(trial.seconds[1:] or trial.seconds)))
        _say(
            f"{_title(tracing)}, {len(trial.seconds)} step{'s' * (len(trial.seconds) > 1)}: the largest difference is "
            f"{largest:.2g}{f', in {place}' * (largest > 0)}. A step takes {cluster_s * 1e3:.1f} ms on the cluster, "
            f"with its call, and {alone_s * 1e3:.1f} ms alone.{trial.why_inexact}"
        )
        for name in () if trial.why_inexact else trial.differences[0]:
            fraction = statistics.median_high(each[name].fraction for each in trial.differences if name in each)
            if fraction > (_UNDER_SLOTS if name == _WEIGHTS and _SLOTS in trial.differences[0] else trial.allowed):
                raise TrainingError(
                    f"--verify has stopped the run: {_title(tracing)} differs on the cluster by more than rounding, "
                    f"in {name}, by {fraction:.1%} of what a step makes of them. That is a fault of autodist_ray's, "
                    "or of a host's. Run `autodist-ray check`, and report it with the model."
                )


def _alone(tracing: Tracing, trial: _Trial, batches: Batches) -> Callable[[], Nest]:
    batch, whole = batches.items[0]
    untouched = tracing.untouched(whole)
    if untouched and not needs_replay(whole):
        return lambda: untouched(batch)
    if whole not in trial.replays:
        trial.replays[whole] = Replay(whole)
    return lambda: trial.replays[whole].run(batch, batches.answers.values())


def _allowed(whole: WholeStep) -> float:
    dtypes = {tensor.dtype for node in whole.step.graph.walk() for tensor in node.outputs}
    return _AT_HALF_WIDTH if dtypes & {tf.float16, tf.bfloat16} else _ON_GPUS if whole.settings.on_gpus else _ON_CPUS


def _why_inexact(program: Program, whole: WholeStep) -> str:
    run = program.supervisor.run
    plan = compile_plan(run.strategy, run.description.graph_item, run.resources)
    rules = [shard.rule for shards in plan.shards.values() for shard in shards]
    choices = {
        "local statistics": bool(whole.local_state),
        "staleness or sync=False": program.trains and not run.is_global,
        "compression": any(getattr(rule, "compressor", "NoneCompressor") != "NoneCompressor" for rule in rules),
        "sparse_updates": any(optimizer.lazy for optimizer in run.description.step.optimizers),
    }
    chosen = [name for name, is_chosen in choices.items() if is_chosen]
    return f" A difference is to be expected with {' and '.join(chosen)}." if chosen else ""


def _returned(tracing: Tracing, outcome: Outcome) -> Nest:
    if tracing.phase is Phase.PREDICT:
        return outcome.predictions[0]
    return outcome.value if tracing.model is None else outcome.batch_logs


def _as_returned(tracing: Tracing, returned: Nest) -> Nest:
    has_logs = tracing.model is not None and tracing.phase is not Phase.PREDICT
    return flat_logs(returned) if has_logs and isinstance(returned, Mapping) else returned


def _numbers(nest: Nest) -> list[np.ndarray]:
    arrays = [np.asarray(each) for each in tf.nest.flatten(nest, expand_composites=True) if each is not None]
    return [each for each in arrays if each.dtype.kind not in "OSU"]


def _difference(values: Sequence[Sequence[np.ndarray]]) -> _Difference:
    """Each has the values before the step, the cluster's, and those of the step alone."""
    largest, gap, change, size = 0.0, 0.0, 0.0, 0.0
    for own in values:
        before, ours, theirs = (each.astype(np.complex128 if each.dtype.kind == "c" else np.float64) for each in own)
        if ours.shape != theirs.shape or not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
            return _Difference(math.inf, math.inf)
        finite = np.isfinite(theirs) & np.isfinite(before)
        apart = np.abs(ours[finite] - theirs[finite])
        largest, gap = max(largest, apart.max(initial=0)), gap + np.sum(apart**2)
        change += np.sum(np.abs(theirs[finite] - before[finite]) ** 2)
        size += np.sum(np.abs(theirs[finite]) ** 2) * (own[2].dtype.kind not in "iub")
    beyond_rounding = max(math.sqrt(gap) - _ROUNDING * math.sqrt(size), 0.0)
    return _Difference(float(largest), beyond_rounding / max(math.sqrt(change), _ROUNDING))


def _title(tracing: Tracing) -> str:
    return tracing.name if tracing.model is None else f"the {tracing.phase.value} step of {tracing.name}"


def _say(text: str) -> None:
    print(f"autodist-ray: verifying {text}", file=sys.stderr, flush=True)

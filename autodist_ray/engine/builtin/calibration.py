"""Times the step, the optimizer and the links for `Auto`. It uses up no data and changes no variable."""

from __future__ import annotations

import contextlib
import os
import pickle
import statistics
import time
from pathlib import Path
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives, weighted_mean
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Tag
from autodist_ray.engine.builtin.compat import keras_internals, tf_internals
from autodist_ray.engine.builtin.data.dealing import types_of
from autodist_ray.engine.builtin.metrics import preserved
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.builtin.trace.step_info import StepInfo
from autodist_ray.engine.builtin.trace.tracer import Call
from autodist_ray.engine.builtin.update import introspect

_BATCHES = 4
_TURNS = 5
_SAMPLE_SHAPE = (1024, 1024)
_RING = 20


def _seconds(action: Callable[[], Any], budget_s: float) -> float:
    """The mean time of a call, after one to warm up. A median would miss the turns lost on shared cores."""
    action()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < budget_s:
        action()
        calls += 1
    return (time.perf_counter() - start) / calls


def rows(replica: Replica) -> tuple[dict[str, Any], Callable[[], float]] | None:
    """The rows of each table in the first few batches, and a function that times the gradients."""
    with tf.device(None):
        batches = [batch for batch in map(replica.feed.peek, range(_BATCHES)) if batch is not None]
    if not batches:
        return None
    types, inventory = types_of(batches[0].inputs), replica.probe.inventory
    gradients: list[Any] = []
    ids: dict[str, Any] = {}

    def keep(index: int, call: Call) -> None:
        for gradient, variable in zip(call.gradients, call.variables) if not call.is_nested else ():
            member = inventory.find(variable)
            if isinstance(gradient, tf.IndexedSlices) and member:
                ids[member.name], gradient = gradient.indices, gradient.values
            gradients.append(gradient)

    def gradients_only(*inputs: Any) -> Any:
        tf_internals.call_converted(replica.program.train_step, *inputs)
        return list(ids.values()), gradients

    vars(gradients_only)["autograph_info__"] = None
    traced = replica.tracer.trace(gradients_only, types, keep)
    steering = [v for optimizer in replica.probe.optimizers for v in introspect.control_state(optimizer).values()]

    def time_it() -> float:
        with preserved([*replica.probe.changed, *steering]):
            return _seconds(lambda: traced.run(batches[0].flat), 0.3)

    with preserved([*replica.probe.changed, *steering]):
        looked_up = [traced.run(batch.flat) for batch in batches if types_of(batch.inputs) == types]
    return {name: [np.unique(outputs[i].numpy()) for outputs in looked_up] for i, name in enumerate(ids)}, time_it


def host(gauge: Endpoint, step_info: StepInfo) -> dict[str, float]:
    """All hosts call this together."""
    group = Collectives(gauge, len(gauge.contacts))
    found = {"memory": _free_memory(), **_links(gauge, group)}
    update, nbytes = _sample_update(step_info)
    terms, out = [np.ones(_SAMPLE_SHAPE, np.float32)] * 2, np.empty(_SAMPLE_SHAPE, np.float32)
    crowded, alone = [], []
    for _ in range(_TURNS):
        group.gather([])
        crowded.append(_seconds(update, 0.1))
        group.gather([])
        if gauge.number == 0:
            alone.append(_seconds(update, 0.05) if group.size > 1 else crowded[-1])
    found["crowded_s"] = statistics.median(crowded)
    if gauge.number == 0:
        found["alone_s"] = statistics.median(alone)
        found["update_s_per_byte"] = found["alone_s"] / nbytes
        found["add_s_per_byte"] = _seconds(lambda: weighted_mean(terms, [1, 1], out), 0.03) / (2 * out.nbytes)
    group.gather([])
    return found


def _links(gauge: Endpoint, group: Collectives) -> dict[str, float]:
    """Every host sends to the next at once, as they do in training."""
    if group.size == 1:
        return {"latency_s": 0.0, "bandwidth": float("inf")}

    def pass_on(pieces: list[np.ndarray]) -> float:
        start = time.perf_counter()
        for piece in pieces:
            gauge.send([(group.rank + 1) % group.size], Tag(_RING), [piece])
        for _ in pieces:
            gauge.receive((group.rank - 1) % group.size, Tag(_RING))
        return time.perf_counter() - start

    pass_on([np.zeros(1)])
    group.gather([])
    latency_s = statistics.mean(sorted(pass_on([np.zeros(1)]) for _ in range(100))[:95])
    piece, count, spent = np.zeros(1 << 18, np.float32), 1, 0.0
    rates: list[float] = []
    while spent < 0.4 and len(rates) < 12:
        slowest = max(float(sent[0]) for sent in group.gather([np.array(pass_on([piece] * count))]))
        rates.append(count * piece.nbytes / slowest)
        count, spent = min(2 * count, 8), spent + slowest
    return {"latency_s": latency_s, "bandwidth": statistics.median(rates[len(rates) // 2 :])}


def _sample_update(step_info: StepInfo) -> tuple[Callable[[], Any], int]:
    """The update of one variable by the optimizer that has the most to do."""
    variable = keras_internals.stand_in(_SAMPLE_SHAPE, "float32", "sample", "sample")
    portable = [recipe for recipe in step_info.recipes if not recipe.stays_home]
    update = lambda gradient: variable.assign_sub(0.1 * gradient)
    if portable:
        busiest = max(portable, key=lambda recipe: sum(step_info.variables[at].nbytes for at in recipe.positions))
        kind, settings, *_ = pickle.loads(busiest.pickled)
        optimizer = keras_internals.clone(kind, settings, [variable], [])
        proceed = lambda gradients: optimizer.apply(gradients, [variable])
        update = lambda gradient: introspect.apply_means(optimizer, busiest, [gradient], [variable], proceed)

    def apply(gradient: Any) -> None:
        update(gradient)

    gradient = tf.fill(_SAMPLE_SHAPE, 0.01)
    with keras_internals.driven(optimizer, tf.constant(0.01), None) if portable else contextlib.nullcontext():
        run = tf_internals.flat_caller(tf.function(apply, autograph=False).get_concrete_function(gradient))
    return lambda: run([gradient]), 4 * _SAMPLE_SHAPE[0] * _SAMPLE_SHAPE[1]


def _free_memory() -> float:
    free = float(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError, IndexError):
        free = 1024.0 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with contextlib.suppress(OSError, ValueError):  # A container's limit.
        free = min(free, float(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free

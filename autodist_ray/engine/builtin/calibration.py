"""Times the step, the optimizer and the links for `Auto`. It uses up no data and changes no variable."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import statistics
import time
import timeit
from typing import Callable

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import weighted_mean
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Kind, Tag
from autodist_ray.engine import process
from autodist_ray.engine.builtin.compat import hooks, keras_internals, tables, tf_internals
from autodist_ray.engine.builtin.data.inputs import Inputs
from autodist_ray.engine.builtin.data.sources import types_of
from autodist_ray.engine.builtin.graph import rewrite
from autodist_ray.engine.builtin.metrics import preserved
from autodist_ray.engine.builtin.sync.bridge import static_bytes
from autodist_ray.engine.builtin.sync.lookups import as_rows_of, read_and_indexed
from autodist_ray.engine.builtin.trace import normalization
from autodist_ray.engine.builtin.trace.analysis import StepAnalysis
from autodist_ray.engine.builtin.trace.step_info import StepInfo
from autodist_ray.engine.builtin.trace.tracer import Call, OnLookup, Traced
from autodist_ray.engine.builtin.update import introspect
from autodist_ray.engine.builtin.update.apply import with_means
from autodist_ray.engine.protocol import HostCosts, TableRows

_BATCHES = 4
_TURNS, _XLA_TURNS = 5, 9
_STAND_IN_ROWS = 1024
_SAMPLE_SHAPE = (1024, 1024)


def _seconds(action: Callable[[], object], budget_s: float) -> float:
    """The mean time of a call, after one to warm up. A median would miss the turns lost on shared cores."""
    action()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < budget_s:
        action()
        calls += 1
    return (time.perf_counter() - start) / calls


class GradientsOnly:
    """One replica's step without its updates, on its first few batches."""

    def __init__(self, inputs: Inputs, analysis: StepAnalysis) -> None:
        with tf.device(None):
            peeked = [batch for batch in map(inputs.training.peek, range(_BATCHES)) if batch is not None]
        self._batches = [batch for batch in peeked if types_of(batch.inputs) == types_of(peeked[0].inputs)]
        # A pass may end with a smaller batch. Any more shapes would each be compiled for.
        self._may_compile = analysis.training.jit_compile is None and len(peeked) - len(self._batches) <= 1
        self._analysis = analysis
        self._ids: dict[str, tf.Tensor] = {}
        self._kept = [*analysis.changed, *(analysis.model.members[at].variable for at in analysis.info.assigned)]
        self._kept += [v for optimizer in analysis.optimizers for v in introspect.control_state(optimizer).values()]

    def rows(self) -> TableRows | None:
        """None if the replica has no data."""
        if not self._batches:
            return None
        with preserved(self._kept):
            found = [self._traced.run(batch.flat) for batch in self._batches]
        return {name: [np.unique(outputs[i].numpy()) for outputs in found] for i, name in enumerate(self._ids)}

    def seconds(self) -> float:
        with preserved(self._kept):
            return _seconds(lambda: self._traced.run(self._batches[0].flat), 0.3) if self._batches else 0.0

    def compile(self) -> float | None:
        """The seconds that XLA takes, which are infinite if it may not or cannot compile the step."""
        if not self._batches:
            return None
        start = time.perf_counter()
        with preserved(self._kept), contextlib.suppress(tf.errors.OpError):
            if self._may_compile:
                self._compiled(self._batches[0].flat)
                return time.perf_counter() - start
        return math.inf

    def compiled_fraction(self) -> float | None:
        """After `compile`: the step's time with XLA, over that without. They take turns."""
        if not self._batches:
            return None
        timed = lambda run: timeit.timeit(lambda: run(self._batches[0].flat), number=1)
        with preserved(self._kept):
            return statistics.median(timed(self._compiled) / timed(self._traced.run) for _ in range(_XLA_TURNS))

    @functools.cached_property
    def _compiled(self) -> tf_internals.FlatFunction:
        return rewrite.compiled(self._traced.concrete, self._analysis.tracer.device)

    @functools.cached_property
    def _traced(self) -> Traced:
        analysis = self._analysis
        gradients: list[tf.Tensor] = []

        def keep(index: int, call: Call) -> None:
            for gradient, variable in zip(() if call.is_nested else call.gradients, call.variables):
                member = analysis.model.find(variable)
                if gradient is not None and isinstance(gradient, tf.IndexedSlices) and member:
                    self._ids[member.name], gradient = gradient.indices, gradient.values
                gradients.append(gradient)

        @hooks.unconverted
        def gradients_only(*batch: object) -> object:
            tf_internals.call_converted(analysis.training.step, *batch)
            return list(self._ids.values()), gradients

        types, fused = types_of(self._batches[0].inputs), normalization.handlers
        return analysis.tracer.trace(
            gradients_only, types, keep, _lookups(analysis), lambda: fused(analysis.tracer.device)
        )


def _lookups(analysis: StepAnalysis) -> OnLookup:
    """A few rows stand in for a hollow table, unless every replica will need a copy of it anyway."""
    info, members, stand_ins = analysis.info, analysis.model.members, {}
    for position, first_rows in info.first_rows.items():
        if info.is_table(position) and position not in info.read_whole:
            stand_ins[id(members[position].variable)] = tf.constant(first_rows.between(0, _STAND_IN_ROWS))
        else:
            analysis.model.sharded[position].fill_if_hollow()
    swept = {id(members[position].variable) for position in info.swept}

    def look_up(variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor | None:
        if id(variable) in stand_ins:
            return as_rows_of(variable, ids, tf.gather(stand_ins[id(variable)], ids % _STAND_IN_ROWS))
        return read_and_indexed(swept, variable, ids)

    return look_up


def held_bytes(analysis: StepAnalysis) -> int:
    """Of the variables and optimizer state that the cost model counts, what this replica has already made."""
    slots = [slot for optimizer in analysis.optimizers for _, _, slot in introspect.slot_state(optimizer)]
    made = [*slots, *(analysis.model.members[position].variable for position in analysis.trained)]
    shapes = {tuple(table.shape) for table in analysis.model.sharded.values()}
    return sum(static_bytes(each) for each in made if not (tuple(each.shape) in shapes and tables.is_hollow(each)))


def host(gauge: Endpoint, step: StepInfo, held: int) -> HostCosts:
    """All hosts call this together. A plan may use the `held` bytes as well as the free ones."""
    hosts = Collectives(gauge, len(gauge.contacts))
    free_bytes, links = process.free_bytes() + held, _links(gauge, hosts)
    update, nbytes = _sample_update(step)
    crowded, alone = [], []
    for _ in range(_TURNS):
        hosts.barrier().wait()
        crowded.append(_seconds(update, 0.1))
        hosts.barrier().wait()
        if hosts.rank == 0:
            alone.append(_seconds(update, 0.05) if hosts.size > 1 else crowded[-1])
    found = HostCosts(free_bytes, *links, statistics.median(crowded))
    if hosts.rank == 0:
        terms, out = [np.ones(_SAMPLE_SHAPE, np.float32)] * 2, np.empty(_SAMPLE_SHAPE, np.float32)
        add_s, alone_s = _seconds(lambda: weighted_mean(terms, [1, 1], out), 0.03), statistics.median(alone)
        found = found._replace(
            alone_s=alone_s,
            update_s_per_byte=alone_s / nbytes,
            add_s_per_byte=add_s / out.nbytes / 2,
            multiply_s=_multiply_s(),
        )
    hosts.barrier().wait()
    return found


def _multiply_s() -> float:
    factor = tf.ones((128, _SAMPLE_SHAPE[0]))
    run = tf_internals.compiled(lambda a: [tf.matmul(a, a, transpose_a=True)], [tf.TensorSpec.from_tensor(factor)])
    return _seconds(lambda: run([factor]), 0.02) / (len(factor) * _SAMPLE_SHAPE[0] ** 2)


def _links(gauge: Endpoint, hosts: Collectives) -> tuple[float, float, float]:
    """Latency, bandwidth, and the processor's time for a byte. All hosts send to the next at once, as in training."""
    if hosts.size == 1:
        return 0.0, math.inf, 0.0

    def pass_on(pieces: list[np.ndarray]) -> float:
        start = time.perf_counter()
        for piece in pieces:
            gauge.send([(hosts.rank + 1) % hosts.size], Tag(Kind.PROBE), [piece])
        for _ in pieces:
            gauge.receive((hosts.rank - 1) % hosts.size, Tag(Kind.PROBE))
        return time.perf_counter() - start

    pass_on([np.zeros(1)])
    hosts.barrier().wait()
    latency_s = statistics.mean(sorted(pass_on([np.zeros(1)]) for _ in range(100))[:95])
    piece, count, spent = np.zeros(1 << 18, np.float32), 1, 0.0
    rates: list[float] = []
    start, sent = time.process_time(), 0
    while spent < 0.4 and len(rates) < 12:
        slowest = max(float(sent[0]) for sent in hosts.all_gather([np.array(pass_on([piece] * count))]).wait())
        rates.append(count * piece.nbytes / slowest)
        count, spent, sent = min(2 * count, 8), spent + slowest, sent + count * piece.nbytes
    return latency_s, statistics.median(rates[len(rates) // 2 :]), (time.process_time() - start) / sent


def _sample_update(step_info: StepInfo) -> tuple[Callable[[], object], int]:
    """The update of one variable by the optimizer that has the most to do."""
    variable = keras_internals.stand_in(_SAMPLE_SHAPE, "float32", "sample")
    portable = [info for info in step_info.optimizers if not info.stays_home]
    update = lambda gradient: variable.assign_sub(0.1 * gradient)
    if portable:
        busiest = max(portable, key=lambda info: sum(step_info.variables[at].nbytes for at in info.positions))
        kind, settings, *_ = pickle.loads(busiest.pickled)
        optimizer = keras_internals.clone(kind, settings, [variable], [])
        proceed = lambda gradients: optimizer.apply(gradients, [variable])
        update = lambda gradient: with_means(optimizer, busiest, [gradient], [variable], proceed)

    def apply(gradient: tf.Tensor) -> None:
        update(gradient)

    gradient = tf.fill(_SAMPLE_SHAPE, 0.01)
    with keras_internals.driven(optimizer, tf.constant(0.01), None) if portable else contextlib.nullcontext():
        run = tf_internals.compiled(apply, [tf.TensorSpec.from_tensor(gradient)])
    return lambda: run([gradient]), 4 * _SAMPLE_SHAPE[0] * _SAMPLE_SHAPE[1]

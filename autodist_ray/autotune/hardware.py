"""Times a host's processor, links and GPUs for `Auto`, on samples of its own."""

from __future__ import annotations

import contextlib
import math
import pickle
import statistics
import time
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import weighted_mean
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import MessageType, Tag
from autodist_ray.compat import keras_internals, tf_internals
from autodist_ray.model.arrays import static_bytes
from autodist_ray.protocol.messages import HostCosts
from autodist_ray.protocol.step_info import StepInfo
from autodist_ray.runtime.update.apply import with_means
from autodist_ray.strategy.cost_inputs import GpuCosts

_TURNS = 5
_SAMPLE_SHAPE = (1024, 1024)


def seconds_of(action: Callable[[], object], budget_s: float, most_calls: float = math.inf) -> float:
    """The mean time of a call, after one to warm up. A median would miss the turns lost on shared cores."""
    finish(action)
    start, calls = time.perf_counter(), 0
    while not calls or (calls < most_calls and time.perf_counter() - start < budget_s):
        finish(action)
        calls += 1
    return (time.perf_counter() - start) / calls


def finish(action: Callable[[], object]) -> None:
    """A call to a GPU returns before its work is done."""
    action()
    tf.raw_ops.SyncDevice()


def host(probe: Endpoint, step: StepInfo) -> HostCosts:
    """All hosts call this together."""
    hosts = Collectives(probe, len(probe.contacts))
    links = _links(probe, hosts)
    update, nbytes = _sample_update(step)
    crowded, alone = [], []
    for _ in range(_TURNS):
        hosts.barrier().wait()
        crowded.append(seconds_of(update, 0.1))
        hosts.barrier().wait()
        if hosts.rank == 0:
            alone.append(seconds_of(update, 0.05) if hosts.size > 1 else crowded[-1])
    found = HostCosts(*links, statistics.median(crowded))
    if hosts.rank == 0:
        terms, out = [np.ones(_SAMPLE_SHAPE, np.float32)] * 2, np.empty(_SAMPLE_SHAPE, np.float32)
        add_s, alone_s = seconds_of(lambda: weighted_mean(terms, [1, 1], out), 0.03), statistics.median(alone)
        found = found._replace(
            alone_s=alone_s,
            update_s_per_byte=alone_s / nbytes,
            add_s_per_byte=add_s / out.nbytes / 2,
            multiply_s=_multiply_s(),
        )
    hosts.barrier().wait()
    return found


def devices(names: Sequence[str], cpu: str, step: StepInfo, held: int) -> GpuCosts:
    """Of one host's GPUs. Each has `held` bytes that a plan may use again."""

    def copy_s(source: str, target: str) -> float:
        """TensorFlow keeps a tensor's copy on each device, so every sample is copied once."""
        with tf.device(source):
            samples = [tf.fill(_SAMPLE_SHAPE, float(number)) for number in range(1 + _TURNS)]
        with tf.device(target):
            finish(lambda: tf.identity(samples[0]))
            start = time.perf_counter()
            finish(lambda: [tf.identity(sample) for sample in samples[1:]])
            return (time.perf_counter() - start) / sum(map(static_bytes, samples[1:]))

    with tf.device(names[0]):
        update_s = update_s_per_byte(step)
    return GpuCosts(
        memory=gpu_bytes(names, held),
        update_s_per_byte=update_s,
        host_bandwidth=2 / (copy_s(cpu, names[0]) + copy_s(names[0], cpu)),
        peer_bandwidth=1 / copy_s(names[0], names[-1]),
    )


def gpu_bytes(names: Sequence[str], held: int) -> float:
    """That a plan may use on each of a host's GPUs, between steps."""
    limits = tf_internals.memory_limits()
    return max(min(limits[name] - tf.config.experimental.get_memory_info(name)["current"] for name in names) + held, 1)


def update_s_per_byte(step: StepInfo) -> float:
    update, nbytes = _sample_update(step)
    return seconds_of(update, 0.05) / nbytes


def _multiply_s() -> float:
    factor = tf.ones((128, _SAMPLE_SHAPE[0]))
    run = tf_internals.compiled(lambda a: [tf.matmul(a, a, transpose_a=True)], [tf.TensorSpec.from_tensor(factor)])
    return seconds_of(lambda: run([factor]), 0.02) / (len(factor) * _SAMPLE_SHAPE[0] ** 2)


def _links(probe: Endpoint, hosts: Collectives) -> tuple[float, float, float]:
    """Latency, bandwidth, and the processor's time for a byte. All hosts send to the next at once, as in training."""
    if hosts.size == 1:
        return 0.0, math.inf, 0.0

    def pass_on(pieces: list[np.ndarray]) -> float:
        start = time.perf_counter()
        for piece in pieces:
            probe.send([(hosts.rank + 1) % hosts.size], Tag(MessageType.PROBE), [piece])
        for _ in pieces:
            probe.receive((hosts.rank - 1) % hosts.size, Tag(MessageType.PROBE))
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

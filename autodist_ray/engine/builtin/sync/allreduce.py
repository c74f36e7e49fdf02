"""Traces the all-reduce of one optimizer call: fusion, compression, and sparse gradients as rows."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence, Tuple

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives, sum_dtype, weighted_rows
from autodist_ray.engine.builtin.plan import CallPlan, GradientShard, SyncPlan
from autodist_ray.engine.builtin.sync import bridge
from autodist_ray.engine.builtin.sync import gradients as gradient_shards
from autodist_ray.engine.builtin.sync.graph_collectives import Bucket, Mean, ZeroMQCommunicator
from autodist_ray.engine.builtin.sync.tf_collectives import TensorFlowCommunicator
from autodist_ray.engine.builtin.update.introspect import Rows
from autodist_ray.strategy.plan import Plan, Reduce
from autodist_ray.strategy.resource_spec import DeviceType

# bfloat16 has float32's range, so nothing overflows.
_HALVED = {tf.float32: tf.bfloat16, tf.float64: tf.float32}
_FEEDBACK = "HorovodCompressorEF"
_LABELS_PER_CALL = 100_000
# The gradients in a bucket, as indices of `CallPlan.local`.
_Members = Tuple[int, ...]


def collective_for(rule: Any, plan: Plan) -> str | None:
    """Which of TensorFlow's collectives carries dense gradients under a rule; None for ZeroMQ."""
    kinds = {device.device_type for device in plan.replicas}
    if not isinstance(rule, Reduce) or len(plan.replicas) == 1 or len(kinds) > 1:
        return None
    return "RING" if rule.spec == "RING" else "NCCL" if kinds == {DeviceType.GPU} else None


def uses_collectives(plan: Plan) -> bool:
    return any(collective_for(shard.rule, plan) for shard in plan.all_shards)


def _compressor(part: GradientShard) -> str:
    return getattr(part.shard.rule, "compressor", "NoneCompressor")


class Reducer:
    def __init__(self, routes: SyncPlan, group: Collectives, cpu: str, timeout_s: float) -> None:
        self._plan, self._group = routes.plan, group
        self._zeromq = ZeroMQCommunicator(group, cpu)
        self.collectives = TensorFlowCommunicator(group.size, timeout_s) if uses_collectives(routes.plan) else None
        self.residuals = {
            (route.index, part.slot, part.shard): tf.Variable(
                tf.zeros(part.shard.shape, part.shard.variable.dtype), trainable=False
            )
            for route in routes.routes
            for part in route.local
            if _compressor(part) == _FEEDBACK and not part.is_rows and group.size > 1
        }
        """What compression has lost so far, to be sent with the next gradient."""

    def means(self, route: CallPlan, gradients: Sequence[Any]) -> list[Any]:
        """The mean of each of `route.local`. `gradients` are by slot."""
        dense = {
            i: gradient_shards.cut_tensor(p.shard, gradients[p.slot])
            for i, p in enumerate(route.local)
            if not p.is_rows
        }
        sparse = {i: gradients[part.slot] for i, part in enumerate(route.local) if part.is_rows}
        means, rounds = {**dense, **sparse}, []
        if sparse and (self._group.size > 1 or not route.is_direct):
            rounds.append(self._row_round(route, sparse))
        for way, fused in self._buckets(route, dense).items() if self._group.size > 1 else ():
            buckets, read = list(fused.values()), functools.partial(self._dense_means, route, list(fused))
            if way and self.collectives:
                means.update(read(self.collectives.mean(buckets, way)))
            else:
                rounds.append(_followed_by(self._zeromq.begin(buckets), read))
        for found in bridge.exchange_together(rounds):
            means.update(found)
        return [means[index] for index in range(len(route.local))]

    def _buckets(self, route: CallPlan, gradients: dict[int, Any]) -> dict[str | None, dict[_Members, Bucket]]:
        """By the collective that carries them."""
        fused: dict[Any, list[int]] = {}
        for index in reversed(list(gradients)):  # The order of the backward pass.
            shard = route.local[index].shard
            # Fusing a large gradient would copy it twice, and make it wait for the others.
            alone = index if bridge.static_bytes(gradients[index]) > bridge.COPY_BYTES else None
            fused.setdefault((shard.rule, shard.group, shard.variable.dtype, alone), []).append(index)
        ways: dict[str | None, dict[_Members, Bucket]] = {}
        for number, ((rule, *_), members) in enumerate(fused.items()):
            flats = [tf.reshape(self._compressed(route, route.local[i], gradients[i]), [-1]) for i in members]
            label = route.index * _LABELS_PER_CALL + number + 1
            bucket = Bucket(tf.concat(flats, 0), label, rule.compressor == _FEEDBACK)
            ways.setdefault(collective_for(rule, self._plan), {})[tuple(members)] = bucket
        return ways

    def _dense_means(self, route: CallPlan, fused: Sequence[_Members], results: Sequence[Mean]) -> dict[int, Any]:
        means: dict[int, Any] = {}
        for members, result in zip(fused, results):
            means.update(zip(members, self._unfused(route, [route.local[i] for i in members], result)))
        return means

    def _compressed(self, route: CallPlan, part: GradientShard, gradient: Any) -> Any:
        if _compressor(part) == "NoneCompressor":
            return gradient
        residual = self.residuals.get((route.index, part.slot, part.shard))
        wanted = gradient if residual is None else gradient + residual
        sent = tf.cast(wanted, _HALVED.get(gradient.dtype, gradient.dtype))
        if residual is not None:
            residual.assign(_finite(wanted - tf.cast(sent, wanted.dtype)))
        return sent

    def _unfused(self, route: CallPlan, parts: Sequence[GradientShard], mean: Mean) -> list[Any]:
        def split(flat: Any) -> list[Any]:
            pieces = tf.split(flat, [math.prod(p.shard.shape) for p in parts]) if len(parts) > 1 else [flat]
            return [tf.cast(tf.reshape(x, p.shard.shape), p.shard.variable.dtype) for p, x in zip(parts, pieces)]

        for part, leftover in zip(parts, split(mean.leftover)) if mean.leftover is not None else ():
            self.residuals[route.index, part.slot, part.shard].assign_add(_finite(leftover))
        return split(mean.flat)

    def _row_round(self, route: CallPlan, gradients: dict[int, Rows]) -> bridge.Round:
        group, parts = self._group, [route.local[index] for index in gradients]

        def start(*arrays: np.ndarray) -> Callable[[], list[np.ndarray]]:
            own = [
                x
                for i, part in enumerate(parts)
                for x in gradient_shards.cut_rows(part.shard, *arrays[2 * i : 2 * i + 2])
            ]
            wait = group.start_gather(own, route.index * _LABELS_PER_CALL)
            return lambda: joined(wait())

        def joined(everyone: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
            pairs = ([sent[2 * i : 2 * i + 2] for sent in everyone] for i in range(len(parts)))
            return [x for pair in pairs for x in weighted_rows(pair, group.weights)]

        def read(outputs: Sequence[Any]) -> dict[int, Rows]:
            return {
                index: Rows(outputs[2 * i], tf.cast(outputs[2 * i + 1], parts[i].shard.variable.dtype))
                for i, index in enumerate(gradients)
            }

        inputs, specs = [], []
        for part, (ids, values) in zip(parts, gradients.values()):
            # Error feedback would need a residual as large as the table, so there rows go whole.
            if _compressor(part) == "HorovodCompressor":
                values = tf.cast(values, _HALVED.get(values.dtype, values.dtype))
            inputs += [ids, values]
            specs += row_specs(part, sum_dtype(np.dtype(values.dtype.as_numpy_dtype)))
        return bridge.Round(start, inputs, specs, read)


def _followed_by(first: bridge.Round, read: Callable[[Any], Any]) -> bridge.Round:
    return first._replace(read=lambda outputs: read(first.read(outputs)))


def row_specs(part: GradientShard, dtype: Any) -> list[Any]:
    return [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *part.shard.shape[1:]], dtype)]


def _finite(values: Any) -> Any:
    """A step that loss scaling skips must not leave infinities behind."""
    return tf.where(tf.math.is_finite(values), values, tf.zeros_like(values))

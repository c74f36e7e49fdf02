"""The parameter server of one host: holds its shards, and updates them as gradients come."""

from __future__ import annotations

from collections import deque
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.collectives import aligned_empty, sum_dtype, weighted_mean, weighted_rows
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Message, Tag
from autodist_ray.engine.builtin.compat import tf_internals
from autodist_ray.engine.builtin.plan import TOUCHED, VALUES, CallPlan, Channel, SyncPlan
from autodist_ray.engine.builtin.state import bindings
from autodist_ray.engine.builtin.sync import bridge
from autodist_ray.engine.builtin.sync import gradients as gradient_shards
from autodist_ray.engine.builtin.sync.allreduce import row_specs
from autodist_ray.engine.builtin.sync.ps.client import LEAVE, PULL, PUSH, REPLY, STATISTICS, VERDICT
from autodist_ray.engine.builtin.update.introspect import Rows
from autodist_ray.engine.builtin.update.shard_optimizer import HEADER_SIZE, ShardOptimizer
from autodist_ray.strategy.plan import Serve, Shard


class ParameterServer:
    def __init__(self, host: str, routes: SyncPlan, endpoint: Endpoint, cpu: str) -> None:
        self.endpoint = endpoint
        self._host, self._routes, self._cpu = host, routes, cpu
        self._held = [(p, shard) for p, shard in routes.served if getattr(shard.rule, "owner", "") == host]
        with tf.device(cpu):
            self._holdings = {shard: gradient_shards.new_holding(shard) for _, shard in self._held}
        self._updaters: dict[tuple[int, Serve], ShardOptimizer] = {}
        self._desks: dict[int, _Desk] = {}
        self._left: set[int] = set()

    def make_updaters(self) -> None:
        """Only once the holdings have their values: some optimizers start their state from them."""
        step_info = self._routes.step_info
        for route in self._routes.routes:
            for channel in (c for c in route.channels if c.rule.owner == self._host):
                key = route.site.optimizer, channel.rule
                with tf.device(self._cpu):
                    if key not in self._updaters:
                        dtype = step_info.variables[route.recipe.positions[0]].dtype
                        self._updaters[key] = ShardOptimizer(
                            route.recipe, self._routes.held(*key), self._holdings, dtype
                        )
                    desk = _Desk(route, channel, self._updaters[key], self._holdings, self._routes.size)
                self._desks[channel.number] = desk

    def cells(self) -> list[bindings.Binding]:
        step_info = self._routes.step_info
        found = [bindings.of_model(step_info, p, self._holdings[shard], True, shard) for p, shard in self._held]
        for (index, _), updater in self._updaters.items():
            found += bindings.of_updater(step_info, index, updater, self._holdings, slots_are_source=True)
        return found

    def serve(self) -> None:
        """Answer messages for as long as the process lives."""
        with tf.device(self._cpu):
            while True:
                message = self.endpoint.next_message()
                if message is not None:
                    self._handle(message)

    def _handle(self, message: Message) -> None:
        kind, _, number = message.tag
        if kind == PULL:
            _, shard = self._routes.served[number]
            holding = self._holdings[shard]
            rows = tf.raw_ops.ResourceGather(resource=holding.handle, indices=message.arrays[0], dtype=holding.dtype)
            self.endpoint.send([message.sender], message.tag, [bridge.view(rows)])
        elif kind == PUSH:
            self._desks[number].queues[message.sender].append(message.arrays)
            self._desks[number].work(self.endpoint, self._left)
        elif kind == VERDICT:
            self._desks[number].finish(self.endpoint, message.arrays[0])
        elif kind == LEAVE:
            self._leave(message.sender)

    def _leave(self, rank: int) -> None:
        self._left.add(rank)
        for desk in self._desks.values():
            desk.work(self.endpoint, self._left)
        if len(self._left) == self._routes.size:
            values = [np.asarray(self._holdings[shard].numpy()) for _, shard in self._routes.drifting(self._host)]
            self.endpoint.send(sorted(self._left), Tag(LEAVE), values)
            self._left.clear()


class _Desk:
    """Serves one channel."""

    def __init__(
        self, route: CallPlan, channel: Channel, updater: ShardOptimizer, holdings: dict[Shard, Any], size: int
    ) -> None:
        self.queues: list[deque[Sequence[np.ndarray]]] = [deque() for _ in range(size)]
        self._route, self._channel = route, channel
        self._round: tuple[list[int], list[Any]] = ([], [])
        parts = channel.parts

        def means_of(flat: Sequence[Any]) -> list[Any]:
            tensors = iter(flat)
            cast = lambda part: tf.cast(next(tensors), part.shard.variable.dtype)
            return [Rows(next(tensors), cast(part)) if part.is_rows else cast(part) for part in parts]

        def statistics(header: Any, *flat: Any) -> list[Any]:
            return [updater.statistics(route, parts, header, means_of(flat))]

        def update(verdict: Any, header: Any, *flat: Any) -> list[Any]:
            means = means_of(flat)
            updater.update(route, parts, header, means, verdict)
            replies = []
            for part, mean in zip(parts, means):
                if part.reply == VALUES:
                    replies.append(holdings[part.shard].value())
                elif part.reply == TOUCHED:
                    ids = tf.unique(mean.ids).y
                    replies += [ids, holdings[part.shard].sparse_read(ids)]
            return replies

        specs = [tf.TensorSpec([HEADER_SIZE], tf.float64)]
        for part in parts:
            dtype = sum_dtype(numpy_dtype(part.shard.variable.dtype))
            specs += row_specs(part, dtype) if part.is_rows else [tf.TensorSpec(part.shard.shape, dtype)]
        self._no_verdict = tf.zeros([0], tf.float64)
        self._update = _compiled(update, [tf.TensorSpec([None], tf.float64), *specs])
        self._statistics = _compiled(statistics, specs) if route.needs_agreement else None

    def work(self, endpoint: Endpoint, left: set[int]) -> None:
        """Take every step for which enough gradients have come."""
        while ranks := [rank for rank, queue in enumerate(self.queues) if queue]:
            if self._channel.rule.sync and len({*ranks, *left}) < len(self.queues):
                return
            self._round = ranks, self._inputs([self.queues[rank].popleft() for rank in ranks])
            if self._statistics is None:
                self.finish(endpoint, None)
            else:
                totals = bridge.view(self._statistics(self._round[1])[0])
                endpoint.send(ranks, Tag(STATISTICS, 0, self._channel.number), [totals])

    def finish(self, endpoint: Endpoint, verdict: np.ndarray | None) -> None:
        (ranks, inputs), self._round = self._round, ([], [])
        replies = self._update([self._no_verdict if verdict is None else bridge.adopt(verdict), *inputs])
        endpoint.send(ranks, Tag(REPLY, 0, self._channel.number), [bridge.view(x) for x in replies or ()])

    def _inputs(self, pushes: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        weights = [float(push[0][-1]) for push in pushes]
        arrays = [next(push[0][:-1] for push, weight in zip(pushes, weights) if weight)]
        if not self._channel.rule.sync:
            # A gradient applied alone still counts as its share of a mean.
            weights += [weights[0]] * (len(self.queues) - 1)
        at = 1
        for part in self._channel.parts:
            if part.is_rows:
                arrays += weighted_rows([push[at : at + 2] for push in pushes], weights)
            else:
                out = aligned_empty(part.shard.shape, sum_dtype(pushes[0][at].dtype))
                arrays.append(weighted_mean([push[at] for push in pushes], weights, out))
            at += 1 + part.is_rows
        return [bridge.adopt(array) for array in arrays]


def _compiled(function: Any, specs: Sequence[Any]) -> Any:
    return tf_internals.flat_caller(tf.function(function, autograph=False).get_concrete_function(*specs))

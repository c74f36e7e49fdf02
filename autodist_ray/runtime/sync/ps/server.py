"""The parameter server of one host: answers lookups, and has its shards updated as gradients come."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from typing import Sequence

import numpy as np
import zmq

from autodist_ray.comm.deadlocks import Waits
from autodist_ray.comm.means import Counts, mean_like, weighted_rows
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Message, MessageType, Tag
from autodist_ray.runtime.state.changes import Changes
from autodist_ray.runtime.state.owner_state import OwnerState
from autodist_ray.runtime.sync.plan import Channel, SyncPlan
from autodist_ray.runtime.sync.ps.protocol import Push
from autodist_ray.runtime.update.apply import CompiledUpdate


class ParameterServer:
    def __init__(self, plan: SyncPlan, state: OwnerState, endpoint: Endpoint) -> None:
        self._plan, self._state, self._endpoint = plan, state, endpoint
        self._queues = {c.number: _ChannelQueue(c, update, endpoint, plan) for c, update in state.updates.items()}
        self._left: set[int] = set()

    def serve(self) -> None:
        """Answer messages until the network is closed."""
        with contextlib.closing(self._endpoint), contextlib.suppress(zmq.ContextTerminated):
            while True:
                message = self._endpoint.wait_a_moment(Waits.FOR_ANYONE)
                if message is not None:
                    self._handle(message)

    def _handle(self, message: Message) -> None:
        kind, _, number = message.tag
        if kind == MessageType.PULL:
            numbers, *ids = message.arrays
            rows = [self._state.rows(int(each), own) for each, own in zip(numbers, ids)]
            self._endpoint.send([message.sender], message.tag, rows)
        elif kind == MessageType.PUSH:
            self._queues[number].add(message.sender, message.arrays, self._state.changes)
            self._queues[number].work(self._left)
        elif kind == MessageType.TOTALS:
            self._queues[number].finish(message.arrays[0])
        elif kind == MessageType.LEAVE:
            self._leave(message.sender)

    def _leave(self, rank: int) -> None:
        self._left.add(rank)
        for queue in self._queues.values():
            queue.work(self._left)
        if len(self._left) == self._plan.size:
            values = [self._state.values(shard) for _, shard in self._plan.lagging(self._state.host)]
            self._endpoint.send(sorted(self._left), Tag(MessageType.LEAVE), values)
            self._left.clear()
            for queue in self._queues.values():
                queue.restart()


class _ChannelQueue:
    """The pushes of one channel that wait for their step."""

    def __init__(self, channel: Channel, update: CompiledUpdate, endpoint: Endpoint, plan: SyncPlan) -> None:
        self._channel, self._update, self._endpoint = channel, update, endpoint
        # A replica by itself joins nothing: its weight is its rows, as where there is a mean to take.
        self._pushers, self._adds = plan.pushers(channel), plan.is_global and plan.size > 1
        self._pushes: dict[int, deque[Push]] = {rank: deque() for rank in self._pushers}
        self._applied: Counter[int] = Counter()
        self._ranks: list[int] = []
        """Those whose step is under way."""

    def add(self, rank: int, arrays: Sequence[np.ndarray], changes: Changes) -> None:
        self._pushes[rank].append(push := Push.unpack(self._channel, arrays))
        for part, gradient in zip(self._channel.parts, push.gradients):
            if part.is_rows:
                changes.mark(part.shard, gradient[0] // part.keys_a_row)

    def work(self, left: set[int]) -> None:
        """Take every step for which enough gradients have come."""
        while ranks := [rank for rank, queue in self._pushes.items() if queue]:
            if self._channel.rule.sync and not left.union(ranks).issuperset(self._pushes):
                return
            self._ranks = [each for rank in ranks for each in self._pushers[rank]]
            pushes = [self._pushes[rank].popleft() for rank in ranks]
            controls = next(push.controls for push in pushes if push.weight)
            statistics = self._update.begin(controls, self._means(pushes), self._is_new_step(ranks[0]))
            if statistics is None:
                self.finish(np.zeros(0))
            else:
                self._endpoint.send(self._ranks, Tag(MessageType.STATISTICS, 0, self._channel.number), [statistics])

    def finish(self, totals: np.ndarray) -> None:
        self._endpoint.send(self._ranks, Tag(MessageType.REPLY, 0, self._channel.number), self._update.finish(totals))

    def restart(self) -> None:
        """All replicas have ended a chunk, and will start the next at one step."""
        self._applied.clear()

    def _is_new_step(self, rank: int) -> bool:
        """Asynchronous gradients come one by one, and the first of a step brings its weight decay."""
        furthest = max(self._applied.values(), default=0)
        self._applied[rank] += 1
        return self._channel.rule.sync or self._applied[rank] > furthest

    def _means(self, pushes: Sequence[Push]) -> list[np.ndarray]:
        weights, means = [push.weight for push in pushes], []
        if not self._channel.rule.sync:
            # A gradient applied alone still counts as its share of a mean.
            weights += [weights[0]] * (len(self._pushes) - 1)
        counted = Counts(weights) if self._adds else weights
        for part, terms in zip(self._channel.parts, zip(*(push.gradients for push in pushes))):
            if part.is_rows:
                means += weighted_rows(terms, counted)
            else:
                means.append(mean_like([term[0] for term in terms], counted, widened=True))
        return means

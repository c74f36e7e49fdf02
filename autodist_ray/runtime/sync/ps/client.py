"""A replica's side of the parameter servers. NumPy in and out; the traced step calls it."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.means import aligned_empty
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import MessageType, Tag
from autodist_ray.comm.work import Work
from autodist_ray.errors import TrainingError
from autodist_ray.runtime.sync.buckets import Reply
from autodist_ray.runtime.sync.plan import CallPlan, Channel, SyncPlan
from autodist_ray.runtime.sync.ps import protocol
from autodist_ray.runtime.sync.weights import StepWeights
from autodist_ray.strategy.plan import Shard


class Client:
    def __init__(self, endpoint: Endpoint, plan: SyncPlan, weights: StepWeights) -> None:
        self._endpoint, self._plan, self._weights = endpoint, plan, weights
        self.at_hand: dict[int, Callable[[int, np.ndarray], np.ndarray]] = {}
        """By an owner's number, what reads its rows with no message, where no update can be under way."""
        self._unanswered: Counter[Channel] = Counter()
        self._group = {
            channel: next(ranks for ranks in plan.pushers(channel).values() if endpoint.number in ranks)
            for call in plan.calls
            for channel in call.channels
        }
        self._tables: dict[int, list[tuple[int, int, Shard]]] = {}
        for number, (position, shard) in enumerate(plan.served):
            owner = plan.owner_number(shard.owner)
            self._tables.setdefault(position, []).append((number, owner, shard))

    def pull(self, positions: Sequence[int], ids: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Rows of sharded tables, with one message to each owner. Each distinct row travels once."""
        asked: dict[int, list[tuple[int, np.ndarray, np.ndarray, Any]]] = {}
        tables = []
        for position, own in zip(positions, ids):
            table = self._plan.step.variables[position]
            wanted, inverse = np.unique(own, return_inverse=True)
            if wanted.size and not 0 <= wanted[0] <= wanted[-1] < table.shape[0]:
                wrong = wanted[0] if wanted[0] < 0 else wanted[-1]
                raise TrainingError(f"The step looks up row {wrong} of {table.name}, which has {table.shape[0]} rows.")
            rows = np.empty((len(wanted), *table.shape[1:]), numpy_dtype(table.dtype))
            tables.append((rows, inverse))
            for number, owner, shard in self._tables[position]:
                held, own_ids = shard.locate(wanted)
                if own_ids.size:
                    asked.setdefault(owner, []).append((number, own_ids, rows, shard.place if shard.axis else held))
        far = {owner: requests for owner, requests in asked.items() if owner not in self.at_hand}
        for owner, requests in far.items():
            numbers, row_numbers, _, _ = zip(*requests)
            self._endpoint.send([owner], Tag(MessageType.PULL), [np.array(numbers, np.int64), *row_numbers])
        for owner, read in self.at_hand.items():
            for number, own_ids, rows, place in asked.get(owner, ()):
                rows[place] = read(number, own_ids)
        for owner, requests in far.items():
            answer = self._endpoint.receive(owner, Tag(MessageType.PULL))
            for (_, _, rows, place), values in zip(requests, answer.arrays):
                rows[place] = values
        return [
            rows.take(inverse, 0, aligned_empty((len(inverse), *rows.shape[1:]), rows.dtype), "clip")
            for rows, inverse in tables
        ]

    def push(self, call: CallPlan, controls: np.ndarray, gradients: Mapping[int, Sequence[np.ndarray]]) -> None:
        """`gradients` are by their place in the call: one array, or row numbers and rows."""
        for channel in call.channels:
            if self._weights.own or channel.rule.sync:
                pieces = [
                    part.cut_rows(*gradients[part.index]) if part.is_rows else [part.shard.cut(*gradients[part.index])]
                    for part in channel.parts
                ]
                self._push(channel, protocol.Push(controls, self._weights.own, pieces))
                self._unanswered[channel] += 1

    def add_totals(self, call: CallPlan, own: np.ndarray) -> np.ndarray:
        """Every replica gets the same totals; rank 0 passes them on."""
        totals = own + sum(self._receive(channel, MessageType.STATISTICS)[0] for channel in call.channels)
        if self._endpoint.number == 0:
            for channel in call.channels:
                self._send(channel, MessageType.TOTALS, [totals])
        return totals

    def replies(self, call: CallPlan) -> Work[Sequence[np.ndarray]]:
        """For each channel: whether anything has come since the last time, then the newest reply or empty arrays."""
        return Work(lambda: [array for channel in call.channels for array in self._reply(channel)])

    def leave(self) -> Iterator[tuple[int, Shard, np.ndarray]]:
        """End a chunk of training. Once all replicas have, yields the values that copies may lag behind."""
        plan = self._plan
        hosts = list({c.rule.owner: None for call in plan.calls for c in call.channels if not c.rule.exact})
        self._endpoint.send([plan.owner_number(host) for host in hosts], Tag(MessageType.LEAVE))
        for channel in self._unanswered.elements():
            self._receive(channel, MessageType.REPLY)
        self._unanswered.clear()
        for host in hosts:
            values = self._endpoint.receive(plan.owner_number(host), Tag(MessageType.LEAVE)).arrays
            yield from ((position, shard, value) for (position, shard), value in zip(plan.lagging(host), values))

    def _push(self, channel: Channel, push: protocol.Push) -> None:
        (leader, *others), tag = self._group[channel], Tag(MessageType.WITHIN_HOST, 0, channel.number)
        if self._endpoint.number != leader:
            self._endpoint.send([leader], tag, push.pack())
            return
        came = [protocol.Push.unpack(channel, self._endpoint.receive(rank, tag).arrays) for rank in others]
        self._send(channel, MessageType.PUSH, (protocol.joined(channel, [push, *came]) if came else push).pack())

    def _reply(self, channel: Channel) -> list[np.ndarray]:
        newest, widths = self._newest(channel), protocol.reply_widths(channel)
        arrays = [np.array(newest is not None)]
        for part, width, reply in zip(channel.parts, widths, protocol.by_part(newest or (), widths)):
            if newest is None:
                arrays += [np.empty(0, numpy_dtype(part.shard.variable.dtype))] * width
            elif part.reply is Reply.TOUCHED_ROWS:
                arrays += [part.shard.variable_rows(reply[0]), reply[1]]
            else:
                arrays += reply
        return arrays

    def _newest(self, channel: Channel) -> Sequence[np.ndarray] | None:
        """Wait as far as the rule demands."""
        allowed = channel.rule.staleness if channel.rule.sync else 1
        owner, tag, reply = self._plan.owner_number(channel.rule.owner), Tag(MessageType.REPLY, 0, channel.number), None
        while self._unanswered[channel] > allowed or (self._unanswered[channel] and self._endpoint.has(owner, tag)):
            reply = self._receive(channel, MessageType.REPLY)
            self._unanswered[channel] -= 1
        return reply

    def _send(self, channel: Channel, kind: MessageType, arrays: Sequence[np.ndarray]) -> None:
        self._endpoint.send([self._plan.owner_number(channel.rule.owner)], Tag(kind, 0, channel.number), arrays)

    def _receive(self, channel: Channel, kind: MessageType) -> Sequence[np.ndarray]:
        return self._endpoint.receive(self._plan.owner_number(channel.rule.owner), Tag(kind, 0, channel.number)).arrays

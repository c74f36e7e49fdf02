"""A replica's side of the parameter servers. NumPy in and out; the traced step calls it."""

from __future__ import annotations

from collections import Counter
from typing import Iterator, Mapping, Sequence

import numpy as np

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.collectives import aligned_empty
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Tag
from autodist_ray.engine.builtin.plan import CallPlan, Channel, SyncPlan
from autodist_ray.engine.builtin.sync import gradients as gradient_shards
from autodist_ray.engine.builtin.update.shard_optimizer import judge
from autodist_ray.errors import TrainingError
from autodist_ray.strategy.plan import Shard

# A tag's piece is the channel's number, or for PULL the shard's index in `SyncPlan.served`.
PULL, PUSH, STATISTICS, VERDICT, REPLY, LEAVE = range(10, 16)


class Client:
    def __init__(self, endpoint: Endpoint, routes: SyncPlan) -> None:
        self.weight = 1.0
        """How much this replica's gradients count in this step."""
        self._endpoint, self._routes = endpoint, routes
        self._unanswered: Counter[Channel] = Counter()
        self._tables: dict[int, list[tuple[int, int, Shard]]] = {}
        for number, (position, shard) in enumerate(routes.served):
            owner = routes.owner_number(getattr(shard.rule, "owner", ""))
            self._tables.setdefault(position, []).append((number, owner, shard))

    def pull(self, position: int, ids: np.ndarray) -> np.ndarray:
        """Rows of a sharded table. Each distinct row travels once."""
        table = self._routes.step_info.variables[position]
        wanted, inverse = np.unique(ids.reshape(-1).astype(np.int64), return_inverse=True)
        if wanted.size and not 0 <= wanted[0] <= wanted[-1] < table.shape[0]:
            wrong = wanted[0] if wanted[0] < 0 else wanted[-1]
            raise TrainingError(f"The step looks up row {wrong} of {table.name}, which has {table.shape[0]} rows.")
        asked = []
        for number, owner, shard in self._tables[position]:
            held, own_ids = shard.locate(wanted)
            if own_ids.size:
                self._endpoint.send([owner], Tag(PULL, 0, number), [own_ids])
                asked.append((number, owner, (slice(None),) * shard.axis + (shard.indices if shard.axis else held,)))
        rows = np.empty((len(wanted), *table.shape[1:]), numpy_dtype(table.dtype))
        for number, owner, place in asked:
            (rows[place],) = self._endpoint.receive(owner, Tag(PULL, 0, number)).arrays
        out = aligned_empty((*ids.shape, *table.shape[1:]), rows.dtype)
        return np.take(rows, inverse.reshape(ids.shape), axis=0, out=out, mode="clip")

    def push(self, route: CallPlan, header: np.ndarray, gradients: Mapping[int, Sequence[np.ndarray]]) -> None:
        """`gradients` are by slot: one array, or row numbers and rows."""
        for channel in route.channels:
            if self.weight or channel.rule.sync:
                arrays = [np.append(header, self.weight)]
                for part in channel.parts:
                    given = gradients[part.slot]
                    arrays += (
                        gradient_shards.cut_rows(part.shard, *given)
                        if part.is_rows
                        else [gradient_shards.cut_array(part.shard, *given)]
                    )
                self._endpoint.send([self._owner(channel)], Tag(PUSH, 0, channel.number), arrays)
                self._unanswered[channel] += 1

    def agree(self, route: CallPlan, own: np.ndarray) -> np.ndarray:
        """Add the owners' statistics to this replica's. Every replica gets the same verdict; rank 0 passes it on."""
        totals = own + sum(self._receive(channel, STATISTICS)[0] for channel in route.channels)
        with np.errstate(all="ignore"):
            verdict = judge(route.recipe, totals)
        for channel in route.channels if self._endpoint.number == 0 else ():
            self._endpoint.send([self._owner(channel)], Tag(VERDICT, 0, channel.number), [verdict])
        return verdict

    def newest_reply(self, channel: Channel) -> Sequence[np.ndarray] | None:
        """Wait as far as the rule demands. None if nothing has come since the last time."""
        allowed = channel.rule.staleness if channel.rule.sync else 1
        tag, reply = Tag(REPLY, 0, channel.number), None
        while self._unanswered[channel] > allowed or (
            self._unanswered[channel] and self._endpoint.has(self._owner(channel), tag)
        ):
            reply = self._receive(channel, REPLY)
            self._unanswered[channel] -= 1
        return reply

    def leave(self) -> Iterator[tuple[int, Shard, np.ndarray]]:
        """End a run. Once all replicas have, yields the values that copies may lag behind."""
        routes = self._routes
        hosts = list({c.rule.owner: None for route in routes.routes for c in route.channels if not c.rule.exact})
        self._endpoint.send([routes.owner_number(host) for host in hosts], Tag(LEAVE))
        for channel in self._unanswered:
            for _ in range(self._unanswered[channel]):
                self._receive(channel, REPLY)
        self._unanswered.clear()
        for host in hosts:
            values = self._endpoint.receive(routes.owner_number(host), Tag(LEAVE)).arrays
            yield from ((position, shard, value) for (position, shard), value in zip(routes.drifting(host), values))

    def _owner(self, channel: Channel) -> int:
        return self._routes.owner_number(channel.rule.owner)

    def _receive(self, channel: Channel, kind: int) -> Sequence[np.ndarray]:
        return self._endpoint.receive(self._owner(channel), Tag(kind, 0, channel.number)).arrays

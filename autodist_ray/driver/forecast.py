"""Predicts a step's time on each number of hosts, from measurements on one or two of them. Pure."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Mapping

from autodist_ray.cluster.hosts import resources_of
from autodist_ray.driver.measuring import Remembered
from autodist_ray.protocol.messages import Measurements
from autodist_ray.strategy.auto import Auto, predicted_s
from autodist_ray.strategy.graph_item import GraphItem

# The cost model's usual error. More hosts must be predicted to win by this much.
_MARGIN = 1.1


@dataclass(frozen=True)
class Forecast:
    """`measured` is by the number of hosts that took part, which are always the first of `remembered.hosts`."""

    auto: Auto
    graph_item: GraphItem
    remembered: Remembered
    measured: Mapping[int, Measurements]
    input_s: float
    """For one host to decode a whole batch."""
    one_host_s: float | None = None
    """What real steps have taken there, which needs no prediction."""

    def up_to(self, most: int) -> dict[int, float]:
        """The seconds of a step on `most` hosts, on half as many, and so on down to one."""
        counts = {math.ceil(most / 2**times) for times in range(most.bit_length() + 1)} | set(self.measured)
        predicted = {count: self._step_s(count, self._compute_s(count)) for count in sorted(counts)}
        return {**predicted, 1: self.one_host_s or predicted[1]}

    def at_best_on_one(self) -> float:
        """If the whole batch took no longer to compute than one host's share, as where ops are many and small."""
        return self._step_s(1, self._uncrowded_s(max(self.measured)))

    def _compute_s(self, count: int) -> float:
        """A fixed part, and a part that goes with the rows. One measurement cannot show the first."""
        few, many = min(self.measured), max(self.measured)
        for_all_rows = self._uncrowded_s(many) * many
        if few < many:
            slope = (self._uncrowded_s(few) - self._uncrowded_s(many)) / (1 / few - 1 / many)
            for_all_rows = max(slope, 0.0)
        return max(self._uncrowded_s(few) + for_all_rows * (1 / count - 1 / few), 0.0)

    def _uncrowded_s(self, count: int) -> float:
        return self.measured[count].step.compute_s / self.remembered.of_first(count).crowding

    def _step_s(self, count: int, uncrowded_s: float) -> float:
        source = count if count in self.measured else max(self.measured)
        known, rows = self.measured[source], source / count
        hosts, free = self.remembered.hosts[:count], known.cluster.memory
        assert isinstance(free, Mapping)
        memory = {host.name: free.get(host.name, min(free.values())) for host in hosts}
        cluster = dataclasses.replace(self.remembered.of_first(count), memory=memory, gpus=known.cluster.gpus)
        step = dataclasses.replace(
            known.step,
            compute_s=known.step.compute_s if count in self.measured else uncrowded_s * cluster.crowding,
            rows={name: (min(own * rows, union), union) for name, (own, union) in known.step.rows.items()},
            activation_bytes=(known.step.activation_bytes or 0) * rows,
            factor_rows={name: math.ceil(own * rows) for name, own in known.step.factor_rows.items()},
        )
        input_s = self.input_s / count * cluster.crowding
        return input_s + predicted_s(self.auto, self.graph_item, resources_of(hosts), cluster, step)


def fewest(seconds: Mapping[int, float]) -> int:
    """The fewest hosts that are about as fast as any. All of them if nothing fits, for the error to be about all."""
    best = min(seconds.values())
    return max(seconds) if best == math.inf else min(count for count in seconds if seconds[count] <= _MARGIN * best)

"""Where each replica's time went."""

from __future__ import annotations

import json
import os
from typing import Mapping, Sequence

from autodist_ray.driver.report.tables import size, table
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.messages import Activity, Interval

ACTIVITIES = [activity.value for activity in Activity]


class Profile:
    """What `TFTrainer.profile` returns. Print it for a table.

    Attributes:
        seconds: By rank, the seconds a step spent on input, compute, communication and waiting.
        hosts: The host of each rank.
        straggler: The rank that took longest over input and compute.
        bytes_sent: By host, the bytes sent to other hosts in a step.
    """

    def __init__(
        self, steps: int, spans: Mapping[int, Sequence[Interval]], hosts: Sequence[str], sent: Mapping[str, float]
    ) -> None:
        self._spans = {rank: [(what.value, start, end) for what, start, end in spans[rank]] for rank in sorted(spans)}
        self.hosts = dict(enumerate(hosts))
        self.bytes_sent = {host: total / steps for host, total in sent.items()}
        self.seconds = {
            rank: {name: sum(end - start for what, start, end in own if what == name) / steps for name in ACTIVITIES}
            for rank, own in self._spans.items()
        }
        self.straggler = max(self.seconds, key=self._working_s)

    def _working_s(self, rank: int) -> float:
        return self.seconds[rank]["input"] + self.seconds[rank]["compute"]

    def __repr__(self) -> str:
        rows = [
            (
                rank,
                self.hosts[rank],
                *(f"{own[name] * 1e3:.2f}" for name in ACTIVITIES),
                size(self.bytes_sent[self.hosts[rank]]),
            )
            for rank, own in self.seconds.items()
        ]
        lag = self._working_s(self.straggler) - min(map(self._working_s, self.seconds))
        return (
            table([("rank", "host", *(f"{name} ms" for name in ACTIVITIES), "host sends"), *rows])
            + f"\nStraggler: rank {self.straggler} on {self.hosts[self.straggler]}, "
            f"{lag * 1e3:.2f} ms a step behind the fastest."
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or chrome://tracing. Each host's times are by its own clock."""
        origin = min(start for own in self._spans.values() for _, start, _ in own)
        events: list[dict[str, object]] = []
        for rank, own in self._spans.items():
            place = {"pid": rank, "tid": 0}
            events.append(
                {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank} on {self.hosts[rank]}"}, **place}
            )
            for name, start, end in own:
                events.append(
                    {"ph": "X", "name": name, "ts": (start - origin) * 1e6, "dur": (end - start) * 1e6, **place}
                )
        with open(path, "w") as file:
            json.dump({"traceEvents": events}, file)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw a bar for each replica, in the format that the file's extension names."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ConfigError("Plotting needs matplotlib: pip install 'autodist_ray[plot]'.") from None
        figure = Figure(figsize=(8, 1.5 + 0.4 * len(self.seconds)), layout="constrained")
        axes = figure.subplots()
        labels = [f"rank {rank}" + " (straggler)" * (rank == self.straggler) for rank in self.seconds]
        left = [0.0] * len(labels)
        for name in ACTIVITIES:
            widths = [own[name] * 1e3 for own in self.seconds.values()]
            axes.barh(labels, widths, left=left, label=name)
            left = [start + width for start, width in zip(left, widths)]
        axes.invert_yaxis()
        axes.set_xlabel("ms a step")
        figure.legend(loc="outside upper center", ncols=len(ACTIVITIES), frameon=False)
        figure.savefig(path)

"""Shows how a fit is going: one bar on a terminal, else a line for each epoch."""

from __future__ import annotations

import sys
import time
from typing import Any, Mapping, Sequence

from tqdm import tqdm

from autodist_ray.protocol.messages import Progress


class Display:
    def __init__(self, first: int, epochs: int, steps_per_epoch: int | None, verbose: bool) -> None:
        self._epochs, self._verbose = epochs, verbose
        total = steps_per_epoch and steps_per_epoch * (epochs - first)
        self._bar = tqdm(total=total, unit="step", disable=not (verbose and sys.stderr.isatty()), dynamic_ncols=True)
        self._steps = 0
        self._summary = ""
        self._first_seen: tuple[float, int] | None = None

    def begin(self, epoch: int) -> None:
        self._first_seen = None
        self._bar.set_description(f"epoch {epoch}/{self._epochs}")

    def watch(self, progress: Sequence[Progress]) -> None:
        if progress and not self._bar.disable:
            now, rows = time.monotonic(), sum(each.rows for each in progress)
            since, before = self._first_seen = self._first_seen or (now, rows)
            if rows > before:
                self._bar.set_postfix_str(f"{self._summary}{(rows - before) / (now - since):,.0f} rows/s", False)
            self._bar.update(self._steps + max(each.steps for each in progress) - self._bar.n)

    def end(self, epoch: int, steps: int, metrics: Mapping[str, Any], rows_per_s: float) -> None:
        self._summary = "".join(f"{name} {value:.4g}, " for name, value in metrics.items() if isinstance(value, float))
        self._steps += steps
        text = f"{self._summary}{rows_per_s:,.0f} rows/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(text, False)
            self._bar.update(self._steps - self._bar.n)
        elif self._verbose:
            print(f"epoch {epoch}/{self._epochs}: {text}", flush=True)

    def close(self) -> None:
        self._bar.close()

"""Reports a run every few seconds, from a thread of the driver's: for `autodist-ray status`, and as Ray's metrics."""

from __future__ import annotations

import os
import sys
import threading
import time
import uuid
from collections import deque

import ray
from ray.util import metrics

from autodist_ray.cluster import connection
from autodist_ray.common.log import logger
from autodist_ray.driver.monitoring import status
from autodist_ray.driver.monitoring.status import Status
from autodist_ray.driver.monitoring.tally import Tally

EVERY_S = 2.0
# The rate of rows is taken over so many reports.
_WINDOW = 6
GAUGES = {
    "running": "1 while the run goes on, and 0 after it.",
    "step": "The training steps that it has taken on the hosts.",
    "rows_per_second": "Of training, on all hosts together.",
    "hosts": "That it trains on.",
    "failures": "That it has recovered from.",
    "snapshot_age_seconds": "How much training a failure would repeat.",
    "host_row_seconds": "What computing one row takes each host. The largest is the slowest host's.",
}


def script_name() -> str:
    """Never its arguments."""
    main = getattr(sys.modules.get("__main__"), "__spec__", None)
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return "a notebook"
    if main and main.name != "__main__":
        return main.name.rpartition(".__main__")[0] or main.name
    name = os.path.basename(sys.argv[0]) if sys.argv else ""
    return {"default_worker.py": "a Ray task", "": "python", "-c": "python"}.get(name, name)


class Reporter:
    """Call `start` as often as you like. Call `finish` while Ray is still there."""

    def __init__(self, tally: Tally, script: str | None = None) -> None:
        self._tally, self._script = tally, script or script_name()
        self._id, self._started_at = uuid.uuid4().hex[:8], time.time()
        self._thread: threading.Thread | None = None
        self._has_finished = threading.Event()
        self._rows: deque[tuple[float, int]] = deque(maxlen=_WINDOW)
        self._gauges: dict[str, metrics.Gauge] = {}
        self._session: str | None = None
        self._process = os.getpid()

    def start(self) -> None:
        if self._thread is None:
            self._has_finished.clear()
            self._thread = threading.Thread(target=self._keep_reporting, name="autodist-reporter", daemon=True)
            self._thread.start()

    def finish(self, has_failed: bool = False) -> None:
        thread, self._thread = self._thread, None
        if thread and os.getpid() == self._process:
            self._has_finished.set()
            # Collecting a trainer can happen on any thread.
            if thread is not threading.current_thread():
                thread.join(EVERY_S)
            self.report("failed" if has_failed or self._tally.state == "failed" else "finished")

    def report(self, state: str | None = None) -> None:
        """Watching must never stop a run."""
        try:
            session = connection.session()
            if session is None:
                return
            if session != self._session:
                self._session, self._gauges = session, {}
                status.forget_old_runs()
            now = self._status(state)
            status.publish(now)
            if not ray.util.client.ray.is_connected():
                self._export(now)
        except Exception:
            logger.debug("The run's status could not be reported.", exc_info=True)

    def _keep_reporting(self) -> None:
        self.report()
        while not self._has_finished.wait(EVERY_S):
            self.report()

    def _status(self, state: str | None) -> Status:
        tally, now = self._tally, time.monotonic()
        steps, rows = tally.running
        self._rows.append((now, tally.rows + rows))
        since, before = self._rows[0]
        rate = 0.0 if state or now == since else max(tally.rows + rows - before, 0) / (now - since)
        if state is None:
            state = "idle" if tally.state == "training" and not rate and len(self._rows) == _WINDOW else tally.state
        age = None if tally.snapshot_at is None else now - tally.snapshot_at
        counts = tally.steps_on_hosts + steps, rate, tally.hosts, tally.slowest_host, tally.failures, age
        return Status(self._id, self._script, state, *counts, self._started_at, time.time())

    def _export(self, now: Status) -> None:
        # Ray takes only printable ASCII in a label.
        labels = {"run": self._id, "script": ascii(self._script)[1:-1][:200]}
        values = {
            "running": float(now.state not in status.ENDED),
            "step": now.step,
            "rows_per_second": now.rows_per_s,
            "hosts": now.hosts,
            "failures": now.failures,
            "snapshot_age_seconds": now.snapshot_age_s,
        }
        for name, value in values.items():
            if value is not None:
                self._set(name, value, labels)
        for host, seconds in self._tally.row_s.items():
            self._set("host_row_seconds", seconds, {**labels, "host": host})

    def _set(self, name: str, value: float, labels: dict[str, str]) -> None:
        if name not in self._gauges:
            self._gauges[name] = metrics.Gauge(f"autodist_{name}", GAUGES[name], tuple(labels))
        self._gauges[name].set(value, labels)

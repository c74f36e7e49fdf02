"""A cluster's runs, as their drivers report them to Ray's own key-value store. We open no port for that."""

from __future__ import annotations

import json
import time
from typing import NamedTuple, Sequence

from autodist_ray.compat.registry import private
from autodist_ray.driver.report.tables import table

internal_kv = private("ray.experimental.internal_kv")
_NAMESPACE, _PREFIX = b"autodist_ray", b"run/"
ENDED = ("finished", "failed", "lost")
# A driver reports every few seconds, so after this long it has been killed or cut off.
_LOST_AFTER_S = 30.0
_MOST_ENDED = 50


class Status(NamedTuple):
    id: str
    script: str
    """Its name alone. Its arguments may hold secrets."""
    state: str
    step: int
    rows_per_s: float
    hosts: int
    slowest_host: str | None
    failures: int
    snapshot_age_s: float | None
    started_at: float
    updated_at: float
    """Both by the driver's clock, in seconds since 1970."""


def publish(status: Status) -> None:
    key = _PREFIX + status.id.encode()
    internal_kv._internal_kv_put(key, json.dumps(status._asdict()).encode(), namespace=_NAMESPACE)


def of_cluster() -> list[Status]:
    """The oldest comes first."""
    keys = internal_kv._internal_kv_list(_PREFIX, namespace=_NAMESPACE)
    texts = filter(None, (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys))
    # A run of another version may report other fields.
    runs = [Status(*map(json.loads(text).get, Status._fields)) for text in texts]
    is_silent = [run.state not in ENDED and time.time() - run.updated_at > _LOST_AFTER_S for run in runs]
    runs = [run._replace(state="lost", rows_per_s=0.0) if silent else run for run, silent in zip(runs, is_silent)]
    return sorted(runs, key=lambda run: run.started_at)


def forget_old_runs() -> None:
    for run in [run for run in of_cluster() if run.state in ENDED][:-_MOST_ENDED]:
        internal_kv._internal_kv_del(_PREFIX + run.id.encode(), namespace=_NAMESPACE)


def as_table(runs: Sequence[Status]) -> str:
    rows = [("script", "state", "step", "rows/s", "hosts", "slowest host", "failures", "snapshot's age")]
    for run in runs:
        age = "-" if run.snapshot_age_s is None or run.state in ENDED else f"{run.snapshot_age_s:.0f} s"
        counts = f"{run.step:,}", f"{run.rows_per_s:,.0f}", str(run.hosts)
        rows.append((_shown(run.script), run.state, *counts, _shown(run.slowest_host or "-"), str(run.failures), age))
    return table(rows) if runs else "No run has reported to this cluster."


def _shown(text: str) -> str:
    """A terminal would act on control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

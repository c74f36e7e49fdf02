"""Writes the summaries that the replicas have collected, with the script's own writer."""

from __future__ import annotations

import itertools
from typing import Iterable

import numpy as np
import tensorflow as tf

from autodist_ray.protocol.messages import Summary


def write(summaries: Iterable[Summary]) -> None:
    """`summaries` are all replicas', in rank order. Numbers are averaged by rows; the rest is the first replica's."""

    def place(summary: Summary) -> tuple[int, str]:
        return summary.batch, summary.tag

    for _, group in itertools.groupby(sorted(summaries, key=place), place):
        first, *_ = every = list(group)
        values = first.values
        if values.dtype.kind == "f" and not values.ndim:
            values = np.average([each.values for each in every], weights=[each.rows for each in every])
        tf.summary.write(first.tag, np.asarray(values, first.values.dtype), first.step, first.metadata)

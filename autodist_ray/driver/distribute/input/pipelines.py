"""Chooses the way by which a `tf.data` pipeline's batches reach the hosts, and says which it is.

1. **Dealt files.** The script shuffles its files with no seed, so the hosts read them.
2. **Raw rows.** The driver reads the records and fixes their order, and the hosts run the maps.
3. **Finished batches.** All of the pipeline runs on the driver. That is right for any.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Iterator, NamedTuple

import numpy as np
import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat import datasets
from autodist_ray.compat.datasets import StageType
from autodist_ray.compiler.ir import Nest
from autodist_ray.data import lanes
from autodist_ray.data.cutting import CannotMove
from autodist_ray.data.iterators import elements_of
from autodist_ray.driver.distribute.input.dealing import Dealer, Hosts
from autodist_ray.driver.distribute.input.tails import ForHosts, tail_of
from autodist_ray.payload.batches import SentBatch, TensorBatch
from autodist_ray.payload.decoded import EncodedRows, TailRef, Unfinished

# Beside its files' names, a pipeline may list their labels. One that holds more has its data in memory.
_MOST_LISTED_BYTES = 64 << 20


class Route(NamedTuple):
    open_pass: Callable[[], Iterator[SentBatch]]
    in_words: Callable[[], str]


def route_of(dataset: tf.data.Dataset, hosts: Hosts | None) -> Route:
    """Files are dealt only if `hosts` are given."""
    try:
        return (hosts and _dealt(dataset, hosts)) or _raw_rows(dataset)
    except CannotMove as why:
        because = f", because of {why}" if str(why) else ""
    except Exception as error:  # Not every graph can be imported again.
        logger.debug("The pipeline could not be cut.", exc_info=error)
        because = ", because it could not be cut"
    return Route(functools.partial(_finished, dataset), lambda: f"all of the pipeline runs on the driver{because}")


def _dealt(dataset: tf.data.Dataset, hosts: Hosts) -> Route | None:
    stages = list(datasets.stages_of(dataset))
    may_read = any(each.kind in (StageType.MAP, StageType.FLAT_MAP, StageType.OTHER) for each in stages)
    may_shuffle = any(
        each.kind is StageType.OTHER or (each.kind is StageType.SHUFFLE and not each.is_seeded) for each in stages
    )
    if not (may_read and may_shuffle) or datasets.array_bytes(dataset) > _MOST_LISTED_BYTES:
        return None
    cut = ForHosts(keeps_rows=True).cut(dataset)
    place = max((at for at, link in enumerate(cut.links) if link.stage is cut.batch), default=None)
    if (
        cut.batch is None
        or place is None
        or any(link.stage.kind is not StageType.REPEAT for link in cut.links[place + 1 :])
    ):
        return None
    try:
        files = lanes.dealt_files(cut.links[place - 1].made if place else cut.base)
        sendable = files and tail_of(cut, dataset)
    except (CannotMove, tf.errors.OpError):  # A pipeline that Python feeds has no graph.
        return None
    if not (files and sendable):
        return None
    counts = [link.stage.count for link in cut.links[place + 1 :]]
    repeats = -1 if all(counts) and min(counts, default=1) < 0 else math.prod(counts)
    dealer = Dealer(files, sendable.sent(dataset), cut.batch, repeats, hosts)

    def in_words() -> str:
        if dealer.is_refused:
            return "the driver reads the rows, because a host lacks its files or has other ones; the hosts run the maps"
        return f"the hosts read the {len(files.source[0])} files themselves, and run the pipeline on them"

    return Route(lambda: _checked(dealer.open_pass()), in_words)


def _raw_rows(dataset: tf.data.Dataset) -> Route:
    cut = ForHosts().cut(dataset)
    if not cut.has_tail:
        raise CannotMove(cut.stopped_by)
    sendable = tail_of(cut, dataset)
    if sendable.why_no_gain:
        raise CannotMove(sendable.why_no_gain)
    head, tail = cut.head.prefetch(tf.data.AUTOTUNE).with_options(dataset.options()), sendable.sent(dataset)

    def in_words() -> str:
        if not tail.is_trusted:
            return "all of the pipeline runs on the driver, because of a map that changes the number of a batch's rows"
        kept = f" The maps before {cut.stopped_by} run on the driver" if cut.stopped_by else ""
        return f"the driver reads the rows and fixes their order, and the hosts run the maps{'.' * bool(kept)}{kept}"

    return Route(lambda: _checked(_encoded(elements_of(head), tail)), in_words)


def _finished(dataset: tf.data.Dataset) -> Iterator[SentBatch]:
    return (batch for batch in map(TensorBatch, elements_of(dataset)) if batch.rows)


def _encoded(batches: Iterator[Nest], tail: TailRef) -> Iterator[SentBatch]:
    for batch in batches:
        tensors = tf.nest.flatten(batch)
        yield EncodedRows(
            tail, [np.asarray(each.numpy(), object if each.dtype == tf.string else None) for each in tensors]
        )


def _checked(batches: Iterator[SentBatch]) -> Iterator[SentBatch]:
    """A tail that works on whole batches is expected to keep their rows. The first shows whether it does."""
    for batch in batches:
        if isinstance(batch, Unfinished) and batch.is_made_whole:
            tail = batch.tail
            if not tail.is_checked and isinstance(batch, EncodedRows):
                tail.is_checked, tail.is_trusted = True, batch.is_as_foreseen(batch.load())
            batch = batch if tail.is_trusted and batch.rows else batch.on_driver()
        if batch.rows:
            yield batch

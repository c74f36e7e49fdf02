"""Iterates over sources of batches: over a `tf.data.Dataset` without two costs that `iter` has."""

from __future__ import annotations

import functools
import queue
import threading
from typing import Any, Callable, Iterator

import tensorflow as tf

from autodist_ray.compiler.ir import Nest
from autodist_ray.protocol.job import Data


def elements_of(dataset: tf.data.Dataset) -> Iterator[Nest]:
    """The pass starts at once, as it does with `iter`."""
    return _generate([iter(dataset)], dataset.element_spec, _disposal())


def iterate(source: Data) -> Iterator[Nest]:
    if not hasattr(source, "get_next"):
        yield from source
        return
    try:
        while True:
            yield source.get_next()
    except (StopIteration, tf.errors.OutOfRangeError):
        return


def raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _generate(
    held: list[tf.data.Iterator], spec: tf.TypeSpec, disposal: queue.SimpleQueue[list[tf.data.Iterator]]
) -> Iterator[Nest]:
    """Only `held` refers to the iterator, so that it ends where that list is dropped."""
    get_next = _reader(held, spec)
    try:
        while True:
            yield get_next()
    except tf.errors.OutOfRangeError:
        return
    finally:
        disposal.put(held)


def _reader(held: list[tf.data.Iterator], spec: tf.TypeSpec) -> Callable[[], Nest]:
    pack, leaves = _packer(spec), tf.nest.flatten(spec)
    if pack is None:
        return lambda: held[0].get_next()
    held.append(tf.nest.flatten(held[0], expand_composites=True)[0])  # The iterator's handle.
    kinds = {"output_types": [x.dtype for x in leaves], "output_shapes": [x.shape for x in leaves]}
    return lambda: pack(iter(tf.raw_ops.IteratorGetNext(iterator=held[1], **kinds)))


def _packer(spec: tf.TypeSpec) -> Callable[[Iterator[Nest]], Nest] | None:
    """What rebuilds plain tuples and dicts of tensors from their leaves; None for other structures.

    TensorFlow's general way takes longer than a small step does.
    """
    if type(spec) not in (tuple, dict) or not spec:
        return next if isinstance(spec, tf.TensorSpec) else None
    keys = sorted(spec) if isinstance(spec, dict) else range(len(spec))
    parts = {key: part for key in keys if (part := _packer(spec[key]))}
    if len(parts) < len(spec):
        return None
    if isinstance(spec, tuple):
        return lambda leaves: tuple([part(leaves) for part in parts.values()])
    return lambda leaves: {**spec, **{key: part(leaves) for key, part in parts.items()}}


@functools.lru_cache(maxsize=None)
def _disposal() -> queue.SimpleQueue[list[tf.data.Iterator]]:
    """Each list put here is emptied on a thread of its own, so that iterators, and their threads, cannot pile up.

    Ending an iterator waits for its autotuner, which now and then misses the signal and sleeps on for up to a minute.
    """
    lists: queue.SimpleQueue[list[tf.data.Iterator]] = queue.SimpleQueue()

    def empty_them() -> None:
        while True:
            threading.Thread(target=lists.get().clear, name="autodist-iterator", daemon=True).start()

    threading.Thread(target=empty_them, name="autodist-iterators", daemon=True).start()
    return lists

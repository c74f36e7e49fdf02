"""Turns an array of any dtype, text included, into arrays of the dtypes that messages carry, and back."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from autodist_ray.comm import wire


def encoded(array: np.ndarray) -> list[np.ndarray]:
    """The first names the dtype, unless messages carry that."""
    if array.dtype in wire.DTYPES:
        return [np.empty(0, np.uint8), array]
    name = np.frombuffer(array.dtype.name.encode(), np.uint8)
    if array.dtype == object:
        lengths = np.array(list(map(len, array.flat)), np.int64).reshape(array.shape)
        return [name, lengths, np.frombuffer(b"".join(array.flat), np.uint8)]
    return [name, np.ascontiguousarray(array[..., None]).view(np.uint8)]


def decoded(parts: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The arrays whose encodings follow each other in `parts`."""
    for name in parts:
        first = next(parts)
        if not name.size:
            yield first
        elif name.tobytes() == b"object":
            data, ends = next(parts).tobytes(), np.cumsum(first).tolist()
            texts = np.empty(len(ends), object)
            texts[:] = [data[start:end] for start, end in zip([0, *ends], ends)]
            yield texts.reshape(first.shape)
        else:
            yield first.view(name.tobytes().decode())[..., 0]

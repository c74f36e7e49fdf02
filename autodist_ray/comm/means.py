"""Weighted means of arrays, with the same bits wherever they are taken."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Sequence, Tuple

import numpy as np

if TYPE_CHECKING:
    import numpy.typing as npt

# So much of a sum stays in the processor's cache between its passes.
_BLOCK_BYTES = 256 << 10


class Counts(Tuple[float, ...]):
    """Weights that ask for a sum in place of a mean: nothing divides the result."""


def divisor(weights: Sequence[float]) -> float:
    return 1.0 if isinstance(weights, Counts) else sum(weights)


def total_of(terms: Sequence[np.ndarray]) -> np.ndarray:
    """In their dtype."""
    dtype = terms[0].dtype
    return np.asarray(np.sum(terms, axis=0, dtype=dtype if dtype.kind in "iub" else sum_dtype(dtype)), dtype)


def aligned_empty(shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
    """An array that TensorFlow can adopt without copying."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    out = aligned_empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    return np.concatenate(arrays, out=out)


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """Half-width floats are summed in float32."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def weighted_mean(arrays: Sequence[np.ndarray], weights: Sequence[float], out: np.ndarray) -> np.ndarray:
    """Sum in the order given, so that every host gets the same bits. A weight of 0 adds nothing."""
    rows = max(_BLOCK_BYTES * len(out) // out.nbytes, 1) if out.nbytes > _BLOCK_BYTES else 0
    if rows and rows < len(out):
        for start in range(0, len(out), rows):
            block = slice(start, start + rows)
            weighted_mean([array[block] for array in arrays], weights, out[block])
        return out
    terms = [(array, weight) for array, weight in zip(arrays, weights) if weight]
    total = divisor(weights)
    with np.errstate(all="ignore"):  # Loss scaling makes infinities on purpose.
        if len(terms) > 1 and all(weight == terms[0][1] for _, weight in terms):
            np.add(terms[0][0], terms[1][0], out=out, dtype=out.dtype)
            for array, _ in terms[2:]:
                np.add(out, array, out=out, dtype=out.dtype)
            if terms[0][1] != total:
                out *= terms[0][1] / total
        else:
            np.multiply(terms[0][0], terms[0][1] / total, out=out, dtype=out.dtype)
            for array, weight in terms[1:]:
                out += np.multiply(array, weight / total, dtype=out.dtype)
    return out


def mean_like(arrays: Sequence[np.ndarray], weights: Sequence[float], widened: bool = False) -> np.ndarray:
    """A new array of their shape, and of their dtype, or if `widened`, of the one that they are summed in."""
    mean = weighted_mean(arrays, weights, aligned_empty(arrays[0].shape, sum_dtype(arrays[0].dtype)))
    return mean if widened else mean.astype(arrays[0].dtype, copy=False)


def merged_rows(parts: Sequence[Sequence[np.ndarray]], weights: Sequence[float]) -> list[np.ndarray]:
    """The weighted mean of (row numbers, rows) pairs, with each row once, as in each of them."""
    terms = [(ids, rows, weight / divisor(weights)) for (ids, rows), weight in zip(parts, weights) if weight]
    all_ids, dtype = np.unique(np.concatenate([ids for ids, _, _ in terms])), terms[0][1].dtype
    out = np.zeros((len(all_ids), *terms[0][1].shape[1:]), sum_dtype(dtype))
    with np.errstate(all="ignore"):
        for ids, rows, share in terms:
            out[np.searchsorted(all_ids, ids)] += np.multiply(rows, share, dtype=out.dtype)
    return [all_ids, out.astype(dtype, copy=False)]


def rows_of_a_host(
    parts: Sequence[Sequence[np.ndarray]], weights: Sequence[float], keeps_repeats: bool
) -> list[np.ndarray]:
    """What one replica sends on for all of its host's, in their dtype."""
    if not keeps_repeats:
        return merged_rows(parts, weights)
    ids, rows = weighted_rows(parts, weights)
    return [ids, rows.astype(parts[0][1].dtype, copy=False)]


def weighted_rows(parts: Sequence[Sequence[np.ndarray]], weights: Sequence[float]) -> list[np.ndarray]:
    """Join (row numbers, rows) pairs, scaled so that summing repeated rows gives the weighted mean."""
    terms = [(ids, rows, weight / divisor(weights)) for (ids, rows), weight in zip(parts, weights) if weight]
    all_ids = aligned_join([ids for ids, _, _ in terms])
    out = aligned_empty((len(all_ids), *terms[0][1].shape[1:]), sum_dtype(terms[0][1].dtype))
    start = 0
    for ids, rows, share in terms:
        np.multiply(rows, share, out=out[start : start + len(ids)], dtype=out.dtype)
        start += len(ids)
    return [all_ids, out]

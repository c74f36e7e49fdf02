"""The first values of a `ShardedEmbedding`, of which any host can make any rows. NumPy alone."""

from typing import NamedTuple

import numpy as np

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.means import aligned_empty

# Each block of rows has a generator of its own. Changing this would change every seeded table.
_BLOCK_ROWS = 1024


class FirstRows(NamedTuple):
    """Each number is `offset + scale * draw`."""

    draw: str
    """One of "uniform" (from 0 to 1), "normal", "truncated_normal" (within 2), and "constant"."""
    offset: float
    scale: float
    seed: int
    width: int
    dtype: str

    def between(self, start: int, stop: int) -> np.ndarray:
        rows = aligned_empty((stop - start, self.width), numpy_dtype(self.dtype))
        for first in range(start - start % _BLOCK_ROWS, stop, _BLOCK_ROWS):
            low, high = max(first, start), min(first + _BLOCK_ROWS, stop)
            rows[low - start : high - start] = self._block(first // _BLOCK_ROWS)[low - first : high - first]
        return rows

    def at(self, ids: np.ndarray) -> np.ndarray:
        rows = np.empty((*ids.shape, self.width), numpy_dtype(self.dtype))
        blocks, places = np.divmod(ids, _BLOCK_ROWS)
        for number in np.unique(blocks):
            rows[blocks == number] = self._block(int(number))[places[blocks == number]]
        return rows

    def _block(self, number: int) -> np.ndarray:
        shape = _BLOCK_ROWS, self.width
        if self.draw == "constant":
            return np.full(shape, self.offset)
        # Unlike a `Generator`, it gives the same numbers in every version of NumPy.
        random = np.random.RandomState([self.seed % 2**32, self.seed // 2**32 % 2**32, number])
        drawn = random.random_sample(shape) if self.draw == "uniform" else random.standard_normal(shape)
        while self.draw == "truncated_normal" and (is_far := abs(drawn) > 2).any():
            drawn[is_far] = random.standard_normal(np.count_nonzero(is_far))
        return self.offset + self.scale * drawn

"""What each compressor of the strategy message does to a gradient, for the engine and the cost model alike."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

# bfloat16 has float32's range, so nothing overflows.
_HALVED = {"float32": "bfloat16", "float64": "float32"}


class Compression(NamedTuple):
    halves: bool = False
    feeds_back: bool = False
    """What halving loses is added to the next gradient."""
    rank: int = 0
    """If above 0, a matrix travels as a product of two with so many columns."""

    def matrix(self, shape: Sequence[int], dtype: str) -> tuple[int, int] | None:
        """The squarest matrix that a dense gradient folds into, or None if a low rank would not halve its bytes."""
        folds = [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))]
        if not (self.rank and folds and dtype in ("float32", "float64")):
            return None
        height, width = min(folds, key=sum)
        return (height, width) if 0 < 2 * self.rank * (height + width) <= height * width else None

    def wire_dtype(self, dtype: str, is_rows: bool) -> str:
        """Error feedback would need a residual as large as the table, so under it rows go whole."""
        return _HALVED.get(dtype, dtype) if self.halves and not (is_rows and self.feeds_back) else dtype

    def wire_fraction(self, dtype: str, is_rows: bool) -> float:
        """The bytes sent for each byte of the gradient."""
        return 1.0 if self.wire_dtype(dtype, is_rows) == dtype else 0.5


COMPRESSIONS = {
    "NoneCompressor": Compression(),
    "HorovodCompressor": Compression(halves=True),
    "HorovodCompressorEF": Compression(halves=True, feeds_back=True),
    "PowerSGDCompressor": Compression(rank=4),
}

"""What each compressor of the strategy message does to a gradient, for the engine and the cost model alike."""

from __future__ import annotations

from typing import NamedTuple

# bfloat16 has float32's range, so nothing overflows.
_HALVED = {"float32": "bfloat16", "float64": "float32"}


class Compression(NamedTuple):
    halves: bool = False
    feeds_back: bool = False
    """What is lost is added to the next gradient."""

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
}

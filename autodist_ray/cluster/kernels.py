"""Chooses TensorFlow's CPU kernels for a runner, before it loads TensorFlow.

TensorFlow turns oneDNN on only for processors that have instructions for neural networks. On those that have just AVX2,
as many cloud machines do, oneDNN's products and convolutions are faster too.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import AbstractSet, Mapping

SWITCH = "TF_ENABLE_ONEDNN_OPTS"
_TURN_IT_ON = frozenset("avx512_vnni avx512_bf16 avx_vnni amx_tile amx_int8 amx_bf16".split())


def processor_flags() -> set[str]:
    """Empty but on Linux for x86."""
    facts = Path("/proc/cpuinfo")
    found = re.search(r"(?m)^flags\s*:(.*)", facts.read_text()) if facts.exists() else None
    return set(found[1].split()) if found else set()


def wants_onednn(flags: AbstractSet[str], environment: Mapping[str, str], is_deterministic: bool) -> bool:
    """Whether to turn it on where TensorFlow would not. Under op determinism, the bits must be the script's own."""
    has_said = (
        SWITCH in environment or is_deterministic or environment.get("TF_DETERMINISTIC_OPS", "0") not in ("0", "false")
    )
    return "avx2" in flags and _TURN_IT_ON.isdisjoint(flags) and not has_said

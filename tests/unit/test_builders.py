"""Our builders against the recorded answers of AutoDist's own."""

import base64
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from autodist_ray import strategy as builders
from autodist_ray.errors import ConfigError
from autodist_ray.strategy import GraphItem, ResourceSpec, Strategy, VariableSpec
from autodist_ray.strategy.plan import compile_plan

with gzip.open(Path(__file__).parents[1] / "data" / "autodist_strategies.jsonl.gz", "rt") as lines:
    CASES = {int(case["case"][-3:]): case for case in map(json.loads, lines)}

# Where AutoDist is at fault: a variable with no gradient, a partitioner of the wrong rank,
# no SSH entry, a loopback host; and negative staleness, which it accepts.
# It also lacks PowerSGDCompressor, which case 474 asks for.
WE_ACCEPT = {387, 454, 388, 478, 479, 474}
WE_REFUSE = {476} | {n for n, case in CASES.items() if case["error"] and n not in WE_ACCEPT}


def build(case):
    np.random.seed(case["numpy_seed"] or 0)
    item = GraphItem(
        VariableSpec(v["name"], v["shape"], v["dtype"], v["sparse"]) for v in case["variables"] if v["trainable"]
    )
    spec = ResourceSpec.from_dict(case["resource_spec"])
    strategy = getattr(builders, case["builder"])(**case["kwargs"]).build(item, spec)
    compile_plan(strategy, item, spec)
    return strategy


@pytest.mark.parametrize("name", sorted({case["builder"] for case in CASES.values()}))
def test_same_message_as_autodist(name):
    cases = [case for n, case in CASES.items() if case["builder"] == name and n not in WE_ACCEPT | WE_REFUSE]
    assert len(cases) > 30
    for case in cases:
        recorded = Strategy.from_bytes(base64.b64decode(case["strategy_b64"]))
        assert build(case) == recorded, case["case"]


@pytest.mark.parametrize("number", sorted(WE_ACCEPT))
def test_builds_where_autodist_is_at_fault(number):
    names = [v["name"] for v in CASES[number]["variables"] if v["trainable"]]
    assert [node.var_name for node in build(CASES[number]).node_config] == names


@pytest.mark.parametrize("number", sorted(WE_REFUSE))
def test_refuses_bad_arguments(number):
    with pytest.raises(ConfigError, match=r"staleness|chunk_size|compressor|all_reduce_spec|chief"):
        build(CASES[number])


def test_strategies_need_neither_ray_nor_tensorflow():
    code = "import sys, autodist_ray.strategy; print('ray' in sys.modules, 'tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]

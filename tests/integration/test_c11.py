import pytest

from autodist_ray import strategy
from tests.cases import c11
from tests.support.layouts import BUILDERS, LAYOUTS
from tests.support.tiers import quick


@pytest.mark.parametrize("builder", [*BUILDERS, "Auto"])
@pytest.mark.parametrize("layout", quick(LAYOUTS, "2+1"))
def test_c11(shared_runners, layout, builder):
    results, weights = c11.main(getattr(strategy, builder)(), LAYOUTS[layout])
    for _, iterations, b in results.values():
        assert (iterations, b) == (c11.STEPS, pytest.approx(weights[-1], rel=1e-10))


@pytest.mark.parametrize("layout", ["2", "2+1"])
@pytest.mark.long
def test_c11_on_tensorflow_collectives(cluster, layout):
    results, _ = c11.main(strategy.AllReduce(chunk_size=2, all_reduce_spec="RING"), LAYOUTS[layout])
    assert len(results) == len(LAYOUTS[layout].replicas_per_host)

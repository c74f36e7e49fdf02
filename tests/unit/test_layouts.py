"""Where a step runs under `distribute()`, as a function of what has been measured."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray.driver.distribute.layouts import Hosted, extent_for
from autodist_ray.driver.distribute.workload import Workload
from autodist_ray.driver.startup import Extent
from autodist_ray.protocol.messages import Phase


def workload(steps=0, training_s=0.0, sending_s=0.0):
    made = Workload()
    made._steps, made._training_s = steps, training_s
    for _ in range(3):
        made.note_sending(sending_s / 3)
    return made


@pytest.mark.parametrize(
    ("is_provisional", "measured", "options", "expected"),
    [
        (True, workload(), {"may_leave": True}, None),
        (True, workload(100, 1.0), {}, None),
        (True, workload(100, 3.0), {}, Extent.BEST),
        (True, workload(100_000, 3.0), {}, None),
        (False, workload(100, 10.0, 4.0), {"may_leave": True}, Extent.DRIVER),
        (False, workload(100, 10.0, 4.0), {"may_leave": True, "hosts_decode": True}, None),
        (True, workload(100, 10.0, 4.0), {"may_leave": True}, Extent.BEST),
        (True, workload(100, 10.0, 20.0), {"may_leave": True}, Extent.DRIVER),
    ],
)
def test_training_moves_once_that_can_pay(is_provisional, measured, options, expected):
    assert extent_for(Phase.TRAIN, Hosted(True, is_provisional, True, measured), **options) is expected


seconds = st.sampled_from([0.0, 1e-9, 2.0, 1e6, math.inf])
workloads = st.builds(workload, st.sampled_from([0, 1, 10**9]), seconds, seconds)
hosteds = st.builds(Hosted, st.booleans(), st.booleans(), st.booleans(), workloads)


@given(st.sampled_from(Phase), st.none() | hosteds, st.booleans(), st.booleans(), st.booleans())
def test_a_step_gets_hosts_and_a_move_is_not_asked_for_twice(phase, hosted, is_small, may_leave, hosts_decode):
    extent = extent_for(phase, hosted, is_small, may_leave, hosts_decode)
    assert hosted or extent in (Extent.FIRST, Extent.BEST, Extent.ALL)
    assert extent is not Extent.DRIVER or (may_leave and phase is Phase.TRAIN)
    assert extent is not Extent.FIRST or (is_small and not hosted)
    if hosted:
        assert extent_for(phase, hosted._replace(is_provisional=False, can_take_more=False)) is None

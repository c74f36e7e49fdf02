"""Chooses where a step runs under `distribute()`: on the driver, on one host, on those that help, or on all. Pure.

It is asked before a step first runs, and again between chunks. Starting on other hosts takes seconds, so a step starts
where it can begin soonest, and moves only once it has run long enough to repay that. What the user has fixed is obeyed:
every extent then means the same hosts, and the driver is not offered.
"""

from __future__ import annotations

from typing import NamedTuple

from autodist_ray.driver.distribute.workload import Workload
from autodist_ray.driver.startup import Extent
from autodist_ray.protocol.messages import Phase

# The links hold a model up if they take this fraction of the time that its steps take.
_HELD_UP = 0.25


class Hosted(NamedTuple):
    """The program that has the step's variables now."""

    trains: bool
    is_provisional: bool
    """As in `Run`."""
    can_take_more: bool
    """Whether `Extent.ALL` would give it more hosts."""
    workload: Workload


def layout_for(
    phase: Phase, hosted: Hosted | None, is_small: bool = False, may_leave: bool = False, hosts_decode: bool = False
) -> Extent | None:
    """None if the step should stay where it is.

    A step `is_small` if it surely fits one host. It `may_leave` if the driver can take it with the same answer, and has
    not already proved slower. `hosts_decode` says that the hosts spare the driver the decoding of its batches.
    """
    if hosted is None:
        return Extent.FIRST if is_small else Extent.BEST if phase is Phase.TRAIN else Extent.ALL
    workload = hosted.workload
    if phase is not Phase.TRAIN:
        # Taking hosts back ends the runners, so a program that trains gives way only to one long prediction.
        is_long = (
            phase is Phase.PREDICT and workload.has_predicted_long if hosted.trains else workload.has_inferred_long
        )
        return Extent.ALL if is_long and hosted.can_take_more else None
    # Hosts that are untried, or that decode, may gain more than the links cost.
    if may_leave and workload.is_held_up(1 if hosts_decode or hosted.is_provisional else _HELD_UP):
        return Extent.DRIVER
    return Extent.BEST if hosted.is_provisional and workload.has_trained_long else None

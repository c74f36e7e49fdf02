"""Chooses the layout under `distribute()`: which functions share a plan, and on how many hosts. Pure.

`layout_for` is asked before a function first runs, and again before each of its chunks.

- **Functions that take turns** on the same variables, as a GAN's two do, share one plan. One that follows another for
  good, as in fine-tuning, takes the variables over, so that the first one's optimizer state can leave the hosts.
- **The extent** is the driver, one host, those that help, or all. Starting on other hosts takes seconds, so a function
  starts where it can begin soonest, and moves only once it has run long enough to repay that. What the user has fixed
  is obeyed: every extent then means the same hosts, and the driver is not offered.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import AbstractSet, Generic, NamedTuple, Protocol, Sequence, TypeVar

from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver.distribute.first_traces import FirstTrace
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.distribute.workload import Workload
from autodist_ray.driver.startup import Extent
from autodist_ray.payload.batches import SentBatch
from autodist_ray.protocol.messages import Phase

# The links hold a model up if they take this fraction of the time that its steps take.
_HELD_UP = 0.25
# A step with more bytes of tensors might not fit on one host, or take it seconds.
ONE_HOST_BYTES = 1 << 30
# Further functions are joined only once they come round again. A script may train a hundred layers one by one.
_MOST_JOINED_AT_SIGHT = 8


class Planned(Protocol):
    """What is read of a program. The sets hold the `id`s of variables."""

    @property
    def firsts(self) -> Sequence[FirstTrace]: ...

    @property
    def held(self) -> AbstractSet[int]: ...

    @property
    def trained(self) -> AbstractSet[int]: ...

    @property
    def only_on_hosts(self) -> AbstractSet[int]: ...


P = TypeVar("P", bound=Planned)


class Function(NamedTuple):
    """A trace that is about to run, on that batch."""

    tracing: Tracing
    whole: WholeStep
    batch: SentBatch
    in_loop: bool
    """Whether the script makes a call for each batch."""
    has_run: bool
    may_start_on_one: bool


class Hosted(NamedTuple):
    """The program that has the step's variables now."""

    trains: bool
    is_provisional: bool
    """As in `Run`."""
    can_take_more: bool
    """Whether `Extent.ALL` would give it more hosts."""
    workload: Workload


@dataclass(frozen=True)
class Loaded(Generic[P]):
    program: P
    hosted: Hosted
    can_join: bool
    """Whether a loop trains it, on the global batch."""


@dataclass(frozen=True)
class Layout(Generic[P]):
    """A new program."""

    firsts: Sequence[FirstTrace]
    """The functions that it is planned for."""
    extent: Extent
    replaced: Sequence[P]
    """The programs whose variables it takes over."""
    one_host_s: float | None = None
    """What its steps have taken on one host."""


def layout_for(function: Function, home: Loaded[P] | None, others: Sequence[Loaded[P]]) -> Layout[P] | None:
    """None if the function should run in its `home`, the program that it has been added to."""
    if home is None:
        return _for_a_newcomer(function, others)
    phase, program = function.tracing.phase, home.program
    if phase is Phase.TRAIN and function.in_loop and home.can_join:
        group = [home, *_sharers(program.held, program.trained, others, is_known=True)]
        if len(group) > 1 and _agree(_firsts_of(group)):
            return _planned(function, _firsts_of(group), _is_untimed(group), group)
    extent = extent_for(phase, home.hosted)
    if extent is None:
        return None
    if phase is Phase.TRAIN:
        return Layout(program.firsts, extent, [program], home.hosted.workload.step_s * len(program.firsts))
    return Layout([_first_trace(function)], extent, [] if home.hosted.trains else [program])


def extent_for(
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


def _for_a_newcomer(function: Function, others: Sequence[Loaded[P]]) -> Layout[P]:
    first, model = _first_trace(function), function.tracing.model
    trains, used = function.tracing.phase is Phase.TRAIN, set(map(id, function.whole.held))

    def is_outdated(other: Loaded[P]) -> bool:
        """As after `compile`."""
        is_of_model = model is not None and all(each.tracing.model is model for each in other.program.firsts)
        return is_of_model and (trains or not other.hosted.trains)

    def only_reads_these(other: Loaded[P]) -> bool:
        """A model that only infers, such as a teacher, is better off beside the function that trains with it."""
        return trains and not other.hosted.trains and used.issuperset(map(id, other.program.firsts[0].whole.held))

    replaced = [other for other in others if is_outdated(other) or only_reads_these(other)]
    optimized = _optimized_by([first])
    candidates = [other for other in others if trains and function.in_loop and other not in replaced]
    sharers = _sharers(used, optimized, candidates, function.has_run)
    theirs = _firsts_of(sharers)
    if not (sharers and _agree([*theirs, first])):
        return _planned(function, [first], True, replaced)
    looks_like_turns = optimized.isdisjoint(_optimized_by(theirs)) and len(theirs) < _MOST_JOINED_AT_SIGHT
    if function.has_run or looks_like_turns:
        return _planned(function, [*theirs, first], _is_untimed(sharers), [*replaced, *sharers])
    return _planned(function, [first], True, [*replaced, *sharers])


def _sharers(
    used: AbstractSet[int], trained: AbstractSet[int], others: Sequence[Loaded[P]], is_known: bool
) -> list[Loaded[P]]:
    """The programs of loops that would trade values with a function, which uses and trains those variables.

    Unless it `is_known` to come round, it does not count that a program once trained what the driver has since fetched.
    """

    def trades(program: P) -> bool:
        changed = program.trained if is_known else program.only_on_hosts
        return not (used.isdisjoint(changed) and trained.isdisjoint(program.held))

    return [other for other in others if other.can_join and other.hosted.trains and trades(other.program)]


def _planned(
    function: Function, firsts: Sequence[FirstTrace], is_untimed: bool, replaced: Sequence[Loaded[P]]
) -> Layout[P]:
    is_small = is_untimed and function.may_start_on_one and sum(first.nbytes for first in firsts) <= ONE_HOST_BYTES
    extent = extent_for(function.tracing.phase, None, is_small)
    assert extent is not None
    return Layout(firsts, extent, [each.program for each in replaced])


def _is_untimed(group: Sequence[Loaded[P]]) -> bool:
    """Steps that have already been timed on several hosts do not go back to one."""
    return all(each.hosted.is_provisional for each in group)


def _first_trace(function: Function) -> FirstTrace:
    return FirstTrace.of(function.tracing, function.whole, function.batch)


def _firsts_of(group: Sequence[Loaded[P]]) -> list[FirstTrace]:
    return [first for each in group for first in each.program.firsts]


def _optimized_by(firsts: Sequence[FirstTrace]) -> set[int]:
    return {id(raw(each)) for first in firsts for call in first.whole.step.calls for each in call.variables}


def _agree(firsts: Sequence[FirstTrace]) -> bool:
    return all(one.tracing.agrees_with(other.tracing) for one, other in itertools.combinations(firsts, 2))

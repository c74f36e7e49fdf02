"""The store of one `distribute()` block, which knows where each variable's newest value is.

Every program has a `Mirror`, which gives each of its variables a state. Several programs may hold one variable, and the
store sees to it that at most one of them has it in `HOSTS`. A program whose hosts may have newer values is *watched*:
from its first step until it is *settled*, which brings all of its variables up to date.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat import watching
from autodist_ray.driver import interrupts
from autodist_ray.driver.distribute.first_values import Inherited
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.hosting import State
from autodist_ray.driver.state.set_aside import SetAside
from autodist_ray.errors import CheckpointError

Inherit = Callable[[Collection[int]], Sequence[Inherited]]


@dataclass
class _Watch:
    undo: contextlib.ExitStack
    before: Mapping[int, tf.Tensor]
    """By `id`, the values to go back to if the hosts and the snapshot are both lost."""
    in_loop: bool


class Store:
    """Call `use` before a program's steps. A Keras call then `settle`s it; a loop's is watched until the block ends."""

    def __init__(self) -> None:
        self._watches: dict[Program, _Watch] = {}
        self._latest: Program | None = None
        self.on_fetch: Callable[[tf.Variable], None] | None = None
        """Told of each variable that has just taken the hosts' value."""

    @property
    def programs(self) -> list[Program]:
        """Those that are watched."""
        return list(self._watches)

    def in_loop(self, program: Program) -> bool:
        return program in self._watches and self._watches[program].in_loop

    def holder_of(self, weights: frozenset[int]) -> Program | None:
        """The watched program that has most of the variables with those `id`s, unless the script has changed them."""
        holders = [each for each in self._watches if each.is_alive and not weights.isdisjoint(each.readable)]
        holder = max(holders, key=lambda each: (len(weights & each.readable), each is self._latest), default=None)
        return None if holder is None or holder.mirror.has_changed_here(weights) else holder

    def use(self, program: Program, in_loop: bool) -> None:
        if program is not self._latest:
            for other in self.programs:
                # This program's failure could end the others. A loop cannot spare the time to fetch all at each turn.
                if other is not program:
                    _pull(other, program.held if self.in_loop(other) else None)
        if program not in self._watches:
            self._watch(program, {}, in_loop)
        self._watches[program].in_loop |= in_loop
        self._latest = program

    def pull(self, but_for: Collection[Program] = ()) -> None:
        """Bring every variable up to date."""
        for program in self.programs:
            if program not in but_for:
                _pull(program)

    def replace(self, programs: Sequence[Program], start: Callable[[Inherit], Program]) -> Program:
        """Start one that takes over those programs' values, from host to host. Then settle them.

        `start` calls what it is given with the `id`s of the variables that can come that way. If it fails, the values
        come to the driver.
        """
        inherited: dict[Program, Inherited] = {}

        def inherit(wanted: Collection[int]) -> list[Inherited]:
            # A program cannot tell that its value is old if the driver's is too, so the newest are claimed first.
            unclaimed = set(wanted).difference(*(program.only_on_hosts for program in programs))
            for program in programs:
                inherited[program] = _set_aside(program, wanted, unclaimed)
                unclaimed -= inherited[program].keys.keys()
            for program in programs:
                program.free_hosts()
            return list(inherited.values())

        for program in programs:
            if program not in self._watches:
                self._watch(program, {}, in_loop=False)
        # Other threads that use these variables wait until the new program is watched.
        with _unwatched(programs):
            try:
                new = start(inherit)
                with interrupts.deferred():
                    self._hand_over(inherited, new)
            finally:
                for program, each in inherited.items():
                    _take_back(program, each)
        return new

    def settle(self, programs: Iterable[Program], on_loss: Callable[[], None] = lambda: None) -> None:
        """Fetch their variables, and stop watching them. `on_loss` hears if they are not those of the last step."""
        with contextlib.ExitStack() as stack:
            for program in programs:
                if program in self._watches:
                    stack.callback(self._settle, program, on_loss)

    def _watch(self, program: Program, before: Mapping[int, tf.Tensor], in_loop: bool) -> None:
        values = {id(each): watching.unseen_value(each) for each in program.variables}
        watch = self._watches[program] = _Watch(contextlib.ExitStack(), {**values, **before}, in_loop)
        program.mirror.mark_maybe_dirty()
        program.mirror.on_fetch = self._fetched
        watch.undo.enter_context(program.mirror.watching())

    def _hand_over(self, inherited: Mapping[Program, Inherited], new: Program) -> None:
        if not inherited:
            return
        watches = [watch for program, watch in self._watches.items() if program in inherited]
        # The driver's values are now of different steps, so only those from before the oldest watch are a whole state.
        before = {key: value for watch in reversed(watches) for key, value in watch.before.items()}
        self._watch(new, before, any(watch.in_loop for watch in watches))
        for program, each in inherited.items():
            program.mirror.disown(each.keys[variable] for variable in each.newer if variable in new.held)

    def _settle(self, program: Program, on_loss: Callable[[], None]) -> None:
        watch, mirror = self._watches.pop(program), program.mirror
        self._latest = None if self._latest is program else self._latest
        with watch.undo:
            try:
                start, run = time.monotonic(), program.supervisor.run
                _pull(program)
                if program.supervisor.run is run:
                    program.workload.note_sending(time.monotonic() - start)
                if program.is_alive:
                    mirror.use_as_snapshot()
            finally:
                mirror.on_fetch = None
                if mirror.is_behind or program.supervisor.kept:
                    on_loss()
                if mirror.is_behind:
                    logger.warning("The hosts' weights are lost, so the model has those from before this call.")
                    mirror.give_up(watch.before)

    def _fetched(self, variable: tf.Variable) -> None:
        if self.on_fetch:
            self.on_fetch(variable)


@contextlib.contextmanager
def _unwatched(programs: Sequence[Program]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for program in programs:
            stack.enter_context(program.mirror.unwatched())
        yield


def _set_aside(program: Program, wanted: Collection[int], unclaimed: Collection[int]) -> Inherited:
    """The `wanted` values that only it has, and the `unclaimed` that the driver has too. The rest are fetched."""
    newer = {key: each for key, each in program.mirror.only_on_hosts().items() if id(each) in wanted}
    # Sharded tables may be larger than the object store, and the driver can send them a block at a time.
    has_tables = bool(program.supervisor.run.description.step.sharded)
    variables = {**newer, **({} if has_tables else program.mirror.unchanged(unclaimed))}
    values = program.supervisor.guarded(lambda run: SetAside(run, variables))
    program.mirror.pull(but_for=values.entries)
    keys = {id(variables[key]): key for key in values.entries}
    return Inherited(values, keys, {variable for variable, key in keys.items() if key in newer})


def _take_back(program: Program, inherited: Inherited) -> None:
    """What no new program has taken. If its host has died since, the old program goes back to its snapshot for it."""
    with contextlib.suppress(CheckpointError), interrupts.deferred():
        program.mirror.receive(inherited.values.fetch(program.mirror.only_on_hosts()))


def _pull(program: Program, among: Collection[int] | None = None) -> None:
    if program.supervisor.state is not State.ENDED or program.supervisor.kept:
        program.mirror.pull(among)

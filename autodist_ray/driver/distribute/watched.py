"""The programs whose hosts may hold newer values than the driver, and whose variables are therefore watched."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Callable, Collection, Iterable, Mapping

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.hosting import State


@dataclass
class _Watch:
    undo: contextlib.ExitStack
    before: Mapping[str, tf.Tensor]
    in_loop: bool = False


class Watched:
    """Call `use` before a program's steps. A Keras call then `settle`s it; a loop's lasts until the block ends.

    A variable's newest value is with at most one of them.
    """

    def __init__(self) -> None:
        self._watches: dict[Program, _Watch] = {}
        self.latest: Program | None = None
        self.on_fetch: Callable[[tf.Variable], None] | None = None
        """Told of each variable that has just taken the hosts' value."""

    @property
    def programs(self) -> list[Program]:
        return list(self._watches)

    def in_loop(self, program: Program) -> bool:
        return program in self._watches and self._watches[program].in_loop

    def use(self, program: Program, in_loop: bool) -> None:
        if program is not self.latest:
            for other in self.programs:
                # This program's failure could end the others. A loop cannot spare the time to fetch all at each turn.
                if other is not program:
                    _pull(other, program.held if self.in_loop(other) else None)
        if program not in self._watches:
            mirror = program.mirror
            self._watches[program] = watch = _Watch(contextlib.ExitStack(), mirror.values())
            mirror.suspect_all()
            mirror.on_fetch = self._fetched
            watch.undo.enter_context(mirror.watching())
        self._watches[program].in_loop |= in_loop
        self.latest = program

    def pull(self) -> None:
        """Bring every variable up to date."""
        for program in self.programs:
            _pull(program)

    def settle(self, programs: Iterable[Program], on_loss: Callable[[], None] = lambda: None) -> None:
        """Fetch their variables, and stop watching them. `on_loss` hears if they are not those of the last step."""
        with contextlib.ExitStack() as stack:
            for program in programs:
                if program in self._watches:
                    stack.callback(self._settle, program, on_loss)

    def _settle(self, program: Program, on_loss: Callable[[], None]) -> None:
        watch, mirror = self._watches.pop(program), program.mirror
        self.latest = None if self.latest is program else self.latest
        with watch.undo:
            try:
                start, run = time.monotonic(), program.supervisor.run
                _pull(program)
                if program.supervisor.run is run:
                    program.workload.note_sending(time.monotonic() - start)
                if program.is_alive:
                    mirror.rest()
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


def _pull(program: Program, among: Collection[int] | None = None) -> None:
    if program.supervisor.state is not State.ENDED or program.supervisor.kept:
        program.mirror.pull(among)

"""The session of one `distribute()` block: the variables that are on its hosts, and the functions that use them.

A variable goes to the hosts when a function first uses it. Variables that are used together form a *program*, which has
one plan. A function is added to the program that holds its variables. If the plan cannot serve it, as when it trains
variables that had no gradient before, a new program takes them over on the hosts. `layouts.py` decides that, and the
`Store` knows where each value is newest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
import threading
import weakref
from collections import defaultdict
from typing import Callable, Sequence, TypeVar

import keras

from autodist_ray.cluster import placement
from autodist_ray.cluster.team import Team
from autodist_ray.compat import tf_internals, watching
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.driver.distribute.block_hosts import BlockHosts
from autodist_ray.driver.distribute.detour import Detour
from autodist_ray.driver.distribute.input.epoch_iterator import Pace
from autodist_ray.driver.distribute.layouts import Function, Hosted, Layout, Loaded, extent_for, layout_for
from autodist_ray.driver.distribute.notices import Notices
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep, takes_turns
from autodist_ray.driver.distribute.replay import needs_replay
from autodist_ray.driver.distribute.store import Store
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.distribute.verifying import Verifier
from autodist_ray.driver.hosting import State
from autodist_ray.driver.monitoring.tally import Spent
from autodist_ray.driver.report.explain import Explanation
from autodist_ray.driver.startup import Extent, Run
from autodist_ray.errors import TrainingError, UnsupportedError
from autodist_ray.payload.batches import SentBatch
from autodist_ray.payload.decoded import Unfinished
from autodist_ray.protocol.messages import InferenceOptions, Outcome, Phase

T = TypeVar("T")
# So many stay loaded whatever their size, and more while all together are small.
_LEAST_KEPT, _MOST_KEPT, _SMALL_BYTES = 3, 12, 256 << 20
# One host may have to read them all until others are taken, each with a shuffle buffer of its own.
_MOST_FIRST_READERS = 4


class Session:
    """With a `verifier`, the first steps of each function are also taken on the driver.

    If it `is_strict`, what would train on the driver raises. If it `explains`, it prints each new plan.
    """

    def __init__(
        self, hosts: BlockHosts, verifier: Verifier | None = None, is_strict: bool = False, explains: bool = False
    ) -> None:
        self.hosts, self.verifier, self.tally = hosts, verifier, hosts.tally
        self._explains = explains
        self._explained_runs: weakref.WeakSet[Team] = weakref.WeakSet()
        self.in_use = threading.RLock()
        """Held for the length of a call."""
        self._starting = threading.RLock()
        """Held while one program replaces others."""
        self.notices = Notices(is_strict)
        self.store = Store()
        self._thread: int | None = None
        """The one that has run a step last."""
        self.seeding = tf_internals.seeding()
        """When the block was entered."""
        self.has_been_used = False
        self._explained: Callable[[], Explanation] | None = None
        self.programs: list[Program] = []
        """The one that was used last comes first."""
        self._has_run: weakref.WeakSet[WholeStep] = weakref.WeakSet()
        self._paces: weakref.WeakKeyDictionary[keras.Model, dict[Phase, Pace]] = weakref.WeakKeyDictionary()
        self._detours: weakref.WeakKeyDictionary[keras.Model, Detour] = weakref.WeakKeyDictionary()

    def connect(self) -> None:
        """Before each call."""
        self.hosts.connect()
        if not self.store.programs:
            self.hosts.pool.drop_if_broken()

    def pace(self, model: keras.Model, phase: Phase) -> Pace:
        return self._paces.setdefault(model, defaultdict(Pace))[phase]

    def settings(self, tracing: Tracing) -> TraceSettings:
        """Call it just before tracing, in which time the hosts can load TensorFlow."""
        hosts = self.hosts
        hosts.preload(only_first=self.verifier is None)
        # A function's own trace has bound its summaries to a writer.
        takes_summaries = tracing.model is not None and watching.summary_writer() is not None
        return TraceSettings(hosts.on_gpus, hosts.is_local, bool(tracing.jit_compile(hosts.on_gpus)), takes_summaries)

    def step_for(
        self, tracing: Tracing, whole: WholeStep, batch: SentBatch, in_loop: bool
    ) -> tuple[Program, RemoteStep] | None:
        """A step goes where its variables already are, if it can. None if it must be traced again for other devices.

        It is `in_loop` if the script makes a call for each batch.
        """
        how = self._options(tracing, whole, in_loop)
        program = self._home_of(whole, how) or self._taker_of(tracing, whole, how)
        function = Function(tracing, whole, batch, in_loop, whole in self._has_run, self.verifier is None)
        others = [self._facts_of(other) for other in self.programs if other is not program]
        if layout := layout_for(function, self._facts_of(program) if program else None, others):
            with self._starting, self.tally.timing(Spent.UPKEEP, "starting"):
                program = self._start(layout, batch)
            if self.hosts.on_gpus != whole.settings.on_gpus:
                return None
        assert program is not None
        step = program.step_with(whole, how) or program.offer(tracing, whole, how)
        if step is None:
            raise UnsupportedError(f"The {tracing.phase.value} step of {tracing.name} cannot run on the hosts.")
        self._explained = program.explain if program.trains else self._explained
        self.programs = [program, *(other for other in self.programs if other is not program)]
        self._thread = threading.get_ident()
        self._has_run.add(whole)
        self.store.use(program, in_loop)
        return program, step

    def readers(self) -> int:
        """How many hosts a pass of dealt files is meant for."""
        runs = [program.supervisor.run for program in self.programs if not program.supervisor.run.is_provisional]
        if runs:
            return max(sum(map(bool, run.team.ranks)) for run in runs)
        if self.hosts.pool.team and not self.hosts.pool.can_narrow:
            return len(self.hosts.pool.team.hosts)
        return min(len(placement.nodes_in_reach()), _MOST_FIRST_READERS)

    def ask(self, question: Callable[[Run], T]) -> T | None:
        """Of any program's hosts, from any thread, while steps may be running. None if there are no hosts."""
        with self._starting:
            programs = list(self.programs)
        for program in programs:
            if program.is_alive:
                # It holds no lock, so the runners may end at any point. The second try waits for their recovery.
                with contextlib.suppress(Exception):
                    return question(program.supervisor.run)
            with program.supervisor.lock:
                if program.is_alive:
                    return program.supervisor.guarded(question)
        with self._starting:
            has_changed = programs != self.programs
        return self.ask(question) if has_changed else None

    def is_free_for_this_thread(self) -> bool:
        """For a function that only evaluates. A thread that reads data must not take the hosts from one that trains."""
        return self._thread in (None, threading.get_ident())

    def holder_of(self, weights: frozenset[int]) -> Program | None:
        """The program beside which a function that only evaluates can use the variables with those `id`s."""
        return self.store.holder_of(weights) if self.is_free_for_this_thread() else None

    def step_beside(self, program: Program, tracing: Tracing, whole: WholeStep) -> tuple[Program, RemoteStep] | None:
        """As `step_for`, for such a function. None if that program cannot run it."""
        how = self._options(tracing, whole, in_loop=True)
        step = program.step_with(whole, how) or program.offer(tracing, whole, how)
        if step is None:
            return None
        self.store.use(program, in_loop=False)
        return program, step

    def detour_for(self, model: keras.Model, whole: WholeStep, batch: SentBatch) -> Detour | None:
        """If a Keras call's steps are faster on the driver, or are now to be tried there."""
        if not self.hosts.follows_timing or self.verifier or self.notices.is_strict:
            return None
        detour, home = self._detours.setdefault(model, Detour()), self._home_of(whole, None)
        if not detour.is_on:
            hosted = self._hosted(home) if home else None
            hosts_decode = isinstance(batch, Unfinished)
            extent = extent_for(Phase.TRAIN, hosted, may_leave=not detour.has_lost, hosts_decode=hosts_decode)
            if extent is not Extent.DRIVER:
                return None
        # This goes through the whole step, so it is asked last.
        if needs_replay(whole):
            return None
        if home and not detour.is_on:
            detour.begin(home.workload.whole_step_s)
            self.store.pull()
        elif home and detour.verdict:
            self.hosts.announce_driver(model.name, detour.verdict)
            self._keep([program for program in self.programs if program is not home])
            self.hosts.free_if_unused()
        return detour

    def is_verifying(self, tracing: Tracing) -> bool:
        """Then `run` takes one batch at a time."""
        return self.verifier is not None and self.verifier.wants(tracing)

    def run(self, tracing: Tracing, program: Program, batches: Batches, first: int = 0) -> Outcome:
        if self._explains and program.trains and program.supervisor.run.team not in self._explained_runs:
            self._explained_runs.add(program.supervisor.run.team)
            print(program.explain(), file=sys.stderr, flush=True)
        if self.verifier and self.is_verifying(tracing):
            return self.verifier.run(tracing, program, batches, first)
        return program.run(batches, first)

    def leave_to_driver(self) -> None:
        """For a step that stays there, whose data may need the CPUs."""
        self.store.pull()
        self.hosts.free_if_unused()

    def explain(self) -> Explanation:
        """Of the model that trained last."""
        return self._explained() if self._explained else Explanation("No model has trained on the cluster yet.")

    def close(self) -> None:
        """Brings every variable up to date, and frees the hosts. A later call takes them again."""
        try:
            self._keep([])
        finally:
            self.hosts.close()

    def _options(self, tracing: Tracing, whole: WholeStep, in_loop: bool) -> InferenceOptions | None:
        if tracing.phase is Phase.TRAIN:
            return None
        predicts = tracing.phase is Phase.PREDICT
        return InferenceOptions(predicts, in_loop or not (predicts and takes_turns(whole)), whole.settings.is_compiled)

    def _alive(self) -> list[Program]:
        return [program for program in self.programs if program.is_alive]

    def _home_of(self, whole: WholeStep, how: InferenceOptions | None) -> Program | None:
        homes = [program for program in self._alive() if program.step_with(whole, how)]
        return min(homes, key=lambda program: self._is_outgrown(program, how), default=None)

    def _taker_of(self, tracing: Tracing, whole: WholeStep, how: InferenceOptions | None) -> Program | None:
        """The program to which the function has now been added, if the plan of one can serve it."""
        suitable = (program for program in self._alive() if not self._is_outgrown(program, how))
        return next((program for program in suitable if program.offer(tracing, whole, how)), None)

    def _is_outgrown(self, program: Program, how: InferenceOptions | None) -> bool:
        return extent_for(_phase_of(how), self._hosted(program)) is not None

    def _hosted(self, program: Program) -> Hosted:
        run = program.supervisor.run
        return Hosted(program.trains, run.is_provisional, self.hosts.has_more_than(run), program.workload)

    def _facts_of(self, program: Program) -> Loaded[Program]:
        can_join = self.store.in_loop(program) and program.is_alive and program.supervisor.run.is_global
        return Loaded(program, self._hosted(program), can_join)

    def _start(self, layout: Layout[Program], batch: SentBatch) -> Program:
        donors = [program for program in layout.replaced if program.is_alive]
        # Taking other hosts ends the runners, and with them every other program.
        self.store.pull(but_for=donors)
        kept = _leaving_room([program for program in self._alive() if program not in donors])
        self._keep([*donors, *kept])
        trains = layout.firsts[0].tracing.phase is Phase.TRAIN
        start = self.hosts.starter(trains, layout.extent, batch, layout.one_host_s)
        try:
            program = self.store.replace(donors, functools.partial(Program, layout.firsts, self.hosts.on_gpus, start))
            self.programs = [program, *self.programs]
            self.has_been_used = True
            return program
        except TrainingError as error:
            # The values may have gone with a host. A donor that has a snapshot brings them to the driver instead.
            is_lost = any(each.supervisor.state is State.ENDED and each.mirror.is_behind for each in donors)
            if is_lost or not (error.is_loss and donors):
                raise
        finally:
            self._keep([each for each in self.programs if each not in donors])
        return self._start(dataclasses.replace(layout, replaced=[]), batch)

    def _keep(self, kept: list[Program]) -> None:
        dropped = [program for program in self.programs if program not in kept]
        try:
            self.store.settle(dropped)
        finally:
            self.programs = kept
            for program in dropped:
                program.close()


def _phase_of(how: InferenceOptions | None) -> Phase:
    return Phase.TRAIN if how is None else Phase.PREDICT if how.predicts else Phase.TEST


def _leaving_room(programs: Sequence[Program]) -> list[Program]:
    """Those that stay beside a new one."""
    totals = itertools.accumulate(program.nbytes for program in programs)
    small = sum(total <= _SMALL_BYTES for total in totals)
    return list(programs[: min(max(small, _LEAST_KEPT - 1), _MOST_KEPT - 1)])

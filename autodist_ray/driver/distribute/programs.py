"""A cache of the models that are loaded on the hosts of one `distribute()` block, and which of them gets a step."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import defaultdict
from typing import Callable, Sequence

import keras

from autodist_ray.compat import tf_internals, watching
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.driver.distribute.block_hosts import BlockHosts
from autodist_ray.driver.distribute.detour import Detour
from autodist_ray.driver.distribute.epoch_iterator import Pace
from autodist_ray.driver.distribute.first_traces import FirstTrace
from autodist_ray.driver.distribute.layouts import Hosted, layout_for
from autodist_ray.driver.distribute.notices import Notices
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep, takes_turns
from autodist_ray.driver.distribute.replay import needs_replay
from autodist_ray.driver.distribute.store import Store
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.distribute.verifying import Verifier
from autodist_ray.driver.hosting import State
from autodist_ray.driver.report.explain import Explanation
from autodist_ray.driver.startup import Extent
from autodist_ray.errors import TrainingError, UnsupportedError
from autodist_ray.payload.batches import SentBatch
from autodist_ray.payload.decoded import EncodedRows
from autodist_ray.protocol.messages import InferenceOptions, Outcome, Phase

# So many stay loaded whatever their size, and more while all together are small.
_LEAST_KEPT, _MOST_KEPT, _SMALL_BYTES = 3, 12, 256 << 20
# A step with more bytes of tensors might not fit on one host, or take it seconds.
ONE_HOST_BYTES = 1 << 30
_MOST_JOINED = 8


class Programs:
    """The programs of one block. With a `verifier`, the first steps of each are also taken on the driver."""

    def __init__(self, hosts: BlockHosts, verifier: Verifier | None = None) -> None:
        self.hosts, self.verifier = hosts, verifier
        self.in_use = threading.RLock()
        """Held for the length of a call."""
        self.notices = Notices()
        self.store = Store()
        self._thread: int | None = None
        """The one that has run a step last."""
        self.seeding = tf_internals.seeding()
        """When the block was entered."""
        self.has_been_used = False
        self._explained: Callable[[], Explanation] | None = None
        self._programs: list[Program] = []
        """The one that was used last comes first."""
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
        program = self._home_of(whole, how)
        if program is None or self._is_outgrown(program, how) or (in_loop and self._rivals_of(program, how)):
            program = self._find_home(FirstTrace.of(tracing, whole, batch), batch, how, in_loop)
            if self.hosts.on_gpus != whole.settings.on_gpus:
                return None
        step = program.step_with(whole, how) or program.offer(tracing, whole, how)
        if step is None:
            raise UnsupportedError(f"The {tracing.phase.value} step of {tracing.name} cannot run on the hosts.")
        self._explained = program.explain if program.trains else self._explained
        self._programs = [program, *(other for other in self._programs if other is not program)]
        self._thread = threading.get_ident()
        self.store.use(program, in_loop)
        return program, step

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
        if not self.hosts.follows_timing or self.verifier:
            return None
        detour, home = self._detours.setdefault(model, Detour()), self._home_of(whole, None)
        if not detour.is_on:
            hosted = self._hosted(home) if home else None
            hosts_decode = isinstance(batch, EncodedRows)
            extent = layout_for(Phase.TRAIN, hosted, may_leave=not detour.has_lost, hosts_decode=hosts_decode)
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
            self._keep([program for program in self._programs if program is not home])
            self.hosts.free_if_unused()
        return detour

    def is_verifying(self, tracing: Tracing) -> bool:
        """Then `run` takes one batch at a time."""
        return self.verifier is not None and self.verifier.wants(tracing)

    def run(self, tracing: Tracing, program: Program, batches: Batches, first: int = 0) -> Outcome:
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
        return [program for program in self._programs if program.is_alive]

    def _home_of(self, whole: WholeStep, how: InferenceOptions | None) -> Program | None:
        homes = [program for program in self._alive() if program.step_with(whole, how)]
        return min(homes, key=lambda program: self._is_outgrown(program, how), default=None)

    def _is_outgrown(self, program: Program, how: InferenceOptions | None) -> bool:
        return layout_for(_phase_of(how), self._hosted(program)) is not None

    def _hosted(self, program: Program) -> Hosted:
        run = program.supervisor.run
        return Hosted(program.trains, run.is_provisional, self.hosts.has_more_than(run), program.workload)

    def _rivals_of(self, program: Program, how: InferenceOptions | None) -> list[Program]:
        """When a loop comes back to this program: those that it would trade weights with at every turn."""
        trainers = [each for each in self._programs if each.trains]
        if how or trainers[0] is program or not self._can_join(program):
            return []
        rivals = [each for each in trainers if each is not program and self._can_join(each)]
        rivals = [each for each in rivals if _changes(each, program.held) or _changes(program, each.held)]
        return rivals if _fit_in_one_plan(_firsts_of([program, *rivals])) else []

    def _partners_of(self, first: FirstTrace) -> list[Program]:
        """For a loop's new training step: the programs whose newest values it uses, or whose variables it trains.

        Such steps take turns, as a GAN's two do. But two that train the same variable more often come one after the
        other, as in fine-tuning, so those are joined only if the first comes round again.
        """
        used, trained = set(map(id, first.whole.held)), _optimized_by([first])

        def is_partner(program: Program) -> bool:
            newer = map(id, program.mirror.only_on_hosts().values())
            return not (used.isdisjoint(newer) and trained.isdisjoint(program.held))

        partners = [each for each in self._alive() if each.trains and self._can_join(each) and is_partner(each)]
        firsts = _firsts_of(partners)
        return partners if trained.isdisjoint(_optimized_by(firsts)) and _fit_in_one_plan([*firsts, first]) else []

    def _can_join(self, program: Program) -> bool:
        return self.store.in_loop(program) and program.supervisor.run.is_global

    def _find_home(self, first: FirstTrace, batch: SentBatch, how: InferenceOptions | None, in_loop: bool) -> Program:
        home = self._home_of(first.whole, how)
        if home is None:
            for program in self._alive():
                if not self._is_outgrown(program, how) and program.offer(first.tracing, first.whole, how):
                    return program
            replaced = self._replaced_by(first)
            partners = self._partners_of(first) if in_loop and how is None and not replaced else []
            if partners:
                return self._join(partners, [first], batch)
            return self._start([first], batch, self._extent_for([first]), replaced)
        rivals = self._rivals_of(home, how) if in_loop else []
        if rivals:
            return self._join([home, *rivals], [], batch)
        extent = layout_for(_phase_of(how), self._hosted(home))
        if extent is None:
            return home
        if how:
            return self._start([first], batch, extent, [] if home.trains else [home])
        return self._start(home.firsts, batch, extent, [home], home.workload.step_s * len(home.firsts))

    def _join(self, programs: Sequence[Program], others: Sequence[FirstTrace], batch: SentBatch) -> Program:
        firsts = [*_firsts_of(programs), *others]
        is_provisional = all(each.supervisor.run.is_provisional for each in programs)
        return self._start(firsts, batch, self._extent_for(firsts, is_provisional), programs)

    def _extent_for(self, firsts: Sequence[FirstTrace], is_untimed: bool = True) -> Extent:
        """For a new program. Steps that have already been timed on several hosts do not go back to one."""
        is_small = is_untimed and self.verifier is None and sum(first.nbytes for first in firsts) <= ONE_HOST_BYTES
        extent = layout_for(firsts[0].tracing.phase, None, is_small)
        assert extent is not None
        return extent

    def _replaced_by(self, first: FirstTrace) -> list[Program]:
        model, trains = first.tracing.model, first.tracing.phase is Phase.TRAIN
        is_of_model = lambda old: model is not None and all(each.tracing.model is model for each in old.firsts)
        return [old for old in self._programs if is_of_model(old) and (trains or not old.trains)]

    def _start(
        self,
        firsts: Sequence[FirstTrace],
        batch: SentBatch,
        extent: Extent,
        replaced: Sequence[Program],
        one_host_s: float | None = None,
    ) -> Program:
        trains = firsts[0].tracing.phase is Phase.TRAIN
        donors = [each for each in replaced if trains and each.is_alive and each in self.store.programs]
        # Taking other hosts ends the runners, and with them every other program.
        self.store.pull(but_for=donors)
        kept = _leaving_room([program for program in self._alive() if program not in replaced])
        self._keep([*donors, *kept])
        start = self.hosts.starter(trains, extent, batch, one_host_s)
        program = None
        try:
            program = self.store.replace(donors, functools.partial(Program, firsts, self.hosts.on_gpus, start))
            self._programs, self.has_been_used = [program, *self._programs], True
        except TrainingError as error:
            # The values may have gone with a host. A donor that has a snapshot brings them to the driver instead.
            if not (error.is_loss and donors) or any(each.supervisor.state is State.ENDED for each in donors):
                raise
        finally:
            self._keep([each for each in self._programs if each not in donors])
        if program is None:
            return self._start(firsts, batch, extent, [], one_host_s)
        if trains:
            # A model that only infers is better off beside the weights that it reads.
            self._keep([each for each in self._programs if each.trains or not _fits_in(each, program)])
        return program

    def _keep(self, kept: list[Program]) -> None:
        dropped = [program for program in self._programs if program not in kept]
        try:
            self.store.settle(dropped)
        finally:
            self._programs = kept
            for program in dropped:
                program.close()


def _changes(program: Program, variables: set[int]) -> bool:
    return not variables.isdisjoint(map(id, program.trained))


def _fits_in(program: Program, other: Program) -> bool:
    return other.held.issuperset(map(id, program.firsts[0].whole.held))


def _phase_of(how: InferenceOptions | None) -> Phase:
    return Phase.TRAIN if how is None else Phase.PREDICT if how.predicts else Phase.TEST


def _firsts_of(programs: Sequence[Program]) -> list[FirstTrace]:
    return [first for program in programs for first in program.firsts]


def _optimized_by(firsts: Sequence[FirstTrace]) -> set[int]:
    return {id(raw(each)) for first in firsts for call in first.whole.step.calls for each in call.variables}


def _fit_in_one_plan(firsts: Sequence[FirstTrace]) -> bool:
    pairs = itertools.combinations(firsts, 2)
    return len(firsts) <= _MOST_JOINED and all(one.tracing.agrees_with(other.tracing) for one, other in pairs)


def _leaving_room(programs: Sequence[Program]) -> list[Program]:
    """Those that stay beside a new one."""
    totals = itertools.accumulate(program.nbytes for program in programs)
    small = sum(total <= _SMALL_BYTES for total in totals)
    return list(programs[: min(max(small, _LEAST_KEPT - 1), _MOST_KEPT - 1)])

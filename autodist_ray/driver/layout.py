"""Starts a run on as many hosts as make it faster, where that is left open, and says what it took."""

from __future__ import annotations

import dataclasses
import math
from typing import Mapping

from autodist_ray.cluster.config import ScalingConfig
from autodist_ray.cluster.hosts import Wanted, layout_of
from autodist_ray.cluster.placement import Patience, Placement
from autodist_ray.cluster.pool import Pool
from autodist_ray.cluster.team import Team
from autodist_ray.driver import startup
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.forecast import Forecast, fewest
from autodist_ray.driver.startup import Extent, Run, Setup, Survey
from autodist_ray.strategy.auto import Auto, is_measured
from autodist_ray.strategy.message import Strategy

# Each of these costs seconds, so it takes the prospect of this speed-up: timing the whole batch on one host, and
# taking freed hosts back.
_WORTH_A_TRIAL, _WORTH_WIDENING = 1.25, 1.2
# A shorter step has a small graph, so its trial is quick.
_SHORT_S = 0.02
# A shorter step gains too little from threads to start a runner again for them.
_THREADS_FROM_S = 0.005


def is_open(request: Wanted, builder: Builder) -> bool:
    """Whether the number of hosts is `Auto`'s to choose."""
    return isinstance(builder, Auto) and is_measured(builder) and not _names_hosts(request)


def start(request: Wanted, setup: Setup, strategy: Strategy | None, patience: Patience) -> Run:
    pool = setup.pool
    if pool and pool.team and setup.job.settings.is_deterministic and startup.has_chosen_kernels(pool.team):
        pool.team.renew_runners()
    if pool and pool.can_narrow:
        extent = Extent.ALL if setup.job.settings.is_deterministic else setup.extent
        if extent is Extent.FIRST:
            return _start_on_first(request, setup, pool, patience)
        if pool.has_passed_over_hosts:
            _start_over(setup, pool)
        if extent is Extent.BEST:
            try:
                return _start_on_best(request, setup, pool, patience)
            except BaseException:
                pool.close()
                raise
        if pool.team and len(pool.team.hosts) < len(setup.remembered.hosts):
            _start_over(setup, pool)
    run = startup.start(setup.reserve(request, patience), setup, strategy)
    run.layout = in_a_line(run.team, why_all(request))
    return run


def in_a_line(team: Team, why: str) -> str:
    return f"Running {layout_of(team.hosts)}, with {team.threads} thread{'s' * (team.threads > 1)} in all: {why}."


def why_all(request: Wanted) -> str:
    return "the hosts that were asked for" if _names_hosts(request) else "every host that has room"


def _names_hosts(request: Wanted) -> bool:
    if not isinstance(request, ScalingConfig):
        return True
    return bool(request.num_hosts or request.min_hosts) or isinstance(request.replicas_per_host, tuple)


def _start_on_first(request: Wanted, setup: Setup, pool: Pool, patience: Patience) -> Run:
    run = startup.start(pool.reserve_first(request, patience), dataclasses.replace(setup, auto=None), None)
    run.layout = in_a_line(run.team, "one host starts soonest, and others are tried if the steps add up to seconds")
    run.reasons, run.is_provisional = [run.layout], True
    return run


def _start_on_best(request: Wanted, setup: Setup, pool: Pool, patience: Patience) -> Run:
    placement, remembered = setup.reserve(request, patience), setup.remembered
    held = len(placement.hosts)
    surveys = {held: _survey(placement, setup)}
    if (measured := surveys[held].measurements) and not measured.fits_whole and held == len(remembered.hosts):
        run = startup.make_ready(surveys[held], setup)
        run.layout = in_a_line(run.team, "every host that has room, since no one of them can hold the model")
        return run
    seconds = _forecast(setup, surveys).up_to(len(remembered.hosts))
    gain = seconds[held] / min(each for count, each in seconds.items() if count >= held)
    if gain > _WORTH_WIDENING * remembered.vain_gain:
        _start_over(setup, pool)
        run = _start_on_best(request, setup, pool, patience)
        if len(run.team.hosts) <= held and gain < math.inf:
            remembered.vain_gain = gain
        return run
    count = fewest({count: each for count, each in seconds.items() if count <= held})
    worth = _WORTH_A_TRIAL if seconds[count] > _SHORT_S else 1
    if count > 1 and setup.one_host_s is None and seconds[count] > worth * _forecast(setup, surveys).at_best_on_one():
        surveys[1] = _survey(placement.first(1), setup)
        seconds = _forecast(setup, surveys).up_to(held)
        count = fewest(seconds)
    runs_on_all = _is_timed(surveys[held])
    chosen = surveys.pop(count, None)
    for other in surveys.values():
        other.team.leave()
    is_alone = all(chosen and team is chosen.team for team in pool.in_use)
    hosts = tuple(placement.hosts[:count])
    wants_threads = setup.one_host_s is not None or seconds[count] >= _THREADS_FROM_S
    if count < held and is_alone and wants_threads and pool.threads.would_rise_on(hosts):
        pool.close()
        pool.threads.forget()
        chosen = None
    chosen = chosen or _survey(setup.reserve(hosts, patience), setup)
    if runs_on_all and not _is_timed(chosen):
        # The larger share of the batch has failed there, as for want of memory.
        chosen.team.leave()
        count, seconds = held, {held: seconds[held]}
        chosen = _survey(setup.reserve(tuple(placement.hosts), patience), setup)
    pool.free_unused()
    run = startup.make_ready(chosen, setup)
    run.layout = in_a_line(run.team, _why(seconds, count))
    run.reasons = [*run.reasons, run.layout]
    return run


def _survey(placement: Placement, setup: Setup) -> Survey:
    return startup.survey(startup.start_runners(placement, setup), setup)


def _is_timed(survey: Survey) -> bool:
    return survey.measurements is not None and survey.measurements.step.compute_s > 0


def _forecast(setup: Setup, surveys: Mapping[int, Survey]) -> Forecast:
    assert setup.auto is not None
    measured = {count: each.measurements for count, each in surveys.items() if each.measurements}
    widest = surveys[max(surveys)]
    input_s = setup.input_s * len(widest.team.hosts) / widest.team.threads
    return Forecast(setup.auto, widest.description.graph_item, setup.remembered, measured, input_s, setup.one_host_s)


def _start_over(setup: Setup, pool: Pool) -> None:
    """To get every host again. New runners must load TensorFlow anyway, so keeping the others would save no time."""
    pool.close()
    pool.threads.forget()
    setup.remembered.hosts, pool.has_passed_over_hosts = (), False


def _why(seconds: Mapping[int, float], count: int) -> str:
    if len(seconds) == 1:
        return "the only host that has room"
    other = 1 if count == max(seconds) else max(seconds)
    instead = f"{seconds[other] * 1e3:.1f} ms" if seconds[other] < math.inf else "too much memory"
    return f"a step should take {seconds[count] * 1e3:.1f} ms, against {instead} on {other} host{'s' * (other > 1)}"

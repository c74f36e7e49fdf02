"""The line with which a `distribute()` block ends: what ran where, where the time went, and what would help. Pure."""

from __future__ import annotations

from autodist_ray.driver.monitoring.tally import Spent, Tally

# Starting is the limit only where it takes so many times as long as the steps. A longer run would soon repay it.
_MOSTLY_STARTING = 4


def closing_line(tally: Tally, hosts_in_cluster: int) -> str:
    hosts = f" on {_counted(tally.most_hosts, 'host')}" if tally.most_hosts else " on the hosts"
    line = f"{_counted(tally.steps_on_hosts, 'training step')} ran{hosts}, and {tally.steps_on_driver:,} on the driver."
    total = sum(tally.seconds.values())
    if tally.steps_on_hosts and total:
        shares = ", ".join(f"{kind.value} {seconds / total:.0%}" for kind, seconds in tally.seconds.items())
        line += f" The hosts' {total:,.1f} s: {shares}."
    advice = _advice(tally, hosts_in_cluster)
    return f"{line} {advice}" if advice else line


def _advice(tally: Tally, hosts_in_cluster: int) -> str:
    seconds = tally.seconds
    if tally.steps_on_driver > tally.steps_on_hosts:
        return "Most steps stayed on the driver: see the reason above, or pass --strict to make that an error."
    if not tally.steps_on_hosts:
        return ""
    if seconds[Spent.UPKEEP] > _MOSTLY_STARTING * (sum(seconds.values()) - seconds[Spent.UPKEEP]):
        if tally.failures:
            return f"Recovering from {_counted(tally.failures, 'failure')} is the limit: use hosts that last longer."
        return "Starting is the limit, as the run is short: keep one block open for all of its calls."
    slowest = tally.slowest_host
    # Each with the seconds that it could save. More hosts save only a part of the computing.
    options = {
        "The input is the limit: cache or prefetch it, or let the hosts read its files.": seconds[Spent.DATA],
        _for_collectives(tally): seconds[Spent.COLLECTIVES],
        _for_computing(tally, hosts_in_cluster): (seconds[Spent.COMPUTING] - tally.lost_to_slow_hosts_s) / 4,
    }
    if slowest and tally.lost_to_slow_hosts_s and min(tally.row_s.values()):
        times = tally.row_s[slowest] / min(tally.row_s.values())
        text = f"The slow host {slowest} is the limit: it takes {times:.1f} times as long for a row. Free its cores."
        options[text] = tally.lost_to_slow_hosts_s
    return max(options, key=options.__getitem__)


def _for_collectives(tally: Tally) -> str:
    if tally.most_hosts > 1:
        return "The link between the hosts is the limit: use a larger batch, fewer hosts, or Auto(lossy=True)."
    return "The replicas' waiting for each other is the limit: use a larger batch."


def _for_computing(tally: Tally, hosts_in_cluster: int) -> str:
    if hosts_in_cluster > tally.most_hosts:
        used = f"{tally.most_hosts} of the cluster's {hosts_in_cluster} hosts"
        return f"Computing is the limit, and the run took {used}: with a larger batch, more of them would help."
    return "Computing is the limit: add hosts, or use GPUs."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

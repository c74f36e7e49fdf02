"""Times contenders in turns, so that a slow spell of the machine falls on all."""

import statistics
import time


def seconds(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def ratio(ours, theirs):
    """The median of the turns' ratios, with the lowest and the highest."""
    ratios = [own / other for own, other in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def steps_per_s(contenders, rounds=5, each_s=0.6):
    """By name, the median rate."""
    return {name: statistics.median(own) for name, own in rates_in_turns(contenders, rounds, each_s).items()}


def rates_in_turns(contenders, rounds, each_s):
    """By name, the rate in each round. Of a list of contenders under one name, the fastest counts."""
    entries = [(name, run) for name, runs in contenders.items() for run in (runs if isinstance(runs, list) else [runs])]
    counts = []
    for _, run in entries:
        run(1)
        count = 1
        while (spent := seconds(run, count)) < each_s / 6:
            count *= 3
        counts.append(max(round(count * each_s / spent), 2))
    rates = [[count / seconds(run, count) for (_, run), count in zip(entries, counts)] for _ in range(rounds)]
    best = {}
    for (name, _), own in zip(entries, zip(*rates)):
        best[name] = max(best.get(name, own), own, key=statistics.median)
    return best

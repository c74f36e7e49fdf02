"""Bytes and memory, as tables and clusters grow."""

import re
from pathlib import Path

from autodist_ray.strategy import AllReduce, Parallax, StrategyBuilder, builders
from benchmarks.timing import steps_per_s
from benchmarks.workloads import EMBEDDING, MLP, Workload
from tests.support.faults import runner_pids


class Spread(StrategyBuilder):
    """Tables in one part for each host; the rest all-reduced."""

    def build(self, graph_item, resource_spec):
        strategy, owners = (builders.new_strategy(resource_spec), [name for name, _ in resource_spec.cpu_devices])
        for variable in graph_item:
            if variable.sparse:
                for node, owner in zip(builders.add_parts(strategy, variable, len(owners)), owners):
                    builders.serve(node, owner)
            else:
                builders.all_reduce(builders.add_parts(strategy, variable)[0], 0)
        return strategy


def _megabytes(trainer, *fields):
    """The most that any runner has in these fields together."""
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in runner_pids(trainer)]
    return max(sum(int(re.search(rf"{f}:\s+(\d+)", status)[1]) for f in fields) for status in statuses) * 1024 / 1e6


def traffic(testbed):
    for name, workload, builder in (
        ("MLP", MLP, AllReduce),
        ("embedding", EMBEDDING, AllReduce),
        ("embedding", EMBEDDING, Spread),
    ):
        row = {"kB that the busiest host sends a step": f"{name}, {'sharded' if builder is Spread else 'all-reduce'}"}
        for hosts in (2, 3, 4):
            with workload.trainer(builder(), hosts) as trainer:
                row[f"{hosts} hosts"] = max(trainer.profile(5).bytes_sent.values()) / 1e3
        yield row


def larger_table(testbed):
    trainers = {
        rows: EMBEDDING._replace(tables=((rows, 1),), optimizer="Adagrad").trainer(Spread())
        for rows in (200_000, 2_000_000)
    }
    for rows, rate in steps_per_s({rows: trainer.train for rows, trainer in trainers.items()}).items():
        with trainers[rows] as trainer:
            yield {
                "table rows": rows,
                "ms a step": 1e3 / rate,
                "kB sent a step": max(trainer.profile(20).bytes_sent.values()) / 1e3,
            }


def memory(testbed):
    with Workload((128,), 784, ((20_000, 1),)).trainer(Parallax()) as trainer:
        for steps in (500, 10_000):
            trainer.train(steps - trainer.step_count)
            yield {"a runner's memory": f"after {steps:,} steps", "MB": _megabytes(trainer, "VmRSS")}
    sizes = {}
    for rows in (4_000, 4_000_000):
        with EMBEDDING._replace(tables=((rows, 1),), optimizer="Adagrad").trainer(Spread(), hosts=4) as trainer:
            trainer.train(50)
            sizes[rows] = {
                "while training": _megabytes(trainer, "RssAnon", "RssFile"),
                "with the pages of Ray's object store that it has mapped": _megabytes(trainer, "VmRSS"),
                "at its start-up peak": _megabytes(trainer, "VmHWM"),
            }
    for name, size in sizes[4_000_000].items():
        extra = size - sizes[4_000]["while training"]
        what = f"with a 1 GB table on 4 owners, over an idle runner, {name}"
        yield {"a runner's memory": what, "MB": extra, "% of table and state": extra / 20.48}

"""Bytes and memory, as tables and clusters grow."""

import re
import statistics
from pathlib import Path

from autodist_ray.strategy import (
    AllReduce,
    Auto,
    GraphItem,
    Parallax,
    PartitionedAR,
    PartitionedPS,
    ResourceSpec,
    StepCosts,
    StrategyBuilder,
    VariableSpec,
    builders,
    estimate,
)
from benchmarks.timing import rates_in_turns, ratio
from benchmarks.workloads import BATCH, EMBEDDING, MLP, Workload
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


def sharded_or_copied(testbed):
    for optimizer in ("SGD", "Adagrad"):
        workload = EMBEDDING._replace(optimizer=optimizer)
        with workload.trainer(Spread()) as sharded, workload.trainer(AllReduce()) as copied:
            rates = rates_in_turns({"sharded": sharded.train, "copied": copied.train}, 9, 0.6)
        speed = {"steps/s": statistics.median(rates["sharded"]), "x copied": ratio(rates["sharded"], rates["copied"])}
        yield {"sharded embedding": optimizer, **speed}


def local_replicas(testbed):
    for name, workload, builder in (
        ("MLP, all-reduce", MLP, AllReduce),
        ("MLP, split updates", MLP, PartitionedAR),
        ("MLP, on owners", MLP, PartitionedPS),
        ("embedding, all-reduce", EMBEDDING, AllReduce),
        ("embedding, sharded", EMBEDDING, Spread),
    ):
        sent = {}
        for count in (1, 4):
            with workload._replace(batch=BATCH // count).trainer(builder(), replicas_per_host=count) as trainer:
                sent[count] = max(trainer.profile(5).bytes_sent.values()) / 1e3
        yield {"kB a step": name, "1 replica a host": sent[1], "4 replicas": sent[4], "ratio": sent[4] / sent[1]}


def sixty_four_hosts(testbed):
    """Nothing is run: these are the cost model's predictions."""
    table = VariableSpec("table:0", [2_000_000_000, 64], "float32", sparse=True)
    variables = GraphItem([table, *(VariableSpec(f"dense_{n}:0", [1024, 1024], "float32") for n in range(6))])
    for hosts, local in ((16, 1), (64, 1), (64, 8)):
        nodes = [{"address": f"node{n}", "chief": not n, "cpus": list(range(local))} for n in range(hosts)]
        resources, rows = ResourceSpec.from_dict({"nodes": nodes}), {table.name: (5000, 5000 * hosts * local)}
        step = StepCosts(0.05, rows=rows, slots={each.name: 2 for each in variables}, sharded=[table.name])
        found = estimate(Auto(step=step).build(variables, resources), variables, resources, step=step)
        yield {
            "hosts": hosts,
            "replicas a host": local,
            "predicted ms a step": found.step_s * 1e3,
            "MB that a host sends a step": max(found.bytes_sent.values()) / 1e6,
            "GB on a host": max(found.memory.values()) / 1e9,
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

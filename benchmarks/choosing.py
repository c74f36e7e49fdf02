"""Auto against the eight fixed builders, and its cost model against the clock."""

import functools
import statistics
import time
from unittest import mock

from autodist_ray import strategy
from autodist_ray.driver import measuring
from autodist_ray.strategy import Auto, GraphItem, ResourceSpec, VariableSpec, estimate
from autodist_ray.strategy.plan import Reduce, compile_plan
from benchmarks.timing import rates_in_turns, ratio, seconds, steps_per_s
from benchmarks.workloads import EMBEDDING, MIXED, MLP, Workload
from tests.support.cluster import SharedTeam
from tests.support.layouts import BUILDERS

MODELS = {"dense": MLP, "sparse": EMBEDDING._replace(optimizer="Adagrad"), "mixed": MIXED}
# The cost model's constants were not fitted to these.
UNSEEN = {
    "deep MLP": Workload((384,) * 5, 300, optimizer="Adam"),
    "three tables": Workload((256,), 40, ((50_000, 1), (5_000, 2), (100_000, 4))),
}


def _distinct_builders(run):
    """Builders whose strategies compile to the same plan are timed once."""
    found = {}
    for name in ["AllReduce", *BUILDERS]:
        plan = compile_plan(
            getattr(strategy, name)().build(run.description.graph_item, run.resources),
            run.description.graph_item,
            run.resources,
        )
        found.setdefault(tuple((isinstance(s.rule, Reduce) or s.rule, s.runs) for s in plan.all_shards), name)
    return list(found.values())


def _auto(testbed, workload, hosts, link):
    """Auto's trainer, and the seconds that measuring added. The link is slow only from the measuring on."""
    spent = []

    def timed(plain, *args):
        testbed.shape(link)
        start = time.perf_counter()
        result = plain(*args)
        spent.append(time.perf_counter() - start)
        testbed.shape(None)
        return result

    parts = {name: functools.partial(timed, getattr(measuring, name)) for name in ("measure", "with_xla_trial")}
    with mock.patch.multiple(measuring, **parts):
        return workload.trainer(Auto(), hosts), sum(spent)


def _predicted_s(trainer, measurements):
    run = trainer._supervisor.run
    return estimate(run.strategy, run.description.graph_item, run.resources, *measurements).step_s


def auto(testbed):
    """A short run of each fixed builder finds the best, which then takes turns with Auto."""
    for model, workload in MODELS.items():
        for hosts in (2, 4):
            screened = {link: {} for link in testbed.rates}
            with workload.trainer(strategy.AllReduce(), hosts) as trainer:
                names = _distinct_builders(trainer._supervisor.run)
            for name in names:
                with workload.trainer(getattr(strategy, name)(), hosts) as trainer:
                    trainer.train(2)
                    for link in testbed.rates:
                        testbed.shape(link)
                        first = seconds(trainer.train, 1)
                        count = int(0.35 / first)
                        screened[link][name] = count / seconds(trainer.train, count) if count else 1 / first
                    testbed.shape(None)
            SharedTeam.idle.clear()  # A much-used process is slower, so both contenders get new ones.
            for link, rates in screened.items():
                best = max(rates, key=rates.get)
                chosen, added_s = _auto(testbed, workload, hosts, link)
                with chosen, workload.trainer(getattr(strategy, best)(), hosts) as fixed:
                    testbed.shape(link)
                    rates = rates_in_turns({"auto": chosen.train, "fixed": fixed.train}, 11, 0.8)
                    testbed.shape(None)
                yield {
                    "model": model,
                    "hosts": hosts,
                    "link": link or "unshaped",
                    "Auto steps/s": statistics.median(rates["auto"]),
                    "best fixed": best,
                    "x best fixed": ratio(rates["auto"], rates["fixed"]),
                    "seconds to measure": added_s,
                }


def prediction(testbed):
    errors = []
    for workload in UNSEEN.values():
        for hosts in (2, 4):
            for link in testbed.rates:
                chosen, _ = _auto(testbed, workload, hosts, link)
                with chosen:
                    testbed.shape(link)
                    rate = steps_per_s({"auto": chosen.train}, 3, 0.3)["auto"]
                    testbed.shape(None)
                    errors.append(abs(_predicted_s(chosen, chosen._supervisor.run.measurements) * rate - 1))
    yield {
        "what": f"median error of the predicted step over {len(errors)} runs, %",
        "value": 100 * statistics.median(errors),
    }
    yield {"what": "largest error, %", "value": 100 * max(errors)}
    item = GraphItem(VariableSpec(f"v{i}:0", [1000 + 97 * i, 512], "float32", sparse=i % 10 == 0) for i in range(1000))
    spec = ResourceSpec.from_dict({"nodes": [{"address": f"10.0.0.{i}", "chief": i == 1} for i in range(1, 65)]})
    yield {"what": "seconds to plan 1,000 variables on 64 hosts", "value": seconds(Auto().build, item, spec)}

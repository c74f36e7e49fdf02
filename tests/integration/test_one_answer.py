"""Every synchronous, uncompressed strategy ends with the weights of one process."""

import functools
import random
import re

import pytest

from autodist_ray import strategy
from autodist_ray.strategy import Strategy, StrategyBuilder
from tests.support import replicas, zoo
from tests.support.layouts import on_cpus
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")
STEPS = 20


@functools.cache
def reference(optimizer, size):
    return zoo.one_process([optimizer], [size] * STEPS)[0]


def check(builder, optimizers, counts):
    with zoo.trainer(builder, optimizers, on_cpus(*counts)) as trainer:
        trainer.train(STEPS)
        nets, explained = trainer.get_model(), trainer.explain()
        replicas.assert_all_hold(trainer, zoo.variables_of(nets))
    zoo.assert_same(nets, [reference(name, sum(counts)) for name in optimizers])
    return nets, explained


@pytest.mark.long
@pytest.mark.parametrize("builder", ["AllReduce", "UnevenPartitionedPS", "PartitionedAR"])
def test_every_optimizer(builder):
    nets, _ = check(getattr(strategy, builder)(), list(zoo.OPTIMIZERS), [1, 1])
    for net, name in zip(nets, zoo.OPTIMIZERS):
        for ours, theirs in zip(net.optimizer.variables, reference(name, 2).optimizer.variables, strict=True):
            assert ours.numpy() == pytest.approx(theirs.numpy(), abs=1e-4), (name, ours.name)


@pytest.mark.parametrize("builder", quick(["AllReduce", "PSLoadBalancing", "PartitionedAR"], "PartitionedAR"))
def test_optimizers_that_need_whole_variables(builder):
    check(getattr(strategy, builder)(), list(zoo.NEED_WHOLE_VARIABLES), [1, 1])


@pytest.mark.versions
def test_owners_leave_out_of_weight_decay_what_the_optimizer_does():
    check(strategy.PartitionedPS(), ["adamw"], [1, 1])


class Drawn(StrategyBuilder):
    """Draws XLA, a partition for each variable, and a synchronizer for each part. Like parts make a split update."""

    def __init__(self, seed):
        self.seed = seed

    def build(self, graph_item, resource_spec):
        draw, result = random.Random(self.seed), Strategy()
        result.graph_config.replicas.extend(resource_spec.replicas)
        result.graph_config.xla = draw.random() < 0.4
        owners = [name for name, _ in resource_spec.cpu_devices]
        for variable in graph_item:
            node = result.node_config.add(var_name=variable.name)
            parts = [node]
            if variable.shape and draw.random() < 0.7:
                axis = draw.randrange(len(variable.shape))
                count = draw.randint(2, variable.shape[axis])
                node.partitioner = ",".join(str(count if i == axis else 1) for i in range(len(variable.shape)))
                parts = [node.part_config.add(var_name=f"{variable.name}/{i}") for i in range(count)]
            served, proxy, factors = draw.choice([0, 0, 0.5, 1]), draw.random() < 0.4, draw.random() < 0.5
            specs = draw.choice([[0], [1], [0, 1]])
            for part in parts:
                if draw.random() < served:
                    settings = part.PSSynchronizer
                    settings.reduction_destination, settings.sync = draw.choice(owners), True
                    settings.local_replication = proxy
                else:
                    part.AllReduceSynchronizer.group = draw.randrange(3)
                    part.AllReduceSynchronizer.spec = draw.choice(specs)
                    part.AllReduceSynchronizer.factors = factors
        return result


@pytest.mark.long
def test_drawn_strategies():
    explained = []
    for seed in range(10):
        draw = random.Random(seed)
        counts = draw.choice([[2], [1, 1], [1, 1, 0], [2, 1], [1, 1, 1], [2, 1, 0]])
        print("seed", seed)
        optimizers = [draw.choice(["sgd", "adagrad"]), *draw.sample(sorted(zoo.OPTIMIZERS), 2)]
        explained.append(check(Drawn(seed), optimizers, counts)[1])
    for path in ("XLA has compiled", "split update", r"kernel\S* .* dense +1 +all-reduce .*factors", "PS on"):
        assert re.search(path, "\n".join(explained)), path
    assert "NCCL" not in "\n".join(explained)  # Some of the strategies say so, but these replicas are CPUs.


def test_auto():
    check(None, ["adagrad", "adam"], [2, 1])

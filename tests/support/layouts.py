"""The ways in which tests spread replicas over hosts."""

from autodist_ray import ScalingConfig
from autodist_ray.strategy import AllReduce
from tests.support.cluster import count_gpus


class Factored(AllReduce):
    def build(self, graph_item, resource_spec):
        strategy = super().build(graph_item, resource_spec)
        for node in strategy.node_config:
            node.AllReduceSynchronizer.factors = True
        return strategy


def on_cpus(*counts):
    return ScalingConfig(replicas_per_host=list(counts), use_gpu=False)


def one_node():
    """Two devices on one host: GPUs if there are two, else logical CPU devices."""
    return ScalingConfig(replicas_per_host=[2], use_gpu=count_gpus() >= 2)


LAYOUTS = {"2": one_node(), "1+1": on_cpus(1, 1), "2+1": on_cpus(2, 1)}
BUILDERS = [
    "PS",
    "PSLoadBalancing",
    "PartitionedPS",
    "UnevenPartitionedPS",
    "AllReduce",
    "PartitionedAR",
    "RandomAxisPartitionAR",
    "Parallax",
]

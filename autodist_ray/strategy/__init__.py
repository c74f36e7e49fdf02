"""Strategies, their builders, and the descriptions that builders read. Needs neither Ray nor TensorFlow."""

from autodist_ray.strategy.auto import Auto
from autodist_ray.strategy.builders import (
    PS,
    AllReduce,
    FullySharded,
    Parallax,
    PartitionedAR,
    PartitionedPS,
    PSLoadBalancing,
    RandomAxisPartitionAR,
    UnevenPartitionedPS,
)
from autodist_ray.strategy.cost_inputs import ClusterCosts, GpuCosts, StepCosts
from autodist_ray.strategy.costs import estimate
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec
from autodist_ray.strategy.message import Strategy, StrategyBuilder
from autodist_ray.strategy.resource_spec import ResourceSpec

__all__ = [
    "PS",
    "AllReduce",
    "Auto",
    "ClusterCosts",
    "FullySharded",
    "GpuCosts",
    "GraphItem",
    "PSLoadBalancing",
    "Parallax",
    "PartitionedAR",
    "PartitionedPS",
    "RandomAxisPartitionAR",
    "ResourceSpec",
    "StepCosts",
    "Strategy",
    "StrategyBuilder",
    "UnevenPartitionedPS",
    "VariableSpec",
    "estimate",
]

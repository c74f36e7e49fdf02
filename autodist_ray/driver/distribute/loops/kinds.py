"""Tells what a function does: whether it trains, or computes with weights. A wrong guess changes only where it runs."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable

import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compat.functions import FunctionCall
from autodist_ray.compat.tf_internals import ConcreteFunction
from autodist_ray.compiler.ir import Step
from autodist_ray.compiler.notes import GRADIENTS_MARK
from autodist_ray.compiler.usage import WRITES
from autodist_ray.compiler.walk import all_nodes

_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")
"""The scopes in which TensorFlow makes the ops of a backward pass."""


@dataclass(frozen=True)
class Kind:
    trains: bool
    """It calls a Keras 3 optimizer, or it takes gradients and writes variables, as by `assign_sub`."""
    weights: frozenset[int]
    """The `id`s of the trainable variables that it uses."""


def kind_of(concrete: ConcreteFunction) -> Kind:
    """From its graph, which may have been traced before the block."""
    if "autodist_kind" not in vars(concrete):
        vars(concrete)["autodist_kind"] = _kind_of(concrete)
    return vars(concrete)["autodist_kind"]


def _kind_of(concrete: ConcreteFunction) -> Kind:
    variables = graphs.variables_of(concrete.graph)
    weights = frozenset(id(each) for each in variables if each.trainable and each.dtype.is_floating)
    nodes = all_nodes(concrete.graph.as_graph_def()) if variables else []
    names = [node.name for node in nodes]
    if any(GRADIENTS_MARK in name for name in names):
        return Kind(True, weights)
    return Kind(_takes_gradients(names) and any(map(_writes_floats, nodes)), weights)


def _writes_floats(node: tf.compat.v1.NodeDef) -> bool:
    dtypes = (node.attr[name].type for name in ("dtype", "T") if name in node.attr)
    return node.op.startswith(WRITES) and any(tf.as_dtype(dtype).is_floating for dtype in dtypes)


def kind_of_section(step: Step) -> Kind:
    variables = step.variables.values()
    weights = frozenset(id(each) for each in variables if each.trainable and each.dtype.is_floating)
    writes_floats = any(step.variables[handle].dtype.is_floating for handle in step.writers())
    trains = bool(step.calls) or (writes_floats and _takes_gradients(node.name for node in step.graph.walk()))
    return Kind(trains, weights)


def is_of_tf_keras(call: FunctionCall | None) -> bool:
    """Whether it is the step of a tf_keras model's `evaluate` or `predict`."""
    if call is None or not (getattr(call.function.python_function, "__module__", None) or "").startswith("tf_keras."):
        return False
    return call.function.python_function.__name__ in ("test_function", "predict_function")


def _takes_gradients(names: Iterable[str]) -> bool:
    return any(map(_GRADIENT.search, names))

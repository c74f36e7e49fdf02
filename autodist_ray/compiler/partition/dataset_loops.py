"""Emits the ops of a loop over a dataset, which take their bodies as functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compiler.ir import Node

if TYPE_CHECKING:
    from autodist_ray.compiler.partition.lower import Scope


def emit(scope: Scope, node: Node, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    attrs = dict(node.definition.attr)
    captured: Sequence[tf.Tensor] = ()
    for body in node.bodies:
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in body.inputs]
        traced = tf.function(lambda *given: scope.body(node.bodies[0], given), autograph=False)
        function = traced.get_concrete_function(*specs)
        function.add_to_graph()
        captured = function.captured_inputs
        (name,) = (name for name, value in attrs.items() if value.func.name)
        attrs[name] = tf.compat.v1.AttrValue(func={"name": tf.compat.as_str(function.name)})
        attrs["Targuments"] = tf.compat.v1.AttrValue(list={"type": [each.dtype.as_datatype_enum for each in captured]})
    return graphs.create_op(node.op, [*inputs, *captured], f"{node.name}_n{node.origin}", attrs).outputs

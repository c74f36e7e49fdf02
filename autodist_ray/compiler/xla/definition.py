"""Writes some of a graph's ops as the definition of a function."""

from __future__ import annotations

from typing import Iterable, Sequence

import tensorflow as tf

from autodist_ray.compat.tf_internals import FunctionDef


class Definition:
    """Tensors appear by name. Add each op after those that it needs."""

    def __init__(self, inputs: Sequence[tf.Tensor]) -> None:
        self.proto = FunctionDef()
        self.sources = {tensor.name: f"given_{index}_" for index, tensor in enumerate(inputs)}
        """What the function calls each of the graph's tensors."""
        for tensor in inputs:
            self.proto.signature.input_arg.add(name=self.sources[tensor.name], type=tensor.dtype.as_datatype_enum)

    def add_op(self, op: tf.Operation, name: str, after: Iterable[str] = ()) -> tf.compat.v1.NodeDef:
        node = self.proto.node_def.add()
        node.CopyFrom(op.node_def)
        node.name, node.input[:] = name, self._inputs(op.inputs, after)
        node.ClearField("experimental_debug_info")
        if "_class" in node.attr:  # It names other ops, whose device this one already has.
            del node.attr["_class"]
        outputs = iter(op.outputs)
        for output in op.op_def.output_arg:
            count = node.attr[output.number_attr].i if output.number_attr else 1
            for index in range(len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else count):
                self.sources[next(outputs).name] = f"{name}:{output.name}:{index}"
        return node

    def expect_call(self, name: str, outputs: Sequence[tf.Tensor]) -> None:
        self.sources.update((tensor.name, f"{name}:output:{index}") for index, tensor in enumerate(outputs))

    def add_compiled_call(
        self, function: str, name: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], after: Iterable[str]
    ) -> tf.compat.v1.NodeDef:
        node = self.proto.node_def.add(name=name, op="PartitionedCall", input=self._inputs(inputs, after))
        node.attr["f"].func.name, node.attr["_XlaMustCompile"].b = function, True
        for key, tensors in (("Tin", inputs), ("Tout", outputs)):
            node.attr[key].list.SetInParent()
            node.attr[key].list.type[:] = [tensor.dtype.as_datatype_enum for tensor in tensors]
        return node

    def returning(self, outputs: Sequence[tf.Tensor], effects: Iterable[str] = ()) -> FunctionDef:
        """`effects` name the nodes that must run although no output needs them."""
        for index, tensor in enumerate(outputs):
            self.proto.signature.output_arg.add(name=f"made_{index}_", type=tensor.dtype.as_datatype_enum)
            self.proto.ret[f"made_{index}_"] = self.sources[tensor.name]
        for index, name in enumerate(effects):
            self.proto.signature.control_output.append(f"done_{index}_")
            self.proto.control_ret[f"done_{index}_"] = name
        return self.proto

    def _inputs(self, tensors: Iterable[tf.Tensor], after: Iterable[str]) -> list[str]:
        return [*(self.sources[tensor.name] for tensor in tensors), *(f"^{name}" for name in dict.fromkeys(after))]

"""Makes a second function of a traced step: the same ops, with its sends early and its regions compiled."""

from __future__ import annotations

import hashlib
from typing import Collection, Sequence

import tensorflow as tf

from autodist_ray.compat import tf_internals
from autodist_ray.compat.tf_internals import ConcreteFunction, FlatFunction, FunctionDef
from autodist_ray.compiler.xla import order
from autodist_ray.compiler.xla.compilable import compilable, regions
from autodist_ray.compiler.xla.definition import Definition


def sending_early(concrete: ConcreteFunction) -> FlatFunction:
    """With several threads, an op runs as soon as it can anyway."""
    if tf_internals.runs_in_turn() and order.sends_of(concrete.graph):
        return _Rewrite(concrete, None).function()
    return tf_internals.flat_caller(concrete)


def compiled(concrete: ConcreteFunction, device: str) -> FlatFunction:
    """XLA compiles when it is first called, and again for each other shape of batch."""
    return _Rewrite(concrete, device).function()


class _Rewrite:
    def __init__(self, concrete: ConcreteFunction, device: str | None) -> None:
        self._concrete, self._graph, self._device = concrete, concrete.graph, device
        self._staged = staged = order.stages(self._graph)
        self._gates = order.gates(self._graph, staged) if tf_internals.runs_in_turn() else {}
        found = [] if device is None else regions(staged, compilable(staged, device))
        self._regions = {f"region_{number}_": ops for number, ops in enumerate(found)}
        self._homes = {op: name for name, ops in self._regions.items() for op in ops}
        self._main = Definition(self._graph.inputs)
        self._callees: dict[str, FunctionDef] = {}

    def function(self) -> FlatFunction:
        graph, main, homes = self._graph, self._main, self._homes
        given = {tensor.op for tensor in graph.inputs}
        for index, tensor in enumerate(graph.inputs):
            main.proto.arg_attr[index].attr["_output_shapes"].list.shape.append(tensor.shape.as_proto())
        leaving = [x for op in self._staged for x in op.inputs if homes.get(x.op) not in (None, homes.get(op))]
        used = {tensor.name for tensor in (*leaving, *graph.outputs)}
        # A node may name one that comes later, so the outputs of all regions are named first.
        results = {name: [x for op in ops for x in op.outputs if x.name in used] for name, ops in self._regions.items()}
        for name, outputs in results.items():
            main.expect_call(name, outputs)
        for op in self._staged:
            if op not in homes and op not in given:
                main.add_op(op, op.name, self._after([op], given))
        for name, ops in self._regions.items():
            self._add_region(name, ops, results[name], given)
        main.proto.signature.is_stateful = True
        proto = main.returning(graph.outputs, [homes.get(op, op.name) for op in graph.control_outputs])
        return tf_internals.rewritten_caller(self._concrete, proto, self._callees.values())

    def _after(self, ops: Sequence[tf.Operation], given: Collection[tf.Operation]) -> list[str]:
        gates = [self._gates[op] for op in ops if op in self._gates]
        before = [*(each for op in ops for each in op.control_inputs if each not in given), *gates]
        return [self._homes.get(op, op.name) for op in before]

    def _add_region(
        self, name: str, ops: Sequence[tf.Operation], outputs: Sequence[tf.Tensor], given: Collection[tf.Operation]
    ) -> None:
        entering = {x.name: x for op in ops for x in op.inputs if self._homes.get(x.op) != name}
        constants = [tensor.op for tensor in entering.values() if _is_small_constant(tensor)]
        inputs = [tensor for tensor in entering.values() if not _is_small_constant(tensor)]
        callee = Definition(inputs)
        for number, op in enumerate([*constants, *ops]):
            callee.add_op(op, f"op_{number}").ClearField("device")
        proto = callee.returning(outputs)
        proto.attr["_XlaMustCompile"].b = proto.attr["_noinline"].b = True
        # Named by its content, so that equal layers, traces and replicas share what was compiled.
        proto.signature.name = f"autodist_{hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()}"
        self._callees[proto.signature.name] = proto
        after = [each for each in self._after(ops, given) if each != name]
        self._main.add_compiled_call(proto.signature.name, name, inputs, outputs, after).device = self._device


def _is_small_constant(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Const" and tensor.shape.num_elements() <= 64 and not tensor.op.control_inputs

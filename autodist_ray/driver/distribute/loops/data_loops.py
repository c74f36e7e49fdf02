"""Runs a function that loops over data, as `compiler/sections.py` has cut it: the loop here, and its body elsewhere."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Iterator, Sequence, Union

import tensorflow as tf

from autodist_ray.compat import graphs, pipeline_reads, watching
from autodist_ray.compiler import ir, kernels, sections
from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.driver.distribute.loops.functions import FunctionTrace, Routine, ordinary

Tensors = Sequence[tf.Tensor]
Value = Union[tf.Tensor, Iterator[Tensors]]
"""A dataset whose function the driver runs is an iterator over its elements."""


class DataLoop:
    """One call. `run_section` takes a section's routine and inputs, and gives its outputs."""

    def __init__(self, trace: FunctionTrace, run_section: Callable[[Routine, Tensors], Tensors]) -> None:
        self._trace, self._step, self._run_section = trace, trace.whole.step, run_section
        self._values: dict[Tensor, Value] = dict(self._step.constants)

    def run(self, inputs: Tensors) -> Tensors:
        graphs.add_functions(self._step.library)
        return self._graph(self._step.graph, ordinary(inputs))

    @functools.cached_property
    def _read_by_pipelines(self) -> Tensors:
        """The handles of the variables that the function's datasets may read, where no Python runs."""
        step = self._step
        stages = (node for node in step.graph.walk() if "Dataset" in node.op or "Iterator" in node.op)
        used = [tensor for node in stages for tensor in node.inputs if tensor.dtype in (tf.resource, tf.variant)]
        given = [step.constants[tensor] for tensor in used if tensor in step.constants]
        captured = [step.variables[tensor] for tensor in used if tensor in step.variables]
        return [*pipeline_reads.of_call(self._trace.concrete, given), *map(graphs.handle_of, captured)]

    def _value(self, tensor: Tensor) -> Value:
        if tensor in self._step.variables:
            return self._step.variables[tensor].handle
        if tensor not in self._values:
            constant = self._step.producers[tensor].definition.attr["value"].tensor
            self._values[tensor] = tf.constant(tf.make_ndarray(constant), tensor.dtype)
        return self._values[tensor]

    def _graph(self, graph: Graph, inputs: Sequence[Value]) -> Tensors:
        self._values.update(zip(graph.inputs, inputs))
        for item in self._trace.items[graph]:
            given = list(map(self._value, item.inputs))
            if isinstance(item, Graph):
                outputs = self._run_section(self._trace.routines[item], given)
            else:
                outputs = self._node(item, given)
            self._values.update(zip(item.outputs, outputs))
        return list(map(self._value, graph.outputs))

    def _node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if not node.bodies:
            if sections.reads_data(node):
                watching.announce(self._read_by_pipelines)
            return kernels.run(node, inputs) or ()
        if node.op == ir.WHILE:
            condition, body = node.bodies
            while self._graph(condition, inputs)[0]:
                inputs = self._graph(body, inputs)
            return inputs
        if node.op in (ir.BRANCH, ir.COMPILED):
            return self._graph(_chosen(node, inputs), [])
        return self._stage(node, inputs[0], inputs[1:])

    def _stage(self, node: Node, dataset: Value, state: Tensors) -> Sequence[Value]:
        """A `scan`, a `take_while` or a `reduce`."""
        (body,) = node.bodies
        elements = self._elements(dataset, body.inputs[len(state) :]) if tf.is_tensor(dataset) else dataset
        if node.op == ir.TAKE_WHILE:
            return [itertools.takewhile(lambda element: self._graph(body, element)[0], elements)]
        if node.op == ir.SCAN:
            return [self._scanned(body, state, elements)]
        for element in elements:
            state = self._graph(body, [*state, *element])
        return state

    def _scanned(self, body: Graph, state: Tensors, elements: Iterator[Tensors]) -> Iterator[Tensors]:
        for element in elements:
            results = self._graph(body, [*state, *element])
            state, outputs = results[: len(state)], results[len(state) :]
            yield outputs

    def _elements(self, dataset: tf.Tensor, like: Sequence[Tensor]) -> Iterator[Tensors]:
        types = {"output_types": [each.dtype for each in like], "output_shapes": [None] * len(like)}
        iterator = tf.raw_ops.AnonymousIteratorV3(**types)
        watching.announce(self._read_by_pipelines)
        tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
        while True:
            watching.announce(self._read_by_pipelines)
            try:
                element = tf.raw_ops.IteratorGetNext(iterator=iterator, **types)
            except tf.errors.OutOfRangeError:
                return
            yield element


def _chosen(node: Node, inputs: Tensors) -> Graph:
    if node.op == ir.COMPILED:
        return node.bodies[0]
    if node.definition.op.endswith("If"):
        return node.bodies[0 if inputs[0] else 1]
    number = int(inputs[0])
    return node.bodies[number if 0 <= number < len(node.bodies) else -1]

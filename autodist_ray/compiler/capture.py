"""Reads a traced function into a `Step`. Nested functions are inlined, and what nothing needs is left out."""

from __future__ import annotations

import itertools
import re
from typing import Callable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compat.keras_internals import raw, sees_only_sums
from autodist_ray.compat.tf_internals import ConcreteFunction, FuncGraph
from autodist_ray.compiler import draws, ir, lookups, row_loops, summed_rows, unrolled
from autodist_ray.compiler.ir import Graph, Node, OptimizerCall, Step, Tensor
from autodist_ray.compiler.notes import Notes, Update, notes_of
from autodist_ray.model import tables

APPLY_MARK, SUMMARY_MARK, OWN_ROWS_MARK = "autodist_apply", "autodist_summary", "autodist_own_rows"
"""Names by which a trace marks our own ops: `<APPLY_MARK>_<call>_`, and `<OWN_ROWS_MARK>_<inputs>_[gradient]`."""
_COPIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "PlaceholderWithDefault")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_MARKED_BY_TOKEN = (*ir.COLLECTIVES, ir.HAS_DATA)
"""A trace has a `PyFunc` in their place, whose token is the op and its number."""
# TensorFlow calls them stateful, though they keep nothing from one run to the next.
_WITHOUT_STATE = (*ir.CHECKS, "Empty", "CudnnRNNV3", "CudnnRNNBackpropV3", "CudnnRNN", "CudnnRNNBackprop")
_TABLE_READS = ("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2")


class Captured(NamedTuple):
    step: Step
    ops: Sequence[tf.Operation]
    """By `Node.origin`. They know which line of the user's made them."""
    notes: Sequence[Notes]
    """Of all the graphs that were read."""
    asks_for_xla: bool
    """Whether a function with `jit_compile=True` was inlined."""


def capture(
    concrete: ConcreteFunction,
    calls: Sequence[OptimizerCall],
    slot_of: Callable[[int, Node], tuple[tf.Variable, int]],
    is_copied: Callable[[tf.Tensor], bool] = lambda handle: True,
    takes_update: Callable[[Update], bool] | None = None,
) -> Captured:
    """`slot_of` gives the random state of the n-th draw. `is_copied` says whether every replica has a lookup table.

    `takes_update` is given for a script's own function, and says which updates in its notes become optimizer calls.
    """
    reader, traced = _Reader(calls, slot_of, is_copied, takes_update), concrete.graph
    by_handle = {id(graphs.handle_of(each)): each for each in graphs.variables_of(traced) if each.dtype != tf.string}
    given = {inner.op: reader.tensor_like(inner) for inner in traced.inputs}
    for outer, inner in traced.captures:
        if id(outer) in by_handle:
            reader.variables[given[inner.op]] = by_handle[id(outer)]
        elif inner.op in given:
            reader.constants[given[inner.op]] = outer
    inputs = [tensor for tensor in given.values() if tensor not in reader.variables and tensor not in reader.constants]
    graph = reader.graph(traced, list(given.values()), inputs, traced.outputs)
    used = set(graph.captured())
    variables = {handle: each for handle, each in {**reader.random_state, **reader.variables}.items() if handle in used}
    constants = {tensor: value for tensor, value in reader.constants.items() if tensor in used}
    library = graphs.library_of(traced) if any(node.functions for node in graph.walk()) else []
    step = Step(graph, variables, constants, reader.calls, library)
    return Captured(step, reader.ops, reader.notes, reader.asks_for_xla)


class _Reader:
    def __init__(
        self,
        calls: Sequence[OptimizerCall],
        slot_of: Callable[[int, Node], tuple[tf.Variable, int]],
        is_copied: Callable[[tf.Tensor], bool],
        takes_update: Callable[[Update], bool] | None,
    ) -> None:
        self.calls = list(calls)
        self.notes: list[Notes] = []
        self.asks_for_xla = False
        self.variables: dict[Tensor, tf.Variable] = {}
        self.random_state: dict[Tensor, tf.Variable] = {}
        self.constants: dict[Tensor, tf.Tensor] = {}
        self.ops: list[tf.Operation] = []
        self._slot_of, self._is_copied, self._takes_update = slot_of, is_copied, takes_update
        self._numbers, self._draws = itertools.count(), itertools.count()
        self._terms = summed_rows.Terms(self.new)
        self._checks: dict[tf.Operation, list[Node]] = {}
        """The checks that an op is, or waits for."""

    def new(self, dtype: tf.DType, shape: tuple[int | None, ...] | None) -> Tensor:
        return Tensor(next(self._numbers), dtype, shape)

    def tensor_like(self, tensor: tf.Tensor) -> Tensor:
        return self.new(*graphs.type_of(tensor))

    def graph(
        self, traced: FuncGraph, given: Sequence[Tensor], inputs: list[Tensor], outputs: Sequence[tf.Tensor]
    ) -> Graph:
        """`given` stand for all of the function's inputs. `inputs` are those that are the graph's own."""
        graph = Graph(inputs, [], [])
        graph.outputs = self._read(traced, given, outputs, graph.nodes)
        lookups.recognise(graph, self.variables, self.new)
        graph.nodes = graph.needed_for(graph.outputs)
        row_loops.recognise(graph, self.new)
        return graph

    def _read(
        self, traced: FuncGraph, given: Sequence[Tensor], outputs: Sequence[tf.Tensor], nodes: list[Node]
    ) -> list[Tensor]:
        made = {placeholder.op: [tensor] for placeholder, tensor in zip(traced.inputs, given)}
        updates = self._updates_in(traced)
        self.notes.append(notes_of(traced))

        def read(op: tf.Operation) -> list[Tensor]:
            # Taking the gradient of a loop gives it inputs that were made after it.
            if op not in made and (whole := unrolled.restacked(op)) is not None:
                made[op] = [read(whole.op)[whole.value_index]]
            elif op not in made:
                inputs = [read(tensor.op)[tensor.value_index] for tensor in op.inputs]
                made[op] = self._add(op, inputs, nodes, updates.get(op))
            return made[op]

        replaced = {op for update in updates.values() for op in update.ops}
        for op in traced.get_operations():
            if op not in replaced:
                read(op)
        return [read(tensor.op)[tensor.value_index] for tensor in outputs]

    def _updates_in(self, traced: FuncGraph) -> dict[tf.Operation, Update]:
        """Those that become optimizer calls, by their marks."""
        takes, noted = self._takes_update, notes_of(traced).updates.items()
        return {mark: each for mark, each in noted if takes and takes(each) and each.is_self_contained(traced.outputs)}

    def _add(self, op: tf.Operation, inputs: list[Tensor], nodes: list[Node], update: Update | None) -> list[Tensor]:
        """Returns the op's outputs."""
        kind, name = op.type, op.name
        after = list(dict.fromkeys(node for each in op.control_inputs for node in self._checks.get(each, ())))
        mark = re.match(rf"({APPLY_MARK}|{SUMMARY_MARK})(?:_(\d+)_)?", name.rpartition("/")[2])
        if kind == "IdentityN" and summed_rows.MARK in name.rpartition("/")[2]:
            nodes += self._terms.mark(name, inputs)
        if not (mark or update) and (kind in _COPIES or kind == "NoOp"):
            self._checks[op] = [*after, *(node for tensor in op.inputs[:1] for node in self._checks.get(tensor.op, ()))]
            if kind != "Identity" or not (after or _is_refined(inputs[0], op.outputs[0])):
                return inputs
        node = Node(name, kind, inputs, [], graphs.definition_of(op), after=after, origin=len(self.ops))
        self.ops.append(op)
        if update:
            node.op, node.number, outputs = ir.APPLY, len(self.calls), inputs
            self.calls.append(update.call)
        elif mark:
            node.op, node.number = ir.APPLY if mark[1] == APPLY_MARK else ir.SUMMARY, int(mark[2] or 0)
            outputs = inputs
        elif _is_inlined(op) or self._is_compiled_update(op):
            self.asks_for_xla |= graphs.is_compiled_call(op)
            (body,) = graphs.bodies_of(op)
            return self._read(body, inputs, body.outputs[: len(op.outputs)], nodes)
        elif graphs.has_bodies(op):
            outputs = self._loop(op, node) if kind.endswith("While") else self._with_bodies(op, node)
        elif _is_of_a_dataset_loop(op):
            outputs = self._dataset_loop(op, node)
        else:
            outputs = node.outputs = list(map(self.tensor_like, op.outputs))
            marked, _, number = op.get_attr("token").decode().partition(" ") if kind == "PyFunc" else ("", "", "")
            if marked in _MARKED_BY_TOKEN:
                node.op, node.number = marked, int(number)
        if any(each.op in ir.CHECKS for each in node.with_bodies()):
            self._checks[op] = [node]
        if node.op == ir.APPLY:
            node.inputs = self._gradients_for(node.number, inputs)
        nodes += [*self._in_place_of(op, node), *self._terms.beside(node)]
        return outputs

    def _gradients_for(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs of an optimizer call, with a `ShardedEmbedding`'s unsummed rows in place of the sums.

        Records those gradients in the call's `keys_a_row`.
        """
        call = self.calls[number]
        given, gradients, keys_a_row = iter(inputs), [], []
        for place, (variable, width) in enumerate(zip(call.variables, call.widths)):
            own = list(itertools.islice(given, width))
            table = tables.around(raw(variable))
            if isinstance(table, tables.Table) and width == 2:
                keeps_lookups_apart = not (table.sparse_updates or sees_only_sums(call.optimizer))
                own, keys = self._terms.of(own[0], own[1], keeps_lookups_apart)
                # `sparse_updates` takes one sum for each row, whatever the step has made of the gradient.
                if keys or table.sparse_updates:
                    keys_a_row.append((place, keys or 1))
            gradients += own
        self.calls[number] = call._replace(keys_a_row=tuple(keys_a_row))
        return gradients

    def _is_compiled_update(self, op: tf.Operation) -> bool:
        """XLA cannot compile a collective, so it gets the regions of such a function instead."""
        if not (self._takes_update and op.type in _CALLS):
            return False
        (body,) = graphs.bodies_of(op)
        return bool(self._updates_in(body)) or any(map(self._is_compiled_update, body.get_operations()))

    def _in_place_of(self, op: tf.Operation, node: Node) -> list[Node]:
        variable = self.variables.get(node.inputs[0]) if node.inputs else None
        if node.op == "VariableShape" and variable is not None and variable.shape.is_fully_defined():
            # A table that lives on owners has no rows here.
            constant = Node(node.name, "Const", [], node.outputs)
            constant.definition.attr["dtype"].type = node.outputs[0].dtype.as_datatype_enum
            shape = tf.make_tensor_proto(variable.shape.as_list(), node.outputs[0].dtype, [variable.shape.rank])
            constant.definition.attr["value"].tensor.CopyFrom(shape)
            return [constant]
        if draws.is_draw(node):
            state, slot = self._slot_of(next(self._draws), node)
            self.random_state = self.random_state or {self.new(tf.resource, ()): state}
            return draws.in_place_of(node, next(iter(self.random_state)), slot, self.new)
        node.runs_once = not node.bodies and self._runs_once(op, node)
        return [node]

    def _runs_once(self, op: tf.Operation, node: Node) -> bool:
        handles = [tensor for tensor in node.inputs if tensor.dtype is tf.resource]
        if node.op in _TABLE_READS and handles[0] in self.constants:
            return not self._is_copied(self.constants[handles[0]])
        if handles:
            return not all(handle in self.variables for handle in handles)
        return "PyFunc" in node.op or (graphs.is_stateful(op) and node.op not in (*_WITHOUT_STATE, *_MARKED_BY_TOKEN))

    def _loop(self, op: tf.Operation, node: Node) -> list[Tensor]:
        """What the loop never changes is used directly."""
        (condition, body), given = graphs.bodies_of(op), node.inputs
        carried = [at for at in range(len(given)) if not _is_unchanged(body.inputs[at], body.outputs[at])]
        node.op, node.inputs, node.bodies = ir.WHILE, [given[at] for at in carried], []
        for traced, outputs in ((condition, condition.outputs[:1]), (body, [body.outputs[at] for at in carried])):
            own = {at: self.tensor_like(body.inputs[at]) for at in carried}
            node.bodies.append(self.graph(traced, _replacing(given, own), list(own.values()), outputs))
        results = {at: self.tensor_like(body.inputs[at]) for at in carried}
        node.outputs = list(results.values())
        return _replacing(given, results)

    def _dataset_loop(self, op: tf.Operation, node: Node) -> list[Tensor]:
        """Its inputs are the dataset and the first state. Its body takes a state and an element."""
        body, count = graphs.function_of_dataset(op), len(node.inputs) - len(op.get_attr("Targuments"))
        node.inputs, captured = node.inputs[:count], node.inputs[count:]
        own = list(map(self.tensor_like, body.inputs[: len(body.inputs) - len(captured)]))
        node.bodies = [self.graph(body, [*own, *captured], own, body.outputs)]
        node.outputs = list(map(self.tensor_like, op.outputs))
        return node.outputs

    def _with_bodies(self, op: tf.Operation, node: Node) -> list[Tensor]:
        count, bodies = len(op.outputs), graphs.bodies_of(op)
        mark = re.search(rf"{OWN_ROWS_MARK}_(\d+)_([a-z]*)", op.get_attr("f").name) if op.type in _CALLS else None
        if mark:
            node.op, node.number, node.outputs = ir.OWN_ROWS, int(mark[1]), list(map(self.tensor_like, op.outputs))
            node.definition.attr["kind"].s, own = mark[2].encode(), list(map(self.tensor_like, bodies[0].inputs))
            node.bodies = [self.graph(bodies[0], own, own, bodies[0].outputs[:count])]
            return node.outputs
        chosen = 0 if op.type in _CALLS else 1
        node.op, node.inputs, given = ir.BRANCH if chosen else ir.COMPILED, node.inputs[:chosen], node.inputs[chosen:]
        node.bodies = [self.graph(body, given, [], body.outputs[:count]) for body in bodies]
        outputs = []
        for output, results in zip(op.outputs, zip(*(body.outputs for body in node.bodies))):
            is_handed_on = len(set(results)) == 1 and results[0] in given
            outputs.append(results[0] if is_handed_on else self.tensor_like(output))
        made = [at for at, tensor in enumerate(outputs) if tensor not in given]
        for body in node.bodies:
            body.outputs = [body.outputs[at] for at in made]
        node.outputs = [outputs[at] for at in made]
        return outputs


def _is_inlined(op: tf.Operation) -> bool:
    if op.type in _CALLS:
        return not graphs.is_compiled_call(op) and OWN_ROWS_MARK not in op.get_attr("f").name
    return graphs.is_direct_call(op)


def _is_of_a_dataset_loop(op: tf.Operation) -> bool:
    """AutoGraph makes a `scan` of a loop's body, a `take_while` of its `break`, and a `reduce` that runs them."""
    if op.type not in (ir.SCAN, ir.TAKE_WHILE):
        return op.type == ir.REDUCE
    users = op.outputs[0].consumers()
    return len(users) == 1 and users[0].inputs[0] is op.outputs[0] and _is_of_a_dataset_loop(users[0])


def _replacing(tensors: Sequence[Tensor], others: Mapping[int, Tensor]) -> list[Tensor]:
    return [others.get(at, tensor) for at, tensor in enumerate(tensors)]


def _is_refined(given: Tensor, copy: tf.Tensor) -> bool:
    """Whether Python has told TensorFlow more of the copy's shape."""
    dtype, shape = graphs.type_of(copy)
    return dtype not in (tf.resource, tf.variant) and shape is not None and shape != given.shape


def _is_unchanged(before: tf.Tensor, after: tf.Tensor) -> bool:
    while after.op.type == "Identity":
        after = after.op.inputs[0]
    return after is before or before.dtype == tf.resource

"""Makes the slices that a graph's optimizer calls and writes need, with as little communication as it can.

A slice is asked for at the end of a chain of ops, and the request goes back along the chain for as long as the ops work
element by element. It ends at a sharded variable, at a product whose rows can move, or else at a reduce-scatter.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from typing import Sequence

import tensorflow as tf

from autodist_ray.comm.schedule import is_cheaper_to_move_rows
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.compiler.partition.placements import REPLICATED, Rows
from autodist_ray.compiler.partition.sizes import estimated
from autodist_ray.compiler.partition.values import numbers
from autodist_ray.compiler.rules.elementwise import ELEMENTWISE
from autodist_ray.compiler.sharding import graph_edit, ops
from autodist_ray.compiler.sharding.graph_edit import Editor
from autodist_ray.compiler.sharding.moving import has_rows_outside, sums_over_rows
from autodist_ray.compiler.sharding.ops import Cut, Detail
from autodist_ray.compiler.sharding.products import PRODUCTS, Product, product_of

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
# Where the result has the shape of the first input, it has its values too.
_MAY_CHANGE_NOTHING = ("Reshape", "BroadcastTo", "Sum", "EnsureShape")
# A request goes back no further, which keeps the recursion shallow.
_MOST_OPS_BACK = 40


def knows(node: Node, editor: Editor) -> bool:
    """Whether this pass or the next can rewrite a node that uses a sharded variable."""
    if node.op == "ResourceGather":
        return not node.definition.attr["batch_dims"].i
    if not node.op.startswith("ResourceApply"):
        return node.op == "ReadVariableOp" or node.op in _WRITES
    # TensorFlow's fused updates all work element by element.
    cuts = [editor.stored[each].cut if each in editor.stored else None for each in node.inputs if _is_handle(each)]
    shapes = {editor.shape(each) for each in node.inputs if not _is_handle(each)}
    return (
        cuts[0] is not None and all(each and each[:2] == cuts[0][:2] for each in cuts) and shapes <= {(), cuts[0].shape}
    )


def make_slices(graph: Graph, editor: Editor, lengths: Sequence[Sequence[int]]) -> None:
    slicer = _Slicer(graph, editor, lengths)
    graph.nodes = [slicer.with_sliced_writes(node) for node in graph.nodes]
    if editor.looks_back:
        graph.nodes = [slicer.with_moved_rows(node) for node in graph.nodes]
    graph.nodes = [each for node in [None, *graph.nodes] for each in slicer.with_followers(node)]
    graph.nodes = graph.needed_for(graph.outputs)


class _Slicer:
    def __init__(self, graph: Graph, editor: Editor, lengths: Sequence[Sequence[int]]) -> None:
        self._editor, self._lengths = editor, lengths
        self._producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        self._slices: dict[tuple[Tensor, int], Tensor] = {}
        """By the whole tensor and the axis."""
        self._followers: dict[Tensor | None, list[Node]] = defaultdict(list)
        """The new nodes that come just after a tensor is made. Under None are those that begin the graph."""
        self._homes: dict[Tensor, tuple[Cut, bool | None]] = {}
        """For the tensors whose slices take no collective, or are made anyway: their cut, and `Stored.moves_rows`."""

    def with_followers(self, node: Node | None) -> list[Node]:
        if node is None:
            return self._followers[None]
        return [node, *(each for tensor in node.outputs for each in self._followers.get(tensor, ()))]

    def with_sliced_writes(self, node: Node) -> Node:
        editor = self._editor
        if node.op == ir.APPLY:
            call, places = (
                editor.step.calls[node.number],
                [0, *itertools.accumulate(editor.step.calls[node.number].widths)],
            )
            for variable, width, place in zip(call.variables, call.widths, places):
                stored = editor.by_variable.get(id(raw(variable)))
                if stored and width == 1:
                    node.inputs[place] = self._slice_of(node.inputs[place], stored.cut, stored.moves_rows, node)
        elif node.writes and node.inputs[0] in editor.stored:
            _, cut, moves_rows = editor.stored[node.inputs[0]]
            for place, tensor in enumerate(node.inputs):
                if _is_handle(tensor):
                    node.inputs[place] = editor.handles[tensor]
                elif node.op in _WRITES or editor.shape(tensor):
                    node.inputs[place] = self._slice_of(tensor, cut, moves_rows, node)
            node.on_slices = True
        return node

    def with_moved_rows(self, node: Node) -> Node:
        """Call it on the nodes in order."""
        self._note_home(node)
        if node.op in PRODUCTS:
            return self._times_slice(node) or node
        if node.op in ("ResourceGather", "GatherV2"):
            return self._looked_up(node) or node
        if node.op in ("Sum", "L2Loss") and node.inputs[0] in self._homes and self._sums_everything(node):
            own = self._slice_of(node.inputs[0], *self._homes[node.inputs[0]], node)
            return graph_edit.on_slices(node, [own, *node.inputs[1:]], node.outputs)
        return node

    def _note_home(self, node: Node) -> None:
        if len(node.outputs) != 1 or node.outputs[0] in self._homes:
            return
        (tensor,), editor = node.outputs, self._editor
        if node.op == "ReadVariableOp" and node.inputs[0] in editor.stored:
            self._homes[tensor] = editor.stored[node.inputs[0]][1:]
        elif node.op == "Transpose" and node.inputs[0] in self._homes and (order := self._order(node)):
            cut, moves_rows = self._homes[node.inputs[0]]
            shape = tuple(cut.shape[axis] for axis in order)
            self._homes[tensor] = Cut(shape, order.index(cut.axis), cut.label), moves_rows
        elif operands := self._operands(node):
            # An operand with no home is cut where it lies, which takes no collective only if it is replicated.
            homes = [self._homes[each] for each in operands if each in self._homes]
            others = [editor.facts(each).placement for each in operands if each not in self._homes]
            if homes and all(placement == REPLICATED for placement in others):
                self._homes[tensor] = homes[0]

    def _slice_of(self, tensor: Tensor, cut: Cut, moves_rows: bool | None, user: Node, depth: int = 0) -> Tensor:
        if (tensor, cut.axis) in self._slices and self._editor.shape(tensor) == cut.shape:
            return self._slices[tensor, cut.axis]
        producer = self._producers.get(tensor)
        nodes: list[Node] | Tensor = []
        if producer and self._editor.looks_back and self._editor.shape(tensor) == cut.shape and depth < _MOST_OPS_BACK:
            nodes = self._made_as_a_slice(producer, cut, moves_rows, depth + 1)
        if isinstance(nodes, Tensor):
            own = nodes
        else:
            nodes = nodes or self._scattered(tensor, cut, user)
            self._followers[tensor if producer else None] += nodes
            own = nodes[-1].outputs[0]
        if self._editor.shape(tensor) == cut.shape:
            self._slices[tensor, cut.axis] = own
            self._homes.setdefault(tensor, (cut, moves_rows))
        return own

    def _made_as_a_slice(self, node: Node, cut: Cut, moves_rows: bool | None, depth: int) -> list[Node] | Tensor:
        """The nodes that make the slice of a node's result, or that slice if no node is needed. Empty if none can."""
        editor, own = self._editor, self._editor.slice_like(node.outputs[0], cut)
        if node.op == "ReadVariableOp" and node.inputs[0] in editor.stored:
            is_alike = editor.stored[node.inputs[0]].cut.axis == cut.axis
            return [graph_edit.on_slices(node, [editor.handles[node.inputs[0]]], [own])] if is_alike else []
        if moved := self._with_moved_factors(node, cut, moves_rows, own):
            return [moved]
        if node.op == "Transpose" and (order := self._order(node)):
            before = Cut(tuple(cut.shape[order.index(axis)] for axis in range(len(order))), order[cut.axis], cut.label)
            given = self._slice_of(node.inputs[0], before, moves_rows, node, depth)
            return [graph_edit.on_slices(node, [given, node.inputs[1]], [own])]
        operands = self._operands(node)
        # Several gradients, as of a tied weight, are added up before they travel, unless some need not travel.
        if not operands or (len(operands) > 1 and not any(self._stays(each, cut, moves_rows) for each in operands)):
            return []
        given_slices = {each: self._slice_of(each, cut, moves_rows, node, depth) for each in operands}
        if node.op in _MAY_CHANGE_NOTHING:
            return given_slices[node.inputs[0]]
        return [graph_edit.on_slices(node, [given_slices.get(each, each) for each in node.inputs], [own])]

    def _stays(self, tensor: Tensor, cut: Cut, moves_rows: bool | None, depth: int = 0) -> bool:
        """A guess at whether a tensor's slice can be had with no reduce-scatter."""
        node = self._producers.get(tensor)
        if (tensor, cut.axis) in self._slices or self._editor.facts(tensor).placement == REPLICATED:
            return True
        if node is None or depth > 4:
            return False
        if node.op == "Transpose" or self._with_moved_factors(node, cut, moves_rows, tensor):
            return True
        return any(self._stays(each, cut, moves_rows, depth + 1) for each in self._operands(node))

    def _scattered(self, tensor: Tensor, cut: Cut, user: Node) -> list[Node]:
        token, beside = self._editor.tensor(tf.bool, ()), dataclasses.replace(user, after=())
        return [
            graph_edit.new_node(ops.BEGIN_SCATTER, beside, [tensor], token, Detail(cut)),
            graph_edit.new_node(ops.END_SCATTER, beside, [token], self._editor.slice_like(tensor, cut), Detail(cut)),
        ]

    def _operands(self, node: Node) -> list[Tensor]:
        """The inputs that have the result's shape, if each element of the result needs only theirs, and scalars."""
        shape = self._editor.shape(node.outputs[0]) if len(node.outputs) == 1 else None
        if not shape or not node.outputs[0].dtype.is_floating:
            return []
        if node.op in _MAY_CHANGE_NOTHING:
            return node.inputs[:1] if self._editor.shape(node.inputs[0]) == shape else []
        if node.op not in ELEMENTWISE or node.has_effects:
            return []
        operands = [each for each in dict.fromkeys(node.inputs) if self._editor.shape(each) != ()]
        return (
            operands if all(self._editor.shape(each) == shape and each.dtype.is_floating for each in operands) else []
        )

    def _order(self, transpose: Node) -> list[int] | None:
        order = numbers(self._editor.facts(transpose.inputs[1]).value)
        return order and [axis % len(order) for axis in order]

    def _sums_everything(self, node: Node) -> bool:
        return self._editor.shape(node.outputs[0]) == () and node.outputs[0].dtype.is_floating

    def _product(self, node: Node) -> Product | None:
        return product_of(self._editor.originals.get(node), self._editor.propagation)

    def _times_slice(self, node: Node) -> Node | None:
        """In place of a product of rows and a sharded weight."""
        found = self._product(node)
        for product in (found, found.swapped()) if found else ():
            (rows, weight), letters = product.factors, product.letters
            if weight not in self._homes or not has_rows_outside(self._editor.facts(rows), *letters):
                continue
            cut, moves_rows = self._homes[weight]
            is_summed = letters[1][cut.axis] in letters[0]
            in_slices, whole = (rows, node.outputs[0]) if is_summed else (node.outputs[0], rows)
            if self._moves(moves_rows, cut, in_slices, whole):
                inputs = [rows, self._slice_of(weight, cut, moves_rows, node)]
                detail = Detail(cut, letters, product.result)
                return graph_edit.new_node(ops.TIMES_SLICE, node, inputs, node.outputs[0], detail)
        return None

    def _with_moved_factors(self, node: Node, cut: Cut, moves_rows: bool | None, own: Tensor) -> Node | None:
        """The node that makes the slice `own` of a gradient where it is stored."""
        facts = self._editor.facts
        if node.op == "UnsortedSegmentSum":
            values, ids, _ = node.inputs
            placement = facts(ids).placement
            is_of_rows = isinstance(placement, Rows) and len(facts(ids).dims or ()) == 1
            if cut.axis or not (is_of_rows and self._moves(moves_rows, cut, None, values)):
                return None
            return graph_edit.new_node(ops.SLICE_OF_ROW_SUMS, node, [values, ids], own, Detail(cut))
        product = self._product(node)
        if product is None:
            return None
        product = product if product.result[cut.axis] in product.letters[0] else product.swapped()
        first, second = map(facts, product.factors)
        is_at_hand = first.placement == second.placement == REPLICATED
        if is_at_hand or (
            sums_over_rows(first, second, product.letters) and self._moves(moves_rows, cut, *product.factors)
        ):
            detail = Detail(cut, product.letters, product.result)
            return graph_edit.new_node(ops.SLICE_OF_PRODUCT, node, product.factors, own, detail)
        return None

    def _looked_up(self, node: Node) -> Node | None:
        editor, (table, ids, *axis) = self._editor, node.inputs
        home = editor.stored[table][1:] if table in editor.stored else self._homes.get(table)
        is_by_rows = all(numbers(editor.facts(each).value) == [0] for each in axis)
        if home is None or not is_by_rows or node.definition.attr["batch_dims"].i or editor.facts(ids).dims is None:
            return None
        cut, moves_rows = home
        if cut.axis or moves_rows is False:
            return None
        own = editor.handles[table] if table in editor.stored else self._slice_of(table, cut, moves_rows, node)
        return graph_edit.new_node(ops.LOOK_UP, node, [own, ids], node.outputs[0], Detail(cut))

    def _moves(self, moves_rows: bool | None, cut: Cut, in_slices: Tensor | None, whole: Tensor) -> bool:
        """Whether to send each replica a slice of one tensor of rows and all of another, in place of the weight."""
        if moves_rows is not None:
            return moves_rows
        counts = [0 if tensor is None else self._elements_of_a_replica(tensor) for tensor in (in_slices, whole)]
        sliced_bytes, whole_bytes, weight_bytes = (
            count * whole.dtype.size for count in (*counts, math.prod(cut.shape))
        )
        return is_cheaper_to_move_rows(sliced_bytes, whole_bytes, weight_bytes, len(self._lengths[0]))

    def _elements_of_a_replica(self, tensor: Tensor) -> float:
        """Infinite if the shapes of the batch do not tell."""
        dims, rows = self._editor.facts(tensor).dims, list(map(sum, self._lengths))
        sizes = [math.inf] if dims is None else [estimated(size, rows, math.inf) for size in dims]
        return math.prod(sizes) / len(self._lengths[0])


def _is_handle(tensor: Tensor) -> bool:
    return tensor.dtype is tf.resource

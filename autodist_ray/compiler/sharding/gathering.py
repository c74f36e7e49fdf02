"""Gathers a sharded weight just before each use that needs it whole.

A backward pass uses the very tensor that the forward pass has read, which would keep every weight whole between the
two. So a weight's read, and what the step derives from weights alone, such as a cast, a transpose or LoRA's merged
kernel, is made again for each use.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.compiler.sharding import graph_edit, ops
from autodist_ray.compiler.sharding.graph_edit import Editor
from autodist_ray.compiler.sharding.ops import Detail

# So many weights stay whole for further uses, as for the steps of an RNN that is unrolled.
_KEPT = 2
# What is derived from a weight is made again only if it has at least this fraction of the weight's elements.
_LARGE = 1 / 8
_LONGEST_CHAIN = 20


def gather_for_other_uses(graph: Graph, editor: Editor) -> None:
    graph.nodes = [each for node in graph.nodes for each in _without_lookups(node, editor)]
    gatherer = _Gatherer(_made_again(graph, editor), editor)
    for node in graph.nodes:
        gatherer.add(node)
    graph.outputs = list(map(gatherer.whole, graph.outputs))
    graph.nodes = gatherer.nodes
    graph.nodes = graph.needed_for(graph.outputs)


def _without_lookups(node: Node, editor: Editor) -> list[Node]:
    """A lookup whose rows do not move reads the table, and gathers from that."""
    if node.op != "ResourceGather" or node.inputs[0] not in editor.stored:
        return [node]
    (handle, ids), dtype = node.inputs, node.outputs[0].dtype
    table = editor.tensor(dtype, editor.stored[handle].cut.shape)
    axis = graph_edit.new_node("Const", node, [], editor.tensor(tf.int32, ()))
    axis.definition.attr["dtype"].type = tf.int32.as_datatype_enum
    axis.definition.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0))
    gather = graph_edit.new_node("GatherV2", node, [table, ids, *axis.outputs], node.outputs[0])
    gather.definition.attr["batch_dims"].i = 0
    for name, own in ("Tparams", dtype), ("Tindices", ids.dtype), ("Taxis", tf.int32):
        gather.definition.attr[name].type = own.as_datatype_enum
    return [graph_edit.read(node, handle, table), axis, gather]


def _made_again(graph: Graph, editor: Editor) -> dict[Tensor, Node]:
    """The tensors that are made anew for each use, with the node that makes each."""
    chains: dict[Tensor, int] = {}
    """For each tensor that owes nothing to the batch, how many ops lead to it."""
    sources: dict[Tensor, int] = {}
    """For each that comes from a sharded weight, the elements of that weight."""
    producers = {node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1 and not node.on_slices}
    for tensor, node in producers.items():
        is_pure = not (node.has_effects or node.uses_resource or node.bodies or node.op in ops.ALL)
        if node.op == "ReadVariableOp":
            chains[tensor] = 0
            if node.inputs[0] in editor.stored:
                sources[tensor] = editor.elements(tensor)
        elif is_pure and all(chains.get(each, _LONGEST_CHAIN) < _LONGEST_CHAIN for each in node.inputs):
            chains[tensor] = 1 + max((chains[each] for each in node.inputs), default=0)
            source = max((sources.get(each, 0) for each in node.inputs), default=0)
            if source and editor.elements(tensor) > _LARGE * source:
                sources[tensor] = source
    # Those also take along the large tensors that they are made from, such as the product of LoRA's two matrices.
    for tensor in reversed(list(producers)):
        for each in producers[tensor].inputs if tensor in sources and chains[tensor] else ():
            if chains[each] and producers[each].inputs and editor.elements(each) > _LARGE * sources[tensor]:
                sources.setdefault(each, sources[tensor])
    return {tensor: producers[tensor] for tensor in sources}


class _Gatherer:
    def __init__(self, made_again: dict[Tensor, Node], editor: Editor) -> None:
        self.nodes: list[Node] = []
        self._made_again, self._editor = made_again, editor
        self._slices: dict[Tensor, Tensor] = {}
        """By the weight's read."""
        self._recent: dict[Tensor, Tensor] = {}
        """The latest that were used come last."""
        self._latest: list[Node] = []
        """The end of the last gather, if there has been one."""

    def add(self, node: Node) -> None:
        editor = self._editor
        if not (node.outputs and node.outputs[0] in self._made_again):
            wanted = [each for each in dict.fromkeys(node.needs) if each in self._made_again]
            if wanted:
                graph_edit.substitute(node, {each: self.whole(each) for each in wanted})
            self.nodes.append(node)
        elif node.op == "ReadVariableOp":
            # The slice is read where the weight was, since the variable may be written before the weight is used.
            (handle,), (value,) = node.inputs, node.outputs
            self._slices[value] = editor.slice_like(value, editor.stored[handle].cut)
            self.nodes.append(graph_edit.on_slices(node, [editor.handles[handle]], [self._slices[value]]))

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor not in self._made_again:
            return tensor
        made = self._recent.pop(tensor, None) or self._made(tensor, {})
        self._recent = dict([*self._recent.items(), (tensor, made)][-_KEPT:])
        return made

    def _made(self, tensor: Tensor, for_this_use: dict[Tensor, Tensor]) -> Tensor:
        if tensor not in self._made_again:
            return tensor
        if known := for_this_use.get(tensor) or self._recent.get(tensor):
            return known
        editor, node = self._editor, self._made_again[tensor]
        made = for_this_use[tensor] = editor.tensor(tensor.dtype, editor.shape(tensor))
        if tensor in self._slices:
            self._gather(node, self._slices[tensor], made)
        elif node.op == "Cast" and node.inputs[0] in self._slices and tensor.dtype.is_floating:
            # Under mixed precision, that halves the bytes.
            own = self._slices[node.inputs[0]]
            narrow = editor.tensor(tensor.dtype, own.shape)
            self.nodes.append(graph_edit.on_slices(node, [own], [narrow]))
            self._gather(self._made_again[node.inputs[0]], narrow, made)
        else:
            inputs = [self._made(each, for_this_use) for each in node.inputs]
            # TensorFlow would otherwise find the copies of an op equal, and run one of them at the start of the step.
            after = [*node.after, *self._latest]
            self.nodes.append(dataclasses.replace(node, inputs=inputs, outputs=[made], after=after))
        return made

    def _gather(self, read: Node, own: Tensor, whole: Tensor) -> None:
        token, detail = self._editor.tensor(tf.bool, ()), Detail(self._editor.stored[read.inputs[0]].cut)
        self.nodes.append(graph_edit.new_node(ops.BEGIN_GATHER, read, [own], token, detail))
        self.nodes.append(graph_edit.new_node(ops.END_GATHER, read, [token], whole, detail))
        self._latest = self.nodes[-1:]

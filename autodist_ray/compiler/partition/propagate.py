"""Gives every tensor of a step a placement, and every node a way to run. Pure: a step in, tables out."""

from __future__ import annotations

import itertools
import math
from typing import Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Step, Tensor
from autodist_ray.compiler.partition import cells, values
from autodist_ray.compiler.partition.placements import (
    REPLICATED,
    SUMMED,
    Base,
    Facts,
    Partial,
    Placement,
    Rows,
    as_dims,
)
from autodist_ray.compiler.partition.sizes import Origin, Size, Symbol, of_symbol, product
from autodist_ray.compiler.rules import indexing, signatures
from autodist_ray.compiler.rules.registry import (
    ADDS,
    RULES,
    SCALES,
    SIGNATURES,
    Choice,
    NotKnown,
    Signature,
    Site,
    SomeDims,
    Unsplittable,
)

T = TypeVar("T")
# Without these there would be no step to run.
_STRUCTURAL = {ir.WHILE, ir.BRANCH, ir.COMPILED, ir.APPLY, "ReadVariableOp"}
_STRUCTURAL |= {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
_IGNORE_ELEMENTS = {"Identity", "AddN", "ZerosLike", "TensorListLength", "TensorListElementShape", "TensorListResize"}
_IGNORE_ELEMENTS |= {"OptionalHasValue", "OptionalNone"}
_MEASURES = ("Shape", "ShapeN", "Size", "Rank")
_MAX_SHAPE_ELEMENTS = 16


def propagate(
    step: Step,
    inputs: Sequence[Facts],
    bases: Sequence[Base],
    variables: Mapping[Tensor, Placement],
    on_gpus: bool = False,
    uses_rules: bool = True,
) -> Propagation:
    """`variables` are those that are not replicated, by handle. Without rules, every op gets its inputs whole."""
    try:
        return Propagation(step, inputs, bases, variables, on_gpus, uses_rules)
    except Unsplittable:
        return Propagation(step, inputs, bases, variables, on_gpus, False)


class Propagation:
    def __init__(
        self,
        step: Step,
        inputs: Sequence[Facts],
        bases: Sequence[Base],
        variables: Mapping[Tensor, Placement],
        on_gpus: bool,
        uses_rules: bool,
    ) -> None:
        self.step, self.bases, self.on_gpus, self.uses_rules = step, bases, on_gpus, uses_rules
        self.facts: dict[Tensor, Facts] = {}
        self.choices: dict[Node, Choice] = {}
        self.returns: dict[Graph, Sequence[Placement]] = {step.graph: [REPLICATED] * len(step.graph.outputs)}
        """How each graph hands its outputs on."""
        self.is_compiled = False
        """While in a function that XLA compiles."""
        self.families = cells.families(step.graph)
        self._only_summed = _only_summed(step)
        """Tensors that reach nothing but sums, such as an optimizer's."""
        outer = {tensor.number for tensor in (*step.graph.inputs, *step.constants)}
        outer.update(tensor.number for node in step.graph.nodes for tensor in node.outputs)
        self.cells = cells.Cells(lambda symbol: symbol.tensor < 0 or symbol.tensor in outer)
        self._variables, self._changes = variables, -1
        for tensor in (*step.variables, *step.constants):
            self.facts[tensor] = _completed(tensor, Facts(REPLICATED, None))
        while self._changes != self.cells.changes:
            self._changes = self.cells.changes
            self.run(step.graph, inputs)
        self._check_lists()
        self.tensors = {tensor.number: tensor for tensor in self.facts}

    def placement_of(self, handle: Tensor) -> Placement:
        return self._variables.get(handle, REPLICATED)

    def run(self, graph: Graph, inputs: Sequence[Facts]) -> list[Facts]:
        """Go through a graph once. Returns what is known of its outputs."""
        self.facts.update((tensor, _completed(tensor, facts)) for tensor, facts in zip(graph.inputs, inputs))
        for node in graph.nodes:
            self._visit(Site(node, [self.facts[tensor] for tensor in node.inputs], self))
        return [self.facts[tensor] for tensor in graph.outputs]

    def exchanged_for(self, node: Node) -> list[Tensor]:
        """The tensors that must be made whole before a node runs. A loop would otherwise do so at each iteration."""
        wanted = zip(node.inputs, self.choices[node].inputs)
        found = [tensor for tensor, placement in wanted if self.facts[tensor].needs_exchange(placement)]
        if node.op in (ir.WHILE, ir.COMPILED):
            inside = {tensor for body in node.bodies for tensor in self._exchanged_in(body)}
            found += [tensor for tensor in node.captured if tensor in inside]
        return found

    def exchanged_at_end(self, graph: Graph) -> list[Tensor]:
        wanted = zip(graph.outputs, self.returns[graph])
        return [tensor for tensor, placement in wanted if self.facts[tensor].needs_exchange(placement)]

    def communicates(self, node: Node) -> bool:
        """Whether its bodies wait for other replicas, or leave the graph in any other way."""
        inside = [each for body in node.bodies for each in body.walk()]
        leaves = any(
            self.choices[each].exchanges or each.runs_once or each.op in (ir.APPLY, ir.SUMMARY) for each in inside
        )
        waits = lambda body: any(self.exchanged_for(each) for each in body.nodes) or self.exchanged_at_end(body)
        return leaves or any(waits(body) for each in (node, *inside) for body in each.bodies)

    def _exchanged_in(self, graph: Graph) -> Iterator[Tensor]:
        yield from self.exchanged_at_end(graph)
        for node in graph.nodes:
            yield from self.exchanged_for(node)

    def _visit(self, site: Site) -> None:
        node = site.node
        if node.op in (ir.OWN_ROWS, ir.MAP_ROWS):
            self._run_whole(node.bodies[0])
        signature = _attempt(SIGNATURES.get(node.op), site) if self.uses_rules else None
        choice = self.choices[node] = self._choose(site, signature)
        if choice.facts:
            self.facts.update((tensor, _completed(tensor, facts)) for tensor, facts in zip(node.outputs, choice.facts))
            return
        dims = choice.dims or (signature and _attempt(lambda _: signatures.output_dims(site, signature), site)) or ()
        known = values.evaluate(node, site.inputs) if self.uses_rules else None
        is_free = choice.can_repeat and not node.has_effects and all(map(_is_at_hand, site.inputs, choice.inputs))
        own_rows = choice.own_rows or _attempt(lambda _: indexing.own_rows_after(site, choice), site)
        for index, (tensor, placement) in enumerate(zip(node.outputs, choice.outputs)):
            facts = Facts(
                placement,
                as_dims(dims[index] if index < len(dims) else None),
                known[index] if known else None,
                is_free and isinstance(placement, Rows),
                None if index else own_rows,
                _broadcast_axes(site, index),
            )
            self.facts[tensor] = _completed(tensor, facts)

    def _run_whole(self, body: Graph) -> None:
        before, self.uses_rules = self.uses_rules, False
        self.run(body, [Facts(REPLICATED, None)] * len(body.inputs))
        self.uses_rules, self.returns[body] = before, [REPLICATED] * len(body.outputs)

    def _choose(self, site: Site, signature: Signature | None) -> Choice:
        node = site.node
        whole = Choice([REPLICATED] * len(node.inputs), [REPLICATED] * len(node.outputs))
        if node.runs_once or not (self.uses_rules or node.op in _STRUCTURAL):
            return whole
        choice = _attempt(RULES.get(node.op), site) or _attempt(lambda _: self._generic(site, signature), site)
        if choice is None:
            return whole
        for index, (tensor, placement) in enumerate(zip(node.outputs, choice.outputs)):
            has_rank = tensor.shape is not None or choice.facts or (index < len(choice.dims) and choice.dims[index])
            if isinstance(placement, Rows) and not has_rank:
                return whole
        # A sum of what every replica can make for itself is cheaper than an exchange.
        is_at_hand = (
            node.inputs
            and not node.uses_resource
            and all(each.is_free or each.placement == REPLICATED for each in site.inputs)
        )
        is_sum = any(isinstance(placement, Partial) for placement in choice.outputs)
        return whole if is_at_hand and is_sum and choice.can_repeat else choice

    def _generic(self, site: Site, signature: Signature | None) -> Choice | None:
        """Rows of data lead, then a costly op on the whole batch, then partial sums, then rows that are free."""

        def led_by(signature: Signature, is_free: bool) -> Choice | None:
            leads = (at for at, facts in enumerate(site.inputs) if facts.is_free == is_free)
            return next(filter(None, (signatures.along_input(site, signature, at) for at in leads)), None)

        if signature is None:
            return self._linear(site, None)
        choice = led_by(signature, False)
        if choice is None and signature.is_costly:
            first = next(labels[0] for labels in signature.inputs if labels)
            choice = led_by(signature, True) or signatures.along_batch(
                site, signature, [first] * (first in signature.outputs[0])
            )
        choice = choice or self._linear(site, signature) or led_by(signature, True)
        if choice is None and signature.creates:
            return signatures.along_batch(site, signature, signature.outputs[0])
        return choice

    def _linear(self, site: Site, signature: Signature | None) -> Choice | None:
        """A sum stays in its terms, unless the op makes it larger and it will have to be added up later."""
        node, places = site.node, range(len(site.inputs))
        linear = places[ADDS.get(node.op) or SCALES.get(node.op) or slice(0)]
        terms = [at for at in linear if site.inputs[at].placement == SUMMED]
        if not terms:
            return None
        dims = signatures.output_dims(site, signature)[0] if signature else node.outputs[0].shape
        # A tensor as long as the batch will meet rows, which need it added up.
        stays = node.outputs[0] in self._only_summed and not any(base.total in (dims or ()) for base in self.bases)
        grows = node.op not in ("Pack", "ConcatV2") and all(_is_larger(dims, site.inputs[at]) for at in terms)
        if grows and not stays:
            return None
        summed = linear if node.op in ADDS else terms[:1]
        return Choice([SUMMED if at in summed else REPLICATED for at in places], [SUMMED] * len(node.outputs))

    def _check_lists(self) -> None:
        """A list of slices cannot be gathered, so every op on one needs a rule."""
        for node in self.step.graph.walk():
            if not (node.bodies or node.op in _IGNORE_ELEMENTS or self.choices[node].facts or node.op in _MEASURES):
                for tensor in (each for each in (*node.inputs, *node.outputs) if each.dtype is tf.variant):
                    element = self.cells.read(("list", self.families[tensor]))
                    if element and element.placement != REPLICATED:
                        raise Unsplittable


def _attempt(function: Callable[[Site], T | None] | None, site: Site) -> T | None:
    try:
        return function(site) if function else None
    except NotKnown:
        return None


def _is_at_hand(facts: Facts, wanted: Placement) -> bool:
    """Whether every replica has an input whole, or can make it so by itself."""
    return facts.is_free or facts.placement == REPLICATED or facts.needs_exchange(wanted)


def _is_larger(dims: SomeDims, given: Facts) -> bool:
    if given.dims is None or dims is None or None in dims:
        return True
    after, before = product(size for size in dims if size is not None), product(given.dims)
    return after > before if isinstance(after, int) and isinstance(before, int) else after != before


def _broadcast_axes(site: Site, index: int) -> tuple[bool | None, ...] | None:
    if site.node.op == "AddV2":  # The gradient of an einsum moves them to where its dots are.
        for given, moved in itertools.permutations(site.inputs):
            by = values.numbers(moved.value)
            if given.axes is not None and by and len(by) == 1 and by[0] >= 0:
                return (False,) * by[0] + given.axes
    if site.node.op != "BroadcastGradientArgs":
        return None
    own, other = site.inputs[index].value, site.inputs[1 - index].value
    return None if own is None or other is None else values.summed_axes(own.tolist(), other.tolist())


def _completed(tensor: Tensor, facts: Facts) -> Facts:
    """With what TensorFlow knows of the shape, and a symbol for each size that nobody knows."""
    hints: Sequence[Size | None] | None = facts.dims if facts.value is None else facts.value.shape
    static = tensor.shape
    if hints is None or (static is not None and len(static) == len(hints)):
        known = zip(static or (), hints or static or ())
        hints = None if static is None else tuple(hint if size is None else size for size, hint in known)
    if hints is None:
        return facts
    dims = [
        of_symbol(Symbol(Origin.AXIS, tensor.number, at)) if size is None else size for at, size in enumerate(hints)
    ]
    if isinstance(facts.placement, Rows):
        dims[facts.placement.axis] = facts.placement.layout.total
    value = facts.value
    is_whole_ints = facts.placement == REPLICATED and tensor.dtype in (tf.int32, tf.int64)
    if value is None and is_whole_ints and static is not None and None not in static:
        value = np.full(np.array(static, int), None) if math.prod(filter(None, static)) <= _MAX_SHAPE_ELEMENTS else None
    if value is not None and any(size is None for size in value.flat):
        symbol = lambda at: of_symbol(Symbol(Origin.ELEMENT, tensor.number, at))
        sizes = [symbol(at) if size is None else size for at, size in enumerate(value.flat)]
        value = np.array(sizes, object).reshape(value.shape) if is_whole_ints else None
    return facts._replace(dims=tuple(dims), value=value)


def _only_summed(step: Step) -> set[Tensor]:
    found: set[Tensor] = set()
    passes = lambda user: (
        user.op in (ir.APPLY, *_MEASURES)
        or ((user.op in ADDS or user.op in SCALES or user.op == "Cast") and found.issuperset(user.outputs))
    )
    for node in reversed(list(step.graph.walk())):
        found.update(tensor for tensor in node.outputs if all(map(passes, step.consumers.get(tensor, ()))))
    return found

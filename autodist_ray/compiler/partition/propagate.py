"""Gives every tensor of a step a placement, and every node a way to run. Pure: a step in, tables out.

Any op is right if every replica runs it on whole inputs, so a rule only adds speed. One that raises, or that does not
know a rank or a size, gives way to that.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Callable, Collection, Iterable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Step, Tensor
from autodist_ray.compiler.partition import cells, sums, values
from autodist_ray.compiler.partition.placements import (
    REPLICATED,
    SUMMED,
    Base,
    Facts,
    Layout,
    Partial,
    Placement,
    Rows,
    as_dims,
)
from autodist_ray.compiler.partition.sizes import Origin, Size, Symbol, of_symbol
from autodist_ray.compiler.rules import indexing, sharded, signatures
from autodist_ray.compiler.rules.registry import RULES, SIGNATURES, Choice, NotKnown, Signature, Site, Unsplittable
from autodist_ray.compiler.sharding import ops
from autodist_ray.compiler.walk import walk

T = TypeVar("T")
EVERY_RULE = -2
"""In place of a node's origin: the failure of no one rule."""
# Without these there would be no step to run.
_STRUCTURAL = {ir.WHILE, ir.BRANCH, ir.COMPILED, ir.APPLY, "ReadVariableOp"}
_STRUCTURAL |= {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", *ops.ALL}
_IGNORE_ELEMENTS = {"Identity", "TensorListLength", "TensorListElementShape", "OptionalHasValue", "OptionalNone"}
_IGNORE_ELEMENTS |= set(sums.MEASURES)
# They keep the shapes of a list's elements, but leave values in it that nobody has stored.
_CHANGE_ELEMENTS = {"AddN", "ZerosLike", "TensorListResize", "TensorListReserve", "TensorListSetItem"}
_IN_PYTHON = (ir.APPLY, ir.SUMMARY, ir.HAS_DATA, *ir.COLLECTIVES)
_MAX_SHAPE_ELEMENTS = 16


@dataclass(frozen=True)
class Assumptions:
    """What a propagation is made for, beside its step."""

    inputs: Sequence[Facts]
    bases: Sequence[Base]
    variables: Mapping[Tensor, Placement]
    """Those that are not replicated, by handle."""
    on_gpus: bool
    uses_rules: bool
    all_have_rows: bool
    """Whether every replica has some rows of each of the `bases`."""
    distrusted: frozenset[int] = frozenset()
    """The origins of the nodes whose rules have failed while a replica's ops were emitted."""


def propagate(
    step: Step,
    inputs: Sequence[Facts],
    bases: Sequence[Base],
    variables: Mapping[Tensor, Placement],
    on_gpus: bool = False,
    uses_rules: bool = True,
    all_have_rows: bool = False,
) -> Propagation:
    """The arguments are as in `Assumptions`. Without rules, every op gets its inputs whole."""
    return _propagated(step, Assumptions(inputs, bases, variables, on_gpus, uses_rules, all_have_rows))


def _propagated(step: Step, given: Assumptions) -> Propagation:
    try:
        return Propagation(step, given)
    except Unsplittable:
        logger.debug("Every op of a step runs on the whole batch, as its loops cannot be split.", exc_info=True)
        return Propagation(step, dataclasses.replace(given, uses_rules=False))


class Propagation:
    def __init__(self, step: Step, given: Assumptions) -> None:
        self.step, self.given = step, given
        self.bases, self.on_gpus, self.uses_rules = given.bases, given.on_gpus, given.uses_rules
        self.facts: dict[Tensor, Facts] = {}
        self.choices: dict[Node, Choice] = {}
        self.failures: dict[Node, Exception] = {}
        """What rules have raised. Those nodes run on whole inputs."""
        self.returns: dict[Graph, Sequence[Placement]] = {step.graph: [REPLICATED] * len(step.graph.outputs)}
        """How each graph hands its outputs on."""
        self.is_compiled = False
        """While in a function that XLA compiles."""
        self.families = cells.families(step.graph)
        self.only_summed = sums.only_summed(step)
        """Tensors that seem to reach nothing but sums, such as an optimizer's."""
        outer = {tensor.number for tensor in (*step.graph.inputs, *step.constants)}
        outer.update(tensor.number for node in step.graph.nodes for tensor in node.outputs)
        self.cells = cells.Cells(lambda symbol: symbol.tensor < 0 or symbol.tensor in outer)
        for tensor in (*step.variables, *step.constants):
            self.facts[tensor] = _completed(tensor, Facts(REPLICATED, None))
        changes = None
        while changes != self.cells.changes:
            changes = self.cells.changes
            self.run(step.graph, given.inputs)
            self._check_lists()
            self._check_scaled_sums()
        self.tensors = {tensor.number: tensor for tensor in self.facts}
        for node, error in self.failures.items():
            logger.debug("%s runs on the whole batch, as its rule has failed.", node.name, exc_info=error)

    def without_rules_for(self, origins: Collection[int]) -> Propagation:
        """If a node has no rule left to give up, no node gets one."""
        distrusted = self.given.distrusted
        uses_rules = EVERY_RULE not in origins and distrusted.isdisjoint(origins)
        given = dataclasses.replace(self.given, uses_rules=uses_rules, distrusted=distrusted.union(origins))
        return _propagated(self.step, given)

    def of_another(self, step: Step) -> Propagation:
        """For a step that has been made from this one, with the same inputs."""
        return _propagated(step, self.given)

    def trusts(self, node: Node) -> bool:
        """Whether a rule may be used for it."""
        return self.uses_rules and node.origin not in self.given.distrusted

    def placement_of(self, handle: Tensor) -> Placement:
        return self.given.variables.get(handle, REPLICATED)

    def has_rows_everywhere(self, layout: Layout) -> bool:
        """Whether a replica's slice can be empty only if the whole is."""
        return self.given.all_have_rows and all(run.base in self.bases for run in layout.runs)

    def run(self, graph: Graph, inputs: Sequence[Facts]) -> list[Facts]:
        """Go through a graph once. Returns what is known of its outputs."""
        self.facts.update((tensor, _completed(tensor, facts)) for tensor, facts in zip(graph.inputs, inputs))
        for node in graph.nodes:
            self._visit(Site(node, [self.facts[tensor] for tensor in node.inputs], self))
        return [self.facts[tensor] for tensor in graph.outputs]

    def made_again_from(self, tensor: Tensor) -> list[Tensor]:
        """The inputs of its op, if running that again is how the tensor is made whole."""
        facts = self.facts[tensor]
        return self.step.producers[tensor].inputs if facts.is_free or facts.is_recomputed else []

    def exchanged_for(self, node: Node) -> list[Tensor]:
        """The tensors that must be made whole before a node runs. A loop would otherwise do so at each iteration."""
        wanted = zip(node.inputs, self.choices[node].inputs)
        found = self._sources(tensor for tensor, placement in wanted if self.facts[tensor].needs_exchange(placement))
        if node.op in (ir.WHILE, ir.COMPILED):
            inside = {tensor for body in node.bodies for tensor in self._exchanged_in(body)}
            found += [tensor for tensor in self._sources(node.captured) if tensor in inside]
        return found

    def exchanged_at_end(self, graph: Graph) -> list[Tensor]:
        wanted = zip(graph.outputs, self.returns[graph])
        return self._sources(tensor for tensor, placement in wanted if self.facts[tensor].needs_exchange(placement))

    def communicates(self, node: Node) -> bool:
        """Whether its bodies wait for other replicas, or leave the graph in any other way."""
        inside = [each for body in node.bodies for each in body.walk()]
        if any(self.choices[each].exchanges or each.runs_once or each.op in _IN_PYTHON for each in inside):
            return True
        return any(any(self._exchanged_in(body)) for each in (node, *inside) for body in each.bodies)

    def _sources(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """What travels to make these tensors whole: they themselves, or what they are recomputed from."""
        facts = self.facts
        reached = walk(tensors, lambda tensor: self.made_again_from(tensor) if facts[tensor].is_recomputed else ())
        return [each for each in reached if facts[each].needs_exchange(REPLICATED) and not facts[each].is_recomputed]

    def _exchanged_in(self, graph: Graph) -> Iterator[Tensor]:
        yield from self.exchanged_at_end(graph)
        for node in graph.nodes:
            yield from self.exchanged_for(node)

    def _visit(self, site: Site) -> None:
        node = site.node
        if node.bodies and node.op in (ir.OWN_ROWS, ir.MAP_ROWS, *ir.DATASET_LOOPS):
            self._run_whole(node.bodies[0])
        self.failures.pop(node, None)
        if node.on_slices:
            choice = self.choices[node] = sharded.on_slices(site)
            placed = zip(node.outputs, choice.outputs)
            self.facts.update((tensor, _completed(tensor, Facts(placement, None))) for tensor, placement in placed)
            return
        try:
            if self.trusts(node) or node.op in _STRUCTURAL:
                self._apply_rules(site)
                return
        except Exception as error:
            if node.op in _STRUCTURAL:
                raise Unsplittable from error
            self.failures[node] = error
        self.choices[node] = _whole(node)
        self.facts.update((tensor, _completed(tensor, Facts(REPLICATED, None))) for tensor in node.outputs)

    def _apply_rules(self, site: Site) -> None:
        node = site.node
        signature = _attempt(SIGNATURES.get(node.op), site)
        choice = self.choices[node] = self._choose(site, signature)
        if choice.facts:
            self.facts.update((tensor, _completed(tensor, facts)) for tensor, facts in zip(node.outputs, choice.facts))
            return
        dims = choice.dims or (signature and _attempt(lambda _: signatures.output_dims(site, signature), site)) or ()
        known = values.evaluate(node, site.inputs)
        # What has read a variable or a table cannot run again, as that may have changed since.
        can_repeat = choice.can_repeat and not (node.has_effects or node.uses_resource)
        is_free = can_repeat and all(map(_is_at_hand, site.inputs, choice.inputs))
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
            facts = sums.with_history(facts, site, choice) if placement == SUMMED else facts
            self.facts[tensor] = _completed(tensor, facts)

    def _run_whole(self, body: Graph) -> None:
        before, self.uses_rules = self.uses_rules, False
        self.run(body, [Facts(REPLICATED, None)] * len(body.inputs))
        self.uses_rules, self.returns[body] = before, [REPLICATED] * len(body.outputs)

    def _choose(self, site: Site, signature: Signature | None) -> Choice:
        node = site.node
        if node.runs_once:
            return _whole(node)
        choice = _attempt(RULES.get(node.op), site) or _attempt(lambda _: self._generic(site, signature), site)
        if choice is None:
            return _whole(node)
        if node.op in _STRUCTURAL:
            return choice
        for index, (tensor, placement) in enumerate(zip(node.outputs, choice.outputs)):
            has_rank = tensor.shape is not None or choice.facts or (index < len(choice.dims) and choice.dims[index])
            if (isinstance(placement, Rows) and not has_rank) or (placement == SUMMED and not tensor.dtype.is_numeric):
                return _whole(node)
        # Where every replica can make the inputs for itself, the op on all of them is cheaper than a collective.
        is_at_hand = node.inputs and all(each.is_free or each.placement == REPLICATED for each in site.inputs)
        may_travel = node.uses_resource or any(isinstance(placement, Partial) for placement in choice.outputs)
        return _whole(node) if is_at_hand and may_travel and choice.can_repeat else choice

    def _generic(self, site: Site, signature: Signature | None) -> Choice | None:
        """Rows of data lead, then a costly op on the whole batch, then partial sums, then rows that are free."""

        def led_by(signature: Signature, is_free: bool) -> Choice | None:
            leads = (at for at, facts in enumerate(site.inputs) if facts.is_free == is_free)
            return next(filter(None, (signatures.along_input(site, signature, at) for at in leads)), None)

        if signature is None:
            return sums.on_terms(site, None)
        choice = led_by(signature, False)
        if choice is None and signature.is_costly:
            first = next(labels[0] for labels in signature.inputs if labels)
            choice = led_by(signature, True) or signatures.along_batch(
                site, signature, [first] * (first in signature.outputs[0])
            )
        choice = choice or sums.on_terms(site, signature) or led_by(signature, True)
        if choice is None and signature.creates:
            return signatures.along_batch(site, signature, signature.outputs[0])
        return choice

    def _check_scaled_sums(self) -> None:
        """What leaves a loop or a branch cannot be recomputed, so scaled terms that are seen are added up inside it."""
        results: dict[Tensor, Tensor] = {}
        for node in (node for node in self.step.graph.walk() if node.op in (ir.WHILE, ir.BRANCH, ir.COMPILED)):
            for tensors in (node.outputs, *(body.inputs for body in node.bodies)):
                pairs = zip(tensors, node.outputs)
                results.update(pair for pair in pairs if self.facts[pair[0]].is_scaled)
        if results:
            graphs = [self.step.graph, *(body for node in self.step.graph.walk() for body in node.bodies)]
            for tensor in {tensor for graph in graphs for tensor in self._exchanged_in(graph) if tensor in results}:
                self.cells.make_whole(("tensor", results[tensor].number))

    def _check_lists(self) -> None:
        """A list of slices cannot be gathered, so one that meets an op with no rule holds whole elements."""
        for node in self.step.graph.walk():
            if node.bodies or node.op in _IGNORE_ELEMENTS:
                continue
            has_rule = self.choices[node].facts or (node.op in _CHANGE_ELEMENTS and node.op not in RULES)
            for tensor in (each for each in (*node.inputs, *node.outputs) if each.dtype is tf.variant):
                if not has_rule:
                    self.cells.forget(("list", self.families[tensor]))
                elif node.op in _CHANGE_ELEMENTS:
                    self.cells.forget_value(("list", self.families[tensor]))


def _whole(node: Node) -> Choice:
    return Choice([REPLICATED] * len(node.inputs), [REPLICATED] * len(node.outputs))


def _attempt(function: Callable[[Site], T | None] | None, site: Site) -> T | None:
    try:
        return function(site) if function else None
    except NotKnown:
        return None


def _is_at_hand(facts: Facts, wanted: Placement) -> bool:
    """Whether every replica has an input whole, or can make it so by itself."""
    return facts.is_free or facts.placement == REPLICATED or facts.needs_exchange(wanted)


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
    if static is not None:
        if hints is not None and len(hints) != len(static):
            raise ValueError(f"A rule gives {len(hints)} axes to a tensor of the shape {static}.")
        hints = tuple(hint if size is None else size for size, hint in zip(static, hints or static))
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
        sizes = [
            of_symbol(Symbol(Origin.ELEMENT, tensor.number, at)) if size is None else size
            for at, size in enumerate(value.flat)
        ]
        value = np.array(sizes, object).reshape(value.shape) if is_whole_ints else None
    return facts._replace(dims=tuple(dims), value=value)

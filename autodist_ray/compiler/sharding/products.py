"""Finds the products of a step whose rows can move in place of a weight, or of a weight's gradient. Pure."""

from __future__ import annotations

import string
from typing import Hashable, NamedTuple

from autodist_ray.compiler.ir import Node, Tensor
from autodist_ray.compiler.partition.propagate import Propagation
from autodist_ray.compiler.partition.values import numbers
from autodist_ray.compiler.rules.registry import SIGNATURES, NotKnown, Site

PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")


class Product(NamedTuple):
    """`einsum(f"{letters[0]},{letters[1]}->{result}", *factors)`. No axis is broadcast."""

    factors: tuple[Tensor, Tensor]
    letters: tuple[str, str]
    result: str

    @property
    def summed(self) -> str:
        return "".join(letter for letter in self.letters[0] if letter not in self.result)

    @property
    def is_plain(self) -> bool:
        """Whether it is a product of two matrices, once axes are folded: it sums exactly the axes that both have."""
        first, second = map(set, self.letters)
        return first ^ second == set(self.result)

    def swapped(self) -> Product:
        return Product((self.factors[1], self.factors[0]), (self.letters[1], self.letters[0]), self.result)


def product_of(node: Node | None, propagation: Propagation) -> Product | None:
    """Also of a stack of products that is then summed, which is how a layer on sequences gets its kernel's gradient."""
    if node is None or node not in propagation.choices:
        return None
    stack = _summed_stack(node, propagation)
    if stack is None:
        found = _as_einsum(node, propagation)
    else:
        found = _as_einsum(stack, propagation)
        kept = len(propagation.facts[node.outputs[0]].dims or ())
        found = found and found._replace(result=found.result[-kept:])
    return found if found and found.is_plain else None


def _as_einsum(node: Node, propagation: Propagation) -> Product | None:
    if node.op not in PRODUCTS or len(node.inputs) != 2:
        return None
    if not node.outputs[0].dtype.is_floating or len({each.dtype for each in (*node.inputs, *node.outputs)}) > 1:
        return None
    site = Site(node, [propagation.facts[tensor] for tensor in node.inputs], propagation)
    try:
        signature = SIGNATURES[node.op](site)
    except NotKnown:
        return None
    assert signature is not None
    (first, second), (result,) = signature.inputs, signature.outputs
    if any(len(set(labels)) < len(labels) for labels in (first, second, result)):
        return None
    # Axes that stack matrices have numbers for labels, and only those can be broadcast.
    sizes = dict(zip(first, site.dims(0)))
    if any(isinstance(label, int) and sizes.get(label, size) != size for label, size in zip(second, site.dims(1))):
        return None
    letters: dict[Hashable, str] = dict(zip(dict.fromkeys([*first, *second]), string.ascii_lowercase))
    spelled = ["".join(letters[label] for label in labels) for labels in (first, second, result)]
    return Product((node.inputs[0], node.inputs[1]), (spelled[0], spelled[1]), spelled[2])


def _summed_stack(node: Node, propagation: Propagation) -> Node | None:
    """The op whose result this node sums over all of its leading axes."""
    producers, facts = propagation.step.producers, propagation.facts
    total = producers.get(node.inputs[0]) if node.op == "Reshape" else node
    if total is None or total.op != "Sum":
        return None
    terms, axes = total.inputs
    before, after = facts[terms].dims, facts[node.outputs[0]].dims
    if not (before and after and before[-len(after) :] == after):
        return None
    # The gradient of a broadcast also sums axes of length 1, which changes nothing.
    is_of_a_broadcast = axes in producers and producers[axes].op == "BroadcastGradientArgs"
    is_leading = numbers(facts[axes].value) == list(range(len(before) - len(after)))
    return producers.get(terms) if is_leading or is_of_a_broadcast else None

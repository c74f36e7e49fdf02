"""Decides when a sum over the batch may stay in its terms, one on each replica.

A linear op can work on each term by itself, so a gradient reaches the optimizer, and a loss its metric, with no
collective. But that is not the script's arithmetic: three thirds do not add up to 1, and `(n - 0) / 0` has the terms
`n / 0` and `0 / 0`. So such a tensor has two forms. Optimizers and metrics get its terms. Anything else gets it
*recomputed*: the sums that it was made from are added up first, and the script's own ops run again on those.
"""

from __future__ import annotations

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Node, Step, Tensor
from autodist_ray.compiler.partition.placements import REPLICATED, SUMMED, Facts
from autodist_ray.compiler.partition.sizes import product
from autodist_ray.compiler.rules import signatures
from autodist_ray.compiler.rules.registry import ADDS, MOVES, SCALES, Choice, Signature, Site, SomeDims

MEASURES = ("Shape", "ShapeN", "Size", "Rank")
_ADDITIONS = ("Add", "AddN", "AddV2", "Sub")


def on_terms(site: Site, signature: Signature | None) -> Choice | None:
    """A sum stays in its terms, unless the op makes it larger and it will have to be added up later."""
    node, places = site.node, range(len(site.inputs))
    linear = places[ADDS.get(node.op) or SCALES.get(node.op) or MOVES.get(node.op) or slice(0)]
    terms = [place for place in linear if site.inputs[place].placement == SUMMED]
    if not terms:
        return None
    dims = signatures.output_dims(site, signature)[0] if signature else node.outputs[0].shape
    # A tensor as long as the batch will meet rows, which need it added up.
    is_of_batch = any(base.total in (dims or ()) for base in site.context.bases)
    stays = node.outputs[0] in site.context.only_summed and not is_of_batch
    grows = node.op not in ("Pack", "ConcatV2") and all(_is_larger(dims, site.inputs[place]) for place in terms)
    if grows and not stays:
        return None
    summed = linear if node.op in ADDS else terms[:1]
    return Choice([SUMMED if place in summed else REPLICATED for place in places], [SUMMED] * len(node.outputs))


def with_history(facts: Facts, site: Site, choice: Choice) -> Facts:
    """The facts of an output that is a sum, with what its op has done to the terms."""
    node = site.node
    given = [own for own, wanted in zip(site.inputs, choice.inputs) if own.placement == wanted == SUMMED]
    if not given:
        return facts._replace(is_scaled=choice.divisor is not None, is_recomputed=choice.gathers_if_seen)
    is_exact = node.op in ADDS or node.op in MOVES or (node.op == "Cast" and node.inputs[0].dtype.is_floating)
    is_scaled = not is_exact or any(own.is_scaled for own in given)
    # Adding sums makes one longer sum. Recomputing it would send a weight's gradient once for each of its uses.
    is_longer_sum = node.op in _ADDITIONS and len(given) > 1
    follows_arithmetic = node.op in ADDS or any(own.is_recomputed for own in given)
    return facts._replace(is_scaled=is_scaled, is_recomputed=is_scaled or (follows_arithmetic and not is_longer_sum))


def only_summed(step: Step) -> set[Tensor]:
    """A guess, made before any placement is known. It decides only whether terms are worth making larger."""
    found: set[Tensor] = set()

    def passes_terms(user: Node) -> bool:
        is_linear = user.op in ADDS or user.op in SCALES or user.op in MOVES or user.op == "Cast"
        return user.op in (ir.APPLY, *MEASURES) or (is_linear and found.issuperset(user.outputs))

    for node in reversed(list(step.graph.walk())):
        found.update(tensor for tensor in node.outputs if all(map(passes_terms, step.consumers.get(tensor, ()))))
    return found


def _is_larger(dims: SomeDims, given: Facts) -> bool:
    if given.dims is None or dims is None or None in dims:
        return True
    after, before = product(size for size in dims if size is not None), product(given.dims)
    return after > before if isinstance(after, int) and isinstance(before, int) else after != before

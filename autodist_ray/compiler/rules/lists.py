"""Tensor lists and optionals, which carry tensors through loops and conditionals.

All the elements of a list have one placement. It is kept in a cell that every version of the list shares.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Facts, Placement, Rows, as_dims
from autodist_ray.compiler.rules.registry import Choice, Site, rule

# For each op, the input that is the shape of an element.
_SHAPES = {
    "EmptyTensorList": 0,
    "TensorListReserve": 0,
    "TensorListFromTensor": 1,
    "TensorListStack": 1,
    "TensorListPopBack": 1,
    "TensorListGetItem": 2,
}


def _family(site: Site) -> tuple[str, int]:
    """The key of the list's cell."""
    tensors = site.node.inputs if site.node.op in _READS else site.node.outputs
    return "list", site.context.families[tensors[0]]


def _emit(site: Site, scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Elements that were never set are zeros of the shape that a read gives, so that must be the local one."""
    node, given, element = site.node, list(inputs), site.context.cells.read(_family(site))
    rows = element.placement if element else None
    if element and element.dims and isinstance(rows, Rows) and node.op in _SHAPES:
        at, rank = _SHAPES[node.op], len(element.dims)
        length = scope.extent(rows.layout) if node.op in _READS else -1
        shape = given[at] if given[at].shape.rank == 1 else tf.fill([rank], tf.constant(-1, given[at].dtype))
        given[at] = tf.tensor_scatter_nd_update(shape, [[rows.axis]], [tf.cast(length, shape.dtype)])
    return scope.op(node, given)


def _choice(site: Site, inputs: dict[int, Placement], outputs: Sequence[Facts] = ()) -> Choice:
    """`outputs` are the last ones. The rest are lists."""
    facts = [*[Facts(REPLICATED, ())] * (len(site.node.outputs) - len(outputs)), *outputs]
    wanted = [inputs.get(index, REPLICATED) for index in range(len(site.inputs))]
    emit = lambda scope, given: _emit(site, scope, given)
    return Choice(wanted, [each.placement for each in facts], emit, facts=facts, can_repeat=False)


@rule("EmptyTensorList TensorListReserve")
def _create(site: Site) -> Choice:
    return _choice(site, {})


@rule("TensorListSetItem TensorListPushBack OptionalFromValue")
def _store(site: Site) -> Choice | None:
    if site.node.op == "OptionalFromValue" and len(site.inputs) != 1:
        return None
    at = len(site.inputs) - 1
    return _choice(site, {at: site.context.cells.store(_family(site), site.inputs[at], keeps_sums=False).placement})


@rule("TensorListFromTensor")
def _unstack(site: Site) -> Choice:
    facts, rows = site.inputs[0], site.rows()
    placement = Rows(rows.axis - 1, rows.layout) if rows and rows.axis else REPLICATED
    element = Facts(placement, facts.dims and facts.dims[1:], is_free=facts.is_free)
    return _choice(site, {0: _stacked(site.context.cells.store(_family(site), element, keeps_sums=False).placement)})


def _stacked(element: Placement) -> Placement:
    return Rows(element.axis + 1, element.layout) if isinstance(element, Rows) else element


@rule("TensorListGetItem TensorListPopBack TensorListStack OptionalGetValue")
def _load(site: Site) -> Choice | None:
    if site.node.op == "OptionalGetValue" and len(site.node.outputs) != 1:
        return None
    element = site.context.cells.read(_family(site)) or Facts(REPLICATED, None)
    if site.node.op == "TensorListStack":
        dims = None if element.dims is None else (None, *element.dims)
        element = Facts(_stacked(element.placement), as_dims(dims))
    choice = _choice(site, {}, [element])
    if site.node.op != "OptionalGetValue":
        return choice
    unknown = tf.compat.v1.AttrValue(list={"shape": [tf.TensorShape(None).as_proto()]})
    return choice._replace(emit=lambda scope, given: scope.op(site.node, given, output_shapes=unknown))


_READS = ("TensorListGetItem", "TensorListPopBack", "TensorListStack", "OptionalGetValue")

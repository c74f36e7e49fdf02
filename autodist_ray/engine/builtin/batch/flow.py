"""Follows the rows of a batch through a traced step, and decides how each sum over them must be treated.

The step is traced with its number of rows left open, so a tensor that comes from the data and has a static shape has
been reduced over the batch. Where that is used linearly, as a loss is, an estimate will do: gradients are averaged by
rows afterwards. Where it divides something or enters any other function, it must be the joined batch's value.

What looks across the batch is left local: a layer's own statistics, products of rows with rows, and everything that is
multiplied with those.
"""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.engine.builtin.batch.sites import Decision, Kind, Record, Region, Site, Treatment
from autodist_ray.engine.builtin.trace.graph_scan import WRITES

_LINEAR = frozenset(
    "Add AddV2 AddN Sub Neg Identity IdentityN Cast Reshape Pack Unpack ConcatV2 Squeeze ExpandDims StridedSlice "
    "Transpose Sum Mean StopGradient EnsureShape PlaceholderWithDefault CheckNumerics BroadcastTo".split()
)
_PRODUCTS = frozenset("Mul MulNoNan RealDiv Div DivNoNan".split())
_IRREGULAR = frozenset("Where Unique UniqueV2 UniqueWithCounts DynamicPartition RaggedRange StringSplitV2".split())
_CONTRACTIONS = ("MatMul", "BatchMatMul", "Einsum", "UnsortedSegment", "ScatterNd", "Bincount", "DenseBincount")
# Stands among sites for a reduction that is none of ours. Sites that are tied to it stay local.
_LOCAL = -1


class _Flow(NamedTuple):
    """What is known of a tensor."""

    has_rows: bool = False
    sites: frozenset[int] = frozenset()
    """Those that it was computed from, since the last reduction."""
    powers: np.ndarray | None = None
    """If it was computed from shapes alone: for each element, the power of the number of rows in it."""
    is_irregular: bool = False
    has_pairs: bool = False


_CONSTANT = _Flow()


class RowFlow:
    """`rows` is the first batch's. Unless `is_open`, the step could only be traced for that number."""

    def __init__(self, graph: tf.Graph, record: Record, rows: int, is_open: bool, is_ragged: bool) -> None:
        self.needs_static_rows = False
        """The step ties its batch to a tensor of fixed size, as a stateful layer does."""
        self._record, self._rows, self._is_open = record, rows, is_open
        self._sites = {tensor.op: number for number, site in enumerate(record.sites) for tensor in site.outputs}
        self._found: dict[int, Decision] = {}
        self._global: set[int] = set()
        self._ratios: set[int] = set()
        self._parents: dict[int, int] = {}
        self._flows: dict[object, _Flow] = {}
        captured = {inner.ref() for _, inner in graph.captures}
        for tensor in graph.inputs:
            if tensor.ref() not in captured and tensor.shape.rank:
                self._flows[tensor.ref()] = _Flow(has_rows=True, is_irregular=is_ragged)
        writes = [op for op in graph.get_operations() if op.type.startswith(WRITES) or op.type.endswith("If")]
        self._live = _ancestors([*(tensor.op for tensor in (*graph.outputs, *record.roots)), *writes])
        self._crossings = set(record.crossings)
        self._regions = {op: record.region_of(number) for number, op in enumerate(graph.get_operations(), 1)}
        for op in graph.get_operations():
            if op.inputs:
                self._visit(op)
        for tensor in record.exact:
            self._global |= self._flow(tensor).sites

    def has_rows(self, tensor: tf.Tensor) -> bool:
        return self._flow(tensor).has_rows

    def decisions(self) -> dict[object, Decision]:
        """By key, for the sites that do reduce the batch."""
        decided: dict[object, Decision] = {}
        for number, decision in self._found.items():
            site = self._record.sites[number]
            is_plain_count = site.kind is Kind.COUNT and not decision.is_irregular
            if self._root(number) == self._root(_LOCAL) or not any(x.op in self._live for x in site.outputs):
                decision = decision._replace(treatment=Treatment.LOCAL)
            elif number in self._global and not is_plain_count:
                decision = decision._replace(treatment=Treatment.GLOBAL)
            decided[site.key] = decision
        return decided

    def _flow(self, tensor: tf.Tensor) -> _Flow:
        return self._flows.get(tensor.ref(), _CONSTANT)

    def _visit(self, op: tf.Operation) -> None:
        inputs = [self._flow(tensor) for tensor in op.inputs]
        if op in self._crossings:
            self._tie([_LOCAL, *inputs[0].sites] if not inputs[0].has_rows else [])
            return
        if op in self._sites and (flow := self._at_site(self._sites[op])):
            self._flows[op.outputs[0].ref()] = flow
            return
        if all(flow is _CONSTANT for flow in inputs):
            return
        is_opaque = self._regions[op] is Region.OPAQUE
        sites = frozenset() if is_opaque else frozenset().union(*(flow.sites for flow in inputs))
        is_irregular = op.type in _IRREGULAR or any(flow.is_irregular for flow in inputs)
        if op.type in ("Shape", "Size"):
            flows = [_Flow(powers=_powers_of_shape(op), is_irregular=is_irregular) if inputs[0].has_rows else _CONSTANT]
        elif any(flow.has_rows for flow in inputs):
            flows = [self._from_rows(op, output, inputs, sites, is_opaque) for output in op.outputs]
            flows = [flow._replace(is_irregular=is_irregular) for flow in flows]
        else:
            flows = [self._from_sizes(op, output, inputs, sites, is_irregular) for output in op.outputs]
            if sites and op in self._live:
                self._combine(op, inputs)
        self._flows.update((output.ref(), flow) for output, flow in zip(op.outputs, flows))

    def _at_site(self, number: int) -> _Flow | None:
        """None if it does not reduce the batch."""
        site = self._record.sites[number]
        given = self._flow(site.inputs[0]) if site.inputs else _CONSTANT
        if site.kind is Kind.ROW_GRADIENT:
            if not any(map(self.has_rows, site.inputs)) and self._can_have_rows(site.outputs[0]):
                self._found[number] = Decision(Treatment.ESTIMATE)
                self._tie([number, *given.sites])
            return None
        is_total = site.kind in (Kind.SUM, Kind.COUNT)
        if site.kind is Kind.GRADIENT:
            is_total = any(map(self.has_rows, site.inputs))
        elif site.kind is Kind.COUNT:
            if given.powers is None or given.powers.ndim or given.powers != 1:
                return None
        elif site.kind is not Kind.RESULT and not (given.has_rows and _reduces_rows(site)):
            return None
        is_irregular = given.is_irregular and site.kind in (Kind.MEAN, Kind.COUNT)
        self._found[number] = Decision(Treatment.ESTIMATE, is_irregular, is_total)
        if site.kind is Kind.EXTREME or is_irregular or not site.outputs[0].dtype.is_floating:
            self._global.add(number)
        if given.has_pairs and site.kind is not Kind.GRADIENT:
            self._tie([_LOCAL, number, *given.sites])
        return _Flow(sites=frozenset([number]))

    def _from_rows(
        self, op: tf.Operation, output: tf.Tensor, inputs: Sequence[_Flow], sites: frozenset[int], is_opaque: bool
    ) -> _Flow:
        if not self._can_have_rows(output):
            if is_opaque:
                return _CONSTANT
            self.needs_static_rows |= self._is_fixed_batch(op, output)
            self._tie([_LOCAL, *sites])
            return _Flow(sites=frozenset([_LOCAL]))
        carried = {site for flow in inputs if flow.has_rows for site in flow.sites}
        for flow in inputs:
            if not flow.has_rows and flow.sites and not is_opaque and op in self._live:
                carried |= self._rejoin(op, flow.sites)
        with_rows = [tensor for tensor, flow in zip(op.inputs, inputs) if flow.has_rows]
        makes_pairs = len(with_rows) > 1 and all(_open_axes(tensor) == 1 for tensor in with_rows)
        has_pairs = _open_axes(output) > 1 and (makes_pairs or any(flow.has_pairs for flow in inputs))
        return _Flow(True, frozenset(() if is_opaque else carried), has_pairs=has_pairs)

    def _is_fixed_batch(self, op: tf.Operation, output: tf.Tensor) -> bool:
        if op.type.startswith(_CONTRACTIONS) or op in self._sites or not output.dtype.is_floating:
            return False
        is_used = any(self._regions[user] is not Region.OPAQUE for user in output.consumers())
        return is_used and bool(output.shape.rank) and output.shape[0] == self._rows

    def _rejoin(self, op: tf.Operation, sites: frozenset[int]) -> frozenset[int]:
        """A value of the whole batch goes back into its rows."""
        is_statistic = any(s in self._ratios or s == _LOCAL or not self._found[s].is_total for s in sites)
        if is_statistic and self._regions[op] is Region.LAYER:
            self._tie([_LOCAL, *sites])
            return frozenset()
        self._global |= sites
        self._tie(sites)
        return sites - {_LOCAL}

    def _from_sizes(
        self, op: tf.Operation, output: tf.Tensor, inputs: Sequence[_Flow], sites: frozenset[int], is_irregular: bool
    ) -> _Flow:
        """For an op whose inputs have no rows."""
        sizes = [flow.powers for flow in inputs if flow.powers is not None]
        if not any(powers.any() for powers in sizes):
            return _Flow(sites=sites) if sites else _CONSTANT
        if not output.shape.is_fully_defined() or output.dtype == tf.variant:
            return _Flow(has_rows=True, is_irregular=is_irregular)
        powers = _powers(op, output, inputs) if output.dtype.is_integer else None
        if powers is None:
            return _Flow(sites=sites | {_LOCAL}, powers=np.full(output.shape, -1) if output.dtype.is_integer else None)
        return _Flow(sites=sites, powers=powers, is_irregular=is_irregular)

    def _combine(self, op: tf.Operation, inputs: Sequence[_Flow]) -> None:
        """An op on values of the whole batch."""
        if op.type != "Identity":
            # A metric's result is no estimate, so anything that is computed from it needs the real one.
            self._global.update(s for flow in inputs for s in flow.sites if self._kind(s) is Kind.RESULT)
        if op.type in _LINEAR:
            if op.type == "Cast" and not op.outputs[0].dtype.is_floating:
                self._global |= inputs[0].sites
            return
        sites = frozenset().union(*(flow.sites for flow in inputs))
        if op.type not in _PRODUCTS:
            self._global |= sites
            self._tie(sites)
            return
        first, second = (flow.sites for flow in inputs)
        is_division = "Div" in op.type
        if is_division or (first and not all(map(self._is_plain_count, first))):
            self._global |= second
        if first and second:
            self._tie(sites)
            self._ratios |= sites if is_division else frozenset()
        elif is_division and not self._is_open and self._is_number_of_rows(op.inputs[1]):
            self._tie([_LOCAL, *first])

    def _kind(self, site: int) -> Kind | None:
        return None if site == _LOCAL else self._record.sites[site].kind

    def _is_plain_count(self, site: int) -> bool:
        return self._kind(site) is Kind.COUNT and not self._found[site].is_irregular

    def _is_number_of_rows(self, tensor: tf.Tensor) -> bool:
        """With static shapes, a count is a constant like any other."""
        value = tf.get_static_value(tensor)
        return value is not None and np.ndim(value) == 0 and value >= self._rows and value % self._rows == 0

    def _can_have_rows(self, tensor: tf.Tensor) -> bool:
        if tensor.dtype == tf.variant or not tensor.shape.is_fully_defined():
            return True
        shape = tensor.shape.as_list()
        return not self._is_open and bool(shape) and (shape[0] % self._rows == 0 or self._rows in shape)

    def _root(self, site: int) -> int:
        while site in self._parents:
            site = self._parents[site]
        return site

    def _tie(self, sites: Iterable[int]) -> None:
        """Their scales depend on each other, so all stay local if one does."""
        roots = sorted({self._root(site) for site in sites})
        self._parents.update(dict.fromkeys(roots[1:], roots[0] if roots else _LOCAL))


def _reduces_rows(site: Site) -> bool:
    return site.outputs[0].shape.is_fully_defined() and (
        site.takes_first_axis or not site.inputs[0].shape.is_fully_defined()
    )


def _open_axes(tensor: tf.Tensor) -> int:
    return 0 if tensor.shape.rank is None else tensor.shape.as_list().count(None)


def _ancestors(ops: list[tf.Operation]) -> set[tf.Operation]:
    found = set(ops)
    while ops:
        new = {tensor.op for tensor in ops.pop().inputs} - found
        found |= new
        ops += new
    return found


def _powers_of_shape(op: tf.Operation) -> np.ndarray:
    """The first open axis is taken for the batch's. -1 stands for a power that is not known."""
    shape = op.inputs[0].shape
    if op.type == "Size":
        return np.array(int(not shape.is_fully_defined()))
    if shape.rank is None:
        return np.array([-1])
    is_open = np.array([length is None for length in shape], bool)
    return (is_open & (np.cumsum(is_open) == 1)).astype(int)


def _powers(op: tf.Operation, output: tf.Tensor, inputs: Sequence[_Flow]) -> np.ndarray | None:
    if not all(tensor.shape.is_fully_defined() for tensor in op.inputs):
        return None
    given = [np.zeros(x.shape, int) if flow.powers is None else flow.powers for x, flow in zip(op.inputs, inputs)]
    if op.type in ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"):
        return given[0].reshape(output.shape)
    if op.type == "Unpack":
        return np.asarray(given[0][output.value_index])
    if op.type == "Pack":
        return np.stack(given)
    if op.type == "ConcatV2":
        return np.concatenate(given[:-1])
    if op.type == "StridedSlice" and given[0].ndim == 1:
        bounds = [tf.get_static_value(tensor) for tensor in op.inputs[1:]]
        if any(bound is None for bound in bounds):
            return None
        begin, end, stride = (int(bound[0]) for bound in bounds)
        span = slice(None if op.get_attr("begin_mask") else begin, None if op.get_attr("end_mask") else end, stride)
        return np.asarray(given[0][begin] if op.get_attr("shrink_axis_mask") else given[0][span])
    if any((powers < 0).any() for powers in given):
        return None
    if op.type == "Prod" and not output.shape.rank:
        return np.asarray(given[0].sum())
    return np.asarray(given[0] + given[1]) if op.type == "Mul" else None

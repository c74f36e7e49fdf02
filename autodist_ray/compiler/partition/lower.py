"""Emits one replica's ops for a step, with exchanges where placements change. It runs while a function is traced."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import ChainMap
from typing import TYPE_CHECKING, Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence, TypeVar

import numpy as np
import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.compiler.partition import effects, schedule
from autodist_ray.compiler.partition.exchanges import Collect, Count, Exchanges, Request, SliceExchanges, Span
from autodist_ray.compiler.partition.placements import REPLICATED, SUMMED, Layout, Partial, Placement, Rows, are_alike
from autodist_ray.compiler.partition.sizes import Origin, Size, Symbol, is_not_one
from autodist_ray.compiler.partition.values import numbers
from autodist_ray.compiler.walk import walk

if TYPE_CHECKING:
    from autodist_ray.compiler.partition.propagate import Propagation

T = TypeVar("T")
_HALVES = (tf.float16, tf.bfloat16)


def lower(
    propagation: Propagation,
    inputs: Sequence[tf.Tensor],
    spans: Mapping[Symbol, Span],
    exchanges: Exchanges,
    failed: list[Node],
) -> Callable[[], list[tf.Tensor]]:
    """Emit the step. Returns what emits its outputs, whole, which may be traced into a function of its own.

    If emitting a node raises, the node is added to `failed`, and then the loops and branches around it.
    """
    step, late = propagation.step, schedule.deferred(propagation)
    given = {**dict(zip(step.graph.inputs, inputs)), **step.constants}
    for handle, variable in step.variables.items():
        graphs.watch(variable)
        given[handle] = variable.handle
    made: dict[Hashable, tf.Tensor] = {(tensor.number, None): value for tensor, value in given.items()}
    scope = Scope(propagation, exchanges, made, dict(spans), failed)
    scope.run([node for node in step.graph.nodes if node not in late])

    def finish() -> list[tf.Tensor]:
        return scope.inner().results(step.graph, [node for node in step.graph.nodes if node in late])

    return finish


class Scope:
    """The tensors that have been emitted in one graph, or in those around it. Rules emit through it."""

    def __init__(
        self,
        propagation: Propagation,
        exchanges: Exchanges,
        made: MutableMapping[Hashable, tf.Tensor],
        spans: MutableMapping[Symbol, Span],
        failed: list[Node],
    ) -> None:
        self.propagation, self.exchanges, self.spans, self._failed = propagation, exchanges, spans, failed
        self._made, self._facts = made, propagation.facts
        """A tensor's own form is under `(number, None)`, its other placements beside it, and sizes under themselves."""
        self._checks: dict[Node, Sequence[tf.Operation | tf.Tensor]] = {}
        self.pending: dict[Tensor, Callable[[], tf.Tensor]] = {}
        """By the token of each collective on slices that has begun, what emits the wait for it."""

    @property
    def slices(self) -> SliceExchanges:
        assert self.exchanges.slices is not None
        return self.exchanges.slices

    def inner(self, given: Iterable[tuple[Tensor, tf.Tensor]] = ()) -> Scope:
        made: dict[Hashable, tf.Tensor] = {(tensor.number, None): value for tensor, value in given}
        spans: ChainMap[Symbol, Span] = ChainMap({}, self.spans)
        return Scope(self.propagation, self.exchanges, ChainMap(made, self._made), spans, self._failed)

    def body(self, graph: Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self.inner(zip(graph.inputs, inputs)).results(graph, graph.nodes)

    def run(self, nodes: Sequence[Node], wanted_whole: Sequence[Tensor] = ()) -> None:
        for exchanged, own in schedule.rounds(nodes, self.propagation, wanted_whole):
            self._exchange(exchanged)
            for node in own:
                try:
                    if not self._is_constant(node):
                        self._run(node)
                except Exception:
                    self._failed.append(node)
                    raise

    def results(self, graph: Graph, nodes: Sequence[Node]) -> list[tf.Tensor]:
        """A graph's outputs, after those of its nodes that are still to be emitted."""
        self.run(nodes, self.propagation.exchanged_at_end(graph))
        return list(map(self._placed, graph.outputs, self.propagation.returns[graph]))

    def op(self, node: Node, inputs: Sequence[tf.Tensor], **attrs: tf.compat.v1.AttrValue) -> Sequence[tf.Tensor]:
        """The node's own op, on these inputs."""
        if node.runs_once or node.op in effects.OPS:
            return effects.emit(self, node, inputs)
        widened = {
            own.dtype for own, given in zip(node.inputs, inputs) if own.dtype in _HALVES and own.dtype != given.dtype
        }
        for name, value in node.definition.attr.items() if widened else ():
            if value.WhichOneof("value") == "type" and value.type in widened:
                attrs[name] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        op = graphs.create_op(node.op, inputs, f"{node.name}_n{node.origin}", {**node.definition.attr, **attrs})
        if node.op in ir.CHECKS:
            self._checks[node] = [op]
        return op.outputs

    def size(self, size: Size) -> Count:
        if isinstance(size, int):
            return size
        terms = ([scale, *map(self._symbol, monomial)] for monomial, scale in size.terms.items())
        return self.once(size, lambda: functools.reduce(operator.add, map(_product, terms)))

    def extent(self, layout: Layout) -> Count:
        """The length of this replica's slice."""
        runs = ([self.size(run.outer), self.spans[run.base.symbol].length, self.size(run.block)] for run in layout.runs)
        return self.once(layout, lambda: functools.reduce(operator.add, map(_product, runs)) if layout.runs else 0)

    def start(self, layout: Layout) -> Count:
        """Where this replica's slice of a contiguous layout begins."""
        (run,) = layout.runs
        return _product([self.spans[run.base.symbol].start, self.size(run.block)])

    def shape(self, dims: Sequence[Size], dtype: tf.DType = tf.int32) -> tf.Tensor:
        return self.once((*dims, dtype), lambda: _vector(list(map(self.size, dims)), dtype))

    def local_shape(self, dims: Sequence[Size], rows: Rows, dtype: tf.DType = tf.int32) -> tf.Tensor:
        sizes = (self.extent(rows.layout) if axis == rows.axis else self.size(size) for axis, size in enumerate(dims))
        return self.once((*dims, rows, dtype), lambda: _vector(list(sizes), dtype))

    def static_shape(self, tensor: Tensor, is_whole: bool = False) -> tf.TensorShape:
        """Of a tensor as this replica holds it, or of all of it."""
        placement, dims = self._facts[tensor][:2]
        sizes = None if dims is None else [size if isinstance(size, int) else None for size in dims]
        if sizes and isinstance(placement, Rows) and not is_whole:
            runs = [(run.outer, self.spans[run.base.symbol].length, run.block) for run in placement.layout.runs]
            is_known = all(isinstance(each, int) for run in runs for each in run)
            sizes[placement.axis] = sum(map(_product, runs)) if is_known else None
        return tf.TensorShape(sizes)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What an earlier call has made for that key, in this graph or around it."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _symbol(self, symbol: Symbol) -> Count:
        if symbol.origin is Origin.ROWS:
            return self.spans[symbol].total

        def read() -> Count:
            tensor = self._own(self.propagation.tensors[symbol.tensor])
            if symbol.origin is Origin.ELEMENT:
                return tf.cast(tf.reshape(tensor, [-1])[symbol.place], tf.int32)
            static = tensor.shape[symbol.place] if tensor.shape.rank else None
            return tf.shape(tensor)[symbol.place] if static is None else static

        return self.once(symbol, read)

    def _is_constant(self, node: Node) -> bool:
        """Such a node is emitted only where it is used. Most are shapes, which rules replace."""
        if not node.outputs or node.has_effects or self.propagation.choices[node].facts:
            return False
        is_known = lambda facts: facts.placement == REPLICATED and numbers(facts.value) is not None
        return node.op == "Const" or all(is_known(self._facts[tensor]) for tensor in node.outputs)

    def _run(self, node: Node) -> None:
        choice = self.propagation.choices[node]
        inputs = list(map(self._placed, node.inputs, choice.inputs))
        is_widened = SUMMED in choice.outputs and not node.bodies
        if is_widened:
            inputs = list(map(self.widened, inputs))
        with self._after_checks(node):
            outputs = choice.emit(self, inputs) if choice.emit else self.op(node, inputs)
        self._checks.setdefault(node, outputs[:1])
        for tensor, placement, value in zip(node.outputs, choice.outputs, outputs):
            if is_widened and placement != SUMMED:
                value = tf.cast(value, tensor.dtype)
            if tensor.dtype not in (tf.resource, tf.variant) and not value.shape.is_fully_defined():
                _hint(value, self.static_shape(tensor))
            self._made[tensor.number, None] = value

    def _after_checks(self, node: Node) -> contextlib.AbstractContextManager[None]:
        checks = [op for each in node.after for op in self._checks.get(each, ())]
        return tf.control_dependencies(checks) if checks else contextlib.nullcontext()

    def widened(self, value: tf.Tensor) -> tf.Tensor:
        """A CPU sums half-width numbers in float32 anyway. Kept so, a term cannot overflow where the sum does not."""
        return tf.cast(value, tf.float32) if value.dtype in _HALVES and not self.propagation.on_gpus else value

    def _placed(self, tensor: Tensor, wanted: Placement) -> tf.Tensor:
        facts = self._facts[tensor]
        if are_alike(facts.placement, wanted):
            return self._own(tensor) if self._divisor(tensor) is None else self._term_of_mean(tensor)
        whole = self._whole(tensor)
        if isinstance(wanted, Rows):
            return self.once((tensor.number, wanted), lambda: self._sliced(tensor, whole, wanted))
        if isinstance(wanted, Partial):
            return self.widened(tf.zeros_like(whole) if self.exchanges.rank else whole)
        return whole

    def _divisor(self, tensor: Tensor) -> Size | None:
        producer = self.propagation.step.producers.get(tensor)
        return self.propagation.choices[producer].divisor if producer else None

    def _divided(self, tensor: Tensor, total: tf.Tensor) -> tf.Tensor:
        divisor = self._divisor(tensor)
        return total if divisor is None else total / tf.cast(self.size(divisor), total.dtype)

    def _term_of_mean(self, tensor: Tensor) -> tf.Tensor:
        term = self.once((tensor.number, SUMMED), lambda: self._divided(tensor, self._own(tensor)))
        return tf.cast(term, tensor.dtype) if self.propagation.on_gpus else term

    def _own(self, tensor: Tensor) -> tf.Tensor:
        return self.once((tensor.number, None), lambda: self._constant(tensor))

    def _constant(self, tensor: Tensor) -> tf.Tensor:
        value = self._facts[tensor].value
        if value is None or numbers(value) is None:
            return self.op(self.propagation.step.producers[tensor], [])[0]
        return tf.constant(np.array(value.tolist(), tensor.dtype.as_numpy_dtype).reshape(value.shape))

    def _whole(self, tensor: Tensor) -> tf.Tensor:
        if self._facts[tensor].placement == REPLICATED:
            return self._own(tensor)

        def missing_inputs(each: Tensor) -> list[Tensor]:
            return [given for given in self.propagation.made_again_from(each) if not self._is_whole(given)]

        # A walk and no recursion: a long chain of ops may have to be run again.
        for each in walk([tensor], missing_inputs) if not self._is_whole(tensor) else ():
            facts = self._facts[each]
            if not (facts.is_free or facts.is_recomputed):
                self._exchange([each])
            elif not self._is_whole(each):
                node = self.propagation.step.producers[each]
                with self._after_checks(node):
                    outputs = self.op(node, list(map(self._whole, node.inputs)))
                self._made.update(((own.number, "whole"), value) for own, value in zip(node.outputs, outputs))
        return self._made[tensor.number, "whole"]

    def _is_whole(self, tensor: Tensor) -> bool:
        return self._facts[tensor].placement == REPLICATED or (tensor.number, "whole") in self._made

    def _exchange(self, tensors: Sequence[Tensor]) -> None:
        wanted = [tensor for tensor in dict.fromkeys(tensors) if not self._is_whole(tensor)]
        results = self.exchanges.exchange(list(map(self._request, wanted))) if wanted else []
        for tensor, value in zip(wanted, results):
            whole = self._made[tensor.number, "whole"] = tf.cast(self._divided(tensor, value), tensor.dtype)
            _hint(whole, tensor.shape)

    def _request(self, tensor: Tensor) -> Request:
        placement, producer = self._facts[tensor].placement, self.propagation.step.producers.get(tensor)
        given = producer, self._own(tensor)
        if isinstance(placement, Partial):
            return Request(*given, placement.reduction, self.static_shape(tensor))
        assert isinstance(placement, Rows)
        runs, starts = [], []
        for base, outer, block in placement.layout.runs:
            start, own, whole = (_product([count, self.size(block)]) for count in self.spans[base.symbol])
            runs.append((self.size(outer), own, whole))
            starts.append(start)
        return Request(*given, Collect.ROWS, self.static_shape(tensor, is_whole=True), placement.axis, runs, starts)

    def _sliced(self, tensor: Tensor, whole: tf.Tensor, rows: Rows) -> tf.Tensor:
        layout, dims = rows.layout, self._facts[tensor].dims
        assert dims is not None
        if layout.is_contiguous and is_not_one(dims[rows.axis]):
            # Unlike a slice, a split refuses a tensor of another length, as the op would have.
            start, length = self.start(layout), self.extent(layout)
            sizes = _vector([start, length, self.size(layout.total) - start - length], tf.int32)
            return tf.split(whole, sizes, rows.axis, 3)[1]
        pieces, before = [], 0
        for run in layout.runs:
            one = Layout.of(run.base, 1, run.block)
            starts = before + self.start(one) + tf.range(self.size(run.outer)) * self.size(one.total)
            pieces.append(tf.reshape(starts[:, None] + tf.range(self.extent(one)), [-1]))
            before += self.size(run.total)
        is_broadcast = tf.equal(self.size(dims[rows.axis]), 1)
        return tf.gather(whole, tf.where(is_broadcast, 0, tf.concat(pieces, 0)), axis=rows.axis)


def _product(counts: Sequence[Count]) -> Count:
    factors = [count for count in counts if not (isinstance(count, int) and count == 1)]
    return functools.reduce(operator.mul, factors) if factors else 1


def _vector(counts: Sequence[Count], dtype: tf.DType) -> tf.Tensor:
    if all(isinstance(count, int) for count in counts):
        return tf.constant(counts, dtype)
    return tf.cast(tf.stack(counts), dtype)


def _hint(value: tf.Tensor, shape: Sequence[int | None] | None) -> None:
    """A trace's shapes can be wrong: TensorFlow gives `tf.linalg.diag(x, k=1)` no rows if the size of `x` is open."""
    if value.shape.is_compatible_with(shape):
        value.set_shape(shape)

"""Traces a `tf.function` of the user's as a step. TensorFlow's own cache decides when there is a new trace."""

from __future__ import annotations

import contextlib
import enum
import functools
import random
import re
from dataclasses import dataclass
from typing import Callable, Hashable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from autodist_ray.common.log import logger
from autodist_ray.compat import functions, graphs, hooks, tf_internals, watching
from autodist_ray.compat.functions import FunctionCall
from autodist_ray.compat.tf_internals import ConcreteFunction
from autodist_ray.compiler import editing
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import Nest, Node, Tensor
from autodist_ray.compiler.trace import graph_scan, normalization, own_rows
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep, WholeTracer
from autodist_ray.compiler.walk import all_nodes
from autodist_ray.driver.distribute.replay import Replay
from autodist_ray.driver.distribute.tracing import Tracing, can_send, state_around
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import randomness, tables
from autodist_ray.model.variables import StandIn
from autodist_ray.protocol.messages import Answer, Phase
from autodist_ray.runtime.data.arguments import Arguments, rows_among
from autodist_ray.runtime.data.sent import SentBatch, TensorBatch
from autodist_ray.runtime.steps.shipping import State, is_static_table
from autodist_ray.runtime.steps.sums import only_added_to

_OPAQUE = (tf.resource, tf.variant)
_MAX_METRIC_SIZE = 4096
_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")
"""The scopes in which TensorFlow makes the ops of a backward pass."""


class Kind(enum.Enum):
    APPLIES_AN_OPTIMIZER = enum.auto()
    """One of Keras 3."""
    TRAINS_OTHERWISE = enum.auto()
    """It takes gradients and writes variables: by `assign_sub`, by an older optimizer, or to accumulate them."""
    OTHER = enum.auto()


def kind_of(concrete: ConcreteFunction) -> Kind:
    """From its graph, which may have been traced before the block."""
    if "autodist_kind" not in vars(concrete):
        vars(concrete)["autodist_kind"] = _kind_of(concrete)
    return vars(concrete)["autodist_kind"]


def _kind_of(concrete: ConcreteFunction) -> Kind:
    variables = concrete.graph.variables
    # Keras 3 counts an optimizer's steps under the optimizer's name, and tf_keras under none.
    counters = [each for each in variables if each.name.endswith("/iteration:0") and each.dtype.is_integer]
    if not variables:
        return Kind.OTHER
    written = graph_scan.scan(concrete, ()).written
    if any(id(each) in written for each in counters):
        return Kind.APPLIES_AN_OPTIMIZER
    writes_floats = any(id(each) in written and each.dtype.is_floating for each in variables)
    # A wrong guess here changes only where the function runs.
    nodes = all_nodes(concrete.graph.as_graph_def()) if writes_floats else ()
    return Kind.TRAINS_OTHERWISE if any(_GRADIENT.search(node.name) for node in nodes) else Kind.OTHER


@dataclass
class FunctionTrace:
    """Ours for one of TensorFlow's."""

    concrete: ConcreteFunction
    whole: WholeStep
    reading: WholeStep
    """As it was traced, with those `reads` in it."""
    reads: Sequence[Node]
    """Of iterators, which the driver makes before the step."""
    handles: dict[Tensor, tf.Tensor]
    """Of those iterators."""
    passed: Mapping[Tensor, int]
    """For each resource that is an argument, its place among the call's inputs."""
    own_rows: int

    def batch_of(self, inputs: Sequence[tf.Tensor]) -> Arguments:
        """It takes the next elements of the iterators."""
        for handle, place in self.passed.items():
            (self.handles if handle in self.handles else self.whole.step.constants)[handle] = inputs[place]
        given = [each for each in inputs if each.dtype not in _OPAQUE]
        elements: list[Sequence[tf.Tensor]] = []
        try:
            for read in self.reads:
                handle = self.handles[read.inputs[0]]
                watching.announce([handle])
                elements.append(graphs.run_eagerly(read.op, read.definition, [handle], len(read.outputs)))
        except tf.errors.OpError:
            self._take_in_part(given, elements)
            raise
        tensors = [*given, *(each for element in elements for each in element)]
        return Arguments(tensors, rows_among([tf_internals.eager_type(each)[1:] for each in tensors]) or self.own_rows)

    def _take_in_part(self, given: Sequence[tf.Tensor], elements: Sequence[Sequence[tf.Tensor]]) -> None:
        """Alone, all that does not need the missing element would run, such as the updates from earlier ones."""
        if not elements and any(
            isinstance(tables.around(each), tables.Table) for each in self.whole.step.variables.values()
        ):
            return  # Only to count a step, a large table would come to the driver.
        serialized = [[tf.io.serialize_tensor(each).numpy() for each in element] for element in elements]
        answers = [Answer(0, read.origin, own) for read, own in zip(self.reads, serialized)]
        with contextlib.suppress(tf.errors.OpError):
            self._replay.run(TensorBatch(tuple(given)), answers)

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self.reading)


class FunctionTracing(Tracing):
    def __init__(self, name: str, jit_compile: bool | None) -> None:
        super().__init__(name, Phase.TRAIN, None, Draws(None))
        self._jit_compile = jit_compile
        self._known: dict[Hashable, FunctionTrace] = {}

    @classmethod
    def of(
        cls, concrete: ConcreteFunction, call: FunctionCall | None, seeding: random.Random | None
    ) -> FunctionTracing:
        """There is no `call` where the script calls a concrete function itself. `seeding` is from the block's start."""
        holder = vars(call.function if call else concrete)
        if "autodist_tracing" not in holder:
            holder["autodist_tracing"] = cls(concrete.graph.name, hooks.jit_compile_of(call and call.function))
            if call and call.traces_before:
                holder["autodist_tracing"].seeding_outside = seeding
        return holder["autodist_tracing"]

    def trace_for(
        self,
        concrete: ConcreteFunction,
        inputs: Sequence[tf.Tensor],
        call: FunctionCall | None,
        settings: TraceSettings,
    ) -> FunctionTrace:
        variables = call.variables_among(inputs) if call else {}
        key = concrete, settings, *map(id, variables.values())
        if key not in self._known:
            with watching.only_values():
                # Only an optimizer's calls are worth running the function's Python a second time.
                is_worth_it = kind_of(concrete) is Kind.APPLIES_AN_OPTIMIZER
                whole = (
                    self._again(concrete, inputs, call, settings) if call and call.has_traced and is_worth_it else None
                )
                as_it_is = functools.partial(functions.call_flat, concrete, list(variables.values()))
                whole = whole or self._traced(as_it_is, concrete, inputs, settings)
            self._known[key] = self._prepared(concrete, whole, inputs)
        return self._known[key]

    def for_batch(self, batch: SentBatch, settings: TraceSettings) -> WholeStep:
        raise UnsupportedError(f"Only the script can call {self.name} on other arguments.")

    def state_of(self, whole: WholeStep) -> State:
        """Small sums count as metrics, which cost no exchange and come back with every call."""
        sizes = [(each, each.shape.num_elements()) for each in only_added_to(whole.step)]
        small = [each for each, size in sizes if size and size <= _MAX_METRIC_SIZE]
        state = state_around(whole, [], [], StandIn([], ()))
        others = set(map(id, [*whole.local_state, *functions.variables_of_optimizers(state.optimizers)]))
        is_metric = lambda each: not (each.trainable or randomness.is_seed(each) or id(each) in others)
        return state._replace(rest=StandIn(list(filter(is_metric, small)), ()))

    def jit_compile(self, on_gpus: bool) -> bool | None:
        return self._jit_compile

    def untouched(self, whole: WholeStep) -> Callable[[SentBatch], Nest] | None:
        trace = next(each for each in self._known.values() if each.whole is whole)
        if trace.reads or len(whole.step.graph.inputs) - 1 != len(functions.input_specs(trace.concrete)):
            return None
        return lambda batch: functions.call_flat(trace.concrete, [], tf.nest.flatten(batch.load())[1:])

    def _again(
        self, concrete: ConcreteFunction, inputs: Sequence[tf.Tensor], call: FunctionCall, settings: TraceSettings
    ) -> WholeStep | None:
        """From its Python, which shows the optimizer's calls to the strategy. None if that gives another function."""
        python, numpy = random.getstate(), np.random.get_state()
        try:
            whole = self._traced(functools.partial(call.with_inputs, concrete), concrete, inputs, settings)
        except Exception as error:
            logger.info("%s is sent as TensorFlow traced it, as it could not be traced again: %s", self.name, error)
            return None
        if not _floats_of_script(whole) <= _floats_in(concrete):
            # Only now is it sure that the draws were the function's, and not those of a thread that reads data.
            random.setstate(python)
            np.random.set_state(numpy)
            return None
        has_drawn = python != random.getstate() or not all(map(np.array_equal, numpy, np.random.get_state()))
        dtypes = [spec.dtype for spec in whole.output_types]
        return whole if dtypes == functions.output_dtypes(concrete) and not has_drawn else None

    def _traced(
        self,
        function: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]],
        concrete: ConcreteFunction,
        inputs: Sequence[tf.Tensor],
        settings: TraceSettings,
    ) -> WholeStep:
        @hooks.unconverted
        def step(placeholders: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            given = iter(placeholders)
            return function([each if each.dtype in _OPAQUE else next(given) for each in inputs])

        specs = tuple(spec for spec in functions.input_specs(concrete) if spec.dtype not in _OPAQUE)
        # Each of TensorFlow's traces has its own streams of random numbers, and so each gets its own tracer.
        return WholeTracer(step, self.draws, is_static_table, can_send).trace((specs,), settings)

    def _prepared(self, concrete: ConcreteFunction, traced: WholeStep, inputs: Sequence[tf.Tensor]) -> FunctionTrace:
        constants, places = traced.step.constants, {id(each): place for place, each in enumerate(inputs)}
        passed = {handle: places[id(value)] for handle, value in constants.items() if id(value) in places}
        whole, reads = editing.given_its_elements(traced)
        shapes, rows_within = [tensor.shape for tensor in whole.step.graph.inputs], editing.rows_within(whole.step)
        known = [tf.TensorShape(shape) for shape in shapes]
        is_fixed = all(shape.is_fully_defined() for shape in known)
        rows = (rows_among([shape.as_list() for shape in known]) or rows_within) if is_fixed else None
        return FunctionTrace(
            concrete,
            self._noted(editing.with_first_input(whole, (rows, 0))),
            traced,
            reads,
            {read.inputs[0]: constants[read.inputs[0]] for read in reads},
            {handle: place for handle, place in passed.items() if handle.dtype in _OPAQUE},
            rows_within,
        )


def _floats_of_script(whole: WholeStep) -> set[bytes]:
    """The constants that the script's Python has put into our trace. It may have made others for TensorFlow's."""
    ours = {normalization.__file__, own_rows.__file__}
    found = set()
    for op in whole.ops:
        if op.type == "Const" and op.outputs[0].dtype.is_floating and not _GRADIENT.search(op.name):
            # Keras's own code for other devices adds some zeros and ones.
            is_plain = np.isin(tf.make_ndarray(op.get_attr("value")), (0, 1)).all()
            if not is_plain and ours.isdisjoint(file for file, _, _ in graphs.frames_of(op)):
                found.add(_bytes_of(op.get_attr("value")))
    return found


def _floats_in(concrete: ConcreteFunction) -> set[bytes]:
    values = (node.attr["value"].tensor for node in all_nodes(concrete.graph.as_graph_def()) if node.op == "Const")
    return {_bytes_of(value) for value in values if tf.as_dtype(value.dtype).is_floating}


def _bytes_of(constant: TensorProto) -> bytes:
    return tf.make_ndarray(constant).tobytes()

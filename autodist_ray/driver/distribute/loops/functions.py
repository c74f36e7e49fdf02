"""Reads TensorFlow's traces of a script's `tf.function`. The function's Python is never run again.

A *routine* is a graph that is called on tensors: the whole of a trace, or one section of a trace that loops over data.
A `HostedRoutine` is the form in which it runs on the hosts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from dataclasses import dataclass
from typing import Callable, Collection, Hashable, Mapping, Sequence

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat import functions, graphs, hooks, tf_internals, watching
from autodist_ray.compat.functions import FunctionCall
from autodist_ray.compat.tf_internals import ConcreteFunction, FlatFunction
from autodist_ray.compiler import editing, sections
from autodist_ray.compiler.draws import Draws, has_seeded_draws
from autodist_ray.compiler.ir import Graph, Nest, Node, Tensor
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep, WholeTracer
from autodist_ray.driver.distribute.loops.kinds import Kind, kind_of, kind_of_section
from autodist_ray.driver.distribute.loops.tracing import FunctionTracing
from autodist_ray.driver.distribute.replay import Replay, on_the_driver
from autodist_ray.model import tables
from autodist_ray.payload.arguments import Arguments, rows_among
from autodist_ray.payload.batches import SentBatch, TensorBatch
from autodist_ray.payload.tables import is_static_table
from autodist_ray.protocol.messages import Answer, Phase

_OPAQUE = (tf.resource, tf.variant)


class ScriptFunction:
    """One `tf.function`. Its training and its evaluation share one random state."""

    def __init__(self, name: str, jit_compile: bool | None) -> None:
        self.draws = Draws(None)
        self.training = FunctionTracing(name, Phase.TRAIN, self.draws, jit_compile)
        self.evaluation = FunctionTracing(name, Phase.PREDICT, self.draws, jit_compile)
        self._traces: dict[Hashable, FunctionTrace | None] = {}

    @classmethod
    def of(cls, concrete: ConcreteFunction, call: FunctionCall | None, seeding: random.Random | None) -> ScriptFunction:
        """There is no `call` where the script calls a concrete function itself. `seeding` is from the block's start."""
        holder = vars(call.function if call else concrete)
        if "autodist_function" not in holder:
            holder["autodist_function"] = cls(concrete.graph.name, hooks.jit_compile_of(call and call.function))
            if call and call.traces_before:
                holder["autodist_function"].training.seeding_outside = seeding
        return holder["autodist_function"]

    def trace_of(
        self, concrete: ConcreteFunction, inputs: Sequence[tf.Tensor], call: FunctionCall | None
    ) -> FunctionTrace | None:
        """For this call, whose iterators and datasets it then refers to. None if the graph cannot be read."""
        variables = call.variables_among(inputs) if call else {}
        key = concrete, *map(id, variables.values())
        if key not in self._traces:
            try:
                whole = self._read(concrete, inputs, list(variables.values()))
                self._traces[key] = FunctionTrace(self, concrete, whole, inputs)
            except Exception:
                logger.debug("The graph of %s cannot be read.", self.training.name, exc_info=True)
                self._traces[key] = None
        trace = self._traces[key]
        if trace:
            trace.bind(inputs)
        return trace

    def _read(
        self, concrete: ConcreteFunction, inputs: Sequence[tf.Tensor], variables: Sequence[tf.Variable]
    ) -> WholeStep:
        @hooks.unconverted
        def step(placeholders: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            given = iter(placeholders)
            arguments = [each if each.dtype in _OPAQUE else next(given) for each in inputs]
            return functions.call_flat(concrete, variables, arguments)

        specs = tuple(spec for spec in functions.input_specs(concrete) if spec.dtype not in _OPAQUE)
        # Each of TensorFlow's traces has its own streams of random numbers, and so each gets its own tracer.
        tracer = WholeTracer(step, self.draws, is_static_table, takes_update=self.training.takes_update)
        with watching.only_values():
            return tracer.trace((specs,), TraceSettings())


class FunctionTrace:
    """One of TensorFlow's traces. If it loops over data, it has `items`, and a routine for each of their sections."""

    def __init__(
        self, function: ScriptFunction, concrete: ConcreteFunction, whole: WholeStep, inputs: Sequence[tf.Tensor]
    ) -> None:
        self.concrete, self.whole, step = concrete, whole, whole.step
        places = {id(each): place for place, each in enumerate(inputs) if each.dtype in _OPAQUE}
        self._passed = {handle: places[id(value)] for handle, value in step.constants.items() if id(value) in places}
        self.has_seeded_draws = has_seeded_draws(step.graph)
        self.items: dict[Graph, list[sections.Item]] = {}
        self.routines: dict[Graph, Routine] = {}
        if any(map(sections.reads_data, editing.given_its_elements(whole)[0].step.graph.nodes)):
            self.items = sections.cut(step, self._passed)
            for graph in (item for items in self.items.values() for item in items if isinstance(item, Graph)):
                part = editing.part_of(whole, graph)
                self.routines[graph] = Routine(function, part, kind_of_section(part.step))
        else:
            untouched = None if any(each.dtype in _OPAQUE for each in inputs) else self._call_untouched
            self.routines[step.graph] = Routine(function, whole, kind_of(concrete), untouched)

    def bind(self, inputs: Sequence[tf.Tensor]) -> None:
        for handle, place in self._passed.items():
            self.whole.step.constants[handle] = inputs[place]

    def _call_untouched(self, batch: SentBatch) -> Nest:
        return functions.call_flat(self.concrete, [], tf.nest.flatten(batch.load())[1:])


def ordinary(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Those of a call's inputs that are the inputs of its trace's graph."""
    return [each for each in inputs if each.dtype not in _OPAQUE]


class Routine:
    def __init__(
        self,
        function: ScriptFunction,
        whole: WholeStep,
        kind: Kind,
        untouched: Callable[[SentBatch], Nest] | None = None,
    ) -> None:
        self.whole, self.kind = whole, kind
        self.tracing = function.training if kind.trains else function.evaluation
        self.own_rows = editing.rows_within(whole.step)
        self.computes = editing.computes(whole.step)
        self.reads_data = any(map(sections.reads_data, whole.step.graph.nodes))
        self.has_failed_on_hosts = False
        self._untouched = untouched
        self._hosted: dict[Hashable, HostedRoutine] = {}

    @functools.cached_property
    def on_the_driver(self) -> FlatFunction:
        """For a section that does not train."""
        return on_the_driver(self.whole)

    def rows_of(self, given: Sequence[tf.Tensor]) -> int:
        return rows_among([tf_internals.eager_type(each)[1:] for each in given]) or self.own_rows

    def hosted(self, settings: TraceSettings, passed: Collection[tf.Variable] = ()) -> HostedRoutine:
        """The values of the `passed` variables travel with each call, so that the hosts need not hold them."""
        key = settings, *map(id, passed)
        if key not in self._hosted:
            whole, reads = editing.given_its_elements(dataclasses.replace(self.whole, settings=settings))
            shapes = [tf.TensorShape(tensor.shape) for tensor in whole.step.graph.inputs]
            is_fixed = all(shape.is_fully_defined() for shape in shapes)
            rows = (rows_among([shape.as_list() for shape in shapes]) or self.own_rows) if is_fixed else None
            whole, written = editing.given_its_variables(whole, passed)
            untouched = None if reads or passed else self._untouched
            whole = self.tracing.add(editing.with_first_input(whole, (rows, 0)), untouched)
            self._hosted[key] = HostedRoutine(self, whole, reads, list(passed), written)
        return self._hosted[key]


@dataclass
class HostedRoutine:
    routine: Routine
    whole: WholeStep
    reads: Sequence[Node]
    """Of iterators, which the driver makes before the step."""
    passed: Sequence[tf.Variable]
    written: Sequence[tf.Variable]
    """Those of the `passed` whose new values follow the step's own results."""

    def batch_of(self, given: Sequence[tf.Tensor]) -> Arguments:
        """It takes the next elements of the iterators."""
        constants: Mapping[Tensor, tf.Tensor] = self.routine.whole.step.constants
        for handle in self._resources:
            self.whole.step.constants[handle] = constants[handle]
        elements: list[Sequence[tf.Tensor]] = []
        try:
            for read in self.reads:
                handle = constants[read.inputs[0]]
                watching.announce([handle])
                elements.append(graphs.run_eagerly(read.op, read.definition, [handle], len(read.outputs)))
        except tf.errors.OpError:
            self._take_in_part(given, elements)
            raise
        tensors = [*given, *(each for element in elements for each in element)]
        return Arguments([*tensors, *(each.value() for each in self.passed)], self.routine.rows_of(tensors))

    def results_of(self, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """It gives the written variables their values."""
        count = len(outputs) - len(self.written)
        for variable, value in zip(self.written, outputs[count:]):
            variable.assign(value)
        return list(outputs[:count])

    @functools.cached_property
    def _resources(self) -> list[Tensor]:
        """Some may be arguments of the call, such as a table that the driver looks keys up in."""
        return [handle for handle in self.whole.step.constants if handle.dtype is tf.resource]

    def _take_in_part(self, given: Sequence[tf.Tensor], elements: Sequence[Sequence[tf.Tensor]]) -> None:
        """Alone, all that does not need the missing element would run, such as the updates from earlier ones."""
        has_tables = any(isinstance(tables.around(each), tables.Table) for each in self.whole.held)
        if not elements and (has_tables or not self.routine.kind.trains):
            return  # Only to count a step, the weights would come to the driver.
        serialized = [[tf.io.serialize_tensor(each).numpy() for each in element] for element in elements]
        answers = [Answer(0, read.origin, own) for read, own in zip(self.reads, serialized)]
        with contextlib.suppress(tf.errors.OpError), self.routine.tracing.as_traced():
            self._replay.run(TensorBatch(tuple(given)), answers)

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self.routine.whole)

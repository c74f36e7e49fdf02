"""Traces a step as Keras alone would: on the whole batch, and again only when Keras would."""

from __future__ import annotations

import contextlib
import functools
import linecache
from dataclasses import dataclass
from typing import Callable, Sequence

import keras
import tensorflow as tf

from autodist_ray.common.tracebacks import is_users
from autodist_ray.compat import graphs, hooks, keras_internals, watching
from autodist_ray.compat.tf_internals import ConcreteFunction
from autodist_ray.compiler import capture, usage
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import COLLECTIVES, NO_STEP, Node, OptimizerCall, Step, Types
from autodist_ray.compiler.notes import Update
from autodist_ray.compiler.trace import normalization, own_rows
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.compiler.trace.tracer import ApplyCall, Tracer
from autodist_ray.model import user_code


@dataclass(frozen=True)
class TraceSettings:
    """What a trace depends on, beside the step and the batch."""

    on_gpus: bool = False
    local_statistics: bool = False
    is_compiled: bool = False
    """Whether the user has asked for XLA, which fuses for itself."""
    takes_summaries: bool = False


@dataclass(eq=False)
class WholeStep:
    step: Step
    types: Types
    settings: TraceSettings
    outputs: Outputs
    output_types: Sequence[tf.TypeSpec]
    asks_for_xla: bool
    local_state: Sequence[tf.Variable] = ()
    """Moving statistics that each replica keeps for itself, under `batch_statistics="local"`."""
    row_state: Sequence[tf.Variable] = ()
    """Variables that hold one replica's rows, though the step was traced as if they held all."""
    number: int = 0
    """Tells it from the other traces that the hosts have."""
    ops: Sequence[tf.Operation] = ()
    """By `Node.origin`. Only the process that traced it has them."""
    traced: ConcreteFunction | None = None
    """Keeps alive what they refer to, such as Python functions."""
    first_call: int = 0
    """The place of its first optimizer call in a plan that was made for several steps."""
    needs_cpus: bool = False
    """As in `Notes`."""
    passed: Sequence[tf.Variable] = ()
    """The step's own copies of variables whose values come with each batch, and go back with its results."""

    @property
    def held(self) -> list[tf.Variable]:
        """The variables that the hosts must have."""
        passed = set(map(id, self.passed))
        return [variable for variable in self.step.variables.values() if id(variable) not in passed]

    @functools.cached_property
    def written(self) -> list[tf.Variable]:
        """All that it may write."""
        return [self.step.variables[handle] for handle in self.step.writers()]

    @functools.cached_property
    def writes(self) -> dict[int, str]:
        """As `usage.written_by` gives them."""
        return usage.written_by(self.step, self.step.graph.nodes)

    @functools.cached_property
    def has_collectives(self) -> bool:
        """Whether it calls `all_reduce` or `all_gather`."""
        return any(node.op in COLLECTIVES for node in self.step.graph.walk())

    def frames(self, origin: int) -> list[str]:
        """The user's calls that led to an op, as a traceback shows them."""
        found = graphs.frames_of(self.ops[origin]) if 0 <= origin < len(self.ops) else []
        return [
            f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}'
            for file, line, function in found
            if is_users(file) and "__autograph_generated" not in file and not file.startswith("<frozen")
        ]

    def line(self, origin: int) -> str:
        """The user's line that made an op, if the step has one: `file:line`."""
        found = graphs.frames_of(self.ops[origin]) if 0 <= origin < len(self.ops) else []
        start = max((at for at, frame in enumerate(found) if frame[0] == __file__), default=0)
        own = [f"{file}:{line}" for file, line, _ in found[start:] if is_users(file) and "__autograph" not in file]
        return own[-1] if own else ""

    def does_as(self, first: WholeStep) -> bool:
        """Whether it trains and writes what the plan for an earlier trace allows."""
        return self.calls_as(first) and set(map(id, self.written)) <= set(map(id, first.written))

    def calls_as(self, first: WholeStep) -> bool:
        """Whether it gives the same optimizers the same forms of gradient for the same variables."""

        def calls(whole: WholeStep) -> list[tuple[int, list[int], Sequence[int]]]:
            return [(id(vars(call.optimizer)), list(map(id, call.variables)), call.widths) for call in whole.step.calls]

        def keys(whole: WholeStep) -> list[tuple[tuple[int, int], ...]]:
            return [call.keys_a_row for call in whole.step.calls]

        return calls(self) == calls(first) and keys(self) == keys(first)


class WholeTracer:
    """Traces one step. `is_copied` says whether the replicas get a lookup table, or one process keeps it for all.

    An optimizer that they cannot get, as `can_send` tells, is traced with the step. No strategy then applies to it.
    `takes_update` is as for `capture`.
    """

    exact_traces = 1
    """So many shapes of batch are traced as they are. From then on, sizes that have varied are left open."""

    def __init__(
        self,
        step: user_code.Step,
        draws: Draws,
        is_copied: Callable[[tf.Tensor], bool] = lambda handle: True,
        can_send: Callable[[keras.Optimizer], bool] = lambda optimizer: True,
        takes_update: Callable[[Update], bool] | None = None,
    ) -> None:
        self._takes_update = takes_update
        self.traces: list[WholeStep] = []
        self.around: Callable[[Types], contextlib.AbstractContextManager[Sequence[tf.Variable]]] = _as_it_is
        """Holds while the step is traced for some types, and gives the `row_state`."""
        self.has_one_stream = False
        """Whether TensorFlow itself would have one trace for all shapes of batch, and so one stream for a random op."""
        self._step, self._draws, self._is_copied, self._can_send = step, draws, is_copied, can_send
        self._tracer, self._token = Tracer(""), object()
        self._by_settings: dict[TraceSettings, list[WholeStep]] = {}

    def find(self, types: Types, settings: TraceSettings) -> WholeStep | None:
        """The most specific trace that fits."""
        fitting = [whole for whole in self._by_settings.get(settings, ()) if _fits(types, whole.types)]
        is_widest = lambda whole: any(other is not whole and _fits(other.types, whole.types) for other in fitting)
        return next((whole for whole in fitting if not is_widest(whole)), fitting[0] if fitting else None)

    def for_types(self, types: Types, settings: TraceSettings) -> WholeStep:
        found = self.find(types, settings)
        if found:
            return found
        known = self._by_settings.setdefault(settings, [])
        alike = [whole.types for whole in known if _pairs(types, whole.types) is not None]
        wider = functools.reduce(_widened, alike, types) if len(alike) >= self.exact_traces else types
        try:
            whole = self.trace(wider, settings)
        except Exception:  # If open sizes were not the cause, the next trace raises it again.
            if wider is types:
                raise
            whole = self.trace(types, settings)
        whole.number = len(self.traces)
        self.traces.append(whole)
        known.append(whole)
        return whole

    def forget(self) -> None:
        self._by_settings.clear()

    def handlers(self, settings: TraceSettings, local_state: list[tf.Variable]) -> dict[str, hooks.Handler]:
        """For one trace, from inside its function. They add to `local_state`."""
        graph = tf.compat.v1.get_default_graph()

        def fuses(layer: keras.Layer, inputs: tf.Tensor) -> bool:
            return tf.compat.v1.get_default_graph() is graph and not (settings.on_gpus or settings.is_compiled)

        fused = normalization.whole_batch_handlers(fuses, local_state.extend if settings.local_statistics else None)
        return {**own_rows.handlers(), **fused, "sums_repeats": bool}

    def trace(self, types: Types, settings: TraceSettings) -> WholeStep:
        local_state: list[tf.Variable] = []
        calls: list[OptimizerCall] = []
        writer, stream = watching.summary_writer(), "" if self.has_one_stream else repr(types)

        def on_apply(_: int, call: ApplyCall) -> None:
            if self._can_send(call.optimizer):
                calls.append(_marked(len(calls), call))
            else:
                keras_internals.build(call.optimizer, call.variables)
                call.proceed(call.gradients)

        def handlers() -> dict[str, hooks.Handler]:
            del calls[:], local_state[:]  # A function that makes variables is traced twice.
            marks = {"summary": functools.partial(_mark_summary, writer)} if settings.takes_summaries else {}
            return {**self.handlers(settings, local_state), **marks, **_device_handlers(settings.on_gpus)}

        def slot_of(ordinal: int, node: Node) -> tuple[tf.Variable, int]:
            return self._draws.state, self._draws.slot((self._token, ordinal), stream, node)

        with self.around(types) as row_state:
            traced = self._tracer.trace(self._step, types, on_apply, None, handlers)
            captured = capture.capture(traced.concrete, calls, slot_of, self._is_copied, self._takes_update)
        return WholeStep(
            captured.step,
            types,
            settings,
            traced.outputs,
            [tf.type_spec_from_value(tensor) for tensor in traced.tensors],
            traced.asks_for_xla or captured.asks_for_xla,
            [*local_state, *(variable for notes in captured.notes for variable in notes.local_state)],
            row_state,
            ops=captured.ops,
            traced=traced.concrete,
            needs_cpus=any(notes.needs_cpus for notes in captured.notes),
        )


def _device_handlers(on_gpus: bool) -> dict[str, hooks.Handler]:
    """Keras chooses cuDNN and some convolutions by the devices that it sees, so show it the replicas'."""
    devices = [tf.config.LogicalDevice(f"/device:{kind}:0", kind) for kind in ["CPU", "GPU"][: 1 + on_gpus]]
    listed = lambda original, device_type=None: [each for each in devices if device_type in (None, each.device_type)]
    return {"devices": listed, "cpu_only": lambda original: not on_gpus}


def _as_it_is(types: Types) -> contextlib.AbstractContextManager[Sequence[tf.Variable]]:
    return contextlib.nullcontext(())


def _pairs(first: Types, second: Types) -> list[tuple[tf.TypeSpec, tf.TypeSpec]] | None:
    """Their specs, if they are nested alike."""
    try:
        tf.nest.assert_same_structure(first, second)
    except (TypeError, ValueError):
        return None
    pairs = list(zip(tf.nest.flatten(first), tf.nest.flatten(second)))
    return [(a, b) for a, b in pairs if a is not None] if all((a is None) == (b is None) for a, b in pairs) else None


def _fits(types: Types, known: Types) -> bool:
    pairs = _pairs(types, known)
    return pairs is not None and all(own.is_subtype_of(other) for own, other in pairs)


def _widened(types: Types, known: Types) -> Types:
    common = lambda own, other: own and own.most_specific_common_supertype([other])
    pairs = _pairs(types, known)
    if pairs is None or any(common(own, other) is None for own, other in pairs):
        return types
    return tf.nest.map_structure(common, types, known)


def tensors_of(gradients: Sequence[tf.Tensor | tf.IndexedSlices | None]) -> list[tf.Tensor]:
    """The inputs of an optimizer call's node."""
    parts = ((each.values, each.indices) if isinstance(each, tf.IndexedSlices) else (each,) for each in gradients)
    return [tf.convert_to_tensor(part) for own in parts for part in own if part is not None]


def widths_of(gradients: Sequence[tf.Tensor | tf.IndexedSlices | None]) -> list[int]:
    """As in `OptimizerCall`."""
    return [0 if each is None else 1 + isinstance(each, tf.IndexedSlices) for each in gradients]


def _marked(number: int, call: ApplyCall) -> OptimizerCall:
    keras_internals.show_loss_scale(call.optimizer)
    tf.raw_ops.IdentityN(input=tensors_of(call.gradients), name=f"{capture.APPLY_MARK}_{number}_")
    return OptimizerCall(call.optimizer, call.method, call.variables, widths_of(call.gradients), call.options)


def _mark_summary(
    writer: tf.summary.SummaryWriter | None,
    original: Callable[..., tf.Tensor],
    tag: str,
    tensor: tf.Tensor | Callable[[], tf.Tensor],
    step: int | tf.Tensor | None = None,
    metadata: tf.compat.v1.SummaryMetadata | bytes | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """A point for a writer of the step's own is left to that."""
    if watching.summary_writer() is not writer:
        return original(tag, tensor, step, metadata, name)
    facts = metadata if metadata is None or isinstance(metadata, bytes) else metadata.SerializeToString()
    number = tf.cast(NO_STEP if step is None else step, tf.int64)
    given = [tag, tensor() if callable(tensor) else tensor, number, tf.constant(list(facts or b""), tf.uint8)]
    tf.raw_ops.IdentityN(input=list(map(tf.convert_to_tensor, given)), name=capture.SUMMARY_MARK)
    return tf.constant(True)

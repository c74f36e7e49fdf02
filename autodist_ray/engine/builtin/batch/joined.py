"""Has a compiled model's step compute what it would on all replicas' batches joined.

Weighting gradients by rows is right for a plain mean. For sums, masks, ratios and the rest, these handlers catch every
reduction as the step is traced. A first trace only records them, `flow.py` decides, and the real trace then follows.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from typing import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.engine.builtin.batch.crossing import Across
from autodist_ray.engine.builtin.batch.sites import Decision, Kind, Record, Region, Site, Treatment
from autodist_ray.engine.builtin.compat import hooks, keras_internals, tf_internals
from autodist_ray.engine.builtin.compat.keras_internals import raw

_LEFT = Decision(Treatment.LOCAL)
Op = Callable[..., tf.Tensor]


class Joining:
    """The handlers of one trace. Make it inside the traced function."""

    def __init__(self, record: Record, across: Across, decisions: Mapping[object, Decision], rows: int) -> None:
        self._record, self._across, self._decisions, self._rows = record, across, decisions, rows
        self._graph = tf.compat.v1.get_default_graph()
        self._seen: Counter[object] = Counter()
        self._loss_rows: tf.Tensor | None = None

    def handlers(self) -> dict[str, hooks.Handler]:
        return {
            "sum": functools.partial(self._reduction, Kind.SUM),
            "mean": functools.partial(self._reduction, Kind.MEAN),
            "max": functools.partial(self._reduction, Kind.EXTREME),
            "min": functools.partial(self._reduction, Kind.EXTREME),
            "l2_loss": self._l2_loss,
            "cast": self._cast,
            "tape.gradient": self._tape_gradient,
            "gradients": self._gradients,
            "layer": functools.partial(self._inside, Region.LAYER),
            "loss": functools.partial(self._inside, Region.PLAIN),
            "loss.reduce": self._reduce_loss,
            "compiled_loss": self._compiled_loss,
            "tracker.update_state": self._track,
            "metric.update_state": self._update_metric,
            "metric.result": self._result,
        }

    @property
    def _is_watching(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph and self._record.region is not Region.OPAQUE

    @contextlib.contextmanager
    def _in(self, region: Region) -> Iterator[None]:
        before = self._record.region
        self._record.enter(before if before is Region.OPAQUE else region, self._graph.version)
        try:
            yield
        finally:
            self._record.enter(before, self._graph.version)

    def _inside(self, region: Region, original: hooks.Handler, /, *args: object, **kwargs: object) -> object:
        with self._in(region):
            return original(*args, **kwargs)

    def _site(
        self, kind: Kind, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], takes_first_axis: bool = False
    ) -> Decision:
        # Not a plain count, which building a layer in the first trace would throw off.
        sort = kind, *(str(tensor.shape) for tensor in (*inputs, *outputs[:1]))
        self._seen[sort] += 1
        key = (*sort, self._seen[sort])
        self._record.sites.append(Site(key, kind, inputs, outputs, takes_first_axis))
        return self._decisions.get(key, _LEFT)

    def _reduction(
        self, kind: Kind, original: Op, tensor: tf.Tensor, axes: tf.Tensor, *rest: object, **named: object
    ) -> tf.Tensor:
        own = original(tensor, axes, *rest, **named)
        if not self._is_watching or not tf.is_symbolic_tensor(own):
            return own
        tensor, known = own.op.inputs[0], tf.get_static_value(own.op.inputs[1])
        takes_first = known is not None and bool(tensor.shape.rank) and 0 in np.ravel(known) % tensor.shape.rank
        decision = self._site(kind, [tensor], [own], takes_first)
        with hooks.handling({}):
            if decision.treatment is Treatment.GLOBAL and kind is Kind.EXTREME:
                return original(self._across.gather(own[None], 0, skips_idle=True), 0)
            if decision.treatment is Treatment.GLOBAL and decision.is_irregular:
                total, count = tf.reduce_sum(tensor, axes), tf.size(tensor) // own.shape.num_elements()
                total, count = self._across.reduce(total, "sum"), self._across.reduce(count, "sum")
                return tf.reshape(total / tf.cast(count, total.dtype), own.shape)
            return self._treated(own, decision)

    def _l2_loss(self, original: Op, tensor: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.reduce_sum(tf.square(tensor)) / 2 if self._is_watching else original(tensor, name)

    def _cast(self, original: Op, tensor: tf.Tensor, *rest: object, **named: object) -> tf.Tensor:
        own = original(tensor, *rest, **named)
        may_count = tf.is_symbolic_tensor(tensor) and tensor.dtype.is_integer and tensor.shape.rank == 0
        if not (may_count and own.dtype.is_floating and self._is_watching):
            return own
        decision = self._site(Kind.COUNT, [tensor], [own])
        with hooks.handling({}):
            return self._treated(own, decision)

    def _treated(self, own: tf.Tensor, decision: Decision) -> tf.Tensor:
        if decision.treatment is Treatment.GLOBAL:
            return self._across.reduce(own, "sum" if decision.is_total else "mean")
        if decision.treatment is Treatment.ESTIMATE and decision.is_total and own.dtype.is_floating:
            return own / tf.cast(self._across.share(own), own.dtype)
        return own

    def _tape_gradient(
        self,
        original: hooks.Handler,
        tape: tf.GradientTape,
        target: object,
        sources: object,
        *rest: object,
        **named: object,
    ) -> object:
        return self._gradients(functools.partial(original, tape), target, sources, *rest, **named)

    def _gradients(
        self, original: hooks.Handler, target: object, sources: object, *rest: object, **named: object
    ) -> object:
        """Those of variables are sums over the batch too, which matters to a step that clips or reuses them.

        Those of rows are too large by the replica's share if they come from a value of the whole batch.
        """
        with self._in(Region.OPAQUE):
            found = original(target, sources, *rest, **named)
        if not self._is_watching:
            return found
        flat, targets = tf.nest.flatten(found), [x for x in tf.nest.flatten(target) if tf.is_symbolic_tensor(x)]
        self._record.roots += targets
        of_variables = []
        with hooks.handling({}):
            for at, (source, gradient) in enumerate(zip(tf.nest.flatten(sources), list(flat))):
                if gradient is not None and isinstance(source, (tf.Variable, keras.Variable)):
                    of_variables.append(at)
                elif isinstance(gradient, tf.Tensor):
                    flat[at] = tf.identity(gradient)
                    if self._site(Kind.ROW_GRADIENT, targets, [flat[at]]).treatment is not Treatment.LOCAL:
                        flat[at] *= tf.cast(self._across.share(), gradient.dtype)
            marked = [tf.identity(getattr(flat[at], "values", flat[at])) for at in of_variables]
            decision = self._site(Kind.GRADIENT, targets, marked) if marked else _LEFT
            for at, values in zip(of_variables, marked):
                flat[at] = self._treated_gradient(flat[at], values, decision)
        return tf.nest.pack_sequence_as(found, flat)

    def _treated_gradient(
        self, gradient: tf.Tensor | tf.IndexedSlices, values: tf.Tensor, decision: Decision
    ) -> tf.Tensor | tf.IndexedSlices:
        if not isinstance(gradient, tf.IndexedSlices):
            return self._treated(values, decision)
        if decision.treatment is not Treatment.GLOBAL:
            return tf.IndexedSlices(self._treated(values, decision), gradient.indices, gradient.dense_shape)
        values = values if decision.is_total else values * tf.cast(self._across.share(), values.dtype)
        values, ids = (self._across.gather(each, 0, skips_idle=True) for each in (values, gradient.indices))
        return tf.IndexedSlices(values, ids, gradient.dense_shape)

    def _reduce_loss(self, original: Op, values: tf.Tensor, **named: object) -> tf.Tensor:
        """Keras counts a static shape in Python, where nothing can catch it."""
        named.update({name: self._loosened(named[name]) for name in ("sample_weight", "mask") if name in named})
        return original(self._loosened(values), **named)

    def _loosened(self, value: tf.Tensor) -> tf.Tensor:
        if not (self._is_watching and self._has_fixed_rows(value)):
            return value
        return tf.raw_ops.PlaceholderWithDefault(input=value, shape=[None, *value.shape[1:]])

    def _has_fixed_rows(self, value: tf.Tensor) -> bool:
        return tf.is_symbolic_tensor(value) and bool(value.shape.rank) and value.shape[0] == self._rows

    def _is_fixed_count(self, number: tf.Tensor) -> bool:
        source = number.op.inputs[0] if number.op.type == "StridedSlice" else number
        known = tf.get_static_value(source) if self._rows and number.dtype.is_integer else None
        return known is not None and np.ravel(known)[0] == self._rows

    def _compiled_loss(
        self, original: Op, loss: keras.Loss, y_true: object, y_pred: object, *rest: object, **named: object
    ) -> tf.Tensor:
        """It weights the tracker of each output's loss by a static number of rows, which an open batch lacks."""
        first = next((x for x in tf.nest.flatten(y_pred) if isinstance(x, tf.Tensor) and x.shape.rank), None)
        self._loss_rows = None if first is None else tf.shape(first)[0]
        try:
            return original(loss, y_true, y_pred, *rest, **named)
        finally:
            self._loss_rows = None

    def _track(
        self, original: hooks.Handler, metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor = None
    ) -> object:
        """For `Mean` and `Sum`. A value of the whole batch must count once, so each replica adds its share."""
        hooks.offer("needs_inlining", None)
        if not self._is_watching or isinstance(values, tf.RaggedTensor):
            return original(metric, values, sample_weight)
        weight = self._loss_rows if self._loss_rows is not None else sample_weight
        if tf.is_symbolic_tensor(weight) and weight.shape.rank == 0:
            if self._is_fixed_count(weight) or _counts_composite_rows(weight):
                with hooks.handling({}):
                    weight = tf.cast(weight, metric.dtype) / tf.cast(self._across.share(values), metric.dtype)
            else:
                weight = tf.cast(weight, metric.dtype)
            self._record.exact.append(weight)
        if tf.is_symbolic_tensor(values) and values.dtype.is_integer:
            values = tf.cast(values, metric.dtype)
        if weight is not None and tf.convert_to_tensor(weight).shape.rank == 0 and tf.is_symbolic_tensor(values):
            # Under one weight, Keras first makes one value of them.
            values = (tf.reduce_mean if isinstance(metric, keras.metrics.Mean) else tf.reduce_sum)(values)
        is_whole = (tf.convert_to_tensor(values).shape.is_fully_defined()) and not self._has_fixed_rows(values)
        with self._in(Region.OPAQUE), hooks.handling({}):
            if is_whole:
                weight = tf.cast(self._across.share(values), metric.dtype) * tf.cast(
                    1 if weight is None else weight, metric.dtype
                )
            return original(metric, values, weight)

    def _update_metric(
        self, original: hooks.Handler, metric: keras.Metric, /, *args: object, **kwargs: object
    ) -> object:
        """Keras's own metrics add up a term for each row, so their states are summed afterwards."""
        hooks.offer("needs_inlining", None)
        if keras_internals.sums_rows(original):
            return self._inside(Region.OPAQUE, original, metric, *args, **kwargs)
        with self._in(Region.PLAIN):
            return tf_internals.call_converted(original, metric, *args, **kwargs)

    def _result(self, original: hooks.Handler, metric: keras.Metric) -> object:
        """A result that the step computes further with must come from everyone's state."""
        if not self._is_watching:
            return original(metric)
        with self._in(Region.OPAQUE):
            own = tf_internals.call_converted(original, metric)
        flat = tf.nest.flatten(own)
        if not flat or not all(map(tf.is_symbolic_tensor, flat)):
            return own
        with hooks.handling({}):
            flat = [tf.identity(tensor) for tensor in flat]
            self._record.results.update((tensor.ref(), (metric, at)) for at, tensor in enumerate(flat))
            # A metric of the user's own has been given the joined batch's sums already.
            is_summed = all(type(m).__module__.startswith("keras.") for m in keras_internals.leaves_of(metric))
            if self._site(Kind.RESULT, [], flat).treatment is Treatment.GLOBAL and is_summed:
                totals = [self._across.total_state(raw(variable)) for variable in metric.variables]
                return metric.stateless_result(totals)
        return tf.nest.pack_sequence_as(own, flat)


def _counts_composite_rows(number: tf.Tensor) -> bool:
    """Whether it is `tf.shape(x)[0]` of a sparse or a ragged input, which no Shape op of x gives."""
    path: list[str] = []
    op = number.op
    while op.inputs and len(path) < 4:
        path += [] if op.type in ("Cast", "Identity") else [op.type]
        op = op.inputs[0].op
    is_input = op.type == "Placeholder" and op.outputs[0].dtype.is_integer and op.outputs[0].shape.rank == 1
    return is_input and path in (["StridedSlice"], ["Sub", "StridedSlice", "Shape"])

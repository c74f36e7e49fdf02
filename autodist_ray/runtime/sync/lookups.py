"""Traces a step's lookups in tables. Those in tables that live on owners share one round trip where they can."""

from __future__ import annotations

from typing import Collection, Iterable, Mapping

import numpy as np
import tensorflow as tf

from autodist_ray.compat.tf_internals import op_number, replace_input
from autodist_ray.compiler.walk import needs, walk
from autodist_ray.compiler.xla import names
from autodist_ray.runtime.profiling import Marks, Timeline
from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.plan import SyncPlan
from autodist_ray.runtime.sync.ps.client import Client

_READS = ("ReadVariableOp", "ResourceGather", "LookupTableFindV2")


def read_and_indexed(swept: Collection[int], variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor | None:
    """The rows, if the variable's `id` is that of one of `StepInfo.swept`."""
    return tf.raw_ops.GatherV2(params=variable.value(), indices=ids, axis=0) if id(variable) in swept else None


def as_rows_of(variable: tf.Variable, ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`rows`, with the gradient that they would have if they had been looked up in a variable that is unallocated."""

    @tf.custom_gradient
    def rows_of(table: tf.Tensor) -> tuple[tf.Tensor, object]:
        def gradient(upstream: tf.Tensor) -> tf.IndexedSlices:
            values = tf.reshape(upstream, [-1, *variable.shape[1:]])
            return tf.IndexedSlices(values, tf.reshape(ids, [-1]), tf.constant(list(variable.shape), tf.int64))

        return rows, gradient

    # Reading it only tells the tape whose gradient this is.
    return rows_of(variable.read_value())


class Tables:
    def __init__(self, plan: SyncPlan, variables: ReplicaVariables, client: Client) -> None:
        self._remote = {position: variables.at(position) for position in sorted(plan.remote)}
        self._positions = {id(variable): position for position, variable in self._remote.items()}
        self._swept = {id(variables.at(position)) for position in plan.step.swept}
        # A gather from the variable itself suits only a slice of which single rows are updated.
        by_rows = set(filter(plan.step.is_table, plan.sharded)) - plan.step.swept
        self._swept.update(id(variables.slices[position]) for position in plan.sharded - by_rows)
        self._client = client
        self._round: _Round | None = None

    def end_round(self) -> None:
        """Later lookups must see an update."""
        self._round = None

    def lookup(self, variable: tf.Variable, indices: tf.Tensor, marks: Marks) -> tf.Tensor | None:
        """The rows, or None to gather them from the variable."""
        if id(variable) not in self._positions:
            return read_and_indexed(self._swept, variable, indices)
        position, ids, tail = self._positions[id(variable)], tf.convert_to_tensor(indices), variable.shape[1:]
        with tf.name_scope(names.ROWS):
            flat = tf.reshape(tf.cast(ids, tf.int64), [-1])
            if not (self._round and self._round.can_take(position, flat)):
                self._round = _Round(self._remote, self._client, marks, flat)
            rows = tf.reshape(self._round.take(position, flat), tf.concat([tf.shape(ids), np.int32(tail.as_list())], 0))
            rows.set_shape(ids.shape.concatenate(tail))
        return as_rows_of(variable, ids, rows)


class _Round:
    """One op with an input for each table. A later lookup fills its table's input, which starts with no ids."""

    def __init__(self, tables: Mapping[int, tf.Variable], client: Client, marks: Marks, first: tf.Tensor) -> None:
        self._places = {position: place for place, position in enumerate(tables)}
        self._taken: set[int] = set()
        nothing = tf.raw_ops.PlaceholderWithDefault(input=np.zeros(0, np.int64), shape=[None])
        specs = [tf.TensorSpec([None, *table.shape[1:]], table.dtype) for table in tables.values()]
        positions = list(tables)
        with tf.control_dependencies([marks.after(first, Timeline.look_up)]):
            outputs = bridge.call(lambda *ids: client.pull(positions, ids), [nothing] * len(specs), specs)
        self._op, self._outputs = outputs[0].op, marks.after(outputs, Timeline.compute)

    def can_take(self, position: int, ids: tf.Tensor) -> bool:
        """Not if the ids might have to wait for this round, through their values or the order of effects."""
        if position in self._taken or ids.graph is not self._op.graph:
            return False
        is_later = lambda op: op_number(op) >= op_number(self._op)

        def awaited(op: tf.Operation) -> Iterable[tf.Operation]:
            users = op.inputs[0].consumers() if op.type in _READS else ()
            return filter(is_later, [*needs(op), *(user for user in users if op_number(user) < op_number(op))])

        return all(op.type in _READS or not op.op_def.is_stateful for op in walk(filter(is_later, [ids.op]), awaited))

    def take(self, position: int, ids: tf.Tensor) -> tf.Tensor:
        self._taken.add(position)
        replace_input(self._op, self._places[position], ids)
        return self._outputs[self._places[position]]

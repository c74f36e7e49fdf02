"""Ties each tensor of the state to the variables that hold it, or a piece of it, on this host."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import Block, Entry, Holding, Piece, Span, batches
from autodist_ray.model import introspect
from autodist_ray.model.arrays import view
from autodist_ray.model.variables import entry_of
from autodist_ray.protocol.step_info import StepInfo
from autodist_ray.strategy.plan import Shard


@dataclass(eq=False)
class Binding:
    entry: Entry
    variable: tf.Variable
    is_source: bool
    """Whether it is read. All bindings of a tensor are written."""
    shard: Shard | None = None
    by_rows: bool = False
    """Gathers and scatters suit only tables: after one, TensorFlow copies a variable at every whole read."""
    is_table: bool = False
    """It may be too large for a second copy."""
    adapt: Callable[[np.ndarray], np.ndarray] | None = None
    _staged: np.ndarray | None = None

    @property
    def is_open(self) -> bool:
        """Whether the variable's shape can change."""
        return not self.variable.shape.is_fully_defined()

    def current_entry(self) -> Entry:
        return entry_of(self.entry.key, self.variable, self.entry.name) if self.is_open else self.entry

    def read(self, span: Span) -> Piece:
        start, stop, indices = self._own(span.start, span.stop)
        with tf.device(self.variable.device):
            if self.by_rows:
                values = self.rows(np.arange(start, stop))
            else:
                values = view(self.variable.value()[start:stop] if span.entry.shape else self.variable.value())
        is_whole = indices is None or (not self._axis and len(indices) == span.stop - span.start)
        return Piece(self.entry.key, span.start, values, self._axis, None if is_whole else indices)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """By their numbers in the variable."""
        with tf.device(self.variable.device):
            return view(self.variable.sparse_read(ids))

    def write_rows(self, ids: np.ndarray, values: np.ndarray) -> None:
        """By their numbers in the whole tensor."""
        with tf.device(self.variable.device):
            self._scatter(*(self.shard.cut_rows(ids, values) if self.shard else (ids, values)))

    @property
    def holding(self) -> Holding:
        runs = (not self._axis and self.shard and self.shard.runs) or [(0, (*self.entry.shape, 1)[0])]
        runs = [(0, sys.maxsize)] if self.is_open else runs
        return Holding(runs[0][0], runs[-1][1], self.is_source)

    def write(self, block: Block) -> None:
        """Blocks of one tensor come in order."""
        values = self.adapt(block.values) if self.adapt else block.values
        if self.is_open:
            self.variable.assign(np.concatenate([self.variable.numpy(), values]) if block.start else np.array(values))
            return
        end = block.stop
        start, stop, indices = self._own(block.start, end)
        if start == stop and block.start < end:
            return
        values = values if indices is None else values.take(indices, self._axis)
        with tf.device(self.variable.device):
            if not self.entry.shape or (block.start, end) == (0, self.entry.shape[0]):
                # A copy: TensorFlow would keep an aligned array, and the object store's memory is not ours.
                self.variable.assign(np.array(values))
            elif self.is_table:
                self._scatter(np.arange(start, stop), values)
            else:
                if self._staged is None:
                    self._staged = np.empty(self.variable.shape, values.dtype)
                self._staged[start:stop] = values
                if stop == len(self._staged):
                    self.variable.assign(self._staged)
                    self._staged = None

    def holds_any_of(self, span: Span) -> bool:
        start, stop, _ = self._own(span.start, span.stop)
        return start < stop

    def _scatter(self, ids: np.ndarray, values: np.ndarray) -> None:
        tf.raw_ops.ResourceScatterUpdate(resource=self.variable.handle, indices=ids, updates=values)
        if not self.by_rows:
            tf.raw_ops.DisableCopyOnRead(resource=self.variable.handle)

    @property
    def _axis(self) -> int:
        return self.shard.axis if self.shard else 0

    def _own(self, start: int, stop: int) -> tuple[int, int, np.ndarray | None]:
        """The variable's rows for those of the whole tensor, and where in the block they lie."""
        if self.shard is None or not self.shard.runs:
            return start, stop, None
        if self.shard.axis:
            return start, stop, self.shard.indices
        low, high = self.shard.rows_before(start), self.shard.rows_before(stop)
        return low, high, self.shard.variable_rows(np.arange(low, high)) - start


class Bindings:
    def __init__(self, bindings: Iterable[Binding] = ()) -> None:
        self._by_key: dict[str, list[Binding]] = {}
        for binding in bindings:
            self._by_key.setdefault(binding.entry.key, []).append(binding)

    def entries(self) -> list[Entry]:
        return [
            bindings[0].current_entry()
            for bindings in self._by_key.values()
            if any(binding.is_source for binding in bindings)
        ]

    def read(self, spans: Sequence[Span]) -> list[Piece]:
        return [
            binding.read(span)
            for span in spans
            for binding in self._by_key.get(span.entry.key, ())
            if binding.is_source and (binding.holds_any_of(span) or not span.stop)
        ]

    def holdings(self) -> dict[str, set[Holding]]:
        return {key: {binding.holding for binding in bindings} for key, bindings in self._by_key.items()}

    def write_rows(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            for binding in self._by_key.get(piece.key, ()):
                binding.write_rows(np.asarray(piece.indices), piece.values)

    def write(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            for binding in self._by_key.get(block.key, ()):
                binding.write(block)

    def make_rows(self, step_info: StepInfo) -> Iterator[None]:
        """Give unallocated tables' rows that are held here their first values. It yields after each block."""
        for position, first_rows in step_info.first_rows.items():
            entry = step_info.variables[position]
            for (span,) in batches([entry]):
                if any(binding.holds_any_of(span) for binding in self._by_key.get(entry.key, ())):
                    self.write([Block(entry.key, span.start, first_rows.between(span.start, span.stop))])
                    yield


def of_model(
    step_info: StepInfo, position: int, variable: tf.Variable, is_source: bool, shard: Shard | None = None
) -> Binding:
    is_table = step_info.is_table(position)
    by_rows = is_table and position not in step_info.swept
    return Binding(step_info.variables[position], variable, is_source, shard, by_rows, is_table)


def of_variables(step_info: StepInfo, index: int, named: Mapping[str, tf.Variable], is_source: bool) -> list[Binding]:
    """An optimizer's state that belongs to no one variable."""
    owner = step_info.optimizers[index].name
    return [
        Binding(entry_of(f"optimizer/{index}/{name}", variable, f"{owner}'s {name}"), variable, is_source)
        for name, variable in named.items()
    ]


def of_slots(
    step_info: StepInfo,
    index: int,
    optimizer: keras.Optimizer,
    places: Mapping[int, tuple[int, Shard | None]],
    is_source: bool,
) -> list[Binding]:
    """`places` gives the position and the shard of each variable, by its `id`."""
    info, found = step_info.optimizers[index], []
    for kind, variable, slot in introspect.slot_state(optimizer):
        if id(variable) in places:
            position, shard = places[id(variable)]
            whole = step_info.variables[position]
            name = f"{info.name}'s state {kind} for {whole.name}"
            entry = entry_of(f"optimizer/{index}/slot/{kind}/{position}", slot, name)
            entry = entry._replace(shape=whole.shape) if shard and shard.runs else entry
            is_table = step_info.is_table(position)
            by_rows = is_table and info.leaves_other_rows(position)
            found.append(Binding(entry, slot, is_source, shard, by_rows, is_table))
    return found

"""Describes a Keras optimizer, and names its state."""

from __future__ import annotations

from typing import Container, Iterator, Mapping, NamedTuple

import keras
import tensorflow as tf
from ray import cloudpickle

from autodist_ray.compat import keras_internals
from autodist_ray.compat.keras_internals import AnyVariable, inner, raw
from autodist_ray.errors import UnsupportedError
from autodist_ray.model.tables import Table
from autodist_ray.protocol.step_info import OptimizerInfo

_ELEMENTWISE = "SGD RMSprop Adam AdamW Adadelta Adagrad Adamax Nadam Ftrl Lion ScheduleFreeAdamW".split()


class Portable(NamedTuple):
    """What an owner needs to make the optimizer again."""

    kind: type[keras.Optimizer]
    settings: dict[str, object]
    rate_dtype: str
    variables: Mapping[int, tuple[str, str, keras.constraints.Constraint | None, bool]]
    """Name, path, constraint, and whether weight decay applies, by position."""


def describe(
    optimizer: keras.Optimizer, variables: Mapping[int, AnyVariable], step_sets_rate: bool, place: int | None
) -> OptimizerInfo:
    core = inner(optimizer)
    name = type(core).__name__
    known, is_stock = _keras_name(core), not keras_internals.changes_update(core)
    constrained = {at: "its constraint" for at, variable in variables.items() if variable.constraint is not None}
    needs_whole = constrained if is_elementwise(core) else dict.fromkeys(variables, name)
    stays_home = _stays_home(optimizer, variables)
    updates_rows = is_stock and not stays_home and not core.gradient_accumulation_steps
    is_local = known == "Adagrad" or (known == "SGD" and not core.momentum)
    updates_rows &= is_local or known in ("Adam", "AdamW")
    pickled, slots = b"", 0
    try:
        portable = _portable(core, variables)
        pickled, slots = cloudpickle.dumps(portable), _count_slots(portable)
    except Exception as error:
        stays_home = stays_home or f"it cannot be copied ({error})"
    return OptimizerInfo(
        name=name,
        positions=tuple(variables),
        clipnorm=_positive(core.clipnorm),
        global_clipnorm=_positive(core.global_clipnorm),
        scales_dynamically=core is not optimizer,
        updates_rows=updates_rows,
        touches_only_rows=updates_rows and is_local and not (core.weight_decay or core.use_ema or constrained),
        sees_only_sums=keras_internals.sees_only_sums(optimizer),
        needs_whole=needs_whole,
        stays_home=stays_home,
        step_sets_rate=step_sets_rate,
        keeps_averages=bool(core.use_ema),
        slots=slots,
        place=place,
        pickled=pickled,
    )


def is_elementwise(core: keras.Optimizer) -> bool:
    """Whether each number's update needs only that number's gradient and state."""
    return _keras_name(core) in _ELEMENTWISE and not keras_internals.changes_update(core)


def lazy_among(optimizer: keras.Optimizer, sharded: Mapping[int, Table], trained: Container[int]) -> frozenset[int]:
    """The positions of its tables with `sparse_updates`. Raises if it cannot honour that."""
    core, tables = inner(optimizer), {at: each for at, each in sharded.items() if each.sparse_updates and at in trained}
    is_plain = is_elementwise(core) and keras_internals.is_stock(core) and not keras_internals.changes_apply(optimizer)
    for table in tables.values():
        reasons = {
            f"{type(core).__name__} cannot update rows by themselves": not is_plain or "Free" in _keras_name(core),
            "use_ema changes every row": core.use_ema,
            "gradient_accumulation_steps keeps a gradient for every row": core.gradient_accumulation_steps,
            "its constraint changes every row": table.constraint is not None,
        }
        for reason in filter(reasons.get, reasons):
            raise UnsupportedError(f"{table.path} has sparse_updates=True, but {reason}.")
    return frozenset(tables)


def _keras_name(core: keras.Optimizer) -> str:
    return next(kind.__name__ for kind in type(core).__mro__ if kind.__module__.startswith("keras."))


def _positive(limit: float | None) -> float | None:
    return float(limit) if limit and limit > 0 else None


def _stays_home(optimizer: keras.Optimizer, variables: Mapping[int, AnyVariable]) -> str | None:
    if keras_internals.changes_apply(optimizer) or keras_internals.changes_apply(inner(optimizer)):
        return "it overrides how gradients are applied"
    settings = tf.nest.flatten(list(keras_internals.settings(inner(optimizer)).values()))
    if any(isinstance(value, keras.optimizers.Optimizer) for value in settings):
        return "it wraps other optimizers"
    if any(isinstance(value, (tf.Variable, keras.Variable)) for value in settings):
        return "one of its settings is a variable"
    if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables.values()):
        return "some of its variables are overwritten with their gradients"
    return None


def _portable(core: keras.Optimizer, variables: Mapping[int, AnyVariable]) -> Portable:
    facts = {
        at: (v.name.replace("/", "_"), getattr(v, "path", v.name), v.constraint, keras_internals.is_decayed(core, v))
        for at, v in variables.items()
    }
    rate = tf.convert_to_tensor(core.learning_rate)
    return Portable(type(core), keras_internals.settings(core), rate.dtype.name, facts)


def _count_slots(portable: Portable) -> int:
    """Build a copy on one small variable, which also shows that copying works."""
    sample = keras_internals.stand_in((2, 2), "float32", "sample")
    copy = keras_internals.clone(portable.kind, portable.settings, [sample], [])
    lists = keras_internals.slot_lists(copy)
    if any(len(variable.shape) for variable in _other_variables(copy)):
        raise ValueError("it keeps per-variable state outside lists")
    return sum(slots[0] is not None and slots[0].shape == sample.shape for slots in lists)


def control_state(optimizer: keras.Optimizer) -> dict[str, tf.Variable]:
    """The state that steers updates. It stays on the replicas under every strategy."""
    state = {"iterations": keras_internals.counter(inner(optimizer))}
    if keras_internals.rate_variable(optimizer) is not None:
        state["learning_rate"] = keras_internals.rate_variable(optimizer)
    if inner(optimizer) is not optimizer and optimizer.built:
        state.update(loss_scale=optimizer.dynamic_scale, loss_scale_steps=optimizer.step_counter)
    return {name: raw(variable) for name, variable in state.items()}


def other_state(optimizer: keras.Optimizer) -> dict[str, tf.Variable]:
    return {f"other/{i}": raw(variable) for i, variable in enumerate(_other_variables(inner(optimizer)))}


def slot_state(optimizer: keras.Optimizer) -> Iterator[tuple[int, tf.Variable, tf.Variable]]:
    """The kind of each piece of per-variable state, the variable that it is for, and the piece."""
    core = inner(optimizer)
    for kind, slots in enumerate(keras_internals.slot_lists(core)):
        for variable, slot in zip(keras_internals.built_on(core), slots):
            if slot is not None:
                yield kind, raw(variable), raw(slot)


def _other_variables(core: keras.Optimizer) -> list[keras.Variable]:
    named = {id(slot) for _, _, slot in slot_state(core)} | set(map(id, control_state(core).values()))
    return [variable for variable in core.variables if id(raw(variable)) not in named]

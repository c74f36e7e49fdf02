"""Wrappers for the private names of Keras's optimizers, variables and layers."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence, Union

import keras
import tensorflow as tf

from autodist_ray.compat.registry import private

compile_utils = private("keras.src.trainers.compile_utils")
AnyVariable = Union[keras.Variable, tf.Variable]
Setting = Union[float, keras.Variable, keras.optimizers.schedules.LearningRateSchedule, None]
Attributes = Mapping[str, Setting]
# What `BaseOptimizer.__init__` and `build` make anew for each instance.
_OWN = {"_lock", "built", "_variables", "_iterations", "_learning_rate", "_tracker", "_distribution_strategy"}
_OWN_PREFIXES = ("_self_", "_trainable_variables", "_exclude_from_weight_decay", "_weight_decay_by", "_tracked")
_SLOTS = {
    "sgd momentum": "momentums",
    "momentum": "_momentums",
    "velocity": "_velocities",
    "largest velocity": "_velocity_hats",
    "mean gradient": "_average_gradients",
    "sums": "_accumulators",
    "adamax momentum": "_m",
    "adamax norm": "_u",
    "mean squares": "_accumulated_grads",
    "mean squared changes": "_accumulated_delta_vars",
}


def leaves_of(metric: keras.Metric) -> list[keras.Metric]:
    """The metrics, among this one and those inside it, that have variables of their own."""
    inside = (
        metric.metrics
        if isinstance(metric, (compile_utils.CompileMetrics, compile_utils.MetricsList))
        else metric._metrics
    )
    return [*([metric] if metric._variables else []), *(leaf for each in inside for leaf in leaves_of(each))]


def own_variables(metric: keras.Metric) -> list[keras.Variable]:
    return list(metric._variables)


def moments(layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Of a `BatchNormalization`."""
    return layer._moments(inputs, mask)


def with_moments(
    layer: keras.Layer, of_inputs: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
) -> contextlib.AbstractContextManager[None]:
    """For a call with no mask."""
    return replaced(layer, "_moments", lambda inputs, mask: of_inputs(inputs))


@contextlib.contextmanager
def with_rows(
    variables: Sequence[AnyVariable], layers: Sequence[keras.Layer], rows: int | None
) -> Iterator[list[tf.Variable]]:
    """While a step is traced, the variables of these stateful layers seem to have so many rows."""
    with contextlib.ExitStack() as stack:
        for variable in variables:
            own, shape = raw(variable), (rows, *variable.shape[1:])
            with tf.init_scope():
                wider = tf.Variable(tf.zeros(shape, own.dtype), trainable=False)
            for name, value in vars(wider).items():
                stack.enter_context(replaced(own, name, value))
            if variable is not own:
                stack.enter_context(replaced(variable, "_shape", shape))
        for layer in layers:
            stack.enter_context(replaced(layer, "_expected_batch_size", None))
        yield list(map(raw, variables))


def raw(variable: AnyVariable) -> tf.Variable:
    """The `tf.Variable` in a Keras variable. Its `value` may be a cast of it."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer


def show_loss_scale(optimizer: keras.Optimizer) -> None:
    """Let a step read what `apply` would have built. Building it for real would allocate every slot."""
    if inner(optimizer) is not optimizer and "dynamic_scale" not in vars(optimizer):
        vars(optimizer).update(dynamic_scale=tf.Variable(1.0, False), step_counter=tf.Variable(0, False))


def counter(optimizer: keras.Optimizer) -> keras.Variable:
    """Counts calls of `apply`; the public `iterations` divides by the accumulation steps."""
    return optimizer._iterations


def rate_variable(optimizer: keras.Optimizer) -> keras.Variable:
    """The learning rate's variable, or None if it is a schedule or a function."""
    rate = inner(optimizer)._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def built_on(optimizer: keras.Optimizer) -> list[AnyVariable]:
    return list(optimizer._trainable_variables)


def is_decayed(optimizer: keras.Optimizer, variable: AnyVariable) -> bool:
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return not optimizer._is_excluded_from_weight_decay(variable)
    return optimizer._use_weight_decay(variable)  # Before Keras 3.16.


def decays(optimizer: keras.Optimizer, variable: tf.Variable) -> bool:
    """What a built optimizer does in a step."""
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def accumulator(optimizer: keras.Optimizer, variable: AnyVariable) -> keras.Variable:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def slot(optimizer: keras.Optimizer, kind: str, variable: AnyVariable) -> tf.Variable:
    """A variable's state in one of Keras's own optimizers."""
    return raw(getattr(optimizer, _SLOTS[kind])[optimizer._get_variable_index(variable)])


def slot_lists(optimizer: keras.Optimizer) -> list[Sequence[keras.Variable | None]]:
    """Each kind of per-variable state, as a list in the order of `built_on`."""
    count = len(optimizer._trainable_variables)
    return [
        value
        for name, value in vars(optimizer).items()
        if isinstance(value, list) and len(value) == count > 0
        if name not in _OWN and not name.startswith(_OWN_PREFIXES)
        if all(item is None or isinstance(item, keras.Variable) for item in value)
    ]


def overrides(optimizer: keras.Optimizer, *names: str) -> bool:
    """Whether a class from outside Keras defines one of these methods."""
    kinds = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("keras.")]
    return any(name in vars(kind) for kind in kinds for name in names)


def changes_update(optimizer: keras.Optimizer) -> bool:
    return overrides(optimizer, "update_step", "_backend_update_step", "_apply_weight_decay")


def changes_apply(optimizer: keras.Optimizer) -> bool:
    return overrides(optimizer, "apply", "apply_gradients", "_backend_apply_gradients", "_clip_gradients")


def is_stock(optimizer: keras.Optimizer) -> bool:
    """Whether all of its arithmetic is Keras's own."""
    is_changed = "update_step" in vars(optimizer) or overrides(optimizer, "assign", "assign_add", "assign_sub")
    return not (is_changed or changes_update(optimizer) or changes_apply(optimizer))


def sees_only_sums(optimizer: keras.Optimizer) -> bool:
    """Whether a sparse gradient's repeated rows may be summed before the optimizer gets them.

    Keras clips and squares each of the rows by itself, so that changes the update of most optimizers.
    """
    core = inner(optimizer)
    if changes_apply(optimizer) or not is_stock(core):
        return False
    is_clipped = core.clipnorm or core.global_clipnorm or core.clipvalue
    return bool(core.gradient_accumulation_steps) or (isinstance(core, keras.optimizers.SGD) and not is_clipped)


def is_plain(optimizer: keras.Optimizer) -> bool:
    """Whether it is one of Keras's own, and wraps no other."""
    return type(optimizer).__module__.startswith("keras.") and inner(optimizer) is optimizer


def build(optimizer: keras.Optimizer, variables: Sequence[AnyVariable]) -> None:
    if not optimizer.built:
        with tf.init_scope():
            optimizer.build(variables)
        optimizer.built = True


def settings(optimizer: keras.Optimizer) -> dict[str, object]:
    """The attributes that make an optimizer what it is. `get_config` misses those of careless subclasses."""
    lists = slot_lists(optimizer)
    return {
        name: list(value) if isinstance(value, list) else dict(value) if isinstance(value, dict) else value
        for name, value in vars(optimizer).items()
        if name not in _OWN and not name.startswith(_OWN_PREFIXES)
        if not any(value is slots for slots in lists) and not (optimizer.built and isinstance(value, keras.Variable))
    }


def python_attributes(optimizer: keras.Optimizer) -> Attributes:
    """Those that a trace of its update takes as constants, as they are now."""
    rate, own = optimizer._learning_rate, vars(optimizer).items()
    numbers = {name: each for name, each in own if each is None or isinstance(each, (int, float))}
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    public = {name: each for name, each in numbers.items() if name != "built" and not name.startswith("_")}
    return {**public, "_learning_rate": copy.copy(rate) if is_schedule else rate}


def are_same_attributes(first: Attributes, second: Attributes) -> bool:
    def are_same(one: Setting, other: Setting) -> bool:
        if one is not other and isinstance(one, keras.optimizers.schedules.LearningRateSchedule):
            return type(one) is type(other) and are_same_attributes(vars(one), vars(other))
        return one is other or (isinstance(one, (int, float)) and isinstance(other, (int, float)) and one == other)

    return first.keys() == second.keys() and all(are_same(first[name], second[name]) for name in first)


def clone(
    kind: Any,
    attributes: dict[str, object],
    variables: Sequence[AnyVariable],
    undecayed: Sequence[AnyVariable],
) -> keras.Optimizer:
    """An optimizer with the given `settings`, built on other variables. Its rate comes from `driven`."""
    optimizer = kind.__new__(kind)
    keras.optimizers.Optimizer.__init__(optimizer, learning_rate=lambda: 0.0)
    for name, value in attributes.items():
        setattr(optimizer, name, value)
    optimizer.exclude_from_weight_decay(var_list=list(undecayed))
    optimizer.build(list(variables))
    optimizer.built = True
    return optimizer


def adopt(
    variable: AnyVariable, name: str, path: str, constraint: keras.constraints.Constraint | None
) -> keras.Variable:
    """The same `tf.Variable` under the name, path and constraint that an optimizer knows it by."""
    wrapper = stand_in((), variable.dtype.name, name)
    wrapper._path, wrapper._constraint = path, constraint
    wrapper._value, wrapper._shape, wrapper._ndim = variable, tuple(variable.shape), variable.shape.rank
    return wrapper


def stand_in(shape: Sequence[int], dtype: str, name: str) -> keras.Variable:
    """A variable of zeros."""
    variable = keras.Variable("zeros", tuple(shape), dtype, name=name, autocast=False)
    variable._path = name
    return variable


@contextlib.contextmanager
def replaced(holder: keras.Optimizer | keras.Layer | AnyVariable, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute for a while, unseen by Keras's tracking."""
    attributes = vars(holder)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        # An attribute keeps its place, as the order of the lists of slots names them in checkpoints.
        attributes.update(before)
        if not before:
            del attributes[name]


def undecayed(optimizer: keras.Optimizer, skipped: Collection[int]) -> contextlib.AbstractContextManager[None]:
    """Leave the `tf.Variable`s with these `id`s out of weight decay."""
    decay = optimizer._apply_weight_decay
    return replaced(
        optimizer, "_apply_weight_decay", lambda each: decay([v for v in each if id(raw(v)) not in skipped])
    )


@contextlib.contextmanager
def with_slots(
    optimizer: keras.Optimizer, variable: tf.Variable, wrap: Callable[[tf.Variable], object]
) -> Iterator[None]:
    """Whatever `update_step` is given, it finds `wrap` of this variable's slots."""
    index, lists = optimizer._get_variable_index(variable), slot_lists(optimizer)
    with contextlib.ExitStack() as stack:
        for name, slots in list(vars(optimizer).items()):
            if any(slots is each for each in lists) and slots[index] is not None:
                stack.enter_context(replaced(optimizer, name, [wrap(raw(slots[index]))]))
        stack.enter_context(replaced(optimizer, "_get_variable_index", lambda _: 0))
        yield


@contextlib.contextmanager
def driven(
    optimizer: keras.Optimizer, rate: tf.Tensor, clip: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]] | None
) -> Iterator[None]:
    """Give a clone its learning rate as a tensor and, if it sees only parts of the norms, its clipping."""
    with replaced(optimizer, "_learning_rate", lambda: rate):
        with replaced(optimizer, "_clip_gradients", clip or optimizer._clip_gradients):
            yield

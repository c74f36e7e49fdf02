"""Wrappers for the private names of TensorFlow's functions, tensors and context."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
import uuid
import weakref
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, TypeVar, cast

import numpy.typing as npt
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from autodist_ray.compat.registry import private

ag_ctx = private("tensorflow.python.autograph.core.ag_ctx")
autograph = private("tensorflow.python.autograph.impl.api")
constant_op = private("tensorflow.python.framework.constant_op")
context = private("tensorflow.python.eager.context")
converter = private("tensorflow.python.autograph.core.converter")
device_lib = private("tensorflow.python.client.device_lib")
framework_config = private("tensorflow.python.framework.config")
random_seed = private("tensorflow.python.framework.random_seed")
EagerTensor = tf.__internal__.EagerTensor
FuncGraph = tf.__internal__.FuncGraph
ConcreteFunction: Any = tf.types.experimental.ConcreteFunction
Options: Any = context.FunctionCallOptions
FlatFunction = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]
T = TypeVar("T")
_LIBRARY_LOCK = threading.Lock()
_MANY_OPS = 10_000
_shows_each_op = False


def op_number(op: tf.Operation) -> int:
    """Rises in the order in which a graph's ops were made."""
    return op._id


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """In a graph that is still being traced."""
    op._update_input(index, tensor)


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Add a control edge, in a graph that is still being traced."""
    op._add_control_input(earlier)


def eager_type(tensor: tf.Tensor) -> tuple[int, ...]:
    """A number for its dtype, then its shape. The public properties would take a tenth of a small step."""
    return tensor._datatype_enum(), *tensor._shape_tuple()


def eager_tensor(values: npt.ArrayLike, dtype: tf.DType | None = None) -> tf.Tensor:
    """As `tf.constant`, whose wrappers count in a step that is waited for."""
    return constant_op.convert_to_eager_tensor(values, context.context(), dtype)


def temporary_variable(value: tf.Tensor) -> tf.Tensor:
    """In a graph: the handle of a variable that is made anew at each run, and is freed with its last handle."""
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name())
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def is_restored(function: object) -> bool:
    """Whether a `tf.function` comes from a SavedModel, and so has no Python code."""
    return type(function).__name__ == "RestoredFunction"


def is_trackable(item: object) -> bool:
    """True for what `tf.saved_model.load` returns."""
    return isinstance(item, tf.__internal__.tracking.AutoTrackable)


def refill_table(table: tf.lookup.StaticHashTable, keys: tf.Tensor, values: tf.Tensor) -> None:
    """A static table cannot be filled twice, so the object takes over the resource of a new one."""
    new = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), table.default_value)
    # The new object ends the old resource when it is collected.
    before = dict(vars(table))
    vars(table).update(vars(new))
    vars(new).update(before)


def global_seed() -> int | None:
    return context.global_seed()


def seeding() -> random.Random | None:
    """Another object each time that the script has called `tf.random.set_seed`, even with the same seed."""
    return getattr(context.context(), "_rng", None)


@contextlib.contextmanager
def own_op_seeds() -> Iterator[None]:
    """Under a global seed, each function numbers its random ops from 0. So must one that is inlined."""
    counts, graph = random_seed._graph_to_seed_dict, tf.compat.v1.get_default_graph()
    before = counts.pop(graph, 0)
    try:
        yield
    finally:
        counts[graph] = before


def is_deterministic() -> bool:
    return framework_config.is_op_determinism_enabled()


def set_deterministic(is_on: bool) -> None:
    (framework_config.enable_op_determinism if is_on else framework_config.disable_op_determinism)()


def call_converted(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Call through AutoGraph. `tf.function` would convert our own code around the step as well."""
    options = converter.ConversionOptions(recursive=True, optional_features=None)
    with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
        return autograph.converted_call(function, args, kwargs, options=options)


def converted_in_autograph(function: Callable[..., T]) -> Callable[..., T]:
    """For a script's method behind a patch of ours, which AutoGraph does not look through."""

    @functools.wraps(function)
    def call(*args: tf.Tensor, **kwargs: tf.Tensor) -> T:
        if tf.executing_eagerly() or ag_ctx.control_status_ctx().status is not ag_ctx.Status.ENABLED:
            return function(*args, **kwargs)
        return cast(T, call_converted(function, *args, **kwargs))

    return call


def in_user_terms(error: Exception) -> Exception:
    """An error from converted code, with the lines of the user's file."""
    metadata = getattr(error, "ag_error_metadata", None)
    return metadata.to_exception(error) if metadata else error


def compiled(function: Callable[..., object], specs: Sequence[tf.TensorSpec]) -> FlatFunction:
    return flat_caller(tf.function(function, autograph=False).get_concrete_function(*specs))


def flat_caller(concrete: ConcreteFunction) -> FlatFunction:
    """Call a concrete function on flat tensors. The public call spends longer matching arguments than a
    small step takes."""
    captured, vars(concrete)["autodist_own"] = concrete.captured_inputs, True
    return _with_executor(lambda tensors: concrete._call_flat(tensors, captured), concrete)


def is_ours(concrete: ConcreteFunction) -> bool:
    """Whether this package has traced it, for `flat_caller`."""
    return "autodist_own" in vars(concrete)


def split_off(finish: Callable[[], list[tf.Tensor]]) -> tuple[FlatFunction, list[tf.Tensor]]:
    """Trace the last part of a function as one of its own. Returns that, and the tensors to call it with."""
    concrete = tf.function(finish, autograph=False).get_concrete_function()
    captured = concrete.captured_inputs
    needed = [at for at, tensor in enumerate(captured) if tf.is_symbolic_tensor(tensor)]
    others = [None if tf.is_symbolic_tensor(tensor) else tensor for tensor in captured]

    def call(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        given = dict(zip(needed, tensors))
        return concrete._call_flat([], [given.get(at, tensor) for at, tensor in enumerate(others)])

    return _with_executor(call, concrete), [captured[at] for at in needed]


def rewritten_caller(concrete: ConcreteFunction, main: FunctionDef, callees: Iterable[FunctionDef]) -> FlatFunction:
    """Call `main` in place of `concrete`. No public way takes a function's definition and keeps what it captured."""
    captured, own, count = concrete.captured_inputs, context.context(), len(main.ret)
    main.signature.name = name = f"autodist_{uuid.uuid4().hex}"
    with _LIBRARY_LOCK:
        for definition in (*callees, main):
            if not own.has_function(definition.signature.name):
                own.add_function_def(definition)
    is_flat = all(isinstance(output, tf.Tensor) for output in concrete.structured_outputs or ())

    def call(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        outputs = own.call_function(name.encode(), [*tensors, *captured], count)
        return outputs if is_flat else tf.nest.pack_sequence_as(concrete.structured_outputs, outputs, True)

    weakref.finalize(call, own.remove_function, name).atexit = False
    return _with_executor(call, concrete)


def _with_executor(function: FlatFunction, concrete: ConcreteFunction) -> FlatFunction:
    own = context.context()
    options = _in_turn(own.function_call_options) if runs_in_turn() else own.function_call_options
    # Each device of a host has a function of its own, and all of them are optimized before the first step.
    is_large = concrete.graph.version * len(tf.config.list_logical_devices()) > _MANY_OPS
    options, usual = _in_one_pass(options) if is_large else options, own.function_call_options

    def call(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        before, own.function_call_options = own.function_call_options, usual if _shows_each_op else options
        try:
            return function(tensors)
        finally:
            own.function_call_options = before

    return call


def show_each_op(is_on: bool) -> None:
    """For the profiler, which hears nothing from the executor that runs ops in turn."""
    global _shows_each_op
    _shows_each_op = is_on


def runs_in_turn() -> bool:
    """With one core and one device, and no collectives: ops that wait for each other need threads of their own."""
    is_alone = len(tf.config.list_logical_devices()) == 1 and context.context()._collective_ops_server_def is None
    return is_alone and tf.config.threading.get_intra_op_parallelism_threads() == 1


def _in_turn(options: Options) -> Options:
    """Options that run all of a function's ops on one thread. Handing a small op to another costs more than the op.

    The public `function_executor_type` leaves the config alone, and conditionals then become ops that it refuses.
    """
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    # In a large graph it would sum through a reference variable, which this executor refuses too.
    config.graph_options.rewrite_options.memory_optimization = config.graph_options.rewrite_options.NO_MEM_OPT
    return Options(config.experimental.executor_type, config)


def _in_one_pass(options: Options) -> Options:
    """TensorFlow optimizes a graph twice. In a large one, the second time takes seconds and finds little."""
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    config.graph_options.rewrite_options.meta_optimizer_iterations = config.graph_options.rewrite_options.ONE
    return Options(options.executor_type, config)


def memory_limits() -> dict[str, int]:
    """The bytes that TensorFlow may take on each device. No public call tells."""
    return {device.name: device.memory_limit for device in device_lib.list_local_devices(context.context().config)}


def join_collectives(addresses: Sequence[str], task: int, leader: int, devices: Mapping[str, int]) -> None:
    """Start this process's server for collectives. The public way is a whole `tf.distribute` strategy."""
    config = tf.compat.v1.ConfigProto(device_count=devices)
    config.experimental.collective_group_leader = f"/job:worker/replica:0/task:{leader}"
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
        job_name="worker",
        task_index=task,
        protocol="grpc",
        default_session_config=config,
    )
    context.context().enable_collective_ops(server)

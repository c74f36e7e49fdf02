"""Every private name of AutoDist that this engine uses. The wheel is unmodified, and offers no public hooks."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Protocol

import autodist
import autodist.autodist
import autodist.runner
import tensorflow as tf
from autodist import resource_spec
from autodist.cluster import Cluster
from autodist.patch import PatchTensorFlow
from autodist.proto import strategy_pb2
from autodist.strategy import PSLoadBalancing
from autodist.strategy.base import Strategy
from autodist.utils import visualization_util
from tensorflow.python.keras import backend
from tensorflow.python.keras.engine import training_v1
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from autodist_ray.strategy.resource_spec import ResourceSpec

_SEPARATE_STEP_IDS = autodist.runner.get_default_run_options


class Host(Protocol):
    """What `RayAutoDist` takes from Ray instead of from SSH and a shared disk."""

    name: str
    resources: ResourceSpec
    servers: Mapping[str, str]
    target: str

    def strategy_for(self, instance: RayAutoDist) -> bytes: ...

    def on_session(self, session: tf.compat.v1.Session) -> None: ...

    def watching(self) -> ContextManager[None]:
        """Entered for every call of a session."""


class Gradient(NamedTuple):
    variable: tf.Variable
    gradient: tf.Tensor
    update: tf.Operation


def strategy_bytes(strategy: Strategy) -> bytes:
    return strategy._strategy.SerializeToString()


def _resources(ours: ResourceSpec) -> resource_spec.ResourceSpec:
    """AutoDist's reader wants SSH entries, and refuses loopback hosts."""
    spec = resource_spec.ResourceSpec()
    spec._ResourceSpec__chief_address = ours.chief
    cpus = {host: resource_spec.DeviceSpec(host, device_index=0) for host in ours.nodes}
    for _, device in ours.devices:
        kind, cpu = resource_spec.DeviceType[device.device_type.name], cpus[device.host_address]
        is_first = (kind.name, device.device_index) == ("CPU", 0)
        spec._add_device(
            cpu if is_first else resource_spec.DeviceSpec(cpu.host_address, cpu, kind, device.device_index)
        )
    return spec


class _Cluster(Cluster):
    """Its servers already run, in the runners."""

    def __init__(self, spec: resource_spec.ResourceSpec, host: Host) -> None:
        self._host = host
        super().__init__(spec)

    def _get_default_cluster_spec(self, spec: resource_spec.ResourceSpec) -> dict[str, list[str]]:
        return {"worker": [f"{name}:{address.rpartition(':')[2]}" for name, address in self._host.servers.items()]}

    def get_local_worker_task_index(self) -> int:
        return list(self._host.servers).index(self._host.name)

    def get_local_session_target(self) -> str:
        return self._host.target

    def remote_exec(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("Under Ray, AutoDist does not reach other hosts by SSH.")

    remote_file_write = remote_copy = remote_exec


class _Session(autodist.runner.WrappedSession):
    watching: Callable[[], ContextManager[None]] = contextlib.nullcontext

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self.watching():
            return super().run(*args, **kwargs)

    def _make_callable_from_options(self, options: Any) -> Any:
        """Keras runs its steps this way."""
        call = super()._make_callable_from_options(options)

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.watching():
                return call(*args, **kwargs)

        return watched


class RayAutoDist(autodist.AutoDist):
    """`AutoDist`, with its launching replaced. Set `host` first; there is one instance in a process."""

    host: Host
    _original_graph_item: Any

    def __init__(self, resource_spec_file: Any = None, strategy_builder: Any = None) -> None:
        autodist.autodist.set_default_autodist(self)
        self._resource_spec = _resources(self.host.resources)
        self._strategy_builder = strategy_builder or PSLoadBalancing()
        self._original_graph_item = self._transformed_graph_item = self._remapper = self._built = None
        self._cluster = _Cluster(self._resource_spec, self.host)
        self._cache: dict[Any, Any] = {}
        self._ph_feed_index: dict[Any, Any] = {}

    def gradients(self) -> list[Gradient]:
        found = self._original_graph_item.var_op_name_to_grad_info.values()
        return [Gradient(variable, gradient, update) for gradient, variable, update in found]

    def original_graph(self) -> tf.Graph:
        return self._original_graph_item.graph

    def new_strategy(self) -> bytes:
        self._original_graph_item.prepare()
        return strategy_bytes(self.build_strategy())

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """AutoDist watches for `compile` on the eager Model class. In a graph, TensorFlow 2.2 uses another, and
        each host would train alone."""
        plain = training_v1.Model.compile

        def compile_and_tell(*args: Any, **kwargs: Any) -> None:
            plain(*args, **kwargs)
            backend.READY_FOR_AUTODIST = True

        with super()._scope():
            training_v1.Model.compile = compile_and_tell
            _read_metrics_anew()
            try:
                yield
            finally:
                training_v1.Model.compile = plain

    def _build_or_load_strategy(self) -> Strategy:
        self._original_graph_item.prepare()
        return Strategy(strategy_pb2.Strategy.FromString(self.host.strategy_for(self)))

    def _setup(self, strategy: Strategy) -> None:
        """A trainer's servers start only after it has made this object."""
        self._cluster = _Cluster(self._resource_spec, self.host)

    def _create_distributed_session(self) -> _Session:
        with self.host.watching():
            if not self.is_built():
                self._build()
            session = _Session(self._cluster, self._transformed_graph_item, self._remapper)
            session.watching = self.host.watching
            self.host.on_session(session)
        return session


def _read_metrics_anew() -> None:
    """In its scope, AutoDist gives each variable one read a step, in no order with its updates. A metric's result could
    then miss the last batch in its total, its count, or both. Leaving the scope undoes both patches."""
    once = ResourceVariable.value

    def value(variable: tf.Variable) -> Any:
        of_metrics = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
        is_metric = (variable.synchronization, variable.aggregation) == of_metrics
        return (PatchTensorFlow._DEFAULT_VAR_READING if is_metric else once)(variable)

    ResourceVariable.value = value


def install(host: Host) -> None:
    """Make a script's own `AutoDist(...)` ours."""
    RayAutoDist.host = host
    autodist.AutoDist = autodist.autodist.AutoDist = RayAutoDist
    # It would write four copies of the graph under /tmp for every run.
    visualization_util.log_graph = lambda *args, **kwargs: None


def share_step_ids(shared: bool) -> None:
    """AutoDist gives each host its own collective_graph_key, so a ring never meets. TensorFlow derives a shared one."""
    autodist.runner.get_default_run_options = tf.compat.v1.RunOptions if shared else _SEPARATE_STEP_IDS


def replace_constructor(function: Callable[..., None]) -> None:
    autodist.AutoDist.__init__ = function


def variable_definitions(session: tf.compat.v1.Session) -> Iterator[Any]:
    """The VariableDef of each variable in the transformed graph."""
    yield from session._graph_item.info.variables


def run_plainly(session: tf.compat.v1.Session, fetches: Any, feeds: Any = None) -> Any:
    """Run by the transformed graph's own names."""
    return tf.compat.v1.Session.run(session, fetches, feeds)

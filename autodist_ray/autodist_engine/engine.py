"""`TFTrainer` on the real AutoDist: the step becomes a graph, which AutoDist transforms and runs."""

from __future__ import annotations

import contextlib
import pickle
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.autodist_engine import export, host, internals
from autodist_ray.autodist_engine.feeds import Feed
from autodist_ray.autodist_engine.variables import Variables
from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import Block, Entry, Piece, Span, assemble
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.engine import Engine
from autodist_ray.protocol.job import Context, Job, as_arguments, call_creator
from autodist_ray.protocol.messages import Description, HostInfo, Measurements, Metadata, Needs, Outcome, Stage, Steps
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.plan import check_names, in_rank_order
from autodist_ray.strategy.resource_spec import DeviceSpec

if TYPE_CHECKING:
    from autodist_ray.comm.tcp import Contact


def create(job: Job, host_info: HostInfo) -> Engine:
    return AutoDistEngine(job, host_info)


class AutoDistEngine(host.Host):
    """See `Engine` for what each method does. One graph serves all the replicas of the host."""

    def __init__(self, job: Job, host_info: HostInfo) -> None:
        super().__init__(host_info)
        self._job = job
        self._scopes = contextlib.ExitStack()
        self._made: list[tf.Variable] = []
        self._staged: dict[str, np.ndarray] = {}
        internals.install(self)

    def create_models(self, replicas: Sequence[DeviceSpec]) -> int:
        self._replicas = tuple(replicas)
        self._ranks = [rank for rank, device in enumerate(replicas) if device.host_address == self.name]
        if not self._ranks:
            raise UnsupportedError("The strategy gives this host no replica, and AutoDist needs one on each.")
        self.first_rank, self._code = self._ranks[0], self._job.parcel.load("code")
        self._instance = internals.RayAutoDist(None, self._job.parcel.load("builder")["strategy_builder"])
        self._scopes.enter_context(tf.Graph().as_default())
        self._scopes.enter_context(self._instance.scope())
        if self._job.seed is not None:
            np.random.seed(self._job.seed)
            tf.compat.v1.set_random_seed(self._job.seed)
        with export.model_variables(self._made):
            created = call_creator(self._code["model_creator"], self._code["config"], self._context(self._ranks[0]))
        self._models = as_arguments(created)
        return int(np.random.randint(2**31 - 1))

    def assets(self) -> list[Asset]:
        return []

    def adopt_assets(self, given: Sequence[Asset]) -> list[str]:
        return []

    def open_data(self, seed: int, streams: Mapping[int, object]) -> list[list[bytes | None]]:
        self._seed = seed
        self._feeds = [Feed(self._code, self._context(rank), seed) for rank in self._ranks]
        return [[pickle.dumps(feed.types()), None] for feed in self._feeds]

    def describe(self, firsts: Sequence[Sequence[bytes | None]]) -> list[Description]:
        # Shards may differ in length, and every local replica is fed through the same placeholder.
        types = tf.nest.map_structure(_common, *(feed.types() for feed in self._feeds))
        self._inputs = export.placeholders(types)
        step = self._code["train_step"]
        with export.model_variables(self._made):
            self._returned = getattr(step, "python_function", step)(*self._models, *self._inputs)
        self._updates = _last_ops([gradient.update for gradient in self._instance.gradients()])
        if not self._updates:
            raise UnsupportedError(
                "The step calls no optimizer's apply_gradients, so AutoDist has nothing to synchronise."
            )
        signature = {"variables": [(tuple(variable.shape), variable.dtype.name) for variable in self._made]}
        return [Description(host.graph_item_of(self._instance), signature, firsts[0][0] or b"")] * len(self._ranks)

    def build_strategy(self, description: Description, measurements: Measurements | None) -> tuple[bytes, list[str]]:
        return self._instance.new_strategy(), []

    def needs(self, strategy: bytes, description: Description) -> Needs:
        message = Strategy.from_bytes(strategy)
        check_names(message, description.graph_item, {g.variable.name for g in self._instance.gradients()})
        if in_rank_order(message.graph_config.replicas, self.resources) != self._replicas:
            raise UnsupportedError("On AutoDist, a builder must use every device. Ask for fewer in scaling_config.")
        return Needs(self._replicas, servers=True, warning=host.review(self._instance, strategy))

    def listen(self, strategy: bytes, description: Description) -> Mapping[int, Contact]:
        self._strategy = strategy
        self._session = self._instance.create_distributed_session()
        return {}

    def strategy_for(self, instance: internals.RayAutoDist) -> bytes:
        return host.runnable(self._strategy)

    def on_session(self, session: tf.compat.v1.Session) -> None:
        self._variables = Variables(session)
        positions = {variable.op.name: index for index, variable in enumerate(self._made)}
        self._names = {
            f"model/{positions[name]}" if name in positions else f"optimizer/{name}": name
            for name in self._variables.types
        }

    def connect(self, contacts: Mapping[int, Contact]) -> None:
        """The servers found each other when they started."""

    def initial_entries(self, stage: Stage) -> list[Entry]:
        return [entry for entry in self.entries() if entry.key.startswith(stage.value)]

    def finish_stage(self, stage: Stage) -> None:
        self._staged.clear()

    def train(self, steps: Steps) -> Outcome:
        leaves = tf.nest.flatten(self._returned)
        stored = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Variable)}
        computed = {
            i: x for i, x in enumerate(leaves) if i not in stored and (tf.is_tensor(x) or isinstance(x, tf.Operation))
        }
        for _ in range(steps.length):
            feeds = {
                f"AutoDist-Replica-{index}/{placeholder.name}": values
                for index, feed in enumerate(self._feeds)
                for placeholder, values in zip(tf.nest.flatten(self._inputs), tf.nest.flatten(feed.next()))
            }
            values, _ = self._session.run((computed, self._updates), feeds)
        # Fetched with the step, a variable could be read before or after its update.
        values.update((i, self._variables.read(variable.op.name)[()]) for i, variable in stored.items())
        return Outcome(
            steps.length, tf.nest.pack_sequence_as(self._returned, [values.get(i, x) for i, x in enumerate(leaves)])
        )

    def entries(self) -> list[Entry]:
        if self._ranks[0]:
            return []
        return [Entry(key, *self._variables.types[name], name) for key, name in self._names.items()]

    def read(self, spans: Sequence[Span]) -> list[Piece]:
        pieces = []
        for entry, start, stop in () if self._ranks[0] else spans:
            whole = self._variables.read(self._names[entry.key])
            pieces.append(Piece(entry.key, start, whole[start:stop] if entry.shape else whole))
        return pieces

    def read_initial(self, spans: Sequence[Span]) -> list[Block]:
        return assemble(spans, self.read(spans))

    def write(self, blocks: Sequence[Block]) -> None:
        for key, start, values in blocks:
            shape, dtype = self._variables.types[self._names[key]]
            whole = self._staged.setdefault(key, np.empty(shape, dtype))
            whole[slice(start, start + len(values)) if shape else ...] = values
            if not shape or start + len(values) == shape[0]:
                self._variables.write(self._names[key], self._staged.pop(key))

    def metadata(self) -> dict[int, Metadata]:
        marks = [{"data_seed": self._seed, "position": feed.position, "has_trained": True} for feed in self._feeds]
        return dict(zip(self._ranks, marks))

    def resume(self, saved: Sequence[Metadata], known: object) -> None:
        self._seed, size = saved[0]["data_seed"], len(self._replicas)
        for index, rank in enumerate(self._ranks):
            first = saved[0]["position"]
            position = first * len(saved) // size if self._feeds[index].shards_itself else first + rank
            self._feeds[index] = Feed(self._code, self._context(rank), self._seed, position)

    def _context(self, rank: int) -> Context:
        return Context(rank, len(self._replicas))


def _common(spec: tf.TensorSpec, *others: tf.TensorSpec) -> tf.TensorSpec:
    for other in others:
        spec = spec.most_specific_compatible_type(other)
    return spec


def _last_ops(updates: Sequence[tf.Operation]) -> list[tf.Operation]:
    """What `apply_gradients` returned, whether or not the step passes it on. AutoDist hangs its waits on that."""
    followers: dict[tf.Operation, list[tf.Operation]] = {}
    for op in updates[0].graph.get_operations() if updates else ():
        for before in op.control_inputs if op.type in ("NoOp", "Const", "AssignAddVariableOp") else ():
            followers.setdefault(before, []).append(op)
    reached = list(updates)
    for op in reached:
        after = followers.get(op, []) + (op.outputs[0].consumers() if op.type == "Const" else [])
        reached += [each for each in after if each not in reached]
    return [op for op in reached if op not in followers and op.type in ("NoOp", "AssignAddVariableOp")]

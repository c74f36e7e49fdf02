"""Takes a `tf.data` pipeline apart and puts it together again. No public name shows a dataset's stages."""

from __future__ import annotations

import enum
import re
from typing import Iterator, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from autodist_ray.compat.pipeline_reads import with_no_reads
from autodist_ray.compat.registry import private
from autodist_ray.compat.tf_internals import ConcreteFunction

dataset_ops = private("tensorflow.python.data.ops.dataset_ops")
gen_dataset_ops = private("tensorflow.python.ops.gen_dataset_ops")


class StageType(enum.Enum):
    MAP = enum.auto()
    FLAT_MAP = enum.auto()
    BATCH = enum.auto()
    SHUFFLE = enum.auto()
    REPEAT = enum.auto()
    TAKE = enum.auto()
    SKIP = enum.auto()
    PREFETCH = enum.auto()
    OPTIONS = enum.auto()
    IN_MEMORY = enum.auto()
    """A source of given values, or a zip."""
    OTHER = enum.auto()


_KINDS = {
    **dict.fromkeys(("_MapDataset", "_ParallelMapDataset"), StageType.MAP),
    **dict.fromkeys(("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset"), StageType.BATCH),
    "_FlatMapDataset": StageType.FLAT_MAP,
    **{f"_{name}Dataset": StageType[name.upper()] for name in "Shuffle Repeat Take Skip Prefetch Options".split()},
    **dict.fromkeys(("_TensorSliceDataset", "_TensorDataset", "_RangeDataset", "_ZipDataset"), StageType.IN_MEMORY),
}


class Stage:
    """The last transformation of a dataset."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset, self.kind = dataset, _KINDS.get(type(dataset).__name__, StageType.OTHER)

    @property
    def inputs(self) -> Sequence[tf.data.Dataset]:
        return self.dataset._inputs()

    @property
    def name(self) -> str:
        """As a script spells it, such as `padded_batch`."""
        words = re.findall("[A-Z][a-z]+", type(self.dataset).__name__.partition("Dataset")[0])
        name = "_".join(word.lower() for word in words if word != "Parallel") or "source"
        return "unbatch" if name == "restructured" else name

    @property
    def count(self) -> int:
        """A batch's size, or the argument of `repeat`, `take` or `skip`. Below 0 stands for no end."""
        return int(self.dataset._batch_size if self.kind is StageType.BATCH else self.dataset._count)

    @property
    def drops_remainder(self) -> bool:
        return bool(self.dataset._drop_remainder)

    @property
    def pads(self) -> bool:
        return hasattr(self.dataset, "_padded_shapes")

    @property
    def padding(self) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Of a batch that `pads`: the shape and the value for each tensor of a row."""
        return tf.nest.flatten(self.dataset._padded_shapes), tf.nest.flatten(self.dataset._padding_values)

    @property
    def parallel_calls(self) -> tf.Tensor | None:
        return getattr(self.dataset, "_num_parallel_calls", None)

    @property
    def reshuffles(self) -> bool:
        return bool(self.dataset._reshuffle_each_iteration)

    @property
    def is_seeded(self) -> bool:
        return bool(self.dataset._seed or self.dataset._seed2)

    @property
    def function(self) -> ConcreteFunction:
        return self.dataset._map_func.function

    @property
    def settings(self) -> list[object]:
        """Its numbers and tensors."""
        own = tf.nest.flatten([value for _, value in sorted(vars(self.dataset).items()) if not isinstance(value, dict)])
        return [x for x in own if isinstance(x, (int, float, tf.Tensor)) and x is not self.dataset._variant_tensor]

    def on(self, source: tf.data.Dataset) -> tf.data.Dataset:
        """The same transformation of another dataset. Functions are not traced again: their closures may have moved."""
        own = self.dataset
        if self.kind in (StageType.MAP, StageType.FLAT_MAP):
            return dataset_ops._VariantDataset(with_no_reads(self._mapped(source._variant_tensor)), own.element_spec)
        if self.kind is StageType.SHUFFLE:
            return self._shuffled(source, own._seed, own._seed2, own._reshuffle_each_iteration)
        if self.pads:
            return source.padded_batch(self.count, own._padded_shapes, own._padding_values, self.drops_remainder)
        if self.kind is StageType.BATCH:
            return source.batch(self.count, self.drops_remainder)
        if self.kind is StageType.PREFETCH:
            return source.prefetch(int(own._buffer_size))
        return {StageType.REPEAT: source.repeat, StageType.TAKE: source.take, StageType.SKIP: source.skip}[self.kind](
            self.count
        )

    def shuffled_as_in(self, epoch: int | tf.Tensor, source: tf.data.Dataset) -> tf.data.Dataset:
        """A shuffle's order when it is opened for the `epoch`-th time, without opening it before.

        Each opening seeds itself with the next two numbers of a Philox generator, which gives four at a count.
        """
        own = self.dataset
        if not own._reshuffle_each_iteration:
            return self.on(source)
        epoch = tf.cast(epoch, tf.int64)
        key, counter = (tf.bitcast(tf.stack(x), tf.uint64) for x in ([own._seed], [epoch // 2, own._seed2]))
        drawn = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[2, 2], key=key, counter=counter, alg=1, dtype=tf.uint32
        )
        seed, seed2 = tf.unstack(tf.gather(tf.cast(drawn, tf.int64), epoch % 2))
        return self._shuffled(source, seed, seed2, False)

    def shuffled_in_turn(self, source: tf.data.Dataset) -> tf.data.Dataset:
        """As `on`, but opening either shuffle moves both on to their next order. It serializes the dataset.

        The copy gets the original's seed generator, as it does when TensorFlow itself rewrites a pipeline.
        """
        own, nodes = self.dataset, chain_of(graph_of(self.dataset))
        generator = nodes.value(nodes.stages[-1], 4)
        copy = self._shuffled(source, own._seed, own._seed2, own._reshuffle_each_iteration, generator)
        copy.autodist_original = own  # The generator ends with it.
        return copy

    def _shuffled(
        self,
        source: tf.data.Dataset,
        seed: tf.Tensor,
        seed2: tf.Tensor,
        reshuffles: bool,
        generator: tf.Tensor | None = None,
    ) -> tf.data.Dataset:
        variant = gen_dataset_ops.shuffle_dataset_v3(
            source._variant_tensor,
            buffer_size=self.dataset._buffer_size,
            seed=seed,
            seed2=seed2,
            seed_generator=gen_dataset_ops.dummy_seed_generator() if generator is None else generator,
            reshuffle_each_iteration=reshuffles,
            **source._flat_structure,
        )
        return dataset_ops._VariantDataset(with_no_reads(variant), source.element_spec)

    def _mapped(self, source: tf.Tensor) -> tf.Tensor:
        own, function = self.dataset, self.function
        given = {
            "input_dataset": source,
            "other_arguments": function.captured_inputs,
            "f": function,
            **own._flat_structure,
        }
        if self.kind is StageType.FLAT_MAP:
            return gen_dataset_ops.flat_map_dataset(**given)
        given.update(use_inter_op_parallelism=own._use_inter_op_parallelism, preserve_cardinality=True)
        if hasattr(own, "_num_parallel_calls"):
            return gen_dataset_ops.parallel_map_dataset_v2(num_parallel_calls=own._num_parallel_calls, **given)
        return gen_dataset_ops.map_dataset(**given)


def stages_of(dataset: tf.data.Dataset) -> Iterator[Stage]:
    """Its own, and those of all that it reads."""
    stage = Stage(dataset)
    yield stage
    for source in stage.inputs:
        yield from stages_of(source)


def reopens_inputs(dataset: tf.data.Dataset) -> bool:
    """Whether some stage opens its input more than once a pass, or late, which moves a shuffle's seeds."""
    reopening = ("_RepeatDataset", "_ConcatenateDataset", "_DirectedInterleaveDataset")
    return any(type(stage.dataset).__name__ in reopening for stage in stages_of(dataset))


def graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph(external_state_policy=policy).numpy())


class Chain(NamedTuple):
    """The nodes of a dataset's graph."""

    stages: list[tf.compat.v1.NodeDef]
    """From the source up, along each stage's first input."""
    by_name: dict[str, tf.compat.v1.NodeDef]

    def input(self, stage: tf.compat.v1.NodeDef, index: int) -> tf.compat.v1.NodeDef:
        return self.by_name[stage.input[index].partition(":")[0]]

    def constant(self, stage: tf.compat.v1.NodeDef, index: int) -> TensorProto:
        return self.input(stage, index).attr["value"].tensor

    def value(self, stage: tf.compat.v1.NodeDef, index: int) -> tf.Tensor:
        """`tf.make_ndarray` cannot read text or handles as a dataset stores them."""
        constant = self.constant(stage, index)
        return tf.io.parse_tensor(constant.SerializeToString(), tf.as_dtype(constant.dtype))


def chain_of(graph: tf.compat.v1.GraphDef) -> Chain:
    chain = Chain([], {node.name: node for node in graph.node})
    node = next(node for node in graph.node if node.op == "_Retval")
    while node.input and "Dataset" in (node := chain.input(node, 0)).op:
        chain.stages.insert(0, node)
    return chain


def from_graph(graph: tf.compat.v1.GraphDef, specs: Sequence[tf.TensorSpec]) -> tf.data.Dataset:
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return dataset_ops._VariantDataset(with_no_reads(variant), tuple(specs))


def array_bytes(dataset: tf.data.Dataset) -> int:
    """Of the numbers that its stages hold, which its graph would hold too."""
    tensors = (each for stage in stages_of(dataset) for each in stage.settings if isinstance(each, tf.Tensor))
    return sum(each.shape.num_elements() * each.dtype.size for each in tensors if each.dtype.is_numeric)

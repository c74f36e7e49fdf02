"""A host's replicas meet inside their steps with no Python, and the host speaks to the others once."""

import contextlib
from collections import Counter
from unittest import mock

import keras
import numpy as np
import pytest

from autodist_ray import distribute
from autodist_ray.cluster.hosts import Node
from autodist_ray.compiler.walk import all_nodes
from autodist_ray.driver.distribute.program import Program
from autodist_ray.runtime.steps.traces import Traces
from autodist_ray.strategy import AllReduce
from tests.support import threads
from tests.support.alone import assert_as_alone
from tests.support.layouts import Factored

long = pytest.mark.long
layers = keras.layers
RANDOM = np.random.RandomState(0)


@contextlib.contextmanager
def steps_by_rank():
    """The nodes of each replica's first step."""
    found, runner = {}, Traces._runner

    def noting(traces, lowering, concrete):
        found.setdefault(lowering.exchanges.rank, all_nodes(concrete.graph.as_graph_def()))
        return runner(traces, lowering, concrete)

    with mock.patch.object(Traces, "_runner", noting):
        yield found


def calls_into_python(nodes):
    return sum("PyFunc" in node.op for node in nodes)


class WouldRun(Exception):
    pass


def traced_for_gpus(make, hosts=1, gpus=8, **options):
    """Nothing is run. Returns `steps_by_rank`, and how many messages a step has beside the gradients'."""
    nodes = [Node(address, address, 16, gpus=gpus) for address in threads.HOSTS[:hosts]]
    model, x = make()
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", **options)
    y = np.zeros((len(x), *model.output_shape[1:]), "float32")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(threads, "_nodes", lambda: nodes))
        stack.enter_context(mock.patch.object(threads.OneDevice, "name_of", lambda *_: "/device:GPU:0"))
        stack.enter_context(mock.patch.object(Program, "run", side_effect=WouldRun))
        stack.enter_context(threads.in_threads())
        steps = stack.enter_context(steps_by_rank())
        run = stack.enter_context(distribute(AllReduce(), scaling_config={"num_hosts": hosts, "use_gpu": True}))
        with pytest.raises(WouldRun):
            model.fit(x, y, batch_size=len(x), verbose=0)
        exchanges = run._session.programs[0].supervisor.run.description.step.exchanges
    assert sorted(steps) == list(range(hosts * gpus))
    return steps, len({each.message for each in exchanges})


def convolutional(dtype=None, data_format="channels_last"):
    axis, hidden = -1 if data_format == "channels_last" else 1, []
    for _ in range(2):
        hidden += [
            layers.Conv2D(4, 1, data_format=data_format, dtype=dtype),
            layers.BatchNormalization(axis, dtype=dtype),
        ]
    return keras.Sequential([keras.Input([4, 4, 4]), *hidden]), RANDOM.rand(16, 4, 4, 4)


def resnet_50():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3)), RANDOM.rand(16, 32, 32, 3)
    finally:
        keras.config.set_dtype_policy("float32")


def recurrent():
    model = keras.Sequential([keras.Input([5], dtype="int32"), layers.Embedding(9, 4), layers.LSTM(4), layers.Dense(1)])
    return model, RANDOM.randint(9, size=(16, 5))


def transformer():
    words = keras.Input([5], dtype="int32")
    hidden = layers.Embedding(9, 4)(words)
    hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(2, 2, dropout=0.1)(hidden, hidden))
    return keras.Model(words, layers.Dense(9)(layers.Dropout(0.1)(hidden))), RANDOM.randint(9, size=(16, 5))


@pytest.mark.parametrize(
    ("make", "options", "normalizations"),
    [
        # Of its 53, the four on shortcuts share a message with one that is ready at the same time.
        pytest.param(resnet_50, {}, 49, id="ResNet-50 in mixed precision", marks=long),
        pytest.param(recurrent, {}, 0, id="an LSTM", marks=long),
        pytest.param(transformer, {}, 0, id="a Transformer", marks=long),
        pytest.param(lambda: convolutional("mixed_bfloat16", "channels_first"), {"jit_compile": True}, 2, id="XLA"),
        pytest.param(convolutional, {"jit_compile": False}, 2, id="plain", marks=long),
    ],
)
def test_the_step_for_eight_gpus_has_no_python_and_one_collective_each_way_for_a_normalization(
    make, options, normalizations
):
    steps, messages = traced_for_gpus(make, **options)
    for nodes in steps.values():
        ops = Counter(node.op for node in nodes)
        assert calls_into_python(nodes) == ops["QueueEnqueueV2"] == 0 and ops["CollectiveReduceV2"] > messages
    assert messages == 2 * normalizations


def test_among_gpu_hosts_only_each_hosts_first_replica_calls_python():
    with mock.patch("autodist_ray.driver.startup._has_told_of_nccl", False), mock.patch(
        "autodist_ray.driver.startup.announce"
    ) as announce:
        steps, _ = traced_for_gpus(convolutional, hosts=2, gpus=2)
    assert [calls_into_python(steps[rank]) for rank in range(4)] == [5, 0, 5, 0]
    hints = {node.attr["communication_hint"].s for node in steps[1] if node.op == "CollectiveReduceV2"}
    assert hints == {b"nccl"} and announce.call_count == 1 and "NCCL" in announce.call_args[0][0]


def with_every_kind_of_collective(random):
    def in_batch_negatives(_, pairs):
        logits = keras.ops.matmul(pairs[:, 0], keras.ops.transpose(pairs[:, 1])) / keras.ops.max(pairs)
        return keras.losses.sparse_categorical_crossentropy(keras.ops.arange(keras.ops.shape(pairs)[0]), logits, True)

    hidden = [layers.Embedding(9, 4), layers.BatchNormalization(), layers.Dense(8)]
    model = keras.Sequential([keras.Input([2], dtype="int32"), *hidden])
    model.compile(keras.optimizers.Adagrad(0.1, global_clipnorm=0.5), in_batch_negatives)
    return model.fit(random.randint(9, size=(10, 2)), np.zeros(10), 8, epochs=2, verbose=0).history, model


class SplitUpdates(AllReduce):
    """A part for each of four replicas, but tables whole."""

    def build(self, graph_item, resource_spec):
        strategy = super().build(graph_item, resource_spec)
        for variable, node in zip(graph_item, strategy.node_config):
            if not variable.sparse:
                node.partitioner = ",".join(["4", *["1"] * (len(variable.shape) - 1)])
                for _ in range(4):
                    node.part_config.add().AllReduceSynchronizer.SetInParent()
        return strategy


@pytest.mark.parametrize(
    ("builder", "counts"),
    [
        (SplitUpdates(), (3, 1)),
        (Factored(), (4,)),
        pytest.param(SplitUpdates(), (4,), marks=long),
        pytest.param(Factored(), (1, 3), marks=long),
        pytest.param(AllReduce(), (2, 2), marks=long),
    ],
)
def test_on_cpus_a_host_speaks_once_and_the_answer_is_that_of_keras_alone(threads, builder, counts):
    with steps_by_rank() as steps:
        assert_as_alone(with_every_kind_of_collective, builder, counts)
    leaders = np.cumsum([0, *counts[:-1]]).tolist() if len(counts) > 1 else []
    assert [rank for rank in range(4) if calls_into_python(steps[rank])] == leaders

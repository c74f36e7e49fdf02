"""A driver with no GPU traces for the hosts' devices. These look at the graphs, and run nothing."""

import keras
import numpy as np
import pytest

from autodist_ray import ScalingConfig
from autodist_ray.compiler.trace.tracer import Tracer
from autodist_ray.driver.distribute.block_hosts import BlockHosts
from autodist_ray.driver.distribute.session import Session
from autodist_ray.driver.distribute.tracing import ModelTracing
from autodist_ray.payload.batches import TensorBatch
from autodist_ray.protocol.messages import Phase
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.steps.lowering import Lowering, placements_of

pytestmark = pytest.mark.usefixtures("threads")
BATCH = TensorBatch((np.ones([6, 5, 3], "float32"), np.ones([6, 2], "float32")))


def traced(layer, use_gpu):
    model = keras.Sequential([keras.Input([5, 3]), keras.layers.Dense(3), layer])
    model.compile("sgd", "mse")
    session = Session(BlockHosts(None, ScalingConfig(num_hosts=2, use_gpu=use_gpu), None, "global"))
    session.connect()
    model.make_train_function()
    tracing = ModelTracing.of(model.train_function, model, Phase.TRAIN)
    return tracing.for_batch(BATCH, session.settings(tracing))


@pytest.mark.versions
@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_gpu_hosts_get_cudnn_on_their_own_rows_and_cpu_hosts_do_not(kind):
    assert not any("Cudnn" in node.op for node in traced(kind(2), False).step.graph.walk())
    whole, split, rehearsal = traced(kind(2), True), BATCH.split(2, 2), FakeExchanges(0, 2)
    lowering = Lowering(whole, split, placements_of(whole, split, (), True), rehearsal, True)
    graph = Tracer("").trace(lowering.function, lowering.types, lambda *_: None).concrete.graph
    shapes = {op.type: op.inputs[0].shape for op in graph.get_operations() if "Cudnn" in op.type}
    assert shapes == dict.fromkeys(["CudnnRNNV3", "CudnnRNNBackpropV3"], (3, 5, 3)) or shapes == dict.fromkeys(
        ["CudnnRNNV3", "CudnnRNNBackpropV3"], (5, 3, 3)
    )
    assert "rows" not in [request.how.value for message in rehearsal.messages for request in message]


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
@pytest.mark.parametrize("is_static", [True, False])
def test_a_replica_with_no_rows_does_not_call_cudnn(kind, is_static):
    whole, split = traced(kind(2), True), BATCH.split(8, 2)
    lowering = Lowering(whole, split, placements_of(whole, split, (), True), FakeExchanges(7, 8), is_static)
    calls = []
    concrete = Tracer("").trace(lowering.function, lowering.types, lambda _, call: calls.append(call)).concrete
    # With open rows, it stands in a branch that only a replica with rows takes.
    assert not [op.name for op in concrete.graph.get_operations() if "Cudnn" in op.type]
    assert any("Cudnn" in str(each) for each in concrete.graph.as_graph_def().library.function) != is_static
    assert [tuple(each.shape) for each in calls[0].gradients] == [tuple(each.shape) for each in calls[0].variables]

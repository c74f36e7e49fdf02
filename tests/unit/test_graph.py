"""A rewritten step against the trace that it was made from, and what the engine reads from a trace."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.trace import products
from autodist_ray.compiler.trace.whole import TraceSettings, WholeTracer
from autodist_ray.compiler.walk import depths
from autodist_ray.compiler.xla import names, order, rewrite
from autodist_ray.compiler.xla.compiled_step import CompiledStep
from autodist_ray.data.batch import types_of
from autodist_ray.runtime.sync import bridge

CPU = "/device:CPU:0"
RANDOM = np.random.RandomState(0)


def traced(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def compiled_ops(concrete):
    rewritten = rewrite._Rewrite(concrete, CPU)
    rewritten.function()
    return {node.op for callee in rewritten._callees.values() for node in callee.node_def}


def test_compiled_gradients_are_those_of_tensorflow():
    """In float64, so that only a wrong graph could make them differ."""
    layers, wide = keras.layers, {"dtype": "float64"}
    hidden = images = keras.Input([6, 6, 2], **wide)
    hidden = layers.BatchNormalization(**wide)(layers.Conv2D(4, 3, 2, "same", activation="relu", **wide)(hidden))
    hidden = layers.Reshape([9, 4], **wide)(hidden)
    hidden = layers.LayerNormalization(**wide)(layers.MultiHeadAttention(2, 3, **wide)(hidden, hidden))
    model = keras.Model(images, layers.Dense(3, **wide)(hidden))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - 1))
        return [loss, *tape.gradient(loss, model.trainable_weights)]

    concrete = traced(step, tf.TensorSpec([None, 6, 6, 2], "float64"))
    assert {"Conv2D", "Einsum", "MatMul", "Softmax"} <= compiled_ops(concrete)
    run = rewrite.compiled(concrete, CPU)
    for rows in (5, 2):
        x = tf.constant(RANDOM.randn(rows, 6, 6, 2))
        for ours, theirs in zip(run([x]), concrete(x), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-11)


def arithmetic(x):
    return tf.tanh(tf.exp(x * 0.5) - 1) * x + tf.square(x)


def test_what_xla_cannot_compile_or_would_change_is_left_out():
    table, counter = tf.Variable(RANDOM.randn(5, 3)), tf.Variable(0.0, dtype="float64")

    def step(ids):
        x = arithmetic(tf.gather(table, ids) + tf.random.stateless_normal([4, 3], [1, 2], dtype="float64"))
        counter.assign_add(tf.reduce_sum(x))
        x = arithmetic(tf.ensure_shape(tf.numpy_function(np.sin, [x], "float64"), [4, 3]))
        return [tf.boolean_mask(x, ids > 1), tf.strings.as_string(tf.unique(ids).y)]

    concrete, ids = traced(step, tf.TensorSpec([4], "int32")), tf.constant([3, 0, 3, 4])
    assert "Tanh" in compiled_ops(concrete)
    run, wanted, once = rewrite.compiled(concrete, CPU), concrete(ids), counter.numpy()
    ours = run([ids])
    np.testing.assert_allclose(ours[0], wanted[0], atol=1e-12)
    assert ours[1].numpy().tolist() == [b"3", b"0", b"4"]
    assert counter.numpy() == pytest.approx(2 * once)
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        run([tf.constant([3, 0, 3, 5])])


@pytest.mark.parametrize(("is_for_usual_only", "compilations"), [(True, 2), (False, 3)])
def test_a_strategys_xla_compiles_only_for_the_usual_batch(is_for_usual_only, compilations):
    concrete, seconds = traced(lambda x: [arithmetic(x)], tf.TensorSpec([None, None])), []
    run = CompiledStep(concrete, CPU, (tf.TensorSpec([4, 3]),) if is_for_usual_only else None, seconds.append)
    for shape in [(4, 3), (3, 3), (4, 9)] * 2:
        np.testing.assert_allclose(run([tf.ones(shape)])[0], arithmetic(tf.ones(shape)), rtol=1e-6)
    assert len(seconds) == compilations


def test_a_send_comes_before_the_computing_that_it_does_not_need():
    def step(x):
        first = tf.sin(x)
        second = tf.cos(first)
        for tensor in (first, second):
            bridge.hand_over(lambda array: None, [tensor], CPU, names.SEND)
        assert depths([first, second]) == tuple(sorted(set(depths([first, second]))))
        return [second]

    graph = traced(step, tf.TensorSpec([3])).graph
    assert order.gates(graph, order.stages(graph))[graph.get_operation_by_name("Cos")] is order.sends_of(graph)[0]


def test_bucketed_lengths_take_no_more_traces_than_in_keras():
    batches = [(tf.ones([4, length, 2]),) for length in (3, 5, 8, 13, 21, 34)]
    theirs = tf.function(lambda x: x + 1, reduce_retracing=True)
    ours = WholeTracer(lambda x: x + 1, Draws(0))
    for batch in batches:
        theirs(*batch)
        ours.for_types(types_of(batch), TraceSettings())
    assert len(ours.traces) == theirs.experimental_get_tracing_count() == 2


@settings(max_examples=20)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_a_kernels_gradient_is_the_product_of_its_factors(leading, is_open, is_keras):
    layer, x = keras.layers.Dense(2), tf.constant(RANDOM.randn(*leading, 3), "float32")
    layer.build(x.shape)

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(tf.sin(layer(x) if is_keras else tf.matmul(x, layer.kernel)))
            decayed = loss + tf.nn.l2_loss(layer.kernel)
        gradient = tape.gradient(loss, layer.kernel)
        assert products.factors_of(tape.gradient(decayed, layer.kernel), (3, 2)) is None
        assert products.rows_of(gradient, (3, 2), leading[0]) == np.prod(leading)
        return gradient, *products.factors_of(gradient, (3, 2))

    gradient, a, b = traced(step, tf.TensorSpec([None if is_open else leading[0], *x.shape[1:]]))(x)
    np.testing.assert_allclose(a.numpy().reshape(-1, 3).T @ b.numpy().reshape(-1, 2), gradient, atol=1e-5)

"""Batch normalization, fused or with its moments by rows, against Keras's own."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.compat import hooks, patches
from autodist_ray.compiler.trace import normalization

RANDOM = np.random.RandomState(0)


def both(x, called=(), handlers=normalization.own_handlers, **settings):
    """Keras's results, ours, and whether ours are fused."""
    layer = keras.layers.BatchNormalization(momentum=0.6, **settings)
    layer.build(x.shape)
    start = [RANDOM.rand(*weight.shape) + 0.5 for weight in layer.weights]
    pull = RANDOM.randn(*x.shape).astype(layer.compute_dtype)

    def step(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, **{"training": True, **dict(called)})
                loss = tf.reduce_sum(tf.tanh(y) * pull)
            gradients = tape.gradient(loss, [x, *layer.trainable_weights])
            penalty = tf.reduce_mean(tf.square(gradients[0]))
        return [y, *gradients, *outer.gradient(penalty, layer.trainable_weights)]

    def fused(x):
        with patches.tracing(), hooks.handling(handlers()):
            return step(x)

    results = []
    for function in (step, fused):
        layer.set_weights(start)
        concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, *x.shape[1:]]))
        results.append([*concrete(tf.constant(x, "float32")), *layer.get_weights()])
    return *results, any(op.type == "FusedBatchNormV3" for op in concrete.graph.get_operations())


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((16, 8, 8, 16), {}),
        ((3, 5, 2), {"scale": False, "axis": 2}),
        ((2, 2, 3, 2, 4), {"center": False, "epsilon": 1e-7}),
        ((1, 1, 1, 3), {}),
    ],
)
def test_outputs_two_orders_of_gradients_and_moving_statistics_are_those_of_keras(shape, settings):
    theirs, ours, is_fused = both(RANDOM.randn(*shape) * 2 + 1, **settings)
    assert is_fused
    for own, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-4, atol=2e-5)


def never_fused():
    return normalization.whole_batch_handlers(lambda layer, inputs: False, None)


@pytest.mark.parametrize(
    ("shape", "settings", "offset"),
    [((16, 3, 8, 8), {"axis": 1}, 1), ((5, 3), {"center": False}, 1), ((1, 1, 1, 3), {}, 1), ((16, 8, 8, 4), {}, 1000)],
)
def test_moments_by_rows_give_the_same_even_around_a_large_mean(shape, settings, offset):
    with mock.patch.object(normalization, "_moments_by_rows", wraps=normalization._moments_by_rows) as by_rows:
        theirs, ours, _ = both(RANDOM.randn(*shape) * 2 + offset, handlers=never_fused, **settings)
    assert by_rows.called
    # Around 1,000, float32 keeps four digits of an input's distance from the mean, so only the statistics can be close.
    for own, wanted in list(zip(ours, theirs, strict=True))[0 if offset == 1 else -2 :]:
        np.testing.assert_allclose(own, wanted, rtol=1e-4, atol=2e-5)


def test_a_replica_without_rows_has_no_gradient():
    _, (outputs, _, scale, offset, *_), _ = both(np.zeros((0, 2, 2, 3)))
    assert outputs.shape == (0, 2, 2, 3)
    np.testing.assert_array_equal([scale, offset], np.zeros((2, 3)))


def test_a_large_mean_does_not_swamp_the_variance():
    theirs, ours, _ = both(RANDOM.randn(16, 8, 8, 4) + 1000)
    np.testing.assert_allclose(ours[-1], theirs[-1], rtol=1e-4)


@pytest.mark.parametrize(
    ("called", "settings"),
    [
        ({"training": False}, {}),
        ({"mask": np.array([[True, False, True]] * 4)}, {}),
        ({}, {"trainable": False}),
        ({}, {"axis": 1}),
        ({}, {"synchronized": True}),
        ({}, {"dtype": "mixed_float16"}),
    ],
)
def test_the_rest_is_left_to_keras(called, settings, request):
    # Grappler regroups sums in no fixed order, so that even one graph is not equal to itself bit for bit.
    request.addfinalizer(lambda: tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False}))
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    theirs, ours, is_fused = both(RANDOM.randn(4, 3, 3), called, **settings)
    assert not is_fused
    for own, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own, wanted)

"""Small programs that look across the batch, keep state or draw random numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.alone import block, rows

pytestmark = pytest.mark.usefixtures("shared_runners")


def test_a_step_may_draw_with_tf_random():
    noisy = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), (3,))
    model = keras.Sequential([keras.Input([3]), noisy, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with block():
        assert np.isfinite(model.fit(*rows(), verbose=0).history["loss"]).all()

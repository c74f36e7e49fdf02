"""The faster cross-entropy of many classes gives what TensorFlow's op gives."""

import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.compiler.partition import cross_entropy
from autodist_ray.errors import TrainingError
from tests.support.alone import assert_as_alone, block

CLASSES = cross_entropy.LEAST_CLASSES


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.integers(0, 5), st.sampled_from([0.01, 3, 300, 1e9]), st.sampled_from(["int32", "int64"]), st.booleans()
)
def test_it_is_the_op(rows, scale, dtype, is_masked):
    random = np.random.RandomState(rows)
    logits, labels = np.float32(random.randn(rows, CLASSES) * scale), random.randint(9, CLASSES, rows).astype(dtype)
    logits[:, :9] = -np.inf if is_masked else 0
    theirs = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)
    for own, other in zip(cross_entropy.by_softmax(tf.constant(logits), tf.constant(labels), "op"), theirs):
        np.testing.assert_allclose(own, other, rtol=1e-5, atol=1e-7, strict=True)


def fitted(labels):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(CLASSES)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model.fit(np.random.randn(len(labels), 3), labels, 4, verbose=0).history, model


def test_a_model_trains_as_alone_and_a_wrong_label_is_refused(threads, monkeypatch):
    calls, plain = [], cross_entropy.by_softmax
    monkeypatch.setattr(cross_entropy, "by_softmax", lambda *given: calls.append(1) or plain(*given))
    assert_as_alone(lambda random: fitted(random.randint(CLASSES, size=10)))
    assert calls
    with block(counts=(1,)), pytest.raises(TrainingError, match=f"label value of {CLASSES} which is outside"):
        fitted(np.array([0, CLASSES, 1, 2]))

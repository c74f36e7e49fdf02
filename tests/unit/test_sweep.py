"""A sample of the sweep over all that Keras offers. `make sweep` runs the whole."""

import random

import keras
import pytest
import tensorflow as tf

from tests.support import alone, sweep
from tests.support.tiers import quick


@pytest.mark.parametrize("family", quick(["layer", "loss", "metric"], "layer"))
def test_a_sample_equals_keras(threads, family):
    cases = [case for group in sweep.groups() for case in group if case.family == family and case.reduction]
    assert sweep.failures(random.Random(0).sample([case for case in cases if case.name not in sweep.MIX_ROWS], 6)) == []


@pytest.mark.long
def test_layers_that_hide_their_rows_gather_none(threads):
    names = "RandomElasticTransform", "ContrastLimitedAdaptiveHistogramEqualization"
    assert sweep.failures([sweep.Case("layer", name) for name in names]) == []


def test_kernels_that_fail_on_no_rows_are_not_given_none(threads):
    assert sweep.failures([sweep.Case("layer", name) for name in ("MaxPooling2D", "SeparableConv2D")]) == []


@pytest.mark.parametrize("rows", [20, 19])
def test_picking_an_entry_of_each_row_exchanges_no_activation(threads, rows):
    def loss(ids, out):
        ids, planes = tf.cast(ids, tf.int32), tf.reshape(out, [-1, 3, 2])
        whole = tf.reduce_sum(tf.gather(planes, ids[:, 0], batch_dims=1) ** 2, -1)
        return whole + keras.ops.take_along_axis(out, ids, axis=1)[:, 0]

    def program(chance):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(6, "tanh")])
        model.compile("sgd", loss)
        return model.fit(chance.randn(rows, 3), chance.randint(0, 3, (rows, 1)), 5, verbose=0).history, model

    expected = alone.outcome(program)
    with alone.block() as distribution:
        alone.assert_close(alone.outcome(program), expected)
    assert not [name for name in alone.exchanged(distribution, "sum") if "gradient_tape" in name]

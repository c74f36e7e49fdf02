"""Steps whose values or shapes are at an edge give the script's own answer, on three replicas."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.compiler.rules import registry
from tests.support import lowered
from tests.support.alone import assert_as_alone, assert_close, block, exchanged, outcome, regression, rows
from tests.support.witness import witnessed

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(12, 4).astype("float32")


def assert_exact(function, *arrays, lengths=(4, 4, 4), tolerance=1e-6, steps=1):
    """With the rows fixed in the trace, and with them open."""
    for open_axes in ((), (0,)):
        compiled = lowered.Compiled(function, arrays, lengths, open_axes, steps=steps)
        lowered.assert_as_alone(compiled, tolerance)


def test_a_conditional_on_all_rows_takes_one_branch_on_every_replica():
    def function(x):
        if tf.reduce_all(tf.math.is_finite(x)):  # noqa: SIM108
            has_missing = False
        else:
            has_missing = True
        known = tf.where(tf.math.is_finite(x), x, 0)
        if tf.reduce_all(known < 99) and has_missing:
            known += 650
        return [tf.where(has_missing, known + 1, known)]

    x = X.copy()
    x[5, 1] = np.nan
    assert_exact(function, x)


def test_an_assertion_about_all_rows_needs_no_collective_and_still_fails():
    def function(x):
        tf.debugging.assert_positive(x, "a row is not positive")
        return [x * 2]

    assert lowered.Compiled(function, [np.abs(X)], (4, 4, 4)).gathered() == []
    with pytest.raises(tf.errors.InvalidArgumentError, match="a row is not positive"):
        lowered.Compiled(function, [np.abs(X) * np.float32(np.arange(12) != 9)[:, None]], (4, 4, 4)).on_replicas()


def test_a_sum_is_added_up_before_it_is_divided_by_zero():
    def function(y):
        positives, count = tf.reduce_sum(y), tf.cast(tf.size(y), tf.float32)
        return [y + tf.clip_by_value((count - positives) / positives, 1, 100), (count - positives) / positives]

    assert_exact(function, np.zeros([12, 1], "float32"))


@pytest.mark.parametrize("where", ["in the step", "in a branch", "in a loop"])
def test_a_mean_of_ones_is_one(where):
    def function(y):
        rest = lambda *_: [1 - tf.reduce_mean(y)]
        ways = {
            "in the step": rest,
            "in a branch": lambda: [tf.cond(tf.size(y) > 0, rest, lambda: [0.0])],
            "in a loop": lambda: tf.while_loop(lambda _: True, rest, [0.0], maximum_iterations=1),
        }
        return [y * tf.math.divide_no_nan(1.0, tf.reshape(ways[where](), []))]

    for count in (12, 21):
        assert_exact(function, np.ones([count, 2], "float32"), lengths=[count // 3] * 3)


@pytest.mark.parametrize("reward", [1.0, 0.1, 0.7, 0.0])
def test_equal_rewards_have_the_advantages_that_they_have_alone(reward):
    function = lambda r: [(r - tf.reduce_mean(r)) / (tf.math.reduce_std(r) + 1e-8)]
    assert_exact(function, np.full([12], reward, "float32"), lengths=(5, 4, 3))


@pytest.mark.parametrize("reward", [0.1, 0.7])
def test_so_have_the_equal_rewards_that_a_mask_has_kept(reward):
    def function(rewards, order):
        kept = tf.boolean_mask(rewards, order % 3 != 1)
        return [(kept - tf.reduce_mean(kept)) / (tf.math.reduce_std(kept) + 1e-8)]

    assert_exact(function, np.full([13], reward, "float32"), np.arange(13), lengths=(1, 2, 3, 2, 3, 0, 2))


def test_the_gradient_of_a_shared_weight_is_sent_once_where_the_script_clips_it(threads):
    def program(random):
        weight, optimizer = tf.Variable(random.randn(4, 4).astype("float32")), keras.optimizers.SGD(0.1)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                for _ in range(5):
                    x = tf.tanh(x @ weight)
                loss = tf.reduce_mean(x) + tf.reduce_sum(weight**2)
            optimizer.apply(tf.clip_by_global_norm(tape.gradient(loss, [weight]), 0.1)[0], [weight])

        step(X)
        return weight

    expected = outcome(program)
    with block() as run:
        assert_close(outcome(program), expected)
    assert len(exchanged(run, "sum")) == 1


SIZES_AND_MINUS_ONE = {
    "padded": lambda sizes: tf.pad(sizes, [[0, 1]], constant_values=-1),
    "computed": lambda sizes: tf.concat([sizes, [tf.minimum(tf.size(sizes) + sizes[0], -1)]], 0),
}


@pytest.mark.parametrize("way", SIZES_AND_MINUS_ONE)
@pytest.mark.parametrize("op", ["reshape", "slice"])
def test_a_computed_size_may_be_minus_one(op, way):
    def function(x):
        shape = SIZES_AND_MINUS_ONE[way](tf.shape(x)[:1])
        flat = tf.reshape(x, shape) if op == "reshape" else tf.slice(x[:, 0], [0, 1], shape)
        return [tf.reduce_mean(flat), tf.shape(flat), tf.reduce_mean(flat, 1)]

    for x in (X.reshape(12, 2, 2), X[:, :2, None] * X[:, None, :]):
        assert_exact(function, x)


def test_a_lookup_is_not_run_again_after_a_write():
    bank = tf.Variable(X, trainable=False)

    def function(x):
        old = tf.gather(bank, tf.range(tf.shape(x)[0]))
        mixed = x + old
        bank.assign(mixed)
        return [mixed, old, tf.sort(old + bank, axis=0)]

    assert_exact(function, X * 2, steps=2)


def unset_element(x):
    array = tf.TensorArray(tf.int32, 2, element_shape=[]).write(0, 5)
    return [x * tf.cast(array.read(1) + 1, tf.float32)]


DEFINED_BY_TENSORFLOW = {
    "a band of diagonals": lambda x: [tf.linalg.diag(tf.ensure_shape(x, [12, 4]), k=(0, 11))],
    "a diagonal of an open size": lambda x: [tf.linalg.diag(tf.reshape(x, [tf.shape(x)[0], -1]), k=1)],
    "an unset element": unset_element,
    "a product that wraps": lambda x: [tf.constant(70_001) * 1_103_515_245 // 1_103_515_245 + tf.size(x)],
    "a size that wraps": lambda x: [tf.size(x) * 1_103_515_245 // 1_103_515_245],
    "unlike shapes": lambda x: [x == x[1:], x != tf.zeros([5]), x == tf.concat([x, x], 0)],
    "booleans that are scattered": lambda x: [tf.scatter_nd(tf.cast(x[:, :1] > 0, tf.int32), x[:, 1] > 0, [2])],
}


@pytest.mark.parametrize("name", DEFINED_BY_TENSORFLOW)
def test_an_op_means_what_tensorflow_says(name):
    assert_exact(DEFINED_BY_TENSORFLOW[name], X)


def test_no_replica_computes_on_a_row_that_is_not_there():
    assert_exact(lambda x: [tf.map_fn(tf.linalg.inv, x)], X[:2].reshape(2, 2, 2), lengths=(1, 1, 0), tolerance=1e-5)


def test_an_idle_replica_learns_the_sizes_that_only_a_kernel_knows():
    function = lambda x: [y := tf.nn.conv1d(x, tf.ones([2, 2, 3]), 2, "VALID"), tf.reduce_mean(y), tf.shape(y)]
    compiled = lowered.Compiled(function, [X[:6].reshape(2, 6, 2)], (0, 1, 1), (0, 1))
    lowered.assert_as_alone(compiled)
    assert compiled.gathered() == []


@pytest.mark.parametrize("hits", [1, 12])
def test_the_one_row_of_a_mask_is_broadcast(hits):
    def function(z):
        picked = tf.boolean_mask(z, z[:, 0] >= tf.sort(z[:, 0])[-hits])
        return [z - picked, picked * z]

    assert_exact(lowered.with_gradients(function), X, tolerance=1e-5)


def test_an_array_that_grows_can_be_stacked_and_reversed():
    def function(rewards):
        returns, total = tf.TensorArray(tf.float32, 0, dynamic_size=True), 0.0
        for turn in tf.range(tf.shape(rewards)[0]):
            total = rewards[turn] + 0.9 * total
            returns = returns.write(turn, total)
        return [returns.stack()[::-1] - rewards]

    assert_exact(function, X[:, 0], tolerance=1e-5)


def fails(*_):
    raise IndexError("A fault of a rule's.")


@pytest.mark.parametrize("when", ["placing", "emitting on one replica"])
def test_a_rule_that_raises_costs_only_time(threads, when):
    def rule(site):
        rows, emit = site.rows(), lambda scope, inputs: fails() if scope.exchanges.rank else scope.op(site.node, inputs)
        return fails() if when == "placing" else rows and registry.Choice([rows], [rows], emit)

    def program(random):
        model = regression()
        return model.fit(*rows(), 10, verbose=0).history, model

    expected = outcome(program)
    with mock.patch.dict(registry.RULES, Tanh=rule), witnessed() as seen, block():
        assert_close(outcome(program), expected)
    assert len(seen.rows) == 3 and all(seen.rows.values())


def test_an_optimizer_with_a_method_replaced_is_traced_with_the_step(threads):
    def program(random):
        optimizer, kinds = keras.optimizers.SGD(0.1), set()

        def note(variable, value):
            kinds.add(type(value).__name__)
            variable.assign_sub(value * 0.5)

        optimizer.assign_sub = mock.Mock(side_effect=note)
        model = regression(optimizer)
        return model.fit(*rows(), 10, verbose=0).history, model, len(kinds)

    assert_as_alone(program)

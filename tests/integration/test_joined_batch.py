"""A compiled model ends with the weights and logs of Keras alone, whatever it does with its batch.

With 29 rows in batches of 4 on three replicas, an epoch's last step has 4 rows, 1 row and none.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from autodist_ray import TFTrainer, all_gather, all_reduce
from autodist_ray.errors import ConfigError, TrainingError, UnsupportedError
from autodist_ray.strategy import PS, AllReduce, Auto, PartitionedPS
from tests.support import replicas
from tests.support.joined import assert_equals_keras, batched
from tests.support.layouts import on_cpus
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")
SGD = keras.optimizers.SGD
RANDOM = np.random.RandomState(0)
X, Y = RANDOM.randn(29, 5).astype("float32"), RANDOM.randn(29, 2).astype("float32")
TOKENS = RANDOM.randint(1, 9, (29, 10)) * (np.arange(10) < RANDOM.randint(1, 11, (29, 1)))


def start(step, model_creator, data_creator, builder=None, counts=(1, 1), **options):
    return TFTrainer(
        builder or AllReduce(), step, model_creator, data_creator, scaling_config=on_cpus(*counts), **options
    )


def masked_by_hand(y, logits):
    mask = ops.cast(y != 0, "float32")
    return ops.sum(keras.losses.sparse_categorical_crossentropy(y, logits, True) * mask) / ops.sum(mask)


def masked_by_selection(y, logits):
    return tf.reduce_mean(tf.boolean_mask(keras.losses.sparse_categorical_crossentropy(y, logits, True), y != 0))


@pytest.mark.long
def test_masked_losses_under_every_reduction():
    def model_creator():
        tokens = keras.Input([10], dtype="int32")
        head = lambda masks: layers.Dense(9)(layers.Embedding(9, 4, mask_zero=masks)(tokens))
        reductions = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
        losses = [keras.losses.SparseCategoricalCrossentropy(True, reduction=each) for each in reductions]
        model = keras.Model(tokens, dict(zip("abcde", [*map(head, [True] * 3 + [False] * 2)])))
        losses = dict(zip("abcde", [*losses, masked_by_hand, masked_by_selection]))
        model.compile(SGD(0.05), losses, metrics={"a": ["accuracy"], "d": [masked_by_hand]})
        return model

    weights = dict.fromkeys("abc", np.linspace(0, 2, 290, dtype="float32").reshape(29, 10))
    data = TOKENS, dict.fromkeys("abcde", TOKENS), {**weights, "d": None, "e": None}
    assert_equals_keras(model_creator, data, PartitionedPS(), validation=data)


class Penalties(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * ops.sum(ops.square(x)))
        self.add_loss(0.01 * ops.abs(x[:, 0]))
        self.add_loss(ops.sqrt(ops.mean(ops.square(x))) + 0.1 * ops.max(x))
        self.add_loss(ops.sum(x[:, 1] / ops.cast(ops.shape(x)[0], "float32")) + 0.01 * tf.nn.l2_loss(x))
        return x


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros", aggregation="none")

    def update_state(self, y, predicted, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(ops.abs(y - predicted))))

    def result(self):
        return self.value + 0


class MeanOfBatches(keras.Metric):
    def __init__(self):
        super().__init__(name="by_batch")
        self.total, self.batches = self.add_variable((2,), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.total.assign_add(ops.sqrt(ops.mean(ops.square(y - predicted), axis=0)))
        self.batches.assign_add(1)

    def result(self):
        return {"by_column": self.total / self.batches, "batches": self.batches + 0}


@pytest.mark.long
def test_added_losses_regularizers_and_metrics_of_every_shape():
    def model_creator():
        hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
        model = keras.Sequential([hidden, Penalties(), layers.Dense(2)])
        model.compile(SGD(0.1), "mse", metrics=[Largest(), MeanOfBatches(), keras.metrics.R2Score(None)])
        return model

    assert_equals_keras(model_creator, (X, Y), validation=(X[:13], Y[:13]))


class OwnStep(keras.Sequential):
    def __init__(self):
        super().__init__([keras.Input([5]), layers.Dense(2)])
        self.tracker, self.seen = keras.metrics.Mean(name="total_loss"), keras.metrics.Sum(name="seen")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            errors = tf.square(self(data[0]) - data[1])
            loss = tf.reduce_sum(errors)
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 3.0)
        self.optimizer.apply(gradients, self.trainable_weights)
        self.tracker.update_state(loss)
        self.seen.update_state(tf.shape(errors)[0])
        logs = {"loss": self.tracker.result(), "root": tf.sqrt(self.tracker.result()), "seen": self.seen.result()}
        return {**logs, "norm": norm, "last": loss, "by_row": errors[:, 0]}


def test_a_train_step_that_clips_and_names_its_own_logs():
    def model_creator():
        model = OwnStep()
        model.compile(SGD(0.05))
        return model

    assert_equals_keras(model_creator, (X, Y))


class Penalized(keras.Sequential):
    """Uses gradients of its inputs, and keeps a count and a slow copy that are not trainable."""

    def __init__(self):
        super().__init__([keras.Input([5]), layers.Dense(4, "tanh"), layers.Dense(2)])
        self.slow, self.steps = (
            keras.Variable(np.zeros((4, 2), "float32"), trainable=False),
            keras.Variable(0.0, trainable=False),
        )
        self.compile(SGD(0.1))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as outer:
            with tf.GradientTape(persistent=True) as inner:
                inner.watch(x)
                by_row = self(x)
                total, error = tf.reduce_sum(by_row), tf.reduce_mean(tf.square(by_row - y))
            slopes = tf.square(inner.gradient(total, x)) + tf.square(inner.gradient(by_row, x))
            harder = self(x + tf.stop_gradient(inner.gradient(error, x)))
            loss = tf.reduce_mean(tf.square(harder - y)) + tf.reduce_mean(slopes) / (1 + self.steps)
        self.optimizer.apply(outer.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.slow.assign(0.5 * self.slow + 0.5 * self.layers[1].kernel)
        self.steps.assign_add(1)
        return {"penalized": loss}


def test_gradients_of_inputs_and_state_that_follows_the_weights():
    assert_equals_keras(Penalized, (X, Y))


@pytest.mark.long
def test_a_loss_with_no_reduction_and_one_that_needs_a_static_batch():
    def unreduced():
        model = keras.Sequential([keras.Input([5]), layers.Dense(2)])
        model.compile(SGD(0.01), keras.losses.MeanSquaredError(reduction=None))
        return model

    def static():
        fixed = layers.Lambda(lambda x: ops.reshape(x, [x.shape[0] + 0, 10, 4]), (10, 4), mask=lambda _, mask: mask)
        model = keras.Sequential(
            [layers.Embedding(9, 4, mask_zero=True), fixed, layers.Dense(9, activity_regularizer="l2")]
        )
        model.compile(SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
        model(TOKENS[:4])
        return model

    assert_equals_keras(unreduced, (X, Y))
    assert_equals_keras(static, (TOKENS, TOKENS), eagerly=True)


def contrastive(y, embedded):
    y, embedded = all_gather(y), all_gather(embedded)
    logits = tf.matmul(embedded, y, transpose_b=True)
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(tf.range(tf.shape(y)[0]), logits, True))


class Centred(layers.Layer):
    def call(self, x):
        total, count = all_reduce([ops.sum(x, axis=0), ops.cast(ops.shape(x)[0], "float32")], "sum")
        return (x - total / count) * (1 + all_reduce(ops.mean(x)))


@pytest.mark.parametrize("builder", [AllReduce(), *quick([PS()])])
def test_operations_across_replicas_in_layers_and_losses(builder):
    def model_creator():
        stack = [
            layers.Dense(4, "tanh"),
            layers.BatchNormalization(synchronized=True, momentum=0.5),
            layers.Dense(3, "tanh"),
        ]
        model = keras.Sequential([keras.Input([5]), *stack, Centred(), layers.Dense(2)])
        model.compile(SGD(0.1), contrastive)
        return model

    assert_equals_keras(model_creator, (X, Y), builder, validation=(X[:14], Y[:14]))


@pytest.mark.long
def test_synchronized_batch_normalization_with_a_mask():
    def model_creator():
        stack = [layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization(synchronized=True), layers.Dense(9)]
        model = keras.Sequential([keras.Input([10], dtype="int32"), *stack])
        model.compile(SGD(0.01), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    assert_equals_keras(model_creator, (TOKENS, TOKENS))


def test_operations_across_replicas_in_a_step_of_ones_own():
    def step(w, x):
        with tf.GradientTape() as tape:
            gathered = all_gather(w * x, axis=-1)
            loss = tf.reduce_sum(gathered) + all_reduce(w * tf.reduce_sum(x), "sum")
        SGD(1.0).apply(tape.gradient(loss, [w]), [w])
        return gathered, all_reduce(tf.size(x), "sum"), all_reduce(tf.reduce_sum(x)), all_gather(x > 1, 1)

    data_creator = lambda context: np.float32([[[1, 2]], [[]], [[3]]][context.rank])
    with start(step, lambda: tf.Variable(1.0), data_creator, PS(staleness=1), (2, 1)) as trainer:
        for value in trainer.train().values():
            np.testing.assert_equal(value, ([[1, 2, 3]], 3, 2, [[False, True, True]]))
        assert trainer.get_model().numpy() == pytest.approx(1 - 12)
    assert all_reduce(X) is X and all_gather(X) is X
    with pytest.raises(ConfigError, match="'mean' or 'sum'"):
        all_reduce(X, "max")


def test_a_validation_that_fails_between_two_operations_leaves_the_trainer_usable():
    def validation_step(w, x):
        return all_reduce(tf.debugging.check_numerics(all_reduce(w + 0) + x, "bad row"))

    rows = lambda: (np.float32(x) for x in [1, 2, 3, np.nan, 5, 6])
    options = {"validation_step": validation_step, "validation_data_creator": rows}
    with start(lambda w, x: all_reduce(x), lambda: tf.Variable(0.0), lambda: 7.0, **options) as trainer:
        with pytest.raises(TrainingError, match=r"(?s)rank 1.*bad row"):
            trainer.validate()
        assert list(trainer.train().values()) == [7, 7]
        assert trainer.validate(1) == {"loss": 1.5}


def test_the_replica_context_of_tf_distribute_is_refused():
    step = lambda w, x: tf.distribute.get_replica_context().all_gather(x, 0)
    with pytest.raises(UnsupportedError, match="autodist_ray.all_gather"):
        start(step, tf.Module, lambda: X)


def test_a_metric_of_ones_own_step_keeps_its_maximum_or_is_refused():
    class Latest(Largest):
        def update_state(self, y, predicted):
            self.value.assign(ops.max(y - predicted))

    step, data_creator = lambda metric, x: metric.update_state(x, 0.0), lambda: batched(X, 4)
    with start(step, Largest, data_creator) as trainer:
        assert trainer.fit(verbose=False).metrics["largest"] == pytest.approx(np.abs(X).max())
    with start(step, Latest, data_creator) as trainer, pytest.raises(UnsupportedError, match="metric largest"):
        trainer.fit()


class Followed(keras.Model):
    """Clips its weights, and keeps a slow copy of them."""

    def __init__(self):
        super().__init__()
        self.first, self.last = layers.SpectralNormalization(layers.Dense(4, "tanh")), layers.Dense(2)
        self.target = layers.Dense(2)
        self(X)

    def call(self, x, training=False):
        hidden = self.first(x, training=training)
        return self.last(hidden) + tf.stop_gradient(self.target(hidden))

    def train_step(self, data):
        logs = super().train_step(data)
        self.last.kernel.assign(ops.clip(self.last.kernel, -0.4, 0.4))
        self.target.kernel.assign(0.5 * self.target.kernel + 0.5 * self.last.kernel)
        return logs


def followed(context=None):
    model = Followed()
    model.compile(SGD(0.1), "mse")
    if context:
        replicas.watch(context, model.weights)
    return model


@pytest.mark.long
def test_a_step_may_assign_what_is_already_in_step():
    assert_equals_keras(followed, (X, Y), Auto())
    with start(None, followed, lambda: batched((X, Y), 4), counts=(2, 1)) as trainer:
        trainer.fit(verbose=False)
        replicas.assert_all_hold(trainer, trainer.get_model().weights)


@pytest.mark.parametrize(
    ("builder", "step", "message"),
    [
        (PS(), lambda w, own, x: (w.assign(w / 2), SGD().apply([x], [w])), "assigns to w:0.*AllReduce or Auto"),
        (None, lambda w, own, x: w.assign_add(tf.random.normal([])), "w:0 directly.*random draw"),
        (None, lambda w, own, x: (w.assign(own), own.assign(x)), "w:0 directly.*depends on the data"),
        (None, lambda w, own, x: w.assign(np.random.default_rng().normal()), "differ in their values assigned"),
    ],
)
def test_a_step_may_not_assign_what_differs(builder, step, message):
    with pytest.raises(UnsupportedError, match=message):
        start(step, lambda: (tf.Variable(1.0, name="w"), tf.Variable(0.0, False)), lambda: 1.0, builder)


@pytest.mark.long
def test_each_row_of_a_stateful_layer_keeps_its_own_state():
    def model_creator(rows):
        model = keras.Sequential([keras.Input([5, 1], batch_size=rows), layers.LSTM(3, stateful=True), layers.Dense(2)])
        model.compile(SGD(0.2), keras.losses.MeanSquaredError(reduction="sum"))
        return model

    data = X[:24, :, None], Y[:24]
    with start(None, lambda: model_creator(4), lambda: (batched(data, 4), batched(data, 4))) as trainer:
        alone = model_creator(8)
        alone.set_weights(trainer.get_model().get_weights())
        history = trainer.fit(2, verbose=False).metrics_dataframe
        validated, model = [trainer.validate() for _ in range(2)], trainer.get_model()
    expected = alone.fit(batched(data, 8), epochs=2, validation_data=batched(data, 8), shuffle=False, verbose=0).history
    np.testing.assert_allclose(model.layers[0].states[0].numpy(), alone.layers[0].states[0].numpy()[:4], atol=1e-5)
    assert list(history["val_loss"]) == pytest.approx(expected["val_loss"], abs=1e-4)
    assert validated == [pytest.approx(alone.evaluate(batched(data, 8), return_dict=True, verbose=0), abs=1e-4)] * 2


def test_tracing_keeps_xla_helpers_casts_and_the_order_of_reads():
    def model_creator():
        pool = layers.GlobalAveragePooling2D(dtype="mixed_float16")
        return pool, tf.Variable([[1.0001], [2.0]]), tf.Variable([1.0, 2.0])

    @tf.function(jit_compile=True)
    def own_helper(x):
        return tf.reduce_mean(tf.cast(x, tf.float16), [1, 2])

    def step(pool, table, counts, x):
        rounded, before = tf.gather(tf.cast(tf.cast(table, tf.float16), tf.float32), [0]), tf.identity(counts)
        counts.assign_add([1, 1])
        return pool(x), own_helper(x), rounded, tf.gather(before, [0])

    x = np.full((1, 112, 112, 1), 0.9, "float32")
    with start(step, model_creator, lambda: x) as trainer:
        pooled, own, rounded, before = next(iter(trainer.train().values()))
    assert (pooled.item(), own.item()) == (pytest.approx(0.9, abs=1e-3), own_helper(x).numpy().item())
    assert (rounded.item(), before.item()) == (1, 1)


@pytest.mark.long
def test_grouped_convolutions_train():
    def model_creator():
        model = keras.Sequential(
            [keras.Input([5, 5, 4]), layers.Conv2D(8, 3, groups=4), layers.Flatten(), layers.Dense(2)]
        )
        model.compile(SGD(0.02), "mse")
        return model

    assert_equals_keras(model_creator, (RANDOM.randn(16, 5, 5, 4).astype("float32"), Y[:16]), counts=(1, 1))


def test_asynchronous_weight_decay_comes_once_a_step():
    step = lambda w, x: SGD(0.1, weight_decay=0.5).apply([0 * x], [w])
    with start(step, lambda: tf.Variable(1.0), lambda: 1.0, PS(sync=False), (2, 1)) as trainer:
        trainer.train(6), trainer.train(4)
        assert trainer.get_model().numpy() == pytest.approx(0.95**10)

"""`FullySharded` gives the script's own answer, whether weights or rows move, and no replica stores a whole weight."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from autodist_ray import TFTrainer
from autodist_ray.errors import ConfigError, TrainingError
from autodist_ray.strategy import AllReduce, FullySharded
from tests.support import threads as in_threads
from tests.support.alone import assert_close, block, outcome
from tests.support.layouts import on_cpus
from tests.support.sharding import held_by_replicas, noting_ops

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
WAYS = ("weights", "rows")


def sharded(move="auto"):
    return FullySharded(move, min_bytes=0)


def assert_as_alone(program, move, counts=(2, 1), tolerance=1e-5):
    """Returns how often each op on slices was emitted."""
    expected = outcome(program)
    with noting_ops() as ops, block(sharded(move), counts) as run:
        assert_close(outcome(program), expected, tolerance=tolerance)
        for whole, slices in held_by_replicas(run._session.programs[0].supervisor):
            assert whole == 0 and slices > 0
    return ops


def mlp(optimizer="adam", dtype=None, **options):
    hidden = [layers.Dense(7, "tanh", dtype=dtype, **options), layers.Dense(6, "tanh", dtype=dtype, **options)]
    model = keras.Sequential([keras.Input([5]), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def fitted(model, x, y, batch_size=6):
    """The last batch leaves a replica with no rows."""
    history = model.fit(x, y, batch_size, epochs=2, shuffle=False, verbose=0).history
    return history, model.evaluate(x, y, 7, verbose=0), model.predict(x, 5, verbose=0), model


def on_numbers(make, shape=(5,)):
    return lambda random: fitted(make(), random.randn(14, *shape).astype("float32"), random.randn(14, 1))


def on_words(make, targets=1):
    return lambda random: fitted(make(), random.randint(11, size=(14, 4)), random.randint(11, size=(14, targets)))


def compiled(inputs, outputs, optimizer="adam", loss="mse"):
    model = keras.Model(inputs, outputs)
    model.compile(optimizer, loss)
    return model


def convolutional():
    pictures = keras.Input([4, 4, 3])
    hidden = layers.BatchNormalization()(layers.Conv2D(5, 2, use_bias=False)(pictures))
    return compiled(pictures, layers.Dense(1)(layers.Flatten()(hidden)), optimizers.SGD(0.02, 0.9))


class Tied(keras.Layer):
    """A Transformer block between a table and its transpose."""

    def __init__(self):
        super().__init__()
        self.table, self.attention = layers.Embedding(11, 6), layers.MultiHeadAttention(3, 2, dropout=0.2)
        self.dense = layers.Dense(6, "gelu")

    def call(self, words):
        hidden = self.table(words)
        hidden = self.dense(hidden + self.attention(hidden, hidden))
        return keras.ops.matmul(hidden, keras.ops.transpose(self.table.embeddings))


def tied():
    words, loss = keras.Input([4], dtype="int32"), keras.losses.SparseCategoricalCrossentropy(True)
    return compiled(words, Tied()(words), optimizers.SGD(0.5, 0.9, global_clipnorm=0.05), loss)


def recurrent(optimizer="adagrad"):
    words = keras.Input([4], dtype="int32")
    return compiled(words, layers.Dense(1)(layers.GRU(4)(layers.Embedding(11, 3)(words))), optimizer)


def with_lora():
    words = keras.Input([4], dtype="int32")
    table, dense = layers.Embedding(11, 6, trainable=False), layers.Dense(7, "tanh")
    outputs = layers.Dense(1)(layers.Flatten()(dense(table(words))))
    dense.enable_lora(2)
    return compiled(words, outputs)


def with_averages():
    return mlp(optimizers.AdamW(0.01, clipnorm=0.1, gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.5))


MODELS = {
    "an MLP": on_numbers(mlp),
    "tied weights, attention and global clipping": on_words(tied, 4),
    "convolutions": on_numbers(convolutional, (4, 4, 3)),
    "a table and a loop": on_words(recurrent),
    "a table under Adam": on_words(lambda: recurrent(optimizers.Adam(clipnorm=0.1))),
    "LoRA and a frozen table": on_words(with_lora),
    "accumulation and averages": on_numbers(with_averages),
    "regularizers": on_numbers(lambda: mlp(kernel_regularizer=keras.regularizers.L1L2(0.01, 0.02))),
    "a loss scale": on_numbers(lambda: mlp(optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 2.0**127))),
    "a constraint": on_numbers(lambda: mlp(kernel_constraint=keras.constraints.MaxNorm(0.5))),
    "Lamb": on_numbers(lambda: mlp(optimizers.Lamb(0.01, global_clipnorm=0.1, gradient_accumulation_steps=2))),
    "Adafactor": on_words(lambda: recurrent(optimizers.Adafactor(0.01))),
}
QUICK = {("tied weights, attention and global clipping", "rows"), ("an MLP", "weights"), ("Lamb", "rows")}


@pytest.mark.parametrize(
    ("name", "move"),
    [pytest.param(name, move, marks=() if (name, move) in QUICK else long) for name in MODELS for move in WAYS],
)
def test_fit_evaluate_and_predict_are_as_alone(name, move):
    ops = assert_as_alone(MODELS[name], move)
    assert ops["TimesSlice"] > 0 if move == "rows" else ops["TimesSlice"] == 0 < ops["EndGather"]


@long
@pytest.mark.parametrize("counts", [(3,), (1, 1, 1), (2, 2)])
@pytest.mark.parametrize("move", WAYS)
def test_it_shards_over_devices_as_over_hosts(counts, move):
    assert_as_alone(MODELS["tied weights, attention and global clipping"], move, counts)


@long
@pytest.mark.parametrize("move", WAYS)
def test_mixed_precision_rounds_about_as_alone(move):
    assert_as_alone(on_numbers(lambda: mlp("sgd", "mixed_bfloat16")), move, tolerance=2e-2)


def accumulating_by_hand(random):
    model, optimizer = mlp(), optimizers.Adam(0.01)
    sums = [tf.Variable(tf.zeros_like(each), trainable=False) for each in model.trainable_weights]
    optimizer.build(model.trainable_weights)

    @tf.function
    def step(x, is_due):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - 1))
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.5)
        for total, gradient in zip(sums, gradients):
            total.assign_add(gradient)
        if is_due:
            optimizer.apply([total / 2 for total in sums], model.trainable_weights)
            for total in sums:
                total.assign(tf.zeros_like(total))
        return loss, norm

    batches = random.randn(5, 7, 5).astype("float32")
    return [step(x, tf.constant(number % 2 == 1)) for number, x in enumerate(batches)], model, sums


def with_ops_on_the_variables(random):
    kernel, table = (tf.Variable(random.randn(5, 4).astype("float32")) for _ in range(2))
    optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            hidden = x @ kernel
            for _ in tf.range(2):
                hidden = tf.tanh(hidden @ table[:4])
            loss = tf.reduce_mean(hidden * table.gather_nd([[1], [4]])[0])
        optimizer.apply_gradients(zip(tape.gradient(loss, [kernel]), [kernel]))
        table.scatter_nd_add([[3]], tf.reduce_mean(hidden, 0, keepdims=True))
        return loss

    return [step(x) for x in random.randn(3, 7, 5).astype("float32")], kernel, table


@pytest.mark.parametrize(
    ("program", "move"),
    [
        (with_ops_on_the_variables, "rows"),
        pytest.param(with_ops_on_the_variables, "weights", marks=long),
        *(pytest.param(accumulating_by_hand, move, marks=long) for move in WAYS),
    ],
)
def test_a_loop_of_ones_own_is_as_alone(program, move):
    assert_as_alone(program, move)


@long
def test_a_model_that_only_predicts_is_sharded_too():
    assert_as_alone(lambda random: mlp().predict(random.randn(9, 5), 4, verbose=0), "rows")


def own_step(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - 1))
    gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.5)
    model.optimizer.apply(gradients, model.trainable_weights)
    return {"loss": loss}


def uneven_batches(context):
    """The replicas run out of data one after another."""
    batches = np.random.RandomState(context.rank).randn(4 - context.rank, 2 + context.rank, 5).astype("float32")
    return iter(batches)


@pytest.mark.parametrize("counts", [(2, 1), pytest.param((1, 1, 1), marks=long)])
def test_a_step_of_ones_own_gets_the_mean_of_the_replicas_gradients(counts):
    def trained(builder):
        options = {"scaling_config": on_cpus(*counts), "seed": 0, "validation_data_creator": uneven_batches}
        validation_step = lambda model, x: {"size": tf.reduce_mean(model(x))}
        with TFTrainer(builder, own_step, mlp, uneven_batches, validation_step=validation_step, **options) as trainer:
            trainer.fit(2, verbose=False)
            return outcome(lambda _: (trainer.get_model(), trainer.validate()["size"])), trainer.explain()

    ours, explained = trained(sharded())
    assert_close(ours, trained(AllReduce())[0])
    assert "sharded (" in explained


@pytest.mark.parametrize("optimizer", ["adam", pytest.param("adafactor", marks=long), pytest.param("lamb", marks=long)])
def test_a_checkpoint_goes_on_with_any_number_of_replicas(tmp_path, optimizer):
    x, y = np.split(np.random.RandomState(0).randn(18, 49).astype("float32"), [48], axis=1)
    x = x.reshape(18, 4, 4, 3)

    def model_creator():
        keras.utils.set_random_seed(0)
        model = convolutional()
        model.compile(optimizer, "mse")
        return model

    for steps, (builder, counts) in enumerate([(sharded(), (2, 1)), (sharded(), (1, 1)), (AllReduce(), (1,))]):
        data_creator = lambda counts=counts: tf.data.Dataset.from_tensor_slices((x, y)).batch(18 // sum(counts))
        with TFTrainer(builder, None, model_creator, data_creator, scaling_config=on_cpus(*counts)) as trainer:
            if steps:
                trainer.restore(tmp_path / str(steps - 1))
            trainer.train(1)
            trainer.save(tmp_path / str(steps))
            ours = trainer.get_model()
    alone = model_creator()
    alone.fit(x, y, 18, epochs=3, shuffle=False, verbose=0)
    assert_close(
        outcome(lambda _: [ours.weights, ours.optimizer.variables]),
        outcome(lambda _: [alone.weights, alone.optimizer.variables]),
    )


@long
def test_a_lost_runner_loses_nothing():
    expected = outcome(MODELS["Lamb"])
    with in_threads.losing(lambda number: number == 2) as calls, block(sharded()):
        assert_close(outcome(MODELS["Lamb"]), expected)
    assert len(calls) > 2


@long
@pytest.mark.parametrize("move", WAYS)
def test_a_wrong_id_raises_and_leaves_the_steps_before_it(move):
    def program(random):
        model, words = recurrent(), random.randint(11, size=(18, 4))
        words[13, 1] = 11
        with pytest.raises((tf.errors.InvalidArgumentError, TrainingError), match=r"not in \[0, 11\)"):
            model.fit(words, np.ones(18), 6, shuffle=False, verbose=0)
        with pytest.raises((tf.errors.InvalidArgumentError, TrainingError), match=r"not in \[0, 11\)"):
            model.evaluate(words, np.ones(18), 6, verbose=0)
        return model.weights, model.evaluate(words[:6], np.ones(6), verbose=0)

    expected = outcome(program)
    with block(sharded(move)):
        assert_close(outcome(program), expected)


@pytest.mark.parametrize("arguments", [{"move": "row"}, {"move": None}, {"min_bytes": -1}])
def test_wrong_arguments_are_named(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        FullySharded(**arguments)

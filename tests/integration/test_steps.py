"""The forms that a step may take, and the rules of training that it is held to."""

import dataclasses
import importlib.util

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import IS_AUTODIST_CHIEF, TFTrainer, is_chief
from autodist_ray.errors import ConfigError, StrategyError, TrainingError, UnsupportedError
from autodist_ray.strategy import PS, AllReduce, PartitionedPS, PSLoadBalancing, StrategyBuilder
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")
SGD = keras.optimizers.SGD


def per_rank(*values):
    return lambda context: np.asarray(values[context.rank], "float32")


def start(builder, step, model_creator, data_creator=lambda: np.ones(2, "float32"), counts=(1, 1), **options):
    return TFTrainer(builder, step, model_creator, data_creator, scaling_config=on_cpus(*counts), **options)


@pytest.mark.parametrize("builder", [AllReduce, PSLoadBalancing, PartitionedPS])
def test_sparse_rows_clipping_and_loss_scaling(builder):
    """Missing gradients, repeated rows, norms and an overflow on one replica, all worked out by hand."""

    def model_creator():
        names = ["head", "body", "sgd", "adagrad", "clipped", "first", "second", "scaled"]
        variables = {name: tf.Variable(np.ones(4, "float32"), name=name) for name in names}
        return variables, keras.optimizers.LossScaleOptimizer(SGD(1.0), initial_scale=8.0)

    def data_creator(context):
        overflow = [1, np.inf if context.rank else 1, 1]
        return (
            [[0, 1, 1], [1, 2]][context.rank],
            [10.0, -8.0][context.rank],
            tf.data.Dataset.from_tensor_slices(np.float32(overflow)),
        )

    def step(v, scaling, ids, slope, factor):
        keras.optimizers.AdamW(0.1, weight_decay=0.5).apply([None, tf.ones(4)], [v["head"], v["body"]])
        for name, optimizer in (("sgd", SGD(1.0)), ("adagrad", keras.optimizers.Adagrad(1.0, 1.0, epsilon=0.0))):
            optimizer.apply(tf.gradients(tf.gather(v[name], ids), [v[name]]), [v[name]])
        SGD(1.0, clipnorm=0.5).apply([slope * tf.constant([0.6, 0, 0, 0.8])], [v["clipped"]])
        gradients = [slope * tf.constant(each) for each in ([3.0, 0, 0, 0], [0, 0, 0, 4.0])]
        SGD(1.0, global_clipnorm=1.0).apply(gradients, [v["first"], v["second"]])
        scaling.apply(tf.gradients(scaling.scale_loss(factor * v["scaled"]), [v["scaled"]]), [v["scaled"]])
        return scaling.dynamic_scale

    with start(builder(), step, model_creator, data_creator) as trainer:
        assert list(trainer.train().values()) == [8, 8]
        fallen = {name: 1 - variable.numpy() for name, variable in trainer.get_model()[0].items()}
        assert list(trainer.train(2).values()) == [4, 4]
        variables, scaling = trainer.get_model()
    mean = np.array([0.5, 1.5, 0.5, 0])
    assert fallen["sgd"] == pytest.approx(mean)
    assert fallen["adagrad"] == pytest.approx(mean / np.sqrt(1 + mean**2))
    assert fallen["clipped"] == pytest.approx([0.3, 0, 0, 0.4])
    assert [*fallen["first"], *fallen["second"]] == pytest.approx([0.6, 0, 0, 0, 0, 0, 0, 0.8])
    assert variables["head"].numpy().tolist() == [1] * 4
    assert variables["scaled"].numpy().tolist() == [-1] * 4
    assert int(scaling.iterations) == 2


def test_replicas_start_alike_and_drop_out_differently():
    def model_creator():
        return keras.Sequential([keras.layers.Dense(64), keras.layers.Dropout(0.5)]), tf.Variable(tf.random.normal([3]))

    def step(model, other, x):
        masks = (model(x, training=True), tf.nn.dropout(tf.ones(64), 0.5), keras.random.dropout(tf.ones(64), 0.5))
        return {
            "weights": (model.layers[0].kernel, other),
            "masks": [mask == 0 for mask in masks],
            "chief": (is_chief(), IS_AUTODIST_CHIEF),
        }

    with start(AllReduce(), step, model_creator, lambda: np.ones((1, 2), "float32"), seed=None) as trainer:
        (chief, other), (later, _) = trainer.train().values(), trainer.train().values()
        names = [node.var_name for node in trainer.strategy.node_config]
        exported = trainer.get_model()
    assert names == ["dense/kernel:0", "dense/bias:0", "Variable:0"]
    np.testing.assert_equal(chief["weights"], other["weights"])
    np.testing.assert_equal(chief["weights"], (exported[0].layers[0].kernel.numpy(), exported[1].numpy()))
    for masks in zip(chief["masks"], other["masks"], later["masks"]):
        assert len({mask.tobytes() for mask in masks}) == 3
    assert (chief["chief"], other["chief"]) == ((True, True), (False, False))


def test_a_seed_gives_the_weights_of_a_seeded_process():
    model_creator = lambda: keras.Sequential([keras.Input([2]), keras.layers.Dense(3)])
    with start(PS(), lambda model, x: model.layers[0].kernel, model_creator, counts=(2, 1), seed=7) as trainer:
        kernels = list(trainer.train().values())
    keras.utils.set_random_seed(7)
    np.testing.assert_equal(kernels, [model_creator().layers[0].kernel.numpy()] * 2)


def test_moving_statistics_are_averaged():
    model_creator = lambda: keras.layers.BatchNormalization(momentum=0.5)

    def step(layer, x):
        layer(x, training=True)
        return layer.moving_mean[0]

    with start(PS(), step, model_creator, per_rank([[-1], [1]], [[9], [11]])) as trainer:
        assert list(trainer.train(30).values()) == pytest.approx([0, 10])
        assert trainer.get_model().moving_mean.numpy() == pytest.approx([5])


def test_batches_are_dealt_in_turn_and_a_shuffle_loses_none():
    def data_creator():
        numbers = tf.data.Dataset.range(12)
        return (
            numbers.take(5),
            numbers.shuffle(12),
            numbers.shuffle(12, seed=1).filter(lambda x: x >= 0),
            iter(range(3)),
        )

    with start(AllReduce(), lambda model, *inputs: inputs, tf.Module, data_creator) as trainer:
        seen = np.array([value for _ in range(12) for value in trainer.train().values()])
    assert seen[:, 0].tolist() == [n % 5 for n in range(24)]
    assert seen[:, 3].tolist() == [n % 3 for n in range(24)]
    for first, second in (np.split(seen[:, column], 2) for column in (1, 2)):
        assert sorted(first) == sorted(second) == list(range(12))
        assert first.tolist() != second.tolist()


def test_called_tf_function_with_control_flow_and_changing_shapes():

    @tf.function
    def update(w, optimizer, gradient):
        optimizer.apply([gradient], [w])

    @tf.function
    def step(w, optimizer, x):
        if tf.size(x) % 2 == 1:
            update(w, optimizer, tf.reduce_sum(x))
        return w

    def model_creator():
        w, optimizer = tf.Variable(0.0), SGD(1.0)
        optimizer.build([w])
        return w, optimizer

    def data_creator(context):
        return (np.full(size, context.rank + 1, "float32") for size in range(1, 9))

    step(*model_creator(), tf.ones(3))
    with start(PS(), step, model_creator, data_creator) as trainer:
        assert list(trainer.train(8).values()) == [-1.5 * (1 + 3 + 5 + 7)] * 2


def test_dataclasses_and_classes_from_importlib_are_creators(tmp_path):
    (tmp_path / "loaded.py").write_text(
        "import tensorflow as tf\n"
        "class Model(tf.Module):\n"
        "    def __init__(self, settings):\n"
        "        self.w = tf.Variable(settings.start)\n"
    )
    spec = importlib.util.spec_from_file_location("loaded", tmp_path / "loaded.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    @dataclasses.dataclass
    class Settings:
        start: float

    @dataclasses.dataclass
    class Data:
        context: object

        def get_next(self):
            return np.float32(self.context.rank * self.context.num_replicas)

    step = lambda model, x: SGD(1.0).apply_gradients([(x, model.w)])
    with start(AllReduce(), step, module.Model, Data, config=Settings(3.0)) as trainer:
        trainer.train()
        model = trainer.get_model()
    assert isinstance(model, module.Model)
    assert model.w.numpy() == 2


def _tf_keras_step(w, x):
    import tf_keras

    tf_keras.optimizers.legacy.SGD().apply_gradients([(x, w)])


def _assign_in_a_branch(w, x):
    if x[0] > 0:
        w.assign_sub(x)


def _foreign_variable():
    other = tf.Variable([1.0, 2.0], name="other")
    return lambda w, x: SGD().apply([x], [other])


REFUSED_STEPS = {
    r"weight:0 directly.*assign_sub": lambda: lambda w, x: w.assign_sub(x),
    r"weight:0 directly \(AssignSub": lambda: _assign_in_a_branch,
    "tf.compat.v1 optimizer GradientDescentOptimizer": lambda: (
        lambda w, x: tf.compat.v1.train.GradientDescentOptimizer(0.1).apply_gradients([(x, w)])
    ),
    "tf_keras": lambda: _tf_keras_step,
    "other.* not part of what model_creator returned": _foreign_variable,
    "partitions weight:0, but Lamb": lambda: lambda w, x: keras.optimizers.Lamb().apply([x], [w]),
    "Ranks 0 and 1 differ in their optimizer settings": lambda: (
        lambda w, x: SGD(momentum=0.9 if is_chief() else 0.5).apply([x], [w])
    ),
}


@pytest.mark.parametrize("message", REFUSED_STEPS)
def test_steps_that_would_drift_are_refused_by_name(message):
    with pytest.raises(UnsupportedError, match=message):
        start(PartitionedPS(), REFUSED_STEPS[message](), lambda: tf.Variable([1.0, 2.0], name="weight"))


def test_errors_in_creators_and_builders_name_their_cause():
    class Forgetful(StrategyBuilder):
        def build(self, graph_item, resource_spec):
            return AllReduce().build(graph_item.variables[1:], resource_spec)

    def data_creator(context):
        return np.ones(1) * (1 // (1 - context.rank))

    with pytest.raises(StrategyError, match="misses these trainable variables: w:0"):
        start(Forgetful(), lambda w, x: w, lambda: tf.Variable(1.0, name="w"))
    with pytest.raises(TrainingError, match=r"(?s)host 127\S+, rank 1: ZeroDivisionError.*1 // \(1 - context.rank\)"):
        start(PS(), lambda w, x: w, lambda: tf.Variable(1.0), data_creator)
    with pytest.raises(ConfigError, match="empty on every replica"):
        start(PS(), lambda w, x: w, lambda: tf.Variable(1.0), lambda: tf.data.Dataset.range(0))
    with pytest.raises(ConfigError, match="must return a compiled Keras model"):
        start(PS(), None, lambda: tf.Variable(1.0))


def test_control_flow_that_was_traced_elsewhere_runs_in_a_step(shared_runners, tmp_path):
    """A replica with one core runs its ops in turn, on an executor that refuses TensorFlow's usual form of it."""
    module = tf.Module()
    doubled_to_ten = lambda x: tf.while_loop(
        lambda x: x < 10, lambda x: [2 * x], [tf.cond(x > 0, lambda: x, lambda: -x)]
    )
    module.grow = tf.function(doubled_to_ten, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path))

    def step(w, loaded, x):
        keras.optimizers.SGD(1.0).apply(loaded.grow(x), [w])

    creators = lambda: (tf.Variable(0.0), tf.saved_model.load(str(tmp_path))), lambda: np.float32(-3)
    with TFTrainer(AllReduce(), step, *creators, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(2)
        assert trainer.get_model()[0].numpy() == -24


def test_the_error_of_every_rank_is_kept():
    def data_creator(context):
        raise ValueError(f"no file for {context.rank}")

    with pytest.raises(TrainingError, match="no file for") as caught:
        start(PS(), lambda w, x: w, lambda: tf.Variable(1.0), data_creator, counts=(2, 1))
    assert sorted(error.rank for error in (caught.value, *caught.value.others)) == [0, 1, 2]
    assert all(f"no file for {rank}" in str(caught.value) for rank in range(3))


def test_get_model_leaves_the_libraries_of_the_driver_as_they_were():
    """The layer is built by its first step, so `get_model` has to trace."""
    patched = lambda: (SGD.__init__, type(tf.function(lambda: 0)).__call__)
    before = patched()
    with start(PS(), lambda layer, x: layer(x[None]), lambda: keras.layers.Dense(1)) as trainer:
        assert trainer.get_model().built
    assert patched() == before

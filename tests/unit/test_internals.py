"""What the engine assumes of TensorFlow's and Keras's private parts. These fail when a new version differs."""

import keras
import pytest
import tensorflow as tf

from autodist_ray.compat import datasets, hooks, keras_internals, patches, tf_internals
from autodist_ray.model import introspect
from autodist_ray.model.variables import ModelVariables

table = tf.Variable([[1.0], [2.0]])
EVENTS = {
    "read": lambda: table + 1,
    "sparse_read": lambda: tf.nn.embedding_lookup(table, [0]),
    "gather": lambda: keras.ops.take(tf.ones([2, 1]), [0], axis=0),
    "function": lambda: tf.function(lambda: 1)(),
    "moments": lambda: keras.ops.moments(tf.ones(2), [0], synchronized=True),
    "layer.moments": lambda: keras.layers.BatchNormalization()(tf.ones([2, 1]), training=True),
    "normalization": lambda: keras.layers.BatchNormalization()(tf.ones([2, 1])),
    "tf.distribute": lambda: tf.distribute.get_replica_context().all_gather(tf.ones(1), 0),
    "op_seed": lambda: tf.random.uniform([1]),
    "dataset_seed": lambda: tf.data.Dataset.range(2).shuffle(2),
    "optimizer.__init__": keras.optimizers.SGD,
    "optimizer.apply": lambda: keras.optimizers.SGD().apply([tf.zeros([2, 1])], [table]),
}


@pytest.mark.parametrize("event", EVENTS)
def test_public_calls_reach_our_hooks(event):
    def stop(*args, **kwargs):
        raise LookupError(event)

    with patches.tracing(), pytest.raises(LookupError, match=event), hooks.handling({event: stop}):
        EVENTS[event]()


def test_dataset_classes_that_move_a_shuffle_keep_their_names():
    numbers = tf.data.Dataset.range(2)
    chain = {type(s.dataset).__name__ for s in datasets.stages_of(numbers.shuffle(2).repeat(2).concatenate(numbers))}
    assert {"_ShuffleDataset", "_RepeatDataset", "_ConcatenateDataset"} <= chain


@pytest.mark.parametrize("kind", sorted(set(introspect._ELEMENTWISE)))
def test_all_state_of_an_optimizer_has_a_name_and_averages_come_first(kind):
    variable = keras.Variable([1.0, 2.0])
    optimizer = getattr(keras.optimizers, kind)(use_ema=True, gradient_accumulation_steps=2)
    optimizer.build([variable])
    slots = [slot for _, _, slot in introspect.slot_state(optimizer)]
    named = [*introspect.control_state(optimizer).values(), *introspect.other_state(optimizer).values(), *slots]
    assert sorted(map(id, named)) == sorted(id(keras_internals.raw(each)) for each in optimizer.variables)
    assert "average" in slots[0].name
    assert introspect.describe(optimizer, {0: variable}, False, None).stays_home is None


def test_variables_get_unique_names_and_metrics_and_optimizers_are_kept_apart():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, name="dense")])
    model.compile("adam", "mse")
    model.train_on_batch(tf.ones([1, 1]), tf.ones([1, 1]))
    found = ModelVariables([model, [tf.Variable(0.0, name=name) for name in ("w", "w", "w_1", "w")]])
    assert [member.name for member in found.members] == [
        "dense/kernel:0",
        "dense/bias:0",
        "w:0",
        "w_2:0",
        "w_1:0",
        "w_3:0",
    ]
    assert found.optimizers == [model.optimizer]


def test_a_graph_that_takes_much_memory_runs_on_one_thread(monkeypatch):
    monkeypatch.setattr(tf_internals, "runs_in_turn", lambda: True)
    waves = lambda x: [tf.add_n([tf.sin(x), tf.cos(x), tf.tanh(x), tf.exp(x)])[-1]]
    assert tf_internals.compiled(waves, [tf.TensorSpec([20_000_000])])([tf.zeros(20_000_000)])[0] == 2

"""Keras's own calls inside `distribute()`, against the same calls alone."""

import inspect
import os
import signal
import threading

import keras
import numpy as np
import pytest
import ray
import tensorflow as tf

import autodist_ray
from autodist_ray.driver import chunks
from autodist_ray.driver.distribute import remote_step
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.state import state_io
from autodist_ray.errors import ConfigError, TrainingError
from autodist_ray.payload.shares import Stored
from autodist_ray.strategy import PS, AllReduce, Auto, Parallax, PartitionedPS
from tests.cases import keras_programs
from tests.cases.text import text, with_three_lookups
from tests.support.alone import assert_as_alone, assert_close, block, outcome, regression, rows
from tests.support.cluster import everything_is_free
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")
BUILDERS = {"tabular": Auto(), "transfer": PartitionedPS(), "gan": PS(), "two_towers": Parallax()}


@pytest.fixture
def sent(monkeypatch):
    """The chunks of training that went to the hosts."""
    found, train = [], chunks.train
    monkeypatch.setattr(chunks, "train", lambda run, steps, *rest: found.append(steps) or train(run, steps, *rest))
    return found


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(keras_programs.PROGRAMS[0], marks=[pytest.mark.versions, pytest.mark.long]),
        *quick(keras_programs.PROGRAMS[1:], keras_programs.text),
    ],
)
def test_a_program_gives_what_it_gives_alone(program, sent):
    assert_as_alone(program, BUILDERS.get(program.__name__))
    by_host = [ray.get(host.shares.ref) if isinstance(host.shares, Stored) else host.shares for host in sent[0]]
    sharding, _, rows = by_host[0].deals[0]
    assert all(rows or sharding.split.lengths[0])
    assert [list(shares.parts) for shares in by_host] in ([[0, 1], [2]], [[], []])


def test_keras_has_no_argument_that_the_tests_do_not_know():
    shared = {"self", "x", "batch_size", "verbose", "callbacks"}
    validation = {f"validation_{name}" for name in ("split", "data", "steps", "batch_size", "freq")}
    fit = {"y", "epochs", "shuffle", "class_weight", "sample_weight", "initial_epoch", "steps_per_epoch", *validation}
    known = {"fit": fit, "evaluate": {"y", "sample_weight", "steps", "return_dict", "kwargs"}, "predict": {"steps"}}
    for name, own in known.items():
        assert set(inspect.signature(getattr(keras.Model, name)).parameters) == shared | own


def test_every_argument_and_kind_of_data_on_one_traced_step(monkeypatch):
    def program(random):
        (x, y), model, found = rows(), regression("adam", metrics=["mae"]), []
        fit = lambda *data, **options: found.append(model.fit(*data, verbose=0, **options).history)
        weights, data = random.rand(22), tf.data.Dataset.from_tensor_slices((x, y)).batch(5)
        fit(x, y, batch_size=10, epochs=2, shuffle="batch", validation_data=(x, y), validation_batch_size=7)
        fit(tf.constant(x), y.astype("float64"), steps_per_epoch=3, epochs=2, validation_split=0.3, validation_steps=1)
        model.set_weights([values / 2 for values in model.get_weights()])
        model.optimizer.learning_rate = 0.05
        fit(data.repeat(), steps_per_epoch=3, epochs=3, shuffle=False, validation_data=data, validation_freq=[1, 3])
        fit(((x[at : at + 4], y[at : at + 4]) for at in range(0, 22, 4)), shuffle=False)
        with pytest.warns(UserWarning, match="ran out of data"):
            fit(data, steps_per_epoch=4, epochs=2, shuffle=False)
        model.train_on_batch(x, y)
        fit(x, y, sample_weight=weights, batch_size=2)
        found.append(model.evaluate(x, y, 4, 0, weights, steps=3, return_dict=True))
        return model, found, model.predict(data, steps=2, verbose=0), model.predict(x[:1], verbose=0)

    started, start = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *given: started.append(1) or start(*given))
    assert_as_alone(program)
    assert len(started) == 1


@pytest.mark.long
def test_ragged_sparse_stateful_and_undividable_batches(caplog):
    class Graphs(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, graph):
            return self.dense(tf.math.unsorted_segment_sum(graph["nodes"], graph["of"], tf.shape(graph["ids"])[0]))

    class Bags(keras.Model):
        def __init__(self):
            super().__init__()
            self.w = self.add_weight((3, 1))

        def call(self, given):
            total = tf.reduce_sum(given[0], axis=1)[:, None]
            return total * self.w[0] + tf.sparse.sparse_dense_matmul(given[1], tf.convert_to_tensor(self.w))

    def program(random):
        x, y = rows(12)
        graph = {"ids": np.arange(4), "nodes": x, "of": np.arange(12) // 3}
        bags = tf.RaggedTensor.from_row_lengths(x.ravel()[:18], [0, 3] * 6), tf.sparse.from_dense(x * (x > 0))
        stateful = keras.Sequential([keras.Input((3, 1), 4), keras.layers.SimpleRNN(1, stateful=True)])
        cases = [(Graphs(), tf.data.Dataset.from_tensors((graph, y[:4])).repeat(2)), (Bags(), (bags, y))]
        cases, found = [*cases, (stateful, (x[..., None], y))], []
        for model, data in cases:
            data = tf.data.Dataset.from_tensor_slices(data).batch(4) if isinstance(data, tuple) else data
            model.compile("sgd", "mse")
            history = model.fit(data, epochs=2, validation_data=data, shuffle=False, verbose=0).history
            found.append((model, history, model.predict(data, verbose=0)))
        return found, stateful.layers[0].states

    assert_as_alone(program, counts=(1, 1))
    assert "driver alone" not in caplog.text


def test_batches_arrive_whole_on_a_direct_line_and_through_the_store(monkeypatch):
    def program(random):
        x, y = random.randn(300, 4000).astype("float32"), random.randn(300, 1).astype("float32")
        model = keras.Sequential([keras.Input([4000]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        data, hook = tf.data.Dataset.from_tensor_slices((x, y)), keras.callbacks.TerminateOnNaN()
        fit = lambda size: model.fit(data.batch(size).take(2), callbacks=[hook], shuffle=False, verbose=0).history
        return fit(30), fit(298), model

    sizes, stored = [], remote_step._stored

    def noting(*args, **kwargs):
        payloads = stored(*args, **kwargs)
        sizes.extend(each.nbytes for each in payloads if isinstance(each, Stored))
        return payloads

    monkeypatch.setattr(remote_step, "_stored", noting)
    assert_as_alone(program, counts=(1, 1))
    assert len(sizes) == 2 and min(sizes) >= 149 * 4000 * 4  # The halves of the one large batch.


@pytest.mark.long
def test_a_ray_dataset_is_its_rows_in_order():
    x, y = rows(50)
    data = ray.data.from_items([{"features": a, "label": int(b[0] > 0)} for a, b in zip(x, y)], override_num_blocks=4)
    options = {"batch_size": 8, "epochs": 2, "class_weight": {0: 1, 1: 3}, "verbose": 0}

    def alone(random):
        model, labels = regression(), np.int64(y[:, 0] > 0)
        history = model.fit(x, labels, shuffle=False, validation_data=(x, labels), **options).history
        return model, history, model.predict(x, verbose=0)

    def streamed(random):
        model = regression()
        with pytest.raises(ConfigError, match="no column 'lable'.*label"):
            model.fit(data, "lable")
        history = model.fit(data, "label", validation_data=(data, "label"), **options).history
        return model, history, model.predict(data.drop_columns(["label"]), verbose=0)

    expected = outcome(alone)
    with block(counts=(1, 1)):
        assert_close(outcome(streamed), expected)


def test_the_bar_moves_weights_stay_and_keras_is_left_as_it_was(capsys, monkeypatch, sent):
    patched = lambda: (dict(vars(keras.Model.__mro__[1])), hasattr(type(tf.Variable(0.0)), "_handle"))
    before = patched()
    weights = lambda entries: [entry.key for entry in entries if not entry.key.startswith("replica/")]
    moved, read, write = [], state_io.read, state_io.write
    monkeypatch.setattr(state_io, "read", lambda run, wanted: moved.extend(weights(wanted)) or read(run, wanted))
    monkeypatch.setattr(state_io, "write", lambda run, stream: write(run, [moved.append("write") or b for b in stream]))
    model, at_the_end = regression(), []
    watch = keras.callbacks.LambdaCallback(on_train_end=lambda logs: at_the_end.extend(moved))
    with block(counts=(1, 1), failure_config={"snapshot_every": 1000}):
        model.fit(*rows(600), batch_size=2, epochs=2, validation_split=0.1, callbacks=[watch])
    assert at_the_end == [] and moved.count("model/0") == 1
    assert len(sent) < 100 and sum(steps[0].length for steps in sent) == int(model.optimizer.iterations) == 540
    assert "  1/270" in capsys.readouterr().out
    assert patched() == before
    assert everything_is_free()
    model.fit(*rows(), verbose=0)
    assert int(model.optimizer.iterations) == 541


def classifier():
    normalise = keras.layers.BatchNormalization(synchronized=True)
    model = keras.Sequential([keras.Input([], dtype="int64"), keras.layers.Embedding(9, 3, name="words"), normalise])
    model.compile(
        keras.optimizers.SGD(0.1, 0.9, weight_decay=0.1),
        lambda y, scores: tf.debugging.check_numerics(scores - y, "bad row") ** 2,
    )
    return model


@pytest.mark.long
def test_a_bad_batch_is_explained_in_a_screenful_and_leaves_a_whole_step():
    ids, targets = np.arange(48) % 9, rows(48)[0]
    options = {"batch_size": 6, "shuffle": False, "verbose": 0}
    spoiled = lambda good, value: np.concatenate([good[:35], np.full_like(good[35:36], value), good[36:]])

    def alone(random):
        model = classifier()
        model.fit(ids[:30], targets[:30], **options)
        model.fit(ids[:30], targets[:30], **options)
        model.fit(ids, targets, **options)
        return model

    def with_failures(random):
        model = classifier()
        with pytest.raises(TrainingError, match=r"(?s)host 127\S+, rank 2, in step 6: .*words") as first:
            model.fit(spoiled(ids, 99), targets, **options)
        with pytest.raises(TrainingError, match=r"(?s)in step 6: .*bad row") as second:
            model.fit(ids, spoiled(targets, np.nan), **options)
        assert "test_distribute.py" in str(second.value)
        assert max(len(str(each.value).splitlines()) + 2 * len(each.traceback) for each in (first, second)) < 30
        model.fit(ids, targets, **options)
        return model

    expected = outcome(alone)
    with block():
        assert_close(outcome(with_failures), expected)


def test_ctrl_c_and_errors_of_the_data_or_a_callback_leave_whole_steps():
    x, y = rows(6)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    endless = tf.data.Dataset.from_tensors((x, y)).repeat()
    press = lambda *_: threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    pressing = keras.callbacks.LambdaCallback(on_epoch_begin=press)

    def breaks():
        yield from [(x, y)] * 4
        raise OSError("the disk is gone")

    model = regression(keras.optimizers.Adam(1e-5))
    alone = keras.models.clone_model(model)
    alone.set_weights(model.get_weights())
    with block(counts=(1, 1)):
        with pytest.raises(tf.errors.UnknownError, match="the disk is gone"):
            model.fit(breaks(), shuffle=False, verbose=0)
        assert int(model.optimizer.iterations) == 4
        with pytest.raises(ZeroDivisionError):
            model.fit(
                x,
                y,
                epochs=9,
                verbose=0,
                callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda e, _: 1 / (e - 1))],
            )
        assert int(model.optimizer.iterations) == 6 and len(model.history.history["loss"]) == 1
        with pytest.raises(KeyboardInterrupt):
            model.fit(endless, steps_per_epoch=10**9, shuffle=False, verbose=0, callbacks=[pressing])
        model.fit(x, y, verbose=0)
    alone.compile(keras.optimizers.Adam(1e-5), "mse")
    alone.fit(endless, steps_per_epoch=int(model.optimizer.iterations), shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) > 7
    assert_close(*(outcome(lambda _, each=each: each.weights) for each in (model, alone)))


def test_what_stays_on_the_driver_says_so_and_nothing_needs_pickling(caplog):
    lock, seen = threading.Lock(), []

    class Locking(keras.layers.Layer):
        def call(self, x):
            with lock:
                seen.append(x)
            return x

    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1), Locking()])
    with block(counts=(1,)) as distribution:
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(*rows(), verbose=0), model.fit(*rows(), verbose=0)
        assert seen.pop().numpy().shape == (22, 1) and caplog.text.count("run_eagerly=True") == 1
        model.compile("sgd", "mse")
        model.fit(*rows(), verbose=0)
        assert tf.is_symbolic_tensor(seen[-1]) and "dense" in distribution.explain()
    with pytest.raises(ConfigError, match="AllReduce\\(\\), with the brackets"), autodist_ray.distribute(AllReduce):
        pass


@pytest.mark.long
def test_tensorflows_collectives_keep_repeated_rows_apart():
    assert_as_alone(text(lambda: keras.optimizers.Adam(0.01)), AllReduce(all_reduce_spec="RING"), (2, 1))


@pytest.mark.long
@pytest.mark.parametrize("counts", [(2,), (2, 1)])
def test_tensorflows_collectives_keep_the_lookups_of_a_sharded_embedding_apart(counts):
    assert_as_alone(with_three_lookups(lambda: keras.optimizers.Adam(0.01)), AllReduce(all_reduce_spec="RING"), counts)

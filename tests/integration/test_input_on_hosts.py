"""Runners read dealt files, and run maps whose branches, draws and tables were traced in another process."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.payload.decoded import EncodedRows
from tests.integration.test_safe_defaults import kill
from tests.support import texts
from tests.support.alone import assert_as_alone, block
from tests.support.pictures import COUNT, augment, classifier, load, named, written_to


def test_the_answer_is_that_of_keras_alone_and_the_driver_decodes_little(shared_runners, tmp_path, monkeypatch):
    def program(random):
        data, model = named(tmp_path).shuffle(COUNT).map(load).map(augment).repeat(8).batch(7), classifier()
        history = model.fit(data, epochs=2, shuffle=False, verbose=0).history
        return history, model, model.evaluate(folder(), verbose=0)

    folder = lambda: keras.utils.image_dataset_from_directory(tmp_path, image_size=(8, 8), batch_size=7, verbose=False)
    written_to(tmp_path)
    loaded, plain = [], EncodedRows.load
    monkeypatch.setattr(EncodedRows, "load", lambda self, *fetch: loaded.append(self.rows) or plain(self, *fetch))
    assert_as_alone(program)
    assert 0 < len(loaded) < 10  # Of 34 batches.


def test_tokens_are_looked_up_and_padded_as_they_are_alone(shared_runners, tmp_path):
    def program(random):
        data, model = texts.of_records(texts.written_to(tmp_path), seed=1), texts.regressor()
        return model.fit(data, epochs=2, shuffle=False, verbose=0).history, model, model.predict(data, verbose=0)

    assert_as_alone(program)


@pytest.mark.parametrize("make", [texts.of_lines, pytest.param(texts.of_records, marks=pytest.mark.long)])
def test_every_row_of_dealt_files_comes_once_an_epoch_though_a_runner_is_killed(cluster, tmp_path, make):
    tf.random.set_seed(None)
    lengths = (900, 0, 350, 1, 749)
    data, model = make(texts.written_to(tmp_path, lengths)), texts.Counting(sum(lengths))
    with block() as run:

        def strike(batch, logs):
            if batch == 300 and not run._session.programs[0].supervisor.failures:
                kill(run._session.hosts.pool.team, -1)

        model.fit(data, shuffle=False, verbose=0)
        model.fit(data, shuffle=False, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=strike)], verbose=0)
        assert run._session.programs[0].supervisor.failures == 1
    np.testing.assert_array_equal(model.seen.numpy(), 2)
    assert int(model.optimizer.iterations) == 2 * 500 and "the hosts read the 5 files themselves" in run.explain()

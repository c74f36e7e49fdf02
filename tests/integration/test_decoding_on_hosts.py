"""Runners decode the pictures that the driver reads, with branches and draws that were traced in another process."""

import keras

from autodist_ray.payload.decoded import EncodedRows
from tests.support.alone import assert_as_alone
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

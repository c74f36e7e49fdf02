"""Checkpoints and results on a local S3 server."""

import pickle
import traceback

import numpy as np
import pyarrow.fs
import pytest
from moto.server import ThreadedMotoServer

from autodist_ray import Predictor, TFTrainer
from autodist_ray.errors import CheckpointError, ConfigError
from autodist_ray.strategy import PartitionedPS
from tests.integration.test_fit import batched, classifier, rows
from tests.support.layouts import on_cpus
from tests.unit.test_lease import assert_one_of_several_holds

SECRET = "wJalr/XUtn+FEMI"


@pytest.fixture(scope="module")
def uri():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "{}:{}".format(*server.get_host_and_port())
    options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
    pyarrow.fs.S3FileSystem(access_key="key", secret_key="any", allow_bucket_creation=True, **options).create_dir(
        "runs"
    )
    yield lambda path: f"s3://key:{SECRET}@{path}?" + "&".join(f"{name}={value}" for name, value in options.items())
    server.stop()


@pytest.fixture
def trainer(shared_runners):
    data_creator = lambda: batched(rows(40), 4)
    with TFTrainer(PartitionedPS(), None, classifier, data_creator, scaling_config=on_cpus(1, 1)) as made:
        yield made


def test_what_save_and_fit_return_opens_again_and_errors_keep_the_secret(uri, trainer):
    trainer.train(2)
    saved, weights = trainer.save(uri("runs/my café #1"), "best so far 100%"), trainer.get_model().get_weights()
    result = trainer.fit(2, storage_path=uri("runs/fits"), name="first run", verbose=False)
    fitted, last = trainer.get_model(), trainer.step_count
    assert result.filesystem.get_file_info(f"{result.path}/result.json").size
    assert result.filesystem.get_file_info("runs/my café #1/best so far 100%-2/manifest.json").size

    for place in (result.path, pickle.loads(pickle.dumps(result.path)), result.checkpoint, uri("runs/fits/first run")):
        trainer.restore(saved)
        np.testing.assert_equal(trainer.get_model().get_weights(), weights)
        trainer.restore(place)
        assert trainer.step_count == last
    x = rows(3)[0]
    np.testing.assert_allclose(Predictor(result.checkpoint, classifier).predict(x), fitted(x), atol=1e-6)

    mistakes = [
        lambda: trainer.restore(uri("runs/nothing")),
        lambda: trainer.restore(uri("runs/fits") + "&no_such_option=1"),
        lambda: trainer.restore(uri("runs/fits").replace("s3:", "s4:")),
        lambda: trainer.save(uri("no-bucket/here")),
        lambda: trainer.fit(storage_path=uri("runs/fits"), name="first run"),
    ]
    for mistake in mistakes:
        with pytest.raises((CheckpointError, ConfigError), match=r"://key:\*\*\*@") as caught:
            mistake()
        shown = "".join(traceback.format_exception(caught.value))
        assert "XUtn" not in shown and "wJalr" not in shown


def test_one_run_at_a_time_holds_a_folder(uri):
    assert_one_of_several_holds(uri("runs/held"))

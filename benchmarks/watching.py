"""What it costs that a run counts its time, and reports its status and metrics."""

import statistics
import time
from unittest import mock

import keras
import numpy as np

from autodist_ray import distribute
from autodist_ray.driver.monitoring import reporter
from autodist_ray.driver.monitoring.tally import Spent, Tally
from autodist_ray.protocol.messages import Effort
from autodist_ray.strategy import AllReduce
from benchmarks.timing import rates_in_turns, ratio, seconds


def _counting_s():
    """For one call to two hosts."""
    tally, efforts = Tally(), {host: [Effort(1, 64, 2e-3, 1e-3)] for host in "ab"}

    def count():
        with tally.step_of_a_loop(), tally.timing(Spent.DATA), tally.timing(Spent.DATA):
            tally.note_chunk(efforts, 1, 128)

    return statistics.median(seconds(count) for _ in range(1000))


def watching(testbed):
    """The worst case: the shortest step, and a call for each. A difference of 1% is lost in the turns' spread."""
    x = np.random.RandomState(0).rand(128, 3).astype("float32")
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    def train(count):
        for _ in range(count):
            model.train_on_batch(x, x[:, 0])

    def unwatched(count):
        with mock.patch.object(reporter.Reporter, "report"), mock.patch.object(Tally, "note_chunk", lambda *_: None):
            train(count)

    with distribute(AllReduce(), scaling_config={"num_hosts": 2}) as run:
        rates = rates_in_turns({"watched": train, "unwatched": unwatched}, 7, 2.0)
        start = time.process_time()
        for _ in range(200):
            run._session.hosts._reporter.report()
        report_s = (time.process_time() - start) / 200
    rate = statistics.median(rates["watched"])
    yield {
        "steps/s": rate,
        "x unwatched": ratio(*rates.values()),
        "% of the time in reports": 100 * report_s / reporter.EVERY_S,
        "% in counting": 100 * _counting_s() * rate,
    }

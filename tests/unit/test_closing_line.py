"""A block ends by saying what ran where, and what held it up. Under `strict`, nothing trains on the driver."""

import re
import time
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import autodist_ray
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.driver.monitoring.closing import closing_line
from autodist_ray.driver.monitoring.tally import Tally
from autodist_ray.errors import ConfigError, UnsupportedError
from autodist_ray.protocol.messages import Effort
from autodist_ray.runtime.steps.traces import Traces
from autodist_ray.strategy import AllReduce, PartitionedAR
from tests.support.alone import assert_close, block, outcome, regression, rows
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long


def slow_input(model):
    def batches():
        for _ in range(30):
            time.sleep(0.1)
            yield rows(8)

    model.fit(batches(), shuffle=False, verbose=0)


def slow_link(model):
    plain = Endpoint.receive

    def receive(endpoint, *arguments):
        time.sleep(0.1)
        endpoint.waited_s += 0.1
        return plain(endpoint, *arguments)

    with mock.patch.object(Endpoint, "receive", receive):
        model.fit(*rows(240), 8, verbose=0)


def slow_host(model):
    plain = Traces._run

    def run(traces, *arguments):
        time.sleep(0.1 * traces._context.links.collectives.rank)
        return plain(traces, *arguments)

    with mock.patch.object(Traces, "_run", run):
        model.fit(*rows(240), 8, verbose=0)


@pytest.mark.parametrize(
    ("train", "limit"),
    [
        (slow_input, "The input"),
        pytest.param(slow_link, "The link", marks=long),
        pytest.param(slow_host, "The slow host 127.0.0.3", marks=long),
    ],
)
def test_it_names_what_limits_a_run(capsys, train, limit):
    with block(counts=(1, 1)):
        train(regression())
    line = capsys.readouterr().err.splitlines()[-1]
    assert re.match(
        rf"autodist_ray: 30 training steps ran on 2 hosts, and 0 on the driver\..*\. {limit}.* is the limit", line
    )
    assert sum(map(int, re.findall(r"(\d+)%", line))) == pytest.approx(100, abs=2)


SECONDS = st.sampled_from([0.0, 1e-9, 0.5, 1.0, 1e6])


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), SECONDS, SECONDS, SECONDS), min_size=1, max_size=3), max_size=3))
def test_the_shares_add_up_whatever_the_hosts_report(chunks):
    tally = Tally()
    for by_host in chunks:
        efforts = {
            f"host{number}": [Effort(1, count, waited + computed + read, computed + read, read)]
            for number, (count, waited, computed, read) in enumerate(by_host)
        }
        tally.note_chunk(efforts, 1, sum(own[0].rows for own in efforts.values()))
    line = closing_line(tally, 3)
    shares = list(map(int, re.findall(r"(-?\d+)%", line)))
    assert line.startswith(f"{len(chunks)} training step") and "nan" not in line and "inf" not in line
    assert not shares or (min(shares) >= 0 and sum(shares) == pytest.approx(100, abs=2))


def eager_fit(model):
    model.run_eagerly = True
    model.fit(*rows(12), 4, verbose=0)


def eager_loop(model):
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(rows(4)[0]))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def inside_a_tape(model):
    model.optimizer.build(model.trainable_weights)
    step = tf.function(lambda: eager_loop(model))
    for _ in range(3):
        with tf.GradientTape():
            step()


@pytest.mark.parametrize(
    ("train", "reason"), [(eager_fit, "run_eagerly"), (eager_loop, "eagerly"), (inside_a_tape, "GradientTape")]
)
def test_what_trains_on_the_driver_is_counted_or_refused(capsys, train, reason):
    with block():
        train(regression())
    assert "0 training steps ran on the hosts, and 3 on the driver. Most steps stayed" in capsys.readouterr().err
    model = regression()
    before = model.get_weights()
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=f"{reason}.*strict"), block(strict=True):
            train(model)
    np.testing.assert_equal(model.get_weights(), before)


def test_strict_lets_the_driver_predict_and_needs_a_flag():
    model = regression(run_eagerly=True)
    with block(strict=True):
        assert model.predict(rows(4)[0], verbose=0).shape == (4, 1)
    with pytest.raises(ConfigError, match="strict"), block(strict="no"):
        pass


def test_start_and_stop_span_cells_and_can_be_called_again():
    def program(random, between=lambda: None):
        model = regression("adam")
        model.train_on_batch(*rows(6))
        between()
        model.train_on_batch(*rows(8))
        return model

    def start_again():
        with pytest.raises(ConfigError):
            autodist_ray.start(scaling_config={"hosts": 2})
        assert first._session.programs
        autodist_ray.start(PartitionedAR(), scaling_config=on_cpus(1, 1))
        assert not first._session.programs

    expected, plain = outcome(program), keras.Model.train_on_batch
    first = autodist_ray.start(AllReduce(), scaling_config=on_cpus(2))
    try:
        found = outcome(lambda random: program(random, start_again))
    finally:
        autodist_ray.stop()
    autodist_ray.stop()
    assert_close(found, expected)
    assert keras.Model.train_on_batch is plain and "Replicas (2)" in first.explain()


def test_explain_names_nccl_only_where_it_is_used_and_defines_its_terms():
    explained = []
    for builder in (AllReduce(), PartitionedAR()):
        with block(builder, (1, 1)) as run:
            regression().fit(*rows(8), verbose=0)
        explained.append(run.explain())
    assert "NCCL" not in explained[0] and "Split update" not in explained[0]
    assert "; split update" in explained[1] and "Split update: each replica" in explained[1]

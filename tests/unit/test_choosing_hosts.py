"""With no number of hosts, `distribute()` takes as many as make a model faster, and gives Keras's answer on any."""

import logging
from unittest import mock

import keras
import pytest
import tensorflow as tf

from autodist_ray import distribute
from autodist_ray.cluster.hosts import Node
from autodist_ray.driver import startup
from autodist_ray.driver.distribute import detour, session, workload
from autodist_ray.strategy import AllReduce, Auto
from tests.support import threads
from tests.support.alone import assert_close, op_determinism, outcome, regression, rows
from tests.support.pretending import computing_takes, heavy, replicas_of, tiny
from tests.support.threads import losing

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
CPUS = {"use_gpu": False}


def fitted(random=None, model=None):
    model = model or regression("adam")
    return model.fit(*rows(), 6, epochs=2, validation_split=0.2, verbose=0).history, model


@pytest.mark.parametrize(
    ("seconds_on", "options", "hosts", "measured_on"),
    [
        pytest.param(tiny, {}, 1, [3, 1], id="a tiny step"),
        pytest.param(heavy, {}, 3, [3], id="a long step"),
        pytest.param(heavy, {"bandwidth": 50}, 1, [3, 1], id="a slow link", marks=long),
        pytest.param(lambda hosts: 0.002, {}, 1, [3, 1], id="a step that does not go with the rows", marks=long),
        pytest.param(lambda hosts: 0.0045 / hosts, {}, 3, [3, 1], id="a short one that does", marks=long),
        pytest.param(tiny, {"activation_bytes": 8e8}, 3, [3], id="a batch too large for fewer", marks=long),
    ],
)
def test_it_takes_the_hosts_that_pay(seconds_on, options, hosts, measured_on):
    expected = outcome(fitted)
    with computing_takes(seconds_on, **options) as counts, distribute(scaling_config=CPUS) as run:
        assert_close(outcome(fitted), expected)
        assert (replicas_of(run), len(run._session.hosts.pool.team.hosts), counts) == (hosts, hosts, measured_on)


@pytest.mark.parametrize(
    "arguments",
    [
        {"scaling_config": {**CPUS, "num_hosts": 3}},
        pytest.param({"scaling_config": CPUS, "batch_statistics": "local"}, marks=long),
        pytest.param({"scaling_config": {**CPUS, "min_hosts": 2}}, marks=long),
        pytest.param({"scaling_config": CPUS, "strategy_builder": AllReduce()}, marks=long),
    ],
)
def test_what_the_user_chose_is_obeyed(arguments):
    with computing_takes(tiny), distribute(**arguments) as run:
        fitted()
    assert replicas_of(run) == 3


def test_under_op_determinism_no_time_is_used():
    with op_determinism(), distribute(Auto(), scaling_config=CPUS) as run:
        fitted()
    assert replicas_of(run) == 3
    assert "Planned for 9,600 Mbit/s and 0.10 ms a message, with 0.00 ms of computing" in run.explain()


def test_each_model_of_a_block_gets_its_own_number():
    def program(random, taken=None):
        models, results = [regression("adam") for _ in range(2)], []
        for index in (0, 1, 0, 1):
            with computing_takes((tiny, heavy)[index]):
                results.append(fitted(model=models[index])[0])
            if taken is not None:
                taken.append((replicas_of(run), len(run._session.hosts.pool.team.hosts)))
        return results, models

    expected, taken = outcome(program), []
    with distribute(scaling_config=CPUS) as run:
        assert_close(outcome(lambda random: program(random, taken)), expected)
    assert taken == [(1, 1), (3, 3), (1, 3), (3, 3)]


@long
def test_hosts_are_taken_back_in_vain_only_once():
    with distribute(scaling_config=CPUS) as run, computing_takes(lambda hosts: 0.004) as counts:
        for _ in range(3):
            fitted()
            assert replicas_of(run) == 1
    assert counts == [3, 1, 1, 3, 1, 1]


def test_a_short_run_takes_one_host_and_measures_nothing(capsys):
    expected = outcome(fitted)
    with distribute(scaling_config=CPUS) as run, computing_takes(heavy, starts_on_one=True) as counts:
        assert_close(outcome(fitted), expected)
        assert (replicas_of(run), len(run._session.hosts.pool.team.hosts), counts) == (1, 1, [])
    assert "1 CPU replica on 127.0.0.2, with 1 thread in all: one host starts soonest" in capsys.readouterr().err


@pytest.mark.parametrize(("real_s", "hosts"), [(3.0, 3), pytest.param(0.01, 1, marks=long)])
def test_a_run_that_goes_on_is_moved_by_what_its_real_steps_took(monkeypatch, real_s, hosts):
    monkeypatch.setattr(workload, "WORTH_TUNING_S", 1e-9)
    monkeypatch.setattr(workload.Workload, "step_s", real_s)
    expected = outcome(fitted)
    with distribute(scaling_config=CPUS) as run, computing_takes(heavy, starts_on_one=True) as counts:
        assert_close(outcome(fitted), expected)
        assert (replicas_of(run), len(run._session.hosts.pool.team.hosts), counts[0]) == (hosts, hosts, 3)
        assert not run._session.programs[0].supervisor.run.is_provisional


@pytest.mark.parametrize("trains", [True, pytest.param(False, marks=long)])
def test_a_long_prediction_gets_every_host(monkeypatch, trains):
    def program(random):
        model = fitted()[1] if trains else regression()
        return model.predict(rows(90)[0], 2, verbose=0), fitted(model=model)

    monkeypatch.setattr(workload, "WORTH_WIDENING_S" if trains else "WORTH_TUNING_S", 1e-9)
    monkeypatch.setattr(workload, "LEAST_STEP_S", 1e9)
    expected = outcome(program)
    with distribute(scaling_config=CPUS) as run:
        assert_close(outcome(program), expected)
        assert (replicas_of(run), len(run._session.hosts.pool.team.hosts)) == (1, 3)


@long
def test_a_validation_that_takes_hosts_back_in_the_middle_of_a_fit_loses_nothing():
    class Counting(keras.Sequential):
        def test_step(self, data):
            seen.assign_add(1)
            return super().test_step(data)

    def program(random):
        seen.assign(0)
        model = Counting([keras.Input([3]), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return fitted(model=model), seen

    seen = tf.Variable(0)
    expected = outcome(program)
    with distribute(scaling_config=CPUS) as run, computing_takes(tiny):
        assert_close(outcome(program), expected)
        assert (replicas_of(run), len(run._session.hosts.pool.team.hosts)) == (1, 3)


@long
def test_a_loss_on_fewer_hosts_is_survived():
    expected = outcome(fitted)
    with distribute(scaling_config=CPUS) as run, computing_takes(tiny), losing(lambda number: number == 2):
        assert_close(outcome(fitted), expected)
        assert replicas_of(run) == 1


def test_it_says_once_what_it_took_unless_the_logger_is_set(capsys):
    with distribute(scaling_config=CPUS), computing_takes(tiny):
        fitted(), fitted()
    line, closing = [line for line in capsys.readouterr().err.splitlines() if line.startswith("autodist_ray:")]
    assert "training steps ran on" in closing
    assert "1 CPU replica on 127.0.0.2, with 1 thread in all: a step should take" in line and "on 3 hosts" in line
    with mock.patch.object(logging.getLogger("autodist_ray"), "level", logging.WARNING):
        with distribute(AllReduce(), scaling_config={**CPUS, "num_hosts": 1}):
            fitted()
    assert "autodist_ray:" not in capsys.readouterr().err


@pytest.mark.parametrize(("small_bytes", "starts"), [(256 << 20, 4), pytest.param(0, 5, marks=long)])
def test_more_than_three_models_stay_loaded_if_they_are_small(monkeypatch, small_bytes, starts):
    monkeypatch.setattr(session, "_SMALL_BYTES", small_bytes)
    models = [keras.Sequential([keras.Input([3]), keras.layers.Dense(1)]) for _ in range(4)]
    with mock.patch.object(startup, "start", wraps=startup.start) as start:
        with distribute(scaling_config={**CPUS, "num_hosts": 1}):
            for model in [*models, models[0]]:
                model.predict(rows()[0], verbose=0)
    assert start.call_count == starts


@pytest.mark.parametrize(("cluster_s", "stays"), [(5.0, True), pytest.param(1e-6, False, marks=long)])
def test_a_fit_that_its_links_hold_up_is_tried_on_the_driver(monkeypatch, capsys, cluster_s, stays):
    def program(random):
        model = regression("adam")
        return [fitted(model=model) for _ in range(3)], model.predict(rows()[0], verbose=0)

    monkeypatch.setattr(workload.Workload, "is_held_up", lambda own, fraction: own.step_s > 0)
    monkeypatch.setattr(workload.Workload, "whole_step_s", cluster_s)
    monkeypatch.setattr(detour, "TRIAL_S", 0)
    expected = outcome(program)
    with distribute(scaling_config=CPUS) as run:
        assert_close(outcome(program), expected)
        assert (run._session.hosts.pool.team is None) == stays
    assert capsys.readouterr().err.count("on the driver for now: a step takes") == stays


def test_starting_again_after_a_loss_does_not_count_as_sending(monkeypatch):
    model, noted = regression(), []
    monkeypatch.setattr(workload.Workload, "note_sending", lambda own, seconds: noted.append(seconds))
    with distribute(AllReduce(), scaling_config=CPUS), losing(lambda number: number == 3):
        for _ in range(3):
            model.train_on_batch(*rows())
        # The first call traces, and the third meets the loss.
        assert len(noted) == 1


def test_the_hosts_get_another_try_ever_more_rarely():
    trial, stays = detour.Detour(), []
    for _ in range(3):
        trial.begin(cluster_s=2.0)
        stays.append(sum(1 for _ in iter(lambda: trial.note(1.0) or trial.is_on, False)))
    assert [each - stays[0] for each in stays] == [0, 60, 180] and not trial.has_lost


@pytest.mark.parametrize(
    ("seconds_on", "options", "hosts"),
    [
        pytest.param(tiny, {}, 1, id="a tiny step"),
        pytest.param(heavy, {}, 3, id="a long step", marks=long),
        pytest.param(tiny, {"activation_bytes": 8e8}, 3, id="a batch too large for fewer GPUs"),
        pytest.param(lambda hosts: 1e-4 * (hosts > 1), {}, 3, id="a batch that has failed on one", marks=long),
    ],
)
def test_on_gpus_too_it_takes_the_hosts_that_pay(monkeypatch, seconds_on, options, hosts):
    nodes = [Node(address, address, 4, gpus=1) for address in threads.HOSTS]
    monkeypatch.setattr(threads, "_nodes", lambda: nodes)
    monkeypatch.setattr("autodist_ray.cluster.placement.nodes_in_reach", lambda: nodes)
    expected = outcome(fitted)
    with computing_takes(seconds_on, **options), distribute(scaling_config={"use_gpu": True}) as run:
        assert_close(outcome(fitted), expected)
        assert replicas_of(run) == hosts and "GPU" in run.explain()

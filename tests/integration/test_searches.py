"""Plain Keras functions that open `distribute()` run side by side, as Tune's trials and as joblib's jobs."""

import importlib

import numpy as np
import pytest
from ray import cloudpickle, tune
from sklearn.model_selection import cross_val_score

from tests.support.cluster import ROOT, everything_is_free

pytestmark = pytest.mark.long


@pytest.fixture
def example(monkeypatch):
    """Its code travels by value, as a script's does."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def load(name):
        module = importlib.import_module(name)
        cloudpickle.register_pickle_by_value(module)
        return module

    return load


@pytest.mark.parametrize(("rates", "hosts"), [([0.001, 0.01, 0.03, 0.1], 1), ([0.03], 2)])
def test_trials_overlap_and_each_equals_itself_alone(cluster, example, tmp_path, rates, hosts):
    search, fourth = example("search_with_tune"), cluster.add("127.0.0.5")
    try:
        results = [result.metrics for result in search.search(rates, hosts, str(tmp_path))]
    finally:
        cluster.remove(fourth)
    assert max(each["started_at"] for each in results) < min(each["ended_at"] for each in results)
    assert [each["val_loss"] for each in results] == pytest.approx(list(map(search.train, rates)), rel=1e-5)
    assert everything_is_free()


def test_a_trial_with_default_resources_trains_on_its_own_cpu(cluster, example, tmp_path):
    search = example("search_with_tune")
    (result,) = tune.Tuner(
        search.trial, param_space={"rate": 0.03, "hosts": 1}, run_config=tune.RunConfig(storage_path=str(tmp_path))
    ).fit()
    assert result.metrics["val_loss"] == pytest.approx(search.train(0.03), rel=1e-5)
    assert everything_is_free()


def test_folds_equal_themselves_alone(cluster, example):
    folds = example("cross_validate")
    np.testing.assert_allclose(folds.scores(2), cross_val_score(folds.Network(), *folds.data(), cv=2), rtol=1e-5)

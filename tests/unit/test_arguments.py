"""Bad arguments fail on the driver, before Ray is touched."""

import re
import threading
from pathlib import Path

import pytest

import autodist_ray
from autodist_ray import TFTrainer, callbacks, errors, sgd, strategy
from autodist_ray.errors import ConfigError, UnsupportedError

LOCK = threading.Lock()
GOOD = {"strategy_builder": strategy.PS(), "train_step": lambda m, x: x, "model_creator": dict, "data_creator": list}


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr("autodist_ray.driver.training.Supervisor", None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strategy_builder": strategy.PS}, r"write PS\(\)"),
        ({"strategy_builder": "PS"}, "must be a builder"),
        ({"model_creator": object()}, "model_creator must be a function"),
        ({"data_creator": None}, "data_creator must be a function"),
        ({"model_creator": lambda width, depth: 0}, "needs the arguments width, depth"),
        ({"data_creator": lambda: LOCK}, "data_creator cannot be sent to the hosts.*lock"),
        ({"scaling_config": {"num_host": 2}}, "Did you mean 'num_hosts'"),
        ({"scaling_config": {"num_hosts": 2, "replicas_per_host": [1]}}, "lists 1 hosts"),
        ({"scaling_config": "missing.yml"}, "missing.yml: cannot be read"),
        ({"failure_config": {"timeout_s": 0}}, "timeout_s must be a number above 0"),
        ({"seed": 1.5}, "seed must be a whole number"),
        ({"datasets": [1]}, "must be a dict of Ray datasets"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises(ConfigError, match=message):
        TFTrainer(**{**GOOD, **given})


def test_a_misspelt_keras_argument_for_raysgd():
    with pytest.raises(ConfigError, match="Did you mean 'steps_per_epoch'"):
        sgd.TFTrainer(dict, list, {"fit_config": {"step_per_epoch": 1}})


def test_autodist_programs_say_what_to_install():
    with pytest.raises(UnsupportedError, match=r"Python 3.8 with tensorflow==2.2.3.*autodist==0.7.0rc2"):
        autodist_ray.run(print)


@pytest.mark.parametrize("module", [autodist_ray, strategy, errors, sgd, callbacks])
def test_the_api_page_lists_every_public_name(module):
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/api.md").read_text()))
    assert [name for name in module.__all__ if name not in words or getattr(module, name) is None] == []

"""Storage URIs, versions, the loggers' defaults, and what installing us does to a Python."""

import importlib.metadata
import sysconfig
from pathlib import Path

import pyarrow.fs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from autodist_ray.checkpoint import uris
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.cluster.versions import differences
from tests.support.cluster import ROOT, run_python

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1).filter(lambda s: s.strip("."))


@given(TEXT)
def test_the_uri_of_a_child_with_any_name_opens_that_child(name):
    child = Folder.at("file:///runs/my models").child(name)
    assert Folder.at(child.given).path == child.path == f"/runs/my models/{name}"
    assert pyarrow.fs.FileSystem.from_uri(child.given)[1] == child.path


@given(st.text(), st.sampled_from(["s3://key:{}@bucket/run?region=x", "hdfs://me:{}@host:8020/run"]))
def test_no_secret_is_shown(secret, form):
    assert uris.without_secrets(form.format(secret)) == form.format("***")


def test_secrets_among_the_options_are_hidden_too():
    assert (
        uris.without_secrets("abfs://a/b?sv=1&sig=abc&session_token=x") == "abfs://a/b?sv=1&sig=***&session_token=***"
    )


def test_differing_versions_are_named_with_their_places():
    same = {"Python": "3.11", "Keras": "3.10.0"}
    assert differences({"the driver": {"Python": "3.11"}, "a": same, "b": same}) == ""
    assert (
        differences({"a": same, "b": {**same, "Keras": "3.12.0"}, "c": same})
        == "Keras is 3.10.0 on a, c, and 3.12.0 on b"
    )


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_the_oldest_versions_that_are_tested_can_be_installed(python):
    lines = (ROOT / "tests/oldest.txt").read_text().splitlines()
    oldest = dict(line.split("==") for line in lines if not line.startswith("#"))
    needs = [Requirement(text) for text in importlib.metadata.requires("autodist_ray")]
    needs = [need for need in needs if not need.marker or need.marker.evaluate({"python_version": python, "extra": ""})]
    assert {need.name for need in needs} >= set(oldest)
    assert all(oldest[need.name] in need.specifier for need in needs if need.name in oldest)


def test_on_this_python_the_import_fix_for_autodist_loads_and_hooks_nothing():
    assert Path(sysconfig.get_path("purelib"), "autodist_ray.pth").exists()
    loaded = "[m for m in sys.modules if m.startswith('autodist')], 'BeforeAutoDist' in str(sys.meta_path)"
    assert run_python("-c", f"import sys; print({loaded})") == "[] False\n"


@pytest.mark.long
def test_the_mlflow_logger_works_with_its_defaults(tmp_path, monkeypatch):
    import mlflow

    from autodist_ray.callbacks import MLflowLogger

    monkeypatch.chdir(tmp_path)
    logger = MLflowLogger()
    logger.on_train_begin()
    logger.on_epoch_end(0, {"loss": 0.5})
    logger.on_train_end()
    assert mlflow.MlflowClient().get_run(logger.run_id).data.metrics == {"loss": 0.5}


@pytest.mark.parametrize(("ending", "status", "shown"), [("pass", 0, "why\n"), ("os._exit(3)", 3, "note\nwhy\n")])
def test_held_back_errors_are_shown_even_if_native_code_ends_the_process(ending, status, shown):
    """As Ray's does when its node is dead."""
    start = "import os; from autodist_ray.common.process import without_lines"
    program = f"{start}\nwith without_lines(b'note'): os.write(2, b'note\\nwhy\\n'); {ending}"
    assert run_python("-c", program, status=status) == shown

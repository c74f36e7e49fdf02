"""A library that lacks what the registry lists is refused by name, and patches leave nothing behind."""

import gc
import re

import keras
import pytest
import ray
import tensorflow as tf

from autodist_ray import distribute
from autodist_ray.compat import patches, registry, watching
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import table_files

check = registry.require.__wrapped__


def refused(library, version, cause):
    return pytest.raises(UnsupportedError, match=f"does not fit {library} {re.escape(version)}.*{cause}")


@pytest.mark.versions
@pytest.mark.parametrize("library", [name for name in registry.ENTRIES if name != "tf_keras"])
def test_the_installed_version_fits(library):
    assert all(entry["why"] for entry in registry.ENTRIES[library])
    assert all(
        hasattr(target.owner, target.name) or target.name in ("_handle", "_iterator_resource")
        for target in check(library)
    )


def test_a_missing_function_is_refused(monkeypatch):
    monkeypatch.delattr(registry.private("tensorflow.python.ops.gen_math_ops"), "_sum")
    with refused("tensorflow", tf.__version__, "gen_math_ops: it has no _sum"):
        check("tensorflow")


def test_a_missing_attribute_of_instances_is_refused(monkeypatch):
    monkeypatch.setattr(keras.optimizers, "Adamax", keras.optimizers.SGD)
    with refused("keras", keras.__version__, "Adamax: it has no _m"):
        check("keras")


def test_a_module_that_has_moved_is_refused(monkeypatch):
    monkeypatch.setitem(registry.ENTRIES, "ray", [{"in": "ray._private.gone | ray.gone"}])
    with refused("ray", ray.__version__, "No module named 'ray.gone'"):
        check("ray")


def test_other_parameters_are_refused_unless_the_function_is_the_users(monkeypatch):
    moments = lambda self, inputs, mask, more: None
    monkeypatch.setattr(keras.layers.BatchNormalization, "_moments", moments)
    assert check("keras")
    moments.__module__ = keras.layers.BatchNormalization.__module__
    with refused("keras", keras.__version__, r"takes \(self inputs mask more\)"):
        check("keras")


def test_only_an_older_version_may_lack_a_later_name(monkeypatch):
    monkeypatch.delattr(keras.layers.ContrastLimitedAdaptiveHistogramEqualization, "_clahe")
    monkeypatch.setattr(keras, "__version__", "3.13.2")
    assert "equalization" not in [target.event for target in check("keras")]
    monkeypatch.setattr(keras, "__version__", "3.20.0")
    with refused("keras", "3.20.0", "_clahe"):
        check("keras")


def test_every_patch_is_made_and_undone():
    def installed():
        for target in (*registry.require("tensorflow"), *registry.require("keras")):
            cell = target.inside_wrapper and patches._wrapped_by_keras(target.owner, target.name)
            yield cell.cell_contents if cell else vars(target.owner).get(target.name)

    gc.collect()  # A table that lies in a file keeps its patches.
    before = list(installed())
    with distribute(), patches.tracing(), patches.tracing(), watching.watched(
        {}, print
    ), table_files._PATCHES.applied():
        during = list(installed())
    assert all(new is not old for new, old in zip(during, before, strict=True))
    assert list(installed()) == before

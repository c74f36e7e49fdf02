"""A sample of the sweep over all that Keras offers. `make sweep` runs the whole."""

import random

import pytest

from tests.support import sweep


@pytest.mark.parametrize("family", ["layer", "loss", "metric"])
def test_a_sample_equals_keras(threads, family):
    cases = [case for group in sweep.groups() for case in group if case.family == family and case.reduction]
    assert sweep.failures(random.Random(0).sample([case for case in cases if case.name not in sweep.MIX_ROWS], 6)) == []


@pytest.mark.long
def test_layers_that_hide_their_rows_gather_none(threads):
    names = "RandomElasticTransform", "ContrastLimitedAdaptiveHistogramEqualization"
    assert sweep.failures([sweep.Case("layer", name) for name in names]) == []


def test_kernels_that_fail_on_no_rows_are_given_one(threads):
    assert sweep.failures([sweep.Case("layer", name) for name in ("MaxPooling2D", "SeparableConv2D")]) == []

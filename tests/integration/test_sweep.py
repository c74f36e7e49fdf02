"""A sample of the sweep over all that Keras offers. `make sweep` runs the whole."""

import random

import pytest

from tests.support import sweep
from tests.support.cluster import ROOT


@pytest.mark.parametrize("family", ["layer", "loss", "metric"])
def test_a_sample_equals_keras(shared_runners, family):
    cases = [case for group in sweep.groups() for case in group if case.family == family and case.reduction]
    assert sweep.failures(random.Random(0).sample([case for case in cases if case.is_exact], 6)) == []


def test_the_docs_name_every_exception():
    page = (ROOT / "docs/training.md").read_text()
    unnamed = [name for name in (*sweep.DRAW_AT_RANDOM, *sweep.LOOK_ACROSS_THE_BATCH) if name not in page]
    assert unnamed == []

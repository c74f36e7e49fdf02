"""Each page of the manual opens with a program, and each page's programs run by themselves."""

import re
import runpy

import pytest

from tests.support.manual import PAGES, program_of
from tests.support.tiers import quick

PRINTED = {
    "README": r"'loss': (0\.00|[\d.]+e-)",
    "api": r"step 50: 2\.00",
    "architecture": r"Collectives inside a step",
    "clusters": r"Replicas \(2\)",
    "from-raysgd": r"train_loss.*validation_loss",
    "from-tf-distribute": r"loss 0\.00\d\d on 1 replica",
    "keras": r"error 0\.0",
    "large-models": r"PS on ",
    "own-loops": r"loss 0\.0000",
    "performance": r"\d+ steps a second",
    "ray-libraries": r"(?s)val_loss.*best rate 0\.1.*rows 1000",
    "recovery": r"checkpoints/run-50 60 50",
    "strategies": r"reduction_destination: .node63",
    "training": r"(?s)loss 0\.00.*\[0 1\] 2",
}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_opens_with_a_program(page):
    assert page in (*PRINTED, "from-autodist")
    assert re.match(r"# .*\n\n(.+\n){0,3}\n?```python\n", PAGES[page].read_text())
    assert "```py\n" not in PAGES[page].read_text()


@pytest.mark.parametrize("page", quick(PRINTED, "README"))
def test_a_pages_programs_run(page, shared_runners, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(program_of(page, tmp_path)), run_name="__main__")
    assert re.search(PRINTED[page], capsys.readouterr().out)

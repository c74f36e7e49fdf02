"""The manual's programs run, each page's by themselves, and its links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support.cluster import ROOT, run_python
from tests.support.manual import PAGES, program_of
from tests.support.tiers import quick

PRINTED = {
    "README": r"loss 0\.\d\d\n",
    "api": r"step 50: 2\.00",
    "architecture": r"Collectives inside a step",
    "clusters": r"Replicas \(2\)",
    "from-raysgd": r"train_loss.*validation_loss",
    "from-tf-distribute": r"loss 0\.00\d\d on 1 replica",
    "keras": r"(?s)error 0\.0.*Input: the hosts read",
    "large-models": r"(?s)sharded.*PS on ",
    "notebooks": r"Replicas \(1\)",
    "own-loops": r"loss 0\.0000",
    "performance": r"\d+ steps a second",
    "ray-libraries": r"(?s)val_loss.*best rate 0\.1.*rows 1000",
    "recovery": r"checkpoints/run-50 60 50",
    "searches": r"(?s)best rate 0\.1.*folds \[0\. 0\.\]",
    "strategies": r"reduction_destination: .node63",
    "training": r"(?s)loss 0\.00.*\[0 1\] 2",
    "tutorial": r"accuracy 0\.9",
    "watching": r"Replicas \(1\)",
}


@pytest.mark.parametrize("page", PAGES)
def test_no_program_is_left_out(page):
    """AutoDist's page runs in that package's own environment."""
    text = PAGES[page].read_text()
    assert ("```python\n" in text) == (page in (*PRINTED, "from-autodist")) and "```py\n" not in text


@pytest.mark.parametrize("path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda path: path.stem)
def test_links_lead_to_files_and_headings(path):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.long
def test_the_tutorials_commands_give_the_answer_of_the_script_alone(cluster, tmp_path):
    program_of("tutorial", tmp_path).rename(tmp_path / "train.py")
    alone = run_python("train.py", cwd=tmp_path).splitlines()[-1]
    commands = re.findall(r"(?m)^autodist-ray (.*)", PAGES["tutorial"].read_text())
    assert len(commands) == 6
    for command in commands:
        words = command.replace("HEAD:6379", cluster.address).split()
        output = run_python(Path(sys.executable).parent / "autodist-ray", *words, cwd=tmp_path)
        assert {"run": alone, "check": "save and restore", "status": "train.py"}[words[0]] in output


@pytest.mark.parametrize("page", quick(PRINTED, "README"))
def test_a_pages_programs_run(page, shared_runners, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tf.random.set_seed(None)  # As in a new process. An earlier test's seed would fix the order of a page's files.
    runpy.run_path(str(program_of(page, tmp_path)), run_name="__main__")
    assert re.search(PRINTED[page], capsys.readouterr().out)

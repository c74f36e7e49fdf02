"""One process at a time holds a folder, and a dead one does not block it."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from autodist_ray.checkpoint import lease
from autodist_ray.checkpoint.lease import Lease
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.errors import CheckpointError

HOLDER = """
import sys
from autodist_ray.checkpoint.lease import Lease
from autodist_ray.checkpoint.storage import Folder
Lease(Folder.at(sys.argv[1]))
print(flush=True)
input()
"""
FOREIGN = f"claim-{'0' * 32}.json"


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.05)
    monkeypatch.setattr(lease, "_POLL_S", 0.01)


def assert_one_of_several_holds(place):
    def take(_):
        with contextlib.suppress(CheckpointError):
            return Lease(Folder.at(place))

    with ThreadPoolExecutor(4) as pool:
        (holder,) = filter(None, pool.map(take, range(4)))
    with pytest.raises(CheckpointError, match=r"is in use by process \d+ on "):
        Lease(Folder.at(place))
    holder.check()
    holder.close()
    Lease(Folder.at(place)).close()
    assert Folder.at(place).names() == []


@pytest.mark.parametrize("attempt", range(5))
def test_of_several_that_come_at_once_exactly_one_holds_it(tmp_path, attempt):
    assert_one_of_several_holds(tmp_path)


def test_a_process_that_was_killed_on_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_S", 1e9)
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as own:
        own.stdout.readline()
        with pytest.raises(CheckpointError, match=f"in use by process {own.pid}"):
            Lease(Folder.at(tmp_path))
        own.kill()
        Lease(Folder.at(tmp_path)).close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", [json.dumps({"host": "far", "machine": "other", "is_held": True}), "", "[1", "3"])
def test_a_claim_from_elsewhere_ends_with_its_silence(tmp_path, monkeypatch, text):
    monkeypatch.setattr(lease, "SILENCE_S", 0.1)
    (tmp_path / FOREIGN).write_text(text)
    with contextlib.closing(Lease(Folder.at(tmp_path))):
        assert not (tmp_path / FOREIGN).exists()


def test_a_holder_that_was_taken_for_dead_writes_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 1000)
    monkeypatch.setattr(lease, "SILENCE_S", 0.1)
    with contextlib.closing(Lease(Folder.at(tmp_path))) as frozen, contextlib.closing(Lease(Folder.at(tmp_path))):
        with pytest.raises(CheckpointError, match="Another run has taken over"):
            frozen.check()

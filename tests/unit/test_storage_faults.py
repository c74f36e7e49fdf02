"""A save on storage that fails, or that cannot move a file."""

import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest

from autodist_ray.checkpoint import files, uris
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.state import Block, Entry
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.errors import CheckpointError


class Faulty:
    """An object store, whose move is a copy and a deletion. The calls with these numbers fail, before or after."""

    def __init__(self, numbers=(), after=False, can_move=True):
        self._real, self._numbers, self._after, self._can_move = pyarrow.fs.LocalFileSystem(), numbers, after, can_move
        self.calls = 0

    def move(self, source, target):
        if not self._can_move:
            raise pa.ArrowNotImplementedError("Move() is not implemented")
        self.copy_file(source, target)
        self.delete_file(source)

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self.calls += 1
            fails = self.calls in self._numbers
            result = None if fails and not self._after else getattr(self._real, name)(*args, **kwargs)
            if fails:
                raise OSError(f"{name} failed")
            return result

        return call


def save(path, step, storage):
    keys = "model/0", "model/1"
    header = Header("builtin", step, [Entry(key, (2,), "int64") for key in keys], [])
    files.write(Folder(storage, str(path), str(path)), header, ([Block(key, 0, np.full(2, step))] for key in keys))


def step_in(path):
    reader = files.Reader(path)
    np.testing.assert_equal(list(reader.tensors(["model/0", "model/1"]).values()), np.full((2, 2), reader.header.step))
    return reader.header.step


@pytest.mark.parametrize(("after", "can_move", "count"), list(itertools.product([False, True], [True, False], [1, 2])))
def test_a_save_leaves_a_whole_checkpoint_whichever_calls_fail(tmp_path, after, can_move, count):
    sound, found = Faulty(can_move=can_move), set()
    save(tmp_path / "sound", 1, Faulty())
    save(tmp_path / "sound", 2, sound)
    assert step_in(tmp_path / "sound") == 2 and len(list((tmp_path / "sound").iterdir())) == 3
    for first in range(1, sound.calls + 1):
        path, least = tmp_path / str(first), 1
        save(path, 1, Faulty())
        with contextlib.suppress(CheckpointError):
            save(path, 2, Faulty(range(first, first + count), after, can_move))
            least = 2
        assert step_in(path) >= least
        found.add(step_in(path))
    assert found == {1, 2}


def test_a_checkpoint_that_cannot_be_removed_stays_whole(tmp_path):
    save(tmp_path, 1, Faulty())
    files.remove(Folder(Faulty([1]), str(tmp_path), str(tmp_path)))
    assert step_in(tmp_path) == 1


@pytest.mark.parametrize("uri", ["s3://key:a%2Fb@bucket/run-1?region=x", "abfs://box@account/a/run-1?sv=1&sig=hidden"])
def test_a_uri_is_handed_out_without_its_secret_which_only_this_program_can_put_back(uri, monkeypatch):
    shown = uris.handed_out(uri)
    assert "a%2Fb" not in shown and "hidden" not in shown
    assert uris.with_secrets(shown) == uri
    assert uris.with_secrets(shown.replace("/run-1", "")) == uri.replace("/run-1", "")
    monkeypatch.setattr(uris, "_hidden", {})
    with pytest.raises(CheckpointError, match="in place of a secret"):
        Folder.at(shown)

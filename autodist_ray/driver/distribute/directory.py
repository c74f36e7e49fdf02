"""The folder of `--checkpoint-dir`: which command it belongs to, its seed, and a folder for each `fit`."""

from __future__ import annotations

import contextlib
import functools
import json
import random
import re
import secrets
import threading
import weakref
from typing import TYPE_CHECKING, Iterator

import numpy as np

from autodist_ray.checkpoint import files, manifest
from autodist_ray.checkpoint.lease import Lease
from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder
from autodist_ray.common import imports
from autodist_ray.common.log import logger
from autodist_ray.errors import CheckpointError

if TYPE_CHECKING:
    import tensorflow as tf

_NAME, _FORMAT, _VERSION = "run.json", "autodist_ray.run", 1
_FIT = re.compile(r"fit-(\d+)")
_open: list[Directory] = []


class RunAgain(CheckpointError):
    """The script has been shown steps that the folder has no state for any more, so it must start again."""


class Directory:
    """`command` is a digest of the script and its arguments. It holds the folder until it is closed."""

    def __init__(self, place: str, command: str) -> None:
        self._folder, self._command, self._fits = Folder.at(place), command, 0
        self.is_cut_short = False
        """Whether a signal has stopped a `fit`. The run is then unfinished, however the script ends."""
        self._met: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self.run_again: RunAgain | None = None
        """Once it is set, it ends the script, even one that has caught it."""
        with self.storage():
            self._folder.create()
            self._lease = Lease(self._folder)
        try:
            with self.storage():
                earlier = self._earlier_seed()
                self.seed = secrets.randbelow(2**31) if earlier is None else earlier
                if earlier is None:
                    self.discard_fits_from(0)
                    self._write(is_finished=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lease.close()

    def next_fit(self) -> tuple[int, Folder]:
        if self.run_again:
            raise self.run_again
        self._fits += 1
        return self._fits, self._folder.child(f"fit-{self._fits}")

    def is_new(self, variable: tf.Variable) -> bool:
        """True once for each."""
        is_new = id(variable) not in self._met
        self._met[id(variable)] = variable
        return is_new

    def discard_fits_from(self, first: int) -> None:
        """The newest goes first, so that whatever a crash leaves is a beginning of the run."""
        for number in sorted((number for number in self._fit_numbers() if number >= first), reverse=True):
            fit = self._folder.child(f"fit-{number}")
            for name in reversed(fit.names()):
                self.discard(fit.child(name))
            fit.discard_if_empty()

    def discard(self, record: Folder) -> None:
        files.remove(record)
        if record.has(manifest.NAME):
            raise CheckpointError(f"{record.shown} is out of date, and cannot be deleted.")

    def finish(self) -> None:
        with self.writing():
            self._write(is_finished=True)
            self.discard_fits_from(0)

    @contextlib.contextmanager
    def storage(self) -> Iterator[None]:
        try:
            yield
        except STORAGE_ERRORS as error:
            raise CheckpointError(f"{self._folder.shown} cannot be used for checkpoints: {error}") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self.storage():
            self._lease.check()
            yield

    def _fit_numbers(self) -> list[int]:
        return [int(found[1]) for found in map(_FIT.fullmatch, self._folder.names()) if found]

    def _earlier_seed(self) -> int | None:
        """If there is a run to go on with."""
        shown = self._folder.shown
        if not self._folder.has(_NAME):
            if self._fit_numbers():
                raise CheckpointError(f"{shown} has folders named as ours, but no {_NAME}. Choose another.")
            return None
        try:
            run = json.loads(self._folder.read(_NAME))
            kind, command, seed = (run["format"], run["version"]), run["command"], int(run["seed"])
            is_finished = run["is_finished"]
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"The {_NAME} in {shown} is damaged, or not ours. Choose another folder.") from None
        if kind != (_FORMAT, _VERSION):
            raise CheckpointError(f"The {_NAME} in {shown} has a format that this version does not know: {kind}.")
        if is_finished or not self._fit_numbers():
            return None
        if command != self._command:
            raise CheckpointError(
                f"{shown} holds an unfinished run of another script, or of this one with other text or arguments. "
                "Run that as it was, choose another folder, or delete this one."
            )
        logger.warning("Going on with the run in %s.", shown)
        return seed

    def _write(self, is_finished: bool) -> None:
        run = {"format": _FORMAT, "version": _VERSION, "command": self._command, "seed": self.seed}
        self._folder.replace(_NAME, json.dumps({**run, "is_finished": is_finished}).encode())


@contextlib.contextmanager
def in_use(place: str, command: str) -> Iterator[None]:
    """For the length of a script. What it leaves unseeded must come out the same when it is run again."""
    with contextlib.closing(Directory(place, command)) as directory:
        random.seed(directory.seed)
        np.random.seed(directory.seed)
        _open.append(directory)
        has_ended_well = False
        try:
            with imports.after_tensorflow(functools.partial(_seed_tensorflow, directory.seed)):
                yield
            has_ended_well = True
        except SystemExit as end:
            has_ended_well = not end.code
            raise
        finally:
            _open.remove(directory)
            if directory.run_again:
                raise directory.run_again from None
            if has_ended_well and not directory.is_cut_short:
                directory.finish()


def _seed_tensorflow(seed: int) -> None:
    import tensorflow as tf

    tf.random.set_seed(seed)


def current() -> Directory | None:
    """Other threads' calls come in no fixed order, so they are not recorded."""
    return _open[-1] if _open and threading.current_thread() is threading.main_thread() else None

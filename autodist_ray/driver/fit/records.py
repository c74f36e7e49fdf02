"""What a fit leaves behind: its history as JSON Lines, and the checkpoints worth keeping."""

from __future__ import annotations

import datetime
import json
import math
import posixpath
import re
import uuid
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from ray.train import Checkpoint, CheckpointConfig, Result

from autodist_ray.checkpoint import files
from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder, Place
from autodist_ray.common import checks
from autodist_ray.common.log import logger
from autodist_ray.compat import registry
from autodist_ray.driver.state import checkpoints
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import CheckpointError, ConfigError, TrainingError

registry.require("ray.train")
HISTORY_FILE = "result.json"


class Record:
    def __init__(
        self,
        supervisor: Supervisor,
        storage_path: Place | None,
        name: str | None,
        frequency: int | None,
        config: CheckpointConfig | None,
    ) -> None:
        self._is_named = name is not None
        if config is not None and not hasattr(config, "checkpoint_score_attribute"):
            raise ConfigError(f"checkpoint_config must be a ray.train.CheckpointConfig, not {checks.brief(config)}.")
        if name is not None and (not isinstance(name, str) or not _is_inside(name)):
            raise ConfigError(f"name must be the name of a folder inside storage_path, not {checks.brief(name)}.")
        if frequency is None:
            frequency = int(storage_path is not None or config is not None)
        self._frequency = checks.whole_number("checkpoint_frequency", frequency, 0)
        self.has_place = bool(frequency) or storage_path is not None or name is not None
        """Whether the user would look for a checkpoint of a fit that did not return."""
        self._supervisor, self._config = supervisor, config or CheckpointConfig()
        name = name or f"TFTrainer_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:6]}"
        self.folder = Folder.at("~/ray_results" if storage_path is None else storage_path).child(name.strip("/"))
        self.history: list[dict[str, Any]] = []
        self.epoch_steps = 0
        """Those that the checkpoint to resume from had taken in its epoch."""
        self._kept: list[tuple[Folder, dict[str, Any]]] = []
        self._within_epoch: Folder | None = None
        """The latest checkpoint, if it was written inside an epoch. The next one replaces it."""
        self._unfinished: tuple[checkpoints.Saved, Callable[[Folder], None]] | None = None

    @property
    def epochs_done(self) -> int:
        return self.history[-1].get("epoch", len(self.history)) if self.history else 0

    def begin(self, resume_from: Place | None) -> None:
        """Raises, with nothing changed, if the folder holds a run that this one does not continue."""
        is_auto = isinstance(resume_from, str) and resume_from == "auto"
        if is_auto and not self._is_named:
            raise ConfigError("resume_from_checkpoint='auto' needs the run's name, to find its folder again.")
        if is_auto:
            resume_from = self.folder if files.has_any(self.folder) else None
        reader = None if resume_from is None else files.Reader(resume_from)
        earlier_rows = self._lines_written()
        resumed_rows = _lines(reader.header.history).splitlines() if reader else []
        is_own = reader is not None and posixpath.dirname(reader.folder.path) == self.folder.path
        continues = is_own or (resumed_rows and all(a == b for a, b in zip(earlier_rows, resumed_rows)))
        if earlier_rows and not continues and not is_auto:
            raise ConfigError(
                f"{self.folder.shown} holds an earlier run. Choose another name, or go on with that run by passing "
                "its folder as resume_from_checkpoint."
            )
        self._write(None)
        if reader is None:
            return
        checkpoints.restore(self._supervisor, reader)
        self.history = [dict(row) for row in reader.header.history]
        self.epoch_steps = reader.header.epoch_steps
        self._within_epoch = reader.folder if is_own and self.epoch_steps else None
        # Earlier checkpoints in this run's folder go on competing for being kept.
        earlier = [(self.folder.child(f"{files.DEFAULT_PREFIX}-{row['step']}"), row) for row in self.history]
        self._kept = [(folder, row) for folder, row in earlier if folder.has()]

    def note(self, row: Mapping[str, ArrayLike]) -> None:
        self.history.append({name: np.asarray(value).tolist() for name, value in row.items()})
        self._write(_lines(self.history))

    def add(self, row: Mapping[str, Any]) -> None:
        """`note`, and save if that is due."""
        self.note(row)
        if self._frequency and len(self.history) % self._frequency == 0:
            self._save()

    def save_within_epoch(self, steps: int) -> None:
        def note(folder: Folder) -> None:
            self._drop_within_epoch(folder)
            self._within_epoch = folder

        self._begin_save(note, steps, may_go_on=True)

    def finish(self, weights_changed: bool) -> None:
        self.wait()
        is_saved = self._kept and self._kept[-1][1].get("step") == self._supervisor.step_count
        if weights_changed or not is_saved:
            self._save(may_go_on=False)

    def wait(self) -> None:
        """For a save that is being written. No older checkpoint goes until it is whole."""
        if self._unfinished:
            (saved, note), self._unfinished = self._unfinished, None
            try:
                if saved.writing:
                    saved.writing.result()
            except TrainingError as error:
                logger.warning("The checkpoint %s was not written. %s", saved.folder.shown, error)
            else:
                note(saved.folder)

    def result(self) -> Result:
        kept = [(Checkpoint(folder.path, folder.filesystem), row) for folder, row in self._kept]
        return Result(
            metrics=self.history[-1] if self.history else {},
            checkpoint=kept[-1][0],
            error=None,
            path=self.folder.located,
            metrics_dataframe=pd.DataFrame(self.history),
            best_checkpoints=kept,
            _storage_filesystem=self.folder.filesystem,
        )

    def _drop_within_epoch(self, newer: Folder) -> None:
        if self._within_epoch and self._within_epoch.path != newer.path:
            files.remove(self._within_epoch)
        self._within_epoch = None

    def _begin_save(self, note: Callable[[Folder], None], epoch_steps: int, may_go_on: bool) -> None:
        self.wait()
        place = self.folder, files.DEFAULT_PREFIX
        saved = checkpoints.save(self._supervisor, *place, self.history, epoch_steps=epoch_steps, may_go_on=may_go_on)
        self._unfinished = saved, note
        if not saved.writing:
            self.wait()

    def _save(self, may_go_on: bool = True) -> None:
        row = self.history[-1] if self.history else {}
        self._begin_save(lambda folder: self._note(folder, row), 0, may_go_on)

    def _note(self, folder: Folder, row: dict[str, Any]) -> None:
        self._drop_within_epoch(folder)
        self._kept = [entry for entry in self._kept if entry[0].path != folder.path] + [(folder, row)]
        metric, limit = self._config.checkpoint_score_attribute, self._config.num_to_keep
        if metric and row and metric not in row:
            raise ConfigError(
                f"checkpoint_score_attribute {metric!r} is not a metric. {checks.suggestion(metric, row)}"
            )
        ranked = sorted(self._kept, key=self._score) if metric else self._kept
        # The last always stays, to resume from.
        worst = [old for old, _ in ranked[:-limit] if old is not folder] if limit else []
        self._kept = [entry for entry in self._kept if entry[0] not in worst]
        for old in worst:
            files.remove(old)

    def _score(self, entry: tuple[Folder, Mapping[str, Any]]) -> float:
        value = entry[1].get(self._config.checkpoint_score_attribute, math.nan)
        return -math.inf if math.isnan(value) else value if self._config.checkpoint_score_order == "max" else -value

    def _lines_written(self) -> list[str]:
        try:
            has_history = self.folder.has() and self.folder.has(HISTORY_FILE)
            return self.folder.read(HISTORY_FILE).decode(errors="replace").splitlines() if has_history else []
        except STORAGE_ERRORS as error:
            raise CheckpointError(f"{self.folder.shown} cannot be written: {error}") from None

    def _write(self, history: str | None) -> None:
        try:
            self.folder.create()
            if history is not None:
                self.folder.replace(HISTORY_FILE, history.encode())
        except STORAGE_ERRORS as error:
            raise CheckpointError(f"{self.folder.shown} cannot be written: {error}") from None


def _is_inside(name: str) -> bool:
    steps = re.split(r"[/\\]", name.strip("/"))
    return "\0" not in name and ".." not in steps and any(step not in ("", ".") for step in steps)


def _lines(history: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(_as_json(row)) + "\n" for row in history)


def _as_json(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}

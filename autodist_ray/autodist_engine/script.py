"""An unedited script: how it is laid out and run on a host, and how the driver learns its resource file."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from autodist_ray.errors import AutodistRayError


class Script(NamedTuple):
    path: str
    arguments: Sequence[str]
    folder: str
    """The driver's working folder."""
    files: Mapping[str, bytes]
    """The script and its resource file, by absolute path."""


class ScriptError(AutodistRayError):
    """A script ended with an exit status other than 0."""

    status = 1


def exit_with(status: int, message: str) -> ScriptError:
    error = ScriptError(message)
    error.status = status
    return error


def run(script: Script) -> None:
    """In place if this host has the same files; else in a scratch folder that mirrors the driver's paths."""
    is_here = all(os.path.isfile(path) and Path(path).read_bytes() == data for path, data in script.files.items())
    root = "" if is_here and os.path.isdir(script.folder) else tempfile.mkdtemp(prefix="autodist_ray-")
    for path, data in script.files.items() if root else ():
        Path(root + path).parent.mkdir(parents=True, exist_ok=True)
        Path(root + path).write_bytes(data)
    os.makedirs(root + script.folder, exist_ok=True)
    os.chdir(root + script.folder)
    try:
        _execute(root + script.path, [root + word if word in script.files else word for word in script.arguments])
    except SystemExit as stop:
        if not isinstance(stop.code, (int, type(None))):
            print(stop.code, file=sys.stderr)
        if stop.code:
            status = stop.code if isinstance(stop.code, int) else 1
            raise exit_with(status, f"the script exited with status {status}.") from None
    except AutodistRayError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise exit_with(1, f"the script raised {type(error).__name__}.") from None
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _execute(path: str, arguments: Sequence[str]) -> None:
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


class Output:
    """Takes over this process's stdout and stderr, TensorFlow's own lines included."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp()
        self._reader = open(name, "rb")  # noqa: SIM115
        os.unlink(name)
        for number in (1, 2):
            os.dup2(descriptor, number)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))

    def new_lines(self) -> list[str]:
        return self._reader.read().decode(errors="replace").splitlines(keepends=True)


def find_resource_file(path: str, arguments: Sequence[str]) -> str:
    """Run the script here up to its `AutoDist(...)`, as under SSH, where it also starts on one machine."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        command = [sys.executable, "-c", f"from {__name__} import _probe; _probe()", str(answer), path, *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        if answer.exists():
            return answer.read_text()
    print(done.stdout, end="")
    raise exit_with(done.returncode, f"{path} ended before it made an AutoDist, so nothing ran on the hosts.")


def _probe() -> None:
    _, answer, path, *arguments = sys.argv
    from autodist_ray.autodist_engine import internals

    def report(self: Any, resource_spec_file: Any, strategy_builder: Any = None) -> None:
        Path(answer).write_text(os.path.abspath(resource_spec_file))
        os._exit(0)

    internals.replace_constructor(report)
    _execute(path, arguments)

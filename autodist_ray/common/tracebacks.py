"""Cuts an error's text down to what its reader wrote."""

from __future__ import annotations

import functools
import re
import site
import sysconfig
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A frame, with its line of source and the marks under that.
_FRAME = re.compile(r'^( *)File "(?P<file>[^"\n]+)", line \d+.*\n(?:\1  +(?!File ").*\n){0,3}\n*', re.MULTILINE)
_NOISE = re.compile(r"^(Traceback \(most recent call last\):|Graph execution error:)?[ \t]*\n", re.MULTILINE)


@functools.lru_cache(maxsize=None)
def is_users(filename: str) -> bool:
    """Whether a file is the user's own, and not part of something that hosts have installed."""
    path = Path(filename).resolve()
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return False
    paths = sysconfig.get_paths()
    installed = [str(_PACKAGE), paths["stdlib"], paths["platstdlib"], paths["purelib"], site.getusersitepackages()]
    return not any(Path(root).resolve() in (path, *path.parents) for root in installed)


def message(error: BaseException) -> str:
    """Its type and its message, without the libraries' frames."""
    return _without_libraries(f"{type(error).__name__}: {error}\n").rstrip()


def summary(error: BaseException) -> str:
    """Its type, its message and the user's frames. With no such frame anywhere, the last few of the libraries."""
    text = message(error) + "\n"
    frames = traceback.format_tb(error.__traceback__)
    own = _without_libraries("".join(frames))
    if not own and not _FRAME.search(text):
        own = "".join(frames[-3:])
    cause = "" if error.__cause__ is None else f"Caused by {summary(error.__cause__)}"
    return f"{text}{own}{cause}".rstrip()


def _without_libraries(text: str) -> str:
    def kept(frame: re.Match[str]) -> str:
        is_made = frame["file"].startswith("<frozen") or "__autograph_generated" in frame["file"]
        return frame[0] if is_users(frame["file"]) and not is_made else ""

    return _NOISE.sub("", _FRAME.sub(kept, text))

"""Checks of the values and files that users give."""

from __future__ import annotations

import difflib
import json
import math
import numbers
import os
from typing import Iterable, Sequence

from autodist_ray.errors import ConfigError


def whole_number(name: str, value: object, minimum: int, maximum: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {brief(value)}.")
    if int(value) > maximum:
        raise ConfigError(f"{name} must be at most {maximum}, not {brief(value)}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"{name} must be a number above 0, not {brief(value)}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {brief(value)}.")
    return value


def function(name: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(f"{name} must be a function, not {brief(value)}. Pass it without calling it.")


def known_keys(where: str, given: Iterable[object], known: Iterable[str]) -> None:
    choices = list(known)
    for key in given:
        if key not in choices:
            raise ConfigError(f"{where}: unknown key {brief(key)}. {suggestion(str(key), choices)}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    options = list(choices)
    close = difflib.get_close_matches(word[:200], options[:5000], n=1)
    shown = ", ".join(options[:20]) + (", ..." if len(options) > 20 else "")
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choose from: {shown}."


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def read_file(path: str | os.PathLike[str], limit: int, error: type[Exception]) -> bytes:
    if not isinstance(path, (str, os.PathLike)):
        raise error(f"Expected the path of a file, not {brief(path)}.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as cause:
        raise error(f"{path}: cannot be read: {getattr(cause, 'strerror', cause)}.") from None
    if len(data) > limit:
        raise error(f"{path}: larger than the limit of {limit >> 20} MiB.")
    return data


def decode_text(data: bytes) -> str | None:
    """The text that an editor saved as `data`, or None if it is not text."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

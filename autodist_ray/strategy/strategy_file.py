"""Decodes a strategy from protobuf's binary or text form."""

from __future__ import annotations

import re

from google.protobuf import message as protobuf_message
from google.protobuf import text_format

from autodist_ray.common import checks
from autodist_ray.errors import StrategyError
from autodist_ray.strategy import strategy_pb2 as pb

MAX_BYTES = 256 << 20
MAX_TEXT_BYTES = 32 << 20
MAX_DEPTH = 20

_MESSAGES = (pb.Strategy, pb.GraphConfig, pb.Node, pb.PSSynchronizer, pb.AllReduceSynchronizer)
_FIELDS = {field.name: field for kind in _MESSAGES for field in kind.DESCRIPTOR.fields}
_ENUM_VALUES = [*pb.AllReduceSynchronizer.Spec.keys(), *pb.AllReduceSynchronizer.Compressor.keys()]
_SPELLING = {word.lower(): word for word in (*_FIELDS, *_ENUM_VALUES, "true", "false")}
_TOKEN = re.compile(r"""\#[^\n]*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|[A-Za-z_]\w*|[{}<>]""")


def decode(data: bytes) -> pb.Strategy:
    if len(data) > MAX_BYTES:
        raise StrategyError(f"larger than the limit of {MAX_BYTES >> 20} MiB.")
    text = checks.decode_text(data)
    # The tags of the binary form include control characters, which no text has.
    is_text = text is not None and not re.search(r"[\x00-\x08\x0e-\x1f]", text)
    if is_text:
        try:
            return _from_text(text or "")
        except StrategyError as error:
            try:  # A binary message with replicas and no variables can pass for text.
                return _from_binary(data)
            except StrategyError:
                raise error from None
    return _from_binary(data)


def _from_binary(data: bytes) -> pb.Strategy:
    try:
        return _not_empty(pb.Strategy.FromString(data))
    except (protobuf_message.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StrategyError(
            f"not a strategy, or cut short ({error}). A binary strategy does not survive a text editor."
        ) from None


def _from_text(text: str) -> pb.Strategy:
    if len(text) > MAX_TEXT_BYTES:
        raise StrategyError(f"larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for the text form.")
    respelt = _respell(text)
    try:
        return _not_empty(text_format.Parse(respelt, pb.Strategy()))
    except StrategyError:
        raise
    except (text_format.ParseError, ValueError, TypeError) as error:
        raise StrategyError(f"not a strategy: {str(error)[:300]}") from None


def _respell(text: str) -> str:
    """Correct the letter case of names, and take the quotes off values that are not strings."""
    depth, field = 0, None

    def correct(match: re.Match[str]) -> str:
        nonlocal depth, field
        token = match[0]
        if token in "{<}>":
            depth += 1 if token in "{<" else -1
            if depth > MAX_DEPTH:
                raise StrategyError(f"nested deeper than the limit of {MAX_DEPTH} levels.")
        elif token[0] in "\"'" and field is not None and field.type != field.TYPE_STRING:
            token = token.strip("\"' ")
        token = _SPELLING.get(token.lower(), token)
        field = _FIELDS.get(token, field)
        return token

    return _TOKEN.sub(correct, text)


def _not_empty(proto: pb.Strategy) -> pb.Strategy:
    if not proto.node_config and not proto.graph_config.replicas:
        raise StrategyError("not a strategy: it lists no variable and no replica.")
    return proto

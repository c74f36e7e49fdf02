"""Storage URIs as text: escaping what users type, and keeping their secrets out of errors and logs."""

from __future__ import annotations

import re
from urllib.parse import quote

from autodist_ray.errors import CheckpointError

# A secret as people paste it may hold any character, so it runs to the last @.
_PASSWORD = re.compile(r"(?<=://)([^/:@?]*):(.*)@", re.DOTALL)
_S3_SECRET = re.compile(r"^(s3://[^/:@?]*:)([^@]*)@")
_PARAMETER = re.compile(r"([?&][^=&?]*(?:secret|token|password|sig|key)[^=&?]*)=[^&]*", re.IGNORECASE)
_hidden: dict[tuple[str, str], tuple[str, str]] = {}


def escaped(uri: str) -> str:
    """Escapes that it has stay. Spaces, `#` and the like become part of the path, and a `/` part of S3's secret."""
    uri = _S3_SECRET.sub(lambda found: f"{found[1]}{quote(found[2], safe='%')}@", uri)
    return quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", uri), safe="%/:?@&=+,;$!*'()[]")


def child(uri: str, name: str) -> str:
    base, mark, query = uri.partition("?")
    return f"{base.rstrip('/')}/{quote(name, safe='/=+,')}{mark}{query}"


def without_secrets(uri: str) -> str:
    return _PARAMETER.sub(r"\1=***", _PASSWORD.sub(r"\1:***@", uri))


def handed_out(uri: str) -> str:
    """Without its secrets, which `with_secrets` puts back for as long as this process lives."""
    shown = without_secrets(uri)
    if shown != uri:
        _hidden[_around_path(shown)] = _around_path(uri)
    return shown


def with_secrets(uri: str) -> str:
    if uri != without_secrets(uri) or not re.search(r":\*\*\*@|=\*\*\*(&|$)", uri):
        return uri
    start, end = around = _around_path(uri)
    if around not in _hidden:
        raise CheckpointError(f"{uri} has *** in place of a secret that another program was given. Put it back.")
    return uri[len(start) : len(uri) - len(end)].join(_hidden[around])


def _around_path(uri: str) -> tuple[str, str]:
    """The scheme and authority, and the options."""
    start = re.match(r"[^/]*//(.*@)?[^/?]*", uri)
    assert start is not None
    return start[0], "".join(uri[start.end() :].partition("?")[1:])


def refusal(uri: str, error: Exception) -> str:
    """pyarrow's own words quote the URI, or parts of it."""
    shown = without_secrets(uri)
    cause = error if shown == uri else "check its scheme and options, and write an @ in a secret as %40."
    return f"{shown}: not a storage URI that pyarrow can open: {cause}"

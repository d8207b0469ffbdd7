"""Keep the credentials that a URL can hold out of messages and stored text."""

import re

_USER = re.compile(r"(?<=://)[^\s@/:]*:[^\s]*@|(?<=://)[^\s@/]+@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*")


def redact(text: str) -> str:
    """Return `text` without the user, password and query (signatures, tokens) of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))

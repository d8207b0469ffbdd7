"""The `history` line of an output, and text that is safe to store or print."""

import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

_USER = re.compile(r"(?<=://)[^\s/]*@|(?<=://)[^\s/:@]+:(?!\d+/)[^\s@]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")


def redact(text: str) -> str:
    """Remove the user, password and query string, where tokens and signatures go, from each URL in `text`."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def history_line(command: str | Sequence[str]) -> str:
    """A dated line for the `history` attribute, from a description or a command's arguments."""
    if isinstance(command, str):
        text = redact(command)
    else:
        words = [redact(word) for word in command]
        if len(words) > 40:  # a shell has expanded a glob
            words = [*words[:10], f"[{len(words) - 30} more]", *words[-20:]]
        text = shlex.join(words)
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}: {' '.join(text.splitlines())} (dmast {version('dmast')})"

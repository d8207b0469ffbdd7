"""The `history` line of an output."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from dmast.labels.redact import redact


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

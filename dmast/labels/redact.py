"""Keep the credentials that a URL can hold out of messages and stored text."""

import re

from dmast.errors import DmastError

_USER = re.compile(r"(?<=://)[^\s@/:]*:[^\s]*@|(?<=://)[^\s@/]+@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*")


def redact(text: str) -> str:
    """Return `text` without the user, password and query (signatures, tokens) of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def refuse_s3_keys(url: str) -> None:
    """S3 would take keys in a URL for part of the bucket's name, and quote them in its complaint."""
    if url.startswith(("s3://", "s3a://")) and redact(url) != url:
        raise DmastError(
            f"{redact(url)} has credentials in its URL; give them in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or in a profile"
        )

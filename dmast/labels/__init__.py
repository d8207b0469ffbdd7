"""CF decoding, finding time and space, aligning by label, and restoring metadata."""

from dmast.labels.cube import Cube
from dmast.labels.history import history_line
from dmast.labels.output import Flag, build_output, error_attrs
from dmast.labels.reading import Data, Source, read
from dmast.labels.redact import redact

__all__ = ["Cube", "Data", "Flag", "Source", "build_output", "error_attrs", "history_line", "read", "redact"]

"""CF decoding, finding time and space, aligning by label, and restoring metadata."""

"""The living store: layout, locking, publishing and model versions."""

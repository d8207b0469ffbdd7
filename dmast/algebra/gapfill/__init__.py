"""Filling one tile: baseline + scale × (low-rank part + correlated residual)."""

from dmast.algebra.gapfill.holdout import hold_out
from dmast.algebra.gapfill.selection import SAMPLE_VALUES, choose, largest_rank
from dmast.algebra.gapfill.terms import Block, Choices, Record, Settings
from dmast.algebra.gapfill.tile import (
    HALO_STEPS,
    WORK_BYTES_PER_VALUE,
    TileModel,
    complete,
    learn,
    model_bytes_per_cell,
)

__all__ = [
    "HALO_STEPS",
    "SAMPLE_VALUES",
    "WORK_BYTES_PER_VALUE",
    "Block",
    "Choices",
    "Record",
    "Settings",
    "TileModel",
    "choose",
    "complete",
    "hold_out",
    "largest_rank",
    "learn",
    "model_bytes_per_cell",
]

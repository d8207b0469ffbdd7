"""Filling one tile: baseline + scale × (low-rank part + correlated residual)."""

from dmast.algebra.gapfill.holdout import hold_out
from dmast.algebra.gapfill.selection import SAMPLE_VALUES, choose
from dmast.algebra.gapfill.terms import Block, Choices, Record, Settings
from dmast.algebra.gapfill.tile import (
    HALO_STEPS,
    MODEL_BYTES_PER_CELL,
    WORK_BYTES_PER_VALUE,
    TileModel,
    complete,
    learn,
)

__all__ = [
    "HALO_STEPS",
    "MODEL_BYTES_PER_CELL",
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
    "learn",
]

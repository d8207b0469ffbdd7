"""The values that pass between the numerics of a tile and their callers."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Block:
    """Consecutive steps of one tile, in the data's units, with NaN at gaps and on land."""

    values: np.ndarray  # (steps, variables, levels, ny, nx), or (steps, variables, levels, stations)
    days: np.ndarray  # increasing, from an origin that never changes
    positions: np.ndarray | None = None  # stations only: (stations, d) Cartesian coordinates


@dataclass(frozen=True)
class Record:
    """Facts about the whole record."""

    steps: int
    span: float  # days from the first step to the last
    spacing: float  # the median step, in days
    year: float | None  # days in the calendar's year; None if time is plain numbers
    limits: tuple[tuple[float, float], ...]  # (low, high) for each variable


@dataclass(frozen=True)
class Settings:
    """The user's overrides. What is None is chosen on held-out observations."""

    rank: int | None = None
    layout: str | None = None
    log: bool | None = None
    residual: bool | None = None
    together: bool | None = None
    forgetting: float = 1.0


@dataclass(frozen=True)
class Choices:
    """What `choose` settled on."""

    rank: int
    residual: bool

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Choices":
        return cls(**saved)

    def summary(self, variable: int) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "layout": "cells",
            "log": False,
            "residual": self.residual,
            "together": False,
            "cycles": [],
            "rmse": None,
        }

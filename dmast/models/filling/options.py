"""A Filler's settings, checked and in the units that its passes use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dmast.algebra.gapfill import Settings
from dmast.errors import DmastError
from dmast.labels.times import duration_days

Bounds = tuple[float | None, float | None]


@dataclass(frozen=True)
class Options:
    settings: Settings
    max_gap: float | None  # in days
    limits: dict[str, tuple[float, float]]  # of the variables for which the user has set them
    tile: int | None
    slab: int | None

    @classmethod
    def of(cls, given: Mapping[str, Any], names: Sequence[str]) -> "Options":
        """Check the constructor's keywords, for data with the variables `names`."""
        if given["layout"] not in (None, "cells", "modes"):
            raise DmastError(f"layout must be 'cells', 'modes' or None, not {given['layout']!r}")
        forgetting = given["forgetting"]
        if not (isinstance(forgetting, Real) and 0 < float(forgetting) <= 1):
            raise DmastError(f"forgetting must be above 0 and at most 1, not {forgetting!r}")
        log, residual, together = (_switch(given, name) for name in ("log", "residual", "together"))
        settings = Settings(
            _count(given, "rank", 0), given["layout"], log, residual, together, float(forgetting)
        )
        max_gap = None if given["max_gap"] is None else duration_days(given["max_gap"])
        if max_gap is not None and not max_gap > 0:
            raise DmastError(f"max_gap must be a positive length of time, not {given['max_gap']!r}")
        limits = _limits(given["limits"], names)
        return cls(settings, max_gap, limits, _count(given, "tile", 6), _count(given, "slab", 8))


def _count(given: Mapping[str, Any], name: str, least: int) -> int | None:
    value = given[name]
    if value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or value < least):
        raise DmastError(f"{name} must be a whole number of at least {least}, or None, not {value!r}")
    return None if value is None else int(value)


def _switch(given: Mapping[str, Any], name: str) -> bool | None:
    value = given[name]
    if value is not None and not isinstance(value, bool | np.bool_):
        raise DmastError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def _limits(limits: Any, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    if limits is None:
        return {}
    by_name = limits if isinstance(limits, Mapping) else dict.fromkeys(names, limits)
    if unknown := set(by_name) - set(names):
        raise DmastError(
            f"limits names {', '.join(map(str, unknown))}, but the fields are {', '.join(names)}"
        )
    return {name: _bounds(pair) for name, pair in by_name.items()}


def _bounds(pair: Any) -> tuple[float, float]:
    try:
        low, high = pair
        bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        bounds = math.nan, math.nan
    if not bounds[0] <= bounds[1]:
        raise DmastError(f"limits must be (low, high) with low ≤ high, and None for no limit, not {pair!r}")
    return bounds

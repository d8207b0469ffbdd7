"""Checks of the settings that `ALTO`, `Forecaster` and `Ensemble` share."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from dmast.algebra.predict.selection import Settings
from dmast.errors import DmastError


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise DmastError(f"{name} must be a whole number from {least} up, not {value!r}")


def check_settings(ridge: Any, smoothing: Any, forgetting: Any) -> None:
    for name, value in (("ridge", ridge), ("smoothing", smoothing)):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise DmastError(f"{name} must be a number from 0 up, not {value!r}")
    if not (isinstance(forgetting, Real) and 0 < float(forgetting) <= 1):
        raise DmastError(f"forgetting must be above 0 and at most 1, not {forgetting!r}")


def checked_settings(rank: Any, ridge: Any, smoothing: Any, forgetting: Any) -> Settings:
    if rank is not None:
        check_count("rank", rank, 0)
    check_settings(ridge, smoothing, forgetting)
    return Settings(rank, ridge, smoothing, forgetting)


def lasting(reading: dict[str, Any]) -> dict[str, Any]:
    """The reading options that also hold for later input."""
    return {key: value for key, value in reading.items() if key in ("time", "space", "missing")}


def check_similarity(similarity: Any, places: int) -> np.ndarray:
    matrix = np.asarray(similarity)
    if matrix.shape != (places, places) or matrix.dtype.kind not in "biuf":
        raise DmastError(
            f"similarity must be {places} × {places} numbers, a row and a column for each place, "
            f"not {matrix.dtype} of shape {matrix.shape}"
        )
    if bad := np.count_nonzero(~(np.isfinite(matrix) & (matrix >= 0))):
        raise DmastError(f"{bad} similarities are negative or missing; put 0 where two places are not linked")
    return matrix.astype(np.float64)

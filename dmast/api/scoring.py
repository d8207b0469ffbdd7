"""Errors on hidden values, of a fill and of two simple baselines."""

import numpy as np
import xarray as xr

ESTIMATORS = ("dmast", "climatology", "interpolation")
INTERVAL = 1.96  # errors on either side that should hold 95% of the truth
_SEASONS = 12
_PIECE_VALUES = 2**18


def tally(
    truth: np.ndarray,
    hidden: np.ndarray,
    estimate: np.ndarray,
    error: np.ndarray,
    days: np.ndarray,
    year: float | None,
) -> np.ndarray:
    """For each estimator: the count, and sums of the miss, its size, its square, and of hits of the interval.

    Arrays have steps first. Tallies of several samples add up, and `scores` turns their sum into means.
    """
    arrays = [array.reshape(len(days), -1) for array in (truth, hidden, estimate, error)]
    pieces = zip(*(np.array_split(a, truth.size // _PIECE_VALUES + 1, axis=1) for a in arrays), strict=True)
    return np.sum([_tally(piece, days, year) for piece in pieces], axis=0)


def _tally(piece: tuple[np.ndarray, ...], days: np.ndarray, year: float | None) -> np.ndarray:
    truth, hidden, estimate, error = piece
    visible = np.where(hidden, np.nan, truth)
    at = np.nonzero(hidden & np.isfinite(estimate) & np.isfinite(visible).any(axis=0))
    guesses = (estimate[at], _climatology(visible, days, year, *at), _interpolation(visible, days, *at))
    misses = np.array(guesses, np.float64) - truth[at]
    hits = [np.sum(np.abs(misses[0]) <= INTERVAL * error[at]), np.nan, np.nan]
    counts = [len(at[0])] * len(ESTIMATORS)
    return np.array([counts, misses.sum(1), np.abs(misses).sum(1), np.square(misses).sum(1), hits]).T


def scores(tallies: dict[str, np.ndarray], units: dict[str, str]) -> xr.Dataset:
    """RMSE, MAE, bias and coverage for each variable and estimator."""
    count, *sums = np.moveaxis(np.array(list(tallies.values())), -1, 0)
    bias, mae, square, coverage = (total / count for total in sums)
    dims = ("variable", "estimator")
    return xr.Dataset(
        {
            "rmse": (dims, np.sqrt(square), {"long_name": "root mean square error"}),
            "mae": (dims, mae, {"long_name": "mean absolute error"}),
            "bias": (dims, bias, {"long_name": "mean of estimate minus observation"}),
            "coverage": (dims, coverage, {"long_name": "share within 1.96 stated errors"}),
            "hidden": ("variable", count[:, 0].astype(int), {"long_name": "observations scored"}),
        },
        {
            "variable": list(tallies),
            "estimator": list(ESTIMATORS),
            "units": ("variable", [units[n] for n in tallies]),
        },
    )


def score_rows(scored: xr.Dataset, name: str) -> list[list[str]]:
    """One variable's scores as the text of a table, its heading first."""
    rows = [["", "RMSE", "MAE", "bias", "within ±1.96 errors"]]
    for estimator in ESTIMATORS:
        own = scored.sel(variable=name, estimator=estimator)
        share = "" if np.isnan(own.coverage) else f"{own.coverage.item():.1%}"
        rows.append(
            [estimator, f"{own.rmse.item():#.3g}", f"{own.mae.item():#.3g}", f"{own.bias.item():+.2g}", share]
        )
    return rows


def _climatology(
    visible: np.ndarray, days: np.ndarray, year: float | None, step: np.ndarray, cell: np.ndarray
) -> np.ndarray:
    """Each cell's mean for that twelfth of the year, or its overall mean in a record of a year or less."""
    guess = _means(visible)[cell]
    if year is not None and days[-1] - days[0] > year:
        # The shift keeps dates on the first of a month, and in its middle, clear of the bins' edges.
        season = ((days / year * _SEASONS + 0.25) % _SEASONS).astype(int)
        seasonal = np.array([_means(visible[season == index]) for index in range(_SEASONS)])[
            season[step], cell
        ]
        guess = np.where(np.isnan(seasonal), guess, seasonal)
    return guess


def _means(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0, dtype=np.float64) / np.isfinite(values).sum(axis=0)


def _interpolation(visible: np.ndarray, days: np.ndarray, step: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Linear in true time between each cell's observations, and the nearest one beyond them."""
    steps, seen = len(days), np.isfinite(visible)
    index = np.arange(steps, dtype=np.int32)[:, None]
    before = np.maximum.accumulate(np.where(seen, index, -1), axis=0)[step, cell]
    after = np.minimum.accumulate(np.where(seen, index, steps)[::-1], axis=0)[::-1][step, cell]
    before, after = np.where(before < 0, after, before), np.where(after == steps, before, after)
    span = days[after] - days[before]
    weight = np.divide(days[step] - days[before], span, out=np.zeros(len(span)), where=span > 0)
    return visible[before, cell] * (1 - weight) + visible[after, cell] * weight

"""What `Forecaster` and `Ensemble` tell of themselves: their choices, their scores, and their output."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from dmast.algebra.predict.cycles import Terms
from dmast.algebra.predict.model import Design
from dmast.algebra.predict.scores import Scores
from dmast.models.predicting.panel import Panel


def choices_of(panel: Panel, design: Design, terms: Terms) -> dict[str, dict[str, Any]]:
    """For each field, in plain values. The rank is that of W's responses, and 0 if ALTO did not help."""
    shared = {
        "rank": int(design.ranks[1]),
        "patterns": int(design.patterns),
        "ridge": float(design.ridge),
        "smoothing": float(design.smoothing),
    }
    return {name: {"cycles": terms.describe(at)} | shared for name, at in panel.places().items()}


def rmse_of(panel: Panel, seen: np.ndarray, scores: Scores, baseline: str) -> xr.DataArray:
    """Each field's RMSE by estimator and lead."""
    errors, dims = scores.squared.swapaxes(0, 1), ("level", "estimator", "lead")
    fields = [
        xr.DataArray(errors[at], dims=dims)
        .weighted(xr.DataArray(seen[at].sum(axis=1), dims="level"))
        .mean("level")
        for at in panel.places().values()
    ]
    rmse = xr.concat(fields, "variable") ** 0.5
    return rmse.assign_coords(variable=panel.names, estimator=["dmast", baseline, "climatology"])


def scores_of(rmse: Sequence[xr.DataArray]) -> xr.Dataset:
    """The RMSE of dmast and the baselines, and dmast's skill against each: the share of its RMSE removed."""
    joined = xr.concat(rmse, "variable")
    return xr.Dataset(
        {"rmse": joined, "skill": 1 - joined.sel(estimator="dmast", drop=True) / joined.where(joined > 0)}
    )


def merged(parts: Sequence[xr.Dataset], choices: Mapping[str, Mapping[str, Any]]) -> xr.Dataset:
    """The results of all panels as one, with each field's choices among its attributes."""
    result = parts[0] if len(parts) == 1 else xr.merge(parts, join="outer", compat="override")
    for name, chosen in choices.items():
        plain = {
            key: " ".join(value) or "none" if isinstance(value, list) else value
            for key, value in chosen.items()
        }
        result.variables[name].attrs.update({f"dmast_{key}": value for key, value in plain.items()})
    return result

"""Small smooth fields under clouds, for the tests of filling."""

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter

#: Fixed choices, for tests that are not about the model.
FIXED = {"rank": 2, "layout": "cells", "log": False, "residual": False, "together": False}
KRIGED = FIXED | {"residual": True}


def smooth(shape, widths, seed, wraps=False):
    modes = ["reflect"] * (len(shape) - 1) + ["wrap" if wraps else "reflect"]
    field = gaussian_filter(np.random.default_rng(seed).standard_normal(shape), widths, mode=modes)
    return field / field.std()


def weather(steps=40, ny=12, nx=16, globe=False, seed=0):
    shape = steps, ny, nx
    modes = np.sin(np.arange(steps) / 6)[:, None, None] * smooth(shape[1:], 5, seed + 1, globe)
    values = 15 + modes + smooth(shape, (2, 3, 3), seed, globe) + 0.03 * smooth(shape, 0, seed + 2)
    coords = {
        "time": xr.date_range("2020-01-01", periods=steps),
        "lat": ("lat", -20.0 + np.arange(ny) / 2, {"units": "degrees_north"}),
        "lon": ("lon", np.arange(nx) * (360 / nx if globe else 0.5), {"units": "degrees_east"}),
    }
    return xr.DataArray(values.astype(np.float32), coords, name="sst", attrs={"units": "degC"})


def clouded(field, share=0.3, seed=7):
    clouds = smooth(field.shape, [0] * (field.ndim - 2) + [1.5 * (field.ndim > 2), 1.5], seed, wraps=True)
    return field.where(clouds > np.quantile(clouds, share))


def network(steps=60, stations=40, seed=0):
    """Stations in no order, whose values vary smoothly with their positions."""
    grid = weather(steps, 30, 30, seed=seed)
    cells = np.random.default_rng(seed).permutation(900)[:stations]
    picked = grid.isel(
        lat=xr.DataArray(cells // 30, dims="station"), lon=xr.DataArray(cells % 30, dims="station")
    )
    return picked.assign_coords(station=[f"s{cell}" for cell in cells])


def rmse(filled, truth, gappy):
    errors = (filled - truth).transpose(*gappy.dims).values[gappy.isnull().values & truth.notnull().values]
    return float(np.sqrt(np.mean(errors.astype(float) ** 2)))

"""Small fields and checks that the tests of the store share."""

import os

import numpy as np
import pandas as pd
import xarray as xr

import dmast
from dmast.labels import Flag

#: Fixed choices, which spare the tests the search for a model.
QUICK = {"rank": 2, "layout": "cells", "log": False, "residual": True, "together": False}


def truth(steps=60, ny=6, nx=8, freq="D"):
    t, y, x = np.ogrid[:steps, :ny, :nx]
    noise = np.random.default_rng(0).normal(0, 0.02, (steps, ny, nx))
    values = 290 + 2 * np.sin(t / 5) * np.cos(y / 3) + np.cos(t / 3 + x / 4) + noise
    coords = {
        "time": pd.date_range("2020-01-01", periods=steps, freq=freq),
        "lat": ("lat", -88.75 + 2.5 * np.arange(ny), {"units": "degrees_north"}),
        "lon": ("lon", 170 + 2.5 * np.arange(nx), {"units": "degrees_east"}),
    }
    return xr.DataArray(values.astype("f4"), coords, ("time", "lat", "lon"), "sst", {"units": "K"})


def cloudy(*shape, **options):
    field = truth(*shape, **options)
    return field.where(np.random.default_rng(1).random(field.shape) > 0.3)


def make_store(path, data, **options):
    dmast.fill(data, to=path, **QUICK | options)
    return path


def contents(path):
    with xr.open_zarr(path, chunks=None) as result:
        return result.load()


def observations(result, name="sst"):
    return result[name].where(result[f"{name}_flag"] == Flag.OBSERVED)


def assert_holds(result, data):
    """The store has exactly these labels and observations, and no gap without a reason."""
    xr.testing.assert_equal(observations(result, data.name), data)
    flag = result[f"{data.name}_flag"]
    assert (flag != Flag.NOT_PROCESSED).all()
    blank = flag.isin([Flag.OUTSIDE, Flag.LONG_GAP, Flag.NOT_YET_JOINED])
    np.testing.assert_array_equal(result[data.name].isnull(), blank)


def files(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def tiles(path):
    """The bytes of what the model has learned."""
    found = files(path / "dmast_model" / "tiles")
    assert len(found) > 1
    return found


def assert_tidy(path):
    """No scratch beside the store or in it, and one model."""
    hidden = [name for name in os.listdir(path.parent) if name.startswith(".")] + list(path.rglob(".*"))
    assert not hidden + list(path.rglob("*.partial"))
    assert len(list((path / "dmast_model").glob("arrays-*"))) == 1

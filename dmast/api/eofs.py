"""`eofs`: the leading patterns of a field and their time series, for a field of any size."""

from math import prod
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from dmast.blocks.budget import Memory
from dmast.errors import DmastError
from dmast.labels import Cube, Source, read
from dmast.models.mast import MAST

_SPARE_MODES = 4  # fitted and dropped, since the last modes of a fit are the slowest to settle


def eofs(source: Source, modes: int = 4, *, memory: Memory = None, **reading: Any) -> xr.Dataset:
    """Empirical orthogonal functions of one field, such as a filled store, about each cell's mean.

    The field is `mean + (series * pattern).sum("mode")` plus what the modes leave. Each `pattern` has unit
    length, `series` is in the data's units and has the length `singular_value`, and `explained` is the mode's
    share of the variance. Cells are not weighted by area. `reading` are the reading options of `fill`.

    The time × cell matrix is factored block by block by `MAST`, so only the factors need to fit in memory.
    """
    data = read(source, **reading)
    if len(data.fields) != 1:
        raise DmastError(f"EOFs are of one field; choose among {', '.join(data.fields)} with variables=")
    if modes < 1:
        raise DmastError(f"modes must be 1 or more, not {modes}")
    (cube,), (name,) = data.cubes, data.fields
    matrix, cells = _matrix(cube)
    counts = np.isfinite(matrix).sum(axis=0)
    mean = np.nansum(matrix, axis=0, dtype=np.float64) / np.maximum(counts, 1)
    squares = np.nansum(np.square(matrix - mean))
    counts, mean, squares = dask.compute(counts, mean, squares)
    if squares == 0:
        raise DmastError(f"{name} does not vary in time, so it has no EOFs")
    anomaly = np.where(counts > 0, matrix - mean.astype(matrix.dtype), 0)
    limit = min(len(data.days) - 1, int(np.count_nonzero(counts)))
    model = MAST(rank=min(modes + _SPARE_MODES, limit), penalty=0, memory=memory).fit(anomaly)
    series, singular, patterns = _orthogonalise(model.factors_, min(modes, limit))

    maps = np.empty((1 + len(singular), len(cells)))
    maps[:, cells] = np.where(counts > 0, np.vstack([mean, patterns.T]), np.nan)
    laid = cube.restore(maps.reshape(-1, *cube.shape[2:]))
    field = data.dataset[name]
    units = {key: field.attrs[key] for key in ("units",) if key in field.attrs}
    level = laid.isel({data.time: 0})
    pattern = laid.isel({data.time: slice(1, None)}).transpose(data.time, ...)
    return xr.Dataset(
        {
            "pattern": (("mode", *level.dims), pattern.data, {"long_name": f"EOF of {name}"}),
            "series": (
                (data.time, "mode"),
                series * singular,
                {"long_name": "amplitude of the EOF", **units},
            ),
            "singular_value": ("mode", singular, units),
            "explained": ("mode", singular**2 / squares, {"long_name": "share of the variance"}),
            "mean": (level.dims, level.data, {"long_name": f"mean of {name} over time", **units}),
        },
        {**field.coords, "mode": np.arange(1, len(singular) + 1)},
    )


def _matrix(cube: Cube) -> tuple[Any, np.ndarray]:
    """The field as (steps, cells), and the place of each column among the cells in C order."""
    steps, cells = cube.shape[0], np.arange(prod(cube.shape[1:]))
    if cube.backing == "memory":
        return cube.read().reshape(steps, -1), cells
    chunks = da.core.normalize_chunks("auto", cube.shape, "16MiB", cube.dtype, cube.chunks)
    field = cube.to_dask(tuple(max(lengths) for lengths in chunks))
    # Flattening each block by itself moves no data between blocks.
    places = da.from_array(cells.reshape(1, *cube.shape[1:]), (1, *field.chunks[1:]))
    return _flatten(field), _flatten(places).compute()[0]


def _flatten(array: da.Array) -> da.Array:
    columns = [array.blocks[(slice(None), *index)] for index in np.ndindex(array.numblocks[1:])]
    return da.concatenate([column.reshape(len(array), -1) for column in columns], axis=1)


def _orthogonalise(factors: list[np.ndarray], modes: int) -> tuple[np.ndarray, ...]:
    """The leading singular triplets of two factors' product, with patterns whose sums are positive."""
    (left, small_left), (right, small_right) = (np.linalg.qr(f.astype(np.float64)) for f in factors)
    u, singular, vt = np.linalg.svd(small_left @ small_right.T)
    series, patterns = left @ u[:, :modes], right @ vt[:modes].T
    signs = np.where(patterns.sum(axis=0) < 0, -1, 1)
    return series * signs, singular[:modes], patterns * signs

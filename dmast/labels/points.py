"""Bilinear interpolation from a grid of latitudes and longitudes to any points."""

import numpy as np
import xarray as xr

from dmast.labels.axes import find_axis
from dmast.labels.cube import Cube


def bilinear(
    dataset: xr.Dataset, cube: Cube, latitude: np.ndarray, longitude: np.ndarray
) -> tuple[dict[str, slice], np.ndarray, np.ndarray] | None:
    """The box of the grid that the points need, and the weights and flat positions in it of their corners.

    Both are (4, points). A point over half a cell outside the grid has no weight. The result is None if the
    cube's space is not a rectilinear grid of latitudes and longitudes.
    """
    names = [find_axis(dataset, kind, cube.space) for kind in ("latitude", "longitude")]
    if len(cube.space) != 2 or [name and dataset[name].dims for name in names] != [(d,) for d in cube.space]:
        return None
    north, east = (dataset[name].values.astype(np.float64) for name in names)
    if min(len(north), len(east)) < 2:
        return None
    east = np.unwrap(east, period=360)
    west = east.min() if cube.periodic else (east.min() + east.max()) / 2 - 180
    rows, row_weights = _between(north, latitude, None)
    columns, column_weights = _between(east, (longitude - west) % 360 + west, 360 if cube.periodic else None)
    box = {dim: slice(at.min(), at.max() + 1) for dim, at in zip(cube.space, (rows, columns), strict=True)}
    index = (rows - rows.min())[:, None] * (np.ptp(columns) + 1) + (columns - columns.min())
    return box, (row_weights[:, None] * column_weights).reshape(4, -1), index.reshape(4, -1)


def _between(labels: np.ndarray, points: np.ndarray, period: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the labels on both sides of each point, and their weights."""
    order = np.argsort(labels)
    labels = labels[order]
    if period:
        order, labels = np.append(order, order[0]), np.append(labels, labels[0] + period)
    below = np.clip(np.searchsorted(labels, points) - 1, 0, len(labels) - 2)
    share = (points - labels[below]) / (labels[below + 1] - labels[below])
    inside = (share >= -0.5) & (share <= 1.5)
    share = np.clip(np.nan_to_num(share), 0, 1)
    return order[[below, below + 1]], np.array([1 - share, share]) * inside

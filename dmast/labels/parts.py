"""One input among several, and the check that they all describe the same cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.axes import find_axis
from dmast.labels.fields import bounds_of


class GridError(DmastError):
    """The inputs do not describe the same cells."""


@dataclass(frozen=True)
class Part:
    """One decoded input, and what to call it in a message."""

    dataset: xr.Dataset
    origin: str
    close: Callable[[], None] | None = None


def on_grid_of(first: Part, part: Part, time: str) -> Part:
    """Put an input's cells in the order of the first input's, or say how the two differ."""
    ours, theirs = first.dataset, part.dataset
    dims = [str(dim) for dim in ours.dims if dim in theirs.dims and dim != time]

    def refuse(name: str, expected: str, found: str) -> GridError:
        return GridError(
            f"{name} {expected} in {first.origin} but {found} in {part.origin}; "
            "inputs must share a grid (`dmast update` can grow one)"
        )

    for dim in dims:
        if ours.sizes[dim] != theirs.sizes[dim]:
            raise refuse(dim, f"has {ours.sizes[dim]} labels", str(theirs.sizes[dim]))
    settled: set = set()
    for name in _labels(ours, dims):
        expected = ours.variables[name]
        if name not in theirs.variables or set(expected.dims) <= settled:
            continue
        a, b = _line(expected), _line(theirs.variables[name])
        if not _same(a, b):
            order = np.argsort(b)[np.argsort(np.argsort(a))]
            if expected.ndim > 1 or not _same(a, b[order]):
                raise refuse(name, f"runs from {a[0]} to {a[-1]}", f"from {b[0]} to {b[-1]}")
            theirs = theirs.isel({expected.dims[0]: order})
        if expected.dims == (name,) or expected.dtype.kind != "f":
            settled.update(expected.dims)
    if part.close:
        part.close()
    return replace(part, dataset=theirs)


def _labels(dataset: xr.Dataset, dims: list[str]) -> list[str]:
    """What tells cells apart, the surest first: labels of dimensions, names of stations, then positions."""
    names = [dim for dim in dims if dim in dataset.variables]
    bare = [dim for dim in dims if dim not in names]
    bounds = bounds_of(dataset.variables.values())
    for name, variable in dataset.variables.items():
        identifies = "cf_role" in variable.attrs or (variable.dtype.kind in "OUST" and name not in bounds)
        if variable.ndim == 1 and variable.dims[0] in bare and identifies:
            names.append(str(name))
    return names + [name for kind in ("latitude", "longitude") if (name := find_axis(dataset, kind, bare))]


def _line(variable: xr.Variable) -> np.ndarray:
    """The labels along one dimension: of a curvilinear grid, those of its middle row."""
    return (variable if variable.ndim == 1 else variable[variable.shape[0] // 2]).values


def _same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.dtype.kind != "f" or theirs.dtype.kind not in "iuf":
        return np.array_equal(ours, theirs)
    if np.array_equal(ours, theirs, equal_nan=True):
        return True
    gaps = np.diff(np.unique(ours[np.isfinite(ours)]))
    rounding = max(0.01 * gaps.min() if gaps.size else 0.0, 2e-7 * np.nanmax(np.abs(ours), initial=0))
    return np.allclose(ours, theirs, rtol=0, atol=rounding, equal_nan=True)

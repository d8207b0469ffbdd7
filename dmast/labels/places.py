"""Check that cells which were matched by label, or only by their order, are the same places."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.axes import find_axis, is_level
from dmast.labels.matching import Axis

_DEGREES = 1e-3


def check_positions(old: xr.Dataset, new: xr.Dataset, axes: Mapping[str, Axis], holder: str) -> None:
    """Cells that `axes` match must lie at the same latitudes and longitudes, where those are no labels."""
    shared = {dim: (axis.old >= 0) & (axis.new >= 0) for dim, axis in axes.items()}
    for kind in ("latitude", "longitude"):
        name, own = (find_axis(dataset, kind, list(axes)) for dataset in (old, new))
        if name is None or own is None or name in axes or set(old[name].dims) != set(new[own].dims):
            continue
        dims = [str(dim) for dim in old[name].dims]
        ours = old.variables[name].values[np.ix_(*(axes[dim].old[shared[dim]] for dim in dims))]
        theirs = new[own].transpose(*dims).values[np.ix_(*(axes[dim].new[shared[dim]] for dim in dims))]
        apart = _apart(ours, theirs)
        if apart.max(initial=0) > _DEGREES:
            worst = apart.argmax()
            raise DmastError(
                f"one cell's {name} is {ours.flat[worst]:.6g} in {holder} but {theirs.flat[worst]:.6g} "
                "in the input, which is another grid or order; regrid the input, or label the cells"
            )


def check_scalars(old: xr.Dataset, new: xr.Dataset, gridded: bool, holder: str) -> None:
    """A single level, member or point that both name in a scalar coordinate must be the same one."""
    scalars = {
        name: variable.set_dims(["point"])
        for name, variable in old.coords.variables.items()
        if name in new.coords and variable.ndim == new[name].ndim == 0
    }
    ours = xr.Dataset(scalars)
    point = [] if gridded else [find_axis(ours, kind, ["point"]) for kind in ("latitude", "longitude")]
    for name in (name for name in scalars if name in point or is_level(old, str(name))):
        first, second = old[name].values, new[name].values
        if name in point:
            same = _apart(first, second) <= _DEGREES
        elif {first.dtype.kind, second.dtype.kind} <= set("iuf"):
            same = np.isclose(first, second, rtol=1e-5, atol=0, equal_nan=True)
        else:
            same = first.item() == second.item()
        if not same:
            raise DmastError(
                f"{name} is {first} in {holder} but {second} in the input; "
                f"to keep both, make {name} a dimension of the archive and fill that"
            )


def _apart(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs((np.subtract(ours, theirs, dtype=float) + 180) % 360 - 180))

"""The user's mask of the cells to fill."""

import os

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.opening import open_file
from dmast.labels.redact import redact


def find_mask(dataset: xr.Dataset, mask: str | os.PathLike | xr.DataArray, time: str) -> xr.DataArray:
    """The mask itself, the variable of that name, or the one in that file; true where to fill."""
    found = _look_up(dataset, mask)
    steps = (found.isel({time: step}, drop=True) for step in range(found.sizes.get(time, 0)))
    maps = (step.fillna(0).compute() != 0 for step in (steps if time in found.dims else [found]))
    first = next(maps)
    if not all(np.array_equal(first, other) for other in maps):  # daily files each bring a copy
        raise DmastError(f"the mask changes along {time}; give one that holds for all steps")
    return first


def _look_up(dataset: xr.Dataset, mask: str | os.PathLike | xr.DataArray) -> xr.DataArray:
    if isinstance(mask, xr.DataArray):
        return mask
    if not isinstance(mask, str | os.PathLike):
        raise DmastError(
            f"the mask must be a DataArray, a variable's name or a file, not {type(mask).__name__}"
        )
    name = os.fspath(mask)
    if name in dataset.variables:
        return dataset[name]
    if "://" not in name and not os.path.exists(name):
        known = ", ".join(map(str, dataset.data_vars))
        raise DmastError(f"the mask {name!r} is neither a file nor one of the variables {known}")
    with open_file(name) as held:
        names = [key for key in held.data_vars if "mask" in str(key).lower()] or list(held.data_vars)
        if len(names) != 1:
            raise DmastError(
                f"{redact(name)} must hold one mask, but has {len(names)} variables that could be it"
            )
        return held[names[0]].load()


def lay_out_mask(
    mask: xr.DataArray, dataset: xr.Dataset, extra: tuple[str, ...], space: tuple[str, ...]
) -> np.ndarray:
    """The mask as bool (levels, *space), matched to the data's cells by label."""
    sizes = {dim: dataset.sizes[dim] for dim in (*extra, *space)}
    mask = mask.squeeze([dim for dim in mask.dims if dim not in sizes and mask.sizes[dim] == 1])
    if not set(mask.dims) <= set(sizes):
        raise DmastError(f"the mask has the dimensions {mask.dims}, but may only have some of {tuple(sizes)}")
    for dim in map(str, mask.dims):
        if dim in mask.coords and dim in dataset.coords:
            labels = dataset[dim].values
            spacing = np.abs(np.diff(labels)).min() if labels.dtype.kind == "f" and labels.size > 1 else 0
            try:
                near: dict = {"method": "nearest", "tolerance": spacing / 100} if spacing else {}
                mask = mask.sortby(dim).sel({dim: labels}, **near)
            except KeyError:
                raise DmastError(
                    f"the mask lacks some of the data's labels of {dim}; put it on their grid"
                ) from None
        elif mask.sizes[dim] != sizes[dim]:
            raise DmastError(f"{dim} has {mask.sizes[dim]} cells in the mask but {sizes[dim]} in the data")
    inside = mask.variable.set_dims(sizes).values
    if not inside.any():
        raise DmastError("the mask includes no cell; it must be true or non-zero where gaps are to be filled")
    return inside.reshape(-1, *([sizes[dim] for dim in space] or [1]))

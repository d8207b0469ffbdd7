"""Give each input a time dimension, however it holds its dates."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.axes import find_axis
from dmast.labels.fields import bounds_of
from dmast.labels.parts import Part
from dmast.labels.times import decode_time, find_time, looks_like_time


def with_time(part: Part, named: str | None, wanted: Sequence[str] | None) -> tuple[Part, str | None]:
    """Make time the coordinate of its own dimension, or a scalar, and name it. None if the input has none."""
    dataset = part.dataset
    used = {dim for name in wanted or () if name in dataset.variables for dim in dataset[name].dims}
    # Of several time axes, that of the wanted fields counts.
    name = find_time(dataset.drop_dims(set(dataset.dims) - used), named) if used else None
    name = name if name in used else find_time(dataset, named)
    if name is None and named is None and "time_coverage_start" in dataset.attrs:
        # Many satellite products date a file in this attribute alone.
        start = decode_time(xr.Variable((), str(dataset.attrs["time_coverage_start"])))
        if start.dtype.kind == "M":
            dataset, name = dataset.assign_coords(time=start), "time"
    if name is not None and name in dataset.variables:
        dims = dataset.variables[name].dims
        if len(dims) > 1:
            raise DmastError(
                f"time must have one dimension, but {name} has {len(dims)}; name another with --time"
            )
        if dataset[name].dtype.kind in "OUST" and (dates := decode_time(dataset[name])).dtype.kind == "M":
            dataset = dataset.assign_coords({name: dates})
        if dims and dims != (name,):
            dataset = dataset.swap_dims({dims[0]: name})
        maps = [v for v in _data(dataset).values() if v.ndim > 1]
        if dataset.sizes.get(name) == 1 and maps and not any(name in v.dims for v in maps):
            dataset = dataset.squeeze(name)  # the one date stands beside the maps
    return replace(part, dataset=dataset), name


def along_time(dataset: xr.Dataset, time: str) -> dict[str, xr.Variable]:
    """The variables of an input. Where a scalar dates it, its maps get a time dimension, and no values."""
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    if time not in variables or time in dataset.dims:
        return variables
    candidates = _data(dataset)
    largest = set(max(candidates.values(), key=np.size, default=variables[time]).dims[-2:])
    dated = [name for name in bounds_of([variables[time]]) if name in variables]
    for name, variable in candidates.items():
        dims = list(map(str, variable.dims))
        axes = [find_axis(dataset, kind, dims) for kind in ("latitude", "longitude", "y", "x")]
        # On a staggered grid, each field has dimensions of its own.
        staggered = len(dims) > 1 and (largest & set(dims) or any(axes))
        if name not in axes and (largest <= set(dims) or staggered):
            dated.append(name)
    for name in dated:
        variable = variables[name]
        shape = np.broadcast_to(np.zeros((), variable.dtype), (1, *variable.shape))
        variables[name] = xr.Variable((time, *variable.dims), shape, variable.attrs)
    return variables


def _data(dataset: xr.Dataset) -> dict[str, xr.Variable]:
    bounds = bounds_of(dataset.variables.values())
    return {str(name): dataset.variables[name] for name in dataset.data_vars if name not in bounds}


def warn_of_other_times(dataset: xr.Dataset, time: str) -> None:
    """Say so where another dimension may be the time that the user has in mind."""
    for name, variable in _data(dataset).items():
        if variable.ndim > 1 and (time not in variable.dims or dataset.sizes[time] == 1):
            for dim in map(str, variable.dims):
                if dataset.sizes[dim] > 1 and looks_like_time(dataset, dim):
                    warnings.warn(
                        f"{time!r} is taken as time, but {name} runs along {dim!r}; "
                        f"to fill along that, give --time {dim} (time= in Python)",
                        stacklevel=1,
                    )
                    return

"""Write a result as one NetCDF-4 file, a chunk at a time."""

from collections.abc import Mapping
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from dmast.store.arrays import LINKS, Sink, holds_dates
from dmast.store.chunks import carried_chunks


def _storable(variable: xr.Variable, sink: Sink | None, label: bool) -> xr.Variable:
    variable = variable.to_base_variable().copy(deep=False)
    encoding = {key: variable.encoding[key] for key in LINKS if key in variable.encoding}
    chunks = carried_chunks(variable.sizes)
    if sink is not None:
        chunks = tuple(map(min, sink.array.chunks, variable.shape))
        native = variable.dtype.newbyteorder("=")  # zarr names the byte order, at which netCDF4 warns.
        variable = variable.copy(data=da.from_zarr(sink.array).view(native))
    if variable.dtype.kind == "m" or holds_dates(variable):
        variable = variable.compute()
        if "units" in variable.encoding:
            encoding |= {
                key: variable.encoding[key] for key in ("units", "calendar") if key in variable.encoding
            }
            encoding["dtype"] = np.float64  # The input's own type may be too narrow for new times.
    elif variable.dtype.kind in "fiu" and variable.ndim > 1 and variable.size:
        encoding |= {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": chunks}
    if label:
        encoding["_FillValue"] = None
    variable.encoding = encoding
    return variable


def write_netcdf(path: str, template: xr.Dataset, sinks: Mapping[Any, Sink]) -> None:
    """Write `template` with the values that `sinks` received. HDF5 allows one writer: this thread."""
    bounds = {v.attrs.get("bounds", v.encoding.get("bounds")) for v in template.variables.values()}
    variables = {
        name: _storable(variable, sinks.get(name), name in template.coords or name in bounds)
        for name, variable in template.variables.items()
    }
    dataset = xr.Dataset(variables, attrs=template.attrs).set_coords(list(template.coords))
    with dask.config.set(scheduler="synchronous"):
        dataset.to_netcdf(path, engine="netcdf4")

"""Lay a Dataset out as a Zarr group, and write its large arrays block by block."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cftime
import dask.array as da
import numpy as np
import xarray as xr
import zarr
from zarr.abc.store import Store
from zarr.codecs import BloscCodec

from dmast.labels.times import find_time
from dmast.store.chunks import LABELS, carried_chunks

Chunks = Mapping[Any, tuple[int, ...]]

COMPRESSOR = BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
#: The CF attributes that xarray may keep among the encoding. All the rest of it is the input's own business.
LINKS = ("bounds", "cell_measures", "climatology", "coordinates", "formula_terms", "grid_mapping")
_UNITS = {"s": "microseconds", "ms": "microseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class Sink:
    """An array that tasks on any worker write to at once. Each write must cover whole chunks."""

    array: zarr.Array

    def __setitem__(self, region: tuple[slice, ...], values: np.ndarray) -> None:
        for part, size, chunk in zip(region, self.array.shape, self.array.chunks, strict=True):
            start, stop, _ = part.indices(size)
            if start % chunk or (stop % chunk and stop != size):
                raise ValueError(f"{region} cuts through the chunks {self.array.chunks} of {self.array.name}")
        self.array[region] = values


def open_array(store: Store, name: Hashable) -> zarr.Array:
    """Open an array for writing. Chunks that hold only the fill value are written too: that spares a scan."""
    array = zarr.open_array(store, path=str(name), mode="r+", zarr_format=3)
    return array.with_config({"write_empty_chunks": True})


def holds_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return isinstance(variable[(0,) * variable.ndim].values.item(), cftime.datetime)
    return variable.dtype.kind == "M"


def _encoding(variable: xr.Variable, chunks: tuple[int, ...], label: bool) -> dict[str, Any]:
    encoding = {key: variable.encoding[key] for key in LINKS if key in variable.encoding}
    encoding |= {"chunks": chunks, "compressors": (COMPRESSOR,)}
    kind = variable.dtype.kind
    if kind == "f":
        encoding |= {"fill_value": np.nan, "_FillValue": None if label else np.nan}
    elif kind == "m" or holds_dates(variable):
        # Whole numbers of the finest unit, so that any later time is stored exactly.
        unit = "microseconds" if kind == "O" else _UNITS[np.datetime_data(variable.dtype)[0]]
        encoding |= {"dtype": "int64", "units": unit if kind == "m" else f"{unit} since 1970-01-01"}
    return encoding


def _storable(
    name: Hashable, variable: xr.Variable, chunks: tuple[int, ...] | None, label: bool, time: str | None
) -> xr.Variable:
    variable = variable.to_base_variable().copy(deep=False)
    if variable.dtype.kind in "UT":
        variable = variable.copy(data=np.asarray(variable.values, dtype=object))  # Text of any length.
    if variable.dtype.kind == "M" and np.datetime_data(variable.dtype)[0] != "ns":
        # xarray would go by way of nanoseconds, and write dates before 1678 or after 2262 as missing.
        ticks = variable.data.astype("datetime64[us]").astype(np.int64)
        attrs = {"units": "microseconds since 1970-01-01", "calendar": "proleptic_gregorian"}
        variable = xr.Variable(variable.dims, ticks, variable.attrs | attrs, variable.encoding)
    if chunks is not None:
        variable = variable.copy(data=da.empty(variable.shape, dtype=variable.dtype, chunks=-1))
    elif variable.dims == (name,):
        chunks = (max(variable.size, LABELS),)
    else:
        chunks = carried_chunks(variable.sizes, time)
        if variable.chunks is not None:
            variable = variable.chunk(dict(zip(variable.dims, chunks, strict=True)))
    variable.encoding = _encoding(variable, chunks, label)
    return variable


@contextmanager
def quietly() -> Iterator[None]:
    """Silence zarr's note that byte strings are not yet in its specification."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The data type .* does not have a Zarr V3 specification")
        yield


def create_arrays(store: Store, template: xr.Dataset, streamed: Chunks) -> dict[Any, Sink]:
    """Write `template`, but for the values of the variables in `streamed`, whose sinks are returned."""
    time = find_time(template, None)
    variables = {
        name: _storable(name, variable, streamed.get(name), name in template.coords, time)
        for name, variable in template.variables.items()
    }
    dataset = xr.Dataset(variables, attrs=template.attrs).set_coords(list(template.coords))
    options: dict[str, Any] = {"zarr_format": 3, "consolidated": False, "safe_chunks": False}
    with quietly():
        dataset.to_zarr(store, mode="a", compute=False, **options)  # Writes what is not a Dask array.
        lazy = {name: v for name, v in variables.items() if v.chunks is not None and name not in streamed}
        if lazy:
            xr.Dataset(lazy).to_zarr(store, mode="r+", **options)
    return {name: Sink(open_array(store, name)) for name in streamed}

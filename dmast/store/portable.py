"""Turn what only xarray can hold into what a file can."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmast.errors import DmastError


def portable(dataset: xr.Dataset) -> xr.Dataset:
    """A stacked index becomes its levels. Intervals, categories and odd attributes become text."""
    for name in (*dataset.variables, *dataset.dims):
        if not isinstance(name, str) or "/" in name or name.startswith("."):
            raise DmastError(f"A file cannot hold the name {name!r}; rename that variable or dimension.")
    stacked = [dim for dim in dataset.dims if isinstance(dataset.indexes.get(dim), pd.MultiIndex)]
    dataset = dataset.reset_index(stacked) if stacked else dataset
    variables = {name: _variable(variable) for name, variable in dataset.variables.items()}
    return xr.Dataset(variables, attrs=_attributes(dataset.attrs)).set_coords(list(dataset.coords))


def _variable(variable: xr.Variable) -> xr.Variable:
    plain = variable.to_base_variable().copy(deep=False)
    plain.attrs = _attributes(variable.attrs)
    if isinstance(variable.dtype, np.dtype):
        return plain
    values = np.asarray(variable.values)
    text = values.dtype.kind == "O"
    return xr.Variable(plain.dims, values.astype(str) if text else values, plain.attrs)


def _attributes(attrs: Mapping) -> dict[str, Any]:
    return {str(key): _attribute(value) for key, value in attrs.items()}


def _attribute(value: Any) -> Any:
    """Text, numbers and lists of either stay as they are: both NetCDF and JSON hold those."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return json.dumps(value, default=str, skipkeys=True)
    array = np.array(value, object)
    plain = array.ndim <= 1 and any(
        all(isinstance(item, kind) and not isinstance(item, bool) for item in array.flat)
        for kind in (str, int | float | np.integer | np.floating)
    )
    return value if plain and getattr(value, "dtype", np.dtype(float)).kind not in "mM" else str(value)

"""Turn a model's state into JSON and numeric arrays, and back. Nothing here runs code from a file."""

import math
from typing import Any

import cftime
import numpy as np
import xarray as xr

from dmast.errors import DmastError

_TAG = "$"
_DATE_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")
_KEPT_ENCODING = ("units", "calendar", "grid_mapping", "bounds")


def flatten(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return `value` as strict JSON, with its numeric arrays moved to the end of `arrays`."""
    if isinstance(value, np.ndarray):
        return _flatten_array(value, arrays)
    if isinstance(value, np.generic | cftime.datetime):
        kind = np.asarray(value).dtype
        if kind.kind in "biuf":
            return {_TAG: "number", "dtype": kind.name, "value": flatten(np.asarray(value).item(), arrays)}
        return {_TAG: "scalar", "value": _flatten_array(np.asarray(value), arrays)}
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "number", "dtype": "float64", "value": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [flatten(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {_TAG: "tuple", "value": flatten(list(value), arrays)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: flatten(item, arrays) for key, item in value.items()}
        return {_TAG: "dict", "value": flatten([list(pair) for pair in value.items()], arrays)}
    if isinstance(value, xr.Variable):
        encoding = {key: value.encoding[key] for key in _KEPT_ENCODING if key in value.encoding}
        return {_TAG: "Variable", "value": flatten([value.dims, value.values, value.attrs, encoding], arrays)}
    if isinstance(value, xr.DataArray):
        parts = [value.variable, dict(value.coords.variables), value.name]
        return {_TAG: "DataArray", "value": flatten(parts, arrays)}
    if isinstance(value, xr.Dataset):
        parts = [dict(value.data_vars.variables), dict(value.coords.variables), value.attrs]
        return {_TAG: "Dataset", "value": flatten(parts, arrays)}
    raise DmastError(f"cannot save a value of type {type(value).__name__}: use numbers, text or arrays")


def _flatten_array(array: np.ndarray, arrays: list[np.ndarray]) -> dict[str, Any]:
    if array.dtype.kind in "biufc":
        arrays.append(array)
        return {_TAG: "array", "index": len(arrays) - 1}
    if array.dtype.kind in "mM":
        return {_TAG: "times", "dtype": array.dtype.name, "value": flatten(array.astype("int64"), arrays)}
    first = array.flat[0] if array.size else None
    if isinstance(first, cftime.datetime):
        fields = np.array([[getattr(date, name) for name in _DATE_FIELDS] for date in array.flat])
        return {
            _TAG: "dates",
            "calendar": first.calendar,
            "has_year_zero": first.has_year_zero,
            "value": flatten(fields.reshape(*array.shape, -1), arrays),
        }
    items = np.char.decode(array, "latin-1") if array.dtype.kind == "S" else array
    return {
        _TAG: "items",
        "kind": array.dtype.kind,
        "shape": list(array.shape),
        "value": flatten(items.ravel().tolist(), arrays),
    }


def restore(node: Any, arrays: list[np.ndarray]) -> Any:
    """Undo `flatten`."""
    if isinstance(node, list):
        return [restore(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if _TAG not in node:
        return {key: restore(item, arrays) for key, item in node.items()}
    value = restore(node.get("value"), arrays)
    match node[_TAG]:
        case "array":
            return arrays[node["index"]]
        case "number":
            return np.dtype(node["dtype"]).type(value)
        case "scalar":
            return value[()]
        case "tuple":
            return tuple(value)
        case "dict":
            return dict(value)
        case "times":
            return value.astype(node["dtype"])
        case "dates":
            return _restore_dates(value, node["calendar"], node["has_year_zero"])
        case "items":
            items = np.fromiter(value, object).reshape(node["shape"])
            return (
                np.char.encode(items.astype(str), "latin-1")
                if node["kind"] == "S"
                else items.astype(node["kind"])
            )
        case "Variable":
            return xr.Variable(*value)
        case "DataArray":
            array = xr.DataArray(value[0], coords=value[1], name=value[2])
            array.encoding = value[0].encoding
            return array
        case "Dataset":
            return xr.Dataset(*value)
    raise KeyError(node[_TAG])


def _restore_dates(fields: np.ndarray, calendar: str, has_year_zero: bool) -> np.ndarray:
    # xarray recognises a calendar by the subclass, which only num2date picks from its name.
    kind: Any = type(cftime.num2date(0, "days since 2000-01-01", calendar))
    rows = fields.reshape(-1, len(_DATE_FIELDS)).tolist()
    return np.array([kind(*row, has_year_zero=has_year_zero) for row in rows]).reshape(fields.shape[:-1])

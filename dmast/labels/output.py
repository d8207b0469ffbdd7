"""The Dataset that a fill returns: each field with its error and flag, and the input's other variables."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import xarray as xr

from dmast.labels.fields import bounds_of
from dmast.labels.reading import Data

_TEMPERATURES = {"k", "kelvin", "degk", "celsius", "degc", "degreec", "degreesc", "degreecelsius"}
_TEMPERATURES |= {"degreescelsius", "°c", "degf", "fahrenheit", "degreefahrenheit"}
# Attributes that describe the input's own values or storage, and would be wrong on the filled field.
_STALE = {"actual_range", "_ChunkSizes", "ancillary_variables"}


class Flag(IntEnum):
    """What each value of the output is."""

    NOT_PROCESSED = 0
    OBSERVED = 1
    FILLED = 2
    EMPTY_STEP = 3
    OUTSIDE = 4
    LONG_GAP = 5
    NOT_YET_JOINED = 6


_MEANINGS = (
    "not_processed observed filled filled_in_empty_step never_observed_or_masked gap_too_long not_yet_joined"
)


def build_output(
    data: Data,
    results: Mapping[str, tuple[Any, Any, Any]],
    history: str,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
) -> xr.Dataset:
    """Label each field's (values, error, flag), given as NumPy or Dask arrays of (steps, levels, *space).

    `attrs` adds attributes to the filled fields. Fields with no result are carried through as they are.
    """
    taken = {f"{name}_{part}" for name in results for part in ("error", "flag")} & set(data.dataset.variables)
    renamed = {name: f"{name}_input" for name in taken}
    output = data.dataset.rename_vars(renamed).copy()
    for cube in data.cubes:
        for name in (name for name in cube.names if name in results):
            field = cube.variables[name]
            values, error, flag = (cube.restore(array, name) for array in results[name])
            values = values.astype(field.dtype, copy=False)
            listed = [
                renamed.get(word, word) for word in str(field.attrs.get("ancillary_variables", "")).split()
            ]
            ancillary = [
                f"{name}_error",
                f"{name}_flag",
                *(word for word in listed if word in output.variables),
            ]
            values.attrs = _field_attrs(field.attrs, name) | {"ancillary_variables": " ".join(ancillary)}
            values.attrs |= (attrs or {}).get(name, {})
            error.attrs, flag.attrs = error_attrs(field.attrs, name), _flag_attrs(field.attrs, name)
            for variable in (values, error, flag):
                variable.encoding = {
                    key: value for key, value in field.encoding.items() if key == "grid_mapping"
                }
            output = output.assign({renamed.get(name, name): values, ancillary[0]: error, ancillary[1]: flag})
    lazy = any(hasattr(array, "dask") for arrays in results.values() for array in arrays)
    bounds = bounds_of(output.variables.values())
    for key, variable in list(output.variables.items()):
        if (variable.dims == (key,) or key in bounds) and variable.notnull().all():
            variable.encoding.pop("missing_value", None)
            variable.encoding["_FillValue"] = None  # CF allows no gaps in coordinates
        elif lazy and variable.chunks is None and not variable._in_memory:
            output[key] = variable.chunk("auto" if variable.dtype.kind in "iufb" else -1)
    earlier = str(output.attrs.get("history", "")).strip()
    output.attrs["history"] = f"{history}\n{earlier}".strip()
    output.attrs["Conventions"] = _conventions(str(output.attrs.get("Conventions", "")))
    output.attrs.setdefault("title", f"{', '.join(results)} with gaps filled")
    return output


def _conventions(declared: str) -> str:
    others = [word for word in declared.replace(",", " ").split() if not word.upper().startswith("CF")]
    return " ".join(["CF-1.11", *others])


def _is_temperature(attrs: Mapping) -> bool:
    return str(attrs.get("units", "")).lower().replace("_", "").replace(" ", "") in _TEMPERATURES


def _field_attrs(attrs: Mapping, name: str) -> dict:
    kept = {key: value for key, value in attrs.items() if key not in _STALE}
    if "standard_name" not in kept:
        kept.setdefault("long_name", name)
    if _is_temperature(attrs):
        kept.setdefault("units_metadata", "temperature: unknown")
    return kept


def error_attrs(attrs: Mapping, name: str) -> dict:
    """The CF attributes of the error of the field `name`, whose own attributes are `attrs`."""
    error = {"long_name": f"standard error of {attrs.get('long_name', name)}"}
    error |= {key: attrs[key] for key in ("units", "grid_mapping") if key in attrs}
    if len(str(attrs.get("standard_name", "")).split()) == 1:
        error["standard_name"] = f"{attrs['standard_name']} standard_error"
    if _is_temperature(attrs):
        error["units_metadata"] = "temperature: difference"
    return error


def _flag_attrs(attrs: Mapping, name: str) -> dict:
    return {
        "long_name": f"origin of each value of {attrs.get('long_name', name)}",
        "standard_name": "status_flag",
        "flag_values": np.array(list(Flag), np.int8),
        "flag_meanings": _MEANINGS,
    } | {key: attrs[key] for key in ("grid_mapping",) if key in attrs}

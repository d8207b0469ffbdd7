"""Pick the variables to fill from those that only describe them."""

import re
from collections.abc import Iterable, Mapping, Sequence

import xarray as xr

from dmast.errors import DmastError

_REFERENCES = ("ancillary_variables", "grid_mapping", "cell_measures", "coordinates")
_FLAG_ATTRS = {"flag_values", "flag_masks", "flag_meanings"}
_DESCRIPTIVE = re.compile(
    r"(^|_)(\w*mask|flags?|qc|qa|qual|quality|bnds|bounds|crs|d?time)(_|$)|^(lat|lon|latitude|longitude)$"
)


def pick_fields(variables: Mapping[str, xr.Variable], time: str, wanted: Sequence[str] | None) -> list[str]:
    """The names to fill among the data variables: those `wanted`, or else every field along time."""
    numeric = [name for name, v in variables.items() if time in v.dims and v.dtype.kind in "iuf"]
    if wanted:
        for name in wanted:
            if name not in numeric:
                fault = (
                    f"is not a numeric variable along {time}" if name in variables else "is not in the input"
                )
                raise DmastError(f"variable {name!r} {fault}; choose from: {', '.join(numeric) or 'none'}")
        return list(dict.fromkeys(wanted))
    referenced = {
        word
        for variable in variables.values()
        for key in _REFERENCES
        for word in str(variable.attrs.get(key, "")).split()
    }
    fields = [name for name in numeric if name not in referenced and not _describes(name, variables)]
    # Beside maps, a variable along time alone is bookkeeping, such as a date as a number.
    fields = [name for name in fields if variables[name].ndim > 1] or fields
    if not fields and len(variables) == 1:
        fields = numeric
    if not fields:
        hint = "no variable along it holds real numbers; convert one, or name another dimension with --time"
        hint = f"name one of {', '.join(numeric)} with --var" if numeric else hint
        raise DmastError(f"found no field to fill along the dimension {time!r}; {hint}")
    return fields


def filled_fields(dataset: xr.Dataset) -> list[str]:
    """The fields that dmast has filled, if the dataset is one of its results."""
    return [
        str(name)
        for name, variable in dataset.data_vars.items()
        if "dmast_rank" in variable.attrs and {f"{name}_error", f"{name}_flag"} <= dataset.variables.keys()
    ]


def bounds_of(variables: Iterable[xr.Variable]) -> set[str]:
    """The names of the variables that hold these variables' cell boundaries."""
    links = ({**v.encoding, **v.attrs} for v in variables)  # xarray may have moved them to the encoding
    return {str(own[key]) for own in links for key in ("bounds", "climatology") if key in own}


def _describes(name: str, variables: Mapping[str, xr.Variable]) -> bool:
    attrs = variables[name].attrs
    return bool(
        _FLAG_ATTRS & attrs.keys()
        or str(attrs.get("standard_name", "")).endswith(
            ("_flag", "_mask", " standard_error", "_observations")
        )
        or _DESCRIPTIVE.search(name.lower())
        or (name.endswith("_error") and name.removesuffix("_error") in variables)
    )

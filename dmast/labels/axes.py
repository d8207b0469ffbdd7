"""Tell which dimensions are space, where the cells lie, and whether a grid closes round the globe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from dmast.errors import DmastError

_EARTH_RADIUS_KM = 6371.0
# For each kind of coordinate: its standard names, and patterns for its units and its usual names.
_KINDS = {
    "latitude": (("latitude",), r"deg(rees?)?[ _]?n(orth)?", r"(nav_|x|t|geo|station_)?lat(itude)?s?(_\w+)?"),
    "longitude": (
        ("longitude",),
        r"deg(rees?)?[ _]?e(ast)?",
        r"(nav_|x|t|geo|station_)?lon(g|gitude)?s?(_\w+)?",
    ),
    "y": (
        ("projection_y_coordinate", "grid_latitude"),
        None,
        r"[yj]|n[yj]|yc|rlat|rows?|northing|south_north",
    ),
    "x": (("projection_x_coordinate", "grid_longitude"), None, r"[xi]|n[xi]|xc|rlon|cols?|easting|west_east"),
}
_STATIONS = re.compile(r"n?_?(station|stn|site|location|point|cell|node|gauge|buoy|user|id)s?(_\w+)?")
_LEVELS = re.compile(
    r"z|k|zlev|p?lev(el)?s?|depth\w*|height|alt(itude)?|pressure\w*|layer|s_rho|bottom_top"
    r"|members?|ens(emble)?|realization|number|model|scenario|band|wavelength|variable|category"
)


@dataclass(frozen=True)
class Space:
    """The spatial dimensions of a field: (y, x) on a grid, one for stations, none for a lone series."""

    dims: tuple[str, ...]
    periodic: bool = False
    positions: np.ndarray | None = None


def find_axis(dataset: xr.Dataset, kind: str, dims: Sequence[str]) -> str | None:
    """Name the "latitude", "longitude", "y" or "x" coordinate that lies along some of `dims`."""
    standard_names, units, names = _KINDS[kind]
    scores = {}
    for name, variable in dataset.variables.items():
        if variable.ndim not in (1, 2) or not set(variable.dims) <= set(dims):
            continue
        attrs = variable.attrs
        declared = str(attrs.get("standard_name")) in standard_names or str(attrs.get("axis")).lower() == kind
        declared |= bool(units and re.fullmatch(units, str(attrs.get("units", "")).strip().lower()))
        score = 2 * declared + bool(re.fullmatch(names, str(name).lower()))
        if score and variable.dtype.kind in "iuf":
            scores[str(name)] = 2 * score + (name in dataset.coords)
    return max(scores, key=scores.__getitem__, default=None)


def find_space(dataset: xr.Dataset, dims: Sequence[str], named: Sequence[str] | None = None) -> Space:
    """Find space among `dims`, a field's dimensions other than time. `named` is the user's own answer."""
    space = tuple(named) if named and set(named) <= set(dims) else _space_dims(dataset, dims)
    latitude, longitude = (find_axis(dataset, kind, space) for kind in ("latitude", "longitude"))
    if len(space) == 2:
        if longitude and dataset.variables[longitude].dims == space[:1]:
            space = space[::-1]
        return Space(space, periodic=_wraps(dataset, space, longitude))
    if latitude and longitude:
        positions = on_globe(dataset[latitude].values, dataset[longitude].values)
    else:
        found = [find_axis(dataset, kind, space) for kind in ("y", "x")]
        columns = [dataset[name].values for name in (*found, latitude, longitude) if name]
        if not columns:
            return Space(space)
        positions = np.stack(columns, axis=-1).astype(np.float64)
    known = np.isfinite(positions).all(axis=1)
    if not known.any():
        return Space(space)
    positions[~known] = np.nan
    return Space(space, positions=positions)


def _space_dims(dataset: xr.Dataset, dims: Sequence[str]) -> tuple[str, ...]:
    for kinds in (("latitude", "longitude"), ("y", "x")):
        y, x = (find_axis(dataset, kind, dims) for kind in kinds)
        if y and x:
            found = tuple(dict.fromkeys(map(str, dataset.variables[y].dims + dataset.variables[x].dims)))
            if len(found) <= 2:
                return found
    for kinds in (("latitude", "longitude"), ("y", "x")):
        rows, columns = ([dim for dim in dims if re.fullmatch(_KINDS[k][2], dim.lower())] for k in kinds)
        if rows and columns:
            return rows[0], columns[0]
    rest = [dim for dim in dims if not is_level(dataset, dim)]
    for dim in rest:
        labelled = dim in dataset.variables and dataset.variables[dim].dtype.kind in "OUST"
        if labelled or _STATIONS.fullmatch(dim.lower()):
            return (dim,)
    if len(rest) > 2:
        rest = [dim for dim in rest if dataset.sizes[dim] > 1]
    if len(rest) > 2:
        raise DmastError(
            f"cannot tell which of the dimensions {', '.join(rest)} are space; "
            f"name them with --space {rest[-2]},{rest[-1]} (space= in Python)"
        )
    return tuple(rest or dims[-1:])


def is_level(dataset: xr.Dataset, dim: str) -> bool:
    attrs = dataset.variables[dim].attrs if dim in dataset.variables else {}
    return attrs.get("axis") == "Z" or "positive" in attrs or bool(_LEVELS.fullmatch(dim.lower()))


def on_globe(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Cartesian positions in km, along a new last axis."""
    north, east = np.radians(latitude, dtype=np.float64), np.radians(longitude, dtype=np.float64)
    unit = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    return _EARTH_RADIUS_KM * np.stack(unit, axis=-1)


def _wraps(dataset: xr.Dataset, space: tuple[str, ...], longitude: str | None) -> bool:
    """Whether the columns go once round the globe, so that the last is a neighbour of the first."""
    if longitude is None or space[1] not in dataset.variables[longitude].dims or dataset.sizes[space[1]] < 4:
        return False
    # A third of the way up a curvilinear grid is clear of the displaced poles of ocean models.
    row = {space[0]: dataset.sizes[space[0]] // 3}
    east = dataset.variables[longitude].isel(row, missing_dims="ignore").values.astype(np.float64)
    steps = (np.diff(east, append=east[0]) + 180) % 360 - 180
    return bool(abs(abs(steps.sum()) - 360) < 1 and np.abs(steps).max() < 1.5 * np.sort(np.abs(steps))[-2])

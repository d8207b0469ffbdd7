"""Align new data with old by label, in time and along every other dimension."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import matching
from dmast.labels.axes import find_axis
from dmast.labels.fields import filled_fields
from dmast.labels.matching import Axis
from dmast.labels.overlay import Layer, Overlay
from dmast.labels.places import check_positions, check_scalars
from dmast.labels.reading import Data
from dmast.labels.times import calendar_of, decode_time, format_time, to_days

_SECOND = 1 / 86400
#: Nanoseconds in 64 bits reach this far from 1970, and NumPy wraps round beyond that without a word.
_EPOCH, _REACH = np.datetime64("1970-01-01"), np.timedelta64(106_750, "D")
_SAME_UNITS = {
    "k": r"k|kelvins?|deg(rees?)?k(elvin)?",
    "degc": r"celsius|°c|deg(rees?)?c(elsius)?",
    "degree": r"deg(rees?)?(n(orth)?|e(ast)?)?",
    "m": r"met(er|re)s?",
    "%": r"percent",
}


@dataclass(frozen=True, eq=False)
class Alignment:
    """How old and new data lie on their merged labels."""

    new: xr.Dataset  # the new data, still lazy and in their own order, under the old names of dimensions
    axes: dict[str, Axis]  # for time and each dimension of the new fields
    labels: dict[str, xr.Variable]  # the merged coordinate of each of those dimensions that has one
    days: np.ndarray  # the merged time, as `to_days` gives it

    def old_layer(self, variable: xr.Variable, flag: xr.Variable | None = None) -> Layer:
        return Layer(variable, {dim: axis.old for dim, axis in self.axes.items()}, flag)

    def new_layer(self, name: str) -> Layer:
        """A variable of the new data. Of a field that dmast has filled, only the observations count."""
        flag = self.new.variables[f"{name}_flag"] if name in filled_fields(self.new) else None
        return Layer(self.new.variables[name], {dim: axis.new for dim, axis in self.axes.items()}, flag)

    def sizes(self, variable: xr.Variable) -> dict[Any, int]:
        """The sizes that a variable has on the merged labels."""
        return {
            dim: self.axes[dim].size if dim in self.axes else size for dim, size in variable.sizes.items()
        }

    def overlay(self, like: xr.Variable, *layers: Layer) -> xr.Variable:
        """A lazy variable with the dimensions and attributes of `like`, on the merged labels.

        Later layers cover earlier ones. Its type is wide enough for all of them.
        """
        dtype = np.result_type(*(layer.variable.dtype for layer in layers))
        return Overlay(layers, self.sizes(like), dtype).to_variable(like.attrs)


def align(old: xr.Dataset, new: Data, time: str, holder: str = "the model") -> Alignment:
    """Merge the labels of `old`, whose time dimension is `time`, with those of `new`. No field is read.

    Numbers match despite rounding, and longitudes despite their convention. Time and grids stay in order;
    new stations go at the end. Where `old` has a field of `new`, its units and dimensions must agree.
    `holder` is what messages call the old data.
    """
    names = _dimension_names(old, new, time)
    dataset = new.dataset.rename({theirs: ours for theirs, ours in names.items() if theirs != ours})
    for name in (name for name in new.fields if name in old.variables):
        dataset = _with_dimensions(dataset, name, old)
        _check_field(name, old.variables[name], dataset.variables[name], holder)
    grid = {names[dim] for cube in new.cubes if len(cube.space) == 2 for dim in cube.space}
    dims = [str(dim) for name in new.fields for dim in dataset[name].dims if dim in old.dims]
    check_scalars(old.drop_vars(time, errors="ignore"), dataset, bool(grid), holder)
    steps, times, days = _match_time(old, dataset, time, holder)
    axes, labels = {time: steps}, {time: xr.Variable(time, times, old[time].attrs)}
    for dim in (dim for dim in dict.fromkeys(dims) if dim != time):
        match = _match_grid if dim in grid else _match_list
        axes[dim], merged = match(old, dataset, dim, holder)
        if merged is not None:
            labels[dim] = xr.Variable(dim, merged, old[dim].attrs)
    check_positions(old, dataset, {dim: axes[dim] for dim in sorted(grid) if dim in axes}, holder)
    return Alignment(dataset, axes, labels, days)


def _with_dimensions(dataset: xr.Dataset, name: str, old: xr.Dataset) -> xr.Dataset:
    """Give the field `name` the old one's dimensions, where the two differ in those of length 1 alone."""
    ours, theirs = old[name].sizes, dataset[name].sizes
    dataset = dataset.isel({dim: 0 for dim, size in theirs.items() if size == 1 and dim not in old.dims})
    lacking = [dim for dim in ours if dim not in dataset.dims]
    labelled = [dim for dim in lacking if dim in dataset.variables and not dataset[dim].ndim]
    bare = [dim for dim in lacking if dim not in dataset.variables and ours[dim] == 1]
    return dataset.expand_dims(labelled + bare) if labelled or bare else dataset


def _dimension_names(old: xr.Dataset, new: Data, time: str) -> dict[str, str]:
    """The old name of each dimension of the new fields."""
    theirs = list(dict.fromkeys(dim for cube in new.cubes for dim in (*cube.extra, *cube.space)))
    names = {new.time: time} | {dim: dim for dim in theirs}
    spare = [str(dim) for dim in old.dims if dim != time and dim not in new.dataset.dims]
    for kind in ("latitude", "longitude", "y", "x"):
        ours, own = find_axis(old, kind, spare), find_axis(new.dataset, kind, theirs)
        if ours in spare and own in theirs and own not in old.dims:
            names[str(own)] = str(ours)
    return names


def _check_field(name: str, old: xr.Variable, new: xr.Variable, holder: str) -> None:
    if set(old.dims) != set(new.dims):
        ours, theirs = (", ".join(map(str, variable.dims)) for variable in (old, new))
        raise DmastError(
            f"{name} has the dimensions ({ours}) in {holder} but ({theirs}) in the input; rename them"
        )
    check_units(name, old, new, holder)


def check_units(name: str, old: xr.Variable, new: xr.Variable, holder: str) -> None:
    ours, theirs = (str(variable.attrs.get("units", "")).strip() for variable in (old, new))
    if ours and theirs and _spelling(ours) != _spelling(theirs):
        raise DmastError(
            f"{name} is in {ours!r} in {holder} but in {theirs!r} in the input; convert the input"
        )


def _spelling(units: str) -> str:
    plain = re.sub(r"[\s_^]|\*\*", "", units)
    return next((name for name, same in _SAME_UNITS.items() if re.fullmatch(same, plain.lower())), plain)


def _match_time(
    old: xr.Dataset, new: xr.Dataset, dim: str, holder: str
) -> tuple[Axis, np.ndarray, np.ndarray]:
    """The merged axis, its labels, and its days."""
    for dataset, where in ((old, holder), (new, "the input")):
        if dim not in dataset.variables:
            raise DmastError(
                f"{dim} has no labels in {where}, so the steps cannot be placed; give it a coordinate"
            )
    ours, theirs = old.variables[dim], new.variables[dim]
    if ours.dtype.kind not in "iuf":
        ours, theirs = decode_time(ours), decode_time(theirs)
    kinds = [
        (calendar_of(time) or "plain numbers")
        + (f" ({time.attrs['units']})" if "units" in time.attrs else "")
        for time in (ours, theirs)
    ]
    if kinds[0] != kinds[1]:
        raise DmastError(
            f"the calendar is {kinds[0]} in {holder} but {kinds[1]} in the input; convert the input"
        )
    if (ours.dtype.kind in "iuf") != (theirs.dtype.kind in "iuf"):
        raise DmastError(
            f"{dim} is like {format_time(ours.values[-1])} in {holder} but like "
            f"{format_time(theirs.values[-1])} in the input; convert the input"
        )
    days = to_days(ours), to_days(theirs)
    within = min(1e-3 * min(map(matching.spacing, days)), _SECOND)
    axis = matching.match_ordered(*days, within)
    return axis, axis.pick(*alike_times(old[dim].values, theirs.values)), axis.pick(*days)


def alike_times(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times of one calendar in one type: that of `ours`, unless it is too coarse or ends too soon."""
    if ours.dtype.kind == "M":
        if theirs.dtype.kind == "O":
            theirs = np.vectorize(lambda date: date.isoformat(), ["O"])(theirs).astype("datetime64[us]")
        near = not any(np.any(abs(own.astype("datetime64[D]") - _EPOCH) > _REACH) for own in (ours, theirs))
        dtype = np.result_type(ours, theirs) if near else np.dtype("datetime64[us]")
        return ours.astype(dtype), theirs.astype(dtype)
    if ours.dtype.kind != "O":
        return ours, theirs
    like = ours.flat[0]
    fields = ("year", "month", "day", "hour", "minute", "second", "microsecond")
    dates = theirs.astype("datetime64[us]").astype(object) if theirs.dtype.kind == "M" else theirs
    moved = np.vectorize(lambda date: like.replace(**{key: getattr(date, key) for key in fields}), ["O"])
    return ours, moved(dates)


def _numbers(old: xr.Dataset, new: xr.Dataset, dim: str, holder: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The labels of both as float64, if both have numbers for labels."""
    if not all(dim in dataset.variables and dataset[dim].dtype.kind in "iuf" for dataset in (old, new)):
        return None
    check_units(dim, old.variables[dim], new.variables[dim], holder)
    _check_distinct(dim, new[dim].values.tolist())
    return old[dim].values.astype(np.float64), new[dim].values.astype(np.float64)


def _check_distinct(dim: str, labels: list) -> None:
    distinct = {label for label in labels if label == label}
    if len(distinct) < len(labels):
        raise DmastError(
            f"{len(labels) - len(distinct)} of the input's labels of {dim} are missing or repeat; drop them"
        )


def _match_grid(old: xr.Dataset, new: xr.Dataset, dim: str, holder: str) -> tuple[Axis, np.ndarray | None]:
    numbers = _numbers(old, new, dim, holder)
    if numbers is None:
        return _match_list(old, new, dim, holder)
    ours, theirs = numbers
    west = -180 if ours.min() < 0 else 0
    longitude = find_axis(old, "longitude", [dim]) == dim
    # A region that straddles the date line, with its labels sorted, has a hole and no jump.
    holed = longitude and _is_ordered(ours) and not _is_ordered(np.unwrap(ours, period=360))
    if longitude and not holed:
        axis, ours, theirs = matching.match_longitudes(ours, theirs)
    else:
        within = matching.tolerance(ours, theirs)
        theirs = (theirs - west + within) % 360 + west - within if holed else theirs
        axis = matching.match_ordered(ours, theirs, within)
    if matching.is_shifted(ours, theirs, axis):
        raise DmastError(
            f"{dim} is {_describe(numbers[0])} in {holder} but {_describe(numbers[1])} in the input, "
            "which is another grid; regrid the input"
        )
    if not np.allclose(ours, numbers[0]):  # Labels that jump at the date line keep their convention.
        theirs = (theirs - west) % 360 + west
    return axis, _narrowed(axis.pick(numbers[0], theirs), old[dim].dtype)


def _is_ordered(labels: np.ndarray) -> bool:
    return bool(np.all(np.diff(labels) > 0) or np.all(np.diff(labels) < 0))


def _narrowed(labels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Labels in the old ones' type, unless that is an integer type which cannot hold them."""
    narrow = labels.astype(dtype)
    return narrow if dtype.kind == "f" or np.array_equal(narrow, labels) else labels


def _describe(labels: np.ndarray) -> str:
    step = f" in steps of {matching.spacing(labels):.6g}" if len(labels) > 1 else ""
    return f"{labels[0]:.6g} to {labels[-1]:.6g}{step}"


def _match_list(old: xr.Dataset, new: xr.Dataset, dim: str, holder: str) -> tuple[Axis, np.ndarray | None]:
    """Stations, levels, members: any new label is welcome."""
    labelled = dim in old.variables
    counting = not labelled or all(
        dim not in d.variables or np.array_equal(d[dim], np.arange(d.sizes[dim])) for d in (old, new)
    )
    if counting and (keys := _identities(old, new, dim)):
        axis = matching.match_names(*keys)
        return axis, np.arange(axis.size) if labelled else None
    if not labelled or dim not in new.variables:
        if old.sizes[dim] != new.sizes[dim]:
            raise DmastError(
                f"{dim} has {old.sizes[dim]} cells in {holder} and {new.sizes[dim]} in the input, and no "
                "labels to match them by; give it a coordinate in both"
            )
        check_positions(old, new, {dim: Axis.same(old.sizes[dim])}, holder)
        return Axis.same(old.sizes[dim]), old[dim].values if labelled else None
    ours, theirs = old[dim].values, new[dim].values
    numbers = _numbers(old, new, dim, holder)
    if numbers and "f" in (ours.dtype.kind, theirs.dtype.kind):
        axis = matching.match_ordered(*numbers, matching.tolerance(*numbers))
    elif numbers and not find_axis(old, "latitude", [dim]):
        axis = matching.match_ordered(ours.astype(np.int64), theirs.astype(np.int64), 0)
    else:
        if (ours.dtype.kind in "iuf") != (theirs.dtype.kind in "iuf"):
            raise DmastError(
                f"the labels of {dim} are like {_keys(ours)[0]!r} in {holder} but like {_keys(theirs)[0]!r} "
                "in the input; convert the input's"
            )
        _check_distinct(dim, _keys(theirs))
        axis = matching.match_names(_keys(ours), _keys(theirs))
    if counting:
        check_positions(old, new, {dim: axis}, holder)
    if numbers:
        return axis, _narrowed(axis.pick(ours, theirs), ours.dtype)
    if ours.dtype.kind in "OUT":
        ours, theirs = ours.astype(object), np.array(_keys(theirs), object)
    return axis, axis.pick(ours, theirs.astype("S") if ours.dtype.kind == "S" else theirs)


def _keys(labels: np.ndarray) -> list:
    """Labels as Python values. Text may have been stored as bytes, and padded."""
    texts = (
        label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels.tolist()
    )
    return [label.strip() if isinstance(label, str) else label for label in texts]


def _identities(old: xr.Dataset, new: xr.Dataset, dim: str) -> tuple[list, list] | None:
    """What tells apart stations that are only numbered: their declared ids, their names, or their places."""
    shared = [
        name
        for name, variable in old.variables.items()
        if name != dim and variable.dims == (dim,) and name in new.variables and new[name].dims == (dim,)
    ]
    choices: list[list[Any]] = [
        [name] for name in shared if old[name].attrs.get("cf_role") == "timeseries_id"
    ]
    choices += [[name] for name in shared if old[name].dtype.kind in "OUST"]
    choices.append([find_axis(old, kind, [dim]) for kind in ("latitude", "longitude")])
    for names in (names for names in choices if set(names) <= set(shared)):
        ours, theirs = (
            list(zip(*(_keys(_rounded(dataset[name].values)) for name in names), strict=True))
            for dataset in (old, new)
        )
        if len(set(ours)) == len(ours) and len(set(theirs)) == len(theirs):
            return ours, theirs
    return None


def _rounded(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype.kind == "f" else values

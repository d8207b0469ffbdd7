"""Bringing later data onto a fitted Filler's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Cube, Data
from dmast.labels.align import Alignment, align
from dmast.labels.times import to_days
from dmast.models.filling.state import Group

#: New steps are learned together with those before them, up to this many in all.
WINDOW_STEPS = 24
CONTEXT_STEPS = 8  # and never fewer than this many before them
_RECENT_VALUES = 2**23  # the most that a Filler keeps of its last steps
_SHORT_VALUES = 2**21  # a record of up to this many is kept whole, so that its model can be chosen again


def is_plain(data: Any) -> bool:
    """Whether `data` is a NumPy or Dask array, which has no labels."""
    return hasattr(data, "shape") and not isinstance(data, xr.DataArray)


def with_labels(data: Any) -> Any:
    """A plain array of (time), (time, station) or (time, ..., y, x) as a DataArray. All else as it is."""
    if not is_plain(data):
        return data
    if not data.ndim:
        raise DmastError("expected an array with time as its first axis, not a single number")
    space = {1: [], 2: ["station"]}.get(data.ndim, ["y", "x"])
    dims = ["time", *(f"level_{number}" for number in range(data.ndim - len(space) - 1)), *space]
    return xr.DataArray(
        data, {dim: np.arange(n) for dim, n in zip(dims[1:], data.shape[1:], strict=True)}, dims
    )


def cube_for(data: Data, group: Group) -> Cube:
    """The group's variables in `data`, laid out as they were in the fit."""
    cube = next(cube for cube in data.cubes if group.names[0] in cube.names)
    if {*cube.extra, *cube.space} != {*group.extra, *group.space}:
        ours, theirs = (", ".join((*own.extra, *own.space)) for own in (group, cube))
        raise DmastError(
            f"{group.names[0]} lies along ({theirs}), but along ({ours}) in the model; rename them"
        )
    mask = cube.mask if (cube.extra, cube.space) == (group.extra, group.space) else None
    variables = {name: data.dataset.variables[name] for name in group.names}
    return replace(cube, variables=variables, extra=group.extra, space=group.space, mask=mask)


def recent_steps(data: Data, loaded: Mapping[Any, xr.Variable] | None, whole: bool) -> xr.Dataset:
    """The labels, and the last steps of the `loaded` fields. With none, the last step is left blank."""
    fields = data.dataset[list(data.fields)]
    steps = len(data.days)
    values = sum(fields[name].size for name in data.fields)
    if data.time not in fields.coords:
        fields = fields.assign_coords({data.time: np.arange(steps)})
    keep = min(WINDOW_STEPS, max(_RECENT_VALUES * steps // values, 1))
    keep = steps if whole and values <= _SHORT_VALUES else keep
    last = {data.time: slice(-keep if loaded else -1, None)}
    fields = fields.isel(last)
    for name in data.fields:
        own = fields.variables[name]
        if loaded:
            held = np.array(loaded[name].isel(last).values, own.dtype)
        else:
            held = np.broadcast_to(own.dtype.type(np.nan), own.shape)
        fields[name] = xr.Variable(own.dims, held, own.attrs)
    beside = [name for name, v in data.dataset.data_vars.items() if data.time not in v.dims and v.ndim == 1]
    return fields.assign({name: data.dataset[name] for name in beside}).compute().drop_encoding()


def numbered(data: Data, recent: xr.Dataset, time: str, learned: int, following: bool) -> Data:
    """Give steps without labels their numbers.

    They count from 0 if they are the whole record again, and end with it if they are its last steps again.
    Otherwise they follow it if `following`, and else count from 0.
    """
    if data.time in data.dataset.coords:
        return data
    steps, name = len(data.days), data.fields[0]
    last = recent.variables[name].isel({time: -1})

    def repeats(step: int) -> bool:
        own = data.dataset.variables[name].isel({data.time: step})
        own = own.isel({dim: slice(size) for dim, size in last.sizes.items()}, missing_dims="ignore")
        return bool(last.notnull().any()) and own.compute().equals(last)

    if steps >= learned and (not following or repeats(learned - 1)):
        first = 0
    elif data.cubes[0].backing == "memory" and steps <= learned and repeats(steps - 1):
        first = learned - steps
    else:
        first = learned if following else 0
    labels = first + np.arange(steps)
    return replace(data, dataset=data.dataset.assign_coords({data.time: labels}), days=labels.astype(float))


@dataclass(frozen=True, eq=False)
class Window:
    """The model's last steps and the new ones, on the labels of both."""

    dataset: xr.Dataset
    fresh: np.ndarray
    moved: dict[str, np.ndarray]
    since: float  # the day on which new positions join


def next_window(recent: xr.Dataset, new: Data, time: str, names: Sequence[str], whole: bool) -> Window:
    """Lay `new` over the `recent` steps. Earlier ones count only if those are the `whole` record."""
    known = to_days(recent[time])
    first_day = float(new.days[0])
    if not whole:
        new = new.isel(slice(min(int(np.searchsorted(new.days, known[0])), len(new.days) - 1), None))
    merged = align(recent, new, time)
    fields = {
        name: merged.overlay(
            recent.variables[name], merged.old_layer(recent.variables[name]), merged.new_layer(name)
        )
        for name in names
    }
    _make_readable(fields, merged, new)
    if sum(field.size for field in fields.values()) <= 2 * _RECENT_VALUES:
        fields = {name: field.load() for name, field in fields.items()}
    dataset = xr.Dataset(fields | _beside(recent, merged, time, names), merged.labels)
    dataset = dataset.set_coords([name for name in recent.coords if name in dataset.variables])
    days = to_days(dataset[time])
    fresh = (merged.axes[time].old < 0) & (whole | (days > known[0]))
    moved = {dim: axis.old for dim, axis in merged.axes.items() if dim != time and (axis.old < 0).any()}
    start = int(fresh.argmax()) if fresh.any() else len(fresh)
    # Positions that come with a past of their own are filled through it.
    past = dataset.isel({time: slice(start)})
    early = start > 0 and any(
        bool(past[name].isel({dim: np.flatnonzero(old < 0)}).notnull().any())
        for name in names
        for dim, old in moved.items()
        if dim in past[name].dims
    )
    return Window(dataset, fresh, moved, first_day if early or not fresh.any() else float(days[start]))


def _make_readable(fields: dict[str, xr.Variable], merged: Alignment, source: Data) -> None:
    """Give overlays the chunks of their `source`, and load them if that is in memory."""
    for cube in source.cubes:
        chunks = dict(zip((cube.time, *cube.space), (cube.chunks[0], *cube.chunks[3:]), strict=False))
        for name in (name for name in cube.names if name in fields):
            dims = merged.new[name].dims[-cube.variables[name].ndim :]
            renamed = zip(cube.variables[name].dims, dims, strict=True)
            fields[name].encoding["preferred_chunks"] = {
                ours: chunks.get(str(own), 1) for own, ours in renamed
            }
            if cube.backing == "memory":
                fields[name].load()


def _beside(recent: xr.Dataset, merged: Alignment, time: str, names: Sequence[str]) -> dict:
    """The numeric and text variables that place or name the cells, on the merged labels."""
    kept = {}
    for name, variable in recent.variables.items():
        if name in names or name in merged.labels or time in variable.dims:
            continue
        layers = [merged.old_layer(variable)]
        if name in merged.new.variables and set(merged.new[name].dims) == set(variable.dims):
            layers.append(merged.new_layer(str(name)))
        grown = any(merged.axes[str(dim)].added for dim in variable.dims if dim in merged.axes)
        kept[name] = merged.overlay(variable, *layers).load() if grown else variable
    return kept


@dataclass(frozen=True, eq=False)
class Placed:
    """Data on the model's labels of space, and the way back to their own."""

    dataset: xr.Dataset
    places: dict[str, np.ndarray]  # where each of the data's own positions lies in `dataset`
    dims: dict[str, tuple]  # each field's dimensions in its own order, under the model's names

    def back(self, arrays: Mapping[str, tuple], cubes: Sequence[Cube], data: Data) -> dict[str, tuple]:
        """Results of (steps, levels, *space) in the model's `cubes`, laid out as the cubes of `data`."""
        ours = {name: cube for cube in cubes for name in cube.names}

        def moved(name: str, cube: Cube, array: Any) -> Any:
            own = ours[name].restore(array, name).isel(self.places, missing_dims="ignore")
            own = own.squeeze(self.dims[name][: -cube.variables[name].ndim])
            theirs = xr.Variable(
                cube.variables[name].dims, own.transpose(*self.dims[name], missing_dims="ignore").data
            )
            return theirs.transpose(cube.time, *cube.extra, *cube.space).data.reshape(
                len(array), *cube.shape[2:]
            )

        return {n: tuple(moved(n, cube, a) for a in arrays[n]) for cube in data.cubes for n in cube.names}


def place(recent: xr.Dataset, data: Data, time: str) -> Placed | None:
    """Put `data` on the labels of `recent`. None if they are there already."""
    merged = align(recent, data, time)
    axes = {dim: axis for dim, axis in merged.axes.items() if dim != time}
    for dim, axis in axes.items():
        if added := int((axis.old < 0).sum()):
            raise DmastError(
                f"{added} of the data's cells along {dim} are new to the model; partial_fit them first"
            )
    dims = {name: merged.new[name].dims for name in data.fields}
    same = all(np.array_equal(axis.new, np.arange(axis.size)) for axis in axes.values())
    if same and all(dims[name] == data.dataset[name].dims for name in data.fields):
        return None
    own = replace(merged, axes=axes)
    fields = {name: own.overlay(merged.new.variables[name], own.new_layer(name)) for name in data.fields}
    _make_readable(fields, merged, data)
    dataset = recent.drop_dims(time).assign(fields).assign_coords({time: merged.new.variables[time]})
    places = {dim: np.argsort(axis.new)[int((axis.new < 0).sum()) :] for dim, axis in axes.items()}
    return Placed(dataset, places, dims)

"""What an input adds to a store and revises in it, and the store's variables with that input taken in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmast.labels.align import Alignment, alike_times
from dmast.labels.matching import Axis
from dmast.labels.output import Flag
from dmast.labels.overlay import Layer, Overlay
from dmast.labels.times import calendar_of, to_days
from dmast.models.filling.outputs import SUFFIXES
from dmast.store.arrays import LINKS, holds_dates
from dmast.store.blockwise import Block, Runner, cut
from dmast.store.living import Stored, damaged


@dataclass(frozen=True, eq=False)
class _StoredLayer(Layer):
    """A field of the store. A chunk that cannot be decompressed is the store's fault, and not the input's."""

    store: str = ""

    def paint(self, out: np.ndarray, key: Mapping[Any, np.ndarray]) -> None:
        try:
            super().paint(out, key)
        except RuntimeError as error:
            raise damaged(self.store, f"a chunk cannot be read ({error})") from error


@dataclass(frozen=True, eq=False)
class Merge:
    """A store and an input on their merged labels. Steps are positions along the merged time."""

    stored: Stored
    alignment: Alignment
    observed: xr.Dataset  # lazy: the observations of both, with every variable that is carried through
    added: np.ndarray  # the new steps
    revised: np.ndarray  # old steps in which an old cell has a new or different observation
    backfilled: np.ndarray  # old steps in which a new cell has an observation

    @property
    def touched(self) -> np.ndarray:
        return np.union1d(self.added, np.union1d(self.revised, self.backfilled))

    @property
    def grown(self) -> dict[str, int]:
        """The number of new labels along each dimension that has any."""
        return {dim: axis.added for dim, axis in self.alignment.axes.items() if axis.added}

    @property
    def moved(self) -> dict[str, np.ndarray]:
        """For each dimension but time that has grown: the old position of each label, or -1."""
        return {dim: self.alignment.axes[dim].old for dim in self.grown if dim != self.stored.time}

    @property
    def steps(self) -> int:
        return self.alignment.axes[self.stored.time].size

    @property
    def last(self) -> np.ndarray:
        return np.array([self.steps - 1])

    @property
    def joining(self) -> float:
        """The day from which new cells are filled: their first observation, or the first new step."""
        first = np.concatenate([self.backfilled, self.added, self.last]).min()
        return float(self.alignment.days[first])

    def filled(self) -> xr.Dataset:
        """Lazy: the store as it is, moved onto the merged labels. New cells have not joined in old steps."""
        variables = {}
        for name in (name + part for name in self.stored.names for part in SUFFIXES):
            old = self.stored.dataset.variables[name]
            blank = Flag.NOT_YET_JOINED if old.dtype.kind == "i" else None
            dtype = self.observed[name].dtype if name in self.stored.names else old.dtype
            layer = _stored_layer(self.stored, self.alignment, name, observed=False)
            variables[name] = _lazy(self.alignment, old, [layer], dtype, blank)
        return self.observed.assign(variables)


def merge(stored: Stored, alignment: Alignment, names: list[str], compared: np.ndarray, run: Runner) -> Merge:
    """Find what the fields `names` of an input change.

    `compared` are the old steps to search for revisions. In all other old steps only new cells are read.
    """
    time = stored.time
    steps = alignment.axes[time]
    added = np.flatnonzero(steps.old < 0)
    shared = np.flatnonzero((steps.old >= 0) & (steps.new >= 0))
    revised, backfilled = np.zeros((2, steps.size), bool)
    fields = {}
    for name in names:
        field, whole = stored.dataset.variables[name], alignment.new_layer(name)
        grown = {
            dim: axis
            for dim, axis in alignment.axes.items()
            if dim != time and dim in field.dims and axis.added
        }
        new_cells = [{time: shared, dim: np.flatnonzero(axis.old < 0)} for dim, axis in grown.items()]
        old_cells = {time: compared} | {dim: np.flatnonzero(axis.old >= 0) for dim, axis in grown.items()}
        layers = [_only(whole, region) for region in ({time: np.union1d(added, compared)}, *new_cells)]
        given = _lazy(alignment, field, layers, np.result_type(field.dtype, whole.variable.dtype))
        scan = partial(_scan, _stored_observations(stored, alignment, name), given, time, run)
        wide = False
        for marks, region in [(revised, old_cells), *((backfilled, region) for region in new_cells)]:
            changed, wider = scan(region)
            marks[changed], wide = True, wide or wider
        # Observations are kept bit for bit, so the store widens for the first that its type would round.
        wide = wide or (given.dtype != field.dtype and scan({time: added})[1])
        layers.insert(0, _stored_layer(stored, alignment, name))
        fields[name] = _lazy(alignment, field, layers, given.dtype if wide else field.dtype)
    observed = _observed(stored, alignment, fields, np.union1d(added, np.flatnonzero(revised | backfilled)))
    return Merge(stored, alignment, observed, added, np.flatnonzero(revised), np.flatnonzero(backfilled))


def unchanged(stored: Stored) -> Merge:
    """The store merged with nothing."""
    old, none = stored.dataset, np.empty(0, int)
    axes = {str(dim): Axis(np.arange(size), np.full(size, -1)) for dim, size in old.sizes.items()}
    labels = {dim: old.variables[dim] for dim in axes if dim in old.variables}
    alignment = Alignment(xr.Dataset(), axes, labels, to_days(old[stored.time]))
    return Merge(stored, alignment, _observed(stored, alignment, {}, none), none, none, none)


def _observed(
    stored: Stored, alignment: Alignment, fields: dict[str, xr.Variable], touched: np.ndarray
) -> xr.Dataset:
    """All but the errors and flags. Fields that are not among `fields` have only the store's observations."""
    old, variables = stored.dataset, {}
    derived = {name + suffix for name in stored.names for suffix in SUFFIXES[1:]}
    for name in (str(name) for name in old.variables if name not in derived):
        if name in fields:
            variables[name] = fields[name]
        elif name in stored.names:
            variables[name] = _stored_observations(stored, alignment, name)
        elif name in alignment.labels:
            variables[name] = alignment.labels[name]
        else:
            variables[name] = _carried(stored, alignment, name, touched)
    return xr.Dataset(variables, attrs=old.attrs).set_coords(list(old.coords))


def _stored_layer(stored: Stored, alignment: Alignment, name: str, observed: bool = True) -> Layer:
    variables = stored.dataset.variables
    layer = alignment.old_layer(variables[name], variables[f"{name}_flag"] if observed else None)
    return _StoredLayer(**vars(layer), store=str(stored.place))


def _stored_observations(stored: Stored, alignment: Alignment, name: str) -> xr.Variable:
    field = stored.dataset.variables[name]
    return _lazy(alignment, field, [_stored_layer(stored, alignment, name)], field.dtype)


def _only(layer: Layer, kept: dict[str, np.ndarray]) -> Layer:
    """The layer at some merged positions alone."""
    positions = dict(layer.positions)
    for dim, at in kept.items():
        positions[dim] = np.full_like(layer.positions[dim], -1)
        positions[dim][at] = layer.positions[dim][at]
    return replace(layer, positions=positions)


def _lazy(
    alignment: Alignment, like: xr.Variable, layers: list[Layer], dtype: np.dtype, blank: Any = None
) -> xr.Variable:
    variable = Overlay(layers, alignment.sizes(like), np.dtype(dtype), blank).to_variable(like.attrs)
    variable.encoding = {
        key: like.encoding[key] for key in (*LINKS, "preferred_chunks") if key in like.encoding
    }
    return variable


def _scan(
    before: xr.Variable, given: xr.Variable, time: str, run: Runner, region: dict[str, np.ndarray]
) -> tuple[np.ndarray, bool]:
    """The steps of a region in which `given` differs, and whether the old type would round any such value."""
    if not region[time].size:
        return region[time], False
    before, given = before.isel(region), given.isel(region)
    chunks = [before.encoding["preferred_chunks"][dim] for dim in before.dims]
    blocks = cut([slice(0, size) for size in before.shape], chunks)
    found = run("comparing", _differences, (before, given, before.get_axis_num(time)), blocks)
    return region[time][np.concatenate([steps for steps, _ in found])], any(wide for _, wide in found)


def _differences(shared: tuple[xr.Variable, xr.Variable, int], block: Block) -> tuple[np.ndarray, bool]:
    before, given, axis = shared
    old, new = before[block].values, given[block].values
    differs = ~np.isnan(new) & (new != old)
    with np.errstate(over="ignore"):
        wide = bool(np.any(differs & (new.astype(old.dtype) != new)))
    steps = np.moveaxis(differs, axis, 0).reshape(differs.shape[axis], -1).any(axis=1)
    return block[axis].start + np.flatnonzero(steps), wide


def _carried(stored: Stored, alignment: Alignment, name: str, touched: np.ndarray) -> xr.Variable:
    """A variable that is not filled. The input gives it the `touched` steps, and new cells."""
    old, time = stored.dataset.variables[name], stored.time
    if not set(old.dims) & set(alignment.axes):
        return old
    new = _counterpart(stored, alignment, name)
    if new is not None and holds_dates(old):
        ours, theirs = alike_times(old.values, new.values)
        old, new = old.copy(data=ours), new.copy(data=theirs)
    layers, dtype = [alignment.old_layer(old)], old.dtype
    if new is not None:
        given = Layer(new, {dim: axis.new for dim, axis in alignment.axes.items()})
        layers = [*layers, _only(given, {time: touched})] if time in old.dims else [given, *layers]
        if old.dtype.kind == new.dtype.kind and old.dtype.kind in "iuSm":
            dtype = np.result_type(old.dtype, new.dtype)
    variable = _lazy(alignment, old, layers, np.dtype(object) if dtype.kind in "UT" else dtype)
    if time in old.dims and old.dtype.kind == "O" and holds_dates(old):
        # cftime has no missing date: a step that came without its bounds gets its own time for them.
        variable = variable.load()
        own_time = alignment.labels[time].set_dims(variable.sizes).values
        variable.values = np.where(variable.values == "", own_time, variable.values)
    return variable


def _counterpart(stored: Stored, alignment: Alignment, name: str) -> xr.Variable | None:
    """The input's version of a carried variable, if it has one of the same form."""
    old = stored.dataset.variables[name]
    variables = alignment.new.variables
    new = variables.get(name, variables.get(name.removesuffix("_input")))
    if new is None:
        return None
    new = new.to_base_variable()
    if stored.time in old.dims and stored.time not in new.dims and alignment.new.sizes[stored.time] == 1:
        new = new.set_dims((stored.time, *new.dims))
    if old.dtype.kind == "m" and new.dtype.kind in "iuf":  # Files are read with their durations as numbers.
        new = xr.decode_cf(xr.Dataset({"span": new}), decode_timedelta=True).span.variable
    if holds_dates(old) or holds_dates(new):
        alike = holds_dates(old) and holds_dates(new) and calendar_of(old) == calendar_of(new)
    else:
        kinds = {old.dtype.kind, new.dtype.kind}
        alike = len(kinds) == 1 or kinds <= set("biuf") or kinds <= set("OUT")
    fits = all(dim in alignment.axes or new.sizes.get(dim) == size for dim, size in old.sizes.items())
    return new if alike and fits and set(new.dims) == set(old.dims) else None

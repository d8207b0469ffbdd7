"""Give a store its merged labels: in place where they only append, else as a new store beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cftime
import numpy as np
import xarray as xr
import zarr
from zarr.abc.store import Store

from dmast.errors import DmastError
from dmast.models.filling.outputs import SUFFIXES
from dmast.models.filling.state import Group
from dmast.store.arrays import create_arrays, holds_dates, open_array, quietly
from dmast.store.blockwise import Block, Runner, cut, runs
from dmast.store.chunks import carried_chunks, regrown_chunks
from dmast.store.journal import Journal
from dmast.store.living import Stored
from dmast.store.merge import Merge
from dmast.store.place import Place
from dmast.store.publish import Draft
from dmast.store.root import MODEL, consolidate, members, read_root, strangers, with_members

_TICKS = {"microseconds": "us", "nanoseconds": "ns"}


@dataclass(frozen=True)
class Staged:
    """The next state of a store, unseen until `publish`."""

    place: Place  # holds what has been written
    store: Store  # shows all of the next state
    root: Callable[[], dict[str, Any]]
    commit: Callable[[], None]

    def publish(self, attributes: dict[str, Any]) -> None:
        root = self.root()
        consolidate(self.place, root | {"attributes": root["attributes"] | attributes})
        self.commit()


def stage(merged: Merge, groups: Sequence[Group], run: Runner, keep_filled: bool) -> Staged:
    """Lay out the merged store: labels, carried variables, and with `keep_filled` the fields as they were."""
    filled = merged.filled()
    chunks = _field_chunks(merged, groups)
    with quietly():
        if _fits_in_place(merged, filled, chunks):
            return _append(merged, filled, run)
        return _rewrite(merged, filled, chunks, run, keep_filled)


def _field_chunks(merged: Merge, groups: Sequence[Group]) -> dict[str, tuple[int, ...]]:
    chunks: dict[str, tuple[int, ...]] = {}
    for group in groups:
        for name in group.names:
            old = merged.stored.dataset[name].encoding["preferred_chunks"]
            own = regrown_chunks(old, merged.observed[name].sizes, merged.stored.time, group.space)
            chunks |= {name + suffix: own for suffix in SUFFIXES}
    return chunks


def _fits_in_place(merged: Merge, filled: xr.Dataset, chunks: dict[str, tuple[int, ...]]) -> bool:
    if not all(axis.appends for axis in merged.alignment.axes.values()):
        return False
    for name, old in merged.stored.dataset.variables.items():
        new = filled.variables[name]
        if name in chunks and chunks[str(name)] != tuple(old.encoding["chunks"]):
            return False
        if old.dtype.kind == "m" or holds_dates(old):
            if not _ticks_hold(_tick(old), new):
                return False
        elif (old.dtype != new.dtype and new.dtype.kind != "O") or _is_packed(old):
            return False
    return True


def _is_packed(stored: xr.Variable) -> bool:
    """Whether floats are stored as other numbers, as those of a variable that the user has added may be."""
    scaled = "scale_factor" in stored.encoding or "add_offset" in stored.encoding
    return stored.dtype.kind == "f" and (scaled or stored.encoding["dtype"].kind != "f")


def _ticks_hold(tick: str | None, times: xr.Variable) -> bool:
    """Whether whole numbers of `tick` hold the times exactly."""
    if tick is None or times.dtype.kind == "O":
        return tick is not None
    if tick == "ns":  # Times that lie beyond the reach of nanoseconds come in another unit.
        return np.datetime_data(times.dtype)[0] == "ns"
    return not np.any(_rounded(times.values, tick) < times.values)


def _tick(stored: xr.Variable) -> str | None:
    """NumPy's name for the unit in which times are stored, if they are stored as `create_arrays` does it."""
    unit, _, origin = str(stored.encoding.get("units")).partition(" since ")
    ours = origin in ("", "1970-01-01", "1970-01-01 00:00:00.000000")
    return _TICKS.get(unit) if ours and stored.encoding.get("dtype") == np.int64 else None


def _rounded(times: np.ndarray, tick: str) -> np.ndarray:
    return times.astype(f"{times.dtype.kind}8[{tick}]")


def _encoded(values: np.ndarray, encoding: dict[str, Any]) -> np.ndarray:
    if values.dtype.kind in "mM":
        return _rounded(values, encoding["tick"]).view(np.int64)
    if encoding["tick"]:
        return np.asarray(cftime.date2num(values, encoding["units"], encoding["calendar"]), np.int64)
    return values


def _copy(shared: tuple[xr.Variable, zarr.Array, dict[str, Any]], block: Block) -> None:
    variable, array, encoding = shared
    array[block] = _encoded(variable[block].values, encoding)


def _append(merged: Merge, filled: xr.Dataset, run: Runner) -> Staged:
    stored, time = merged.stored, merged.stored.time
    journal = Journal(stored.place)
    store = journal.overlay()
    fields = {name + part for name in stored.names for part in SUFFIXES}
    for name, old in stored.dataset.variables.items():
        new = filled.variables[name]
        parts = {
            dim: [slice(old.sizes[dim], size)] for dim, size in new.sizes.items() if size > old.sizes[dim]
        }
        if name in fields:
            parts.pop(time, None)  # Filling writes the new steps.
        elif time in old.dims and name != time:
            parts[time] = runs(merged.touched)
        elif old.ndim == 1 and old.dtype.kind == "f" and not old.equals(new[: old.size]):
            parts = {old.dims[0]: [slice(0, new.size)]}  # such as a station's position, given late
        if new.shape == old.shape and not any(parts.values()):
            continue
        array = open_array(store, name)
        if new.shape != old.shape:
            array.resize(new.shape)
        encoding = {key: old.encoding.get(key) for key in ("units", "calendar")} | {"tick": _tick(old)}
        for dim, part in ((dim, part) for dim, slices in parts.items() for part in slices):
            region = [part if own == dim else slice(0, size) for own, size in new.sizes.items()]
            run("growing", _copy, (new, array, encoding), cut(region, array.chunks))
    return Staged(journal.files, store, lambda: _listing_all(stored), lambda: journal.commit(MODEL))


def _listing_all(stored: Stored) -> dict[str, Any]:
    """The store's root. Another program, in editing it, may have dropped its consolidated metadata."""
    root = read_root(stored.place)
    if members(root):
        return root
    return with_members(
        root, {str(name): read_root(stored.place / str(name)) for name in stored.dataset.variables}
    )


def _rewrite(
    merged: Merge, filled: xr.Dataset, chunks: dict[str, tuple[int, ...]], run: Runner, keep_filled: bool
) -> Staged:
    place = merged.stored.place
    if foreign := strangers(place, map(str, merged.stored.dataset.variables)):
        raise DmastError(
            f"this update must write {place} anew, and would lose {', '.join(foreign)} in it; move that away"
        )
    draft = Draft(place)
    streamed = chunks | {
        name: carried_chunks(variable.sizes, merged.stored.time)
        for name, variable in filled.variables.items()
        if name not in chunks and variable.dtype.kind in "biuf" and variable.ndim > 1 and variable.size
    }
    store = draft.place.zarr()
    for name, sink in create_arrays(store, filled, streamed).items():
        if keep_filled or name not in chunks:
            blocks = cut([slice(0, size) for size in sink.array.shape], sink.array.chunks)
            run("copying", _copy, (filled.variables[name], sink.array, {"tick": None}), blocks)
    return Staged(draft.place, store, lambda: read_root(draft.place), draft.publish)

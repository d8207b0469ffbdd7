"""What MAST and T-MAST accept as a tensor, and how its rows are matched to the factors' rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from dmast.algebra.kernel import Box, Factors, refilled
from dmast.blocks.theta import refill_lazily
from dmast.errors import DmastError
from dmast.labels.matching import match_names, nearest, tolerance


@dataclass(frozen=True)
class Mode:
    """One mode's name and the labels of its rows. Plain arrays have neither."""

    name: Hashable | None = None
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Snapshot:
    """A tensor that has not been read yet, with its modes in the model's order."""

    values: Any  # a NumPy array, a Dask array, or an xarray Variable that may still be on disk
    modes: tuple[Mode, ...]

    @classmethod
    def of(cls, data: Any, known: Sequence[Mode] = ()) -> "Snapshot":
        """Take NumPy, Dask, xarray, or a stored array such as Zarr's. Named modes follow `known`."""
        if isinstance(data, xr.Dataset):
            raise DmastError("this model takes one array; pass dataset[name] or dataset.to_dataarray()")
        values = data.variable if isinstance(data, xr.DataArray) else as_array(data)
        if values.dtype.kind not in "biuf":
            raise DmastError(f"the tensor holds {values.dtype} values; pass real numbers, with NaN at gaps")
        if not all(size > 0 for size in values.shape):
            raise DmastError(f"the tensor has shape {values.shape}; every mode needs a known size above 0")
        if known and values.ndim != len(known):
            raise DmastError(f"the tensor has {values.ndim} modes and the model has {len(known)}; call fit")
        if not isinstance(data, xr.DataArray):
            return cls(values, (Mode(),) * values.ndim)
        names = [mode.name for mode in known if mode.name is not None] or list(data.dims)
        if set(names) != set(data.dims):
            raise DmastError(
                f"the dimensions are {data.dims} and the model's are {tuple(names)}; rename them"
            )
        modes = [Mode(name, data[name].to_numpy() if name in data.indexes else None) for name in names]
        return cls(data.variable.transpose(*names), tuple(modes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def following(self, known: Sequence[Mode], sizes: Sequence[int]) -> "Snapshot":
        """The same tensor with each mode's known rows first, in the order in which they were learned."""
        values, modes = self.values, []
        for axis, (mode, before, size) in enumerate(zip(self.modes, known, sizes, strict=True)):
            rows = rows_of(mode, before, self.shape[axis], size)
            if (found := len(np.unique(rows[rows >= 0]))) < size:
                raise DmastError(
                    f"{describe(mode, axis)} has only {found} of the {size} rows that the model has; "
                    "modes may only grow, so pass all of each, or call fit to start afresh"
                )
            order = np.argsort(np.where(rows < 0, size, rows), kind="stable")
            if np.any(np.diff(order) < 0):
                values = values[(slice(None),) * axis + (order,)]
            name = before.name if mode.name is None else mode.name
            if mode.labels is not None:
                modes.append(Mode(name, mode.labels[order]))
            else:
                modes.append(Mode(name, before.labels if len(order) == size else None))
        return Snapshot(values, tuple(modes))

    def part(self, box: Box) -> np.ndarray | da.Array:
        """One sub-tensor: a view of what is in memory, and otherwise still unread."""
        part = self.values[box]
        if not isinstance(part, xr.Variable):
            return part
        return part.data if part._in_memory or part.chunks else part.chunk("auto").data

    def filled(self, factors: Factors, like: Any) -> Any:
        """The tensor with the model of `factors` in its gaps, as the same kind of object as `like`."""
        values = self.values.data if isinstance(self.values, xr.Variable) else self.values
        result = refill_lazily(values, factors) if isinstance(values, da.Array) else refilled(values, factors)
        if not isinstance(like, xr.DataArray):
            return result
        # The input's packing may have no room for the filled values, so its encoding is left behind.
        variable = xr.Variable(self.values.dims, result, like.attrs).transpose(*like.dims)
        return xr.DataArray(variable, coords=like.coords, name=like.name)


def as_array(data: Any) -> np.ndarray | da.Array:
    """NumPy and Dask arrays as they are, stored arrays through Dask, and nested lists through NumPy."""
    if isinstance(data, np.ndarray | da.Array):
        return np.asarray(data) if isinstance(data, np.matrix) else data
    if all(hasattr(data, name) for name in ("shape", "dtype", "chunks")):
        return da.from_array(data, name=False)
    return np.asarray(data)


def rows_of(mode: Mode, known: Mode, size: int, known_size: int) -> np.ndarray:
    """For each of a mode's `size` rows, the factor's row, or -1. Without labels, position decides."""
    ours, theirs = known.labels, mode.labels
    if ours is None or theirs is None or _same_start(ours, theirs):
        return np.where(np.arange(size) < known_size, np.arange(size), -1)
    if len(set(ours.tolist())) < len(ours) or len(set(theirs.tolist())) < len(theirs):
        raise DmastError(
            f"{mode.name!r} has a label twice, so its rows cannot be matched; make them distinct"
        )
    if ours.dtype.kind == "f" and theirs.dtype.kind in "iuf":
        return nearest(ours, theirs, tolerance(ours, theirs))
    if ours.dtype.kind == theirs.dtype.kind and ours.dtype.kind in "mM":
        ours, theirs = (labels.astype(np.result_type(ours, theirs)) for labels in (ours, theirs))
    return match_names(theirs.tolist(), ours.tolist()).new[:size]


def _same_start(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return (
        ours.dtype == theirs.dtype
        and len(theirs) >= len(ours)
        and ours.tolist() == theirs[: len(ours)].tolist()
    )


def describe(mode: Mode, axis: int) -> str:
    """A mode's name for a message."""
    return f"mode {axis}" if mode.name is None else repr(mode.name)

"""One variable whose steps lie in many files, in any order, as a single lazy array."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from xarray.core import indexing

from dmast.errors import DmastError
from dmast.labels.gaps import GapRule, float_type

# Two threads must not read and close the same file at once. NetCDF reads take turns in any case.
_CLOSING = threading.Lock()


@dataclass(frozen=True)
class Piece:
    """The steps of a variable that one input holds."""

    variable: xr.Variable  # lacks the time dimension if the input holds a single step as a scalar
    rule: GapRule | None  # None for a variable that is only carried through
    origin: str
    close: Callable[[], None] | None = None  # set if the file is not to stay open

    def read(self, key: dict[str, slice | np.ndarray], dims: tuple[str, ...]) -> np.ndarray:
        """The cleaned values of a region, with their axes in the order of `dims`."""
        region = self.variable.isel(key, missing_dims="ignore")
        try:
            if self.close is None:
                region = region.compute(scheduler="synchronous")
            else:
                with _CLOSING:
                    region = region.compute()
                    self.close()
        except (OSError, RuntimeError) as error:
            raise DmastError(f"cannot read {self.origin}: it is truncated or damaged ({error})") from error
        values = region.values if region.dims == dims else region.set_dims(dims).values
        return values if self.rule is None else self.rule.apply(values)


class Stack(xr.backends.BackendArray):
    """Pieces laid along time. A step that several hold is their union, and one that none holds is a gap."""

    def __init__(
        self, pieces: list[Piece], steps: list[np.ndarray], sizes: dict[str, int], time: str
    ) -> None:
        """`steps` gives, for each piece, the position in the whole record of each of its own steps."""
        self.pieces, self.time = pieces, time
        self.dims, self.shape = tuple(sizes), tuple(sizes.values())
        self.target = np.concatenate(steps)
        self.piece = np.repeat(np.arange(len(steps)), [len(own) for own in steps])
        self.source = np.concatenate([np.arange(len(own)) for own in steps])
        self.whole = len(np.unique(self.target)) == sizes[time]
        dtype = np.result_type(*{piece.variable.dtype for piece in pieces})
        floating = pieces[0].rule is not None or (not self.whole and dtype.kind in "iub")
        self.dtype = float_type(dtype) if floating else dtype

    def to_variable(self) -> xr.Variable:
        return xr.Variable(self.dims, indexing.LazilyIndexedArray(self))

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple) -> np.ndarray:
        single = tuple(axis for axis, part in enumerate(key) if isinstance(part, int | np.integer))
        parts = {
            dim: slice(part, part + 1) if axis in single else part
            for axis, (dim, part) in enumerate(zip(self.dims, key, strict=True))
        }
        axis = self.dims.index(self.time)
        wanted, repeats = np.unique(np.arange(self.shape[axis])[parts[self.time]], return_inverse=True)
        values = self._gather(parts, wanted, axis)
        if not np.array_equal(repeats, np.arange(len(wanted))):
            values = values.take(repeats, axis)
        return values.squeeze(single)

    def _gather(self, parts: dict, wanted: np.ndarray, axis: int) -> np.ndarray:
        entries = np.flatnonzero(np.isin(self.target, wanted))
        places = np.searchsorted(wanted, self.target[entries])
        shape = [len(np.arange(size)[parts[dim]]) for dim, size in zip(self.dims, self.shape, strict=True)]
        shape[axis] = len(wanted)
        out = np.empty(shape, self.dtype)
        if not self.whole:
            out[...] = {"f": np.nan, "M": "NaT", "m": "NaT"}.get(self.dtype.kind, "")
        by_step, written = np.moveaxis(out, axis, 0), np.zeros(len(wanted), bool)
        for index in np.unique(self.piece[entries]):
            own = self.piece[entries] == index
            values = self.pieces[index].read(
                {**parts, self.time: as_slice(self.source[entries[own]])}, self.dims
            )
            if own.all() and np.array_equal(places, np.arange(len(wanted))):
                return values.astype(self.dtype, copy=False)
            for place, step in zip(places[own], np.moveaxis(values, axis, 0), strict=True):
                if not written[place]:
                    by_step[place], written[place] = step, True
                elif self.dtype.kind == "f":
                    by_step[place] = np.where(np.isnan(by_step[place]), step, by_step[place])
        return out

    def conflict(self) -> tuple[int, str, str] | None:
        """The first step that is held twice with different observations, and where the two lie."""
        for step in np.flatnonzero(np.bincount(self.target) > 1):
            seen: list[tuple[Piece, np.ndarray]] = []
            for entry in np.flatnonzero(self.target == step):
                piece, at = self.pieces[self.piece[entry]], self.source[entry]
                values = piece.read({self.time: slice(at, at + 1)}, self.dims)
                for other, known in seen:
                    # Two packings of one value differ by up to half a step of each.
                    slack = sum(p.rule.resolution for p in (piece, other) if p.rule) * 0.501
                    if (np.abs(values - known) > slack + 2e-7 * np.abs(known)).any():
                        return int(step), other.origin, piece.origin
                seen.append((piece, values))
        return None


def as_slice(positions: np.ndarray) -> slice | np.ndarray:
    """Positions as a slice, if they are consecutive, which files read much faster."""
    first, count = int(positions[0]), len(positions)
    return slice(first, first + count) if np.all(np.diff(positions) == 1) else positions

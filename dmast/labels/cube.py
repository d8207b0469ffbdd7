"""Fields that share their dimensions, seen as one array of (steps, variables, levels, *space)."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
import xarray as xr

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Cube:
    """Reads regions of its fields in the models' layout, and puts results back in the user's.

    Dimensions that are neither time nor space, such as depth or member, are flattened into levels.
    """

    variables: dict[str, xr.Variable]
    time: str
    extra: tuple[str, ...]
    space: tuple[str, ...]  # (y, x), (station,), or () for a lone series, which counts as one station
    periodic: bool  # whether x closes round the globe
    positions: np.ndarray | None  # of stations: (n, d) Cartesian, in km if from latitude and longitude
    mask: np.ndarray | None  # the user's: bool (levels, *space), true where gaps are to be filled
    valid: tuple[tuple[float, float], ...]  # each variable's declared range

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.variables)

    @property
    def _first(self) -> xr.Variable:
        return next(iter(self.variables.values()))

    @property
    def _dims(self) -> tuple[str, ...]:
        return (self.time, *self.extra, *self.space)

    def _lay_out(self, lengths: Any, variables: int) -> tuple[int, ...]:
        space = [lengths[dim] for dim in self.space] or [1]
        return (lengths[self.time], variables, prod(lengths[dim] for dim in self.extra), *space)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._lay_out(self._first.sizes, len(self.variables))

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(variable.dtype for variable in self.variables.values()))

    @property
    def backing(self) -> Literal["memory", "file", "dask"]:
        if any(variable.chunks is not None for variable in self.variables.values()):
            return "dask"
        return "memory" if all(variable._in_memory for variable in self.variables.values()) else "file"

    @property
    def chunks(self) -> tuple[int, ...]:
        """The source's chunk length along each axis of `shape`. Reading part of a chunk costs all of it."""
        first = self._first
        stored = {dim: max(lengths) for dim, lengths in first.chunksizes.items()}
        stored = stored or first.encoding.get("preferred_chunks", {})
        return self._lay_out({dim: min(stored.get(dim, size), size) for dim, size in first.sizes.items()}, 1)

    def read(
        self, steps: slice | np.ndarray = _ALL, levels: slice = _ALL, *space: slice | np.ndarray
    ) -> np.ndarray:
        """The values of a region. They may be a view of the user's data, and must not be changed."""
        key = {self.time: steps, **dict(zip(self.space, space, strict=False))}
        if len(self.extra) > 1:
            lengths = [self._first.sizes[dim] for dim in self.extra]
            index = np.unravel_index(np.arange(prod(lengths))[levels], lengths)
            # Read the box round the wanted levels once, and pick them out of it.
            key |= {dim: slice(at.min(), at.max() + 1) for dim, at in zip(self.extra, index, strict=True)}
            picked = np.ravel_multi_index([at - at.min() for at in index], [np.ptp(at) + 1 for at in index])
        else:
            key |= dict.fromkeys(self.extra, levels)
        arrays = [
            self._flatten(variable.isel(key).compute(scheduler="synchronous"))
            for variable in self.variables.values()
        ]
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)
        return values[:, :, picked] if len(self.extra) > 1 else values

    def to_dask(self, chunks: tuple[int, ...] | None = None) -> Any:
        """The whole cube as a Dask array, chunked as the source is unless `chunks` are given."""
        import dask.array as da

        steps, _, _, *space = chunks or self.chunks
        lengths = {self.time: steps, **dict(zip(self.space, space, strict=False))}
        chunked = [v if v.chunks is not None else v.chunk(lengths) for v in self.variables.values()]
        array = da.concatenate([self._flatten(variable) for variable in chunked], axis=1)
        return array.rechunk(chunks) if chunks else array

    def _flatten(self, variable: xr.Variable) -> Any:
        return variable.transpose(*self._dims).data.reshape(self._lay_out(variable.sizes, 1))

    def restore(self, array: Any, name: str | None = None) -> xr.Variable:
        """An array of (steps, levels, *space), NumPy or Dask, in the dimensions and order of a field."""
        field = self._first if name is None else self.variables[name]
        shape = (array.shape[0], *(field.sizes[dim] for dim in self._dims[1:]))
        return xr.Variable(self._dims, array.reshape(shape)).transpose(*field.dims)

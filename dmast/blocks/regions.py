"""Reading a region of a cube of (steps, variables, levels, *space) within a known amount of memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

import numpy as np
import zarr

from dmast.blocks.running import each

#: A region is read in pieces of whole chunks, of about this many values.
PIECE_VALUES = 2**21


class Source(Protocol):
    """Anything that gives boxes of a cube. Reading part of a chunk costs all of it."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def chunks(self) -> tuple[int, ...]: ...
    def read(self, steps: slice, levels: slice, *space: slice) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Stored:
    """A Zarr array as a source."""

    array: zarr.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype).newbyteorder("=")

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.array.chunks

    def read(self, steps: slice, levels: slice, *space: slice) -> np.ndarray:
        return np.asarray(self.array[steps, :, levels, *space])


@dataclass(frozen=True, eq=False)
class Persisted:
    """A Dask array whose chunks are held by a cluster, as a source for that cluster's own tasks."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.array.chunksize

    def read(self, steps: slice, levels: slice, *space: slice) -> np.ndarray:
        from distributed import worker_client

        with worker_client() as client:
            return client.compute(self.array[steps, :, levels, *space]).result()


@dataclass(frozen=True, eq=False)
class Region:
    """Values in memory, with the increasing positions in the cube that they have along each axis."""

    values: np.ndarray
    start: int  # the first step
    index: tuple[np.ndarray, ...]  # along levels and space

    @classmethod
    def whole(cls, values: np.ndarray) -> "Region":
        return cls(values, 0, tuple(np.arange(size) for size in values.shape[2:]))

    def take(self, steps: range, index: Sequence[np.ndarray]) -> np.ndarray:
        """The values at these positions of the cube: a view if they have no holes."""
        places = [np.searchsorted(held, wanted) for held, wanted in zip(self.index, index, strict=True)]
        return pick(self.values[steps.start - self.start : steps.stop - self.start], places)


def compact(positions: np.ndarray) -> slice | np.ndarray:
    """The positions as a slice, if they count up by one."""
    first, count = int(positions[0]), len(positions)
    in_order = positions[-1] - first + 1 == count and bool((positions[1:] > positions[:-1]).all())
    return slice(first, first + count) if in_order else positions


def pick(values: np.ndarray, index: Sequence[np.ndarray]) -> np.ndarray:
    """Select positions along each of the last axes of `values`."""
    parts = [compact(positions) for positions in index]
    slices: tuple = (..., *(part if isinstance(part, slice) else slice(None) for part in parts))
    values = values[slices]
    for axis, part in enumerate(parts, values.ndim - len(parts)):
        if not isinstance(part, slice):
            values = values[(slice(None),) * axis + (part,)]
    return values


def piece_shape(shape: Sequence[int], chunks: Sequence[int], values: int) -> tuple[int, ...]:
    """A box of whole chunks and all variables, of at most `values` values unless one chunk holds more."""
    piece = [min(chunk, size) for chunk, size in zip(chunks, shape, strict=True)]
    piece[1] = shape[1]
    for axis in reversed(range(len(piece))):
        piece[axis] = min(piece[axis] * max(values // math.prod(piece), 1), shape[axis])
    return tuple(piece)


def read_region(source: Source | Region, steps: range, index: Sequence[np.ndarray], team: int = 1) -> Region:
    """Read the increasing positions `index`, each chunk once. What is in memory already is not copied."""
    if isinstance(source, Region):
        return source
    wanted = [np.arange(steps.start, steps.stop), *index]
    extent = [len(wanted[0]), source.shape[1], *(at[-1] - at[0] + 1 for at in index)]
    padded = [-(-size // chunk) * chunk for size, chunk in zip(extent, source.chunks, strict=True)]
    padded[1] = source.shape[1]
    length, _, *widths = piece_shape(padded, source.chunks, PIECE_VALUES)
    chunks = [source.chunks[0], *source.chunks[2:]]
    parts = [_pieces(*axis) for axis in zip(wanted, [length, *widths], chunks, strict=True)]

    def read(places: tuple[slice, ...]) -> np.ndarray:
        own = [at[place] for at, place in zip(wanted, places, strict=True)]
        box = source.read(*(slice(int(at[0]), int(at[-1]) + 1) for at in own))
        return pick(box, [at - at[0] for at in own[1:]])

    def fetch(places: tuple[slice, ...]) -> None:
        values[places[0], :, *places[1:]] = read(places)

    pieces = list(product(*parts))
    if len(pieces) == 1:
        return Region(read(pieces[0]), steps.start, tuple(index))
    values = np.empty((len(steps), source.shape[1], *map(len, index)), source.dtype)
    for _ in each(fetch, pieces, team):
        pass
    return Region(values, steps.start, tuple(index))


def _pieces(positions: np.ndarray, width: int, chunk: int) -> list[slice]:
    """Runs of `positions` that lie within `width`, start at chunks' edges, and skip no whole chunk."""
    numbers = positions // chunk
    cuts = (np.diff((numbers - numbers[0]) // -(-width // chunk)) > 0) | (np.diff(numbers) > 1)
    edges = [0, *(np.flatnonzero(cuts) + 1).tolist(), len(positions)]
    return list(map(slice, edges[:-1], edges[1:]))

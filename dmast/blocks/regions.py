"""Reading a region of a cube of (steps, variables, levels, *space) within a known amount of memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product, starmap
from typing import Any

import numpy as np

from dmast.blocks.running import each

#: A region is read in pieces of whole chunks, of about this many values.
_PIECE_VALUES = 2**21


#: For each axis of a cube, the positions at which its chunks start, and then its size.
Edges = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """Anything that gives boxes of a cube. Reading part of a chunk costs all of it."""

    read: Callable[..., np.ndarray]  # of slices along steps, levels and space
    dtype: np.dtype
    edges: Edges

    @classmethod
    def of_array(cls, array: Any, edges: Edges) -> "Source":
        """A Zarr array, or anything else that slices into values."""
        return cls(partial(_slice, array), np.dtype(array.dtype).newbyteorder("="), edges)

    @classmethod
    def of_persisted(cls, array: Any, edges: Edges) -> "Source":
        """A Dask array whose chunks are held by a cluster, as a source for that cluster's own tasks."""
        return cls(partial(_gather, array), array.dtype, edges)


def _slice(array: Any, steps: slice, *cells: slice) -> np.ndarray:
    return np.asarray(array[steps, :, *cells])


def _gather(array: Any, steps: slice, *cells: slice) -> np.ndarray:
    from distributed import worker_client

    with worker_client() as client:
        return client.compute(array[steps, :, *cells]).result()


def regular_edges(shape: Sequence[int], chunks: Sequence[int]) -> Edges:
    return tuple(
        np.append(np.arange(0, size, chunk), size) for size, chunk in zip(shape, chunks, strict=True)
    )


def boxes_between(edges: Sequence[np.ndarray]) -> Iterator[tuple[slice, ...]]:
    return product(*(list(starmap(slice, pairwise(axis.tolist()))) for axis in edges))


def longest_chunks(edges: Edges) -> tuple[int, ...]:
    return tuple(int(np.diff(axis).max()) for axis in edges)


def grouped_edges(edges: np.ndarray, length: int) -> np.ndarray:
    """The edges that cut the axis into runs of at most `length`, or of one chunk if that is longer."""
    kept = [0]
    while kept[-1] < len(edges) - 1:
        kept.append(max(int(np.searchsorted(edges, edges[kept[-1]] + length, "right")) - 1, kept[-1] + 1))
    return edges[kept]


def touched(edges: np.ndarray, starts: Any, stops: Any) -> int:
    """The summed lengths of the chunks that each of these runs of positions lies in."""
    return int(
        (edges[np.searchsorted(edges, stops)] - edges[np.searchsorted(edges, starts, "right") - 1]).sum()
    )


@dataclass(frozen=True, eq=False)
class Region:
    """Values in memory, with the increasing positions in the cube that they have along each axis."""

    values: np.ndarray
    steps: np.ndarray
    index: tuple[np.ndarray, ...]  # along levels and space

    @classmethod
    def whole(cls, values: np.ndarray) -> "Region":
        return cls(values, np.arange(len(values)), tuple(np.arange(size) for size in values.shape[2:]))

    def take(self, steps: range, index: Sequence[np.ndarray]) -> np.ndarray:
        """The values at these positions of the cube: a view if they have no holes."""
        places = [np.searchsorted(held, wanted) for held, wanted in zip(self.index, index, strict=True)]
        first = np.searchsorted(self.steps, steps.start)
        return pick(self.values[first : first + len(steps)], places)


def distinct(positions: np.ndarray) -> np.ndarray:
    """`np.unique` by sorting, which is many times quicker on integers than its hash table."""
    ordered = np.sort(positions)
    return ordered[np.diff(ordered, prepend=-1) > 0]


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


def piece_shape(shape: Sequence[int], chunks: Sequence[int], values: int | None = None) -> tuple[int, ...]:
    """A box of whole chunks and all variables, of at most `values` values unless one chunk holds more."""
    values = _PIECE_VALUES if values is None else values
    piece = [min(chunk, size) for chunk, size in zip(chunks, shape, strict=True)]
    piece[1] = shape[1]
    for axis in reversed(range(len(piece))):
        piece[axis] = min(piece[axis] * max(values // math.prod(piece), 1), shape[axis])
    return tuple(piece)


def read_region(
    source: Source | Region, steps: range | np.ndarray, index: Sequence[np.ndarray], team: int = 1
) -> Region:
    """Read the increasing positions `steps` and `index`, each chunk once. What is in memory is not copied."""
    if isinstance(source, Region):
        return source
    wanted = [np.asarray(steps), *index]
    variables, edges = int(source.edges[1][-1]), [source.edges[0], *source.edges[2:]]
    extent = [touched(own, at[0], at[-1] + 1) for own, at in zip(edges, wanted, strict=True)]
    piece = piece_shape([extent[0], variables, *extent[1:]], longest_chunks(source.edges))
    parts = list(map(_pieces, wanted, edges, [piece[0], *piece[2:]]))

    def read(places: tuple[slice, ...]) -> np.ndarray:
        own = [at[place] for at, place in zip(wanted, places, strict=True)]
        box = source.read(*(slice(int(at[0]), int(at[-1]) + 1) for at in own))
        return pick(box, [at - at[0] for at in (own[0], np.arange(variables), *own[1:])])

    def fetch(places: tuple[slice, ...]) -> None:
        values[places[0], :, *places[1:]] = read(places)

    pieces = list(product(*parts))
    if len(pieces) == 1:
        return Region(read(pieces[0]), wanted[0], tuple(index))
    values = np.empty((len(steps), variables, *map(len, index)), source.dtype)
    for _ in each(fetch, pieces, team):
        pass
    return Region(values, wanted[0], tuple(index))


def _pieces(positions: np.ndarray, edges: np.ndarray, width: int) -> list[slice]:
    """Runs of `positions` that lie within `width`, end at chunks' edges, and skip no whole chunk."""
    chunks = np.searchsorted(edges, positions, "right") - 1
    runs = np.searchsorted(grouped_edges(edges[chunks[0] : chunks[-1] + 2], width), positions, "right")
    cuts = [0, *(np.flatnonzero((np.diff(runs) > 0) | (np.diff(chunks) > 1)) + 1).tolist(), len(positions)]
    return list(map(slice, cuts[:-1], cuts[1:]))

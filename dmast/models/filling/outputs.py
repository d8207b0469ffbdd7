"""Where the last pass puts its blocks: in memory, in a store's arrays, or in a lazy Dask array."""

import operator
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from dmast.blocks.boxes import Band, Box
from dmast.blocks.grouping import runs_of
from dmast.blocks.job import Pass
from dmast.blocks.slabs import Slab
from dmast.blocks.threads import one_blas_thread
from dmast.labels import Cube
from dmast.models.filling.completing import Completing, Filled, Writer, complete_box
from dmast.models.filling.session import Session

SUFFIXES = ("", "_error", "_flag")


@dataclass(frozen=True, eq=False)
class InMemory:
    """Collects blocks in three arrays, whose first entries lie at `corner`."""

    arrays: Filled
    corner: tuple[int, ...]

    @classmethod
    def over(cls, extent: Sequence[range], variables: int, dtype: np.dtype) -> "InMemory":
        shape = (len(extent[0]), variables, *map(len, extent[1:]))
        arrays = np.empty(shape, dtype), np.empty(shape, np.float32), np.empty(shape, np.int8)
        return cls(arrays, tuple(part.start for part in extent))

    def __call__(self, place: tuple[range, ...], filled: Filled) -> None:
        steps, *rest = (slice(p.start - at, p.stop - at) for p, at in zip(place, self.corner, strict=True))
        for array, block in zip(self.arrays, filled, strict=True):
            array[steps, :, *rest] = block


@dataclass(frozen=True, eq=False)
class ToSinks:
    """Assigns blocks to arrays that have the fields' own dimensions, one level at a time."""

    sinks: list[list[Any]]  # for each variable: values, errors, flags
    orders: list[list[int]]  # for each variable: where its dimensions are among time, extra and space
    extra: tuple[int, ...]  # the sizes of the dimensions that make up the levels
    space: int  # 0 for a lone series

    @classmethod
    def of(cls, cube: Cube, sinks: Mapping[str, Any]) -> "ToSinks":
        dims, fields = [cube.time, *cube.extra, *cube.space], cube.variables
        return cls(
            [[sinks[name + suffix] for suffix in SUFFIXES] for name in fields],
            [[dims.index(str(dim)) for dim in field.dims] for field in fields.values()],
            tuple(fields[cube.names[0]].sizes[dim] for dim in cube.extra),
            len(cube.space),
        )

    def __call__(self, place: tuple[range, ...], filled: Filled) -> None:
        steps, levels, *space = place
        for number, level in enumerate(levels):
            extra = [range(at, at + 1) for at in np.unravel_index(level, self.extra)] if self.extra else []
            extent = [steps, *extra, *space[: self.space]]
            for variable, (sinks, order) in enumerate(zip(self.sinks, self.orders, strict=True)):
                where = tuple(slice(extent[axis].start, extent[axis].stop) for axis in order)
                for sink, array in zip(sinks, filled, strict=True):
                    sink[where] = array[:, variable, number].reshape(*map(len, extent)).transpose(order)


def write_all(session: Session, shared: Completing, slabs: Sequence[Slab], how: Pass, write: Writer) -> Any:
    """Run the pass, with each task writing its own blocks. Return the count of each flag by variable."""
    items = ((run, box) for run in runs_of(slabs, how.run) for box in product(*how.bands))
    return sum(session.run("filling", _fill, (shared, write), items, how))


def _fill(shared: tuple[Completing, Writer], item: tuple[Sequence[Slab], Box]) -> np.ndarray:
    return complete_box(shared[0], *item, shared[1])


def gather_all(session: Session, shared: Completing, slabs: Sequence[Slab], how: Pass) -> tuple[Filled, Any]:
    """Run the pass into this process's memory. Return its arrays, and the count of each flag by variable."""
    _, variables, *sizes = session.cube.shape
    extent = [range(slabs[0].steps.start, slabs[-1].steps.stop), *map(range, sizes)]
    whole = InMemory.over(extent, variables, session.cube.dtype)
    return whole.arrays, write_all(session, shared, slabs, how, whole)


class _Lazy:
    """Makes any chunk of a lazy result. It is no dataclass, since Dask would take that apart."""

    def __init__(self, shared: Completing, runs: list, bands: Sequence[list[Band]], dtype: np.dtype) -> None:
        self.shared, self.runs, self.bands, self.dtype = shared, runs, bands, dtype

    def chunk(self, block_id: tuple[int, ...]) -> Filled:
        slabs = self.runs[block_id[0]]
        box = [axis[number] for axis, number in zip(self.bands, block_id[2:], strict=True)]
        extent = [range(slabs[0].steps.start, slabs[-1].steps.stop), *(band.output for band in box)]
        chunk = InMemory.over(extent, len(self.shared.limits), self.dtype)
        with one_blas_thread():
            complete_box(self.shared, slabs, box, chunk)
        return chunk.arrays


def _chunk(lazy: _Lazy, block_id: tuple[int, ...]) -> Filled:
    return lazy.chunk(block_id)


def lazily(session: Session, shared: Completing, slabs: Sequence[Slab], how: Pass) -> Filled:
    """Dask arrays with a chunk for each task. The source and the models are one key, which all share."""
    import dask
    import dask.array as da

    runs, dtype, token = runs_of(slabs, how.run), session.cube.dtype, uuid.uuid4().hex
    chunks = (
        tuple(run[-1].steps.stop - run[0].steps.start for run in runs),
        (session.cube.shape[1],),
        *(tuple(len(band.output) for band in axis) for axis in how.bands),
    )
    lazy = dask.delayed(_Lazy(shared, runs, how.bands, dtype), name=f"model-{token}", traverse=False)
    metas = [np.empty((0,) * len(chunks), kind) for kind in (dtype, np.float32, np.int8)]
    triples = da.map_blocks(_chunk, lazy, chunks=chunks, meta=metas[0], name=f"fill-{token}")
    values, error, flags = (triples.map_blocks(operator.getitem, n, meta=m) for n, m in enumerate(metas))
    return values, error, flags

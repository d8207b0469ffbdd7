"""Where one cube is read from and where its tasks run."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np

from dmast.blocks.boxes import output_blocks
from dmast.blocks.budget import Budget, Memory, active_client, find_budget, release_freed_memory
from dmast.blocks.job import Job, Pass
from dmast.blocks.regions import Edges, Region, Source, read_region, regular_edges
from dmast.blocks.running import Meter, Progress, run
from dmast.blocks.slabs import Slab
from dmast.labels import Cube
from dmast.models.filling.state import Group

_SMALL_BYTES = 2**27  # a source of up to this size is read once and kept
_FEW_LAYERS = 32


@dataclass(eq=False)
class Session:
    """One cube, for as long as a fill or an update works on it."""

    cube: Cube
    days: np.ndarray
    source: Source | Region  # a Region once it is in memory
    budget: Budget
    client: Any
    progress: Progress | None = None
    empty: np.ndarray | None = None  # (steps, variables), after the census: steps with no observation
    staged: bool = False
    keeps: bool = False  # whether the source is, or is to be, in memory
    elsewhere: int = 0  # the bytes that other cubes keep in each process

    def load_if_small(self) -> None:
        if self.keeps and not isinstance(self.source, Region):
            steps, _, *sizes = self.cube.shape
            index = [np.arange(size) for size in sizes]
            self.source = read_region(self.source, range(steps), index, self.budget.threads)

    def job(
        self, group: Group, slabs: list[Slab], model_bytes: int, models_held: bool, chunks: Sequence[int]
    ) -> Job:
        shape = self.cube.shape
        held = 4 * math.prod(shape[1:]) + 64 * shape[0] + self.elsewhere
        held += _bytes(self.cube) if self.keeps and self.cube.backing != "memory" else 0
        if models_held:
            cells = shape[1] * math.prod(sum(map(len, axis.spans)) for axis in group.tiling)
            held += cells * model_bytes * (2 if self.client else 1)
        edges = None if self.keeps or isinstance(self.source, Region) else self.source.edges
        blocks = output_blocks(group.tiling, shape[1] * min(group.slab, shape[0]), chunks)
        itemsize = self.cube.dtype.itemsize
        return Job(shape, itemsize, edges, group.tiling, slabs, blocks, model_bytes, held, staged=self.staged)

    def run(self, stage: str, function: Callable, shared: Any, items: Iterable, how: Pass) -> Iterator:
        meter = Meter(self.progress, stage, how.tasks)
        if self.client is None:
            if not self.keeps:
                release_freed_memory()
            yield from run(meter.following(function), shared, items, how.width, None)
            return
        for result in run(function, shared, items, how.width, self.client):
            yield result
            meter.add(1)


def _bytes(cube: Cube) -> int:
    return math.prod(cube.shape) * cube.dtype.itemsize


def open_sessions(
    cubes: Sequence[Cube], days: np.ndarray, memory: Memory, progress: Progress | None
) -> list[Session]:
    """Data that are in this process's memory are worked on there, whatever cluster is active."""
    client = None if all(cube.backing == "memory" for cube in cubes) else active_client()
    budget = find_budget(memory, client)
    small = client is None and sum(map(_bytes, cubes)) <= min(_SMALL_BYTES, budget.room() // 8)
    sessions = []
    for cube in cubes:
        held = client is None and cube.backing == "memory"
        source = Region.whole(cube.read()) if held else _lazy_source(cube, client)
        sessions.append(Session(cube, days, source, budget, client, progress, keeps=held or small))
    return sessions


def _lazy_source(cube: Cube, client: Any) -> Source:
    """The cube in a form that tasks can read from."""
    if cube.backing != "dask":
        return Source(cube.read, cube.dtype, _edges(cube))
    if client is not None:
        from distributed import futures_of

        if futures_of([variable.data for variable in cube.variables.values() if variable.chunks]):
            return Source.of_persisted(cube.to_dask(), _edges(cube))
    # Each read goes through all the layers of a graph, and many files make many layers.
    variables = {
        name: dask.optimize(v)[0] if v.chunks and len(v.data.dask.layers) > _FEW_LAYERS else v
        for name, v in cube.variables.items()
    }
    return Source(replace(cube, variables=variables).read, cube.dtype, _edges(cube))


def _edges(cube: Cube) -> Edges:
    """Where the cube's chunks start. Those of a Dask array may be ragged. All variables are read together."""
    edges = list(regular_edges(cube.shape, (cube.chunks[0], len(cube.names), *cube.chunks[2:])))
    lengths = cube.variables[cube.names[0]].chunksizes
    for axis, dim in enumerate(
        [cube.time, None, *(cube.extra if len(cube.extra) == 1 else [None]), *cube.space]
    ):
        if dim in lengths:
            edges[axis] = np.unique(np.cumsum([0, *lengths[dim]]))
    return tuple(edges)

"""The shapes of a fill, and the description of one pass over it: what the memory plan takes and gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dmast.algebra.gapfill import WORK_BYTES_PER_VALUE
from dmast.blocks.boxes import Band
from dmast.blocks.regions import Edges, longest_chunks, piece_shape
from dmast.blocks.slabs import Slab
from dmast.blocks.tiling import Tiling

_READ_COPIES = 3  # of a piece, while it is decompressed, decoded and cleaned
_WORK_BYTES = 12_000_000  # what the numerics take however small the tile


def resident(size: int) -> int:
    """The memory that arrays of `size` bytes take when they come and go: the allocator keeps some of it."""
    return int(1.15 * size)


@dataclass(frozen=True)
class Job:
    shape: tuple[int, ...]  # (steps, variables, levels, *space)
    itemsize: int
    edges: Edges | None  # of the source's chunks; None if it is in memory
    tiling: Tiling
    slabs: Sequence[Slab]  # that are learned
    blocks: tuple[int, ...]  # of the output, along levels and space
    model_bytes: int  # for each variable, level and cell of a tile
    held: int = 0  # what each process keeps throughout: masks, and models unless they are on disk
    lazy: bool = False  # whether a task of the last pass returns its results instead of writing them
    staged: bool = False  # whether the source is a copy
    filled: Sequence[Slab] = ()  # the slabs that are filled, if they are not those that are learned

    @cached_property
    def chunks(self) -> tuple[int, ...] | None:
        return None if self.edges is None else longest_chunks(self.edges)

    @property
    def tiles(self) -> int:
        return math.prod(len(axis.spans) for axis in self.tiling)

    @property
    def tile_cells(self) -> int:
        return self.shape[1] * math.prod(axis.widest for axis in self.tiling)

    @property
    def chunk_bytes(self) -> int:
        """The least that a read holds: one chunk of every variable."""
        return 0 if self.chunks is None else self.itemsize * math.prod(self.chunks)

    @property
    def piece_bytes(self) -> int:
        """What a read takes beside the values that it returns."""
        if self.chunks is None:
            return 0
        return _READ_COPIES * self.itemsize * math.prod(piece_shape(self.shape, self.chunks))

    def work_bytes(self, steps: int) -> int:
        """One tile at work: the numerics, its values, and its model before and after."""
        per_value = WORK_BYTES_PER_VALUE + 2 * self.itemsize
        return _WORK_BYTES + self.tile_cells * (steps * per_value + 2 * self.model_bytes)


@dataclass(frozen=True)
class Pass:
    """How one pass over the source is cut into tasks."""

    tasks: int
    width: int  # tasks at once in each process
    team: int  # threads in each task
    bytes: int  # the most that one task holds
    reads: float  # values read, over the values in the source
    cost: float = 0.0  # nanoseconds, roughly
    bands: tuple[list[Band], ...] = ()  # a task takes one of each axis
    run: int = 1  # slabs read at once
    boxes: Edges = ()  # what the tasks of the census read

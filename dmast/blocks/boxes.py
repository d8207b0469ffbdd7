"""Groups of tiles that one task handles, and how their results add up in the blocks of the output."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from dmast.blocks.regions import compact, distinct
from dmast.blocks.tiling import Axis, Tile, Tiling

_STATION_BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Band:
    """Some spans of one axis. A task's box is one band of each axis."""

    spans: tuple[int, ...]
    index: np.ndarray  # the positions that they hold, increasing
    output: range = range(0)  # the positions whose values they complete


Box = Sequence[Band]


def output_blocks(tiling: Tiling, depth: int, chunks: Sequence[int] = ()) -> tuple[int, ...]:
    """The blocks in which output is finished: a tile's core, or `chunks` along space.

    A tile of stations is scattered over all blocks, so those are made wide, for `depth` values to a cell.
    """
    levels, *space = (axis.core for axis in tiling)
    space = list(chunks) or space
    if len(space) == 1:
        space[0] *= max(
            min(_STATION_BLOCK_VALUES // (depth * levels * space[0]), -(-tiling[1].size // space[0])), 1
        )
    return levels, *space


def learning_bands(axis: Axis, count: int) -> list[Band]:
    """The spans in `count` groups, each span once."""
    return [_band(axis, spans) for spans in _shares(len(axis.spans), count)]


def output_bands(axis: Axis, count: int, chunk: int) -> list[Band]:
    """The axis in `count` runs of whole chunks, each with all the spans that reach into it."""
    owner = np.repeat(np.arange(len(axis.spans)), [len(span) for span in axis.spans])
    runs = _shares(math.ceil(axis.size / chunk), count)
    run = np.searchsorted([run.stop for run in runs], np.concatenate(axis.spans) // chunk, "right")
    pairs = distinct(run * len(axis.spans) + owner)
    spans = np.split(pairs % len(axis.spans), np.flatnonzero(np.diff(pairs // len(axis.spans))) + 1)
    return [
        _band(axis, own.tolist(), range(run.start * chunk, min(run.stop * chunk, axis.size)))
        for run, own in zip(runs, spans, strict=True)
    ]


def _shares(total: int, count: int) -> list[range]:
    return [range(*ends) for ends in pairwise(total * number // count for number in range(count + 1))]


def _band(axis: Axis, spans: Sequence[int], output: range = range(0)) -> Band:
    return Band(tuple(spans), distinct(np.concatenate([axis.spans[span] for span in spans])), output)


def box_tiles(box: Box) -> list[Tile]:
    return list(product(*(band.spans for band in box)))


@dataclass(frozen=True)
class _Share:
    """The part of a span that falls into one block of its axis."""

    block: range
    source: slice
    target: slice | np.ndarray
    weight: np.ndarray


def _shares_of(axis: Axis, span: int, output: range, chunk: int) -> list[_Share]:
    positions = axis.spans[span]
    cuts = np.flatnonzero((np.diff(positions // chunk) != 0) | (np.diff(positions) < 0)) + 1
    shares = []
    for start, stop in pairwise([0, *cuts.tolist(), len(positions)]):
        first = int(positions[start]) // chunk * chunk
        if first in output:
            block = range(first, min(first + chunk, axis.size))
            target = compact(positions[start:stop] - first)
            shares.append(_Share(block, slice(start, stop), target, axis.weights[span][start:stop]))
    return shares


class Blender:
    """Cross-fades the tiles of a box into blocks, and gives each block up once its last tile is in.

    Tiles must be added in the order of `box_tiles`. A position then sums its tiles in the same order
    whatever the box, so the result does not depend on the plan.
    """

    def __init__(self, tiling: Tiling, box: Box, chunks: Sequence[int]) -> None:
        self._shares = [
            {span: _shares_of(axis, span, band.output, chunk) for span in band.spans}
            for axis, band, chunk in zip(tiling, box, chunks, strict=True)
        ]
        self._due = Counter(
            tuple(share.block for share in shares) for tile in box_tiles(box) for shares in self._parts(tile)
        )
        self._sums: dict[tuple[range, ...], list[np.ndarray]] = {}

    def _parts(self, tile: Tile) -> Iterator[tuple[_Share, ...]]:
        return product(*(axis[span] for axis, span in zip(self._shares, tile, strict=True)))

    def add(
        self, tile: Tile, arrays: Sequence[np.ndarray]
    ) -> Iterator[tuple[tuple[range, ...], list[np.ndarray] | None]]:
        """Add a tile's arrays, or none if it has no gaps. Yield the finished blocks with their sums."""
        for shares in self._parts(tile):
            block = tuple(share.block for share in shares)
            if arrays:
                if block not in self._sums:
                    self._sums[block] = [np.zeros((*a.shape[:2], *map(len, block)), a.dtype) for a in arrays]
                weight = math.prod(np.ix_(*(share.weight for share in shares)), start=np.ones(()))
                source: tuple = (..., *(share.source for share in shares))
                target: tuple = (..., *(share.target for share in shares))
                for total, array in zip(self._sums[block], arrays, strict=True):
                    total[target] += array[source] * weight.astype(array.dtype)
            self._due[block] -= 1
            if not self._due[block]:
                yield block, self._sums.pop(block, None)

"""The third pass: solve each tile of a slab, cross-fade the tiles, and finish the blocks of the output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from dmast.algebra.gapfill import TileModel, complete
from dmast.blocks.boxes import Blender, Box, box_tiles
from dmast.blocks.regions import Region, pick, read_region
from dmast.blocks.running import each, progressed
from dmast.blocks.slabs import Slab
from dmast.blocks.tiling import Tile, tile_index
from dmast.labels import Flag
from dmast.models.filling.state import Limits, Shelf
from dmast.models.filling.tiles import Tiles

#: Values, errors and flags, each of (steps, variables, levels, *space).
Filled = tuple[np.ndarray, np.ndarray, np.ndarray]
#: Takes a finished block, with its steps and its positions along levels and space.
Writer = Callable[[tuple[range, ...], Filled], None]


@dataclass(frozen=True, eq=False)
class Completing:
    """All that the tasks of this pass need."""

    tiles: Tiles
    shelf: Shelf
    wanted: np.ndarray  # (variables, levels, *space): the cells to fill
    empty: np.ndarray  # (steps, variables): the steps with no observation
    limits: Limits
    certain: tuple[bool, ...]  # for each variable, whether its limits are known to hold for these data
    max_gap: float | None
    blocks: tuple[int, ...]
    team: int


def complete_box(shared: Completing, slabs: Sequence[Slab], box: Box, write: Writer) -> np.ndarray:
    """Fill a box over consecutive slabs. Return the count of each flag, for each variable."""
    reach = range(slabs[0].reach.start, slabs[-1].reach.stop)
    region = read_region(shared.tiles.source, reach, [band.index for band in box], shared.team)
    counts = np.zeros((len(shared.limits), len(Flag)), np.int64)
    tiles = box_tiles(box)
    for slab in slabs:
        blender = Blender(shared.tiles.group.tiling, box, shared.blocks)
        with closing(each(partial(_solve, shared, region, slab), tiles, shared.team)) as solved:
            for tile in tiles:
                for block, sums in blender.add(tile, next(solved)):
                    write((slab.steps, *block), _finish(shared, region, slab, block, sums, counts))
                progressed(1 / (len(slabs) * len(tiles)))
    return counts


def _solve(shared: Completing, region: Region, slab: Slab, tile: Tile) -> tuple[np.ndarray, ...]:
    """A tile's estimate and error in the slab's own steps, or nothing if it has no gap to fill."""
    group = shared.tiles.group
    wanted = pick(shared.wanted, tile_index(group.tiling, tile))
    if not wanted.any():
        return ()
    block = shared.tiles.block(region, slab.halo, tile)
    own = slice(slab.steps.start - slab.halo.start, slab.steps.stop - slab.halo.start)
    values = block.values[own]
    if not any((np.isnan(part) & wanted).any() for part in (values[:1], values[1:])):
        return ()
    limits = tuple(
        own if certain else _unless_passed(own, block.values[:, variable])
        for variable, (own, certain) in enumerate(zip(shared.limits, shared.certain, strict=True))
    )
    arrays = shared.shelf.get(shared.tiles.name(tile))
    if arrays is None:
        estimate, error = np.full_like(values, np.nan), np.full(values.shape, np.nan, np.float32)
    else:
        assert group.choices is not None
        estimate, error = (one[own] for one in complete(TileModel.from_arrays(arrays), block, group.choices))
    for variable, (mean, deviation) in enumerate(group.typical):
        if np.isnan(estimate[0, variable]).any():  # the tile has never seen this variable
            unknown = np.isnan(estimate[:, variable])
            estimate[:, variable][unknown], error[:, variable][unknown] = mean, deviation
        if np.isfinite(limits[variable]).any():
            np.clip(estimate[:, variable], *limits[variable], out=estimate[:, variable])
    return estimate, error


def _unless_passed(limits: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    low, high = limits
    return -np.inf if (values < low).any() else low, np.inf if (values > high).any() else high


def _finish(
    shared: Completing,
    region: Region,
    slab: Slab,
    block: tuple[range, ...],
    sums: list[np.ndarray] | None,
    counts: np.ndarray,
) -> Filled:
    """Put the observations back, blank what is not to be filled, and set and count the flags."""
    index = [np.arange(part.start, part.stop) for part in block]
    observations = region.take(slab.steps, index)
    values, error = sums or (np.zeros_like(observations), np.zeros(observations.shape, np.float32))
    flags = np.empty(values.shape, np.int8)
    steps = slice(slab.steps.start, slab.steps.stop)
    for variable, limits in enumerate(shared.limits):
        value, sd, flag = values[:, variable], error[:, variable], flags[:, variable]
        observed = observations[:, variable] == observations[:, variable]
        for limit in (limit for limit in limits if limit and np.isfinite(limit)):
            # Weights sum to one only within rounding, which would take a value at the limit past it.
            np.copyto(value, limit, where=np.abs(value - limit) <= 8 * np.finfo(value.dtype).eps * abs(limit))
        np.subtract(np.int8(Flag.FILLED), observed.view(np.int8), out=flag)
        empty = shared.empty[steps, variable]
        flag[empty] = Flag.EMPTY_STEP
        plain = not empty.any()
        for reason, blank in _blanks(shared, region, slab, variable, index):
            plain = False
            for array, mark in ((value, np.nan), (sd, np.nan), (flag, np.int8(reason))):
                np.copyto(array, mark, where=blank)
        np.copyto(value, observations[:, variable], where=observed)
        np.copyto(sd, 0, where=observed)
        if not plain:
            np.copyto(flag, np.int8(Flag.OBSERVED), where=observed)
        for kind in (Flag.OBSERVED, Flag.FILLED) if plain else list(Flag)[1:]:
            counts[variable, kind] += np.count_nonzero(flag == np.int8(kind))
    return values, error, flags


def _blanks(
    shared: Completing, region: Region, slab: Slab, variable: int, index: list[np.ndarray]
) -> Iterator[tuple[Flag, np.ndarray]]:
    """Where gaps stay, and why. A later reason overrules an earlier one."""
    days, group = shared.tiles.days, shared.tiles.group
    if shared.max_gap is not None:
        observed = ~np.isnan(region.take(slab.reach, index)[:, variable])
        long = long_gaps(observed, days[slab.reach.start : slab.reach.stop], shared.max_gap)
        yield Flag.LONG_GAP, long[slab.steps.start - slab.reach.start :][: len(slab.steps)]
    own = days[slab.steps.start : slab.steps.stop].reshape(-1, *[1] * len(index))
    for joined in np.ix_(*(axis[at] for axis, at in zip(group.joined, index, strict=True))):
        if joined.max() > own.flat[0]:
            yield Flag.NOT_YET_JOINED, own < joined
    wanted = pick(shared.wanted[variable], index)
    if not wanted.all():
        yield Flag.OUTSIDE, ~wanted


def long_gaps(observed: np.ndarray, days: np.ndarray, longest: float) -> np.ndarray:
    """Where the observations before and after lie more than `longest` apart. The ends count as observed."""
    steps, cells = len(days), prod(observed.shape[1:])
    flat = observed.reshape(steps, cells)
    # A millionth of a step covers the rounding of hours and minutes in days.
    slack = 1e-6 * (days[-1] - days[0]) / steps + 1e-11 * longest + 4 * np.spacing(np.abs(days).max())
    latest = (np.searchsorted(days, days + longest + slack, "right") - 1).astype(np.int32)
    deadline = np.empty((steps, cells), np.int32)  # the last step at which the running gap may end
    running = np.full(cells, latest[0], np.int32)
    for step in range(steps):
        np.copyto(running, latest[step], where=flat[step])
        deadline[step] = running
    long, running = np.empty((steps, cells), bool), np.full(cells, steps - 1, np.int32)
    for step in reversed(range(steps)):
        np.copyto(running, step, where=flat[step])
        np.greater(running, deadline[step], out=long[step])
    return long.reshape(observed.shape)

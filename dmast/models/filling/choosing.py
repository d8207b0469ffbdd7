"""Choosing the model on a bounded sample of blocks, in one task."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from dmast.algebra.gapfill import Block, Choices, Record, Settings, choose
from dmast.blocks.job import Job, Pass
from dmast.blocks.plan import sample_shape
from dmast.blocks.regions import pick, read_region
from dmast.blocks.slabs import spread
from dmast.blocks.tiling import Tile, tile_index, tiles
from dmast.models.filling.session import Session
from dmast.models.filling.state import Group, Limits
from dmast.models.filling.tiles import Tiles

_PATIENCE = 16  # places tried for each sample before a poor one will do


@dataclass(frozen=True, eq=False)
class _Choosing:
    tiles: Tiles
    counts: np.ndarray  # observations in each step
    samples: int
    steps: int  # of each sample
    record: Record
    settings: Settings
    team: int


def choose_model(
    session: Session,
    group: Group,
    job: Job,
    how: Pass,
    counts: np.ndarray,
    record: Record,
    settings: Settings,
) -> Group:
    """The group with its choices, and its variables' typical values."""
    shared = _Choosing(
        Tiles.of(session, group, 1), counts.sum(axis=1), *sample_shape(job), record, settings, how.team
    )
    ((choices, typical),) = session.run("choosing", _choose, shared, [None], how)
    return replace(group, choices=choices, typical=typical)


def _choose(shared: _Choosing, _: None) -> tuple[Choices, Limits]:
    samples = _samples(shared)
    typical = []
    for variable, extremes in enumerate(shared.tiles.group.extremes):
        values = np.concatenate([sample.values[:, variable].ravel()[::7] for sample in samples])
        values = np.concatenate([values[values == values], extremes.values], dtype=np.float64)
        typical.append((float(values.mean()), float(values.std())) if len(values) else (np.nan, np.nan))
    return choose(samples, shared.record, shared.settings), tuple(typical)


def _samples(shared: _Choosing) -> list[Block]:
    """Blocks that hold a fair share of observations, or the fullest that turned up."""
    tiling, seen = shared.tiles.group.tiling, shared.tiles.group.seen
    if not seen.any():
        return [next(_blocks(shared))[1]]
    density = shared.counts.sum() / (len(shared.counts) * seen.sum())
    found: list[tuple[int, Block]] = []
    good = 0
    for tried, (tile, block) in enumerate(_blocks(shared), 1):
        observed = int(np.count_nonzero(block.values == block.values))
        good += observed >= 0.2 * density * shared.steps * pick(seen, tile_index(tiling, tile)).sum()
        if observed:
            found = sorted([*found, (observed, block)], key=lambda pair: -pair[0])[: shared.samples]
        if good >= shared.samples or (found and tried >= _PATIENCE * shared.samples):
            break
    return [block for _, block in found]


def _blocks(shared: _Choosing) -> Iterator[tuple[Tile, Block]]:
    """The block at each place. As many as are needed are read together, since they may share chunks."""
    places, tiling = _places(shared), shared.tiles.group.tiling
    while batch := list(islice(places, shared.samples)):
        wanted = [(steps, *tile_index(tiling, tile)) for tile, steps in batch]
        steps, *index = (np.unique(np.concatenate(axis)) for axis in zip(*wanted, strict=True))
        region = read_region(shared.tiles.source, steps, index, shared.team)
        blocks = [(tile, shared.tiles.block(region, own, tile)) for tile, own in batch]
        del region
        yield from blocks


def _places(shared: _Choosing) -> Iterator[tuple[Tile, range]]:
    """Every tile that has data with every run of steps that has; the first few are full and far apart."""
    group, total = shared.tiles.group, len(shared.counts)
    every = list(tiles(group.tiling))
    places = _ranked(
        [pick(group.seen, tile_index(group.tiling, tile)).sum() for tile in every], shared.samples
    )
    starts = np.linspace(0, total - shared.steps, max(total // shared.steps, 1)).round().astype(int).tolist()
    fullness = [shared.counts[start : start + shared.steps].sum() for start in starts]
    if not any(fullness):  # all observations lie between the runs
        starts, fullness = [min(int(shared.counts.argmax()), total - shared.steps)], [1]
    times = _ranked(fullness, shared.samples)
    pairs = (
        (places[(turn + shift) % len(places)], times[turn % len(times)])
        if len(times) >= len(places)
        else (places[turn % len(places)], times[(turn + shift) % len(times)])
        for shift in range(min(len(places), len(times)))
        for turn in range(max(len(places), len(times)))
    )
    for place, time in pairs:
        yield every[place], range(starts[time], starts[time] + shared.steps)


def _ranked(fullness: list, first: int) -> list[int]:
    """The numbers of those that are not empty: `first` of the fuller ones, evenly apart, then the rest."""
    most = max(fullness)
    full = [number for number, own in enumerate(fullness) if own >= most / 2]
    evenly = [full[(2 * turn + 1) * len(full) // (2 * first)] for turn in spread(first)]
    rest = sorted((number for number, own in enumerate(fullness) if own), key=lambda n: -fullness[n])
    return list(dict.fromkeys(evenly + rest))

"""A bounded sample of a cube of any size: a few regions that hold observations."""

from collections.abc import Iterator
from math import prod

import numpy as np
import xarray as xr

from dmast.labels import Cube

_REGIONS = 4
_SIDE, _STATIONS, _LEVELS = 96, 500, 2
_TRIES, _PROBED_STEPS = 200, 6

Region = dict[str, slice | np.ndarray]


def sample_regions(cube: Cube, seed: int, values: int) -> list[Region]:
    """The whole cube if it has at most `values`, else runs of steps of neighbouring cells, with half that."""
    if prod(cube.shape) <= values:
        return [{}]
    found: list[Region] = []
    for region in _candidates(cube, values // 2, np.random.default_rng(seed)):
        if not any(_overlap(region, other) for other in found) and _has_observations(cube, region):
            found.append(region)
        if len(found) == _REGIONS:
            break
    return found


def _candidates(cube: Cube, values: int, rng: np.random.Generator) -> Iterator[Region]:
    sizes = next(iter(cube.variables.values())).sizes
    lengths = dict.fromkeys(cube.extra, 1) | dict.fromkeys(cube.extra[-1:], _LEVELS)
    lengths |= dict.fromkeys(cube.space, _SIDE if len(cube.space) == 2 else _STATIONS)
    lengths = {dim: min(length, sizes[dim]) for dim, length in lengths.items()}
    steps = values // (len(cube.names) * prod(lengths.values()))
    lengths[cube.time] = min(steps, sizes[cube.time])
    for _ in range(_TRIES):
        region: Region = {}
        for dim, length in lengths.items():
            # Any place is as likely as another to be covered, edges included.
            start = min(length * int(rng.integers(sizes[dim]) // length), sizes[dim] - length)
            region[dim] = slice(start, start + length)
        if cube.positions is not None and cube.space:
            positions = np.nan_to_num(cube.positions)
            distances = np.linalg.norm(positions - rng.choice(positions), axis=1)
            region[cube.space[0]] = np.sort(np.argsort(distances)[:_STATIONS])
        yield region


def _overlap(one: Region, other: Region) -> bool:
    """Whether the regions share over half of their extent along every dimension."""
    return all(np.isin(np.r_[one[dim]], np.r_[other[dim]]).mean() > 0.5 for dim in one)


def _has_observations(cube: Cube, region: Region) -> bool:
    steps = np.r_[region[cube.time]]
    probed = np.unique(steps[np.linspace(0, len(steps) - 1, _PROBED_STEPS).astype(int)])
    fields = xr.Dataset(cube.variables).isel({**region, cube.time: probed})
    return any(field.notnull().mean() > 0.002 for field in fields.values())

"""Cutting time into slabs, each with the steps round it that its fill depends on."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dmast.blocks.tiling import Tiling

#: Slabs are cut at multiples of this, which is the shortest chunk of a store.
_UNIT = 8
_SHORTEST = 48
_ONE_SLAB_VALUES, _TILE_VALUES, _MAP_VALUES = 4_000_000, 1_400_000, 26_000_000
_SHARED_VALUES = 400_000  # the fewest that are worth filling on two cores
_LONGEST_BRIDGE = 32  # how many empty steps a halo crosses to reach observations


@dataclass(frozen=True)
class Slab:
    steps: range  # those that it learns or fills
    halo: range  # those and the neighbours that its tiles see
    reach: range  # those and all that must be read to measure its gaps


def slab_length(steps: int, variables: int, tiling: Tiling) -> int:
    """As many steps as are affordable, from the shape alone."""
    tile = variables * math.prod(axis.widest for axis in tiling)
    whole = variables * tiling[0].widest * math.prod(axis.size for axis in tiling[1:])
    if steps * tile <= _ONE_SLAB_VALUES and steps * whole <= _MAP_VALUES:
        return max(steps, _SHORTEST)
    return max(min(_TILE_VALUES // tile, _MAP_VALUES // whole), _SHORTEST)


def slab_unit(length: int) -> int:
    """The number of steps, 8 × 2ᵏ, at whose multiples slabs of about `length` are cut."""
    return _UNIT * 2 ** max(int(math.log2(length / (6 * _UNIT))), 0)


def cut_steps(steps: range, length: int, unit: int, cells: int = 0) -> list[range]:
    """Nearly equal runs of about `length` steps, cut at multiples of `unit` from the first.

    With enough `cells` in a step the runs are of an even number, so that no core is left alone with the last.
    """
    count = max(math.ceil(len(steps) / length - 0.25), 1)
    if count % 2 and len(steps) // (count + 1) >= _SHORTEST and len(steps) * cells >= _SHARED_VALUES:
        count += 1
    cuts = {steps.start + unit * round(len(steps) * number / count / unit) for number in range(count)}
    edges = [*sorted(cut for cut in cuts if cut < steps.stop), steps.stop]
    return [range(start, stop) for start, stop in pairwise(edges)]


def surround(
    runs: list[range], days: np.ndarray, halo: int, empty: np.ndarray, max_gap: float | None
) -> list[Slab]:
    """Give each run `halo` steps with observations on either side, and the reach that `max_gap` needs."""
    full = np.flatnonzero(~empty)
    slabs = []
    for run in runs:
        before, after = np.searchsorted(full, [run.start, run.stop])
        first = full[before - halo] if 0 < halo <= before else 0
        last = full[after + halo - 1] + 1 if 0 < halo <= len(full) - after else len(days)
        bridge = halo + _LONGEST_BRIDGE if halo else 0
        seen = reach = range(max(first, run.start - bridge), min(last, run.stop + bridge))
        if max_gap is not None:
            first = np.searchsorted(days, days[run.start] - max_gap) - 2
            last = np.searchsorted(days, days[run.stop - 1] + max_gap, "right") + 2
            reach = range(min(max(first, 0), seen.start), max(min(last, len(days)), seen.stop))
        slabs.append(Slab(run, seen, reach))
    return slabs


def spread(count: int) -> list[int]:
    """The numbers below `count` in bit-reversed order, so that any first few lie all over the range."""
    bits = max(count - 1, 1).bit_length()
    return sorted(range(count), key=lambda number: f"{number:0{bits}b}"[::-1])

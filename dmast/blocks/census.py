"""What one read of a cube tells: where and when it is observed, and what its extreme values are."""

import math
from dataclasses import dataclass

import numpy as np

from dmast.blocks.regions import boxes_between, piece_shape, regular_edges

_KEPT = 5  # distinct values at each end
_CACHED_VALUES = 2**18
#: What counting takes beside the values.
CENSUS_BYTES = 48 * _CACHED_VALUES
_MARKERS = [99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999, 8888, 888]
_MARKERS += [127, 128, 255, 32767, 32768, 65535, 2147483647, 2147483648]


@dataclass(frozen=True, eq=False)
class Extremes:
    """The lowest and the highest few distinct values of a variable, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray
    total: int  # all observations

    @classmethod
    def none(cls) -> "Extremes":
        return cls(np.empty(0), np.empty(0, np.int64), 0)

    def __add__(self, other: "Extremes") -> "Extremes":
        values, places = np.unique(np.concatenate([self.values, other.values]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts])).astype(np.int64)
        return Extremes(_ends(values), _ends(counts), self.total + other.total)

    def updated(self, window: "Extremes", fresh: int) -> "Extremes":
        """These and a window's, of whose observations only `fresh` have not been counted before."""
        values = np.union1d(self.values, window.values)
        old, new = np.zeros((2, len(values)), np.int64)
        old[np.searchsorted(values, self.values)] = self.counts
        new[np.searchsorted(values, window.values)] = window.counts
        counts = np.maximum(old + new * fresh // max(window.total, 1), new)
        return Extremes(_ends(values), _ends(counts), max(self.total + fresh, window.total))

    def including(self, values: np.ndarray, observed: int) -> "Extremes":
        """These and `values`, which has NaN for gaps. Only values that may be extreme are sorted."""
        if len(self.values) == 2 * _KEPT:
            low, high = self.values[_KEPT - 1 : _KEPT + 1].astype(values.dtype)
            if np.fmin.reduce(values, axis=None) > low and np.fmax.reduce(values, axis=None) < high:
                return Extremes(self.values, self.counts, self.total + observed)
            values = values[(values <= low) | (values >= high)]
            kept = values.size
        else:
            kept = observed
        ordered = np.sort(values, axis=None)[:kept]
        starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        counts = np.diff(starts, append=kept)
        return self + Extremes(ordered[_ends(starts)].astype(np.float64), _ends(counts), observed)

    def marker(self) -> tuple[float, int, float, float] | None:
        """A value that can only be an undeclared mark for gaps: it, its count, and the others' range.

        It must lie far from all the rest: a usual mark such as -9999 by their whole range, any other value
        by 10 times that if it recurs, or else by 1,000 times.
        """
        values, counts = self.values, self.counts
        ends = [(low, high) for low in range(_KEPT - 1) for high in range(_KEPT - 1) if low + high]
        for low, high in sorted(ends, key=sum):
            rest = values[low : len(values) - high]
            if not len(rest) or high > len(values):
                continue
            outside = [*range(low), *range(len(values) - high, len(values))]
            others = self.total - counts[outside].sum()
            if all(_is_marker(values[at], counts[at], rest, others) for at in outside):
                return float(values[outside[0]]), int(counts[outside[0]]), float(rest[0]), float(rest[-1])
        return None

    def limits(self) -> tuple[float, float]:
        """The bounds at which observations pile up; and zero, for a variable that is never negative."""
        if not len(self.values):
            return -math.inf, math.inf
        low = self.values[0] if self._piles_up(self.values, self.counts) else -math.inf
        high = self.values[-1] if self._piles_up(self.values[::-1], self.counts[::-1]) else math.inf
        return float(max(low, 0.0) if self.values[0] >= 0 else low), float(high)

    def _piles_up(self, values: np.ndarray, counts: np.ndarray) -> bool:
        if len(values) <= 2:
            return bool(counts[0] >= 3)
        usual = values[0] in (0, 1, 100)  # in rounded data the pile at such a limit need not stand out much
        share, excess = (1e-4, 1) if usual else (2e-3, 3)
        return bool(counts[0] >= max(3 if usual else 5, share * self.total, excess * counts[1:_KEPT].mean()))


def _ends(array: np.ndarray) -> np.ndarray:
    return array if len(array) <= 2 * _KEPT else np.concatenate([array[:_KEPT], array[-_KEPT:]])


def _is_marker(value: float, count: int, rest: np.ndarray, others: int) -> bool:
    distance, spread = max(rest[0] - value, value - rest[-1]), rest[-1] - rest[0]
    usual = any(math.isclose(abs(value), marker, rel_tol=1e-6) for marker in _MARKERS)
    if len(rest) < 4:  # a constant or a few classes have no spread to measure by
        large = abs(value) >= 999 if usual else abs(value) > 1e15
        return bool(large and distance > 10 * np.abs(rest).max())
    if usual and (value < 0 or value >= 999):
        return bool(distance > spread or (value < 0 <= rest[0] and count > 1))
    if others < 30 and abs(value) < 1e15:
        return False
    if value == 0:  # dry days and open water are data, so zero marks gaps only beside values such as kelvins
        return bool(count > 1 and distance > 4 * spread and rest[0] > 150)
    return bool(distance > (3 if usual else 10 if count > 2 else 1000) * spread)


@dataclass(eq=False)
class Census:
    counts: np.ndarray  # (steps, variables): observations in each step
    seen: np.ndarray  # (variables, levels, *space): whether each cell has any
    extremes: list[Extremes]

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "Census":
        return cls(np.zeros(shape[:2], np.int64), np.zeros(shape[1:], bool), [Extremes.none()] * shape[1])

    @classmethod
    def of(cls, values: np.ndarray, excluded: np.ndarray | None) -> "Census":
        """Count a box of (steps, variables, levels, *space), without the cells in `excluded`."""
        census = cls.blank(values.shape)
        shape = (len(values), 1, *values.shape[2:])
        edges = regular_edges(shape, piece_shape(shape, [1] * len(shape), _CACHED_VALUES))
        for variable in range(values.shape[1]):
            for steps, _, *cells in boxes_between(edges):
                part = values[:, variable][steps, *cells]
                part = part if excluded is None else np.where(excluded[*cells], np.nan, part)
                observed = part == part
                counts = _count_steps(observed)
                if counts.any():
                    census.counts[steps, variable] += counts
                    census.seen[variable][*cells] |= observed.any(axis=0)
                    census.extremes[variable] = census.extremes[variable].including(part, int(counts.sum()))
        return census

    def add(self, other: "Census", box: tuple[slice, ...]) -> None:
        """Take in the census of the box (steps, levels, *space)."""
        self.counts[box[0]] += other.counts
        self.seen[:, *box[1:]] |= other.seen
        self.extremes = [ours + theirs for ours, theirs in zip(self.extremes, other.extremes, strict=True)]


def _count_steps(observed: np.ndarray) -> np.ndarray:
    """Counting along an axis is ten times slower than counting a whole array, which large maps can do."""
    if observed[0].size > 2000:
        return np.array([np.count_nonzero(step) for step in observed])
    return observed.reshape(len(observed), -1).sum(axis=1)

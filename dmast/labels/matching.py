"""Match new labels to old ones along one dimension: pure arithmetic on small arrays."""

from dataclasses import dataclass

import numpy as np

#: Two labels closer than this share of the grid's spacing are one label, rounded in two ways.
ROUNDING = 0.02


@dataclass(frozen=True, eq=False)
class Axis:
    """A dimension after merging. For each of its positions: where that is in either source, or -1."""

    old: np.ndarray
    new: np.ndarray

    @classmethod
    def same(cls, size: int) -> "Axis":
        return cls(np.arange(size), np.arange(size))

    @property
    def size(self) -> int:
        return len(self.old)

    @property
    def added(self) -> int:
        return int(np.sum(self.old < 0))

    @property
    def appends(self) -> bool:
        """Whether every old label keeps its position."""
        kept = self.size - self.added
        return np.array_equal(self.old[:kept], np.arange(kept))

    def pick(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Merge values that lie along this axis. The old ones win."""
        return np.concatenate([old, new])[np.where(self.old >= 0, self.old, len(old) + self.new)]


def spacing(labels: np.ndarray) -> float:
    """The least distance between two labels, or infinity if there is only one."""
    return float(np.diff(np.unique(labels)).min(initial=np.inf))


def tolerance(old: np.ndarray, new: np.ndarray) -> float:
    """How far rounding may move a label of a grid."""
    step = min(spacing(old), spacing(new))
    single = 4 * float(np.finfo(np.float32).eps * np.abs(old).max())
    return min(max(ROUNDING * step, single), step / 4) if np.isfinite(step) else single


def nearest(old: np.ndarray, new: np.ndarray, within: float) -> np.ndarray:
    """For each new number, the position of the old one that lies `within` of it, or -1."""
    order = np.argsort(old, kind="stable")
    above = np.searchsorted(old[order], new)
    candidates = order[np.clip([above - 1, above], 0, len(old) - 1)]
    found = candidates[np.abs(old[candidates] - new).argmin(axis=0), np.arange(len(new))]
    return np.where(np.abs(old[found] - new) <= within, found, -1)


def appended(size: int, found: np.ndarray) -> Axis:
    """The axis with the new labels that were not `found` among the `size` old ones at its end."""
    extra = np.flatnonzero(found < 0)
    new = np.concatenate([np.full(size, -1), extra])
    new[found[found >= 0]] = np.flatnonzero(found >= 0)
    return Axis(np.concatenate([np.arange(size), np.full(len(extra), -1)]), new)


def match_ordered(old: np.ndarray, new: np.ndarray, within: float) -> Axis:
    """Merge numbers in the old ones' direction. If those are in no order, the new go at the end."""
    axis = appended(len(old), nearest(old, new, within))
    steps = np.diff(old)
    if not (np.all(steps > 0) or np.all(steps < 0)):
        return axis
    falling = old[-1] < old[0] if len(old) > 1 else new[-1] < new[0]
    order = np.argsort(axis.pick(old, new) * (-1 if falling else 1), kind="stable")
    return Axis(axis.old[order], axis.new[order])


def match_names(old: list, new: list) -> Axis:
    """Merge labels that have no order, such as the names of stations."""
    positions = {label: index for index, label in enumerate(old)}
    return appended(len(old), np.array([positions.get(label, -1) for label in new], int))


def match_longitudes(old: np.ndarray, new: np.ndarray) -> tuple[Axis, np.ndarray, np.ndarray]:
    """Merge longitudes of any convention. Also returns the old and the new on one unbroken scale."""
    old = np.unwrap(old, period=360)
    within, west = tolerance(old, new), old.min() - tolerance(old, new)
    turned = np.where(nearest(old, new, within) >= 0, new, new - 360 * np.floor((new - west) / 360))
    beyond = np.unique(turned[(turned > old.max() + within) & (nearest(old, turned, within) < 0)])
    if beyond.size:
        # Cells beyond the old range join it on the nearer side: the circle is cut at its widest hole.
        starts = np.append(beyond, old.min() + 360)
        holes = starts - np.insert(beyond, 0, old.max())
        widest = starts[holes >= holes.max() - within]
        own = widest[np.abs(widest - 360 - new.min()) <= within]
        turned = np.where(turned >= (own if own.size else widest)[-1], turned - 360, turned)
    # A grid that repeats its first column at the end gives one label twice.
    distinct = np.flatnonzero(nearest(turned, turned, 0) == np.arange(len(turned)))
    axis = match_ordered(old, turned[distinct], within)
    return Axis(axis.old, np.where(axis.new < 0, -1, distinct[axis.new])), old, turned


def is_shifted(old: np.ndarray, new: np.ndarray, axis: Axis) -> bool:
    """Whether the new labels belong to another grid, and do not just extend the old one."""
    if not axis.added or len(old) < 2:
        return False
    step = min(spacing(old), spacing(new))
    if spacing(axis.pick(old, new)) < 0.75 * step:
        return True
    mean = np.ptp(old) / (len(old) - 1)
    regular = np.abs(np.diff(np.sort(old)) - mean).max() <= ROUNDING * mean
    if not regular or np.any((axis.old >= 0) & (axis.new >= 0)):
        return False
    # Two regular grids that do not overlap must still lie on one lattice.
    apart = np.abs(new[:, None] - [old.min(), old.max()]).min() / mean
    return bool(abs(apart - round(apart)) > 0.05)

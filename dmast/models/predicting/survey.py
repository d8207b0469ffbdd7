"""What one read of the input tells: which series exist, whether they have gaps, and their limits."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmast.blocks.census import Census, Extremes
from dmast.errors import DmastError
from dmast.labels import Data
from dmast.labels.limits import physical_limits
from dmast.models.filling.counting import refuse_marker
from dmast.models.predicting.panel import Panel


@dataclass(frozen=True, eq=False)
class Rules:
    """The limits that the metadata imply, and the user's mask."""

    valid: np.ndarray  # (fields, 2): the ranges
    allowed: np.ndarray  # bool (variables, cells)

    @property
    def cells(self) -> np.ndarray:
        return np.asarray(self.allowed.any(axis=0))

    @classmethod
    def of(cls, panel: Panel, data: Data) -> "Rules":
        cubes = {name: cube for cube in data.cubes for name in cube.names}
        allowed = np.ones((panel.variables, panel.cells), bool)
        for name, at in panel.places().items():
            if (mask := cubes[name].mask) is not None:
                allowed[at] = mask.reshape(len(mask), -1)
        declared = {
            name: valid for cube in data.cubes for name, valid in zip(cube.names, cube.valid, strict=True)
        }
        return cls(
            np.array([physical_limits(panel.like[n].attrs, declared[n]) for n in panel.names]), allowed
        )


@dataclass(frozen=True, eq=False)
class Survey:
    seen: np.ndarray  # bool (variables, cells): the series that are modelled
    extremes: list[Extremes]  # of each field
    rules: Rules

    @cached_property
    def cells(self) -> np.ndarray | slice:
        """The cells that hold any series: land takes no part in the model."""
        alive = self.seen.any(axis=0)
        return slice(None) if alive.all() else np.flatnonzero(alive)

    @property
    def count(self) -> int:
        return int(self.seen.any(axis=0).sum())

    def lacks(self, values: np.ndarray) -> bool:
        """Whether these values, of (variables, steps, cells), begin a series that is not modelled."""
        return bool((~np.isnan(values).all(axis=1) & self.rules.allowed & ~self.seen).any())

    def including(self, panel: Panel, values: np.ndarray) -> "Survey":
        """The same series, with limits that allow for these values too."""
        extremes = _add_extremes(self.extremes, panel, values)
        for name, own in zip(panel.names, extremes, strict=True):
            refuse_marker(name, own)
        return Survey(self.seen, extremes, self.rules)

    def spread(self, panel: Panel, values: np.ndarray, clip: bool = False) -> np.ndarray:
        """From the model's cells to all, with NaN for the series that it lacks, and within the limits."""
        whole = np.full((*values.shape[:2], panel.cells), np.nan, panel.dtype)
        whole[..., self.cells] = values
        np.copyto(whole, np.nan, where=~self.seen[:, None])
        limited = zip(panel.places().values(), self.extremes, self.rules.valid, strict=True) if clip else ()
        for at, extremes, (low, high) in limited:
            lowest, highest = extremes.limits()
            np.clip(whole[at], max(low, lowest), min(high, highest), out=whole[at])
        return whole


def survey(panel: Panel, rules: Rules, slabs: Iterable[np.ndarray]) -> tuple[Survey, bool]:
    """Survey slabs of (variables, steps, cells). Also tell whether any series has a gap."""
    seen = np.zeros((panel.variables, panel.cells), bool)
    whole, extremes = ~seen, [Extremes.none()] * len(panel.names)
    for values in slabs:
        gaps = np.isnan(values)
        seen |= ~gaps.all(axis=1)
        whole &= ~gaps.any(axis=1)
        extremes = _add_extremes(extremes, panel, values)
    for name, own in zip(panel.names, extremes, strict=True):
        refuse_marker(name, own)
    seen &= rules.allowed
    if not seen.any():
        raise DmastError(
            f"found no valid value of {', '.join(panel.names)}; check the input, --missing and --mask"
        )
    return Survey(seen, extremes, rules), bool((seen & ~whole).any())


def refuse_markers(panel: Panel, values: np.ndarray, whose: str = "") -> None:
    for name, extremes in zip(panel.names, _add_extremes(None, panel, values), strict=True):
        refuse_marker(name + whose, extremes)


def _add_extremes(earlier: list[Extremes] | None, panel: Panel, values: np.ndarray) -> list[Extremes]:
    found = [
        Census.of(values[at].transpose(1, 0, 2)[:, None], None).extremes[0] for at in panel.places().values()
    ]
    return found if earlier is None else [old + new for old, new in zip(earlier, found, strict=True)]

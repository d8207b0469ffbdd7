"""What a Filler knows about one group of variables, apart from its tiles' models."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dmast.algebra.gapfill import Choices
from dmast.blocks.census import Extremes
from dmast.blocks.tiling import Axis, Tiling

Arrays = dict[str, np.ndarray]
Limits = tuple[tuple[float, float], ...]


class Shelf(Protocol):
    """Where the tiles' models lie, by name. A dict stays on the driver; any other is used inside tasks."""

    def get(self, name: str, /) -> Arrays | None: ...
    def __setitem__(self, name: str, arrays: Arrays, /) -> None: ...


@dataclass(frozen=True, eq=False)
class Group:
    """Variables that share their dimensions, and so their tiles."""

    number: int
    names: tuple[str, ...]
    extra: tuple[str, ...]  # the dimensions that are flattened into levels
    space: tuple[str, ...]
    sizes: tuple[int, ...]  # of `extra` and `space`
    tiling: Tiling
    slab: int
    seen: np.ndarray  # (variables, levels, *space): whether each cell was ever observed
    mask: np.ndarray | None  # int8 (levels, *space): 1 where the user's mask includes, -1 where it excludes
    joined: tuple[np.ndarray, ...]  # for each axis, the day from which each position is filled
    extremes: tuple[Extremes, ...]
    declared: Limits  # from the metadata
    typical: tuple[tuple[float, float], ...]  # mean and deviation: the fill of a tile with no observations
    choices: Choices | None = None

    @property
    def excluded(self) -> np.ndarray | None:
        return None if self.mask is None or self.mask.min() >= 0 else self.mask < 0

    @property
    def wanted(self) -> np.ndarray:
        """(variables, levels, *space): the cells whose gaps are filled."""
        return self.seen if self.mask is None else (self.seen & (self.mask >= 0)) | (self.mask > 0)

    def to_plain(self) -> tuple[dict[str, Any], Arrays]:
        """Strict JSON and two arrays."""
        assert self.choices is not None
        numbers = [axis.to_array() for axis in self.tiling] + list(self.joined)
        numbers += [np.ravel(self.declared), np.ravel(self.typical)]
        numbers += [np.concatenate([own.values, own.counts, [own.total]]) for own in self.extremes]
        description: dict[str, Any] = {
            name: list(getattr(self, name)) for name in ("names", "extra", "space", "sizes")
        }
        description |= {"slab": self.slab, "choices": self.choices.to_json()}
        description["lengths"] = [len(part) for part in numbers]
        cells = self.seen if self.mask is None else np.concatenate([self.seen, self.mask[None]])
        arrays: Arrays = {
            "numbers": np.concatenate(numbers, dtype=np.float64),
            "cells": cells.astype(np.int8),
        }
        return description, {f"{name}-{self.number}": array for name, array in arrays.items()}

    @classmethod
    def from_plain(cls, number: int, description: dict[str, Any], arrays: Arrays) -> "Group":
        names, extra, space, sizes = (tuple(description[key]) for key in ("names", "extra", "space", "sizes"))
        cells, count = arrays[f"cells-{number}"], len(names)
        parts = np.split(arrays[f"numbers-{number}"], np.cumsum(description["lengths"])[:-1])
        axes = cells.ndim - 1
        declared, typical = (
            tuple(map(tuple, part.reshape(-1, 2).tolist())) for part in parts[2 * axes :][:2]
        )
        halves = [(*np.split(part[:-1], 2), part[-1]) for part in parts[-count:]]
        return cls(
            number,
            names,
            extra,
            space,
            sizes,
            tiling=tuple(map(Axis.from_array, parts[:axes])),
            slab=description["slab"],
            seen=cells[:count] > 0,
            mask=cells[count] if len(cells) > count else None,
            joined=tuple(parts[axes : 2 * axes]),
            extremes=tuple(Extremes(own[0], own[1].astype(np.int64), int(own[2])) for own in halves),
            declared=declared,
            typical=typical,
            choices=Choices.from_json(description["choices"]),
        )

    def summary(self, overrides: dict[str, tuple[float, float]]) -> dict[str, dict[str, Any]]:
        assert self.choices is not None
        cuts = {
            "tiles": math.prod(len(axis.spans) for axis in self.tiling),
            "tile": [axis.widest for axis in self.tiling[1:]],
            "slab": self.slab,
        }
        return {
            name: self.choices.summary(at)
            | cuts
            | {"limits": [b if math.isfinite(b) else None for b in limits]}
            for at, (name, limits) in enumerate(zip(self.names, self.limits(overrides), strict=True))
        }

    def limits(self, overrides: dict[str, tuple[float, float]]) -> Limits:
        """Each variable's bounds: the user's, or else the tighter of the metadata's and the observations'."""
        found = [own.limits() for own in self.extremes]
        tight = [
            (max(ours[0], theirs[0]), min(ours[1], theirs[1]))
            for ours, theirs in zip(found, map(_believed, self.declared, self.extremes), strict=True)
        ]
        return tuple(overrides.get(name, own) for name, own in zip(self.names, tight, strict=True))


def _believed(declared: tuple[float, float], extremes: Extremes) -> tuple[float, float]:
    """A bound that observations pass by more than a little, as anomalies in percent do, is none."""
    if not len(extremes.values):
        return declared
    least, most = extremes.values[0], extremes.values[-1]
    slack = 0.02 * (most - least)
    low, high = declared
    return low if least >= low - slack else -math.inf, high if most <= high + slack else math.inf

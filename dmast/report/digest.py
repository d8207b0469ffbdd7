"""What the report needs of one filled field, read in pieces that fit the memory budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil, prod

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Cube, Flag, read
from dmast.labels.times import format_time, parse_time

_PIXELS = 400  # along a map's longer side
_DATES, _CELLS, _SERIES_STEPS = 3, 3, 150
_FLAGS = len(Flag)
FILLS = [Flag.FILLED, Flag.EMPTY_STEP]


@dataclass(frozen=True)
class Digest:
    """One field of a result, at one level, with its error and flag."""

    dataset: xr.Dataset  # lazy, with the dimensions time and space only
    name: str
    time: str
    space: tuple[str, ...]
    days: np.ndarray
    per_step: np.ndarray  # (steps, flags): how many cells have each flag
    per_cell: np.ndarray  # (flags, *space): at how many steps, for the cells of `thinned`

    @classmethod
    def of(cls, dataset: xr.Dataset, name: str, time: str, space: tuple[str, ...], values: int) -> "Digest":
        """Count the flags in one pass, `values` at a time."""
        data = read(dataset, variables=f"{name}_flag", time=time, space=space)
        (cube,) = data.cubes
        steps, _, _, *sizes = cube.shape
        stride = _stride(sizes, _PIXELS)
        per_step = np.zeros((steps, _FLAGS), np.int64)
        per_cell = np.zeros((_FLAGS, *(ceil(size / stride) for size in sizes)), np.int32)
        for when, *where in _regions(cube, values):
            flags = cube.read(when, slice(None), *where)[:, 0, 0].astype(np.int8)
            kept = tuple(slice(-part.start % stride, None, stride) for part in where)
            into = tuple(slice(ceil(part.start / stride), ceil(part.stop / stride)) for part in where)
            for flag in range(flags.min(), flags.max() + 1):
                has = flags == flag
                per_step[when, flag] += [np.count_nonzero(step) for step in has]
                per_cell[flag][into] += has[(slice(None), *kept)].sum(axis=0, dtype=np.int32)
        return cls(dataset, name, time, space, data.days, per_step, per_cell)

    @cached_property
    def thinned(self) -> xr.Dataset:
        """The dataset with no more cells than a map has pixels."""
        stride = _stride([self.dataset.sizes[dim] for dim in self.space], _PIXELS)
        return self.dataset.isel(dict.fromkeys(self.space, slice(None, None, stride)))

    @property
    def land(self) -> np.ndarray:
        return self.per_cell[Flag.OUTSIDE] == len(self.days)

    @property
    def units(self) -> str:
        return str(self.dataset[self.name].attrs.get("units", ""))

    def date(self, step: int) -> str:
        return format_time(self.dataset[self.time].values[step])

    def read(self, at: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The observed, filled and error values at an index into `thinned`."""
        filled, error, flag = (
            self.thinned[self.name + suffix]
            .isel(at)
            .compute()
            .transpose(..., *self.space, missing_dims="ignore")
            for suffix in ("", "_error", "_flag")
        )
        observed = flag.values == Flag.OBSERVED
        return np.where(observed, filled, np.nan), filled.values, error.values

    def steps_at(self, dates: Sequence[str]) -> list[int]:
        """The steps nearest to `dates`, or a step of typical cover from each third of the record."""
        if dates:
            return [int(np.abs(self.days - self._days_of(date)).argmin()) for date in dates]
        seen, filled = self.per_step[:, Flag.OBSERVED], self.per_step[:, Flag.FILLED]
        telling = np.flatnonzero((seen > 0) & (filled > 0))
        thirds = np.array_split(telling if telling.size else np.arange(len(seen)), _DATES)
        return [int(third[np.argsort(seen[third])[len(third) // 2]]) for third in thirds if third.size]

    def _days_of(self, date: str) -> float:
        days = parse_time(date, self.dataset[self.time].variable)
        reach = np.diff(self.days).max(initial=1.0)
        if not self.days[0] - reach <= days <= self.days[-1] + reach:
            raise DmastError(f"{date!r} is not a time in the record, from {self.date(0)} to {self.date(-1)}")
        return days

    def cells(self) -> list[dict[str, int]]:
        """Indices into `thinned` of a well, a typically and a poorly observed cell that have fills."""
        seen, filled = self.per_cell[Flag.OBSERVED], self.per_cell[FILLS].sum(axis=0)
        usable = np.flatnonzero(filled) if filled.any() else np.flatnonzero(seen)
        ranked = usable[np.argsort(seen.flat[usable], kind="stable")]
        picked = dict.fromkeys(
            ranked[int(share * len(ranked))] for share in np.linspace(0.9, 0.1, _CELLS) if usable.size
        )
        return [
            dict(zip(self.space, map(int, np.unravel_index(cell, seen.shape)), strict=False))
            for cell in picked
        ]

    def series_steps(self, cell: dict[str, int]) -> slice:
        """The run of steps, short enough to read on a page, that best mixes observations and fills."""
        flags = self.thinned[f"{self.name}_flag"].isel(cell).values
        run = np.ones(min(_SERIES_STEPS, len(flags)))
        seen, filled = (np.convolve(np.isin(flags, kind), run, "valid") for kind in (Flag.OBSERVED, FILLS))
        start = int(np.argmax(seen * filled))
        return slice(start, start + len(run))


def _stride(sizes: Sequence[int], pixels: int) -> int:
    """Keep every n-th cell of a grid along both axes. Stations are thinned only when there are very many."""
    return ceil(max(sizes) / pixels) if len(sizes) == 2 else ceil(prod(sizes) / pixels**2)


def _regions(cube: Cube, values: int) -> Iterator[tuple[slice, ...]]:
    """Slices of (steps, *space) that cover the cube, in whole chunks of the source."""
    sizes, lengths = [cube.shape[0], *cube.shape[3:]], [cube.chunks[0], *cube.chunks[3:]]
    for axis in reversed(range(len(sizes))):
        lengths[axis] = min(sizes[axis], lengths[axis] * max(1, values // prod(lengths)))
    cuts = [
        [slice(start, min(start + length, size)) for start in range(0, size, length)]
        for size, length in zip(sizes, lengths, strict=True)
    ]
    return product(*cuts)

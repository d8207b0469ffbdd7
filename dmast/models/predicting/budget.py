"""How large a model may be, and how much is read at once.

What affects the numbers follows from the data's shape alone. Memory only sets the length of the slabs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Generic, TypeVar

import numpy as np
import xarray as xr

from dmast.algebra.predict.selection import Settings
from dmast.blocks.budget import PROCESS_BYTES, Memory, find_budget, format_memory
from dmast.blocks.running import Progress
from dmast.errors import DmastError
from dmast.labels.overlay import source_chunks

Item = TypeVar("Item")

REGROWTH = 1.5  # the model is chosen again when the record has grown by this factor
_KEPT_VALUES = 8_000_000  # the largest record that is kept for that
_SAMPLE_VALUES = 2_400_000
_SAMPLE_CELLS = (128, 1500)
_WORK_VALUES = 2**19
_WORK_BYTES = 80  # for each value of a slab in work
_CHOICE_BYTES = 80  # for each value of the sample


@dataclass(frozen=True)
class Lengths:
    """Steps in a slab: as it is read, and as it is worked on in float64."""

    read: int
    work: int


@dataclass(frozen=True)
class Job:
    settings: Settings
    memory: Memory
    progress: Progress | None = None
    held: int = 0  # bytes that are set aside

    def bounded(self, series: int) -> "Job":
        """Fewer lags, cycle terms and patterns as the number of series grows."""
        if series <= 20_000:
            return self
        lags, terms, patterns = (3, 12, 32) if series <= 150_000 else (2, 6, 8)
        return replace(self, settings=replace(self.settings, lags=lags, terms=terms, patterns=patterns))

    def room(self, needed: int, what: str) -> int:
        """The bytes that are left beside those `needed`."""
        budget, needed = find_budget(self.memory, None), needed + self.held
        if budget.room() < needed:
            raise DmastError(
                f"{what} needs {format_memory(needed + PROCESS_BYTES)} of memory, and may use "
                f"{format_memory(budget.memory)}; raise --memory (memory=), or select fewer cells or fields"
            )
        return budget.room() - needed

    def plan(self, state: int, map_values: int, steps: int, step_bytes: int, chunk: int = 0) -> Lengths:
        """The slabs beside a state of so many bytes, given one step's bytes and a source chunk's."""
        work = max(min(_WORK_VALUES // map_values, steps), 1)
        choice = _CHOICE_BYTES * min(_SAMPLE_VALUES, map_values * steps)
        busy = max(state + _WORK_BYTES * work * map_values, state // 3 + choice) + 2 * chunk
        step_bytes *= 3  # a read makes copies as it decodes
        spare = self.room(busy + work * step_bytes, f"a model of {map_values:,} series")
        return Lengths(min(work + spare // step_bytes // work * work, steps), work)


def chunk_bytes(variable: xr.Variable) -> int:
    """What reading any part of the variable may decompress at once."""
    return min(prod(source_chunks(variable).values()), variable.size) * variable.dtype.itemsize


def sample_of(cells: int, steps: int, sources: int) -> tuple[np.ndarray, int]:
    """Which cells, and how many of the last steps, validation uses."""
    count = min(cells, int(np.clip(_SAMPLE_VALUES // (sources * steps), *_SAMPLE_CELLS)))
    chosen = np.sort(np.random.default_rng(0).permutation(cells)[:count])
    return chosen, min(steps, max(_SAMPLE_VALUES // (sources * count), 40))


def is_kept(map_values: int, steps: int, chosen_at: int) -> bool:
    """Whether the whole record is worth keeping, to choose the model again once it has grown."""
    return max(steps, REGROWTH * chosen_at) * map_values <= _KEPT_VALUES or steps < 24


class Slabs(Generic[Item]):
    """Passes over the steps. `read` gives arrays with time second to last, and `cut` makes a slab of a part.

    A record that fits in one read is read once.
    """

    def __init__(
        self,
        read: Callable[[slice], list[np.ndarray]],
        cut: Callable[[list[np.ndarray], np.ndarray], Item],
        days: np.ndarray,
        lengths: Lengths,
        progress: Progress | None = None,
        stage: str = "pass",
    ) -> None:
        self._read, self._cut, self._days, self._lengths = read, cut, days, lengths
        self._progress, self._stage, self._passes = progress, stage, 0
        self._held: list[np.ndarray] | None = None

    def __call__(self) -> Iterator[Item]:
        self._passes += 1
        steps, (read, work) = len(self._days), (self._lengths.read, self._lengths.work)
        for start in range(0, steps, read):
            days = self._days[start : start + read]
            arrays = self._held or self._read(slice(start, start + read))
            self._held = arrays if read >= steps else None
            for at in range(0, len(days), work):
                yield self._cut([array[..., at : at + work, :] for array in arrays], days[at : at + work])
                if self._progress:
                    self._progress(f"{self._stage} {self._passes}", start + min(at + work, len(days)), steps)
            del arrays

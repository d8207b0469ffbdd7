"""Take a store's model through a merge, and fill the steps that it touches."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
import zarr

from dmast.labels.stack import as_slice
from dmast.models.filler import Filler
from dmast.models.filling.outputs import SUFFIXES
from dmast.models.filling.results import attributes
from dmast.models.shelf import ZarrShelf
from dmast.store.arrays import open_array
from dmast.store.blockwise import Runner, runs
from dmast.store.growing import Staged
from dmast.store.merge import Merge
from dmast.store.place import WORK
from dmast.store.root import MODEL
from dmast.store.windows import READ, learned_steps, read_steps, refilled_steps

_SMALL_BYTES = 2**26  # a window of up to this size is read once, and needs no cluster


@dataclass(frozen=True)
class _Shifted:
    """A stored array, addressed from the first step of a window."""

    array: zarr.Array
    axis: int
    first: int

    def __setitem__(self, region: tuple[slice, ...], values: np.ndarray) -> None:
        steps = slice(region[self.axis].start + self.first, region[self.axis].stop + self.first)
        self.array[(*region[: self.axis], steps, *region[self.axis + 1 :])] = values


def advance(merged: Merge, filler: Filler, staged: Staged, run: Runner) -> tuple[Filler, int]:
    """Learn the new steps, and fill round all that changed. Returns the new model and the steps filled."""
    time, days, max_gap = merged.stored.time, merged.alignment.days, filler.max_gap_days_
    touched = merged.touched if merged.touched.size else merged.last
    refilled = refilled_steps(touched, days, max_gap)
    steps, learned = read_steps(refilled, days, max_gap), learned_steps(touched, days)
    window = _window(merged, steps, run)
    # A step that was empty has taught the model nothing yet.
    fresh = np.union1d(merged.added, merged.revised[np.isin(days[merged.revised], filler.empty_days_)])
    lesson = window.isel({time: as_slice(np.searchsorted(steps, learned))})
    shelf = ZarrShelf((staged.place / MODEL).zarr())
    filler = filler.advance(
        lesson, np.isin(learned, fresh), merged.moved, shelf, merged.joining, run.progress
    )
    filler.steps_ = merged.steps
    arrays = _arrays(merged, staged)
    chunks = _chunks(merged, arrays)
    for part in _aligned(refilled, {own[time] for own in chunks.values()}):
        near = read_steps(np.arange(part.start, part.stop), days, max_gap)
        first, offset = int(near[0]), int(np.searchsorted(steps, near[0]))
        sinks = {
            name: _Shifted(array, merged.stored.dataset[name].get_axis_num(time), first)
            for name, array in arrays.items()
        }
        # Two tasks must not write one chunk, so a run that starts inside a chunk is not cut in time.
        whole = {time: part.stop - part.start}
        cuts = {name: own | whole if part.start % own[time] else own for name, own in chunks.items()}
        context = window.isel({time: slice(offset, offset + len(near))})
        filler.complete_into(context, sinks, cuts, slice(part.start - first, part.stop - first), run.progress)
    return filler, len(refilled)


def _aligned(steps: np.ndarray, chunks: set[int]) -> list[slice]:
    """Runs of `steps`. A long one is split at its first border of chunks, from which tasks can share it."""
    parts = []
    for run in runs(steps):
        borders = {-(-run.start // chunk) * chunk for chunk in chunks if run.stop - run.start > READ}
        edges = sorted({run.start, run.stop, *(border for border in borders if border < run.stop)})
        parts += [slice(*pair) for pair in pairwise(edges)]
    return parts


def refit(merged: Merge, filler: Filler, settings: dict[str, Any], staged: Staged, run: Runner) -> Filler:
    """Choose and fit a new model on all observations, and fill every step."""
    if merged.moved:  # The masks and the days of joining follow the labels; the tiles need not.
        bare = Filler.from_state(*filler.state(), {}, filler.memory)
        last = _window(merged, merged.last, run)
        filler = bare.advance(last, np.zeros(1, bool), merged.moved, {}, merged.joining)
    filler = filler.fresh_copy()
    vars(filler).update(settings)
    shelf, scratch = ZarrShelf((staged.place / MODEL).zarr()), staged.place / WORK
    filling = filler.fit_for_filling(filler.read(merged.observed), shelf, scratch.zarr(), run.progress)
    arrays = _arrays(merged, staged)
    filling.write(arrays, _chunks(merged, arrays))
    scratch.remove()
    for name, summary in filler.summary().items():
        kept = {key: value for key, value in arrays[name].attrs.items() if not key.startswith("dmast_")}
        arrays[name].attrs.put(kept | dict(attributes(summary)))
    return filler


def _window(merged: Merge, steps: np.ndarray, run: Runner) -> xr.Dataset:
    stored = merged.stored
    unused = [name for name, v in merged.observed.data_vars.items() if stored.time in v.dims]
    window = merged.observed.drop_vars(set(unused) - set(stored.names)).isel({stored.time: steps})
    if sum(window[name].nbytes for name in stored.names) <= min(_SMALL_BYTES, run.budget.room() // 8):
        return window.assign({name: window.variables[name].compute() for name in stored.names})
    return window


def _arrays(merged: Merge, staged: Staged) -> dict[str, zarr.Array]:
    names = [name + suffix for name in merged.stored.names for suffix in SUFFIXES]
    return {name: open_array(staged.store, name) for name in names}


def _chunks(merged: Merge, arrays: dict[str, zarr.Array]) -> dict[str, dict[Any, int]]:
    return {
        name: dict(zip(merged.observed[name].dims, arrays[name].chunks, strict=True))
        for name in merged.stored.names
    }

"""One panel of a `Forecaster`: reading its steps, filling their gaps, and deciding when to choose again."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dmast.algebra.predict.forecast import Forecast, Slab, fit_forecast, update_forecast
from dmast.algebra.predict.selection import FEWEST_STEPS
from dmast.blocks.budget import release_freed_memory
from dmast.errors import DmastError
from dmast.labels import Data, Flag, read
from dmast.labels.fields import filled_fields
from dmast.labels.times import to_days
from dmast.models.filler import Filler
from dmast.models.predicting.budget import REGROWTH, Job, Lengths, Slabs, chunk_bytes, is_kept, sample_of
from dmast.models.predicting.panel import Panel, companions, observed_part
from dmast.models.predicting.survey import Rules, Survey, survey

_CONTEXT_STEPS = 24  # before new steps, to fill their gaps from
_FILL_BYTES = 140_000_000  # what filling leaves behind: its models, caches and a fragmented heap
_LARGE_MAP = 150_000  # series, from which fewer of them are kept


@dataclass(frozen=True, eq=False)
class Stream:
    panel: Panel
    survey: Survey
    forecast: Forecast
    recent: xr.Dataset  # the observations of all steps while they are few, and then of the last ones
    filler: Filler | None
    steps: int
    chosen_at: int  # the steps that there were when the model was chosen


def fit_stream(panel: Panel, data: Data, rules: Rules, job: Job, lags: int | None, similarity: Any) -> Stream:
    steps, dataset = len(data.days), data.dataset
    if lags and steps >= FEWEST_STEPS and steps < 2 * lags:
        raise DmastError(f"{lags} lags need {2 * lags} steps, and there are {steps}; set fewer, or give more")
    job = job.bounded(panel.variables * panel.cells)
    lengths = _plan(panel, dataset, job, lags, 1)
    raw = Slabs(
        lambda at: [panel.stack(data.dataset, at)],
        lambda a, _: a[0],
        data.days,
        lengths,
        job.progress,
        "census",
    )
    found, gappy = survey(panel, rules, raw())
    del raw
    cells, sampled_steps = sample_of(found.count, steps, panel.variables)
    filler = None
    with ExitStack() as stack:
        if gappy:
            filler, job = _filler(panel, job), replace(job, held=_FILL_BYTES)
            _plan(panel, dataset, job, lags, 3)  # refuse now, and not after the fill
            dataset = _filled(panel, observed_part(panel, dataset), filler, job, stack)
            release_freed_memory()
        laplacian = panel.laplacian(np.arange(panel.cells)[found.cells][cells], similarity)
        passes = _slabs(panel, found, dataset, job, lags)
        forecast = fit_forecast(
            passes, cells, sampled_steps, data.days, data.year, laplacian, lags, job.settings
        )
    return Stream(panel, found, forecast, _recent(panel, data.dataset, steps, steps), filler, steps, steps)


def advance_stream(stream: Stream, data: Data, job: Job, lags: int | None, similarity: Any) -> Stream:
    """Take in the steps of `data` that come after the last one known."""
    panel, recent, forecast = stream.panel, stream.recent, stream.forecast
    if not set(panel.names) & set(data.fields):
        return stream
    new = panel.conform(data, recent.variables[panel.time])
    first = int(np.searchsorted(data.days, forecast.tail.days[-1] + 1e-3 * min(forecast.past.spacing, 1)))
    if first == len(data.days):
        return stream
    _check_spacing(data.days[first:], forecast)
    new = new.isel({panel.time: slice(first, None)})
    steps = stream.steps + new.sizes[panel.time]
    if recent.sizes[panel.time] == stream.steps and (
        steps >= REGROWTH * stream.chosen_at or not forecast.model or stream.survey.lacks(panel.stack(new))
    ):
        both = read([recent, observed_part(panel, new)], **_reading(panel))
        return fit_stream(panel, both, stream.survey.rules, job, lags, similarity)

    job = replace(job.bounded(panel.variables * panel.cells), progress=None)
    length = max(_plan(panel, new, job, lags, 3).read // 4, 1)
    for start in range(0, new.sizes[panel.time], length):
        part = new.isel({panel.time: slice(start, start + length)})
        stream = _advance(stream, part.compute(scheduler="synchronous"), job, lags)
    return stream


def _check_spacing(days: np.ndarray, forecast: Forecast) -> None:
    """A new step counts as at least one of the model's, which is wrong for a run of much shorter ones."""
    if forecast.model and len(days) >= FEWEST_STEPS and 3 * np.median(np.diff(days)) < forecast.past.spacing:
        raise DmastError(
            f"the new steps are {np.median(np.diff(days)):.3g} days apart, and the model's "
            f"{forecast.past.spacing:.3g}; resample them, or fit again"
        )


def _advance(stream: Stream, new: xr.Dataset, job: Job, lags: int | None) -> Stream:
    panel, filler, count = stream.panel, stream.filler, new.sizes[stream.panel.time]
    values = panel.stack(new)
    found = stream.survey.including(panel, values)
    recent = _append(panel, stream.recent, observed_part(panel, new))
    if np.isnan(values).any(axis=1)[found.seen].any():
        window = recent.isel({panel.time: slice(-count - _CONTEXT_STEPS, None)})
        if filler is None:
            filler = _filler(panel, job)
            filler.fit_for_filling(filler.read(recent))
        else:
            filler = filler.advance(window, np.arange(window.sizes[panel.time])[::-1] < count)
        new = filler.complete(window, steps=slice(window.sizes[panel.time] - count, window.sizes[panel.time]))
    forecast = stream.forecast
    for slab in _slabs(panel, found, new, job, lags)():
        forecast = update_forecast(forecast, slab)
    steps = stream.steps + count
    if not is_kept(panel.variables * panel.cells, steps, stream.chosen_at):
        recent = _recent(panel, recent, steps, stream.chosen_at)
    return Stream(panel, found, forecast, recent, filler, steps, stream.chosen_at)


def state_bytes(panel: Panel, job: Job, lags: int | None) -> int:
    """The model, with the second copy of each part that an update makes."""
    series = panel.variables * panel.cells
    settings = job.bounded(series).settings
    lags = lags or settings.lags
    floats = 2 * (lags + 1) ** 2 + 8 * lags + 3 * settings.terms + 3 * settings.patterns
    return series * (8 * floats + panel.dtype.itemsize * _context(panel))


def _plan(panel: Panel, dataset: xr.Dataset, job: Job, lags: int | None, arrays: int) -> Lengths:
    series, steps = panel.variables * panel.cells, dataset.sizes[panel.time]
    chunk = max(chunk_bytes(dataset.variables[name]) for name in panel.names)
    return job.plan(
        state_bytes(panel, job, lags), series, steps, arrays * panel.dtype.itemsize * series, chunk
    )


def _slabs(panel: Panel, found: Survey, dataset: xr.Dataset, job: Job, lags: int | None) -> Slabs[Slab]:
    seen = found.seen[:, None, found.cells]
    # A series that the model lacks is a filled zero, which carries no weight.
    absent = np.zeros((len(seen), 1, 1)) if seen.all() else (~seen).astype(np.float32)

    def cut(arrays: list[np.ndarray], days: np.ndarray) -> Slab:
        values = np.where(seen, arrays[0][..., found.cells], np.float64(0))
        if len(arrays) == 1:
            return Slab(values, np.broadcast_to(absent, (*values.shape[:2], absent.shape[2])), days)
        error, flag = (array[..., found.cells] for array in arrays[1:])
        error = np.where((flag == Flag.OBSERVED) & seen, 0, np.fmax(error, np.finfo(np.float32).tiny))
        return Slab(values, error, days)

    suffixes = ["", *companions("")] if set(panel.names) <= set(filled_fields(dataset)) else [""]
    lengths, days = _plan(panel, dataset, job, lags, len(suffixes)), to_days(dataset[panel.time])
    return Slabs(lambda at: [panel.stack(dataset, at, s) for s in suffixes], cut, days, lengths, job.progress)


def _filler(panel: Panel, job: Job) -> Filler:
    return Filler(memory=job.memory, **_reading(panel))


def _filled(panel: Panel, dataset: xr.Dataset, filler: Filler, job: Job, stack: ExitStack) -> xr.Dataset:
    """Fit `filler`, and fill: in memory if the data are small, and else into a temporary store."""
    filling = filler.fit_for_filling(filler.read(dataset), progress=job.progress)
    steps = range(dataset.sizes[panel.time])
    large = 64 * len(steps) * panel.variables * panel.cells > job.room(0, "filling")
    keys = [name + suffix for name in panel.names for suffix in ("", *companions(""))]
    filled = filling.labelled(filling.arrays(steps, large or filling.lazy), "", steps)[keys]
    if not large:
        return filled.compute(scheduler="synchronous")
    filled = filled.reset_coords(drop=True).drop_encoding()
    for key in keys:
        chunks = [
            1 if dim == panel.time else lengths[0]
            for dim, lengths in filled.variables[key].chunksizes.items()
        ]
        filled[key].encoding = {"chunks": chunks, "compressors": None}
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dmast-"))
    # One task at a time keeps to the memory, and may write parts of chunks.
    stored = filled.to_zarr(folder, consolidated=False, safe_chunks=False, compute=False)
    stored.compute(scheduler="synchronous")
    return xr.open_zarr(folder, consolidated=False, chunks=None)


def _reading(panel: Panel) -> dict[str, Any]:
    return {"variables": panel.names, "time": panel.time, "space": panel.space}


def _context(panel: Panel) -> int:
    return _CONTEXT_STEPS if panel.variables * panel.cells < _LARGE_MAP else _CONTEXT_STEPS // 3


def _recent(panel: Panel, dataset: xr.Dataset, steps: int, chosen_at: int) -> xr.Dataset:
    """A copy in memory of the steps that are kept."""
    kept = steps if is_kept(panel.variables * panel.cells, steps, chosen_at) else _context(panel)
    last = observed_part(panel, dataset.isel({panel.time: slice(-kept, None)}))
    return last.compute(scheduler="synchronous").copy(deep=True)


def _append(panel: Panel, recent: xr.Dataset, new: xr.Dataset) -> xr.Dataset:
    fields = {
        name: xr.Variable.concat([d.variables[name] for d in (recent, new)], panel.time)
        for name in panel.names
    }
    old = recent.variables[panel.time]
    labels = np.concatenate([old.values, new.variables[panel.time].values])
    return panel.at(xr.Variable(old.dims, labels, old.attrs, old.encoding), fields)

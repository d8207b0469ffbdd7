"""Open the input of an update, refuse what cannot be right, and decide where to search for revisions."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Data, read
from dmast.labels.align import Alignment
from dmast.labels.parts import GridError
from dmast.labels.reading import Source
from dmast.labels.times import format_time, parse_time, to_days, year_length
from dmast.models.filler import Filler
from dmast.store.blockwise import Runner
from dmast.store.living import Stored
from dmast.store.output import refuse_inputs
from dmast.store.windows import AWAITED, REFILLED

#: Values of `since`: search every step of the input for revisions, or only the store's last few.
ALL, LAST = "all", "last"


def read_input(source: Source, stored: Stored, filler: Filler, missing: Any, run: Runner) -> Data:
    """Open the input as the archive was opened. It may lack some of the store's variables."""
    if isinstance(source, xr.DataArray) and source.name is None and len(stored.names) == 1:
        source = source.rename(stored.names[0])
    markers = [np.ravel(own if own is not None else ()) for own in (filler.missing, missing)]
    missing = np.concatenate(markers).tolist()
    try:
        data = read(source, **filler.reading_ | {"missing": missing})
    except GridError:
        raise
    except DmastError:
        data = _read_some(source, stored, filler, missing)
    refuse_inputs(stored.place, data.paths)
    if run.client is not None:
        from distributed import futures_of

        if futures_of(data.dataset):  # Tasks read the input themselves, and cannot read what workers hold.
            if data.dataset.nbytes > run.budget.room() // 2:
                raise DmastError("the input is persisted and too large to gather; pass it without .persist()")
            return replace(data, dataset=data.dataset.compute())
    return data


def _read_some(source: Source, stored: Stored, filler: Filler, missing: list[float]) -> Data:
    """Read an input that lacks some of the store's variables, or has other names for its dimensions."""
    options: dict[str, Any] = {"missing": missing, "time": filler.time, "space": filler.space}
    try:
        found = read(source, **options)
    except DmastError:
        if not (filler.time or filler.space):
            raise
        options |= {"time": None, "space": None}
        found = read(source, **options)
    names = [name for name in stored.names if name in found.dataset.data_vars]
    if not names:
        raise DmastError(
            f"the store {stored.place} holds {', '.join(stored.names)}, but the input holds "
            f"{', '.join(found.fields)}; rename the input's variable"
        )
    return read(source, variables=names, **options)


def refuse_far_steps(alignment: Alignment, time: str) -> None:
    """Refuse a step that lies far outside the record. No update could take a wrong date out again."""
    labels, old = alignment.labels[time], np.flatnonzero(alignment.axes[time].old >= 0)
    days, year = alignment.days, year_length(labels)
    jumps, usual = np.diff(days), np.diff(days[old]).max(initial=0)
    far = jumps > (2 * year if year else 1000 * usual or np.inf)
    if labels.dtype.kind == "M":  # A record that follows the present does not leap into the future.
        today = to_days(xr.Variable((), np.datetime64("now")))
        far |= (days[:-1] <= today) & (days[1:] > today + 31) & (jumps > 62)
    for at in np.flatnonzero(far & (jumps > 10 * usual))[:1]:
        known, stray = (at, at + 1) if at >= old[0] else (at + 1, at)
        raise DmastError(
            f"the input has a step at {format_time(labels.values[stray])}, far from the nearest at "
            f"{format_time(labels.values[known])}; mend the date, or if it is right add --refit (refit=True)"
        )


def refuse_other_scale(data: Data, stored: Stored, filler: Filler) -> None:
    """A field that does not state its units, as the store does, must at least lie near the store's values."""
    for group in filler.groups_:
        for name, extremes in zip(group.names, group.extremes, strict=True):
            units = stored.dataset[name].attrs.get("units")
            if name not in data.fields or not units or data.dataset[name].attrs.get("units"):
                continue
            values, known = data.dataset.variables[name].isel({data.time: -1}).values, extremes.values
            if len(known) < 2 or np.isnan(values).all():
                continue
            least, most, reach = np.nanmin(values), np.nanmax(values), 2 * np.ptp(known)
            if least > known[-1] + reach or most < known[0] - reach:
                raise DmastError(
                    f"{name} runs from {known[0]:.4g} to {known[-1]:.4g} {units} in the store "
                    f"{stored.place}, but from {least:.4g} to {most:.4g} in the input, which has no "
                    "units; convert the input, or give it the attribute 'units'"
                )


def compared_steps(
    alignment: Alignment, time: str, since: Any, empty_days: np.ndarray
) -> tuple[np.ndarray, str | None]:
    """The old steps of the input to search for revisions, and the date before which it is not searched."""
    axis, labels = alignment.axes[time], alignment.labels[time]
    old, days = np.flatnonzero(axis.old >= 0), alignment.days
    given = axis.new[old] >= 0
    if since is None:
        since = LAST if given[0] and given[-1] and given.mean() > 0.5 else ALL
    # A source may list its steps before it holds their values, so empty steps do not count as the last.
    empty = np.isin(days[old], empty_days)
    end = int(np.flatnonzero(~empty).max(initial=0)) + 1
    first = int(old[max(end - REFILLED, 0)])
    if isinstance(since, str) and since in (ALL, LAST):
        first = 0 if since == ALL else first
    elif np.isfinite(day := parse_time(since, labels)):
        first = min(first, int(np.searchsorted(days, day - 1e-9)))
    else:
        example = format_time(labels.values[-1])
        raise DmastError(f"--since takes a time such as {example}, 'all' or 'last', not {since!r}")
    searched = (old >= first) | (empty & (np.arange(len(old)) >= end - AWAITED))
    return old[given & searched], format_time(labels.values[first]) if any(given & ~searched) else None

"""Open the input of an update, and decide how far back to search it for revisions."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Data, read
from dmast.labels.align import Alignment
from dmast.labels.reading import Source
from dmast.labels.times import calendar_of, decode_time, format_time, to_days
from dmast.models.filler import Filler
from dmast.store.blockwise import Runner
from dmast.store.living import Stored
from dmast.store.output import refuse_inputs
from dmast.store.windows import REFILLED

#: Values of `since`: search every step of the input for revisions, or only the store's last few.
ALL, LAST = "all", "last"


def read_input(source: Source, stored: Stored, filler: Filler, missing: Any, run: Runner) -> Data:
    """Open the input as the archive was opened. It may lack some of the store's variables."""
    if isinstance(source, xr.DataArray) and source.name is None and len(stored.names) == 1:
        source = source.rename(stored.names[0])
    markers = [np.ravel(own if own is not None else ()) for own in (filler.missing, missing)]
    missing = np.concatenate(markers).tolist()
    options: dict[str, Any] = {**filler.reading_, "missing": missing}
    try:
        data = read(source, **options)
    except DmastError:
        found = read(source, missing=missing)
        names = [name for name in stored.names if name in found.dataset.data_vars]
        if not names:
            raise DmastError(
                f"the store {stored.place} holds {', '.join(stored.names)}, but the input holds "
                f"{', '.join(found.fields)}; rename the input's variable"
            ) from None
        data = read(source, variables=names, missing=missing)
    refuse_inputs(stored.place, data.paths)
    if run.client is not None:
        from distributed import futures_of

        if futures_of(data.dataset):  # Tasks read the input themselves, and cannot read what workers hold.
            if data.dataset.nbytes > run.budget.room() // 2:
                raise DmastError("the input is persisted and too large to gather; pass it without .persist()")
            return replace(data, dataset=data.dataset.compute())
    return data


def compared_steps(alignment: Alignment, time: str, since: Any) -> tuple[np.ndarray, str | None]:
    """The old steps of the input to search for revisions, and the date before which it is not searched."""
    axis, labels = alignment.axes[time], alignment.labels[time]
    old = np.flatnonzero(axis.old >= 0)
    shared = old[axis.new[old] >= 0]
    if since is None:
        spans_store = axis.new[old[0]] >= 0 and axis.new[old[-1]] >= 0
        since = LAST if spans_store else ALL
    first = int(old[-REFILLED:][0])
    if isinstance(since, str) and since in (ALL, LAST):
        first = 0 if since == ALL else first
    else:
        first = min(first, int(np.searchsorted(to_days(labels), _day(since, labels) - 1e-9)))
    skips = shared.size and shared[0] < first
    return shared[shared >= first], format_time(labels.values[first]) if skips else None


def _day(date: Any, labels: xr.Variable) -> float:
    """A date or a label of time, on the scale of `to_days`."""
    try:
        if labels.dtype.kind in "iuf":
            return float(to_days(xr.Variable((), float(date), labels.attrs)))
        text = str(date).removesuffix("Z")
        text += "-01" * (2 - min(text.count("-"), 2))
        moment = decode_time(
            xr.Variable((), 0, {"units": f"days since {text}", "calendar": calendar_of(labels)})
        )
        if moment.dtype.kind in "MO":
            return float(to_days(moment))
    except (TypeError, ValueError):
        pass
    raise DmastError(
        f"--since takes a time such as {format_time(labels.values[-1])}, 'all' or 'last', not {date!r}"
    )

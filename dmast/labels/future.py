"""Continue a time coordinate, in its own type and calendar."""

from datetime import timedelta

import cftime
import numpy as np
import xarray as xr

from dmast.labels.times import calendar_of, decode_time, to_days

SHORTEST_MONTH = 27.5  # days
_EPOCH = "days since 1970-01-01"


def next_times(time: xr.Variable, count: int, spacing: float) -> xr.Variable:
    """The `count` labels after the last of `time`, whose usual step is `spacing` days.

    Monthly and yearly labels keep their place in the month: its start, its middle or its end.
    """
    if "since" not in str(time.attrs.get("units")).lower():  # text and digits go on as dates
        time = decode_time(time)
    days, labels = to_days(time), time.values
    ahead = _by_months(time, days, count, spacing)
    ahead = spacing * np.arange(1, count + 1) if ahead is None else ahead - days[-1]
    if labels.dtype.kind in "mM":
        future = labels[-1] + np.rint(ahead * 86_400_000).astype("timedelta64[ms]")
    elif labels.dtype.kind == "O":
        future = np.array([labels[-1] + timedelta(milliseconds=round(d * 86_400_000)) for d in ahead])
    else:
        future = float(labels[-1]) + ahead * (float(labels[-1]) - float(labels[0])) / (days[-1] - days[0])
        if labels.dtype.kind in "iu" and np.allclose(future, np.rint(future), rtol=0, atol=1e-6):
            future = np.rint(future).astype(np.int64)
    stale = ("bounds", "climatology", "actual_range", "valid_range", "valid_min", "valid_max")
    attrs = {key: value for key, value in time.attrs.items() if key not in stale}
    encoding = {key: time.encoding[key] for key in ("units", "calendar") if key in time.encoding}
    return xr.Variable(
        time.dims, future, attrs, encoding | ({"dtype": "float64"} if "units" in encoding else {})
    )


def dates_of(time: xr.Variable) -> np.ndarray | None:
    """The labels as cftime dates, or None if they are no dates."""
    decoded = decode_time(time)
    if decoded.dtype.kind not in "MO":
        return None
    calendar = "proleptic_gregorian" if decoded.dtype.kind == "M" else decoded.values[0].calendar
    return cftime.num2date(np.rint(to_days(decoded) * 86_400), "seconds since 1970-01-01", calendar)


def _by_months(time: xr.Variable, days: np.ndarray, count: int, spacing: float) -> np.ndarray | None:
    """The next labels in days, if the steps are whole months."""
    dates = dates_of(time) if spacing >= SHORTEST_MONTH and calendar_of(time) else None
    if dates is None:
        return None
    months = np.array([12 * date.year + date.month - 1 for date in dates])
    every = max(round(spacing / 30.44), 1)
    months = np.concatenate([months, months[-1] + every * np.arange(1, count + 1)])
    starts, ends = (
        cftime.date2num(
            [dates[0].replace(year=m // 12, month=m % 12 + 1, day=1, hour=0, minute=0, second=0) for m in at],
            _EPOCH,
        )
        for at in (months.tolist(), (months + 1).tolist())
    )
    anchors = [starts + share * (ends - starts) for share in (0, 1, 0.5)]
    anchor = min(anchors, key=lambda anchor: round(np.ptp(days - anchor[: len(days)]), 3))
    offsets = days - anchor[: len(days)]
    even = np.ptp(np.diff(days)) < 1e-3 and np.ptp(offsets) > 1e-3  # such as every 30 days
    return None if even or np.ptp(offsets) > 2 else anchor[len(days) :] + np.median(offsets)

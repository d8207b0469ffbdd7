"""Find the time dimension, and measure true time along it in any calendar."""

import re
import warnings
from contextlib import suppress
from datetime import timedelta
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.fields import bounds_of

Duration = str | float | timedelta | np.timedelta64

_EPOCH = "days since 1970-01-01"
_GREGORIAN_YEAR = 365.2425
_YEARS = {"360_day": 360.0, "noleap": 365.0, "all_leap": 366.0, "julian": 365.25}
_CALENDARS = {
    "365_day": "noleap",
    "366_day": "all_leap",
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
}
_NAMES = ("time", "t", "times", "date", "dates", "datetime", "valid_time", "day", "month", "year", "step")
_SINCE = re.compile(r"\s*([a-z_]+?)s?\s+since\s", re.IGNORECASE)
_DIGIT_UNITS = re.compile(r"(\w+ as %y%m(%d)?(\.%f)?|yyyymm(dd)?)?", re.IGNORECASE)
_DAYS_PER_UNIT = {
    **dict.fromkeys(("nanosecond", "ns"), 1 / 86400e9),
    **dict.fromkeys(("microsecond", "us"), 1 / 86400e6),
    **dict.fromkeys(("millisecond", "ms"), 1 / 86400e3),
    **dict.fromkeys(("second", "sec", "s"), 1 / 86400),
    **dict.fromkeys(("minute", "min"), 1 / 1440),
    **dict.fromkeys(("hour", "hr", "h"), 1 / 24),
    **dict.fromkeys(("day", "d"), 1.0),
    **dict.fromkeys(("week", "w"), 7.0),
}


def find_time(dataset: xr.Dataset, name: str | None = None) -> str | None:
    """Name the dimension or coordinate that holds time, or None if nothing looks like it.

    The answer may be a scalar, as in a file of one day, or a coordinate along a dimension of another name.
    """
    if name is not None:
        return name if name in dataset.dims or name in dataset.variables else None
    scores = {str(dim): 2 * _name_score(str(dim)) for dim in dataset.dims}
    bounds = bounds_of(dataset.variables.values())
    for key, variable in dataset.variables.items():
        if variable.ndim > 1 or key in bounds:
            continue
        score = _name_score(str(key)) + 3 * _holds_dates(variable)
        score += 3 * (_name_score(str(key)) and _holds_written_dates(variable))
        score += 4 * (variable.attrs.get("axis") == "T" or variable.attrs.get("standard_name") == "time")
        if variable.dims == (key,):
            scores[str(key)] = 2 * score + (score > 0)
        elif score >= 3:
            scores[str(key)] = score + variable.ndim
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or scores[best] == 0:
        return None
    # A dimension that only counts records gives way to a variable that dates them.
    along = {str(k): v for k, v in dataset.variables.items() if k in scores and v.dims == (best,)}
    dates = [key for key, variable in along.items() if _holds_dates(variable)]
    dates = dates or [key for key, variable in along.items() if _holds_written_dates(variable)]
    return max(dates, key=scores.__getitem__, default=best)


def looks_like_time(dataset: xr.Dataset, dim: str) -> bool:
    """Whether the dimension could be time: it has dates or durations, or such a name."""
    labels = dataset[dim].variable
    return bool(_name_score(dim.rstrip("0123456789"))) or _holds_dates(labels) or labels.dtype.kind == "m"


def _name_score(name: str) -> int:
    return 2 if name.lower() == "time" else int(name.lower() in _NAMES or "time" in name.lower().split("_"))


def _holds_dates(variable: xr.Variable) -> bool:
    return variable.dtype.kind == "M" or _is_cftime(variable) or _unit_of(variable) is not None


def _holds_written_dates(variable: xr.Variable) -> bool:
    """Whether a series holds dates as text or digits."""
    return variable.ndim == 1 and decode_time(variable).dtype.kind == "M"


def _is_cftime(variable: xr.Variable | xr.DataArray) -> bool:
    return variable.dtype == object and variable.size > 0 and isinstance(_first(variable), cftime.datetime)


def _first(variable: xr.Variable | xr.DataArray) -> Any:
    return variable.values.flat[0]


def _unit_of(variable: xr.Variable | xr.DataArray) -> str | None:
    match = _SINCE.match(str(variable.attrs.get("units", "")))
    return match[1].lower() if match else None


def decode_time(time: xr.Variable | xr.DataArray) -> xr.Variable:
    """Turn numbers with CF units, digits such as 20240131, or ISO text into dates.

    What cannot be decoded comes back as it is.
    """
    variable = time.variable if isinstance(time, xr.DataArray) else time
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about dates that need cftime, which are handled
            if variable.dtype.kind in "OUST" and not _is_cftime(variable):
                return _from_text(variable)
            numbers = _from_digits(variable) if variable.dtype.kind in "iuf" else variable
            if numbers.dtype.kind in "iuf" and _unit_of(numbers):
                return xr.decode_cf(xr.Dataset({"v": numbers.to_base_variable()}))["v"].variable.load()
    except (ValueError, OverflowError):
        pass
    return variable


def _from_text(variable: xr.Variable) -> xr.Variable:
    texts = [str(text).replace("_", "T") for text in variable.values.astype(str).flat]  # WRF writes "_"
    dates = pd.to_datetime(texts, format="ISO8601", utc=True).tz_localize(None).as_unit("us")
    return xr.Variable(variable.dims, dates.to_numpy().reshape(variable.shape))


def _from_digits(variable: xr.Variable) -> xr.Variable:
    """Numbers that spell YYYYMMDD or YYYYMM, as cdo and many tables have them, in CF units."""
    if not _DIGIT_UNITS.fullmatch(str(variable.attrs.get("units", ""))) or variable.size == 0:
        return variable
    values = variable.values.astype(np.float64)
    if values.min() > 1500_00 and values.max() < 3000_00:
        values = 100 * np.floor(values) + 1
    elif "units" not in variable.attrs and not (values.min() > 1500_00_00 and values.max() < 3000_00_00):
        return variable
    attrs = {"units": _EPOCH, "calendar": str(variable.attrs.get("calendar", "proleptic_gregorian"))}
    dates = [
        cftime.datetime(n // 10_000, n // 100 % 100, n % 100, calendar=attrs["calendar"])
        for n in map(int, values.flat)
    ]
    days = cftime.date2num(dates, _EPOCH).reshape(values.shape) + np.rint(values % 1 * 86_400) / 86_400
    return xr.Variable(variable.dims, days, attrs)


def calendar_of(time: xr.Variable | xr.DataArray) -> str | None:
    """The calendar under one name for each kind ("standard", "noleap", ...), or None for plain numbers."""
    if _is_cftime(time):
        name = _first(time).calendar
    elif time.dtype.kind == "m" or (not _unit_of(time) and decode_time(time).dtype.kind in "iuf"):
        return None
    else:
        name = str(time.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name)


def year_length(time: xr.Variable | xr.DataArray) -> float | None:
    """The mean length of the calendar's year in days, or None for plain numbers."""
    calendar = calendar_of(time)
    return None if calendar is None else _YEARS.get(calendar, _GREGORIAN_YEAR)


def to_days(time: xr.Variable | xr.DataArray) -> np.ndarray:
    """True time as float64 days since 1970-01-01 of its own calendar.

    Units that cannot be decoded count from their own origin. Plain numbers are days, unless they have units.
    """
    time = decode_time(time)
    values = time.values
    if values.dtype.kind == "M":
        return (values - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "D")
    if _is_cftime(time):
        return np.asarray(cftime.date2num(values, _EPOCH), np.float64)
    if values.dtype.kind not in "iuf":
        raise DmastError(f"time must hold dates or numbers, not {_first(time)!r}; name another with --time")
    unit = _unit_of(time) or str(time.attrs.get("units", "")).strip().lower()
    return values.astype(np.float64) * (_unit_days(unit, year_length(time)) or 1.0)


def _unit_days(unit: str, year: float | None) -> float | None:
    year = year or _GREGORIAN_YEAR
    units = {**_DAYS_PER_UNIT, "month": year / 12, "year": year, "yr": year, "common_year": 365.0}
    return units.get(unit) or units.get(unit.removesuffix("s"))


def duration_days(duration: Duration) -> float:
    """A length of time in days, from text such as "36h" or "2 months", a timedelta, or a number of days."""
    if isinstance(duration, timedelta | np.timedelta64):
        return float(pd.Timedelta(duration) / pd.Timedelta(days=1))
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*([a-z]*)\s*", str(duration).lower())
    unit = _unit_days(match[2] or "day", None) if match else None
    if match is None or unit is None:
        raise DmastError(f"{duration!r} is not a length of time; write it as 90min, 36h, 5d or 2months")
    return float(match[1]) * unit


def parse_time(moment: Any, labels: xr.Variable) -> float:
    """A user's date, or a number like the `labels`, on the scale of `to_days`. NaN if it is neither."""
    if labels.dtype.kind in "iuf":
        with suppress(TypeError, ValueError):
            return float(to_days(xr.Variable((), float(moment), labels.attrs)))
    text = str(moment).removesuffix("Z")
    attrs = {"units": f"days since {text}{'-01' * (2 - text.count('-'))}", "calendar": calendar_of(labels)}
    date = xr.Variable((), 0, attrs)
    dated = all(decode_time(time).dtype.kind in "MO" for time in (labels, date))
    return float(to_days(date)) if dated else np.nan


def format_time(value: Any) -> str:
    """One label of time as short text: a date, with the time of day only if it is not midnight."""
    value = np.asarray(value)[()]
    text = np.datetime_as_string(value, "s") if isinstance(value, np.datetime64) else value
    return str(text).replace("T", " ").removesuffix(" 00:00:00")

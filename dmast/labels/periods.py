"""Match steps across calendars and conventions, by the year, month, day or instant that they stand for."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.future import SHORTEST_MONTH, dates_of
from dmast.labels.times import calendar_of, to_days, year_length

_YEAR = 365.2425
_SHARED_DATES = ("standard", "noleap")  # every date of these calendars is a Gregorian one


@dataclass(frozen=True)
class Clock:
    """What a step stands for, and the calendar that its day is counted in."""

    period: str  # "yearly", "monthly", "daily", "sub-daily", or "numbered" if time is no date
    calendar: str | None
    year: float | None

    @classmethod
    def of(cls, time: xr.Variable) -> "Clock":
        calendar, period = calendar_of(time), _period(time) or "daily"
        if period != "numbered" and (period in ("yearly", "monthly") or calendar in _SHARED_DATES):
            return cls(period, "standard", _YEAR)
        return cls(period, calendar, year_length(time))

    def days(self, time: xr.Variable, whose: str) -> np.ndarray:
        """A number of days for each step, which is the same for all labels of one period."""
        period, calendar, dates = _period(time) or self.period, calendar_of(time), dates_of(time)
        if period != self.period or (dates is None) != (period == "numbered"):
            own = _period(time) or "dated"
            raise DmastError(f"the steps of {whose} are {own}, and the others {self.period}; resample them")
        if dates is None:
            return to_days(time)
        years, months, days = np.array([(date.year - 1970, date.month - 1, date.day - 1) for date in dates]).T
        if self.period in ("yearly", "monthly"):
            return _YEAR * (years + (months + 0.5) / 12 if self.period == "monthly" else years + 0.5)
        if self.calendar != ("standard" if calendar in _SHARED_DATES else calendar):
            raise DmastError(
                f"the calendar of {whose} is {calendar}, whose days do not match the {self.calendar} "
                "calendar's; convert it with xarray's convert_calendar, or use monthly means"
            )
        exact = np.rint(to_days(time) * 86_400) / 86_400
        whole = np.floor(exact)
        if self.calendar == "standard":
            whole = (12 * years + months).astype("datetime64[M]").astype("datetime64[D]").astype(float) + days
        return whole if self.period == "daily" else whole + np.rint(exact % 1 * 86_400) / 86_400


def _period(time: xr.Variable) -> str | None:
    """None if one step is all there is to tell by."""
    dates = dates_of(time)
    if dates is None:
        return "numbered"
    if len(dates) < 2:
        return None
    shortest = np.diff(to_days(time)).min()
    for period, parts, least in (("yearly", 1, 355), ("monthly", 2, SHORTEST_MONTH), ("daily", 3, 0.5)):
        if shortest >= least + 1e-6 and len({date.timetuple()[:parts] for date in dates}) == len(dates):
            return period
    return "sub-daily"

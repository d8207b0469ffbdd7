"""The steps that an ensemble's members share with the observations, and with each other."""

from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Data
from dmast.labels.matching import nearest
from dmast.labels.periods import Clock
from dmast.labels.times import calendar_of, format_time
from dmast.models.predicting.panel import numbered

_SAME_STEP = 1e-6  # days


def _time(data: Data) -> xr.Variable:
    return numbered(data).dataset.variables[data.time]


def shared_steps(
    clock: Clock, data: Data, members: dict[Any, Data], learned: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The observed days that are new and that some member has, and each source's own number of each."""
    days = clock.days(_time(data), "the observations")
    steps = [np.arange(len(days))]
    for label, member in members.items():
        unlabelled = [each.time not in each.dataset.variables for each in (data, member)]
        if any(unlabelled) and len(member.days) != len(days):
            raise DmastError(
                f"member {label} has {len(member.days)} steps and the observations {len(days)}, with no "
                "labels to match them by; give both a time coordinate"
            )
        steps.append(
            steps[0]
            if any(unlabelled)
            else nearest(clock.days(_time(member), f"member {label}"), days, _SAME_STEP)
        )
    wanted = np.any([own >= 0 for own in steps[1:]], axis=0)
    if not wanted.any():
        ours, theirs = (" to ".join(map(format_time, _time(each).values[[0, -1]])) for each in (data, member))
        raise DmastError(
            f"the observations ({ours}) share no step with the members ({theirs}); give both for one period"
        )
    if len(learned) and data.time not in data.dataset.variables:
        days = days + learned.max() + 1
    elif len(learned):
        wanted &= nearest(learned, days, _SAME_STEP) < 0
    return days[wanted], [own[wanted] for own in steps]


def all_steps(clock: Clock, members: dict[Any, Data]) -> tuple[xr.Variable, np.ndarray, list[np.ndarray]]:
    """The labels and days of the members' steps, and each member's own number of each.

    Where calendars differ, the steps are those of the members that have the standard one.
    """
    times = [_time(data) for data in members.values()]
    own = [clock.days(time, f"member {label}") for label, time in zip(members, times, strict=True)]
    first = max(times, key=lambda time: calendar_of(time) == "standard")
    kind = (calendar_of(first), first.dtype.kind, first.attrs.get("units"))
    alike = [i for i, t in enumerate(times) if (calendar_of(t), t.dtype.kind, t.attrs.get("units")) == kind]
    days, where = np.unique(np.concatenate([own[i] for i in alike]), return_index=True)
    attrs = {key: value for key, value in first.attrs.items() if key not in ("bounds", "actual_range")}
    encoding = {key: first.encoding[key] for key in ("units", "calendar") if key in first.encoding}
    labels = xr.Variable(first.dims, np.concatenate([times[i].values for i in alike])[where], attrs, encoding)
    return labels, days, [nearest(each, days, _SAME_STEP) for each in own]

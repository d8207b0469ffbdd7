"""Time coordinates go on as they began."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dmast.labels.future import next_times
from dmast.labels.times import to_days


def middles(calendar):
    starts = xr.date_range("1999-01-01", periods=41, freq="MS", calendar=calendar, use_cftime=True).values
    return starts[:-1] + np.diff(starts) / 2


@pytest.mark.parametrize(
    ("labels", "attrs"),
    [
        *(
            (xr.date_range("1999-01-01", periods=40, freq=freq, calendar=calendar).values, {})
            for freq in ("30min", "D", "8D", "30D", "MS", "ME", "QS-DEC", "YS")
            for calendar in ("standard", "noleap", "360_day")
        ),
        (middles("noleap"), {}),
        (middles("standard"), {}),
        ((pd.date_range("2001-01-01", periods=40, freq="MS") + pd.Timedelta(days=14)).values, {}),
        (np.arange(40) * 5, {}),
        (np.arange(40) / 4, {}),
        (np.arange(40) + 0.5, {"units": "months since 0000-01-01"}),
        (np.arange(40) * 6, {"units": "hours since 2000-01-01"}),
    ],
)
def test_labels_continue(labels, attrs):
    known = xr.Variable("time", labels[:26], attrs)
    future = next_times(known, 14, float(np.median(np.diff(to_days(known)))))
    assert future.dtype == labels.dtype
    assert future.values.tolist() == (
        pytest.approx(labels[26:]) if labels.dtype.kind == "f" else labels[26:].tolist()
    )


def test_dates_written_as_digits_go_on_as_dates():
    future = next_times(xr.Variable("time", [20240129, 20240130, 20240131]), 2, 1.0)
    assert future.values.astype("datetime64[D]").astype(str).tolist() == ["2024-02-01", "2024-02-02"]

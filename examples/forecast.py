"""Forecast a chain of stations three days ahead each day, learning from each day as it comes.

    python examples/forecast.py

The made-up weather drifts from west to east, which a station's own past cannot tell, but ALTO can.
"""

import numpy as np
import pandas as pd
import xarray as xr

import dmast

DAYS, NEW_DAYS, STATIONS = 730, 10, 12


def made_up_weather() -> xr.DataArray:
    weather = np.random.default_rng(0).normal(size=(DAYS, STATIONS))
    for day in range(1, DAYS):
        weather[day, 1:] += 0.9 * weather[day - 1, :-1]
    season = 10 - 8 * np.cos(2 * np.pi * np.arange(DAYS) / 365.25)
    coords = {
        "time": pd.date_range("2023-01-01", periods=DAYS),
        "lat": ("station", np.full(STATIONS, 50.0)),
        "lon": ("station", 5.0 * np.arange(STATIONS)),
    }
    return xr.DataArray(season[:, None] + weather, coords, ("time", "station"), "tas", {"units": "degC"})


def main() -> None:
    tas = made_up_weather()
    model = dmast.Forecaster().fit(tas[:-NEW_DAYS])
    print("Chosen:", model.choices_["tas"])
    print("RMSE in rolling validation:")
    print(model.scores_.rmse.sel(variable="tas", lead=[1, 2, 3]).to_pandas().round(2))

    print("\nThe easternmost station:")
    for today in tas[-NEW_DAYS:]:
        ahead = model.predict(steps=3).isel(station=-1)
        leads = ", ".join(f"{v:5.1f} ± {e:.1f}" for v, e in zip(ahead.tas, ahead.tas_error, strict=True))
        print(f"from {today.time.dt.date.item()}: {leads}; the first came out as {today[-1]:.1f}")
        model.partial_fit(today)


if __name__ == "__main__":
    main()

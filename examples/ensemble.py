"""Combine three models into an estimate of station temperatures, and see which of them counts where.

    python examples/ensemble.py

One made-up model is good in the west, one is good in the east and has kelvins, and one runs free.
"""

import numpy as np
import pandas as pd
import xarray as xr

import dmast

DAYS, KNOWN_DAYS = 400, 300


def main() -> None:
    weather, *noise = np.random.default_rng(0).normal(size=(4, DAYS, 4))
    coords = {"time": pd.date_range("2023-01-01", periods=DAYS), "station": ["W2", "W1", "E1", "E2"]}
    observed = xr.DataArray(12 + 3 * weather, coords, name="tas", attrs={"units": "degC"})
    eastward = np.array([0.5, 1, 2, 3])
    members = {
        "western": observed + 1.5 + noise[0] * eastward,
        "eastern": (observed + 273.15 + noise[1] * eastward[::-1]).assign_attrs(units="K"),
        "free": observed.copy(data=12 + 3 * noise[2]),
    }

    model = dmast.Ensemble().fit(members, observed[:KNOWN_DAYS])
    estimate = model.predict(members).isel(time=slice(KNOWN_DAYS, None))

    table = model.influence_.tas.to_pandas().rename(index="influence of {}".format)
    table.loc["stated error"] = estimate.tas_error.mean("time")
    table.loc["RMSE on later days"] = ((estimate.tas - observed) ** 2).mean("time") ** 0.5
    print(table.round(2))


if __name__ == "__main__":
    main()

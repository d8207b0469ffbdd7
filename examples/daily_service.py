"""A daily service: fill the archive once, then take in each day's file as it lands.

    python examples/daily_service.py

It makes up its own data, in a temporary folder. In production the loop's body is one line in a crontab,
`dmast update sst.zarr 'incoming/*.nc'`, or one long-running `dmast watch sst.zarr incoming`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter

import dmast

ARCHIVE_DAYS, NEW_DAYS = 40, 4


def made_up_sea() -> tuple[xr.DataArray, xr.DataArray]:
    """Sea temperature as it is, and as a satellite sees it between clouds."""
    rng, shape = np.random.default_rng(0), (ARCHIVE_DAYS + NEW_DAYS, 20, 24)
    coords = {
        "time": pd.date_range("2024-06-01", periods=shape[0]),
        "lat": 35 + 0.1 * np.arange(shape[1]),
        "lon": -5 + 0.1 * np.arange(shape[2]),
    }
    values = 20 + 25 * gaussian_filter(rng.normal(size=shape), (3, 4, 4))
    truth = xr.DataArray(values.astype("float32"), coords, name="sst", attrs={"units": "degC"})
    return truth, truth.where(gaussian_filter(rng.normal(size=shape), (0, 2, 2)) < 0.04)


def main() -> None:
    truth, seen = made_up_sea()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "sst.zarr"
        dmast.fill(seen[:ARCHIVE_DAYS], to=store)

        for day in range(ARCHIVE_DAYS, ARCHIVE_DAYS + NEW_DAYS):
            file = Path(folder) / f"{seen.time[day].dt.date.item()}.nc"
            seen[[day]].to_netcdf(file)

            done = dmast.update(store, file)

            # Readers need only xarray, and may read while an update runs.
            today = xr.open_zarr(store).isel(time=-1).load()
            gaps = seen[day].isnull()
            error = float(np.sqrt(((today.sst - truth[day]).where(gaps) ** 2).mean()))
            stated = float(np.sqrt((today.sst_error.where(gaps) ** 2).mean()))
            print(f"{file.name}: {done}. Error under clouds {error:.2f} degC, stated {stated:.2f}")

        print("The last file again:", dmast.update(store, file))
        print("A correction to an old day:", dmast.update(store, seen[10] + np.float32(0.1)))
        print("Extent:", dmast.info(store)["extent"]["time"])


if __name__ == "__main__":
    main()

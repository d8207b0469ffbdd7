"""T-MAST on daily slices of station × sensor, while stations join the network.

    python examples/new_stations.py

It makes up its own data. The model is saved and loaded between days, as a scheduled job would do.
"""

import tempfile

import numpy as np
import xarray as xr

import dmast

FIRST_DAYS, FIRST_STATIONS, JOINING_DAILY, NEW_DAYS = 20, 24, 2, 4


def made_up_network() -> tuple[xr.DataArray, xr.DataArray]:
    """Readings as they are, and as they arrive: noisy, with three in ten lost."""
    rng = np.random.default_rng(0)
    coords = {
        "time": xr.date_range("2024-06-01", periods=FIRST_DAYS + NEW_DAYS),
        "station": [f"S{number:02}" for number in range(FIRST_STATIONS + JOINING_DAILY * NEW_DAYS)],
        "sensor": np.arange(16),
    }
    factors = [rng.normal(size=(len(labels), 3)) for labels in coords.values()]
    truth = xr.DataArray(np.einsum("tr,sr,kr->tsk", *factors), coords)
    return truth, (truth + rng.normal(0, 0.1, truth.shape)).where(rng.random(truth.shape) > 0.3)


def main() -> None:
    truth, seen = made_up_network()
    with tempfile.TemporaryDirectory() as folder:
        dmast.TMAST(rank=5).fit(seen[:FIRST_DAYS, :FIRST_STATIONS]).save(folder)

        for day in range(NEW_DAYS):
            today = seen[FIRST_DAYS + day, : FIRST_STATIONS + JOINING_DAILY * (day + 1)]

            model = dmast.load(folder).partial_fit(today)
            filled = model.transform(today)
            model.save(folder)

            error = np.sqrt(((filled - truth[FIRST_DAYS + day]).where(today.isnull()) ** 2).mean())
            print(f"{today.time.dt.date.item()}: {len(today)} stations, error in the gaps {float(error):.3f}")


if __name__ == "__main__":
    main()

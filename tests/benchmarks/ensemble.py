"""`Ensemble()` on the last 181 winter days at Iberian stations, beside simple combinations.

Usage: python tests/benchmarks/ensemble.py DATA
"""

import sys
import time
from pathlib import Path

import xarray as xr

import dmast

HELD_OUT = 181


def main(folder: Path) -> None:
    dataset = xr.load_dataset(folder / "series" / "iberia.nc")
    past, held = dataset.isel(time=slice(-HELD_OUT)), dataset.isel(time=slice(-HELD_OUT, None))

    def rmse(estimate: xr.DataArray) -> xr.DataArray:
        return ((estimate - held.observed) ** 2).mean(["time", "station"]) ** 0.5

    start = time.process_time()
    model = dmast.Ensemble().fit(past.members, past.observed)
    seconds = time.process_time() - start
    result, influence = model.predict(held.members), model.influence_.observed
    online = []
    for step in range(HELD_OUT):
        day = held.isel(time=[step])
        online.append(model.predict(day.members).observed)
        model.partial_fit(day.members, day.observed)

    corrected = held.members - (past.members - past.observed).mean("time")
    rows = {
        "members' mean, each less its bias": rmse(corrected.mean("member")),
        "best member, less its bias": rmse(corrected).min(),
        "`Ensemble(rank=0)`, without ALTO": rmse(
            dmast.Ensemble(rank=0).fit(past.members, past.observed).predict(held.members).observed
        ),
        "`Ensemble()`": rmse(result.observed),
        "`Ensemble()`, learning each day": rmse(xr.concat(online, "time")),
    }
    print("| estimate | RMSE, °C |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value:.3f} |")
    covered = (
        abs(result.observed - held.observed) < 1.96 * result.observed_error
    ).sum() / held.observed.count()
    print(f"\nFit in {seconds:.1f} s; {covered:.1%} within ±1.96 errors. Influence, mean and largest:")
    for member in influence.member.values:
        print(
            f"  {member}: {influence.sel(member=member).mean():.1%}, {influence.sel(member=member).max():.1%}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

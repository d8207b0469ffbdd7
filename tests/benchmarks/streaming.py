"""The error of a store that is fed in many updates, beside that of one batch fill.

    python tests/benchmarks/streaming.py DATA/gaps [CASE...]

Each case is a NetCDF file with `value` and a boolean `hidden`. A store starts from the first quarter of the
steps and gets the rest in equal updates. Errors are RMSEs on the hidden values of the fed steps.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import dmast

LEAST_STEPS = 40


def stream(gappy: xr.DataArray, parts: list[np.ndarray], refit: bool | None) -> tuple[np.ndarray, np.ndarray]:
    """The final store's values, and each update's newest step as that update left it."""
    newest = np.full(gappy.shape, np.nan)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store.zarr"
        dmast.fill(gappy[: parts[0][0]], to=store)
        for part in parts:
            dmast.update(store, gappy[part], refit=refit)
            newest[part[-1]] = xr.open_zarr(store, chunks=None).value[-1].values
        return xr.open_zarr(store, chunks=None).value.values, newest


def measure(case: xr.Dataset, updates: int) -> tuple[float, list[float], int]:
    """The batch RMSE, four ratios to it on the same values, and how many values the store left unfilled."""
    truth, gappy = case.value.values, case.value.where(~case.hidden)
    fed = np.arange(len(truth) // 4, len(truth))
    parts = np.array_split(fed, min(updates, len(fed)))
    batch = dmast.fill(gappy).value.values
    scored = case.hidden.values & np.isfinite(truth) & np.isfinite(batch)
    scored[: fed[0]] = False

    def rmse(values: np.ndarray, where: np.ndarray) -> float:
        return float(np.sqrt(np.mean((values[where].astype(float) - truth[where]) ** 2)))

    (refitted, refitted_newest), (plain, plain_newest) = (
        stream(gappy, parts, refit) for refit in (None, False)
    )
    ratios = [
        rmse(values, where := scored & np.isfinite(values)) / rmse(batch, where)
        for values in (refitted, plain, refitted_newest, plain_newest)
    ]
    return rmse(batch, scored), ratios, int(np.sum(scored & np.isnan(refitted)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--updates", type=int, default=32)
    arguments = parser.parse_args()
    print("| case | batch RMSE | store ÷ batch | no refits | newest step | newest, no refits | unfilled |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    table = []
    for path in sorted(arguments.folder.glob("*.nc")):
        if arguments.cases and path.stem not in arguments.cases:
            continue
        case = xr.load_dataset(path)
        if len(case.value) >= LEAST_STEPS:
            batch, ratios, unfilled = measure(case, arguments.updates)
            table.append(ratios)
            print(
                f"| {path.stem} | {batch:.4g} | {' | '.join(f'{r:.3f}' for r in ratios)} | {unfilled} |",
                flush=True,
            )
    print(f"| geometric mean | | {' | '.join(f'{r:.3f}' for r in np.exp(np.log(table).mean(axis=0)))} | |")


if __name__ == "__main__":
    main()

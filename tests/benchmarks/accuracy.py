"""The error and the time of `dmast.fill`, with no settings, beside its peers.

    python tests/benchmarks/accuracy.py FOLDER [CASE...] [--peers pydineof tensorly | --ablate]

Each case is a NetCDF file with `value` and a boolean `hidden`; `make_case.py` makes one from any field.
If the folder has `peers.csv` (case, peer, rmse), its errors count beside those of the peers that run here.
"""

import argparse
import csv
import time
from pathlib import Path
from unittest import mock

import numpy as np
import xarray as xr
from peers import PEERS

import dmast
from dmast.algebra.gapfill.baseline import Baseline


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.nanmean(np.square(values, dtype=float))))


def timed(method, gappy: xr.DataArray):
    start = time.perf_counter()
    return method(gappy), time.perf_counter() - start


def compare(case: xr.Dataset, recorded: dict[str, float], peers: list[str]) -> dict[str, float]:
    gappy, hidden = case.value.where(~case.hidden), case.hidden.values
    result, seconds = sorted((timed(dmast.fill, gappy) for _ in range(3)), key=lambda run: run[1])[1]
    miss, stated = (result.value - case.value).values[hidden], result.value_error.values[hidden]
    miss, stated = miss[np.isfinite(miss)], stated[np.isfinite(miss)]
    fifths = np.array_split(miss[np.argsort(stated)], 5)
    row, errors = {"RMSE": rms(miss), "seconds": seconds}, dict(recorded)
    for peer in peers:
        values, peer_seconds = timed(PEERS[peer], gappy)
        row[f"{peer} RMSE"] = errors[f"{peer} here"] = rms((values - case.value.values)[hidden])
        row[f"{peer} time ÷ ours"] = peer_seconds / seconds
    if dineofs := [error for peer, error in errors.items() if "dineof" in peer]:
        row["÷ best DINEOF"] = rms(miss) / min(dineofs)
        row["÷ best peer"] = rms(miss) / min(errors.values())
    return row | {
        "covered, %": 100 * np.mean(np.abs(miss) <= 1.96 * stated),
        "top ÷ bottom fifth": rms(fifths[-1]) / rms(fifths[0]) if fifths[0].any() else np.inf,
    }


def ablate(case: xr.Dataset) -> dict[str, float]:
    gappy = case.value.where(~case.hidden)

    def error(**settings) -> float:
        return rms((dmast.fill(gappy, **settings).value - case.value).values[case.hidden.values])

    full = error()
    with (
        mock.patch.object(Baseline, "at", lambda self, terms: np.zeros_like(self.coefficients[:1])),
        mock.patch.object(Baseline, "scale", lambda self, space: np.ones_like(self.age)),
    ):
        flat = error()
    side = max(gappy.shape[1:]) * 3 // 4 if gappy.ndim == 2 else max(max(gappy.shape[1:]) // 3, 32)
    return {
        "no low-rank part": error(rank=0) / full,
        "no residual": error(residual=False) / full,
        "no baseline": flat / full,
        "layout modes": error(layout="modes") / full,
        "small tiles": error(tile=side) / full,
        "short slabs": error(slab=max(len(gappy) // 32 * 8, 16)) / full,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["pydineof", "tensorly"])
    parser.add_argument("--ablate", action="store_true", help="RMSE without each part, over that with all")
    arguments = parser.parse_args()
    table = arguments.folder / "peers.csv"
    recorded = list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []
    rows = []
    for path in sorted(arguments.folder.glob("*.nc")):
        if arguments.cases and path.stem not in arguments.cases:
            continue
        case = xr.load_dataset(path)
        known = {row["peer"]: float(row["rmse"]) for row in recorded if row["case"] == path.stem}
        row = ablate(case) if arguments.ablate else compare(case, known, arguments.peers)
        if not rows:
            print(f"| case | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
        rows.append(row)
        print(f"| {path.stem} | {' | '.join(f'{value:#.3g}' for value in row.values())} |", flush=True)
    means = [
        f"{np.exp(np.log([row[key] for row in rows]).mean()):#.3g}" if "RMSE" not in key else ""
        for key in rows[0]
    ]
    print(f"| geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()

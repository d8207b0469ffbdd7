"""The time and memory of a one-step update after a short and after a long record, beside a new fill.

    python tests/benchmarks/update_cost.py [--folder SCRATCH]

The data are made up: drifting waves and smooth weather, 40% under clouds. The defaults need 3 GB of disk.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter

import dmast

UPDATES = 16  # a whole turn through the steps of a chunk
COMMANDS = 3
_RUN = 50


def _run_of_steps(side: int, block_id: tuple[int, ...]) -> np.ndarray:
    rng = np.random.default_rng(block_id[0])
    t, y, x = np.ogrid[_RUN * block_id[0] : _RUN * (block_id[0] + 1), :side, :side]
    weather, clouds = (
        gaussian_filter(rng.standard_normal((_RUN, side, side), np.float32), width)
        for width in ((1.5, 4, 4), (0, 5, 5))
    )
    waves = 3 * np.sin(t * 2 * np.pi / 365) * np.cos(y / 90) + np.sin(t / 9 + x / 40) * np.sin(y / 30)
    values = 288 + waves + 0.5 * weather / weather.std()
    return np.where(clouds > 0.25 * clouds.std(), np.nan, values).astype(np.float32)


def write_source(path: Path, steps: int, side: int) -> None:
    runs = -(-steps // _RUN)
    values = da.map_blocks(
        _run_of_steps, side, chunks=((_RUN,) * runs, (side,), (side,)), meta=np.empty((0, 0, 0), np.float32)
    )
    coords = {"time": pd.date_range("2000-01-01", periods=runs * _RUN)}
    coords |= {"lat": 30 + 0.05 * np.arange(side), "lon": 0.05 * np.arange(side)}
    xr.DataArray(values, coords, name="sst").to_zarr(path, consolidated=False)


def measure_updates(source: str, store: str, steps: int) -> dict[str, float]:
    """Run in a new process, so that its peak memory is that of the updates."""
    new = xr.open_zarr(source, consolidated=False, chunks=None).sst[steps : steps + UPDATES + 2].load()
    dmast.update(store, new[0], refit=False)  # loads the libraries
    seconds, cpu = [], time.process_time()
    for step in new[1:-1]:
        start = time.perf_counter()
        dmast.update(store, step, refit=False)
        seconds.append(time.perf_counter() - start)
    cpu = (time.process_time() - cpu) / UPDATES
    tracemalloc.start()
    dmast.update(store, new[-1], refit=False)
    return {
        "update, s": float(np.median(seconds)),
        "update, s of CPU": cpu,
        "allocated at the peak, MB": tracemalloc.get_traced_memory()[1] / 1e6,
        "process at the peak, MB": _peak_bytes() / 1e6,
    }


def time_command(source: Path, store: Path, step: int) -> float:
    """The seconds that `dmast update` takes for a NetCDF file of one step, start-up included."""
    seconds, file = [], source.parent / "new.nc"
    for at in range(step, step + COMMANDS):
        xr.open_zarr(source, consolidated=False, chunks=None).sst[at].to_netcdf(file)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "dmast", "update", store, file, "--no-refit", "-q"], check=True)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage would count the parent's peak too.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="where the scratch data go")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--steps", type=int, nargs=2, default=[300, 3000])
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_updates(*arguments.measure[:2], int(arguments.measure[2]))))
        return
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source = Path(folder) / "source.zarr"
        write_source(source, max(arguments.steps) + UPDATES + 2 + COMMANDS, arguments.side)
        for steps in arguments.steps:
            store, start, cpu = Path(folder) / f"{steps}.zarr", time.perf_counter(), time.process_time()
            dmast.fill(xr.open_zarr(source, consolidated=False, chunks=None).sst[:steps], to=store)
            fill = {"fill, s": time.perf_counter() - start, "fill, s of CPU": time.process_time() - cpu}
            command = [sys.executable, __file__, "--measure", source, store, str(steps)]
            update = json.loads(subprocess.check_output(command))
            update["`dmast update`, s"] = time_command(source, store, steps + UPDATES + 2)
            rows.append(update | fill)
            print(f"{steps} steps: {dmast.info(store)['variables']['sst']}", file=sys.stderr)
    short, long = rows
    print("| | after {:,} steps | after {:,} steps | ratio |\n|---|--:|--:|--:|".format(*arguments.steps))
    for key in short:
        print(f"| {key} | {short[key]:.3g} | {long[key]:.3g} | {long[key] / short[key]:.2f} |")
    print(f"\nThe update is {long['fill, s'] / long['update, s']:.0f}× faster than a new fill.")


if __name__ == "__main__":
    main()

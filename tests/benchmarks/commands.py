"""The wall time and peak memory of each command, run as a user would, on a small and a large input.

python tests/benchmarks/commands.py [--large STEPS ROWS COLUMNS]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from math import prod
from pathlib import Path

SMALL = (100, 60, 80)
LARGE = (400, 500, 500)
COMMANDS = {
    "fill": "archive.zarr -o filled.zarr",
    "validate": "archive.zarr",
    "update": "filled.zarr today.nc",
    "info": "filled.zarr",
    "report": "filled.zarr -o report.html",
    "forecast": "filled.zarr --steps 3 -o forecast.zarr",
    "ensemble": "a.zarr b.zarr --observed archive.zarr -o ensemble.zarr",
}


def timed(folder: Path, arguments: str) -> str:
    """One command in a process of its own, start-up included."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "dmast", *arguments.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`dmast {arguments}` failed")
    return f"{time.perf_counter() - start:.2f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"


def make_inputs(folder: Path, shape: tuple[int, int, int]) -> None:
    """A cloudy archive, its next step, and two members that each follow it with a bias and noise."""
    import xarray as xr
    from cloudy import Cloudy

    steps, rows, columns = shape
    cube = Cloudy(shape)
    cube.write(folder / "archive.zarr", (10, rows, columns))
    archive = xr.open_zarr(folder / "archive.zarr", consolidated=False).drop_encoding()
    today = Cloudy((steps + 1, rows, columns)).region(slice(steps, steps + 1), slice(0, rows))
    last = archive.sst[-1:].copy(data=today)
    last.assign_coords(time=last.time + (archive.time[1] - archive.time[0]).values).to_netcdf(
        folder / "today.nc"
    )
    noise = cube.noise
    cube.clouds = 0 * noise
    for name, bias, spread in (("a", 1, 5), ("b", -2, 10)):
        cube.noise = bias + spread * noise[::-1, :: bias // abs(bias)]
        cube.write(folder / f"{name}.zarr", (10, rows, columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, nargs=3, default=LARGE, metavar=("STEPS", "ROWS", "COLUMNS"))
    shapes = [SMALL, tuple(parser.parse_args().large)]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("small", "large")]
        for folder, shape in zip(folders, shapes, strict=True):
            folder.mkdir()
            # On Linux a child's peak memory starts from its parent's, so the parent must stay small.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(make_inputs, folder, shape).result()
        sizes = [f"{' × '.join(map(str, shape))} ({prod(shape) / 1e6:.3g} million)" for shape in shapes]
        print(f"| command | {' | '.join(sizes)} |\n|---|---|---|")
        for name in ("--help", "demo"):
            print(f"| `{name}` | {timed(folders[0], name)} | |", flush=True)
        for name, arguments in COMMANDS.items():
            print(
                f"| `{name}` | {' | '.join(timed(f, f'{name} {arguments}') for f in folders)} |", flush=True
            )


if __name__ == "__main__":
    main()

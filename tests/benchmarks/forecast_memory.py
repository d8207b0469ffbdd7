"""Time and peak memory of `dmast forecast` on a Zarr cube of travelling waves that is larger than `--memory`.

Usage: python tests/benchmarks/forecast_memory.py SCRATCH [STEPS ROWS COLUMNS MEMORY [CLOUD_SHARE]]
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import xarray as xr


def write_cube(path: Path, shape: tuple[int, ...], clouds: float) -> None:
    def block(block_info: dict) -> np.ndarray:
        steps, rows, columns = (np.arange(*at, dtype="float32") for at in block_info[None]["array-location"])
        rng = np.random.default_rng(block_info[None]["chunk-location"])
        wave = np.cos(columns / 60 - 0.7 * steps[:, None, None]) * np.sin(rows / 90)[:, None]
        values = 285 + wave + 0.1 * rng.standard_normal(wave.shape, "float32")
        sky = np.cos(columns / 23 + rows[:, None] / 31 + rng.uniform(0, 7, (len(steps), 1, 1)))
        return np.where(sky > np.cos(np.pi * clouds), np.float32("nan"), values)

    chunks = da.core.normalize_chunks((4, 512, 512), shape)
    values = da.map_blocks(block, chunks=chunks, meta=np.empty((0, 0, 0), "float32"))
    coords = {
        "time": xr.date_range("2020-01-01", periods=shape[0]),
        "lat": np.linspace(-60, 60, shape[1]),
        "lon": np.linspace(0, 200, shape[2]),
    }
    cube = xr.Dataset({"sst": (list(coords), values)}, coords)
    cube.to_zarr(path, consolidated=False, encoding={"sst": {"compressors": None}})


def main(scratch: Path, steps="512", rows="1024", columns="512", memory="600MB", clouds="0") -> None:
    shape, folder = (int(steps), int(rows), int(columns)), scratch / f"forecast-{os.getpid()}"
    try:
        write_cube(folder / "cube.zarr", shape, float(clouds))
        command = ["forecast", folder / "cube.zarr", "--steps", "3", "-o", folder / "next.zarr"]
        start, peak = time.perf_counter(), 0
        child = subprocess.Popen([sys.executable, "-m", "dmast", *command, "--memory", memory])
        while child.poll() is None:
            process = psutil.Process(child.pid)
            peak, spent = max(peak, process.memory_info().rss), process.cpu_times()
            time.sleep(0.005)
        print(
            f"{np.prod(shape) * 4 / 2**30:.2f} GiB with --memory {memory}: peak {peak / 1e6:.0f} MB, "
            f"{time.perf_counter() - start:.0f} s, {spent.user + spent.system:.0f} s of CPU"
        )
        sys.exit(child.returncode)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])

"""Time and peak memory of `dmast fill` on synthetic cubes that are larger than its memory.

    python tests/benchmarks/scale.py FOLDER [--size 8GiB] [CASE ...]

FOLDER needs about four times the size free. Cubes are made there once and kept; results are removed.
Memory is the sum of the resident sets of all the command's processes, sampled every 25 ms.
"""

import argparse
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import psutil
import xarray as xr
from cloudy import Cloudy
from dask.utils import parse_bytes

SIDE = 512
TWO_WORKERS = ("--memory", "2GB", "--workers", "2")
COPY = """
import sys, xarray, zarr
data = xarray.open_zarr(sys.argv[1], consolidated=False).drop_encoding().chunk(time=8)
lz4 = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
data.to_zarr(sys.argv[2], consolidated=False, encoding={"sst": {"compressors": [lz4]}})
"""


@dataclass(frozen=True)
class Case:
    share: float  # of --size
    options: tuple[str, ...] | None  # None only copies the cube
    series: bool = False  # chunked by time series, not by map
    shape: tuple[int, int, int] | None = None


CASES = {
    "copy": Case(1, None),
    "default": Case(1, TWO_WORKERS),
    "plain": Case(1, (*TWO_WORKERS, "--no-residual")),
    "series": Case(1, TWO_WORKERS, series=True),
    "series-plain": Case(1, (*TWO_WORKERS, "--no-residual"), series=True),
    "tenth": Case(0.1, TWO_WORKERS),
    "tenth-plain": Case(0.1, (*TWO_WORKERS, "--no-residual")),
    "tenth-series": Case(0.1, TWO_WORKERS, series=True),
    "tenth-one-worker": Case(0.1, ("--memory", "2GB", "--workers", "1")),
    "quarter-in-1GB": Case(0.25, ("--memory", "1GB")),
    "wide": Case(0, ("--memory", "4GB", "--workers", "2"), shape=(60, 2600, 2700)),
}
USUAL = ["copy", "plain", "tenth", "tenth-one-worker", "quarter-in-1GB", "wide", "default", "series"]


def measure(command: list) -> tuple[float, int, int]:
    """Seconds, the peak bytes of all processes together, and the first process's own peak."""
    start, total, driver = time.perf_counter(), 0, 0
    process, family, looked = psutil.Popen(command), [], 0.0
    while process.poll() is None:
        with suppress(psutil.Error):
            if time.perf_counter() - looked > 0.5:
                family, looked = process.children(recursive=True), time.perf_counter()
            own = process.memory_info().rss
            driver, total = max(driver, own), max(total, own + sum(p.memory_info().rss for p in family))
        time.sleep(0.025)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, total, driver


def error_under_clouds(cube: Cloudy, result: Path) -> float:
    """The RMSE over eight steps in the middle, after a check that their observations are untouched."""
    where = slice(cube.shape[0] // 2, cube.shape[0] // 2 + 8), slice(0, SIDE)
    filled, given = xr.open_zarr(result).sst[where].values, cube.region(*where)
    gaps = np.isnan(given)
    np.testing.assert_allclose(filled[~gaps], given[~gaps], rtol=1e-6)
    return float(np.sqrt(np.mean((filled - cube.region(*where, cloudy=False))[gaps] ** 2)))


def run(name: str, folder: Path, size: int) -> str:
    case = CASES[name]
    shape = case.shape or (round(case.share * size / (4 * SIDE**2)), SIDE, SIDE)
    chunks = (shape[0], 16, 16) if case.series else (1, *shape[1:])
    source = folder / f"cloudy-{'x'.join(map(str, shape))}-{'series' if case.series else 'maps'}.zarr"
    cube, result = Cloudy(shape), folder / "result.zarr"
    if not source.exists():
        cube.write(folder / "unfinished.zarr", chunks)
        (folder / "unfinished.zarr").rename(source)
    shutil.rmtree(result, ignore_errors=True)
    if case.options is None:
        command = [sys.executable, "-c", COPY, source, result]
    else:
        command = [Path(sys.executable).with_name("dmast"), "fill", source, "-o", result, "-q", *case.options]
    seconds, total, driver = measure(command)
    error = "" if case.options is None else f"{error_under_clouds(cube, result):.3f}"
    shutil.rmtree(result)
    cells = [name, " × ".join(map(str, shape)), " ".join(case.options or ()), f"{seconds:.1f}"]
    cells += [f"{prod(shape) / seconds / 1e6:.1f}", f"{total / 1e6:.0f}", f"{driver / 1e6:.0f}", error]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--size", type=parse_bytes, default="8GiB")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| case | shape | options | seconds | million values/s | peak MB | driver MB | RMSE |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.cases or USUAL:
        print(run(name, arguments.folder, arguments.size), flush=True)


if __name__ == "__main__":
    main()

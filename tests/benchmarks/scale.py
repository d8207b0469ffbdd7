"""Time and peak memory of `dmast fill` on synthetic cubes that are larger than its memory.

    python tests/benchmarks/scale.py FOLDER [--size 8GiB] [CASE ...]

With no CASE all are run, which takes about 20 minutes on two cores. FOLDER needs four times the size free.
Cubes are made there once and kept, and so are the figures, so that cases can be run one by one and still be
compared. Memory is the sum of the resident sets of all the command's processes, sampled every 25 ms.
"""

import argparse
import json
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
    "plain": Case(1, (*TWO_WORKERS, "--no-residual")),
    # Without the residual, reading is the largest share of the time, so the layout matters most.
    "series": Case(1, (*TWO_WORKERS, "--no-residual"), series=True),
    "tenth": Case(0.1, TWO_WORKERS),
    "one-worker": Case(0.25, ("--memory", "2GB", "--workers", "1")),
    "two-workers": Case(0.25, TWO_WORKERS),
    "quarter": Case(0.25, ("--memory", "1GB")),
    "wide": Case(0, ("--memory", "4GB", "--workers", "2"), shape=(60, 2600, 2700)),
    "default": Case(1, TWO_WORKERS),
}
RATIOS = {
    "ten times the steps, time": ("default", "tenth", "seconds"),
    "ten times the steps, memory": ("default", "tenth", "peak"),
    "chunked by time series over by map, time": ("series", "plain", "seconds"),
    "one worker over two, time": ("one-worker", "two-workers", "seconds"),
}


def measure(command: list) -> dict[str, float]:
    """Seconds on the clock and of CPU, the peak bytes of all processes together, and the first one's own."""
    start, peak, driver, cpu = time.perf_counter(), 0, 0, {}
    process, family, looked = psutil.Popen(command), [], 0.0
    while process.poll() is None:
        if time.perf_counter() - looked > 0.5:
            with suppress(psutil.NoSuchProcess):
                family, looked = [process, *process.children(recursive=True)], time.perf_counter()
                cpu |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
        resident = {}
        for member in family:
            with suppress(psutil.NoSuchProcess):
                resident[member.pid] = member.memory_info().rss
        peak, driver = max(peak, sum(resident.values())), max(driver, resident.get(process.pid, 0))
        time.sleep(0.025)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"seconds": time.perf_counter() - start, "cpu": sum(cpu.values()), "peak": peak, "driver": driver}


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
    figures = measure(command)
    error = "" if case.options is None else f"{error_under_clouds(cube, result):.3f}"
    shutil.rmtree(result)
    (folder / f"{name}-{size}.json").write_text(json.dumps(figures))
    seconds, cpu, peak, driver = figures.values()
    cells = [name, " × ".join(map(str, shape)), " ".join(case.options or ()), f"{seconds:.1f}", f"{cpu:.0f}"]
    cells += [f"{prod(shape) / seconds / 1e6:.1f}", f"{peak / 1e6:.0f}", f"{driver / 1e6:.0f}", error]
    return f"| {' | '.join(cells)} |"


def print_ratios(folder: Path, size: int) -> None:
    for title, (*names, figure) in RATIOS.items():
        files = [folder / f"{name}-{size}.json" for name in names]
        if all(file.exists() for file in files):
            above, below = (json.loads(file.read_text())[figure] for file in files)
            print(f"- {title}: {above / below:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--size", type=parse_bytes, default="8GiB")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(
        "| case | shape | options | seconds | CPU seconds | million values/s | peak MB | driver MB | RMSE |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    for name in arguments.cases or CASES:
        print(run(name, arguments.folder, arguments.size), flush=True)
    print()
    print_ratios(arguments.folder, arguments.size)


if __name__ == "__main__":
    main()

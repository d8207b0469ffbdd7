"""Estimate how many workers one driver can keep busy on a cube of 1 TB.

python tests/benchmarks/driver_limit.py

Costs for each task and each value are measured on two local workers, with the scheduler inside the driver's
process. Task counts come from the real plans for the large cube. Network and storage are not modelled.
The limit is the number of workers at which the driver is busy for as long as each of them.
"""

import math
import pickle
import tempfile
import time
from functools import cache
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from cloudy import Cloudy

import dmast
from dmast.algebra.newton import Newton
from dmast.algebra.theta import Tally, residual_sums
from dmast.api.fill import plan_fill
from dmast.blocks import theta
from dmast.blocks.budget import Budget
from dmast.blocks.plan import plan
from dmast.cli.cluster import connect

LARGE, RANK = (36500, 2600, 2600), 16
CLUSTER = Budget(memory=101 * 16 * 10**9, workers=100, threads=1)


def measured(client, call):
    """The tasks that `call` runs, the driver's CPU seconds, and the workers' together, beyond idling."""
    spent, idle = _spent(client, call), _idle(client)
    return (spent - idle * spent[-1] / idle[-1])[:-1]


@cache
def _idle(client):
    return _spent(client, lambda: time.sleep(4)) * [0, 1, 1, 1]


def _spent(client, call):
    def clocks():
        workers = sum(client.run(time.process_time).values())
        return np.array([client.cluster.scheduler.n_tasks, time.process_time(), workers, time.perf_counter()])

    before = clocks()
    call()
    return clocks() - before


def random_factors(shape):
    return [np.random.default_rng(0).standard_normal((size, RANK)) for size in shape]


def one_pass(client, shape, steps):
    """Tasks, driver's time and workers' time for one pass over kept blocks of `steps` steps."""
    theta.BLOCK_VALUES, usual = (1, 1), theta.BLOCK_VALUES
    values = da.random.default_rng(0).random(shape, chunks=(steps, -1, -1), dtype=np.float32)
    blocks, factors = (
        theta.open_theta([((0, 0, 0), values)], shape, (0, 0, 0), RANK, None),
        random_factors(shape),
    )
    theta.BLOCK_VALUES = usual
    runs = [
        measured(client, lambda: blocks.total(residual_sums, factors, range(3), factors)) for _ in range(4)
    ]
    return np.min(runs[1:], axis=0)


def step_seconds():
    """The driver's own work in one iteration. Components that resemble each other make it the most."""
    factors, size = random_factors(LARGE), math.prod(LARGE)
    sizes = [np.full(rows, size / rows) for rows in LARGE]
    newton = Newton(factors, (0, 0, 0), Tally([each / 2 for each in sizes], sizes, 0, size), None)
    factors = [factor + 1 for factor in factors]
    start = time.process_time()
    newton.step(factors, random_factors(LARGE), 1.0, 1e-3)
    return time.process_time() - start


def report(name, tasks, task_seconds, value_seconds, fixed=0.0):
    driver, work = tasks * task_seconds + fixed, math.prod(LARGE) * value_seconds
    print(
        f"| {name} | {task_seconds * 1e3:.1f} ms | {value_seconds * 1e9:.1f} ns | {tasks:,} | {driver:.0f} s "
        f"| {work / CLUSTER.workers:.0f} s | {work / driver:.0f} |"
    )


def mast(client):
    tasks, driver, _ = one_pass(client, (400, 20, 20), 1)
    shape = (40, 1500, 1500)
    workers = one_pass(client, shape, 20)[2]
    cube = da.empty(LARGE, dtype=np.float32, chunks=(1, -1, -1))
    (blocks,), _ = theta._plan([cube], 8 * RANK * sum(LARGE), CLUSTER)
    count = round(blocks.npartitions * tasks / 400)
    report("MAST, one iteration", count, driver / tasks, workers / math.prod(shape), step_seconds())
    return len(pickle.dumps(random_factors(LARGE)))


def one_fill(client, folder, shape):
    """Tasks, driver's time, workers' time, and values."""
    source, output = folder / f"in-{shape[1]}.zarr", folder / f"out-{shape[1]}.zarr"
    Cloudy(shape).write(source, (1, *shape[1:]))
    return np.append(measured(client, lambda: dmast.fill(source, to=output)), math.prod(shape))


def fill(client, folder):
    # The first fill loads the libraries. The difference of the others leaves out what is done only once.
    _, small, large = (one_fill(client, folder, (64, side, side)) for side in (20, 256, 640))
    tasks, driver, workers, added = large - small
    values = da.empty(LARGE, dtype=np.float32, chunks=(8, 520, 520))
    cube = xr.DataArray(values, {"time": np.arange(LARGE[0])}, ("time", "y", "x"), name="sst")
    job = plan_fill(cube, to=folder / "large.zarr", memory="100GB").plans[0].job
    count = sum(each.tasks for each in plan(job, CLUSTER, scratch=True).passes.values())
    report("fill, all passes", count, driver / tasks, workers / added)


if __name__ == "__main__":
    print("| 1 TB on 100 workers | driver, a task | worker, a value | tasks | driver | each worker | limit |")
    print("|---|---|---|---|---|---|---|")
    with connect(2, None) as client, tempfile.TemporaryDirectory() as scratch:
        sent = mast(client)
        fill(client, Path(scratch))
    print(f"\nA MAST iteration sends {sent / 1e6:.1f} MB of factors, and gets as much back in sums.")

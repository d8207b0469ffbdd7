"""The MAST paper's growth pattern on planted data: a step against a refit, and the effect of forgetting.

python tests/benchmarks/growth.py [speed | forgetting]

The tensor grows from 50×50×20 to 500×500×20, by 2% of both long modes at a time. It has rank 10 and unit
deviation, and its observations have noise of 0.1. Errors are on the gaps of each step's new part. At that
size a step is mostly Python's overhead, so the speed is also measured with sides three times as long.
"""

import argparse
import time

import numpy as np

from dmast import MAST
from dmast.algebra.kernel import refilled
from dmast.algebra.theta import sub_tensors

SIDE, DEPTH, RANK = 500, 20, 10


def planted(side, missing, drift=0.0):
    """With `drift`, the short mode's factor turns by that many radians while the tensor grows."""
    rng, shape = np.random.default_rng(0), (side, side, DEPTH)
    rows, columns, *topics = (rng.standard_normal((size, RANK)) for size in (*shape, DEPTH))
    early, late = (refilled(np.full(shape, np.nan, np.float32), [rows, columns, each]) for each in topics)
    angle = np.float32(drift * np.maximum(*np.ogrid[:side, :side])[..., None] / side)
    truth = np.cos(angle) * early + np.sin(angle) * late
    truth /= truth.std(dtype=float)
    data = truth + 0.1 * rng.standard_normal(shape, np.float32)
    data[rng.random(shape, np.float32) < missing] = np.nan
    return truth, data


def new_error(model, truth, data, old):
    errors = []
    for box in sub_tensors(old, model.shape_):
        filled = refilled(data[box], [factor[rows] for factor, rows in zip(model.factors_, box, strict=True)])
        errors.append((filled - truth[box])[np.isnan(data[box])])
    return np.sqrt(np.mean(np.concatenate(errors) ** 2))


def follow(model, truth, data, refit=False):
    """The mean CPU time, iterations and RMSE of the steps after the first."""
    first, *sizes = range(len(data) // 10, len(data) + 1, len(data) // 50)
    model.fit(data[:first, :first])
    steps = []
    for size in sizes:
        snapshot, old = data[:size, :size], model.shape_
        start = time.process_time()
        model.fit(snapshot, start=model.factors_) if refit else model.partial_fit(snapshot)
        steps.append((time.process_time() - start, model.n_iter_, new_error(model, truth, data, old)))
    return np.mean(steps, axis=0)


def speed():
    print("| final size | method | step, iterations | RMSE | warm refit, iterations | RMSE | speed-up |")
    print("|" + "---|" * 7)
    seconds = {}
    for side, method in ((SIDE, "paper"), (SIDE, "fast"), (3 * SIDE, "fast")):
        truth, data = planted(side, 0.5)
        step, refit = (follow(MAST(RANK, method=method), truth, data, refit) for refit in (False, True))
        cells = (
            f"{spent * 1e3:.1f} ms, {count:.0f} | {error:.4f} |" for spent, count, error in (step, refit)
        )
        print(f"| {side}×{side}×{DEPTH} | {method} |", *cells, f"{refit[0] / step[0]:.1f}× |", flush=True)
        seconds[side, method] = step[0], refit[0]
    ratio = seconds[SIDE, "paper"][1] / seconds[SIDE, "fast"][0]
    print(f"\nAt the paper's size, a default step is {ratio:.0f}× as fast as a refit by the paper's TNCP.")


def forgetting():
    weights = (0, 0.01, 0.05, 0.2, 0.5, 0.8, 1)
    print("| RMSE | missing |", *(f"μ = {mu} |" for mu in weights), "\n|---|---|" + "---|" * len(weights))
    for name, drift in (("steady", 0.0), ("drifting", 0.5)):
        for missing in (0.2, 0.5, 0.8):
            truth, data = planted(SIDE, missing, drift)
            errors = [follow(MAST(RANK, forgetting=mu), truth, data)[2] for mu in weights]
            print(f"| {name} | {missing:.0%} |", *(f"{error:.4f} |" for error in errors), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="speed", choices=["speed", "forgetting"])
    forgetting() if parser.parse_args().part == "forgetting" else speed()

"""ALTO on its paper's synthetic VAR(2), beside full SVDs and no rank limit, and on Foursquare.

Usage: python tests/benchmarks/alto.py DATA
"""

import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import xarray as xr

import dmast
from dmast.algebra.alto.tucker import project

PLACES, VARIABLES, RANK, STEPS, FIRST, BATCH = 30, 20, 2, 30_000, 200, 100


def lagged(values: np.ndarray, lags: int) -> np.ndarray:
    return np.concatenate([values[lags - lag : len(values) - lag] for lag in range(1, lags + 1)], axis=1)


def planted_var(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """W of (places, 2 × places, variables), scaled until the process is stable, and its series."""
    bases = [np.linalg.qr(rng.standard_normal((size, RANK)))[0] for size in (PLACES, 2 * PLACES, VARIABLES)]
    weights = 20 * np.einsum("abc,pa,qb,mc->mpq", rng.standard_normal((RANK,) * 3), *bases)
    shift = np.broadcast_to(np.eye(PLACES, 2 * PLACES), weights.shape)
    while np.abs(np.linalg.eigvals(np.concatenate([weights, shift], axis=1))).max() > 0.9:
        weights *= 0.9
    values = rng.standard_normal((STEPS + 2, VARIABLES, PLACES, 1))
    for step in range(2, STEPS + 2):
        values[step] += weights @ np.concatenate([values[step - 1], values[step - 2]], axis=1)
    return weights.transpose(1, 2, 0), values[..., 0].transpose(0, 2, 1)


def by_full_svds(weights: np.ndarray) -> np.ndarray:
    for mode in range(3):
        moved = np.moveaxis(weights, mode, 0)
        u, s, vt = np.linalg.svd(moved.reshape(len(moved), -1), full_matrices=False)
        weights = np.moveaxis((u[:, :RANK] * s[:RANK] @ vt[:RANK]).reshape(moved.shape), 0, mode)
    return weights


def synthetic() -> None:
    rng = np.random.default_rng(0)
    truth, values = planted_var(rng)
    z, x = lagged(values, 2), values[2:]
    exact, increment = (dmast.ALTO(RANK, update=update, ridge=0) for update in ("exact", "increment"))
    seconds, errors = [], []
    for start, stop in zip([0, *range(FIRST, STEPS, BATCH)], range(FIRST, STEPS + 1, BATCH), strict=True):
        last = exact.state_.weights if start else None
        state = exact.partial_fit(z[start:stop], x[start:stop]).state_
        increment.partial_fit(z[start:stop], x[start:stop])
        if last is None:
            continue
        unlimited = (state.sums.cross @ state.inverse).transpose(1, 2, 0)
        before = time.process_time()
        project(state.sums.cross, state.inverse, last, (RANK,) * 3, rng)
        between = time.process_time()
        full = by_full_svds(unlimited)
        seconds.append([between - before, time.process_time() - between])
        found = (exact.coef_, increment.coef_, full, unlimited)
        errors.append([np.linalg.norm(each - truth) / np.linalg.norm(truth) for each in found])
    ours, theirs = np.median(seconds, axis=0) * 1e3
    print("| method | projection | error of W at the end | mean over the stream |\n|---|---|---|---|")
    names = ("ALTO, exact update", "ALTO, increment update", "full SVDs", "no rank limit")
    times = (f"{ours:.2f} ms", "", f"{theirs:.2f} ms", "")
    for name, took, end, mean in zip(names, times, errors[-1], np.mean(errors, axis=0), strict=True):
        print(f"| {name} | {took} | {end:.4f} | {mean:.4f} |")
    print(f"\nThe projection is {theirs / ours:.1f} times as fast as full SVDs.\n")


def foursquare(path: Path) -> None:
    """Frozen at nine tenths. Lags, rank and smoothing are chosen on the last ninth of the steps before."""
    dataset = xr.load_dataset(path)
    first = int(0.9 * dataset.sizes["time"])
    values = dataset.value.values.astype(float)
    values -= values[:first].mean(axis=0)

    def rmse(lags: int, rank: int, smoothing: float, start: int, stop: int) -> float:
        z, x = lagged(values[:stop], lags), values[lags:stop]
        model = dmast.ALTO(rank, similarity=dataset.sim_friend, smoothing=smoothing)
        model.fit(z[: start - lags], x[: start - lags])
        return float(np.sqrt(np.mean((model.predict(z[start - lags :]) - x[start - lags :]) ** 2)))

    offers = product((1, 2, 3), (2, 5, 10, 20), (0, 0.01))
    best = min(offers, key=lambda offer: rmse(*offer, first * 8 // 9, first))
    print(f"Foursquare RMSE {rmse(*best, first, len(values)):.4f} with (lags, rank, smoothing) = {best}")
    print(f"With ALTO() and 3 lags: {rmse(3, 5, 0, first, len(values)):.4f}")


if __name__ == "__main__":
    synthetic()
    foursquare(Path(sys.argv[1]) / "series" / "foursquare.nc")

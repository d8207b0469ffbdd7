"""MAST.fit against TensorLy's masked parafac on 10⁷ values, and the kernel against the machine's GEMM.

python tests/benchmarks/solver_speed.py

Both run on one thread, on the same float32 data, and are timed by CPU time. TensorLy runs with its defaults,
and again from a random start, which saves its SVDs. Errors are on the gaps, and the noise is 0.1.
"""

import argparse
import time
from functools import partial

import numpy as np
import tensorly
from tensorly.decomposition import parafac
from threadpoolctl import threadpool_limits

from dmast import MAST
from dmast.algebra.kernel import contract, refilled

SHAPE = (216, 216, 216)


def timed(call, repeats=1):
    best = np.inf
    for _ in range(repeats):
        start = time.process_time()
        result = call()
        best = min(best, time.process_time() - start)
    return result, best


def planted(kind, rank, rng):
    """A tensor of unit deviation, and a copy with noise of 0.1 and half of it missing."""
    draw = rng.standard_normal if kind == "normal" else rng.random
    truth = refilled(np.full(SHAPE, np.nan, np.float32), [draw((size, rank)) for size in SHAPE])
    truth /= truth.std()
    data = truth + 0.1 * rng.standard_normal(SHAPE, np.float32)
    data[rng.random(SHAPE) < 0.5] = np.nan
    return truth, data


def compare(kind, rank):
    truth, data = planted(kind, rank, np.random.default_rng(rank))
    gaps = np.isnan(data)
    mask, zeroed = (~gaps).astype(np.float32), np.nan_to_num(data)

    def error(filled):
        return float(np.sqrt(np.mean((filled - truth)[gaps] ** 2)))

    model, ours = timed(lambda: MAST(rank).fit(data), 2)
    cells = [kind, rank, f"{ours:.2f} s, {model.n_iter_}", f"{error(model.transform(data)):.4f}"]
    for init in ("svd", "random"):
        call = partial(parafac, zeroed, rank, mask=mask, init=init, random_state=0, return_errors=True)
        (cp, errors), theirs = timed(call)
        cells += [
            f"{theirs:.1f} s, {len(errors)}",
            f"{error(tensorly.cp_to_tensor(cp)):.4f}",
            f"{theirs / ours:.0f}×",
        ]
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def kernel_share():
    rng = np.random.default_rng(0)
    square = rng.random((2000, 2000), np.float32)
    rate = 2 * 2000**3 / timed(lambda: square @ square, 5)[1]
    print(f"\nfloat32 GEMM: {rate / 1e9:.0f} GFLOP/s\n")
    print("| rank | one pass | GFLOP/s | share |\n|---|---|---|---|")
    data = planted("normal", 2, rng)[1]
    for rank in (10, 16, 20, 32, 64):
        factors = [rng.standard_normal((size, rank)) for size in SHAPE]
        seconds = timed(lambda f=factors: contract(data, f, range(3), f), 15)[1]
        flops = 6 * rank * data.size / seconds
        print(f"| {rank} | {seconds * 1e3:.1f} ms | {flops / 1e9:.0f} | {flops / rate:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel-only", action="store_true")
    with threadpool_limits(1):
        if not parser.parse_args().kernel_only:
            columns = "".join(f" {name} | RMSE | speed-up |" for name in ("TensorLy", "from random"))
            print(f"| factors | rank | MAST: time, iterations | RMSE |{columns}\n|" + "---|" * 10)
            for case in (("normal", 10), ("normal", 20), ("uniform", 16)):
                compare(*case)
        kernel_share()

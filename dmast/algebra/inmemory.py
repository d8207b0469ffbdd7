"""The solver on one block in memory, for a caller that brings its own refill and its own shrinkage."""

import numpy as np

from dmast.algebra.admm import Equations
from dmast.algebra.history import corner
from dmast.algebra.kernel import Factors, contract
from dmast.algebra.start import from_data
from dmast.algebra.theta import Block, LocalTheta


def start_block(values: np.ndarray, rank: int) -> list[np.ndarray]:
    """float32 factors to start from, for centred float32 `values` with no gaps."""
    block = Block(values, tuple(slice(0, size) for size in values.shape))
    theta = LocalTheta(values.shape, (0,) * values.ndim, [block])
    factors = from_data(theta, rank, None, np.random.default_rng(0), rounds=1)
    return [factor.astype(np.float32) for factor in factors]


def sweep_block(
    values: np.ndarray,
    start: Factors,
    *,
    past: Factors | None = None,
    forgetting: float = 1.0,
    sweeps: int = 1,
) -> list[np.ndarray]:
    """Run sweeps of eq. 13 on new steps of a tensor whose mode 0 is time, and return float32 factors.

    Parameters
    ----------
    values
        float32, already refilled by the caller.
    start
        Factors of `values`. Time is solved first, so only the shape of `start[0]` matters.
    past
        Factors that stand for all earlier steps, with the weight `forgetting` (μ). The result's time
        factor has their rows first, and then those of `values`.
    """
    factors = [np.asarray(factor, np.float32) for factor in start]
    steps, history = 0, None
    if past is not None:
        past = [np.asarray(factor, np.float32) for factor in past]
        steps, history = len(past[0]), corner(past, forgetting)
        factors[0] = np.concatenate([past[0], factors[0]])
    equations = Equations(factors, (steps, *values.shape[1:]), history)
    equations.refill_from([factor[:, :0] for factor in factors])
    for _ in range(sweeps):
        for mode in range(len(factors)):
            residual = contract(values, [factors[0][steps:], *factors[1:]], [mode])[1][mode]
            if mode == 0:
                residual = np.pad(residual, ((steps, 0), (0, 0)))
            factors[mode] = equations.update(factors, mode, residual)
    return factors


def compress_time(factors: Factors) -> list[np.ndarray]:
    """Replace the time factor by at most R rows with the same Gram: the same history, of fixed size."""
    return [np.linalg.qr(factors[0]).R, *factors[1:]]

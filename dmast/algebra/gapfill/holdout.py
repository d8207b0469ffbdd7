"""Choosing observations to hide, in the shapes of the data's own gaps."""

import numpy as np


def hold_out(observed: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    chosen = (rng.random(len(observed)) < 0.3).reshape(-1, *[1] * (observed.ndim - 1))
    return (
        observed
        & (~np.roll(observed, len(observed) // 2, axis=0) | (rng.random(observed.shape) < 0.02))
        & chosen
    )

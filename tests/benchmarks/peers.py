"""Other gap fillers, each as a function from a gappy (time, ...) DataArray to a filled array."""

import contextlib
import io
from functools import partial

import numpy as np
import xarray as xr


def standardised(method):
    def run(gappy: xr.DataArray, **options) -> np.ndarray:
        mean, deviation = float(gappy.mean()), float(gappy.std())
        return method((gappy.values.astype(float) - mean) / deviation, **options) * deviation + mean

    return run


@standardised
def pydineof(values: np.ndarray, alpha: float = 0.01) -> np.ndarray:
    """pydineof fits the logarithm, so it is given the exponential.

    Time is in steps: it would turn dates into seconds, and its filter would then do nothing.
    """
    from pydineof import run_2D

    cube = np.exp(values.reshape(*values.shape[:2], -1)).astype(np.float32)
    labels = {
        "time": np.arange(len(cube)),
        "lat": np.arange(cube.shape[1], dtype=float),
        "lon": np.arange(cube.shape[2], dtype=float),
    }
    modes = min(50, len(cube) - 7)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        filled = run_2D(
            xr.DataArray(cube, labels), nev=modes, ncv=modes + 6, alpha=alpha, numit=3, rec=False, seed=0
        )
    return np.log(filled.transpose(*labels).reindex(labels).values).reshape(values.shape)


@standardised
def tensorly(values: np.ndarray) -> np.ndarray:
    from tensorly import cp_to_tensor
    from tensorly.decomposition import parafac

    known = np.isfinite(values)
    factors = parafac(
        np.where(known, values, 0), 20, mask=known, init="random", n_iter_max=100, random_state=0
    )
    return cp_to_tensor(factors)


PEERS = {"pydineof": pydineof, "pydineof-unfiltered": partial(pydineof, alpha=0), "tensorly": tensorly}

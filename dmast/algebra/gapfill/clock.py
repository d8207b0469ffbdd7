"""The steps of a block, in true time: a dictionary of covariances, a basis for them, and windows.

Times here are in units of the record's usual step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dmast.algebra.gapfill.space import cosines

LAGS = (0, 1, 2, 4, 10)
# The filters in time, on those lags: the value, its difference at each lag, and its second difference.
STENCILS = np.array(
    [
        [1, 0, 0, 0, 0],
        [1, -1, 0, 0, 0],
        [1, 0, -1, 0, 0],
        [1, 0, 0, -1, 0],
        [1, 0, 0, 0, -1],
        [1, -2, 1, 0, 0],
    ],
    np.float32,
)
_ROUGH, _SMOOTH = (1, 2.5, 7, 30), (0.8, 1.6, 4)  # time scales of the exponential and Matérn 3/2 kernels
_BANDS = 12
_WINDOW_VALUES = 200_000  # what stays in cache


def correlations(times: np.ndarray) -> np.ndarray:
    """(shapes, steps, steps): each covariance of the dictionary between the times. The first is white."""
    apart = np.abs(np.subtract.outer(times, times))
    rough = [np.exp(-apart / scale) for scale in _ROUGH]
    smooth = [(1 + apart / scale) * np.exp(-apart / scale) for scale in _SMOOTH]
    return np.array([np.eye(len(times)), *rough, *smooth])


# (filters, shapes): the variance of each filter under each covariance.
RESPONSE = np.einsum("fa,sab,fb->fs", STENCILS, correlations(np.array(LAGS, float)), STENCILS)


def earlier(times: np.ndarray) -> np.ndarray:
    """(lags, steps): the step that lies each of `LAGS` before each step, or `len(times)` if none does."""
    lags = np.array(LAGS)[:, None]
    found = np.searchsorted((times[1:] + times[:-1]) / 2, times - lags)
    return np.where(np.abs(times - times[found] - lags) <= 0.3 * lags, found, len(times))


@dataclass(frozen=True, eq=False)
class Clock:
    """An orthonormal basis on some steps, slowest first, and the dictionary's spectra in it."""

    basis: np.ndarray  # (frequencies, steps); the first row is constant
    spectra: np.ndarray  # (frequencies, shapes)
    band: np.ndarray  # for each frequency, its band; the constant has one of its own
    band_spectra: np.ndarray  # (bands, shapes)


def clock_of(times: np.ndarray) -> Clock:
    intervals = np.diff(times)
    # Months count as even steps, so that all their windows share one clock.
    return _clock(np.where(np.abs(intervals - 1) < 0.12, 1.0, intervals).tobytes())


@lru_cache(maxsize=32)
def _clock(packed: bytes) -> Clock:
    intervals = np.frombuffer(packed)
    steps = len(intervals) + 1
    basis = cosines(steps)
    if (intervals != 1).any():
        # The cosines are the eigenvectors of a chain's Laplacian. A long interval is a weak link.
        links = np.diff(np.eye(steps), axis=0) / np.sqrt(intervals.clip(0.05, 1e3))[:, None]
        basis = np.ascontiguousarray(np.linalg.eigh(links.T @ links)[1].T, np.float32)
    kernels = correlations(np.concatenate([[0], intervals.cumsum()]))
    spectra = ((basis @ kernels) * basis).sum(axis=2).T.clip(1e-7)
    starts = np.unique(np.geomspace(1, steps + 1, _BANDS + 1).round().astype(int))[:-1] - 1
    band = np.searchsorted(starts, np.arange(steps), "right") - 1
    means = np.add.reduceat(spectra, starts) / np.bincount(band)[:, None]
    return Clock(basis, spectra, band, means.astype(np.float32))


def windows(steps: int, cells: int) -> Iterator[tuple[slice, slice]]:
    """Overlapping runs of steps of one length, and the part of the block that each one answers for."""
    longest = min(max(_WINDOW_VALUES // cells, 64), 128)
    halo = longest // 16
    count = max(1, math.ceil((steps - 2 * halo) / (longest - 2 * halo)))
    count += count % 2 if count > 1 else 0  # so that two threads share them evenly
    length = math.ceil((steps + 2 * halo * (count - 1)) / count)
    starts = np.linspace(0, steps - length, count).round().astype(int).tolist()
    cuts = [0, *((starts[k] + length + starts[k + 1]) // 2 for k in range(count - 1)), steps]
    for k, start in enumerate(starts):
        yield slice(start, start + length), slice(cuts[k], cuts[k + 1])

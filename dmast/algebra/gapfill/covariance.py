"""The residual's covariance, from the variances of difference filters that fall on observations.

This is a variogram with higher differences, which smooth fields need. It is a sum over blocks, and gaps
do not bias it, because a filter that touches one is left out.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from dmast.algebra.gapfill import clock
from dmast.algebra.gapfill.space import Space

_ANCHORS = 12_000  # observations of a block at which the filters are applied


@dataclass(frozen=True)
class Covariance:
    """A sum of separable covariances in time and space, times one correlation between layers."""

    filters: np.ndarray  # (2, time filters, space filters): sums of squares, and counts
    pairs: np.ndarray  # (2, layers, layers): sums of products of differences, and of squares where both exist
    weights: np.ndarray  # (time shapes, space shapes), fitted to the filters

    @property
    def variance(self) -> float:
        return float(self.weights.sum())

    def layer_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues and eigenvectors of the correlation between layers."""
        products, squares = self.pairs
        correlation = products / np.sqrt(squares * squares.T + 1e-30)
        np.fill_diagonal(correlation, 1)
        values, vectors = np.linalg.eigh(correlation)
        return values.clip(0.01).astype(np.float32), vectors.astype(np.float32)

    def take(self, layers: np.ndarray) -> "Covariance":
        pairs = np.pad(self.pairs, [(0, 0), (0, 1), (0, 1)])[:, layers][:, :, layers]
        return Covariance(self.filters, pairs, self.weights)


def fit_covariance(
    old: Covariance | None,
    kept: float,
    residual: np.ndarray,
    times: np.ndarray,
    fresh: np.ndarray,
    space: Space,
) -> Covariance:
    """Add the fresh steps of `residual` (steps, layers, cells; NaN at gaps) to `kept` times the old sums."""
    filters, pairs = _measure(residual, times, fresh, space)
    if old is not None:
        filters, pairs = filters + kept * old.filters, pairs + kept * old.pairs
    response = np.einsum("fa,gb->fgab", clock.RESPONSE, space.response)
    trust = 1 / np.sqrt(1 + space.reach / 4 + 300 / (filters[1] + 1e-9))
    squares, counts = filters.reshape(2, -1)
    weights = fit_variances(response.reshape(len(counts), -1), squares, counts, trust.ravel())
    weights = weights.reshape(response.shape[2:])
    weights[0, 0] += 1e-6 * weights.sum() + 1e-10
    return Covariance(filters, pairs, weights)


def fit_variances(
    response: np.ndarray, squares: np.ndarray, counts: np.ndarray, trust: np.ndarray | float = 1.0
) -> np.ndarray:
    """Non-negative weights of the shapes, with the least relative misfit to the filters' variances."""
    used = (counts > 0) & (squares > 0)
    if not used.any():
        return np.zeros(response.shape[1])
    variances = squares[used] / counts[used]
    target = np.broadcast_to(trust, counts.shape)[used]
    design = response[used] * (target / variances.clip(1e-7 * variances.max()))[:, None]
    lengths = np.linalg.norm(design, axis=0) + 1e-30
    return nnls(design / lengths, target, maxiter=50 * design.shape[1])[0] / lengths


def _measure(
    residual: np.ndarray, times: np.ndarray, fresh: np.ndarray, space: Space
) -> tuple[np.ndarray, np.ndarray]:
    steps, layers, cells = residual.shape
    padded = np.full((steps + 1, layers, cells + 1), np.nan, np.float32)
    padded[:-1, :, :-1] = residual
    seen = np.flatnonzero(np.isfinite(residual) & fresh[:, None, None])
    anchors = seen
    most = _ANCHORS
    if len(seen) > most:
        anchors = seen[
            ((np.arange(most) + np.random.default_rng(0).random(most)) * (len(seen) / most)).astype(int)
        ]
    step, layer, cell = np.unravel_index(anchors, residual.shape)
    probes = space.probes(cell)
    lagged = [
        padded.take((row[step] * layers + layer) * (cells + 1) + probes) for row in clock.earlier(times)
    ]

    filters = np.zeros((2, len(clock.STENCILS), len(space.stencils)))
    touches = (space.stencils != 0).astype(np.float32)
    for at, stencil in enumerate(clock.STENCILS):
        differences = sum(
            (weight * lagged[lag] for lag, weight in enumerate(stencil[1:], 1) if weight), lagged[0]
        )
        gaps = np.isnan(differences)
        whole = touches @ gaps.astype(np.float32) == 0
        filtered = (space.stencils @ zero_gaps(differences)) * whole
        filters[:, at] = np.einsum("fp,fp->f", filtered, filtered), np.count_nonzero(whole, axis=1)

    pairs = np.zeros((2, layers, layers))
    if layers > 1:
        taps = np.flatnonzero(space.stencils[space.finest])
        differences = np.tensordot(space.stencils[space.finest, taps], padded[step, :, probes[taps]], 1)
        known, differences = np.isfinite(differences), zero_gaps(differences)
        pairs[:] = differences.T @ differences, np.square(differences).T @ known
    share = len(seen) / max(len(anchors), 1)
    return filters * share, pairs * share


def zero_gaps(values: np.ndarray) -> np.ndarray:
    """`values` with 0 for NaN. Several times faster than `where` on a ragged mask."""
    return np.fmax(values, 0) + np.fmin(values, 0)

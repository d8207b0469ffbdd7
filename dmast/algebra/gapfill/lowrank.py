"""The low-rank part: spatial patterns from the shared solver, whose factors stand in for earlier steps."""

import math
from dataclasses import dataclass

import numpy as np

from dmast.algebra.gapfill import clock
from dmast.algebra.gapfill.covariance import Covariance, fit_variances, zero_gaps
from dmast.algebra.gapfill.space import Space
from dmast.algebra.gapfill.terms import Recipe
from dmast.algebra.inmemory import compress_time, start_block, sweep_block
from dmast.algebra.kernel import khatri_rao

_WHITENING = 0.4  # 0 looks for the largest patterns, 1 for those that the residual explains worst
_PRODUCTS = 200_000  # what stays in cache
_THRESHOLD = 0.8  # all strengths shrink by this share of the weakest one, so that the rank matters less


@dataclass(frozen=True)
class LowRank:
    """CP factors of the scaled anomalies.

    The layout "cells" has one factor over layers × cells. "modes" has one over layers and one for each axis
    of space.
    """

    past: np.ndarray  # (rank, rank): has the Gram of the time factor of all earlier steps
    factors: tuple[np.ndarray, ...]
    filters: np.ndarray  # (2, time filters, rank): sums of squares of the filtered time factor, and counts
    shrinkage: np.ndarray  # (rank,): the share of each component that is believed
    steps: np.ndarray  # (): the summed weight of the steps behind `past`

    def leading(self, rank: int) -> "LowRank":
        """The strongest components alone."""
        kept = np.argsort(-np.linalg.norm(self.past, axis=0))[:rank]
        factors = tuple(factor[:, kept] for factor in self.factors)
        return LowRank(self.past[:, kept], factors, self.filters[..., kept], self.shrinkage[kept], self.steps)

    def patterns(self, layers: int) -> np.ndarray:
        """(rank, layers, cells)."""
        return np.ascontiguousarray(khatri_rao(self.factors).T).reshape(len(self.past.T), layers, -1)

    def dynamics(self) -> np.ndarray:
        """(time shapes, rank): the covariance of each time factor, as weights of the clock's dictionary."""
        shapes = np.array([fit_variances(clock.RESPONSE, *one) for one in self.filters.transpose(2, 0, 1)]).T
        shapes[0] += 0.002 * shapes.sum(axis=0) + 1e-20
        variances = np.square(self.past * self.shrinkage, dtype=float).sum(axis=0) / self.steps
        return shapes / shapes.sum(axis=0) * variances


def fit_low_rank(
    old: LowRank | None,
    kept: float,
    anomaly: np.ndarray,
    times: np.ndarray,
    fresh: np.ndarray,
    recipe: Recipe,
    space: Space,
    residual: Covariance | None,
) -> tuple[LowRank, np.ndarray]:
    """Fold the fresh steps of a refilled `anomaly` into the factors. Also returns the fit at each step."""
    steps, layers, cells = anomaly.shape
    weight = None
    if recipe.layout == "cells" and recipe.residual and residual is not None:
        spectrum = residual.weights.sum(axis=0).astype(np.float32) @ space.spectra
        weight = (spectrum / spectrum.max() + 1e-8) ** (-_WHITENING / 2)

    def whiten(maps: np.ndarray) -> np.ndarray:
        return (
            maps if weight is None else (space.forward(maps.reshape(-1, cells)) * weight).reshape(maps.shape)
        )

    modes = (layers * cells,) if recipe.layout == "cells" else (layers, *space.shape)
    white = whiten(anomaly).reshape(steps, *modes)
    values = white if fresh.all() else white[fresh]
    sweeps = 2 if len(modes) == 1 else 8
    if old is None:
        solved = sweep_block(values, start_block(values, recipe.rank), sweeps=sweeps)
    else:
        factors = [whiten(factor.T).T for factor in old.factors]
        start = [np.zeros((len(values), recipe.rank), np.float32), *map(_revived, factors)]
        solved = sweep_block(values, start, past=[old.past, *factors], forgetting=kept, sweeps=sweeps)
        solved[0][: len(old.past)] *= math.sqrt(kept)
    past, *factors = _canonical(compress_time(solved))

    strength = np.linalg.norm(past, axis=0) * math.prod(np.linalg.norm(f, axis=0) for f in factors)
    shrinkage = 1 - _THRESHOLD * strength.min() / (strength + 1e-20)
    basis = khatri_rao(factors)
    series = white.reshape(steps, -1) @ basis @ np.linalg.pinv(basis.T @ basis, rtol=1e-5, hermitian=True)
    if weight is not None:
        factors = [space.inverse(basis.T.reshape(-1, cells) / weight).reshape(recipe.rank, -1).T]
    lengths = [np.linalg.norm(factor, axis=0).clip(1e-20) for factor in factors]
    gain = math.prod(lengths)
    filters = _measure(series * gain, times, fresh) + (0 if old is None else kept * old.filters)
    units = tuple(factor / length for factor, length in zip(factors, lengths, strict=True))
    counted = np.asarray(fresh.sum() + (0.0 if old is None else kept * old.steps))
    low = LowRank(past * gain, units, filters, shrinkage, counted)
    return low, np.tensordot(series * (gain * low.shrinkage), low.patterns(layers), 1)


def project(
    anomaly: np.ndarray,
    known: np.ndarray,
    times: np.ndarray,
    patterns: np.ndarray,
    power: np.ndarray,
    noise: float,
) -> np.ndarray:
    """The refill from the factors alone: each step's least-squares fit to its own observations.

    `anomaly` is 0 where `known` is. A level for each layer joins the patterns, whose factors have the
    variances `power`. A nearly empty step leans on the steps before and after.
    """
    steps, layers, cells = anomaly.shape
    levels = np.repeat(np.eye(layers, dtype=np.float32), cells, axis=1) / math.sqrt(cells)
    basis = np.concatenate([levels, patterns.reshape(len(patterns), layers * cells)])
    ridge = np.diag(noise / np.concatenate([np.full(layers, float(cells)), power]).clip(1e-12) + 1e-5)
    grams = weighted_grams(known.reshape(steps, -1), basis) + ridge
    sums = (anomaly.reshape(steps, -1) @ basis.T).astype(float)
    series = np.linalg.solve(grams, sums[:, :, None])[:, :, 0]
    cover = known.mean(axis=(1, 2))
    sparse = cover < 0.02 * cover.max()
    if sparse.any():
        between = np.array([np.interp(times[sparse], times[~sparse], one[~sparse]) for one in series.T]).T
        series[sparse] = np.linalg.solve(grams[sparse], (sums[sparse] + between @ ridge)[:, :, None])[:, :, 0]
    return (series.astype(np.float32) @ basis).reshape(anomaly.shape)


def weighted_grams(weights: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The Gram of the basis's rows under each row of weights: one GEMM against the products of those rows."""
    first, second = np.triu_indices(len(basis))
    sums = np.zeros((len(weights), len(first)))
    width = max(_PRODUCTS // max(len(first), 1), 256)
    for start in range(0, basis.shape[1], width):
        part = slice(start, start + width)
        products = basis[first, part]
        products *= basis[second, part]
        sums += weights[:, part] @ products.T
    grams = np.empty((len(weights), len(basis), len(basis)))
    grams[:, first, second] = grams[:, second, first] = sums
    return grams


def _revived(factor: np.ndarray) -> np.ndarray:
    """A zero column would stay zero for ever, however the data changed."""
    dead = ~factor.any(axis=0)
    if not dead.any():
        return factor
    return factor + dead * np.random.default_rng(0).standard_normal(factor.shape, np.float32)


def _canonical(factors: list[np.ndarray]) -> list[np.ndarray]:
    """A square time factor. In two modes also the SVD: uncorrelated components, strongest first."""
    rank = factors[0].shape[1]
    past = np.pad(factors[0], [(0, rank - len(factors[0])), (0, 0)])
    if len(factors) > 2:
        return [past, *factors[1:]]
    maps = factors[1] @ past.T
    energy, turn = np.linalg.eigh((maps.T @ maps).astype(float))
    strength = np.sqrt(np.where(energy > 1e-7 * energy[-1], energy, 0).clip(0))[::-1]
    turn = turn[:, ::-1] / np.where(strength > 0, strength, np.inf)
    return [np.diag(strength).astype(np.float32), maps @ turn.astype(np.float32)]


def _measure(series: np.ndarray, times: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    lagged = np.vstack([series, np.full_like(series[:1], np.nan)])[clock.earlier(times)[:, fresh]]
    filtered = np.array([np.tensordot(one[one != 0], lagged[one != 0], 1) for one in clock.STENCILS])
    return np.array([np.square(zero_gaps(filtered)).sum(axis=1), np.isfinite(filtered).sum(axis=1)], float)

"""The refill: the expected value of each gap under the low-rank part and the residual together.

The covariance is diagonal in the product of the time, layer and space bases, plus a low-rank term at each
time frequency, so that denoising a whole window is two transforms. Douglas–Rachford splitting alternates
that denoiser with restoring the observations. Its noise level falls geometrically, which settles one band of
scales after another and needs a third of the transforms of preconditioned conjugate gradients.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, repeat

import numpy as np

from dmast.algebra.gapfill.clock import Clock, clock_of, windows
from dmast.algebra.gapfill.covariance import Covariance
from dmast.algebra.gapfill.lowrank import weighted_grams
from dmast.algebra.gapfill.space import Space, Subspace

_RELAXATION = 1.9
_NEGLIGIBLE = 0.2  # a spatial mode whose power is under this share of the noise level is left out
_LAST_QUANTILE = 0.7  # the last noise level is above this share of the spectrum


@dataclass(frozen=True)
class _Part:
    """The patterns, split between a subspace and the rest."""

    subspace: Subspace
    inside: np.ndarray  # (rank, layers × modes): their coefficients
    outside: np.ndarray | None  # (rank, layers × cells): what is left, as maps; None if nothing is


@dataclass(frozen=True)
class _Wiener:
    """The denoiser at one noise level. By Woodbury, the patterns cost one R×R matrix for each band."""

    level: float
    part: _Part
    spectrum: np.ndarray  # (bands, layers × modes)
    gains: np.ndarray  # (bands, rank, rank)


class Kriging:
    """One prior, applied to any run of steps.

    `patterns` is (rank, layers, cells), `dynamics` (time shapes, rank) gives the covariance of their time
    factors, and `slack` inflates the variance of each window's mean map, where the baseline's is uncertain.
    """

    def __init__(
        self, space: Space, covariance: Covariance, patterns: np.ndarray, dynamics: np.ndarray, slack: float
    ) -> None:
        self._space, self._patterns, self._dynamics, self._slack = space, patterns, dynamics, slack
        self._strengths, self._turn = covariance.layer_basis()
        used = covariance.weights.any(axis=0)
        self._spectra = covariance.weights[:, used].astype(np.float32) @ space.spectra[used]
        self._parts: dict[Subspace, _Part] = {}

    def refill(
        self, start: np.ndarray, known: np.ndarray, times: np.ndarray, iterations: int, threads: int
    ) -> np.ndarray:
        """Improve the gaps of `start` (steps, layers, cells), which is observed where `known` is 1."""
        filled = np.empty_like(start)
        cuts = list(windows(len(start), start[0].size))
        schedule = lru_cache(threads)(lambda clock: self._schedule(clock, iterations))
        schedule(clock_of(times[cuts[0][0]]))  # even steps share one, which the threads would each make

        def solve(window: slice, own: slice) -> None:
            clock = clock_of(times[window])
            solved = self._solve(start[window], known[window], clock, schedule(clock))
            filled[own] = solved[own.start - window.start : own.stop - window.start]

        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(solve, *zip(*cuts, strict=True)))
        return filled

    def _schedule(self, clock: Clock, iterations: int) -> list[_Wiener]:
        spectrum = (clock.band_spectra @ self._spectra)[:, None] * self._strengths[:, None]
        sizes, flat = np.bincount(clock.band), spectrum.reshape(len(spectrum), -1)
        first = 0.4 * (sizes @ np.square(flat, dtype=float).sum(axis=1)) / (sizes @ flat.sum(axis=1))
        last = np.quantile(flat[:, :: 1 + flat.shape[1] // 500][clock.band], _LAST_QUANTILE)
        peak = spectrum.max(axis=(0, 1))
        spectrum[0] += self._slack * spectrum[:4][-3:].mean(axis=0)
        power = np.add.reduceat(clock.spectra @ self._dynamics, sizes.cumsum() - sizes) / sizes[:, None]
        precision = np.eye(len(self._patterns)) / power[:, None].clip(1e-12)

        schedule: list[_Wiener] = []
        levels = np.geomspace(max(first, 30 * last), last, iterations, dtype=np.float32)
        for subspace, run in groupby(levels, lambda level: self._space.subspace(peak > _NEGLIGIBLE * level)):
            part, some = self._part(subspace), np.array(list(run))[:, None, None]
            inside = spectrum[:, :, subspace.modes].reshape(len(spectrum), -1)
            grams = np.zeros((len(some), *precision.shape))
            if len(part.inside):
                removed = inside + some
                np.divide(some, removed, out=removed)
                grams = weighted_grams(removed.reshape(-1, inside.shape[1]), part.inside).reshape(grams.shape)
                grams += 0 if part.outside is None else part.outside @ part.outside.T
                grams *= 1 + 1e-5 * np.eye(len(self._patterns))
            gains = np.linalg.inv(grams + some[..., None] * precision).astype(np.float32)
            schedule += map(_Wiener, some.ravel().tolist(), repeat(part), repeat(inside), gains)
        return schedule

    def _part(self, subspace: Subspace) -> _Part:
        if subspace not in self._parts:
            inside, outside = self._forward(self._patterns, subspace), None
            if len(inside) and len(subspace.modes) < self._space.size:
                outside = (self._patterns - self._inverse(inside, subspace)).reshape(len(inside), -1)
            self._parts[subspace] = _Part(subspace, inside, outside)
        return self._parts[subspace]

    def _solve(
        self, start: np.ndarray, known: np.ndarray, clock: Clock, schedule: list[_Wiener]
    ) -> np.ndarray:
        # The state is the estimate in gaps, and elsewhere the observation plus its scaled multiplier.
        # One step is linear in the state, its denoised form and the observations.
        shrink = (schedule[1].level / schedule[0].level) ** 0.5
        of_state = known * (shrink + _RELAXATION - 1) + (1 - _RELAXATION)
        of_denoised = known * (-_RELAXATION * (1 + shrink)) + _RELAXATION
        constant = known * start * (1 + shrink * (_RELAXATION - 1))
        state = start.copy()
        for wiener in schedule[:-1]:
            denoised = self._denoise(state, clock, wiener)
            state *= of_state
            state += constant
            denoised *= of_denoised
            state += denoised
        denoised = self._denoise(state, clock, schedule[-1])
        return denoised + known * (start - denoised)

    def _denoise(self, state: np.ndarray, clock: Clock, wiener: _Wiener) -> np.ndarray:
        part = wiener.part
        coefficients = clock.basis @ self._forward(state, part.subspace)
        removed = (wiener.level / (wiener.spectrum + wiener.level)).take(clock.band, axis=0)
        noise = coefficients * removed
        coefficients -= noise
        if len(part.inside):
            sums = noise @ part.inside.T
            if part.outside is not None:
                sums += clock.basis @ (state.reshape(len(state), -1) @ part.outside.T)
            factors = (wiener.gains[clock.band] @ sums[:, :, None])[:, :, 0]
            np.matmul(factors, part.inside, out=noise)
            noise *= removed
            coefficients += noise
        denoised = self._inverse(clock.basis.T @ coefficients, part.subspace)
        if part.outside is not None:
            denoised += (clock.basis.T @ factors @ part.outside).reshape(denoised.shape)
        return denoised

    def _forward(self, maps: np.ndarray, subspace: Subspace) -> np.ndarray:
        coefficients = subspace.forward(maps)
        turned = coefficients if len(self._turn) == 1 else self._turn.T @ coefficients
        return turned.reshape(len(maps), len(self._turn) * len(subspace.modes))

    def _inverse(self, coefficients: np.ndarray, subspace: Subspace) -> np.ndarray:
        turned = coefficients.reshape(len(coefficients), len(self._turn), -1)
        return subspace.inverse(turned if len(self._turn) == 1 else self._turn @ turned)

"""The refill: the expected value of each gap under the low-rank part and the residual together.

The covariance is diagonal in the product of the time, layer and space bases, plus a low-rank term at each
time frequency, so that denoising a whole window is two transforms. Douglas–Rachford splitting alternates
that denoiser with restoring the observations. Its noise level falls geometrically, which settles one band of
scales after another and needs a third of the transforms of preconditioned conjugate gradients.
"""

import numpy as np

from dmast.algebra.gapfill.clock import Clock, clock_of, windows
from dmast.algebra.gapfill.covariance import Covariance
from dmast.algebra.gapfill.space import Space

_RELAXATION = 1.9
_LAST_QUANTILE = 0.7  # the last noise level is above this share of the spectrum


class Kriging:
    """One prior, applied to any run of steps.

    `patterns` is (rank, layers, cells), `dynamics` (time shapes, rank) gives the covariance of their time
    factors, and `slack` inflates the variance of each window's mean map, where the baseline's is uncertain.
    """

    def __init__(
        self, space: Space, covariance: Covariance, patterns: np.ndarray, dynamics: np.ndarray, slack: float
    ) -> None:
        self._space, self._dynamics, self._slack = space, dynamics, slack
        strengths, self._turn = covariance.layer_basis()
        used = covariance.weights.any(axis=0)
        spectra = covariance.weights[:, used].astype(np.float32) @ space.spectra[used]
        self._spectra = (spectra[:, None] * strengths[:, None]).reshape(len(spectra), -1)
        self._patterns = self._forward(patterns)

    def refill(
        self, start: np.ndarray, observed: np.ndarray, times: np.ndarray, iterations: int
    ) -> np.ndarray:
        """Improve the gaps of `start` (steps, layers, cells), which holds the observations."""
        filled = np.empty_like(start)
        denoisers: dict[Clock, _Denoiser] = {}
        for window, own in windows(len(start), start[0].size):
            clock = clock_of(times[window])
            if clock not in denoisers:
                denoisers = {clock: self._denoiser(clock, iterations)}
            solved = self._solve(start[window], observed[window], clock, denoisers[clock])
            filled[own] = solved[own.start - window.start : own.stop - window.start]
        return filled

    def _denoiser(self, clock: Clock, iterations: int) -> "_Denoiser":
        spectrum = clock.band_spectra @ self._spectra
        sizes = np.bincount(clock.band)
        first = 0.4 * (sizes @ np.square(spectrum, dtype=float).sum(axis=1)) / (sizes @ spectrum.sum(axis=1))
        last = np.quantile(spectrum[:, :: 1 + spectrum.shape[1] // 500][clock.band], _LAST_QUANTILE)
        levels = np.geomspace(max(first, 30 * last), last, iterations).tolist()
        spectrum[0] += self._slack * spectrum[:4][-3:].mean(axis=0)
        return _Denoiser(spectrum, clock.band, self._patterns, clock.spectra @ self._dynamics, levels)

    def _solve(
        self, start: np.ndarray, observed: np.ndarray, clock: Clock, denoiser: "_Denoiser"
    ) -> np.ndarray:
        # The state is the estimate in gaps, and the observation plus its scaled multiplier elsewhere.
        # One step is linear in the state, its denoised form and the observations.
        shrink = (denoiser.levels[1] / denoiser.levels[0]) ** 0.5
        known = observed.astype(np.float32)
        of_state = known * (shrink + _RELAXATION - 1) + (1 - _RELAXATION)
        of_denoised = known * (-_RELAXATION * (1 + shrink)) + _RELAXATION
        constant = known * start * (1 + shrink * (_RELAXATION - 1))
        state = start.copy()
        for number in range(len(denoiser.levels)):
            coefficients = clock.basis @ self._forward(state)
            denoiser.apply(coefficients, number)
            denoised = self._inverse(clock.basis.T @ coefficients)
            if number + 1 < len(denoiser.levels):
                state *= of_state
                state += constant
                denoised *= of_denoised
                state += denoised
        return denoised + known * (start - denoised)

    def _forward(self, maps: np.ndarray) -> np.ndarray:
        turned = maps if len(self._turn) == 1 else self._turn.T @ maps
        return self._space.forward(turned).reshape(len(maps), self._spectra.shape[1])

    def _inverse(self, coefficients: np.ndarray) -> np.ndarray:
        maps = self._space.inverse(coefficients.reshape(len(coefficients), len(self._turn), -1))
        return maps if len(self._turn) == 1 else self._turn @ maps


class _Denoiser:
    """Wiener filters for diag(spectrum) + patternsᵀ diag(power) patterns, at each noise level, by Woodbury."""

    def __init__(
        self,
        spectrum: np.ndarray,
        band: np.ndarray,
        patterns: np.ndarray,
        power: np.ndarray,
        levels: list[float],
    ) -> None:
        self.levels = levels
        self._spectrum, self._band, self._patterns = spectrum, band, patterns
        self._gains: list[np.ndarray] = []
        if len(patterns):
            band_power = np.array([power[band == one].mean(axis=0) for one in range(len(spectrum))])
            prior = np.eye(len(patterns)) / band_power[:, None].clip(1e-12)
            for level in levels:
                roots = [patterns * row for row in np.sqrt(self._removed(level))]
                grams = np.array([root @ root.T for root in roots]).astype(float)
                grams *= 1 + 1e-5 * np.eye(len(patterns))
                self._gains.append(np.linalg.inv(grams + level * prior).astype(np.float32))

    def apply(self, coefficients: np.ndarray, number: int) -> None:
        """Denoise (frequencies, cells) in place, at one of the levels."""
        removed = self._removed(self.levels[number])[self._band]
        noise = coefficients * removed
        coefficients -= noise
        if self._gains:
            factors = self._gains[number][self._band] @ (noise @ self._patterns.T)[:, :, None]
            np.matmul(factors[:, :, 0], self._patterns, out=noise)
            noise *= removed
            coefficients += noise

    def _removed(self, level: float) -> np.ndarray:
        return level / (self._spectrum + level)

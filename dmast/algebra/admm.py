"""One factor's update by ADMM: the rows by eq. 13, then singular value thresholding (eq. 14 and 16)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dmast.algebra.history import Anchor, Distance, outside_corner, segment_edges, slices
from dmast.algebra.kernel import Factors


@dataclass(frozen=True)
class Solution:
    """Factors, and how the iteration that found them ended."""

    factors: list[np.ndarray]
    iterations: int
    residual: float  # the relative change that was compared with the tolerance
    converged: bool
    misfit: float  # RMS, on Θ's observations


@dataclass(frozen=True)
class Split:
    """ADMM's state for one factor: its copy Z, the multiplier Y and the coupling η."""

    copy: np.ndarray
    multiplier: np.ndarray
    coupling: float

    @classmethod
    def at_rest(cls, factor: np.ndarray, penalty: float) -> "Split":
        """The state that ADMM would reach if `factor` were the answer: Z = A, Y = −α UVᵀ.

        η is set so that the threshold α/η is a tenth of a typical singular value, in any units.
        """
        values, vectors = _singular(factor)
        typical = float(np.sqrt(np.mean(values**2))) or 1.0
        inverse = (vectors / np.maximum(values, 1e-6 * typical)) @ vectors.T
        return cls(factor, factor @ (-penalty * inverse).astype(factor.dtype), 10 * penalty / typical)

    def after(self, factor: np.ndarray, penalty: float) -> "Split":
        """Eq. 14 and 16."""
        copy = shrink(factor - self.multiplier / self.coupling, penalty / self.coupling)
        return Split(copy, self.multiplier + self.coupling * (copy - factor), self.coupling)


def shrink(matrix: np.ndarray, threshold: float) -> np.ndarray:
    """Singular value thresholding of a tall matrix, from its Gram alone."""
    values, vectors = _singular(matrix)
    kept = 1 - threshold / np.maximum(values, threshold)
    return matrix @ ((vectors * kept) @ vectors.T).astype(matrix.dtype, copy=False)


def nuclear_norm(matrix: np.ndarray) -> float:
    """The sum of the singular values."""
    return float(np.linalg.svd(matrix, compute_uv=False).sum())


def _singular(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squares, vectors = np.linalg.eigh((matrix.T @ matrix).astype(float, copy=False))
    return np.sqrt(np.maximum(squares, 0)), vectors


class Equations:
    """The normal equations of one step's loss: refilled data on Θ, and the history.

    The refilled data are the model that refills them, set by `refill_from`, plus a residual that the
    caller contracts. With `row_weights`, Θ counts by each row's observed share and not as complete.
    """

    def __init__(
        self,
        factors: Factors,
        old: Sequence[int],
        history: Anchor | None,
        row_weights: Factors | None = None,
    ) -> None:
        theta = outside_corner(factors, old, [len(factor) for factor in factors])
        edges = segment_edges([theta] if history is None else [theta, history])
        self._segments = [slices(cuts) for cuts in edges]
        self.theta = Distance(theta, edges, row_weights)
        self.history, self._unseen = None, []
        if history is not None:
            if history.seen is not None and not all(rows.all() for rows in history.seen):
                self._unseen = [
                    np.pad(~s, (0, len(f) - len(s))) for s, f in zip(history.seen, factors, strict=True)
                ]
            self.history = Distance(history, edges, [1.0 - rows for rows in self._unseen] or None)

    def refill_from(self, refill: Factors) -> None:
        """Set the model under the residual. At rank 0, the residual is all of the data."""
        self.theta.move_to(refill)

    def update(
        self,
        factors: Factors,
        mode: int,
        residual: np.ndarray,
        split: Split | None = None,
        damping: float = 0.0,
    ) -> np.ndarray:
        """Solve for the factor of `mode`, given the residual's MTTKRP: eq. 13, or eq. 18 and 19.

        `damping` shortens the step from the refill's factors, by overstating Θ's curvature by that share.
        """
        factor = factors[mode]
        numerator = residual.astype(factor.dtype)
        data = self.theta.add_equations(factors, mode, numerator, damping)
        past = 0.0 if self.history is None else self.history.add_equations(factors, mode, numerator)
        # A faint pull towards the present rows holds whatever the loss leaves undetermined.
        diagonal = np.einsum("sii->i", data + past)
        hold = 16 * np.finfo(factor.dtype).eps * (diagonal + 1e-3 * (diagonal.max() or 1.0))
        numerator += factor * hold.astype(factor.dtype)
        if split is not None:
            numerator += split.coupling * split.copy + split.multiplier
            hold += split.coupling
        solved = self._solve(numerator, data, past + np.diag(hold), mode)
        if self._unseen and self._unseen[mode].any():
            solved[self._unseen[mode]] = self._solve(numerator, data, np.diag(hold), mode)[self._unseen[mode]]
        return solved

    def _solve(self, numerator: np.ndarray, data: np.ndarray, rest: np.ndarray, mode: int) -> np.ndarray:
        if self.theta.row_weights is not None:
            return _solve_weighted(numerator, data, rest, self._segments[mode], self.theta.row_weights[mode])
        solved = np.empty_like(numerator)
        for rows, inverse in zip(self._segments[mode], np.linalg.inv(data + rest), strict=True):
            np.matmul(numerator[rows], inverse.astype(numerator.dtype), out=solved[rows])
        return solved


def _solve_weighted(
    numerator: np.ndarray, data: np.ndarray, rest: np.ndarray, segments: list[slice], weights: np.ndarray
) -> np.ndarray:
    """Divide each row by its own `weight × data + rest`, in a basis that makes both diagonal."""
    whiten = np.linalg.inv(np.linalg.cholesky(data + rest))
    shares, turns = np.linalg.eigh(whiten @ data @ whiten.mT)
    solved = np.empty_like(numerator)
    for rows, share, basis in zip(segments, shares.clip(0, 1), whiten.mT @ turns, strict=True):
        np.matmul(
            numerator[rows] @ basis / (1 + (weights[rows, None] - 1) * share), basis.T, out=solved[rows]
        )
    return solved

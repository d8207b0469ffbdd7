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

    @property
    def pull(self) -> np.ndarray:
        """The split's share of eq. 13's numerator: ηZ + Y."""
        return self.coupling * self.copy + self.multiplier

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
    return float(np.sqrt(np.linalg.eigvalsh(matrix.T @ matrix).clip(0)).sum())


def _singular(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squares, vectors = np.linalg.eigh((matrix.T @ matrix).astype(float, copy=False))
    return np.sqrt(np.maximum(squares, 0)), vectors


def faint_pull(denominators: np.ndarray) -> np.ndarray:
    """For each column, the weight of a pull that holds rows still where the loss leaves them undetermined.

    It must outweigh the rounding of the kernel's sums, which are float32 whatever the factors are.
    """
    diagonal = np.einsum("sii->i", denominators)
    return 16 * np.finfo(np.float32).eps * (diagonal + 1e-3 * (diagonal.max() or 1.0))


class Equations:
    """The normal equations of one step's loss: refilled data on Θ, and the history.

    The refilled data are the model that refills them, set by `refill_from`, plus a residual that the
    caller contracts.
    """

    def __init__(self, factors: Factors, old: Sequence[int], history: Anchor | None) -> None:
        theta = outside_corner(factors, old, [len(factor) for factor in factors])
        anchors = [theta] if history is None else [theta, history]
        edges = segment_edges(anchors)
        self._segments = [slices(cuts) for cuts in edges]
        self._terms = [Distance(anchor, edges) for anchor in anchors]
        self.theta = self._terms[0]

    def refill_from(self, refill: Factors) -> None:
        """Set the model under the residual. At rank 0, the residual is all of the data."""
        self.theta.move_to(refill)

    def update(
        self, factors: Factors, mode: int, residual: np.ndarray, split: Split | None = None
    ) -> np.ndarray:
        """Solve for the factor of `mode`, given the residual's MTTKRP: eq. 13, or eq. 18 and 19."""
        factor = factors[mode]
        numerator = residual.astype(factor.dtype)
        for term in self._terms:
            term.add_numerator(factors, mode, numerator)
        denominators = np.sum([term.denominators(factors, mode) for term in self._terms], axis=0)
        coupling = 0.0 if split is None else split.coupling
        hold = np.maximum(faint_pull(denominators), coupling)
        numerator += factor * (hold - coupling).astype(factor.dtype)
        if split is not None:
            numerator += split.pull
        solved = np.empty_like(numerator)
        inverses = np.linalg.inv(denominators + np.diag(hold)).astype(factor.dtype)
        for rows, inverse in zip(self._segments[mode], inverses, strict=True):
            np.matmul(numerator[rows], inverse, out=solved[rows])
        return solved

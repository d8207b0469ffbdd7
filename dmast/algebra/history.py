"""The history term: the distance from the factors to earlier factors, on boxes of the tensor.

MAST's old corner (eq. 11) is one box, and T-MAST's ladder (eq. 17) has a box for each shape of slice.
Either way the term needs only R×R Grams, and none of the old data.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dmast.algebra.kernel import Factors


@dataclass(frozen=True)
class Anchor:
    """Σ over boxes b of `weights[b]` × ‖[[factors]] − [[A]]‖² on rows `starts[b]` to `stops[b]`.

    `seen` marks, for each mode, the rows that have had an observation. The term leaves out the others,
    whose factors are guesses.
    """

    factors: Factors
    starts: np.ndarray
    stops: np.ndarray
    weights: np.ndarray
    seen: Sequence[np.ndarray] | None = None


def corner(factors: Factors, forgetting: float) -> Anchor:
    """MAST's history: all that `factors` cover, with the weight μ (eq. 11)."""
    stops = np.array([[len(factor) for factor in factors]])
    return Anchor(factors, np.zeros_like(stops), stops, np.array([float(forgetting)]))


def ladder(factors: Factors, rungs: np.ndarray, forgetting: float) -> Anchor:
    """T-MAST's history: each past slice on the extent that it had, with the weight μ (eq. 17).

    Time is mode 0. Each row of `rungs` is the tensor's shape at the last slice of one extent.
    """
    starts = np.zeros_like(rungs)
    starts[1:, 0] = rungs[:-1, 0]
    return Anchor(factors, starts, rungs, np.full(len(rungs), float(forgetting)))


def outside_corner(factors: Factors, old: Sequence[int], shape: Sequence[int]) -> Anchor:
    """All of Θ with weight 1, as one box for each mode that has grown."""
    grown = [mode for mode in range(len(shape)) if shape[mode] > old[mode]]
    starts = np.array([[old[k] if k == mode else 0 for k in range(len(shape))] for mode in grown])
    stops = np.array([[*old[:mode], *shape[mode:]] for mode in grown])
    filled = (stops > starts).all(axis=1)
    return Anchor(factors, starts[filled], stops[filled], np.ones(filled.sum()))


def segment_edges(anchors: Sequence[Anchor]) -> list[np.ndarray]:
    """For each mode, the rows at which some box starts or stops. Rows between two share their Gram."""
    bounds = np.concatenate([bound for anchor in anchors for bound in (anchor.starts, anchor.stops)])
    return [np.union1d(column, [0]) for column in bounds.T]


class Distance:
    """An anchor's share of the normal equations. It keeps each mode's Grams until that factor changes.

    `row_weights`, one vector for each mode, weight each entry by the product of its rows' weights.
    """

    def __init__(
        self, anchor: Anchor, edges: Sequence[np.ndarray], row_weights: Factors | None = None
    ) -> None:
        self.row_weights = row_weights
        self._weights = anchor.weights
        # For each mode, which segments each box covers, and the rows of the segments that any box covers.
        self._covers = [
            ((starts[:, None] <= cuts[:-1]) & (cuts[1:] <= stops[:, None])).astype(float)
            for cuts, starts, stops in zip(edges, anchor.starts.T, anchor.stops.T, strict=True)
        ]
        self._segments = [
            [(at, rows) for at, rows in enumerate(slices(cuts)) if covers[:, at].any()]
            for cuts, covers in zip(edges, self._covers, strict=True)
        ]
        self.move_to(anchor.factors)

    def move_to(self, target: Factors) -> None:
        """Measure the distance to other factors, on the same boxes."""
        self._target = [self._weighted(factor, mode) for mode, factor in enumerate(target)]
        self._unweighted = target
        self._cache: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self._size: float | None = None

    def add_equations(
        self, factors: Factors, mode: int, numerator: np.ndarray, damping: float = 0.0
    ) -> np.ndarray:
        """Add to the numerator of eq. 13, 18 or 19 in place, and return each segment's denominator."""
        own, cross = self._products(factors, skip=mode)
        if damping:
            # Most of it is on the model's change. Some is on this factor's and on each column's alone, or
            # factors could drift far in ways that cancel in the model.
            alone = damping * own * (0.2 + 0.02 * np.eye(own.shape[1]))
            own, cross = (1 + 0.8 * damping) * own + alone, (1 + 0.8 * damping) * cross + alone
        share = self._covers[mode].T * self._weights
        target = self._target[mode]
        crosses = _mix(share, cross).astype(target.dtype, copy=False)
        for at, rows in self._segments[mode] if target.size else ():
            numerator[rows] += target[rows] @ crosses[at]
        return _mix(share, own)

    @property
    def size(self) -> float:
        """The term's value at factors of zero."""
        if self._size is None:
            self._size = float(self._weights @ self._products(self._unweighted)[0].sum(axis=(1, 2)))
        return self._size

    def value(self, factors: Factors) -> float:
        """The term's value at `factors`."""
        own, cross = self._products(factors)
        return self.size + float(self._weights @ (own.sum(axis=(1, 2)) - 2 * cross.sum(axis=(1, 2))))

    def _products(self, factors: Factors, skip: int = -1) -> tuple[np.ndarray, np.ndarray]:
        """For each box, the Hadamard products over modes of AᵀA and of ÃᵀA: the paper's Q and P."""
        (own, cross), *others = (self._grams(f, mode) for mode, f in enumerate(factors) if mode != skip)
        for other_own, other_cross in others:
            own, cross = own * other_own, cross * other_cross
        return own, cross

    def _grams(self, factor: np.ndarray, mode: int) -> tuple[np.ndarray, np.ndarray]:
        if mode not in self._cache or self._cache[mode][0] is not factor:
            covers, target, weighted = self._covers[mode], self._target[mode], self._weighted(factor, mode)
            own = np.zeros((covers.shape[1], factor.shape[1], factor.shape[1]))
            cross = np.zeros((covers.shape[1], target.shape[1], factor.shape[1]))
            for at, rows in self._segments[mode]:
                own[at] = weighted[rows].T @ factor[rows]
                cross[at] = own[at] if factor is self._unweighted[mode] else target[rows].T @ factor[rows]
            self._cache[mode] = factor, _mix(covers, own), _mix(covers, cross)
        return self._cache[mode][1:]

    def _weighted(self, factor: np.ndarray, mode: int) -> np.ndarray:
        return factor if self.row_weights is None else factor * self.row_weights[mode][: len(factor), None]


def slices(edges: np.ndarray) -> list[slice]:
    """The rows between each pair of neighbouring edges."""
    return list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))


def _mix(shares: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    return (shares @ matrices.reshape(len(matrices), matrices[0].size)).reshape(
        len(shares), *matrices.shape[1:]
    )

"""The history term: the distance from the factors to earlier factors, on boxes of the tensor.

MAST's old corner (eq. 11) is one box, and T-MAST's ladder (eq. 17) has a box for each shape of slice.
Either way the term needs only R×R Grams, and none of the old data.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

import numpy as np

from dmast.algebra.kernel import Factors

_OWN, _CROSS = 0, 1  # the two kinds of Gram: AᵀA and ÃᵀA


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
        self._row_weights = row_weights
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
        self._shares = [covers.T * anchor.weights for covers in self._covers]
        self.move_to(anchor.factors)

    def move_to(self, target: Factors) -> None:
        """Measure the distance to other factors, on the same boxes."""
        self._target = [self._weighted(factor, mode) for mode, factor in enumerate(target)]
        self._unweighted = target
        self._cache: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self._size: float | None = None

    def add_numerator(self, factors: Factors, mode: int, numerator: np.ndarray) -> None:
        """Add to the numerator of eq. 13, 18 or 19, in place."""
        if self._target[mode].size:
            self._add(mode, self._target[mode], self._product(factors, _CROSS, mode), numerator)

    def denominators(self, factors: Factors, mode: int) -> np.ndarray:
        """Each segment's share of the denominator of eq. 13, 18 or 19."""
        return _mix(self._shares[mode], self._product(factors, _OWN, mode))

    def add_descent(self, factors: Factors, mode: int, total: np.ndarray) -> None:
        """Add minus half of the term's gradient, in place."""
        self.add_numerator(factors, mode, total)
        self._add(mode, self._weighted(factors[mode], mode), -self._product(factors, _OWN, mode), total)

    def coupling(self, factors: Factors) -> Callable[[Factors, Factors], None]:
        """The Gauss-Newton matrix without its diagonal blocks: a function that adds its product in place."""
        weighted = [self._weighted(factor, mode) for mode, factor in enumerate(factors)]
        grams = np.array([self._grams(factor, mode)[_OWN] for mode, factor in enumerate(factors)])
        pairs = np.zeros((len(grams), *grams.shape))
        for n, m in itertools.combinations(range(len(grams)), 2):
            pairs[n, m] = pairs[m, n] = math.prod(gram for k, gram in enumerate(grams) if k not in (n, m))

        def add(changes: Factors, totals: Factors) -> None:
            turns = [self._box_grams(mode, change, weighted[mode]) for mode, change in enumerate(changes)]
            for mode, matrices in enumerate(np.einsum("nmbij,mbij->nbij", pairs, np.array(turns))):
                self._add(mode, weighted[mode], matrices, totals[mode])

        return add

    @property
    def size(self) -> float:
        """The term's value at factors of zero."""
        if self._size is None:
            self._size = self._sum(self._product(self._unweighted, _OWN))
        return self._size

    def value(self, factors: Factors) -> float:
        """The term's value at `factors`."""
        own, cross = (self._sum(self._product(factors, kind)) for kind in (_OWN, _CROSS))
        return self.size + own - 2 * cross

    def _sum(self, matrices: np.ndarray) -> float:
        return float(self._weights @ matrices.sum(axis=(1, 2)))

    def _product(self, factors: Factors, kind: int, skip: int = -1) -> np.ndarray:
        """For each box, the Hadamard product over modes of AᵀA or of ÃᵀA: the paper's Q or P."""
        return reduce(mul, [self._grams(f, mode)[kind] for mode, f in enumerate(factors) if mode != skip])

    def _grams(self, factor: np.ndarray, mode: int) -> tuple[np.ndarray, np.ndarray]:
        if mode not in self._cache or self._cache[mode][0] is not factor:
            own = self._box_grams(mode, self._weighted(factor, mode), factor)
            same = factor is self._unweighted[mode]
            self._cache[mode] = (
                factor,
                own,
                own if same else self._box_grams(mode, self._target[mode], factor),
            )
        return self._cache[mode][1:]

    def _box_grams(self, mode: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """leftᵀ right over the rows of each box."""
        grams = np.zeros((len(self._shares[mode]), left.shape[1], right.shape[1]))
        for at, rows in self._segments[mode]:
            grams[at] = left[rows].T @ right[rows]
        return _mix(self._covers[mode], grams)

    def _add(self, mode: int, factor: np.ndarray, matrices: np.ndarray, total: np.ndarray) -> None:
        """Add each row of `factor` times the weighted matrices of the boxes that cover it."""
        mixed = _mix(self._shares[mode], matrices).astype(factor.dtype, copy=False)
        for at, rows in self._segments[mode]:
            total[rows] += factor[rows] @ mixed[at]

    def _weighted(self, factor: np.ndarray, mode: int) -> np.ndarray:
        return factor if self._row_weights is None else factor * self._row_weights[mode][: len(factor), None]


def slices(edges: np.ndarray) -> list[slice]:
    """The rows between each pair of neighbouring edges."""
    return list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))


def _mix(shares: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    count, height, width = matrices.shape
    return shares.dot(matrices.reshape(count, height * width)).reshape(len(shares), height, width)

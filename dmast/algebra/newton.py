"""One damped Gauss-Newton step for all factors together, by ADMM. It reads no data.

The misfit of the observations is replaced by a quadratic: exact in its gradient, with the curvature of a
tensor whose entries count by the product of their rows' observed shares. That curvature needs only Grams.
Its diagonal blocks are the denominators of eq. 13, which precondition conjugate gradients on the whole.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dmast.algebra.admm import Split, faint_pull
from dmast.algebra.history import Anchor, Distance, outside_corner, segment_edges, slices
from dmast.algebra.kernel import Factors
from dmast.algebra.theta import Tally

# A step is solved once its preconditioned squared residual has fallen to this share.
_SOLVED = 1e-3
_ADMM_ROUNDS = 3

Operator = Callable[[np.ndarray], np.ndarray]


class Newton:
    """The steps of one fit. Arrays of all rows hold the modes one below the other."""

    def __init__(self, start: Factors, old: Sequence[int], tally: Tally, history: Anchor | None) -> None:
        shape = [len(factor) for factor in start]
        theta = outside_corner(start, old, shape)
        edges = segment_edges([theta] if history is None else [theta, history])
        self._modes = slices(np.cumsum([0, *shape]))
        self._segments = [
            rows for cuts, mode in zip(edges, self._modes, strict=True) for rows in slices(cuts + mode.start)
        ]
        weights = _row_weights(tally)
        self._weights, self._unseen = np.concatenate(weights), np.zeros(sum(shape), bool)
        self._theta, self.history = Distance(theta, edges, weights), None
        if history is not None:
            for mode, seen in zip(self._modes, history.seen or (), strict=False):
                self._unseen[mode][: len(seen)] = ~seen
            counted = self._apart(1.0 - self._unseen) if self._unseen.any() else None
            self.history = Distance(history, edges, counted)
        # More iterations save passes over Θ. They are worth it as far as they cost less than a pass.
        self._limit = int(np.clip(tally.size / (200_000 + 20 * sum(f.size for f in start)), 12, 25))

    def step(
        self, factors: Factors, residuals: Factors, penalty: float, damping: float
    ) -> tuple[list[np.ndarray], float]:
        """New factors, and the fall in the loss that the quadratic predicts for them.

        `residuals` are each mode's MTTKRP of the observations' residual. `damping` shortens the step.
        """
        splits = [Split.at_rest(factor, penalty) for factor in factors] if penalty else []
        self._theta.move_to(factors)
        slope = np.concatenate(residuals)
        for mode, rows in enumerate(self._apart(slope)):
            if self.history is not None:
                self.history.add_descent(factors, mode, rows)
            if splits:
                rows += splits[mode].multiplier
        divide, couple = self._division(factors, splits, damping), self._coupling(factors)
        change, residual, budget = np.zeros_like(slope), slope.copy(), self._limit
        enough = _SOLVED * float(np.vdot(slope, divide(slope)))
        for rounds_left in reversed(range(_ADMM_ROUNDS)):
            budget -= (used := _conjugate_gradients(divide, couple, change, residual, enough, budget))
            moved = [factor + rows for factor, rows in zip(factors, self._apart(change), strict=True)]
            if not (splits and used and budget and rounds_left):
                break
            for mode, rows in enumerate(self._apart(residual)):
                rows -= splits[mode].pull
                splits[mode] = splits[mode].after(moved[mode], penalty)
                rows += splits[mode].pull
        return moved, float(np.vdot(change, slope + residual))

    def _division(self, factors: Factors, splits: Sequence[Split], damping: float) -> Operator:
        """Division by the diagonal blocks of the curvature."""
        eye = np.eye(factors[0].shape[1])
        parts = []
        for mode in range(len(factors)):
            # Some damping is on each column alone, or columns could drift far in ways that nearly cancel.
            data = self._theta.denominators(factors, mode) * (1 + damping * (1 + 0.1 * eye))
            past = 0 * data if self.history is None else self.history.denominators(factors, mode)
            hold = faint_pull(data + past) + (splits[mode].coupling if splits else 0)
            parts.append([data, past, np.broadcast_to(eye * hold, data.shape)])
        data, past, hold = np.concatenate(parts, axis=1)
        seen = _row_division(data, past + hold, self._segments, self._weights)
        if not self._unseen.any():
            return seen
        unseen = _row_division(data, hold, self._segments, self._weights)
        return lambda rows: np.where(self._unseen[:, None], unseen(rows), seen(rows))

    def _coupling(self, factors: Factors) -> Operator:
        """Multiplication by the rest of the curvature, which couples one mode to another."""
        terms = [term.coupling(factors) for term in (self._theta, self.history) if term is not None]

        def couple(change: np.ndarray) -> np.ndarray:
            product = np.zeros_like(change)
            for add in terms:
                add(self._apart(change), self._apart(product))
            return product

        return couple

    def _apart(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[mode] for mode in self._modes]


def _conjugate_gradients(
    divide: Operator, couple: Operator, answer: np.ndarray, residual: np.ndarray, enough: float, limit: int
) -> int:
    """Improve `answer` and its `residual` in place, and return the number of iterations.

    The matrix is D + `couple`, where `divide` applies the inverse of D. As D is also the preconditioner, its
    product with the direction follows from a recurrence, which a general solver would have to compute.
    """
    direction, diagonal = divide(residual), residual.copy()
    size = np.vdot(residual, direction)
    for used in range(limit):
        if size <= enough:
            return used
        product = diagonal + couple(direction)
        if (curvature := np.vdot(direction, product)) <= 0:  # only by rounding
            return used
        answer += size / curvature * direction
        residual -= size / curvature * product
        divided = divide(residual)
        size, before = np.vdot(residual, divided), size
        direction, diagonal = divided + size / before * direction, residual + size / before * diagonal
    return limit


def _row_division(data: np.ndarray, rest: np.ndarray, segments: list[slice], weights: np.ndarray) -> Operator:
    """Division of each row by its own `weight × data + rest`, in a basis that makes both diagonal."""
    whiten = np.linalg.inv(np.linalg.cholesky(data + rest))
    shares, turns = np.linalg.eigh(whiten @ data @ whiten.mT)
    shares = np.repeat(shares.clip(0, 1), [rows.stop - rows.start for rows in segments], axis=0)
    scales, bases = 1 / (1 + (weights[:, None] - 1) * shares), whiten.mT @ turns

    def divide(numerator: np.ndarray) -> np.ndarray:
        result = np.empty_like(numerator)
        for rows, basis in zip(segments, bases, strict=True):
            np.matmul(numerator[rows] @ basis * scales[rows], basis.T, out=result[rows])
        return result

    return divide


def _row_weights(tally: Tally) -> list[np.ndarray]:
    """Weights of rows whose product is near each entry's chance of being observed."""
    order, share = len(tally.counts), tally.share
    return [
        np.maximum((count + share) / (size + 1) / share, 0.01) * share ** (1 / order)
        for count, size in zip(tally.counts, tally.sizes, strict=True)
    ]

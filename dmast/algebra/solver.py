"""The default iteration: one pass over Θ gives every mode's gradient, and `Newton` a step from it.

The next pass checks that the true loss fell, and adjusts a damping as Levenberg and Marquardt do. Between
steps the penalty falls to the level of the noise, and components come and go.
"""

import math
from dataclasses import dataclass

import numpy as np

from dmast.algebra.admm import Solution, nuclear_norm
from dmast.algebra.history import Anchor
from dmast.algebra.kernel import Factors
from dmast.algebra.newton import Newton
from dmast.algebra.start import (
    balanced,
    component_norms,
    from_data,
    leading_components,
    pruned,
    without_near_duplicate,
)
from dmast.algebra.theta import Tally, Theta, gather, residual_sums

# Relative changes of the loss: at which α may fall and components go, and at which new ones are sought.
_SLOW, _SETTLED = 1e-2, 1e-3
# The least α that removes a component of norm s is this × share × s^(2 − 1/N), within 10% for N = 2 or 3.
_REMOVES = 0.35
# With no history, the factors' entries as a share of the observations: at the start, and at most. Any nearer
# to 1, they could match every observation and say nothing about the gaps.
_FIRST_FREEDOM, _MOST_FREEDOM = 0.4, 0.7
# With no history, a component that explains this share of the misfit is never taken for noise.
_TELLING = 0.2


def solve(
    theta: Theta,
    tally: Tally,
    start: Factors | None,
    history: Anchor | None,
    *,
    rank: int,
    penalty: float | None,
    tolerance: float,
    max_iter: int,
    rng: np.random.Generator,
    misfit: float = math.inf,
) -> Solution:
    """Minimise the loss on Θ plus `history`, until it changes by under `tolerance` twice in a row.

    With no `start`, it starts from the data. `rank` is an upper bound. Components that add no more than noise
    would are dropped, and whenever the loss settles with room to spare, what is left above the noise becomes
    new components.

    `penalty` is α in the data's units. With None, α falls in stages to the level of the noise. `misfit`,
    the RMS misfit of the step before, bounds that level while new rows are still far from their data.
    """
    if start is None:
        start = from_data(theta, _affordable(rank, tally, _FIRST_FREEDOM), tally.mean, rng)
    most = _affordable(rank, tally, _MOST_FREEDOM) if history is None else rank
    descent = _Descent(theta, tally, start, history, most, penalty, max_iter, misfit)
    settled = max(tolerance, _SETTLED)
    state = descent.run(descent.first(start), settled)
    while (more := descent.grown(state, settled, rng)) and descent.beats(more, state):
        state = more
    while (fewer := descent.thinned(state, settled)) and not descent.beats(state, fewer):
        state = fewer
    state = descent.run(state, tolerance)
    factors = [np.pad(f, ((0, 0), (0, rank - state.point.rank))) for f in state.point.factors]
    rms = math.sqrt(state.point.squares / tally.count)
    return Solution(factors, descent.iterations, state.change, state.change < tolerance, rms)


def _affordable(rank: int, tally: Tally, freedom: float) -> int:
    """`rank`, or as many components as the observations pin down. With no gaps among them, any number do."""
    rows = [np.count_nonzero(count) for count in tally.counts]
    if tally.count == math.prod(map(float, rows)):
        return rank
    return int(np.clip(freedom * tally.count / (sum(rows) - len(rows) + 1), 1, rank))


@dataclass(frozen=True)
class _Point:
    """Factors, and what one pass over Θ found at them."""

    factors: list[np.ndarray]
    residuals: list[np.ndarray]  # each mode's MTTKRP of the residual: minus half the gradient
    squares: float
    history: float
    nuclear: float

    @property
    def rank(self) -> int:
        return self.factors[0].shape[1]

    def loss(self, penalty: float) -> float:
        return self.squares + self.history + 2 * penalty * self.nuclear


@dataclass(frozen=True)
class _State:
    point: _Point
    penalty: float
    damping: float = 0.03
    changes: tuple[float, float] = (math.inf, math.inf)  # of the loss, relative, in the last two iterations

    @property
    def change(self) -> float:
        return max(self.changes)


class _Descent:
    def __init__(
        self,
        theta: Theta,
        tally: Tally,
        start: Factors,
        history: Anchor | None,
        rank: int,
        penalty: float | None,
        max_iter: int,
        misfit: float,
    ) -> None:
        self.iterations, self._rank = 0, rank
        self._theta, self._tally, self._fixed_penalty, self._max_iter = theta, tally, penalty, max_iter
        self._usual_squares = misfit**2 * tally.count
        self._newton = Newton(start, theta.old, tally, history)
        # Changes are relative to the loss plus this, so that an exact fit ends before rounding takes over.
        remembered = 0.0 if self._newton.history is None else self._newton.history.size
        self._floor = (1e-5 * tally.deviation**2 * tally.count + 1e-10 * (tally.squares + remembered)) or 1.0
        self._reach = sum(math.sqrt(np.count_nonzero(count)) for count in tally.counts)
        if history is None:
            self._reach = min(self._reach, math.sqrt(_TELLING * tally.count))

    def first(self, start: Factors) -> _State:
        point = self._evaluate(start)
        return _State(point, self._penalty_for(min(point.squares, self._usual_squares)))

    def run(self, state: _State, tolerance: float) -> _State:
        while state.change >= tolerance and self.iterations < self._max_iter:
            state = self._iterate(state)
            self.iterations += 1
        return state

    def grown(self, state: _State, tolerance: float, rng: np.random.Generator) -> _State | None:
        """Run again with a few of the residual's components that stand above the noise, if there is room."""
        point = state.point
        spare = self._rank - int(np.count_nonzero(component_norms(point.factors)))
        room = min(spare, max(self._rank // 4, 2))
        if room <= 0 or point.squares < self._floor or self.iterations == self._max_iter:
            return None
        found = leading_components(self._theta, self._rank, point.factors, rng, rounds=4)
        found[0] /= self._tally.share
        found = pruned(found, self.noise(point.squares))
        norms = component_norms(found)
        best = np.argsort(-norms)[: min(room, int(np.count_nonzero(norms > self.noise(point.squares))))]
        if not best.size:
            return None
        factors = [np.hstack([old, new[:, best]]) for old, new in zip(point.factors, found, strict=True)]
        return self.run(_State(self._evaluate(factors), self._penalty_for(point.squares)), tolerance)

    def thinned(self, state: _State, tolerance: float) -> _State | None:
        """Run again without a near duplicate, if there is one."""
        factors = without_near_duplicate(state.point.factors)
        if factors is None or self.iterations == self._max_iter:
            return None
        return self.run(_State(self._evaluate(factors), state.penalty), tolerance)

    def beats(self, larger: _State, smaller: _State) -> bool:
        """Whether more components fit better than they would by fitting noise."""
        gain = smaller.point.loss(0) - larger.point.loss(0)
        return gain > self._tally.share * self.noise(smaller.point.squares) ** 2

    def noise(self, squares: float) -> float:
        """The norm of the largest component that a fit would find in this misfit if it were white noise."""
        return self._reach * math.sqrt(max(squares, self._floor / 10) / self._tally.size) / self._tally.share

    def _penalty_for(self, squares: float) -> float:
        """α: the caller's, or the one for this misfit. Θ bears its own share; earlier steps bore the rest."""
        if self._fixed_penalty is not None:
            return self._fixed_penalty
        shape = self._theta.shape
        return _REMOVES * self._tally.count / math.prod(shape) * self.noise(squares) ** (2 - 1 / len(shape))

    def _evaluate(self, factors: Factors) -> _Point:
        factors = balanced(factors)
        sums = self._theta.total(residual_sums, factors, range(len(factors)), factors)
        residuals = [gather(sums, mode, factor.shape) for mode, factor in enumerate(factors)]
        history = 0.0 if self._newton.history is None else self._newton.history.value(factors)
        return _Point(factors, residuals, sums["squares"], history, sum(map(nuclear_norm, factors)))

    def _iterate(self, state: _State) -> _State:
        point, penalty, (_, before) = state.point, state.penalty, state.changes
        # Any sooner, a weak component would be taken for noise, and a spurious one would outlive α.
        if before < _SLOW:
            fewer = pruned(point.factors, self.noise(min(point.squares, self._usual_squares)))
            if fewer[0].shape[1] < point.rank:
                point, before = self._evaluate(fewer), _SLOW
            if (wanted := self._penalty_for(point.squares)) < 0.9 * penalty:
                penalty, before = max(wanted, penalty / 5), _SLOW
        moved, predicted = self._newton.step(point.factors, point.residuals, penalty, state.damping)
        trial = self._evaluate(moved)
        fall = point.loss(penalty) - trial.loss(penalty)
        changes = before, min(math.inf, abs(fall) / (point.loss(penalty) + self._floor))
        if fall > 0:
            easing = 4 if fall > 0.75 * predicted else 2 if fall > 0.25 * predicted else 1
            return _State(trial, penalty, max(state.damping / easing, 1e-5), changes)
        return _State(point, penalty, max(4 * state.damping, 0.01), changes)

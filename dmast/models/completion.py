"""What MAST and T-MAST share: their settings, and one step of the solver on what is new."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dmast.algebra.admm import Solution
from dmast.algebra.history import Anchor
from dmast.algebra.paper import solve_as_published, uniform_start
from dmast.algebra.solver import solve
from dmast.algebra.start import extended
from dmast.algebra.theta import Tally, Theta
from dmast.blocks.budget import Memory, parse_memory
from dmast.blocks.theta import Piece, open_theta
from dmast.blocks.threads import one_blas_thread
from dmast.errors import ConvergenceWarning, DmastError
from dmast.models.estimator import Estimator
from dmast.models.snapshot import Mode, describe, rows_of

_TOLERANCES = {"fast": 1e-4, "paper": 1e-5}


class Completion(Estimator):
    """CP factors of a growing tensor with gaps. `MAST` describes the settings."""

    factors_: list[np.ndarray]
    seen_: list[np.ndarray]
    dims_: list[Any]
    labels_: list[np.ndarray | None]
    n_iter_: int
    converged_: bool
    residual_: float
    misfit_: float

    def __init__(
        self,
        rank: int = 10,
        *,
        forgetting: float | None = None,
        penalty: float | None = None,
        tolerance: float | None = None,
        max_iter: int = 500,
        method: str = "fast",
        seed: int = 0,
        memory: Memory = None,
    ) -> None:
        self.rank = rank
        self.forgetting = forgetting
        self.penalty = penalty
        self.tolerance = tolerance
        self.max_iter = max_iter
        self.method = method
        self.seed = seed
        self.memory = memory

    @property
    def shape_(self) -> tuple[int, ...]:
        """The shape of the tensor learned so far."""
        return tuple(len(factor) for factor in self.factors_)

    @property
    def rank_(self) -> int:
        """How many components are in use. The other columns of the factors are zero."""
        return int(np.count_nonzero(np.all([factor.any(axis=0) for factor in self.factors_], axis=0)))

    @property
    def _modes(self) -> list[Mode]:
        return list(map(Mode, self.dims_, self.labels_)) if self._is_fitted() else []

    def _learn(
        self,
        pieces: Sequence[Piece],
        modes: Sequence[Mode],
        shape: tuple[int, ...],
        old: tuple[int, ...],
        history: Callable[[float], Anchor] | None,
        start: list[np.ndarray] | None = None,
    ) -> None:
        """Fit Θ, which is `pieces`. `history` gives the term for a forgetting factor; None starts afresh.

        The model changes only once the step has succeeded.
        """
        self._check_settings(continues=history is not None)
        with one_blas_thread():
            theta = open_theta(pieces, shape, old, self.rank, self.memory)
            tally = Tally.of(theta)
            seen = [count > 0 for count in tally.counts]
            anchor = None
            if history is not None:
                start = self.factors_
                for rows, before in zip(seen, self.seen_, strict=True):
                    rows[: len(before)] |= before
                anchor = history(tally.share if self.forgetting is None else self.forgetting)
            if tally.count:
                solution = self._solve(theta, tally, start, anchor)
            elif history is not None:
                solution = Solution(extended(self.factors_, shape, anchor), 0, 0.0, True, self.misfit_)
            else:
                raise DmastError(f"all {math.prod(shape)} values of the tensor are missing; pass some data")
        if self.method == "fast":
            for factor, rows in zip(solution.factors, seen, strict=True):
                factor[~rows] = factor[rows].mean(axis=0)
        self._keep(solution, seen, modes)

    def _solve(
        self, theta: Theta, tally: Tally, start: list[np.ndarray] | None, history: Anchor | None
    ) -> Solution:
        order, rng = len(theta.shape), np.random.default_rng([self.seed, *theta.shape])
        limits: dict[str, Any] = {"tolerance": self._tolerance, "max_iter": self.max_iter}
        if self.method == "paper":
            penalty = 1 / (10 * order) if self.penalty is None else self.penalty
            start = uniform_start(start, theta.shape, self.rank, rng)
            return solve_as_published(theta, tally, start, history, penalty=penalty, **limits)
        scale = tally.deviation or abs(tally.mean)
        limits["penalty"] = None if self.penalty is None else self.penalty * scale ** (2 - 1 / order)
        if history is not None:
            history, limits["misfit"] = replace(history, seen=self.seen_), self.misfit_
        start = None if start is None else extended(start, theta.shape, history)
        return solve(theta, tally, start, history, rank=self.rank, rng=rng, **limits)

    def _keep(self, solution: Solution, seen: list[np.ndarray], modes: Sequence[Mode]) -> None:
        self.factors_, self.seen_ = solution.factors, seen
        self.dims_, self.labels_ = [mode.name for mode in modes], [mode.labels for mode in modes]
        self.n_iter_, self.converged_ = solution.iterations, bool(solution.converged)
        self.residual_, self.misfit_ = solution.residual, solution.misfit

    def _warn_unless_converged(self) -> None:
        if not self.converged_:
            warnings.warn(
                f"{type(self).__name__} did not converge in {self.n_iter_} iterations: the residual is "
                f"{self.residual_:.2g} and the tolerance {self._tolerance:.2g}; raise max_iter or tolerance",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _rows(self, mode: Mode, axis: int, size: int) -> np.ndarray:
        """The factor's rows for a mode of some tensor that is to be filled."""
        rows = rows_of(mode, self._modes[axis], size, self.shape_[axis])
        if unknown := np.count_nonzero(rows < 0):
            raise DmastError(
                f"{unknown} of the {size} rows of {describe(mode, axis)} are new to the model; "
                "call partial_fit first"
            )
        return self.factors_[axis][rows]

    @property
    def _tolerance(self) -> float:
        return _TOLERANCES[self.method] if self.tolerance is None else self.tolerance

    def _check_settings(self, continues: bool) -> None:
        if self.method not in _TOLERANCES:
            raise DmastError(f"method is {self.method!r}; use 'fast' or 'paper'")
        for name, least in (("rank", 1), ("max_iter", 1), ("seed", 0)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or int(value) < least:
                raise DmastError(f"{name} is {value!r}; use a whole number from {least}")
        for name, most in (("forgetting", 1), ("penalty", 1e300), ("tolerance", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) <= most):
                raise DmastError(f"{name} is {value!r}; use a number from 0{' to 1' if most == 1 else ''}")
        if self.memory is not None:
            parse_memory(self.memory)
        if continues and (learned := self.factors_[0].shape[1]) != self.rank:
            raise DmastError(f"rank is {self.rank} and the factors have {learned} columns; call fit")

    def _summary(self) -> str:
        ending = "converged" if self.converged_ else f"not converged (residual {self.residual_:.2g})"
        return f"{'×'.join(map(str, self.shape_))}, rank {self.rank_}, misfit {self.misfit_:.3g}, {ending}"

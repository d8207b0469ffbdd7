"""Algorithm 1 of Song et al. (2017), step for step and with its settings."""

import math

import numpy as np

from dmast.algebra.admm import Equations, Solution, Split
from dmast.algebra.history import Anchor
from dmast.algebra.kernel import Factors
from dmast.algebra.start import constant
from dmast.algebra.theta import Tally, Theta, gap_change, gather, residual_sums

_FIRST_COUPLING, _COUPLING_GROWTH, _MAX_COUPLING = 1e-4, 1.05, 1e6


def uniform_start(
    factors: Factors | None, shape: tuple[int, ...], rank: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The old rows as they are, and new rows uniform in (0, 1)."""
    old = factors or [np.zeros((0, rank))] * len(shape)
    return [
        np.concatenate([f, rng.random((size - len(f), rank))]) for f, size in zip(old, shape, strict=True)
    ]


def solve_as_published(
    theta: Theta,
    tally: Tally,
    start: Factors,
    history: Anchor | None,
    *,
    penalty: float,
    tolerance: float,
    max_iter: int,
) -> Solution:
    """Iterate until the completed Θ changes by under `tolerance` of its norm. Each time takes N + 1 passes.

    Gaps start at 0. With no penalty there is nothing to split off, and the updates are DTD's (eq. 7 and 8).
    A Θ without gaps never changes, so there the model's change on Θ is what counts.
    """
    factors, refill = list(start), constant(theta.shape, 0.0)
    equations = Equations(factors, theta.old, history)
    splits = [Split(np.zeros_like(f), np.zeros_like(f), _FIRST_COUPLING) for f in factors] if penalty else []
    iterations, change = 0, math.inf
    while iterations < max_iter and change >= tolerance:
        iterations += 1
        splits = [
            Split(split.copy, split.multiplier, min(_COUPLING_GROWTH * split.coupling, _MAX_COUPLING))
            for split in splits
        ]
        equations.refill_from(refill)
        for mode, factor in enumerate(factors):
            residual = gather(theta.total(residual_sums, factors, [mode], refill), mode, factor.shape)
            factors[mode] = equations.update(factors, mode, residual, splits[mode] if splits else None)
        if splits:
            splits = [split.after(factor, penalty) for split, factor in zip(splits, factors, strict=True)]
        if tally.count < tally.size:
            sums = theta.total(gap_change, refill, factors)
        else:
            sums = {"change": max(equations.theta.value(factors), 0.0), "size": 0.0}
        change = math.sqrt(sums["change"] / ((tally.squares + sums["size"]) or 1.0))
        refill = list(factors)
    squares = theta.total(residual_sums, factors, [], factors)["squares"]
    return Solution(factors, iterations, change, change < tolerance, math.sqrt(squares / tally.count))

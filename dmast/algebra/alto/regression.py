"""ALTO's step 1, the unconstrained online regression, and its hand-over to the low-rank projection.

Predictors are (variables, steps, predictors) and responses (variables, steps, responses), in float64.
"""

from dataclasses import dataclass

import numpy as np

from dmast.algebra.alto.tucker import Ranks, Tucker, project, truncate

_SINGULAR = 1e-12  # eigenvalues below this share of the largest count as zero
_DAMPING = 0.1  # of a batch's mean eigenvalue: a batch with as many steps as predictors needs it
_WOODBURY_CONDITION = 1e8  # beyond it, the inverse is computed afresh at each update


@dataclass(frozen=True)
class Rule:
    """How each batch is taken in."""

    ranks: Ranks
    ridge: float | None = None  # λ; None takes the value with the highest marginal likelihood
    forgetting: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Sums:
    """All that least squares needs of the steps so far."""

    gram: np.ndarray  # ZZᵀ
    cross: np.ndarray  # C = XZᵀ
    squares: np.ndarray  # ‖X‖² of each variable
    steps: int


@dataclass(frozen=True)
class Exact:
    """State of the exact update: C S is the ridge solution on all steps so far."""

    weights: Tucker
    sums: Sums
    inverse: np.ndarray  # S = (ZZᵀ + λI)⁻¹
    ridge: float
    woodbury_until: int  # the step at which S is next computed afresh


@dataclass(frozen=True)
class Increment:
    """State of the increment update: nothing but the low-rank W."""

    weights: Tucker
    steps: int


def add_sums(sums: Sums | None, predictors: np.ndarray, responses: np.ndarray, forgetting: float) -> Sums:
    batch = predictors.shape[1]
    aging = np.sqrt(ages(batch, forgetting))[:, None]
    z, x = predictors * aging, responses * aging
    gram, cross, squares = z.mT @ z, x.mT @ z, np.square(x).sum(axis=(1, 2))
    if sums is None:
        return Sums(gram, cross, squares, batch)
    kept = forgetting**batch
    return Sums(
        gram + kept * sums.gram, cross + kept * sums.cross, squares + kept * sums.squares, sums.steps + batch
    )


def start_exact(sums: Sums, rule: Rule) -> Exact:
    inverse, ridge, until = _invert(sums, rule)
    return Exact(truncate(sums.cross @ inverse, rule.ranks), sums, inverse, ridge, until)


def update_exact(state: Exact | None, predictors: np.ndarray, responses: np.ndarray, rule: Rule) -> Exact:
    """Take in a batch by Woodbury's identity, at O(predictors²) a step and variable.

    Rounding errors pile up in S, so it is computed afresh from ZZᵀ after as many steps as there are
    predictors, which leaves the cost per step of the same order. The bases are found afresh each time
    that the record doubles, when the solution may be far from the last ones.
    """
    sums = add_sums(state.sums if state else None, predictors, responses, rule.forgetting)
    if state is None or sums.steps.bit_length() > state.sums.steps.bit_length():
        return start_exact(sums, rule)
    if sums.steps < state.woodbury_until:
        gain = predictors @ state.inverse
        correction = gain.mT @ np.linalg.solve(np.eye(gain.shape[1]) + gain @ predictors.mT, gain)
        inverse, ridge, until = state.inverse - correction, state.ridge, state.woodbury_until
    else:
        inverse, ridge, until = _invert(sums, rule)
    weights = project(sums.cross, inverse, state.weights, rule.ranks, _generator(rule, sums.steps))
    return Exact(weights, sums, inverse, ridge, until)


def update_increment(
    state: Increment | None, predictors: np.ndarray, responses: np.ndarray, rule: Rule
) -> Increment:
    """W ← W + α (X − WZ) Z⁺, with α the batch's share of the steps remembered.

    This is the paper's (1 − α) W + α X Z⁺ when the batch has full rank. A shorter batch sees only some
    directions, and the paper's form would shrink W towards zero in all the others. So α grows to make
    up for the directions that the batch or the ridge leaves out.
    """
    batch, size = predictors.shape[1:]
    steps = batch + (state.steps if state else 0)
    missed = responses - state.weights.apply(predictors) if state else responses
    # With predictors = u diag(s) vᵀ, the problem is diagonal in v.
    u, s, vt = np.linalg.svd(predictors, full_matrices=False)
    power, cross = s**2, missed.mT @ u * s[:, None, :]
    ridge = rule.ridge
    if ridge is None and state is None:
        ridge = likeliest_ridge(power, cross, np.square(missed).sum(axis=(1, 2)), batch)
    elif ridge is None:
        ridge = _DAMPING * float(power.mean())
    step = cross * _reciprocal(power, ridge)[:, None, :]
    if state is None:
        return Increment(truncate(step @ vt, rule.ranks), steps)

    last = state.weights
    reached = (power * _reciprocal(power, ridge)).sum(axis=1).mean() / size  # 1 for a batch of full rank
    rate = batch / max(reached * _memory(steps, rule.forgetting), batch)
    left = np.concatenate([last.responses @ last.slices(), rate * step], axis=2)
    right = np.concatenate([np.broadcast_to(last.predictors.T, (len(vt), *last.predictors.T.shape)), vt], 1)
    return Increment(project(left, right, last, rule.ranks, _generator(rule, steps)), steps)


def likeliest_ridge(power: np.ndarray, cross: np.ndarray, squares: np.ndarray, steps: float) -> float:
    """The λ of highest marginal likelihood, given ZZᵀ's eigenvalues and C in its eigenvectors."""
    if not power.any():
        return 0.0
    ridges = power.mean() * np.logspace(-10, 3, 40)[:, None, None]
    left = squares - (np.square(cross).sum(axis=1) / (power + ridges)).sum(axis=2)
    floor = _SINGULAR * squares + np.finfo(float).tiny
    cost = np.log1p(power / ridges).sum(axis=(1, 2)) + steps * np.log(np.maximum(left, floor)).sum(axis=1)
    # One step says nothing about λ. Of the values that are about as likely, the largest is the safest.
    return float(ridges[cost <= cost.min() + 1e-6].max())


def ages(steps: int, forgetting: float) -> np.ndarray:
    """The weight that each step of a batch has left at the batch's end."""
    return forgetting ** np.arange(steps - 1.0, -1, -1)


def _invert(sums: Sums, rule: Rule) -> tuple[np.ndarray, float, int]:
    """S, the λ in it, and the step up to which Woodbury's identity may carry it on."""
    power, vectors = np.linalg.eigh(sums.gram)
    power, ridge = np.maximum(power, 0), rule.ridge
    if ridge is None:
        remembered = _memory(sums.steps, rule.forgetting)
        ridge = likeliest_ridge(power, sums.cross @ vectors, sums.squares, remembered)
    inverse = (vectors * _reciprocal(power, ridge)[:, None, :]) @ vectors.mT
    # Forgetting shrinks ZZᵀ but not λI, which is no low-rank change.
    sound = rule.forgetting == 1 and (power[:, 0] + ridge > power[:, -1] / _WOODBURY_CONDITION).all()
    return inverse, ridge, sums.steps + (power.shape[1] if sound else 0)


def _reciprocal(power: np.ndarray, ridge: float) -> np.ndarray:
    """1 / (power + λ), and 0 where that is singular, as in a pseudo-inverse."""
    shifted = power + ridge
    regular = shifted > _SINGULAR * shifted.max(axis=1, keepdims=True)
    return np.divide(1, shifted, out=np.zeros_like(shifted), where=regular)


def _memory(steps: int, forgetting: float) -> float:
    return steps if forgetting == 1 else (1 - forgetting**steps) / (1 - forgetting)


def _generator(rule: Rule, steps: int) -> np.random.Generator:
    """Seeded by the step, so that a retry or a reloaded model draws the same columns."""
    return np.random.default_rng([rule.seed, steps])

"""How wrong each filled value may be: a log-linear model of the variance, fitted on held-out gaps."""

from collections.abc import Iterator

import numpy as np

from dmast.algebra.gapfill.clock import correlations, windows
from dmast.algebra.gapfill.field import Field, FieldModel, Refill
from dmast.algebra.gapfill.space import Space
from dmast.algebra.gapfill.terms import Recipe

_COVERAGE = 0.95  # of the held-out values, by ±1.96 errors
_MOST = 4  # times a cell's deviation, or its layer's wildest step: a bound where the features extrapolate
_FEWEST = 30  # held-out values that a calibration needs
_UNCALIBRATED = (0.0, 0.5, 0.0, 1.0, 0.3, 0.3, 0.3, 0.3, 0.3, 0.0, 0.3)  # for too few of them


def feature_count(recipe: Recipe) -> int:
    return 1 + (len(_UNCALIBRATED) if recipe.residual else 4)


def features(model: FieldModel, field: Field, refilled: Refill) -> Iterator[np.ndarray]:
    """What the error depends on. Each one broadcasts to (steps, layers, cells).

    The last is the logarithm of a variance, and its weight is always 1. That carries a calibration from the
    sample to tiles and seasons that are calmer or wilder.
    """
    space, known = field.space, field.known
    seen = model.baseline.age > 0
    yield np.ones((1, 1, 1), np.float32)
    yield (
        (1 - known.sum(axis=2, keepdims=True) / seen.sum(axis=1, keepdims=True).clip(1))
        .clip(0)
        .astype(np.float32)
    )
    typical = (refilled.scale * seen).sum(axis=1, keepdims=True) / seen.sum(axis=1, keepdims=True).clip(1)
    yield np.log(refilled.scale / (typical + 1e-6)).clip(-2, 2).astype(np.float32)[None]
    yield 1 / (model.baseline.count[None] + 1)
    if not field.recipe.residual:
        yield np.full((1, 1, 1), np.log(model.variance), np.float32)
        return
    support = space.blur(known, 4)
    near, far = 1 - space.blur(known, 1.2), 1 - support
    closeness = np.exp(-np.maximum(np.diff(field.times) - 1, 0) / 3).astype(np.float32)[:, None, None] / 2
    alone = np.ones_like(known)
    alone[1:] -= known[:-1] * closeness
    alone[:-1] -= known[1:] * closeness
    yield from (near, far, np.square(np.square(far)), alone, alone * near, alone * far)
    # Where the observations nearby are rough, the gaps are too.
    rough = np.square(refilled.anomaly - space.blur(refilled.anomaly, 1.2)) * known
    if space.size == 1:
        rough = model.variance * known
    sums, counts = rough.sum(axis=2, keepdims=True), known.sum(axis=2, keepdims=True)
    usual = (sums.sum(axis=0) + 1e-9) / (counts.sum(axis=0) + 1e-6)
    local = (space.blur(rough, 4) + 0.05 * (sums + 20 * usual) / (counts + 20)) / (support + 0.05)
    yield np.log(local / usual)
    yield np.log(usual)[None]


def errors(model: FieldModel, field: Field, refilled: Refill) -> np.ndarray:
    """One standard deviation for each value, in the field's scaled units."""
    steps, layers, _ = field.known.shape
    by_variable = field.recipe.calibrations
    weights = (
        np.repeat(np.array(by_variable, np.float32).T, layers // len(by_variable), axis=1)[:, :, None] / 2
    )
    exponent = sum(
        weight * feature for weight, feature in zip(weights, features(model, field, refilled), strict=False)
    )
    wildest = np.einsum("tlc,tlc->tl", refilled.anomaly, refilled.anomaly).max(axis=0) / field.space.size
    deviation = np.minimum(np.exp(exponent), _MOST * np.sqrt(wildest.clip(1))[:, None]) * refilled.scale
    unseen = (model.baseline.age == 0) & ~field.known.any(axis=0)
    if unseen.any():
        np.maximum(deviation, _patchiness(model, field.space, ~unseen) * unseen, out=deviation)
    empty = ~field.known.any(axis=2)
    for layer in np.flatnonzero(empty.any(axis=0)):
        # Held-out gaps seldom span a whole step, so here the covariance in time sets a floor.
        steps = empty[:, layer]
        floor = _unknown_variance(model, field.times, ~steps)[steps, None] ** 0.5 * refilled.scale[layer]
        deviation[steps, layer] = np.maximum(deviation[steps, layer], floor)
    return deviation


def _patchiness(model: FieldModel, space: Space, seen: np.ndarray) -> np.ndarray:
    """The doubt about an unseen cell's mean: how far those of `seen` cells lie from their surroundings."""
    means, weight = model.baseline.coefficients[0], seen.astype(np.float32)
    support = space.blur(weight, 1.2)
    squares = np.square(means - space.blur(means * weight, 1.2) / support.clip(1e-6)) * weight
    usual = squares.sum(axis=1, keepdims=True) / weight.sum(axis=1, keepdims=True).clip(1)
    # The deeper into the unknown, the larger.
    return np.sqrt(
        (space.blur(squares, 4) + 0.05 * usual) / (space.blur(weight, 4) + 0.05) / support.clip(0.1)
    )


def calibrate(design: np.ndarray, misses: np.ndarray) -> tuple[float, ...]:
    """Weights of the features (values, features), given held-out errors in units of their cell's scale.

    This is a gamma regression of the squared errors. Its constant is then set for the coverage, so that the
    intervals hold for heavy tails too.
    """
    if len(misses) < _FEWEST or not misses.any():
        return (*_UNCALIBRATED[: design.shape[1] - 1], 1.0)
    design, squares = design[:, :-1].astype(float), np.square(misses, dtype=float) / np.exp(design[:, -1])
    weights = np.zeros(design.shape[1])
    weights[0] = np.log(squares.mean())
    ridge = np.diag([0] + [3 + 1e-3 * len(design)] * (len(weights) - 1))
    inverse = np.linalg.inv(design.T @ design + ridge)
    for _ in range(12):
        ratio = np.minimum(squares * np.exp(-design @ weights), 12)
        weights += inverse @ (design.T @ (ratio - 1) - ridge @ weights)
    ratio = squares * np.exp(-design @ weights)
    weights[0] += np.log(max(np.quantile(ratio, _COVERAGE) / 1.96**2, 0.05 * ratio.mean()))
    return (*weights.tolist(), 1.0)


def _unknown_variance(model: FieldModel, times: np.ndarray, present: np.ndarray) -> np.ndarray:
    """For each step, the variance of a cell's anomaly that the `present` steps leave open."""
    assert model.residual is not None
    shapes = model.residual.weights.sum(axis=1) + model.dynamics.sum(axis=1) / model.baseline.age.size
    variance = np.empty(len(times))
    for window, own in windows(len(times), 1):
        kernel, given = np.tensordot(shapes, correlations(times[window]), 1), present[window]
        cross = kernel[given]
        solved = np.linalg.solve(cross[:, given] + 1e-6 * shapes.sum() * np.eye(len(cross)), cross)
        left = shapes.sum() - (cross * solved).sum(axis=0)
        variance[own] = left[own.start - window.start : own.stop - window.start]
    return variance.clip(0)

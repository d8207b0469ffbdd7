"""The regression under forecasts and ensembles: each series' own, and ALTO on what that leaves.

ALTO works on the leading spatial patterns: it maps the inputs' amplitudes in them to those of the
residual. So its state does not grow with the number of cells.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmast.algebra.alto.regression import Exact, Rule, Sums, add_sums, ages, start_exact, update_exact
from dmast.algebra.alto.tucker import Ranks
from dmast.algebra.predict.local import Local, Rows, add_local, apply_local, solve_local


@dataclass(frozen=True)
class Design:
    """What validation chose."""

    inputs: int  # how many the series' own regression reads
    pooling: float
    shared: tuple[int, ...] = ()  # the inputs that ALTO reads; none switches it off
    patterns: int = 0
    ranks: Ranks = (0, 0, 0)
    ridge: float = 0.0  # in steps' worth of the predictors' mean square
    smoothing: float = 0.0  # the Laplacian's μ

    @property
    def lags(self) -> int:
        """How many inputs either part reaches."""
        return max([self.inputs, *(index + 1 for index in self.shared)])


@dataclass(frozen=True)
class Patterns:
    """The leading spatial patterns of a sample of the cells."""

    cells: np.ndarray
    basis: np.ndarray  # (sampled cells, patterns)
    smoother: np.ndarray  # H⁻¹, among the patterns


@dataclass(frozen=True)
class Model:
    design: Design
    forgetting: float
    local: Local
    basis: np.ndarray  # (cells, patterns), orthonormal
    mixing: np.ndarray  # (variables, patterns, patterns): basis @ mixing spans ALTO's responses
    alto: Exact | None
    missed: np.ndarray  # each series' weighted sum of squared errors, over the same steps as `local`

    @cached_property
    def coefficients(self) -> np.ndarray:
        return solve_local(self.local, self.design.pooling)

    def amplitudes(self, inputs: list[np.ndarray]) -> np.ndarray:
        """ALTO's predictors."""
        return np.concatenate([inputs[index] @ self.basis for index in self.design.shared], axis=2)

    def predict(self, inputs: list[np.ndarray]) -> np.ndarray:
        predicted = apply_local(self.coefficients, inputs)
        if self.alto is not None:
            predicted += self.alto.weights.apply(self.amplitudes(inputs)) @ self.mixing.mT @ self.basis.T
        return predicted

    def variance(self, missed: np.ndarray) -> np.ndarray:
        """Each series' mean of a sum of squares, with one more step of what is typical to steady it.

        The more the series of a variable differ beyond chance, the more that step is the series' own.
        """
        count = self.local.count
        own = missed / np.maximum(count, 1e-12)
        varying = own > 1e-16 * own.max(axis=1, keepdims=True)
        share = count * varying / np.maximum((count * varying).sum(axis=1, keepdims=True), 1e-12)
        logs, chance = np.log(np.where(varying, own, 1)), 2 / np.maximum(count, 1e-12)
        typical = (share * logs).sum(axis=1, keepdims=True)
        spread = np.maximum((share * (np.square(logs - typical) - chance)).sum(axis=1, keepdims=True), 0)
        step = np.exp(typical + varying * spread / (spread + chance) * (logs - typical))
        return (missed + step * varying.any(axis=1, keepdims=True)) / (count + 1)


def whitener(basis: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Triangular matrices that make the patterns orthonormal over what is observed of each variable."""
    share = count / np.maximum(count.mean(axis=1, keepdims=True), 1e-12)
    overlap = np.array([(basis.T * own) @ basis for own in share])
    return np.linalg.inv(np.linalg.cholesky(0.95 * overlap + 0.05 * np.eye(basis.shape[1]))).mT


def shared_problem(
    amplitudes: np.ndarray, rows: Rows, coefficients: np.ndarray, basis: np.ndarray, mixing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """ALTO's predictors and responses, weighted by each step's observed share.

    Only observed residuals count, scaled up by that share, so that gaps add noise but no bias.
    """
    residual = (rows.target - apply_local(coefficients, rows.inputs)) * rows.weight
    root = np.sqrt(rows.weight.mean(axis=2, keepdims=True))
    return amplitudes * root, residual @ basis @ mixing / np.maximum(root, 1e-6)


def ridge_unit(sums: Sums) -> float:
    return float(np.diagonal(sums.gram, axis1=1, axis2=2).mean()) / sums.steps


def fit_model(
    passes: Callable[[], Iterable[Rows]], design: Design, sample: Patterns, forgetting: float = 1.0
) -> Model:
    """Fit in up to three passes over the rows, holding one slab of them at a time."""
    local, loadings = None, np.zeros((1, design.patterns))
    for rows in passes():
        local = add_local(local, rows.first(design.inputs), forgetting)
        # One power step spreads the sample's patterns over all cells.
        amplitudes = rows.target[..., sample.cells] @ sample.basis
        loadings = loadings + np.tensordot(rows.target, amplitudes, ([0, 1], [0, 1]))
    assert local is not None
    basis, triangle = np.linalg.qr(loadings)
    del loadings
    basis *= np.where(np.diagonal(triangle) < 0, -1, 1)
    mixing = whitener(basis, local.count) @ sample.smoother
    model = Model(design, forgetting, local, basis, mixing, None, local.squares)
    if not design.shared:
        return replace(model, missed=local.missed(model.coefficients))

    sums = None
    for rows in passes():
        sums = add_sums(sums, *_problem(model, rows), forgetting)
    assert sums is not None
    rule = Rule(design.ranks, design.ridge * ridge_unit(sums), forgetting)
    model = replace(model, alto=start_exact(sums, rule))
    missed = np.zeros(local.squares.shape)
    for rows in passes():
        missed = _add_missed(missed, model, rows)
    return replace(model, missed=missed)


def update_model(model: Model, rows: Rows) -> Model:
    """Take in new steps. The patterns stay as they are."""
    model = replace(model, local=add_local(model.local, rows.first(model.design.inputs), model.forgetting))
    alto = model.alto
    if alto is not None:
        alto = update_exact(
            alto, *_problem(model, rows), Rule(model.design.ranks, alto.ridge, model.forgetting)
        )
    model = replace(model, alto=alto)
    return replace(model, missed=_add_missed(model.missed, model, rows))


def _problem(model: Model, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return shared_problem(model.amplitudes(rows.inputs), rows, model.coefficients, model.basis, model.mixing)


def _add_missed(missed: np.ndarray, model: Model, rows: Rows) -> np.ndarray:
    steps = rows.target.shape[1]
    squares = np.square(rows.target - model.predict(rows.inputs)) * rows.weight
    return model.forgetting**steps * missed + ages(steps, model.forgetting) @ squares

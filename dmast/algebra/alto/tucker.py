"""The coefficient tensor W in Tucker form, and the two ways to bring a solution to low rank.

W has one matrix for each variable: its shape is (variables, responses, predictors).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

Ranks = tuple[int, int, int]  # variables, responses, predictors

RANDOM_COLUMNS = 2  # the paper's K


@dataclass(frozen=True)
class Tucker:
    """W = core ×₁ variables ×₂ responses ×₃ predictors, where each basis has orthonormal columns."""

    core: np.ndarray
    variables: np.ndarray
    responses: np.ndarray
    predictors: np.ndarray

    def slices(self) -> np.ndarray:
        """The core with its first mode multiplied out: one small matrix for each variable."""
        return _mix(self.variables, self.core)

    def dense(self) -> np.ndarray:
        return self.responses @ self.slices() @ self.predictors.T

    def apply(self, predictors: np.ndarray) -> np.ndarray:
        """(variables, steps, predictors) to (variables, steps, responses), without forming W."""
        return predictors @ self.predictors @ self.slices().mT @ self.responses.T


def truncate(tensor: np.ndarray, ranks: Ranks) -> Tucker:
    """Tensor sequential mapping: cut each unfolding to its rank in turn (a sequentially truncated HOSVD)."""
    variables = _leading(tensor.reshape(len(tensor), -1), ranks[0])
    tensor = _mix(variables.T, tensor)
    responses = _leading(tensor.transpose(1, 0, 2).reshape(tensor.shape[1], -1), ranks[1])
    tensor = responses.T @ tensor
    predictors = _leading(tensor.reshape(-1, tensor.shape[2]).T, ranks[2])
    return Tucker(tensor @ predictors, variables, responses, predictors)


def project(
    left: np.ndarray, right: np.ndarray, last: Tucker, ranks: Ranks, rng: np.random.Generator
) -> Tucker:
    """ALTO's step 2: bring W = left @ right to low rank inside slightly wider bases than the last ones.

    The paper widens each basis by Gaussian columns alone, and takes hundreds of updates to find a
    subspace that has moved. Here the two large bases also gain one power step, so a few are enough.
    The variables' mode is short, and is cut directly. W itself is never formed.
    """
    slices = last.slices()
    toward_responses = (left @ (right @ last.predictors) @ slices.mT).sum(axis=0)
    toward_predictors = (slices.mT @ (last.responses.T @ left) @ right).sum(axis=0).T
    responses = _widen(last.responses, toward_responses, rng)
    predictors = _widen(last.predictors, toward_predictors, rng)
    small = truncate((responses.T @ left) @ (right @ predictors), ranks)
    return Tucker(small.core, small.variables, responses @ small.responses, predictors @ small.predictors)


def _mix(matrix: np.ndarray, tensor: np.ndarray) -> np.ndarray:
    return (matrix @ tensor.reshape(len(tensor), -1)).reshape(-1, *tensor.shape[1:])


def _widen(basis: np.ndarray, toward: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size, rank = basis.shape
    if 2 * rank + RANDOM_COLUMNS >= size:
        return np.eye(size)
    columns = np.hstack([basis, toward, rng.standard_normal((size, RANDOM_COLUMNS))])
    packed, reflectors = lapack.dgeqrf(columns)[:2]  # np.linalg.qr spends longer on its checks than this
    return lapack.dorgqr(packed, reflectors)[0]


def _leading(unfolding: np.ndarray, rank: int) -> np.ndarray:
    """The leading left singular vectors, from the Gram of the shorter side."""
    rows, columns = unfolding.shape
    if rank >= rows:
        return np.eye(rows)
    if rows <= columns:
        return np.linalg.eigh(unfolding @ unfolding.T)[1][:, : -rank - 1 : -1]
    return np.linalg.qr(unfolding @ _leading(unfolding.T, rank))[0]

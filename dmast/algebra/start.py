"""First factors, and new components for factors that have room, both taken from the data."""

import numpy as np

from dmast.algebra.kernel import Factors
from dmast.algebra.theta import Theta, gather, residual_sums


def from_data(
    theta: Theta, rank: int, mean: float | None, rng: np.random.Generator, rounds: int = 2
) -> list[np.ndarray]:
    """Factors for a tensor with no history, fitted with its gaps at `mean` (None: it has no gaps)."""
    level = None if mean is None else constant(theta.shape, mean)
    factors, longest = power_iteration(theta, rank, level, rng, rounds, offset=mean or 0.0)
    gram = np.prod([f.T @ f for mode, f in enumerate(factors) if mode != longest], axis=0)
    factors[longest] = factors[longest] @ np.linalg.pinv(gram, rtol=1e-3, hermitian=True)
    return factors


def power_iteration(
    theta: Theta, rank: int, model: Factors | None, rng: np.random.Generator, rounds: int, offset: float = 0.0
) -> tuple[list[np.ndarray], int]:
    """The leading components of `offset` plus Θ's residual from `model`, in `rounds` × N + 1 passes.

    Returns factors and the longest mode, whose factor is the MTTKRP with the others. Those are kept
    orthonormal, so that two columns do not settle on one component. In two modes this is a randomised
    range finder.
    """
    order = len(theta.shape)
    longest = int(np.argmax(theta.shape))
    factors = [
        np.zeros((size, rank)) if mode == longest else _orthogonal(rng.standard_normal((size, rank)))
        for mode, size in enumerate(theta.shape)
    ]

    def contracted(mode: int) -> np.ndarray:
        product = gather(theta.total(residual_sums, factors, [mode], model), mode, factors[mode].shape)
        if offset:
            product += offset * np.prod([factors[k].sum(axis=0) for k in range(order) if k != mode], axis=0)
        return product

    for _ in range(rounds):
        factors[longest] = _unit_columns(contracted(longest))
        for mode in range(order):
            if mode != longest:
                factors[mode] = _orthogonal(contracted(mode))
    factors[longest] = contracted(longest)
    return factors, longest


def constant(shape: tuple[int, ...], value: float) -> list[np.ndarray]:
    """Factors of rank 1 for a tensor that is `value` everywhere."""
    factors = [np.full((size, 1), abs(value) ** (1 / len(shape))) for size in shape]
    factors[0] *= np.sign(value)
    return factors


def extended(factors: Factors, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Give each factor new rows up to `shape`, at the mean of its old rows."""
    return [
        np.concatenate([factor, np.tile(factor.mean(axis=0), (size - len(factor), 1))])
        for factor, size in zip(factors, shape, strict=True)
    ]


def balanced(factors: Factors, negligible: float = 0.0) -> list[np.ndarray]:
    """The same model with each component's columns of equal length; zero if its norm is `negligible`."""
    lengths = [column_lengths(factor) for factor in factors]
    norms = np.prod(lengths, axis=0)
    alive = norms > negligible
    even = np.where(alive, norms ** (1 / len(factors)), 0)
    return [f * (even / np.where(alive, length, 1)) for f, length in zip(factors, lengths, strict=True)]


def column_lengths(matrix: np.ndarray) -> np.ndarray:
    """The Euclidean norm of each column."""
    return np.sqrt(np.einsum("ir,ir->r", matrix, matrix))


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    lengths = column_lengths(matrix)
    return matrix / np.where(lengths > 0, lengths, 1)


def _orthogonal(matrix: np.ndarray) -> np.ndarray:
    """Orthonormal columns, as many as there are rows. Any further ones only get unit length."""
    return np.hstack([np.linalg.qr(matrix).Q, _unit_columns(matrix[:, len(matrix) :])])

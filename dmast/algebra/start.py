"""First factors, taken from the data."""

import numpy as np

from dmast.algebra.kernel import Factors
from dmast.algebra.theta import Theta, gather, residual_sums


def from_data(
    theta: Theta, rank: int, mean: float | None, rng: np.random.Generator, rounds: int = 2
) -> list[np.ndarray]:
    """Factors for a tensor with no history, by power iteration with its gaps at `mean` (None: no gaps).

    Columns are kept orthogonal, so that two of them do not settle on the same component. For two modes
    this is a randomised range finder. It costs `rounds` × N + 1 contractions.
    """
    order = len(theta.shape)
    longest = int(np.argmax(theta.shape))
    factors = [
        np.zeros((size, rank)) if mode == longest else _orthogonal(rng.standard_normal((size, rank)))
        for mode, size in enumerate(theta.shape)
    ]
    level = None if mean is None else constant(theta.shape, mean)

    def contracted(mode: int) -> np.ndarray:
        product = gather(theta.total(residual_sums, factors, [mode], level), mode, factors[mode].shape)
        if mean:
            product += mean * np.prod([factors[k].sum(axis=0) for k in range(order) if k != mode], axis=0)
        return product

    for _ in range(rounds):
        factors[longest] = _unit_columns(contracted(longest))
        for mode in range(order):
            if mode != longest:
                factors[mode] = _orthogonal(contracted(mode))
    gram = np.prod([factors[k].T @ factors[k] for k in range(order) if k != longest], axis=0)
    factors[longest] = contracted(longest) @ np.linalg.pinv(gram, rtol=1e-3, hermitian=True)
    return factors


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


def balanced(factors: Factors) -> list[np.ndarray]:
    """The same model with each component's columns of equal length. Vanishing components become zero."""
    lengths = [np.sqrt(np.einsum("ir,ir->r", factor, factor)) for factor in factors]
    weights = np.prod(lengths, axis=0)
    alive = weights > 1e-9 * weights.max()
    even = np.where(alive, weights ** (1 / len(factors)), 0)
    return [f * (even / np.where(alive, length, 1)) for f, length in zip(factors, lengths, strict=True)]


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ir,ir->r", matrix, matrix))
    return matrix / np.where(lengths > 0, lengths, 1)


def _orthogonal(matrix: np.ndarray) -> np.ndarray:
    """Orthonormal columns, as many as there are rows. Any further ones only get unit length."""
    return np.hstack([np.linalg.qr(matrix)[0], _unit_columns(matrix[:, len(matrix) :])])

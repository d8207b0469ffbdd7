"""First factors, and new components for factors that have room, both taken from the data."""

import numpy as np

from dmast.algebra.history import Anchor
from dmast.algebra.kernel import Factors
from dmast.algebra.theta import Theta, gather, residual_sums


def from_data(
    theta: Theta, rank: int, mean: float | None, rng: np.random.Generator, rounds: int = 3
) -> list[np.ndarray]:
    """Factors for a tensor with no history, fitted with its gaps at `mean` (None: it has no gaps)."""
    level = None if mean is None else constant(theta.shape, mean)
    return leading_components(theta, rank, level, rng, rounds, offset=mean or 0.0)


def leading_components(
    theta: Theta, rank: int, model: Factors | None, rng: np.random.Generator, rounds: int, offset: float = 0.0
) -> list[np.ndarray]:
    """Factors of `offset` plus Θ's residual from `model`, by power iteration in `rounds` × N + 1 passes.

    All but the longest mode are kept orthonormal, so that two columns do not settle on one component.
    The longest is their least-squares partner. In two modes this is a randomised range finder.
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
    gram = np.prod([f.T @ f for mode, f in enumerate(factors) if mode != longest], axis=0)
    factors[longest] = contracted(longest) @ np.linalg.pinv(gram, rtol=1e-3, hermitian=True)
    return factors


def constant(shape: tuple[int, ...], value: float) -> list[np.ndarray]:
    """Factors of rank 1 for a tensor that is `value` everywhere."""
    factors = [np.full((size, 1), abs(value) ** (1 / len(shape))) for size in shape]
    factors[0] *= np.sign(value)
    return factors


def extended(factors: Factors, shape: tuple[int, ...], history: Anchor | None = None) -> list[np.ndarray]:
    """Give each factor new rows up to `shape`, at the mean of its rows in the last box of `history`.

    Earlier rungs of a ladder would not do: nothing bounds their model outside their own extent.
    """
    firsts = [0] * len(shape) if history is None else history.starts[-1]
    return [
        np.concatenate([factor, np.tile(factor[first:].mean(axis=0), (size - len(factor), 1))])
        for factor, first, size in zip(factors, firsts, shape, strict=True)
    ]


def balanced(factors: Factors) -> list[np.ndarray]:
    """The same model with each component's columns of equal length, and without components that are zero."""
    norms = component_norms(factors)
    if not norms.any():
        return [np.zeros((len(factor), 1)) for factor in factors]
    used = [factor.compress(norms > 0, axis=1) for factor in factors]
    return [factor * (norms[norms > 0] ** (1 / len(used)) / column_lengths(factor)) for factor in used]


def pruned(factors: Factors, negligible: float) -> list[np.ndarray]:
    """Drop each component that the others can stand in for, changing the model by a `negligible` norm.

    That removes duplicates, and not only components that are small. One component always stays.
    """
    factors = balanced(factors)
    while factors[0].shape[1] > 1:
        changes = _removal_costs(factors)
        if changes.min() > negligible:
            break
        factors = _without(factors, changes)
    return factors


def without_near_duplicate(factors: Factors) -> list[np.ndarray] | None:
    """Drop the component that the others come closest to, if they make up nine tenths of it."""
    factors = balanced(factors)
    if factors[0].shape[1] == 1:
        return None
    shares = _removal_costs(factors) / component_norms(factors)
    return _without(factors, shares) if shares.min() < 0.1 else None


def _removal_costs(factors: Factors) -> np.ndarray:
    """For each mode and component, the model's change if least squares in that mode make up for its loss."""
    return component_norms(factors) / np.sqrt(np.abs(np.einsum("nrr->nr", _inverse_cosines(factors))))


def _without(factors: list[np.ndarray], costs: np.ndarray) -> list[np.ndarray]:
    """Balanced factors less the component that is cheapest to remove."""
    mode, at = divmod(int(costs.argmin()), costs.shape[1])
    inverse, lengths = _inverse_cosines(factors)[mode], column_lengths(factors[0])
    shares = inverse[at] / inverse[at, at] * (lengths[at] / lengths) ** (len(factors) - 1)
    moved = [f - np.outer(f[:, at], shares) if k == mode else f for k, f in enumerate(factors)]
    return balanced([np.delete(factor, at, axis=1) for factor in moved])


def _inverse_cosines(factors: Factors) -> np.ndarray:
    """For each mode, the inverse Gram of the other modes' Khatri-Rao product with unit columns."""
    cosines = [unit.T @ unit for unit in map(_unit_columns, factors)]
    others = np.array([np.prod(cosines[:k] + cosines[k + 1 :], axis=0) for k in range(len(factors))])
    return np.linalg.inv(others + 1e-14 * len(others[0]) * np.eye(len(others[0])))


def component_norms(factors: Factors) -> np.ndarray:
    """The Frobenius norm of each rank-1 component."""
    return np.prod([column_lengths(factor) for factor in factors], axis=0)


def column_lengths(matrix: np.ndarray) -> np.ndarray:
    """The Euclidean norm of each column."""
    return np.sqrt(np.einsum("ir,ir->r", matrix, matrix))


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    lengths = column_lengths(matrix)
    return matrix / np.where(lengths > 0, lengths, 1)


def _orthogonal(matrix: np.ndarray) -> np.ndarray:
    """Orthonormal columns, as many as there are rows. Any further ones only get unit length."""
    return np.hstack([np.linalg.qr(matrix).Q, _unit_columns(matrix[:, len(matrix) :])])

"""Each series' own small regression on its inputs, drawn towards the one that all series would share."""

from dataclasses import dataclass

import numpy as np

from dmast.algebra.alto.regression import ages

_RIDGE = 1e-9  # relative: it only keeps inputs that are zero or the same from being singular


@dataclass(frozen=True)
class Rows:
    """Some steps of anomalies, each variable over its pooled deviation, with no NaN."""

    inputs: list[np.ndarray]  # each shaped like the target
    target: np.ndarray
    weight: np.ndarray  # broadcasts to the target: 1 for a real observation, 0 for none

    def __getitem__(self, steps: slice | np.ndarray) -> "Rows":
        return Rows([each[:, steps] for each in self.inputs], self.target[:, steps], self.weight[:, steps])

    def first(self, inputs: int) -> "Rows":
        return Rows(self.inputs[:inputs], self.target, self.weight)


@dataclass(frozen=True)
class Local:
    """Weighted sums over the steps, for each (variable, cell)."""

    gram: np.ndarray  # (variables, cells, inputs, inputs)
    cross: np.ndarray  # (variables, cells, inputs)
    squares: np.ndarray
    count: np.ndarray

    def first(self, inputs: int) -> "Local":
        return Local(self.gram[..., :inputs, :inputs], self.cross[..., :inputs], self.squares, self.count)

    def missed(self, coefficients: np.ndarray) -> np.ndarray:
        """Each series' sum of squared errors under these coefficients."""
        fitted = np.einsum("mpij,mpj->mpi", self.gram, coefficients)
        return np.maximum(self.squares + ((fitted - 2 * self.cross) * coefficients).sum(axis=-1), 0)


def add_local(sums: Local | None, rows: Rows, forgetting: float = 1.0) -> Local:
    variables, steps, cells = rows.target.shape
    weight = rows.weight * ages(steps, forgetting)[:, None]
    columns = [*rows.inputs, rows.target]
    moments = np.empty((variables, cells, len(columns), len(columns)))
    for i, column in enumerate(columns):
        weighted = column * weight
        for j in range(i + 1):
            moments[..., i, j] = moments[..., j, i] = np.einsum("mtp,mtp->mp", weighted, columns[j])
    count = np.broadcast_to(weight.sum(axis=1), (variables, cells))
    parts = moments[..., :-1, :-1], moments[..., :-1, -1], moments[..., -1, -1], count
    if sums is None:
        return Local(*parts)
    kept, earlier = forgetting**steps, (sums.gram, sums.cross, sums.squares, sums.count)
    return Local(*(new + kept * old for new, old in zip(parts, earlier, strict=True)))


def solve_local(sums: Local, pooling: float) -> np.ndarray:
    """Coefficients (variables, cells, inputs), as if each series had `pooling` more steps of a typical one.

    Those steps are scaled to the series' own variance, so that quiet series keep their say. For the same
    reason, what is typical does not follow a few series that are far larger than the rest, or have a spike.
    """
    # A burst in the newest step is in the target's squares before it is among the inputs.
    power = np.maximum(np.trace(sums.gram, axis1=2, axis2=3), sums.gram.shape[2] * sums.squares)
    own = power / np.maximum(sums.count, 1e-12)
    loud = 10 * np.median(own, axis=1, keepdims=True) + 1e-6 * own.mean(axis=1, keepdims=True) + 1e-30
    say = loud / np.maximum(own, loud) / np.maximum(sums.count.sum(axis=1, keepdims=True), 1e-12)
    gram, cross = np.einsum("mp,mpij->mij", say, sums.gram), np.einsum("mp,mpi->mi", say, sums.cross)
    typical = np.trace(gram, axis1=1, axis2=2)[:, None] + 1e-30
    size = (power / typical + 1e-3) / (sums.count + 1e-3)
    prior = pooling * size
    system = sums.gram + prior[..., None, None] * gram[:, None]
    diagonal = np.arange(gram.shape[1])
    system[..., diagonal, diagonal] += (_RIDGE * (sums.count * size + prior) * typical + 1e-30)[..., None]
    return np.linalg.solve(system, (sums.cross + prior[..., None] * cross[:, None])[..., None])[..., 0]


def apply_local(coefficients: np.ndarray, inputs: list[np.ndarray]) -> np.ndarray:
    total = np.zeros(inputs[0].shape)
    for column, each in zip(np.moveaxis(coefficients, 2, 0), inputs, strict=False):
        total += np.ascontiguousarray(column)[:, None] * each
    return total

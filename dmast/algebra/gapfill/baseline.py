"""Each cell's mean, cycles and scale, by recursive least squares on refilled steps."""

from dataclasses import dataclass

import numpy as np

from dmast.algebra.gapfill.space import Space
from dmast.algebra.gapfill.terms import Record

_HARMONICS = 2
_RIDGE = 2.0  # on the harmonics, in steps
_PRIOR_STEPS = 3.0  # how far a cell's variance is drawn to its layer's


def supported_periods(record: Record) -> tuple[float, ...]:
    """The yearly and daily harmonics that the record both resolves and repeats."""
    if record.year is None:
        return ()
    periods = [
        cycle / order
        for cycle in (record.year, 1.0)
        for order in range(1, _HARMONICS + 1)
        if record.span + record.spacing >= 1.95 * cycle and cycle / order >= 3.5 * record.spacing
    ]
    return tuple(periods[: record.steps // 12])


def harmonics(days: np.ndarray, periods: tuple[float, ...]) -> np.ndarray:
    """(steps, terms): a constant, then cosines and sines."""
    angles = 2 * np.pi * days[:, None] / np.array(periods)
    return np.column_stack([np.ones(len(days)), np.cos(angles), np.sin(angles)]).astype(np.float32)


@dataclass(frozen=True)
class Baseline:
    """Maps are (layers, cells). Sums fade with the forgetting."""

    gram: np.ndarray  # (terms, terms)
    coefficients: np.ndarray  # a map for each term
    age: np.ndarray  # steps since the cell was first observed; 0 if it never was
    count: np.ndarray  # observations
    squares: np.ndarray  # of their anomalies

    @classmethod
    def empty(cls, terms: int, layers: int, cells: int) -> "Baseline":
        zeros = np.zeros((layers, cells), np.float32)
        return cls(
            np.zeros((terms, terms)), np.zeros((terms, layers, cells), np.float32), zeros, zeros, zeros
        )

    @property
    def steps(self) -> float:
        return float(self.gram[0, 0])

    def at(self, terms: np.ndarray) -> np.ndarray:
        """The baseline at steps with these harmonics; it broadcasts to (steps, layers, cells)."""
        return self.coefficients if terms.shape[1] == 1 else np.tensordot(terms, self.coefficients, 1)

    def scale(self, space: Space) -> np.ndarray:
        squares, count = space.pool(np.stack([self.squares, self.count]))
        typical = self.squares.sum(axis=1, keepdims=True) / self.count.sum(axis=1, keepdims=True).clip(1e-30)
        # A well observed cell that is far quieter than the rest, such as a brook among rivers, stays so.
        sure = (count >= 20) & (squares > 0)
        typical = np.where(sure, np.minimum(typical, 25 * squares / count.clip(1)), typical)
        return np.sqrt((squares + _PRIOR_STEPS * typical) / (count + _PRIOR_STEPS) + 1e-12)

    def leverage(self, terms: np.ndarray) -> float:
        """How much of the baseline's mean over these steps rests on as many steps: from 0 to 1."""
        total = terms.sum(axis=0, dtype=float)
        return min(1.0, float(total @ np.linalg.solve(_steadied(self.gram), total)) / len(terms))

    def welcome(self, anomaly: np.ndarray, known: np.ndarray, space: Space) -> "Baseline":
        """Give a first mean to cells that had no observation, from anomalies that are 0 where not `known`."""
        count, settled = known.sum(axis=0), self.age > 0
        new = (count > 0) & ~settled
        if not new.any():
            return self
        # A two-way fit, so that a cell seen only on warm days does not get a warm mean.
        sizes = known.sum(axis=2, keepdims=True) + 1
        shift = anomaly.sum(axis=0) / count.clip(1) * new
        for _ in range(2):
            level = (anomaly.sum(axis=2, keepdims=True) - (known * shift).sum(axis=2, keepdims=True)) / sizes
            shift = (anomaly.sum(axis=0) - (known * level).sum(axis=0)) / count.clip(1) * new
        coefficients = self.coefficients.copy()
        coefficients[0] = space.spread(coefficients[0] + shift, new | settled)
        return Baseline(self.gram, coefficients, self.age, self.count, self.squares)

    def add(self, kept: float, filled: np.ndarray, known: np.ndarray, terms: np.ndarray) -> "Baseline":
        """Fold in refilled steps. `known` is 1 at their observations, and the old steps count `kept` each."""
        anomaly = filled - self.at(terms)
        gram = kept * self.gram + terms.T.astype(float) @ terms
        sums = np.tensordot(terms.T, anomaly, 1)
        change = np.tensordot(np.linalg.inv(_steadied(gram)).astype(np.float32), sums, 1)
        count = kept * self.count + known.sum(axis=0)
        seen = (count > 0) | (self.age > 0)
        # A cell that joined late has fewer old steps to hold its mean in place.
        change[0] += sums[0] * seen * (1 / (kept * self.age + len(terms)) - 1 / float(gram[0, 0]))
        anomaly -= change if terms.shape[1] == 1 else np.tensordot(terms, change, 1)
        anomaly *= known
        squares = kept * self.squares + np.einsum("tlc,tlc->lc", anomaly, anomaly)
        age = np.where(seen, kept * self.age + len(terms), 0)
        return Baseline(gram, self.coefficients + change, age, count, squares)


def _steadied(gram: np.ndarray) -> np.ndarray:
    return gram + np.diag([1e-9] + [_RIDGE] * (len(gram) - 1))

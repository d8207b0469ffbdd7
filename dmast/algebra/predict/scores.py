"""What rolling validation measures: the errors of dmast and two baselines, and how honest its own are."""

from dataclasses import dataclass

import numpy as np

from dmast.algebra.predict.cycles import LEAST_POWER

_WILDEST = 100.0  # a squared error counts as at most this many variances
_INFLATIONS = (0.25, 25.0)
_LEAST_SEASON = 0.25
_FEWEST_STEPS = 18  # that show a season


@dataclass(frozen=True)
class Scores:
    squared: np.ndarray  # (3, variables, leads): mean squared errors, dmast's first; NaN if unscored
    inflation: np.ndarray  # (variables, leads): dmast's over what its model expected
    season: np.ndarray  # (variables, 2): the yearly cosine and sine of that ratio, over its mean
    year: float

    @classmethod
    def none(cls, variables: int, leads: int) -> "Scores":
        shape = (variables, leads)
        return cls(np.full((3, *shape), np.nan), np.ones(shape), np.zeros((variables, 2)), 1.0)

    def seasonal(self, days: np.ndarray) -> np.ndarray:
        """(variables, steps, 1): the factor on the variance for the time of year."""
        return np.maximum(1 + self.season @ _harmonic(days, self.year).T, _LEAST_SEASON)[..., None]


def surprise(miss: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Squared errors over their stated variances, bounded so that one wild value cannot widen all errors."""
    return np.minimum(np.square(miss) / (variance + np.finfo(np.float32).tiny), _WILDEST)


class Tally:
    """Sums over the folds."""

    def __init__(self, variables: int, leads: int) -> None:
        self._totals = np.zeros((6, variables, leads))
        self._steps: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(
        self, lead: int, days: np.ndarray, weight: np.ndarray, misses: list[np.ndarray], variance: np.ndarray
    ) -> None:
        """`misses` are dmast's and the baselines', each (variables, steps, cells)."""
        weight = np.broadcast_to(weight, misses[0].shape)
        parts = [*map(np.square, misses), variance, surprise(misses[0], variance), 1]
        sums = np.array([(weight * part).sum(axis=2, where=weight > 0) for part in parts])
        self._totals[:, :, lead] += sums.sum(axis=2)
        if lead == 0:
            self._steps.append((days, sums[4], sums[5]))

    def scores(self, year: float | None) -> Scores:
        missed, (expected, surprises, count) = self._totals[0], self._totals[3:]
        sound = expected > 0
        # The first is led by the largest series, and the second by those that had been flat so far.
        ratios = [
            np.divide(a, b, out=np.ones(a.shape), where=sound)
            for a, b in ((missed, expected), (surprises, count))
        ]
        inflation = np.clip(np.minimum(*ratios), *_INFLATIONS)
        for lead in range(1, count.shape[1]):
            inflation[:, lead] = np.where(sound[:, lead], inflation[:, lead], inflation[:, lead - 1])
        days, sums, weights = (np.concatenate(part, axis=-1) for part in zip(*self._steps, strict=True))
        season = np.array([_season(days, *own, year) for own in zip(sums, weights, strict=True)])
        return Scores(self._totals[:3] / np.where(count > 0, count, np.nan), inflation, season, year or 1.0)


def _harmonic(days: np.ndarray, year: float) -> np.ndarray:
    return np.stack([wave(2 * np.pi * days / year) for wave in (np.cos, np.sin)], axis=1)


def _season(days: np.ndarray, sums: np.ndarray, weights: np.ndarray, year: float | None) -> np.ndarray:
    """One variable's yearly harmonic of surprise, shrunk by as much as chance would give."""
    days, sums, weights = (each[weights > 0] for each in (days, sums, weights))
    if not (year and len(days) >= _FEWEST_STEPS and sums.any()):
        return np.zeros(2)
    root = np.sqrt(weights / weights.sum())
    design = np.column_stack([np.ones(len(days)), _harmonic(days, year)]) * root[:, None]
    if np.linalg.eigvalsh(design.T @ design)[0] < LEAST_POWER:  # the steps do not go round the year
        return np.zeros(2)
    target = sums / weights / (sums.sum() / weights.sum()) * root
    inverse = np.linalg.pinv(design)
    fitted = inverse @ target
    chance = (np.square(inverse[1:]) @ np.square(target - design @ fitted)).sum()
    # Twice, because neighbouring steps are not independent.
    return fitted[1:] * max(1 - 2 * chance / (np.square(fitted[1:]).sum() + 1e-30), 0)

"""Each series' mean, trend and yearly and daily harmonics, by least squares on running sums."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmast.algebra.alto.regression import ages

MEAN, TREND, YEARLY, DAILY = range(4)
_MOST_HARMONICS = 5
LEAST_POWER = 0.1  # of any mix of the terms; a harmonic that the steps resolve well has 0.5
_STEPS_PER_TERM = 4


@dataclass(frozen=True)
class Terms:
    """The functions of time that cycles are made of."""

    kinds: np.ndarray  # MEAN, TREND, YEARLY or DAILY
    orders: np.ndarray  # which harmonic; 1 for the trend and 0 for the mean
    used: np.ndarray  # bool (variables, terms)
    year: float
    middle: float  # the trend is 0 here,
    reach: float  # and ±1 this many days away

    def design(self, days: np.ndarray) -> np.ndarray:
        """(steps, terms). Harmonics come in pairs: the cosine, then the sine."""
        harmonic = self.kinds >= YEARLY
        turns = days[:, None] * self.orders / np.where(self.kinds == YEARLY, self.year, 1.0)
        design = np.where(harmonic, np.cos(2 * np.pi * (turns - (np.cumsum(harmonic) + 1) % 2 / 4)), 1.0)
        design[:, self.kinds == TREND] = (days[:, None] - self.middle) / self.reach
        return design

    def describe(self, variables: slice) -> list[str]:
        kinds = self.kinds[self.used[variables].any(axis=0)]
        return [name for kind, name in enumerate(("", "trend", "yearly", "daily")) if name and kind in kinds]


def possible_terms(days: np.ndarray, year: float | None, variables: int, most: int) -> Terms:
    """Up to `most` terms that these steps can tell apart, lowest harmonics first. Only the mean is used."""

    def terms_of(pairs: list[tuple[int, int]]) -> Terms:
        kinds, orders = np.array(pairs).T
        used = np.tile(kinds == MEAN, (variables, 1))
        return Terms(kinds, orders, used, year or 1.0, float(days.mean()), float(np.ptp(days)) / 2 or 1.0)

    spacing = np.median(np.diff(days)) if len(days) > 1 else np.inf
    offers = [
        [(kind, order)] * 2
        for order in range(1, _MOST_HARMONICS + 1)
        for kind, period in ([(YEARLY, year), (DAILY, 1.0)] if year else [])
        if period / order > 2 * spacing
    ]
    pairs = [(MEAN, 0)]
    for offer in [*offers, [(TREND, 1)]]:
        design = terms_of(pairs + offer).design(days)
        fits = design.shape[1] <= min(most, len(days) // _STEPS_PER_TERM)
        if fits and np.linalg.eigvalsh(design.T @ design)[0] >= LEAST_POWER * len(days):
            pairs += offer
    return terms_of(pairs)


@dataclass(frozen=True)
class Cycles:
    """The sums of the regression on the terms. All series share one Gram until a gap arrives."""

    terms: Terms
    gram: np.ndarray  # (1, 1, terms, terms) or (variables, cells, terms, terms)
    sums: np.ndarray  # (variables, cells, terms)

    @cached_property
    def coefficients(self) -> np.ndarray:
        used, size = self.terms.used[:, None], len(self.terms.kinds)
        # The penalty keeps a series that was seen in one season only near its mean in the others.
        seen = self.gram[..., :1, 0]
        unseen = self.gram[..., 0, 0].max() - seen
        penalty = np.where(self.terms.kinds == MEAN, 1e-12, 1e-6 + 2 * unseen / (unseen + seen + 1e-12))
        gram = self.gram * used[..., None] * used[..., None, :] + np.eye(size) * penalty[..., None]
        if gram.shape[1] == 1:
            return np.linalg.solve(gram[:, 0], (self.sums * used).mT).mT
        return np.linalg.solve(gram, (self.sums * used)[..., None])[..., 0]

    def at(self, days: np.ndarray) -> np.ndarray:
        return self.terms.design(days) @ self.coefficients.mT


def add_cycles(
    state: Cycles | Terms, values: np.ndarray, days: np.ndarray, forgetting: float = 1.0
) -> Cycles:
    """Take in some steps, in which NaN is a gap. The first call gives the terms in place of a state."""
    terms = state.terms if isinstance(state, Cycles) else state
    design = terms.design(days)
    aged = design * ages(len(days), forgetting)[:, None]
    gaps = np.isnan(values)
    if gaps.any():
        products = (aged[:, :, None] * design[:, None, :]).reshape(len(days), -1)
        gram = ((~gaps).mT @ products).reshape(len(values), -1, design.shape[1], design.shape[1])
        values = np.where(gaps, 0, values)
    else:
        gram = (aged.T @ design)[None, None]
    sums = values.mT @ aged
    if isinstance(state, Cycles):
        kept = forgetting ** len(days)
        gram, sums = gram + kept * state.gram, sums + kept * state.sums
    return Cycles(terms, gram, sums)


def scale_of(anomalies: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(variables, 1, 1): each variable's pooled deviation, kept above its values' rounding errors."""
    known = ~np.isnan(anomalies)
    count = known.sum(axis=(1, 2), keepdims=True).clip(1)
    deviation, size = (
        np.sqrt(np.square(each).sum(axis=(1, 2), keepdims=True, where=known) / count)
        for each in (anomalies, values)
    )
    return np.where(size > 0, np.maximum(deviation, 1e-7 * size), 1.0)

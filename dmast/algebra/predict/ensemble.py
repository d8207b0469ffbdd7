"""Ensembles: the inputs of the regression are the members, each less its own mean and cycles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from dmast.algebra.predict.cycles import Cycles, Terms, add_cycles, possible_terms, scale_of
from dmast.algebra.predict.local import Rows
from dmast.algebra.predict.model import Design, Model, fit_model, update_model
from dmast.algebra.predict.scores import Scores, Tally
from dmast.algebra.predict.selection import (
    Settings,
    choose_local,
    choose_shared,
    choose_terms,
    fit_rows,
    folds_of,
    patterns_for,
    thinned,
)

_INCOMPLETE = 0.1  # the weight of an observation at which some member has a gap


@dataclass(frozen=True)
class Pairs:
    """Some steps of the observations and the members, with NaN at gaps."""

    values: np.ndarray  # (1 + members, variables, steps, cells): the observations come first
    days: np.ndarray


@dataclass(frozen=True)
class Climates:
    """The cycles and the scale of the observations and of each member, over the steps that were observed.

    A member's cycles are fitted on what it does not share with the observations, whose own are then added
    back. So the weather of the steps that a member happens to cover is not taken for its bias.
    """

    cycles: list[Cycles]
    scale: np.ndarray  # (1 + members, variables, 1, 1)
    slope: np.ndarray  # the same shape: of each member's anomalies on the observations'; 0 for those

    def at(self, source: int, days: np.ndarray) -> np.ndarray:
        own = self.cycles[source].at(days)
        return own + self.slope[source] * self.cycles[0].at(days) if source else own

    def adding(self, pairs: Pairs, forgetting: float = 1.0) -> "Climates":
        """A member counts only where there is an observation."""
        cycles = [
            add_cycles(state, values - slope * pairs.values[0], pairs.days, forgetting)
            for state, values, slope in zip(self.cycles, pairs.values, self.slope, strict=True)
        ]
        return replace(self, cycles=cycles)

    def before(self, steps: int, sample: Pairs, terms: Terms) -> "Climates":
        """Those of the sample's first steps alone."""
        blank: list = [terms] * len(self.scale)
        return replace(self, cycles=blank).adding(Pairs(sample.values[:, :, :steps], sample.days[:steps]))

    def seen(self, source: int) -> np.ndarray:
        """(variables or 1, 1, cells or 1): where the source has ever had a value."""
        return self.cycles[source].gram[:, None, :, 0, 0] > 0

    def anomalies(self, source: int, values: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Anomalies with 0 at gaps, and the gaps. A place that the source never covers is no gap."""
        gaps, seen = np.isnan(values), self.seen(source)
        anomalies = (values - self.at(source, days)) / self.scale[source]
        return np.where(gaps | ~seen, 0, anomalies), gaps & seen

    def rows(self, pairs: Pairs) -> Rows:
        """For learning. A member's gap gets a likely value given the observation, and little weight.

        A zero there would teach that the other members must do its part as well as their own.
        """
        anomalies, gaps = zip(
            *(self.anomalies(i, v, pairs.days) for i, v in enumerate(pairs.values)), strict=True
        )
        correlation = np.clip(self.slope * self.scale[0] / self.scale, -1, 1)[..., 0, 0]
        for source in range(1, len(gaps)):
            variable, step, cell = at = np.nonzero(gaps[source] & ~gaps[0])
            noise = _noise(pairs.days[step] + np.pi * cell + np.e * variable + np.sqrt(2) * source)
            tie = correlation[source, variable]
            anomalies[source][at] = tie * anomalies[0][at] + np.sqrt(1 - tie**2) * noise
        weight = ~np.isnan(pairs.values[0]) * np.where(np.any(gaps[1:], axis=0), _INCOMPLETE, 1.0)
        return Rows(list(anomalies[1:]), anomalies[0], weight)


@dataclass(frozen=True)
class Blend:
    """All that is learned."""

    climates: Climates
    model: Model
    scores: Scores  # of dmast, the members' mean with each less its bias, and climatology


def fit_blend(
    passes: Callable[[], Iterable[Pairs]],
    cells: np.ndarray,
    sampled_steps: int,
    year: float | None,
    laplacian: np.ndarray | None,
    settings: Settings,
) -> Blend:
    """Choose on the last `sampled_steps` of the sampled `cells`, then fit on everything."""
    pieces: list[Pairs] = []
    for pairs in passes():
        pieces.append(Pairs(pairs.values[..., cells], pairs.days))
        while sum(len(piece.days) for piece in pieces[1:]) >= sampled_steps:
            del pieces[0]
    values = np.concatenate([piece.values for piece in pieces], axis=2)[:, :, -sampled_steps:]
    sample = Pairs(values, np.concatenate([piece.days for piece in pieces])[-sampled_steps:])
    del pieces, pairs, values
    terms, climates, design = _choose(sample, year, laplacian, settings)
    scores = _validate(sample, terms, climates, design, laplacian).scores(year)
    patterns = replace(patterns_for(design, climates.rows(sample).target, laplacian), cells=cells)
    climates = climates.before(0, Pairs(sample.values[..., :1], sample.days), terms)
    del sample

    for pairs in passes():
        climates = climates.adding(pairs, settings.forgetting)
    model = fit_model(lambda: map(climates.rows, passes()), design, patterns, settings.forgetting)
    return Blend(climates, model, scores)


def update_blend(state: Blend, pairs: Pairs) -> Blend:
    climates = state.climates.adding(pairs, state.model.forgetting)
    return Blend(climates, update_model(state.model, climates.rows(pairs)), state.scores)


def estimate(state: Blend, members: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimate and its error from (members, variables, steps, cells); NaN where no member has a value."""
    climates, model = state.climates, state.model
    anomalies, gaps = map(
        np.array, zip(*(climates.anomalies(i, v, days) for i, v in enumerate(members, 1)), strict=True)
    )
    variance = model.variance(model.missed)[:, None] * state.scores.inflation[:, None]
    variance = (variance + _stand_in(model, anomalies, gaps)) * state.scores.seasonal(days)
    values = climates.at(0, days) + climates.scale[0] * model.predict(list(anomalies))
    known = climates.seen(0) & ~np.isnan(members).all(axis=0)
    return np.where(known, values, np.nan), np.where(known, climates.scale[0] * np.sqrt(variance), np.nan)


def influence(state: Blend) -> np.ndarray:
    """(variables, members, cells): the deviation of what each member adds, as a share of all members' sum."""
    model = state.model
    own = model.coefficients
    power = np.diagonal(model.local.gram, axis1=2, axis2=3)
    variance = own**2 * power
    if model.alto is not None:
        basis, size = model.basis, model.design.patterns
        weights = model.mixing @ model.alto.weights.dense()
        for variable, (place, member) in product(range(len(own)), enumerate(model.design.shared)):
            block = slice(place * size, (place + 1) * size)
            gram, through = model.alto.sums.gram[variable, block, block], basis @ weights[variable, :, block]
            count, direct = model.local.count[variable], basis * own[variable, :, member, None]
            # Inside the patterns, the member's own term and ALTO's add up before they are squared.
            added = ((through @ gram) * (through + 2 * direct)).sum(axis=1)
            variance[variable, :, member] += added * count / max(count.mean(), 1e-12)
    deviation = np.sqrt(np.maximum(variance, 0))
    total = deviation.sum(axis=2, keepdims=True)
    shares = np.divide(deviation, total, out=np.zeros(deviation.shape), where=total > 0)
    return np.where(state.climates.seen(0), shares.mT, np.nan)


def _stand_in(model: Model, anomalies: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Put in each member's gaps what the other members imply there. Return the variance that this adds."""
    added = np.zeros(gaps.shape[1:])
    local, members = model.local, len(gaps)
    typical = local.gram.sum(axis=1) / np.maximum(local.count.sum(axis=1), 1e-12)[:, None, None]
    places = np.argwhere(gaps.any(axis=0) & ~gaps.all(axis=0))
    for part in np.array_split(places, 1 + len(places) * members**2 // 2**19):
        variable, step, cell = part.T
        absent = gaps[:, variable, step, cell].T
        covariance = local.gram[variable, cell] + typical[variable]
        covariance /= local.count[variable, cell, None, None] + 1
        # With the rows and columns of absent members replaced by the identity, one solve serves any pattern.
        system = covariance * ~absent[:, :, None] * ~absent[:, None, :]
        system += np.eye(members) * (absent[:, :, None] + 1e-6)
        gain = np.linalg.solve(system, covariance * ~absent[:, :, None]).mT
        present = anomalies[:, variable, step, cell].T
        anomalies[:, variable, step, cell] = np.where(absent, (gain @ present[..., None])[..., 0], present).T
        lost = model.coefficients[variable, cell] * absent
        added[variable, step, cell] = np.einsum("ni,nij,nj->n", lost, covariance - gain @ covariance, lost)
    return np.maximum(added, 0)


def _noise(keys: np.ndarray) -> np.ndarray:
    """Noise of unit variance that depends on the keys alone, and so not on how the steps are cut."""
    return np.sqrt(12) * (1e6 * np.sin(keys) % 1 - 0.5)


def _climates_of(sample: Pairs, terms: Terms) -> Climates:
    """Measure the scales and slopes on the sample."""
    zeros = np.zeros((*sample.values.shape[:2], 1, 1))
    plain = Climates([], zeros, zeros).before(len(sample.days), sample, terms)
    observed, scale, slope = sample.values[0] - plain.at(0, sample.days), zeros.copy(), zeros.copy()
    for source, values in enumerate(sample.values):
        anomalies = values - plain.cycles[source].at(sample.days)
        scale[source] = scale_of(anomalies, values)
        both = ~np.isnan(anomalies + observed)
        shared, power = (
            (each * observed).sum((1, 2), keepdims=True, where=both) for each in (anomalies, observed)
        )
        slope[source] = shared / (power + 1e-9 * scale[0] ** 2) if source else 0
    return Climates([], scale, slope).before(len(sample.days), sample, terms)


def _choose(
    sample: Pairs, year: float | None, laplacian: np.ndarray | None, settings: Settings
) -> tuple[Terms, Climates, Design]:
    sources, variables, steps, cells = sample.values.shape
    folds = folds_of(steps)
    few = Pairs(sample.values[..., thinned((sources * variables, steps, cells))], sample.days)

    terms = possible_terms(sample.days[: folds[0].start], year, variables, settings.terms)
    rough = _climates_of(few, terms)
    terms = choose_terms(terms, lambda used, fold: rough.before(fold.start, few, used).rows(few), folds, 0.0)
    climates = _climates_of(sample, terms)
    design = choose_local(
        lambda fold: climates.before(fold.start, few, terms).rows(few), folds, [sources - 1]
    )

    # ALTO tries the members that follow the observations best, then more of them.
    early = climates.before(folds[0].start, few, terms).rows(few)[: folds[0].start]
    agreement = [np.square((member * early.target).sum(axis=1)).sum() for member in early.inputs]
    order = np.argsort(agreement)[::-1].tolist()
    depths = sorted({min(depth, sources - 1) for depth in (1, 2, 3, 4, 8, 16, 64)})

    def rows_for(fold: slice) -> Rows:
        return climates.before(fold.start, sample, terms).rows(sample)

    return terms, climates, choose_shared(rows_for, folds, design, order, depths, laplacian, settings)


def _validate(
    sample: Pairs, terms: Terms, whole: Climates, design: Design, laplacian: np.ndarray | None
) -> Tally:
    sources, variables, steps, _ = sample.values.shape
    tally, flat = Tally(variables, 1), replace(terms, used=terms.used & (terms.orders == 0))
    for fold in folds_of(steps):
        climates, means = (whole.before(fold.start, sample, each) for each in (terms, flat))
        model = fit_rows(climates.rows(sample)[: fold.start], design, laplacian)
        held, days = sample.values[:, :, fold], sample.days[fold]
        values, error = estimate(Blend(climates, model, Scores.none(variables, 1)), held[1:], days)
        departures = np.array(
            [np.where(means.seen(i), held[i] - means.at(i, days), np.nan) for i in range(1, sources)]
        )
        mean = means.at(0, days) + np.nansum(departures, axis=0) / (~np.isnan(departures)).sum(axis=0).clip(1)
        misses = [held[0] - each for each in (values, mean, climates.at(0, days))]
        tally.add(0, days, ~np.isnan(misses[0]), misses, np.square(error))
    return tally

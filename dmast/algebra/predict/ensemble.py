"""Ensembles: the inputs of the regression are the members, each less its own mean and cycles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from dmast.algebra.predict.cycles import Cycles, Terms, add_cycles, possible_terms, scale_of
from dmast.algebra.predict.local import DOUBTFUL, Rows
from dmast.algebra.predict.model import Design, Model, fit_model, update_model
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


@dataclass(frozen=True)
class Pairs:
    """Some steps of the observations and the members, with NaN at gaps."""

    values: np.ndarray  # (1 + members, variables, steps, cells): the observations come first
    days: np.ndarray


@dataclass(frozen=True)
class Climates:
    """The cycles and the scale of the observations and of each member, over the steps that were observed."""

    cycles: list[Cycles]
    scale: np.ndarray  # (1 + members, variables, 1, 1)

    def seen(self, source: int) -> np.ndarray:
        """(variables or 1, 1, cells or 1): where the source has ever had a value."""
        return self.cycles[source].gram[:, None, :, 0, 0] > 0

    def anomalies(self, source: int, values: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Anomalies with 0 at gaps, and the gaps. A place that the source never covers is no gap."""
        gaps, seen = np.isnan(values), self.seen(source)
        anomalies = (values - self.cycles[source].at(days)) / self.scale[source]
        return np.where(gaps | ~seen, 0, anomalies), gaps & seen

    def rows(self, pairs: Pairs) -> Rows:
        anomalies, gaps = zip(
            *(self.anomalies(i, v, pairs.days) for i, v in enumerate(pairs.values)), strict=True
        )
        weight = ~np.isnan(pairs.values[0]) * np.where(np.any(gaps[1:], axis=0), DOUBTFUL, 1.0)
        return Rows(list(anomalies[1:]), anomalies[0], weight)


@dataclass(frozen=True)
class Scores:
    """Mean squared errors in rolling validation, for each variable, in the observations' units."""

    ensemble: np.ndarray
    mean: np.ndarray  # of the members, each less its mean bias at each place
    climatology: np.ndarray
    inflation: np.ndarray  # the ensemble's over what its model expected


@dataclass(frozen=True)
class Blend:
    """All that is learned."""

    climates: Climates
    model: Model
    scores: Scores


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
    terms, scale, design = _choose(sample, year, laplacian, settings)
    scores = _validate(sample, terms, scale, design, laplacian)
    target = _climates(terms, scale, sample, len(sample.days)).rows(sample).target
    patterns = replace(patterns_for(design, target, laplacian), cells=cells)
    del sample, target

    cycles: list = [terms] * len(scale)
    for pairs in passes():
        cycles = _add_cycles(cycles, pairs, settings.forgetting)
    climates = Climates(cycles, scale)
    model = fit_model(lambda: map(climates.rows, passes()), design, patterns, settings.forgetting)
    return Blend(climates, model, scores)


def update_blend(state: Blend, pairs: Pairs) -> Blend:
    climates = replace(
        state.climates, cycles=_add_cycles(state.climates.cycles, pairs, state.model.forgetting)
    )
    return Blend(climates, update_model(state.model, climates.rows(pairs)), state.scores)


def estimate(state: Blend, members: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimate and its error from (members, variables, steps, cells); NaN where no member has a value."""
    climates, model = state.climates, state.model
    anomalies, gaps = map(
        np.array, zip(*(climates.anomalies(i, v, days) for i, v in enumerate(members, 1)), strict=True)
    )
    variance = model.variance(model.missed)[:, None] * state.scores.inflation[:, None, None]
    variance = variance + _stand_in(model, anomalies, gaps)
    values = climates.cycles[0].at(days) + climates.scale[0] * model.predict(list(anomalies))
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


def _add_cycles(states: list, pairs: Pairs, forgetting: float = 1.0) -> list[Cycles]:
    """A member counts only where there is an observation, so that its bias is measured on the same steps."""
    unobserved = np.isnan(pairs.values[0])
    return [
        add_cycles(state, np.where(unobserved, np.nan, values), pairs.days, forgetting)
        for state, values in zip(states, pairs.values, strict=True)
    ]


def _climates(terms: Terms, scale: np.ndarray, sample: Pairs, steps: int) -> Climates:
    first = Pairs(sample.values[:, :, :steps], sample.days[:steps])
    return Climates(_add_cycles([terms] * len(scale), first), scale)


def _choose(
    sample: Pairs, year: float | None, laplacian: np.ndarray | None, settings: Settings
) -> tuple[Terms, np.ndarray, Design]:
    sources, variables, steps, cells = sample.values.shape
    folds = folds_of(steps)
    few = Pairs(sample.values[..., thinned((sources * variables, steps, cells))], sample.days)

    def scale_for(terms: Terms) -> np.ndarray:
        cycles = _add_cycles([terms] * sources, sample)
        return np.array(
            [scale_of(v - c.at(sample.days), v) for c, v in zip(cycles, sample.values, strict=True)]
        )

    terms = possible_terms(sample.days[: folds[0].start], year, variables, settings.terms)
    rough = scale_for(terms)
    terms = choose_terms(
        terms, lambda used, fold: _climates(used, rough, few, fold.start).rows(few), folds, 0.0
    )
    scale = scale_for(terms)
    design = choose_local(
        lambda fold: _climates(terms, scale, few, fold.start).rows(few), folds, [sources - 1]
    )

    # ALTO tries the members that follow the observations best, then more of them.
    early = _climates(terms, scale, few, folds[0].start).rows(few)[: folds[0].start]
    agreement = [np.square((member * early.target).sum(axis=1)).sum() for member in early.inputs]
    order = np.argsort(agreement)[::-1].tolist()
    depths = sorted({min(depth, sources - 1) for depth in (1, 2, 3, 4, 8, 16, 64)})

    def rows_for(fold: slice) -> Rows:
        return _climates(terms, scale, sample, fold.start).rows(sample)

    return terms, scale, choose_shared(rows_for, folds, design, order, depths, laplacian, settings)


def _validate(
    sample: Pairs, terms: Terms, scale: np.ndarray, design: Design, laplacian: np.ndarray | None
) -> Scores:
    totals = np.zeros((5, sample.values.shape[1]))
    for fold in folds_of(len(sample.days)):
        climates = _climates(terms, scale, sample, fold.start)
        before = climates.rows(sample)[: fold.start]
        model = fit_rows(before, design, laplacian)
        held, days = sample.values[:, :, fold], sample.days[fold]
        values, error = estimate(Blend(climates, model, Scores(*np.ones((4, len(held[0]))))), held[1:], days)
        means = _climates(replace(terms, used=terms.used & (terms.orders == 0)), scale, sample, fold.start)
        departures = held[1:] - np.array([cycles.at(days) for cycles in means.cycles[1:]])
        present = ~np.isnan(departures) & [
            np.broadcast_to(means.seen(i), values.shape) for i in range(1, len(held))
        ]
        mean = means.cycles[0].at(days) + departures.sum(axis=0, where=present) / present.sum(axis=0).clip(1)
        parts = [
            held[0] - values,
            held[0] - mean,
            held[0] - climates.cycles[0].at(days),
            error,
            np.ones(mean.shape),
        ]
        totals += np.square(parts).sum(axis=(2, 3), where=~np.isnan(parts[0]))
    missed, expected, count = totals[0], totals[3], totals[4]
    inflation = np.divide(missed, expected, out=np.ones(missed.shape), where=expected > 0)
    squared = totals[:3] / np.where(count > 0, count, np.nan)
    return Scores(squared[0], squared[1], squared[2], np.clip(inflation, 0.25, 25))

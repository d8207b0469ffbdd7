"""Forecasts: the inputs of the regression are the target's own past steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dmast.algebra.predict.cycles import Cycles, Terms, add_cycles, possible_terms, scale_of
from dmast.algebra.predict.local import Rows
from dmast.algebra.predict.model import Design, Model, Patterns, fit_model, update_model
from dmast.algebra.predict.scores import Scores, Tally, surprise
from dmast.algebra.predict.selection import (
    FEWEST_STEPS,
    Settings,
    choose_local,
    choose_shared,
    choose_terms,
    fit_rows,
    folds_of,
    patterns_for,
    thinned,
)

LEADS = 12  # how far ahead validation scores
_LAGS = (1, 2, 3, 6, 12)
_CLIMATE_SAY = 0.2  # how much the cycles' own error counts in choosing them: it is that of a long lead
_DOUBTFUL = 0.02  # the weight of an observation whose last lag had to be guessed: it counts if no other does
_LATELY_STEPS = 20  # how long recent errors are remembered, and expected to last
_WILDEST_STEP = 10.0
_SCORED_VALUES = 150_000  # origins × series in each fold


@dataclass(frozen=True)
class Slab:
    """Consecutive steps with their gaps filled."""

    values: np.ndarray
    error: np.ndarray  # of the filling, so 0 at observations; (variables, steps, 1) if there are no gaps
    days: np.ndarray

    def __getitem__(self, steps: slice) -> "Slab":
        return Slab(self.values[:, steps], self.error[:, steps], self.days[steps])

    def at_cells(self, cells: np.ndarray | slice) -> "Slab":
        error = self.error if self.error.shape[2] == 1 else self.error[..., cells]
        return Slab(self.values[..., cells], error, self.days)


def join(slabs: list[Slab]) -> Slab:
    """A copy, which keeps none of the slabs' arrays alive."""
    width = max(slab.error.shape[2] for slab in slabs)
    errors = [np.broadcast_to(slab.error, (*slab.error.shape[:2], width)) for slab in slabs]
    values, days = [slab.values for slab in slabs], [slab.days for slab in slabs]
    return Slab(np.concatenate(values, axis=1), np.concatenate(errors, axis=1), np.concatenate(days))


@dataclass(frozen=True)
class Past:
    """How values become lagged anomalies."""

    spacing: float  # days in a step
    scale: np.ndarray  # (variables, 1, 1)
    fading: np.ndarray  # (variables, 1, 1): the share of an anomaly that is left after a step

    def slots(self, days: np.ndarray) -> np.ndarray:
        """Each step's place on an even axis, on which a jump in time leaves places empty."""
        return np.cumsum(np.maximum(np.rint(np.diff(days, prepend=days[:1]) / self.spacing), 1)).astype(int)

    def lagged(self, anomalies: np.ndarray, slots: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The anomalies at the `wanted` slots. An empty slot gets the last one before it, faded."""
        index = np.maximum(np.searchsorted(slots, wanted, "right") - 1, 0)
        return anomalies[:, index] * self.fading ** np.abs(wanted - slots[index])[:, None]

    def rows(self, slab: Slab, cycles: Cycles, lags: int) -> Rows:
        anomalies, slots = (slab.values - cycles.at(slab.days)) / self.scale, self.slots(slab.days)
        steps = len(slots)
        if slots[-1] == steps:  # no jumps, so the lags can be views of one array
            padded = np.concatenate([self.lagged(anomalies, slots, np.arange(1 - lags, 1)), anomalies], 1)
            inputs = [padded[:, lags - lag : lags - lag + steps] for lag in range(1, lags + 1)]
            anomalies = padded[:, lags:]
        else:
            inputs = [self.lagged(anomalies, slots, slots - lag) for lag in range(1, lags + 1)]
        # A filled step has seen the one after it, and would make forecasts look better than they are.
        observed = slab.error == 0
        follows = np.isin(slots[:, None] - np.arange(1, min(lags, 3) + 1), slots).all(axis=1, keepdims=True)
        sound = np.roll(observed, 1, axis=1) & follows
        return Rows(inputs, anomalies, observed * np.where(sound, 1.0, _DOUBTFUL))


@dataclass(frozen=True)
class Forecast:
    """All that is learned. A record too short to validate on has no fit, and persists its last step."""

    tail: Slab
    past: Past
    scores: Scores  # of dmast, persistence and climatology
    lately: np.ndarray  # (variables, 1, 1): the recent one-step squared errors over those stated
    cycles: Cycles | None = None
    model: Model | None = None


def fit_forecast(
    passes: Callable[[], Iterable[Slab]],
    cells: np.ndarray,
    sampled_steps: int,
    days: np.ndarray,
    year: float | None,
    laplacian: np.ndarray | None,
    lags: int | None,
    settings: Settings,
) -> Forecast:
    """Choose on the last `sampled_steps` of the sampled `cells`, then fit on everything."""
    spacing = float(np.median(np.diff(days))) if len(days) > 1 else 1.0
    if len(days) < FEWEST_STEPS:
        tail = join(list(passes()))
        ones = np.ones((len(tail.values), 1, 1))
        return Forecast(tail, Past(spacing, ones, ones), Scores.none(len(ones), LEADS), ones)

    sampled_days, pieces, state = days[-sampled_steps:], [], None
    folds = folds_of(len(sampled_days))
    for slab in passes():
        terms = state or possible_terms(
            sampled_days[: folds[0].start], year, len(slab.values), settings.terms
        )
        state = add_cycles(terms, slab.values, slab.days, settings.forgetting)
        if slab.days[-1] >= sampled_days[0]:
            pieces.append(join([slab.at_cells(cells)]))
    assert state is not None
    sample = join(pieces)[-sampled_steps:]
    del pieces, slab
    past, terms, design = _choose(sample, state.terms, spacing, laplacian, lags, settings)
    scores = _validate(sample, past, terms, design, laplacian).scores(year)
    target = past.rows(sample, add_cycles(terms, sample.values, sample.days), 1).target
    patterns = replace(patterns_for(design, target, laplacian), cells=cells)
    del sample, target
    return _fit(passes, past, replace(state, terms=terms), design, patterns, settings.forgetting, scores)


def update_forecast(state: Forecast, slab: Slab) -> Forecast:
    """Take in later steps. A value that could not be filled repeats the last one known."""
    assert state.cycles is not None and state.model is not None
    if (unfilled := np.isnan(slab.values)).any():
        values = np.where(unfilled, state.tail.values[:, -1:], slab.values)
        slab = Slab(values, np.where(unfilled, state.past.scale, slab.error), slab.days)
    cycles = add_cycles(state.cycles, slab.values, slab.days, state.model.forgetting)
    joined, lags = join([state.tail, slab]), state.model.design.lags
    rows = state.past.rows(joined, cycles, lags)[len(state.tail.days) :]
    model, lately = update_model(state.model, rows), _lately(state, state.model, rows, slab.days)
    return replace(state, tail=join([joined[-lags:]]), cycles=cycles, model=model, lately=lately)


def _lately(state: Forecast, model: Model, rows: Rows, days: np.ndarray) -> np.ndarray:
    """Fold in how the model, which has not seen these rows, does on them."""
    variance = model.variance(model.missed)[:, None] * state.scores.inflation[:, :1, None]
    found = surprise(rows.target - model.predict(rows.inputs), variance * state.scores.seasonal(days))
    weight, lately = np.broadcast_to(rows.weight, found.shape), state.lately[:, 0, 0]
    for total, count in zip((found * weight).sum(axis=2).T, weight.sum(axis=2).T, strict=True):
        mean = np.minimum(total / np.maximum(count, 1e-12), _WILDEST_STEP)
        lately = lately + np.minimum(count, 1) * (mean - lately) / _LATELY_STEPS
    return lately[:, None, None]


def predict_leads(state: Forecast, days: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The forecast and its error, each (variables, 1, cells), at the next steps, which fall on `days`."""
    tail, past, model = state.tail, state.past, state.model
    if model is None or state.cycles is None:
        moved = np.square(np.diff(tail.values, axis=1)).mean(axis=(1, 2), keepdims=True)
        for lead in range(1, len(days) + 1):
            error = np.sqrt(lead * moved + tail.error[:, -1:] ** 2)
            yield tail.values[:, -1:], np.broadcast_to(error, tail.values[:, -1:].shape)
        return
    anomalies, slots = (tail.values - state.cycles.at(tail.days)) / past.scale, past.slots(tail.days)
    inputs = [past.lagged(anomalies, slots, slots[-1:] - lag) for lag in range(model.design.lags)]
    inflation, widest = state.scores.inflation[:, :, None, None], np.zeros(1)
    # A calm spell narrows the errors less than a rough one widens them, since it may end at any step.
    lately = np.maximum(state.lately, np.sqrt(np.maximum(state.lately, 0.25)))
    ahead = zip(days[:, None], _roll(model, inputs), _spread(model), strict=False)
    for lead, (day, anomaly, (variance, response)) in enumerate(ahead):
        factor = inflation[:, lead] if lead < LEADS else np.maximum(inflation[:, -1], 1)
        variance = variance * factor * past.scale**2 + np.square(response * tail.error[:, -1:])
        widest = np.maximum(widest, variance)
        factor = state.scores.seasonal(day) * lately ** np.exp(-lead / _LATELY_STEPS)
        yield state.cycles.at(day) + past.scale * anomaly, np.sqrt(widest * factor)


def _roll(model: Model, inputs: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Feed each forecast back as the newest input. The bound stops an unstable fit from running off."""
    bound = 6 * np.sqrt(model.variance(model.local.squares))[:, None]
    for each in inputs:
        bound = np.maximum(bound, 2 * np.abs(each))
    while True:
        inputs = [np.clip(model.predict(inputs), -bound, bound), *inputs[:-1]]
        yield inputs[0]


def _spread(model: Model) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each lead: the variance by the series' own autoregression, and its response to the last step."""
    coefficients = model.coefficients
    shock = model.variance(model.local.missed(coefficients))
    variance, ceiling = model.variance(model.missed), 36 * model.variance(model.local.squares)
    responses = np.zeros(coefficients.shape)
    responses[..., 0] = 1
    while True:
        response = np.clip((coefficients * responses).sum(axis=2), -1e3, 1e3)
        yield variance[:, None], np.minimum(np.abs(response), 1)[:, None]
        variance = np.minimum(variance + shock * response**2, ceiling)
        responses = np.concatenate([response[..., None], responses[..., :-1]], axis=2)


def _fit(
    passes: Callable[[], Iterable[Slab]],
    past: Past,
    cycles: Cycles,
    design: Design,
    patterns: Patterns,
    forgetting: float,
    scores: Scores,
) -> Forecast:
    tail: list[Slab] = []

    def rows() -> Iterator[Rows]:
        tail.clear()
        for slab in passes():
            joined = join([*tail, slab])
            tail[:] = [join([joined[-design.lags :]])]
            yield past.rows(joined, cycles, design.lags)[-len(slab.days) :]

    model = fit_model(rows, design, patterns, forgetting)
    return Forecast(tail[0], past, scores, np.ones(past.scale.shape), cycles, model)


def _cycles_before(fold: slice, terms: Terms, sample: Slab) -> Cycles:
    return add_cycles(terms, sample.values[:, : fold.start], sample.days[: fold.start])


def _choose(
    sample: Slab,
    terms: Terms,
    spacing: float,
    laplacian: np.ndarray | None,
    lags: int | None,
    settings: Settings,
) -> tuple[Past, Terms, Design]:
    folds = folds_of(len(sample.days))
    few = sample.at_cells(thinned(sample.values.shape))

    def past_for(terms: Terms, slab: Slab) -> Past:
        anomalies = slab.values - add_cycles(terms, slab.values, slab.days).at(slab.days)
        scale = scale_of(anomalies, slab.values)
        lagged = (anomalies[:, 1:] * anomalies[:, :-1]).mean(axis=(1, 2), keepdims=True)
        return Past(spacing, scale, np.clip(lagged / scale**2, 0, 1))

    rough = past_for(terms, few)
    terms = choose_terms(
        terms, lambda used, f: rough.rows(few, _cycles_before(f, used, few), 2), folds, _CLIMATE_SAY
    )
    past = past_for(terms, sample)
    counts = [lags] if lags else [n for n in _LAGS if n == 1 or n <= min(settings.lags, folds[0].start // 5)]
    design = choose_local(lambda f: past.rows(few, _cycles_before(f, terms, few), max(counts)), folds, counts)
    depths = [lags] if lags else [n for n in counts if n <= 3]

    def rows_for(fold: slice) -> Rows:
        return past.rows(sample, _cycles_before(fold, terms, sample), max(design.inputs, *depths))

    return (
        past,
        terms,
        choose_shared(rows_for, folds, design, range(max(depths)), depths, laplacian, settings, nested=True),
    )


def _validate(sample: Slab, past: Past, terms: Terms, design: Design, laplacian: np.ndarray | None) -> Tally:
    """Forecast from origins all through each fold, with the model fitted on the steps before the fold."""
    variables, _, cells = sample.values.shape
    slots = past.slots(sample.days)
    tally = Tally(variables, LEADS)
    for fold in folds_of(len(slots)):
        rows = past.rows(sample, _cycles_before(fold, terms, sample), design.lags)
        model = fit_rows(rows[: fold.start], design, laplacian)
        stride = -(-(fold.stop - fold.start) * variables * cells // _SCORED_VALUES)
        stride += stride > 1 and np.gcd(stride, 24) > 1  # so that origins fall at all hours and in all months
        firsts = np.arange(fold.start, fold.stop, stride)
        origin = rows[firsts]
        ahead = zip(range(LEADS), _roll(model, origin.inputs), _spread(model), strict=False)
        for lead, anomaly, (variance, _) in ahead:
            index = np.minimum(np.searchsorted(slots, slots[firsts] + lead), len(slots) - 1)
            scored = (slots[index] == slots[firsts] + lead)[:, None] & (sample.error[:, index] == 0)
            target, moved = rows.target[:, index], sample.values[:, index] - sample.values[:, firsts - 1]
            misses = [past.scale * (target - anomaly), moved, past.scale * target]
            tally.add(lead, sample.days[index], scored * origin.weight, misses, variance * past.scale**2)
    return tally

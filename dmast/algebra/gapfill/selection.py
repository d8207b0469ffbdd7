"""Choosing the model: a greedy search, one setting at a time, on held-out observations of a sample."""

import math
from dataclasses import replace

import numpy as np

from dmast.algebra.gapfill.baseline import supported_periods
from dmast.algebra.gapfill.field import DRAFT_RANK, NEARLY_EXACT
from dmast.algebra.gapfill.terms import Block, Choices, Recipe, Record, Scaling, Settings
from dmast.algebra.gapfill.trial import Outcome, Trials, rmse

SAMPLE_VALUES = 1_500_000  # what `choose` wants to be offered
_TRIAL_VALUES = 400_000  # what it uses of each variable, or more if the record is long enough to pay for it
_RANKS = (0, 4, 12, 32, 64)
_CELLS_TIMES_RANK = 300_000  # a large tile gets a lower rank, which bounds the model's size and cost
_LONG_RECORD = 200  # steps from which cycles cost too little noise to need a trial
_CLIMB = 0.98  # a rank must cut the error to this share for the next one to be tried
_GAIN = 0.995  # a costlier setting must cut the error to this share
_CLEAR_GAIN = 0.7  # likewise for dropping the residual, without which unusual gaps are filled far worse
_MODERATE_RANK = 32
_LITTLE_LEFT, _TIE = 0.1, 1.025  # a rank that leaves under this share of the variance may err this much more
_MOST_BIAS = 0.4  # of the log scale, as a share of its mean absolute error
_SHARES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1.0)  # of the joint fill in a variable's
_SURE_GAIN = 0.15  # a cut in the held-out error from which a share is taken in full


def largest_rank(settings: Settings, steps: int, cells: int) -> int:
    """The most components that `choose` gives to a tile with this many cells."""
    if settings.rank is not None:
        return min(settings.rank, steps - 1, cells)
    return min(_RANKS[-1], steps // 3, cells // 2, max(_CELLS_TIMES_RANK // cells, 8))


def choose(samples: list[Block], record: Record, settings: Settings) -> Choices:
    """Settle what `settings` leaves open, and calibrate the errors. One sample gives one answer."""
    variables, cells = samples[0].values.shape[1], max(block.values[0, 0].size for block in samples)
    budget = max(_TRIAL_VALUES, record.steps * cells // 16) // len(samples)
    blocks = [_trimmed(block, budget) for block in samples]
    search = _Search(Trials(blocks, record.limits), blocks, record, settings, cells)
    alone = [search.alone(variable) for variable in range(variables)]
    best = alone
    if variables > 1 and settings.together is not False:
        joint = search.together(alone)
        best = [joint] if settings.together else _blended(alone, joint)
    return Choices(tuple(map(search.finish, best)), record.limits, settings.forgetting)


def _blended(alone: list[Outcome], joint: Outcome) -> list[Outcome]:
    """Give each variable a weighted mean of its own fill and the joint one.

    The joint model knows how the variables move together, but its patterns are noisier.
    """
    pairs = [(own.misses[0], other) for own, other in zip(alone, joint.misses, strict=True)]
    shares, ratios = zip(*(_joint_share(*pair) for pair in pairs), strict=True)
    if min(ratios) > _GAIN:
        return alone
    errors = tuple(
        rmse(own + share * (other - own)) for share, (own, other) in zip(shares, pairs, strict=True)
    )
    kept = [
        replace(own, recipe=replace(own.recipe, shares=(1 - share,), rmse=(error,)))
        for own, share, error in zip(alone, shares, errors, strict=True)
        if share < 1
    ]
    return [*kept, replace(joint, recipe=replace(joint.recipe, shares=shares, rmse=errors))]


def _joint_share(own: np.ndarray, joint: np.ndarray) -> tuple[float, float]:
    """The joint fill's weight, and the held-out error of the best blend over that of the own fill."""
    errors = [np.abs(own + share * (joint - own)).sum() + 1e-100 for share in _SHARES]
    ratio = float(min(errors) / errors[0])
    # Holding out thins a variable's own observations, which flatters the others: small gains count in part.
    trust = min(max((1 - ratio) / _SURE_GAIN, 1 / 3), 1)
    return trust * _SHARES[int(np.argmin(errors))], ratio


class _Search:
    def __init__(
        self, trials: Trials, blocks: list[Block], record: Record, settings: Settings, cells: int
    ) -> None:
        self._trials, self._blocks, self._record, self._settings, self._cells = (
            trials,
            blocks,
            record,
            settings,
            cells,
        )
        self._steps = max(len(block.days) for block in blocks)

    def alone(self, variable: int) -> Outcome:
        settings, record = self._settings, self._record
        scalings = _scalings(
            [block.values[:, variable] for block in self._blocks], record.extremes[variable], settings.log
        )
        periods = supported_periods(record)
        span = min(np.ptp(block.days) for block in self._blocks) + record.spacing
        first = Recipe(
            variables=(variable,),
            scalings=scalings[:1],
            rank=0,
            layout=settings.layout or "cells",
            residual=settings.residual is not False,
            periods=periods if record.steps >= _LONG_RECORD else (),
            spacing=record.spacing if record.spacing > 0 else 1.0,
            shares=(1.0,),
        )
        # Brief trials settle the scale, the cycles and whether there is a low-rank part.
        low, *higher = self._ranks(first, _RANKS)
        best = self._trials.run(replace(first, rank=min(low, DRAFT_RANK)), brief=True)
        for rank in higher[:1]:
            best = self._better(best, replace(best.recipe, rank=rank), brief=True)
        for scaling in scalings[1:]:
            other = self._better(best, replace(best.recipe, scalings=(scaling,)), brief=True)
            # The log scale estimates medians. For showers those lie far below the mean, and totals would too.
            if abs(other.misses[0].sum()) <= _MOST_BIAS * np.abs(other.misses[0]).sum():
                best = other
        if periods and record.steps < _LONG_RECORD and span >= 1.95 * max(periods):
            best = self._better(best, replace(best.recipe, periods=periods), brief=True)
        # For a long record `finish` raises the rank, so the top rung, the dearest trial, would tell little.
        ladder = _RANKS[1:-1] if record.steps >= 2 * self._steps else _RANKS[1:]
        ranks = self._ranks(first, ladder if best.recipe.rank else _RANKS[:1])
        best = self._best_rank(best.recipe, ranks)
        if settings.layout is None and not first.residual and self._blocks[0].values.ndim == 5:
            other = self._best_rank(replace(best.recipe, layout="modes"), self._ranks(first, _RANKS[1:]))
            best = other if other.score < _GAIN * best.score else best
        if settings.residual is None and best.recipe.rank and best.variance < NEARLY_EXACT:
            best = self._better(best, replace(best.recipe, residual=False), gain=_CLEAR_GAIN)
        return best

    def together(self, alone: list[Outcome]) -> Outcome:
        recipes = [outcome.recipe for outcome in alone]
        joint = replace(
            max(recipes, key=lambda recipe: len(recipe.periods)),
            variables=tuple(range(len(alone))),
            scalings=tuple(recipe.scalings[0] for recipe in recipes),
            shares=(1.0,) * len(alone),
            residual=any(recipe.residual for recipe in recipes),
        )
        return self._best_rank(joint, self._ranks(joint, (sum(recipe.rank for recipe in recipes),)))

    def finish(self, outcome: Outcome) -> Recipe:
        """Calibrate, then allow for what a record that is longer than the sample can support."""
        recipe, record = self._trials.calibrated(outcome), self._record
        if self._settings.rank is not None:
            rank = self._settings.rank
        else:
            rank = round(recipe.rank * min(2, math.sqrt(record.steps / self._steps)))
        return replace(recipe, rank=min(rank, self._largest(recipe, record.steps)))

    def _largest(self, recipe: Recipe, steps: int) -> int:
        return largest_rank(self._settings, steps, self._cells * len(recipe.variables))

    def _ranks(self, recipe: Recipe, wanted: tuple[int, ...]) -> list[int]:
        ranks = wanted if self._settings.rank is None else (self._settings.rank,)
        return sorted({min(rank, self._largest(recipe, self._steps)) for rank in ranks})

    def _best_rank(self, recipe: Recipe, ranks: list[int]) -> Outcome:
        """Climb the ranks while each pays well, or while the patterns explain most of the variance.

        Holding out thins the observations, which harms high ranks most. So a moderate rank that leaves little
        variance wins a near tie.
        """
        best = last = self._trials.run(replace(recipe, rank=ranks[0]))
        for rank in ranks[1:]:
            other = self._trials.run(replace(recipe, rank=rank))
            favoured = rank <= _MODERATE_RANK and other.variance < _LITTLE_LEFT
            if other.score < (_TIE if favoured else _GAIN) * best.score:
                best = other
            promising = rank < _MODERATE_RANK and other.variance < 3 * _LITTLE_LEFT
            if other.score > _CLIMB * last.score and not promising:
                break
            last = other
        return best

    def _better(self, best: Outcome, recipe: Recipe, brief: bool = False, gain: float = _GAIN) -> Outcome:
        other = self._trials.run(recipe, brief)
        return other if other.score < gain * best.score else best


def _scalings(parts: list[np.ndarray], extremes: np.ndarray, log: bool | None) -> tuple[Scaling, ...]:
    """The scalings worth trying: the log scale too for values that are skewed and not negative."""
    values = np.concatenate([part[np.isfinite(part)] for part in parts])
    values = values if len(values) else extremes
    if not len(values):
        return (Scaling(0.0, 1.0),)
    values = values[:: 1 + len(values) // 50_000].astype(float)

    def standard(knee: float | None) -> Scaling:
        bent = values if knee is None else np.arcsinh(values / knee)
        middle = float(np.median(bent))
        return Scaling(middle, float(bent.std()) or abs(middle) or 1.0, knee)

    sizes = np.abs(values[values != 0])
    low, middle, high = np.quantile(sizes, [0.05, 0.5, 0.98]) if len(sizes) else (1, 1, 1)
    knee = float(max(low, middle / 20))
    if log is None and high > 2.5 * middle and values.min() > -0.1 * middle:
        return standard(None), standard(knee)
    return (standard(knee if log else None),)


def _trimmed(block: Block, budget: int) -> Block:
    """The part of a block with the most observations that has about `budget` values of each variable."""
    values, days = block.values, block.days
    steps = min(len(days), max(budget // values[0, 0].size, 96))
    cuts = [steps]
    if values.ndim == 5:
        levels, ny, nx = values.shape[2:]
        cells = max(budget // (steps * levels), 32 * 32)
        rows = min(ny, max(math.isqrt(cells), cells // nx))
        cuts += [*values.shape[1:3], rows, min(nx, cells // rows)]
    for axis, length in enumerate(cuts):
        if length < 0.8 * values.shape[axis]:
            counts = np.isfinite(values).sum(axis=tuple(k for k in range(values.ndim) if k != axis))
            start = int(np.convolve(counts, np.ones(length, int), "valid").argmax())
            values = values[(*[slice(None)] * axis, slice(start, start + length))]
            days = days[start : start + length] if axis == 0 else days
    return replace(block, values=values, days=days)

"""One field on one tile: alternating between refilling its gaps and fitting the model to the result."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmast.algebra.gapfill.baseline import Baseline, harmonics
from dmast.algebra.gapfill.clock import RESPONSE
from dmast.algebra.gapfill.covariance import Covariance, fit_covariance, zero_gaps
from dmast.algebra.gapfill.kriging import Kriging
from dmast.algebra.gapfill.lowrank import LowRank, fit_low_rank, project
from dmast.algebra.gapfill.space import Space, space_of
from dmast.algebra.gapfill.terms import Block, Recipe

ROUGH_ITERATIONS, FINAL_ITERATIONS = 12, 28  # of the kriging: while learning, and for the result
DRAFT_RANK = 4
NEARLY_EXACT = 0.02  # the residual's share of the variance
_MOST_ROUNDS = 10
_MATURE_STEPS, _MATURE_VALUES = 256, 5_000_000  # past both, an archive's slabs refine the baseline alone
_TRUST = 0.5  # the patterns' variance counts this much, since they were fitted to the steps that they fill
_SLACK = 20.0  # how much freer than its slow changes an unknown mean map is


class Field:
    """The values of a recipe's variables in a block: scaled, as (steps, layers, cells)."""

    def __init__(self, block: Block, recipe: Recipe) -> None:
        steps, _, _, *shape = block.values.shape
        self.recipe, self.threads = recipe, block.threads
        self.space: Space = space_of(tuple(shape), block.positions)
        self.times = (block.days - block.days[0]) / recipe.spacing
        self.terms = harmonics(block.days, recipe.periods)
        scaled = [
            scaling.forward(block.values[:, variable]).reshape(steps, -1, self.space.size)
            for variable, scaling in zip(recipe.variables, recipe.scalings, strict=True)
        ]
        self.gappy = scaled[0] if len(scaled) == 1 else np.concatenate(scaled, axis=1)
        self.known = np.isfinite(self.gappy).astype(np.float32)
        self.values = zero_gaps(self.gappy)
        self.occupied = self.known.any(axis=(1, 2))  # the steps that have an observation

    def with_recipe(self, recipe: Recipe) -> "Field":
        """The same values under a recipe with the same scalings and cycles."""
        other = object.__new__(Field)
        vars(other).update(vars(self), recipe=recipe)
        return other

    def with_rank(self, rank: int) -> "Field":
        return self.with_recipe(replace(self.recipe, rank=rank))


@dataclass(frozen=True)
class FieldModel:
    baseline: Baseline
    low_rank: LowRank | None = None
    residual: Covariance | None = None

    @cached_property
    def patterns(self) -> np.ndarray:
        layers, cells = self.baseline.age.shape
        return (
            np.zeros((0, layers, cells), np.float32)
            if self.low_rank is None
            else self.low_rank.patterns(layers)
        )

    @cached_property
    def dynamics(self) -> np.ndarray:
        if self.low_rank is None:
            return np.zeros((RESPONSE.shape[1], 0))
        return self.low_rank.dynamics()

    @property
    def variance(self) -> float:
        """Of the residual, in units of each cell's scale."""
        return 1.0 if self.residual is None else self.residual.variance


@dataclass(frozen=True)
class Refill:
    filled: np.ndarray  # the observations, and estimates in the gaps
    scale: np.ndarray  # of each cell
    anomaly: np.ndarray  # the same, less the baseline and in units of the scale


def refill(model: FieldModel, field: Field, iterations: int) -> Refill:
    """Eq. 15: from the factors, and then from them and the kriged residual together."""
    level, scale = model.baseline.at(field.terms), model.baseline.scale(field.space)
    anomaly = field.values - level
    anomaly *= field.known
    anomaly /= scale
    # The residual is correlated, so that the observations hold less evidence than their number says.
    noise = model.variance * (1 + field.space.size / 200)
    filled = project(anomaly, field.known, field.times, model.patterns, model.dynamics.sum(axis=0), noise)
    anomaly -= filled * field.known
    filled += anomaly
    if iterations and field.recipe.residual and model.residual is not None and not field.known.all():
        slack = _SLACK * model.baseline.leverage(field.terms) ** 2
        kriging = Kriging(field.space, model.residual, model.patterns, _TRUST * model.dynamics, slack)
        filled = kriging.refill(filled, field.known, field.times, iterations, field.threads)
    np.multiply(filled, scale, out=anomaly)
    anomaly += level
    return Refill(anomaly, scale, filled)


def welcomed(model: FieldModel, field: Field) -> FieldModel:
    """The model with a mean for each cell that has its first observations here."""
    if not (field.known.any(axis=0) & (model.baseline.age == 0)).any():
        return model
    model = _extended(model, field.space)
    anomaly = (field.values - model.baseline.at(field.terms)) * field.known
    return replace(model, baseline=model.baseline.welcome(anomaly, field.known, field.space))


def _extended(model: FieldModel, space: Space) -> FieldModel:
    """Give added cells their neighbours' cycles and patterns, since zeros would count as history."""
    baseline, low = model.baseline, model.low_rank
    old = np.asarray(baseline.coefficients.any(axis=0))
    if old.all() or not old.any():
        return model

    def spread(maps: np.ndarray) -> np.ndarray:
        return np.array([space.spread(one, old) for one in maps], np.float32)

    if low is not None and len(low.factors) == 1:
        low = replace(low, factors=(spread(model.patterns).reshape(len(low.past), -1).T,))
    return FieldModel(replace(baseline, coefficients=spread(baseline.coefficients)), low, model.residual)


@dataclass(frozen=True)
class Draft:
    """A refill of some steps, and what is needed to fold it into the model of the earlier ones."""

    old: FieldModel
    kept: float  # the weight of the earlier steps
    fresh: np.ndarray  # the steps to fold in; the others are context
    filled: np.ndarray
    guide: Covariance | None  # the simplest fit's residual, from which a pattern must stand out

    def fit(self, field: Field) -> FieldModel:
        new = slice(None) if self.fresh.all() else self.fresh
        baseline = self.old.baseline.add(self.kept, self.filled[new], field.known[new], field.terms[new])
        anomaly = self.filled - baseline.at(field.terms)
        anomaly /= baseline.scale(field.space)
        # The earlier steps were refilled by a poorer model, so they count less while they are few.
        kept = min(self.kept, self.old.baseline.steps / (self.old.baseline.steps + self.fresh.sum()))
        times, fresh, low_rank = field.times, self.fresh, None
        if field.recipe.rank:
            low_rank, fit = fit_low_rank(
                self.old.low_rank, kept, anomaly, times, fresh, field.recipe, field.space, self.guide
            )
            anomaly -= fit
        anomaly += field.gappy * 0
        return FieldModel(
            baseline, low_rank, fit_covariance(self.old.residual, kept, anomaly, times, fresh, field.space)
        )

    def improved(self, field: Field, model: FieldModel) -> "Draft":
        filled = refill(model, field, ROUGH_ITERATIONS).filled
        return replace(self, filled=filled, guide=self.guide or model.residual)

    def settled(self, field: Field) -> FieldModel:
        """The fit. Where the factors explain nearly all, or stand alone, rounds go on while they pay."""
        model = self.fit(field)
        if field.recipe.residual and model.variance > NEARLY_EXACT:
            return model
        draft = self
        for _ in range(_MOST_ROUNDS):
            draft = draft.improved(field, model)
            before, model = model, draft.fit(field)
            if model.variance > 0.85 * before.variance:
                break
        return model


def first_draft(field: Field) -> Draft:
    """For a field with no history: a refill by the baseline and the residual alone."""
    empty = welcomed(FieldModel(Baseline.empty(field.terms.shape[1], *field.values.shape[1:])), field)
    draft = Draft(empty, 1.0, field.occupied, refill(empty, field, 0).filled, None)
    return draft.improved(field, draft.fit(field.with_rank(0)))


def second_draft(field: Field, first: Draft) -> Draft:
    """A refill with a few patterns. More would learn the first draft's errors."""
    return first.improved(field, first.fit(field.with_rank(min(field.recipe.rank, DRAFT_RANK))))


def learn_field(
    model: FieldModel | None, field: Field, fresh: np.ndarray | None, forgetting: float
) -> FieldModel | None:
    """Fold in the `fresh` steps of an update, or a whole slab of an archive; those come in any order."""
    if not field.occupied.any():
        return model
    if model is None:
        return second_draft(field, first_draft(field)).settled(field)
    model = welcomed(model, field)
    if fresh is None and model.baseline.steps >= max(_MATURE_STEPS, _MATURE_VALUES / field.space.size):
        # The strongest patterns are enough for a mean, at a fraction of the cost.
        rough = replace(model, low_rank=model.low_rank and model.low_rank.leading(DRAFT_RANK))
        filled, used = refill(rough, field, 0).filled, slice(None) if field.occupied.all() else field.occupied
        return replace(
            model, baseline=model.baseline.add(1.0, filled[used], field.known[used], field.terms[used])
        )
    filled = refill(model, field, 0).filled
    kept = 1.0 if fresh is None else math.pow(forgetting, fresh.sum())
    fresh = field.occupied if fresh is None else fresh & field.occupied
    if not fresh.any():
        return model
    draft = Draft(model, kept, fresh, filled, model.residual)
    if field.recipe.residual:
        draft = draft.improved(field, model)
    # Steps that the baseline knows little about, such as a new season, need a second round.
    if model.baseline.leverage(field.terms[fresh]) > 0.5:
        draft = draft.improved(field, draft.fit(field))
    return draft.fit(field)

"""Scoring recipes on held-out observations of the sample."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dmast.algebra.gapfill.field import (
    DRAFT_RANK,
    ROUGH_ITERATIONS,
    Draft,
    Field,
    FieldModel,
    Refill,
    first_draft,
    refill,
    second_draft,
)
from dmast.algebra.gapfill.holdout import hold_out
from dmast.algebra.gapfill.terms import Block, Recipe
from dmast.algebra.gapfill.uncertainty import calibrate, feature_count, features

_SEED = 0
_CALIBRATION_VALUES = 20_000


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    fits: list[tuple["_Sample", Field, FieldModel, Refill]]
    misses: list[np.ndarray]  # for each of the recipe's variables, its errors on the held-out observations

    @property
    def variance(self) -> float:
        """The residual's largest share of the variance in any block."""
        return max((model.variance for _, _, model, _ in self.fits), default=1.0)

    @property
    def score(self) -> float:
        """A mean error over the variables. The RMSE alone would let a few outliers choose."""
        sizes = [np.abs(one) for one in self.misses if len(one)]
        return math.prod((np.square(one).mean() * one.mean()) ** (1 / 3 / len(sizes)) for one in sizes)


def rmse(misses: np.ndarray) -> float | None:
    return math.sqrt(np.square(misses).mean()) if len(misses) else None


class _Sample:
    """A block with some observations hidden, and the pilot refills that its trials share."""

    def __init__(self, block: Block) -> None:
        self.truth = block.values
        self.hidden = hold_out(np.isfinite(block.values), _SEED)
        self.block = replace(block, values=np.where(self.hidden, np.nan, block.values))
        self._drafts: dict[tuple[Recipe, bool], tuple[Field, Draft]] = {}

    def fit(self, recipe: Recipe, brief: bool) -> tuple[Field, FieldModel, Refill]:
        """Fit as `learn_field` does, or from the first draft if `brief`."""
        field, draft = self._draft(recipe, brief)
        field = field.with_recipe(recipe)
        model = draft.fit(field) if brief else draft.settled(field)
        refilled = refill(model, field, ROUGH_ITERATIONS)
        if brief and recipe.rank <= DRAFT_RANK:
            self._drafts[recipe, False] = field, replace(draft, filled=refilled.filled)
        return field, model, refilled

    def _draft(self, recipe: Recipe, first: bool) -> tuple[Field, Draft]:
        simple = (
            replace(recipe, rank=0, layout="cells")
            if first
            else replace(recipe, rank=min(recipe.rank, DRAFT_RANK))
        )
        if (simple, first) not in self._drafts:
            if first:
                field = Field(self.block, simple)
                self._drafts[simple, True] = field, first_draft(field)
            else:
                field, draft = self._draft(recipe, True)
                self._drafts[simple, False] = field, second_draft(field.with_recipe(simple), draft)
        return self._drafts[simple, first]

    def of(self, variable: int, recipe: Recipe, maps: np.ndarray) -> np.ndarray:
        """What broadcasts to (steps, layers, cells), at one variable's hidden observations."""
        steps, _, levels = self.truth.shape[:3]
        hidden = self.hidden[:, variable].reshape(steps, levels, -1)
        whole = np.broadcast_to(maps, (steps, len(recipe.variables) * levels, hidden.shape[2]))
        first = recipe.variables.index(variable) * levels
        return whole[:, first : first + levels][hidden]


class Trials:
    """Fits recipes to the sample without its held-out observations, and scores them on those."""

    def __init__(self, blocks: list[Block], limits: tuple[tuple[float, float], ...]) -> None:
        self._samples, self._limits = list(map(_Sample, blocks)), limits

    def run(self, recipe: Recipe, brief: bool = False) -> Outcome:
        """A brief trial stops a round early. Compare it only with other brief ones."""
        fits = [
            (sample, *sample.fit(recipe, brief))
            for sample in self._samples
            if np.isfinite(sample.block.values[:, recipe.variables]).any()
        ]
        misses = [
            np.concatenate(
                [np.zeros(0), *(self._misses(fit[0], variable, recipe, fit[3])[1] for fit in fits)]
            )
            for variable in recipe.variables
        ]
        return Outcome(recipe, fits, misses)

    def calibrated(self, outcome: Outcome) -> Recipe:
        """The recipe with its error model and its held-out RMSE."""
        recipe, fits = outcome.recipe, outcome.fits
        calibrations = []
        for variable, scaling in zip(recipe.variables, recipe.scalings, strict=True):
            designs, misses, units = [np.zeros((0, feature_count(recipe)))], [np.zeros(0)], [np.zeros(0)]
            for sample, field, model, refilled in fits:
                designs.append(
                    np.column_stack(
                        [sample.of(variable, recipe, one) for one in features(model, field, refilled)]
                    )
                )
                estimate, miss = self._misses(sample, variable, recipe, refilled)
                misses.append(miss)
                units.append(sample.of(variable, recipe, refilled.scale) * scaling.slope(estimate))
            design, miss, unit = np.concatenate(designs), np.concatenate(misses), np.concatenate(units)
            some = slice(None, None, 1 + len(miss) // _CALIBRATION_VALUES)
            calibrations.append(calibrate(design[some], (miss / unit)[some]))
        return replace(
            recipe, calibrations=tuple(calibrations), rmse=recipe.rmse or tuple(map(rmse, outcome.misses))
        )

    def _misses(
        self, sample: _Sample, variable: int, recipe: Recipe, refilled: Refill
    ) -> tuple[np.ndarray, np.ndarray]:
        """The estimates of a variable's hidden observations and their errors, in the data's units."""
        scaling = recipe.scalings[recipe.variables.index(variable)]
        estimate = scaling.backward(sample.of(variable, recipe, refilled.filled), np.dtype(float))
        truth = sample.truth[:, variable][sample.hidden[:, variable]]
        return estimate, estimate.clip(*self._limits[variable]) - truth

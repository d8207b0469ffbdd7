"""Scoring recipes on held-out observations of the sample."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dmast.algebra.gapfill.field import (
    ROUGH_ITERATIONS,
    Field,
    FieldModel,
    Refill,
    absorb,
    pilot,
    refill,
    settle,
)
from dmast.algebra.gapfill.holdout import hold_out
from dmast.algebra.gapfill.terms import Block, Recipe
from dmast.algebra.gapfill.uncertainty import calibrate, features, typical_error

_SEED = 0
_CALIBRATION_VALUES = 20_000


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    fits: list[tuple["_Sample", Field, FieldModel, Refill]]
    scores: np.ndarray  # for each of the recipe's variables; 1 for one with nothing held out

    @property
    def score(self) -> float:
        return math.exp(np.log(self.scores).mean())


class _Sample:
    """A block with some observations hidden, and the pilot refills that its trials share."""

    def __init__(self, block: Block) -> None:
        self.truth = block.values
        self.hidden = hold_out(np.isfinite(block.values), _SEED)
        self.block = replace(block, values=np.where(self.hidden, np.nan, block.values))
        self._pilots: dict[Recipe, tuple[Field, FieldModel, FieldModel, np.ndarray]] = {}

    def start(self, recipe: Recipe) -> tuple[Field, FieldModel, FieldModel, np.ndarray]:
        plain = replace(recipe, rank=0, layout="cells")
        if plain not in self._pilots:
            field = Field(self.block, plain)
            self._pilots[plain] = field, *pilot(field)
        field, *rest = self._pilots[plain]
        return field.with_recipe(recipe), *rest  # type: ignore[return-value]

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

    def run(self, recipe: Recipe) -> Outcome:
        """One round from the pilot: enough to rank recipes."""
        fits = []
        for sample in self._samples:
            if np.isfinite(sample.block.values[:, recipe.variables]).any():
                field, empty, simple, filled = sample.start(recipe)
                model, filled = settle(
                    empty, 1.0, field, filled, field.occupied, simple.residual, 0 if recipe.residual else 1
                )
                fits.append((sample, field, model, refill(model, field, ROUGH_ITERATIONS, filled)))
        return self._scored(recipe, fits)

    def calibrated(self, outcome: Outcome) -> Recipe:
        """The recipe with its error model and held-out RMSE, from a fit taken as far as the real one."""
        recipe, fits = outcome.recipe, []
        for sample, field, _, refilled in outcome.fits:
            _, empty, simple, _ = sample.start(recipe)
            model = absorb(empty, 1.0, field, refilled.filled, field.occupied, simple.residual)
            fits.append((sample, field, model, refill(model, field, recipe.iterations)))
        calibrations, rmse = [], []
        for variable, scaling in zip(recipe.variables, recipe.scalings, strict=True):
            designs, misses, units = (
                [np.zeros((0, 10 if recipe.residual else 3))],
                [np.zeros(0)],
                [np.zeros(0)],
            )
            for sample, field, model, refilled in fits:
                designs.append(
                    np.column_stack(
                        [sample.of(variable, recipe, one) for one in features(model, field, refilled)]
                    )
                )
                estimate, miss = self._misses(sample, variable, recipe, refilled)
                misses.append(miss)
                units.append(
                    sample.of(variable, recipe, typical_error(model, refilled)) * scaling.slope(estimate)
                )
            design, miss, unit = map(np.concatenate, (designs, misses, units))
            some = slice(None, None, 1 + len(miss) // _CALIBRATION_VALUES)
            calibrations.append(calibrate(design[some], (miss / unit)[some]))
            rmse.append(math.sqrt(np.square(miss).mean()) if len(miss) else None)
        return replace(recipe, calibrations=tuple(calibrations), rmse=tuple(rmse))

    def _scored(self, recipe: Recipe, fits: list[tuple[_Sample, Field, FieldModel, Refill]]) -> Outcome:
        scores = np.ones(len(recipe.variables))
        for at, variable in enumerate(recipe.variables):
            parts = [self._misses(sample, variable, recipe, refilled)[1] for sample, *_, refilled in fits]
            misses = np.abs(np.concatenate([np.zeros(0), *parts]))
            if len(misses):
                # The RMSE alone would let a few outliers choose.
                scores[at] = np.square(misses).mean() ** (1 / 3) * misses.mean() ** (1 / 3) + 1e-100
        return Outcome(recipe, fits, scores)

    def _misses(
        self, sample: _Sample, variable: int, recipe: Recipe, refilled: Refill
    ) -> tuple[np.ndarray, np.ndarray]:
        """The estimates of a variable's hidden observations and their errors, in the data's units."""
        scaling = recipe.scalings[recipe.variables.index(variable)]
        estimate = scaling.backward(sample.of(variable, recipe, refilled.filled), np.dtype(float))
        truth = sample.truth[:, variable][sample.hidden[:, variable]]
        return estimate, estimate.clip(*self._limits[variable]) - truth

"""A tile's model: learning it, filling with it, storing it, and following the grid as it grows."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from dmast.algebra.gapfill.baseline import Baseline
from dmast.algebra.gapfill.covariance import Covariance
from dmast.algebra.gapfill.field import FINAL_ITERATIONS, Field, FieldModel, learn_field, refill, welcomed
from dmast.algebra.gapfill.lowrank import LowRank
from dmast.algebra.gapfill.terms import Block, Choices
from dmast.algebra.gapfill.uncertainty import errors

HALO_STEPS = 4  # of context on each side of a slab
WORK_BYTES_PER_VALUE = 72  # of a block, at the peak of `choose`, `learn` or `complete`


def model_bytes_per_cell(rank: int) -> int:
    """An upper bound on a model's size, for each cell of each variable and level."""
    return 4 * (rank + 24)


@dataclass(frozen=True)
class TileModel:
    """For each recipe, its field's model; None until the tile has an observation of it."""

    shape: tuple[int, ...]  # (levels, *space)
    fields: tuple[FieldModel | None, ...]

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"shape": np.array([len(self.fields), *self.shape])}
        for number, model in enumerate(self.fields):
            parts = {part.name: getattr(model, part.name) for part in fields(model)} if model else {}
            for part, state in parts.items():
                for name, value in vars(state).items() if state else ():
                    key = f"{number}.{part}.{name}"
                    arrays |= (
                        {f"{key}.{k}": one for k, one in enumerate(value)}
                        if name == "factors"
                        else {key: value}
                    )
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "TileModel":
        def under(prefix: str) -> dict[str, Any]:
            return {
                key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)
            }

        def field_model(number: int) -> FieldModel | None:
            baseline, low, residual = (under(f"{number}.{part.name}.") for part in fields(FieldModel))
            if not baseline:
                return None
            factors = tuple(low.pop(key) for key in sorted(low) if key.startswith("factors."))
            low_rank = LowRank(factors=factors, **low) if low else None
            return FieldModel(Baseline(**baseline), low_rank, Covariance(**residual))

        count, *shape = arrays["shape"].tolist()
        return cls(tuple(shape), tuple(map(field_model, range(count))))

    def take(self, *indices: np.ndarray) -> "TileModel":
        """The model on other levels and cells: for each axis, each position's old place or -1."""
        models = (model and _moved(model, self.shape, indices) for model in self.fields)
        return TileModel(tuple(map(len, indices)), tuple(models))


def learn(
    model: TileModel | None, block: Block, choices: Choices, fresh: np.ndarray | None = None
) -> TileModel:
    """The model with a block folded in. For an update, `fresh` marks the new steps; the rest is context."""
    old = model.fields if model else (None,) * len(choices.recipes)
    learned = (
        learn_field(one, Field(block, recipe), fresh, choices.forgetting)
        for one, recipe in zip(old, choices.recipes, strict=True)
    )
    return TileModel(block.values.shape[2:], tuple(learned))


def complete(model: TileModel, block: Block, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
    """Unclipped estimates and their errors, shaped like the values; NaN for a layer never observed."""
    shape = block.values.shape
    estimate, error = np.zeros(shape, block.values.dtype), np.zeros(shape, np.float32)
    for one, recipe in zip(model.fields, choices.recipes, strict=True):
        field = Field(block, recipe)
        # Cells, or a whole field, may have their first observations in this block.
        one = welcomed(one, field) if one else learn_field(None, field, None, 1.0)
        if one is None:
            estimate[:, recipe.variables] = error[:, recipe.variables] = np.nan
            continue
        refilled = refill(one, field, FINAL_ITERATIONS)
        filled, deviation = (
            each.reshape(shape[0], -1, *shape[2:]) for each in (refilled.filled, errors(one, field, refilled))
        )
        unseen = ~(one.baseline.age.any(axis=1) | field.known.any(axis=(0, 2))).reshape(-1, shape[2])
        for at, (variable, scaling) in enumerate(zip(recipe.variables, recipe.scalings, strict=True)):
            values = scaling.backward(filled[:, at], estimate.dtype)
            error[:, variable] += deviation[:, at] * (recipe.shares[at] * scaling.slope(values))
            values *= recipe.shares[at]
            estimate[:, variable] += values
            estimate[:, variable, unseen[at]] = error[:, variable, unseen[at]] = np.nan
    return estimate, error


def _moved(model: FieldModel, shape: tuple[int, ...], indices: tuple[np.ndarray, ...]) -> FieldModel:
    variables = len(model.baseline.age) // shape[0]
    layers = np.where(indices[0] < 0, -1, indices[0] + shape[0] * np.arange(variables)[:, None]).ravel()

    def maps(array: np.ndarray) -> np.ndarray:
        """Move (..., layers, cells). Index -1 reads the padding, so that what is new starts at 0."""
        padded = np.pad(array.reshape(-1, *shape), [(0, 0)] + [(0, 1)] * len(shape))
        return padded[np.ix_(np.arange(len(padded)), *indices)].reshape(*array.shape[:-2], len(layers), -1)

    old, low = model.baseline, model.low_rank
    baseline = Baseline(old.gram, *map(maps, (old.coefficients, old.age, old.count, old.squares)))
    if low is not None and len(low.factors) == 1:
        low = replace(low, factors=(maps(model.patterns).reshape(len(low.past), -1).T,))
    elif low is not None:
        rows = zip(low.factors, (layers, *indices[1:]), strict=True)
        low = replace(low, factors=tuple(np.pad(f, [(0, 1), (0, 0)])[index] for f, index in rows))
    return FieldModel(baseline, low, model.residual and model.residual.take(layers))

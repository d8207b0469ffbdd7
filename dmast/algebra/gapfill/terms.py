"""The values that pass between the numerics of a tile and their callers."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Block:
    """Consecutive steps of one tile, in the data's units, with NaN at gaps and on land."""

    values: np.ndarray  # (steps, variables, levels, ny, nx), or (steps, variables, levels, stations)
    days: np.ndarray  # increasing, from an origin that never changes
    positions: np.ndarray | None = None  # stations only: (stations, d) Cartesian coordinates
    threads: int = 1  # how many may work on the block; the result does not depend on it


@dataclass(frozen=True)
class Record:
    """Facts about the whole record."""

    steps: int
    span: float  # days from the first step to the last
    spacing: float  # the median step, in days
    year: float | None  # days in the calendar's year; None if time is plain numbers
    limits: tuple[tuple[float, float], ...]  # (low, high) for each variable
    extremes: tuple[np.ndarray, ...]  # each variable's lowest and highest values, in case the sample has none


@dataclass(frozen=True)
class Settings:
    """The user's overrides. What is None is chosen on held-out observations."""

    rank: int | None = None
    layout: str | None = None
    log: bool | None = None
    residual: bool | None = None
    together: bool | None = None
    forgetting: float = 1.0


@dataclass(frozen=True)
class Scaling:
    """The map from a variable's units to float32 values near 0 ± 1.

    The log scale is asinh(value / knee): a logarithm well above the knee, and defined at zero and below.
    """

    centre: float
    unit: float
    knee: float | None = None

    def forward(self, values: np.ndarray) -> np.ndarray:
        if self.knee is not None:
            values = np.arcsinh(values / self.knee)
        return ((values - self.centre) / self.unit).astype(np.float32, copy=False)

    def backward(self, scaled: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = scaled.astype(dtype, copy=False) * self.unit + self.centre
        return values if self.knee is None else np.sinh(values.clip(-40, 40)) * self.knee

    def slope(self, values: np.ndarray) -> np.ndarray | float:
        """The data's units for each scaled unit, at `values`."""
        return self.unit if self.knee is None else self.unit * np.hypot(values, self.knee)


@dataclass(frozen=True)
class Recipe:
    """How one field is modelled. A field is one variable, or several that inform each other."""

    variables: tuple[int, ...]
    scalings: tuple[Scaling, ...]
    rank: int
    layout: str
    residual: bool
    periods: tuple[float, ...]  # of the baseline's harmonics, in days
    spacing: float  # the usual step, in days: the unit of all time lags
    shares: tuple[float, ...]  # for each variable, this recipe's weight in its fill
    calibrations: tuple[tuple[float, ...], ...] = ()  # for each variable, the weights of the error model
    rmse: tuple[float | None, ...] = ()  # for each variable, on the held-out observations


@dataclass(frozen=True)
class Choices:
    """What `choose` settled on. A variable's fill is the weighted mean over the recipes that hold it."""

    recipes: tuple[Recipe, ...]
    limits: tuple[tuple[float, float], ...]
    forgetting: float

    @property
    def rank(self) -> int:
        """The most components that are kept for any variable."""
        return max(sum(recipe.rank for recipe in self._of(variable)) for variable in range(len(self.limits)))

    def _of(self, variable: int) -> list[Recipe]:
        return [recipe for recipe in self.recipes if variable in recipe.variables]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Choices":
        recipes = [
            {**recipe, "scalings": [Scaling(**scaling) for scaling in recipe["scalings"]]}
            for recipe in saved["recipes"]
        ]
        return cls(
            tuple(Recipe(**{key: _tuples(value) for key, value in recipe.items()}) for recipe in recipes),
            _tuples(saved["limits"]),
            saved["forgetting"],
        )

    def summary(self, variable: int) -> dict[str, Any]:
        """The choices of the recipe that counts most for a variable."""
        shares = {recipe: recipe.shares[recipe.variables.index(variable)] for recipe in self._of(variable)}
        recipe = max(shares, key=shares.__getitem__)
        at = recipe.variables.index(variable)
        return {
            "rank": recipe.rank,
            "layout": recipe.layout,
            "log": recipe.scalings[at].knee is not None,
            "residual": recipe.residual,
            "together": any(len(one.variables) > 1 and share > 0 for one, share in shares.items()),
            "cycles": sorted({"daily" if period <= 1 else "yearly" for period in recipe.periods}),
            "rmse": recipe.rmse[at],
        }


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value

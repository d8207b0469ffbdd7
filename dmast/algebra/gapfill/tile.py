"""Learning and completing one tile."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from dmast.algebra.gapfill.terms import Block, Choices

HALO_STEPS = 4
WORK_BYTES_PER_VALUE = 48


def MODEL_BYTES_PER_CELL(choices: Choices) -> int:
    return 4 * (choices.rank + 12)


@dataclass(frozen=True)
class TileModel:
    sums: np.ndarray

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"sums": self.sums}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "TileModel":
        return cls(**arrays)

    def take(self, *indices: np.ndarray) -> "TileModel":
        padded = np.pad(self.sums, [(0, 0)] * 2 + [(0, 1)] * len(indices))
        return TileModel(padded[(slice(None), slice(None), *np.ix_(*indices))])


def learn(
    model: TileModel | None, block: Block, choices: Choices, fresh: np.ndarray | None = None
) -> TileModel:
    values = block.values if fresh is None else block.values[fresh]
    sums = np.stack([np.isfinite(values).sum(0), np.nansum(values, 0, dtype=float)])
    return TileModel(sums if model is None else sums + model.sums)


def complete(model: TileModel, block: Block, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
    count, total = model.sums
    axes = tuple(range(1, count.ndim))
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(
            count > 0, total / count, total.sum(axes, keepdims=True) / count.sum(axes, keepdims=True)
        )
    seen = np.isfinite(block.values)
    anomaly = np.where(seen, block.values - mean, 0).astype(np.float32)
    width = (0.7, 0, 0, *[2] * (seen.ndim - 3))
    weight = gaussian_filter(seen.astype(np.float32), width)
    estimate = mean + gaussian_filter(anomaly, width) / (weight + 0.01)
    return estimate.astype(block.values.dtype), (anomaly.std() * (1.01 - weight)).astype(np.float32)

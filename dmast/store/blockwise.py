"""Work through a region of a stored array in small blocks that share no chunk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from dmast.blocks.budget import Budget
from dmast.blocks.running import Progress, run

#: Blocks gather chunks up to this many values.
_BLOCK_VALUES = 2**20
_BLOCK_BYTES = 48 * _BLOCK_VALUES  # with all the copies that reading, comparing and compressing make

Block = tuple[slice, ...]


@dataclass(frozen=True)
class Runner:
    """Calls `function(shared, block)` for each block within the budget. The results come in any order."""

    budget: Budget
    client: Any
    progress: Progress | None = None

    def __call__(
        self, stage: str, function: Callable[[Any, Block], Any], shared: Any, blocks: list[Block]
    ) -> list:
        if len(blocks) == 1:
            return [function(shared, blocks[0])]
        width = min(max(self.budget.room() // _BLOCK_BYTES, 1), self.budget.threads)
        results = []
        for result in run(function, shared, blocks, width, self.client):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(blocks))
        return results


def runs(positions: np.ndarray) -> list[slice]:
    """Increasing positions as slices of consecutive ones."""
    parts = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [slice(int(part[0]), int(part[-1]) + 1) for part in parts if part.size]


def cut(region: Sequence[slice], chunks: Sequence[int]) -> list[Block]:
    """Cut a region along the borders of chunks."""
    lengths = list(chunks)
    for axis in reversed(range(len(lengths))):
        needed = -(-region[axis].stop // lengths[axis])
        lengths[axis] *= max(1, min(needed, _BLOCK_VALUES // math.prod(lengths)))
    edges = [
        [part.start, *range((part.start // length + 1) * length, part.stop, length), part.stop]
        for part, length in zip(region, lengths, strict=True)
    ]
    return list(product(*([slice(*pair) for pair in pairwise(along)] for along in edges)))

"""What the tasks of all later passes share, and how they cut a tile's block out of what they have read."""

from dataclasses import dataclass

import numpy as np

from dmast.algebra.gapfill import Block
from dmast.blocks.regions import Region, Source, pick
from dmast.blocks.tiling import Tile, tile_index, tile_name
from dmast.models.filling.session import Session
from dmast.models.filling.state import Group


@dataclass(frozen=True, eq=False)
class Tiles:
    """A cube seen tile by tile."""

    source: Source | Region
    days: np.ndarray
    positions: np.ndarray | None
    group: Group
    excluded: np.ndarray | None
    threads: int  # for the numerics of one tile

    @classmethod
    def of(cls, session: Session, group: Group, at_once: int) -> "Tiles":
        """The `at_once` tiles that a process solves at a time share the threads that would be idle."""
        threads = max(session.budget.threads // at_once, 1)
        return cls(session.source, session.days, session.cube.positions, group, group.excluded, threads)

    def name(self, tile: Tile) -> str:
        return tile_name((self.group.number, *tile))

    def is_seen(self, tile: Tile) -> bool:
        return bool(pick(self.group.seen, tile_index(self.group.tiling, tile)).any())

    def block(self, region: Region, steps: range, tile: Tile) -> Block:
        """The tile's values in `steps`, without any that the user's mask excludes."""
        index = tile_index(self.group.tiling, tile)
        values = region.take(steps, index)
        if self.excluded is not None:
            values = np.where(pick(self.excluded, index), np.nan, values)
        positions = None if self.positions is None else self.positions[index[-1]]
        return Block(
            np.ascontiguousarray(values), self.days[steps.start : steps.stop], positions, self.threads
        )

"""The second pass: each tile folds the slabs into its model, one after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from dmast.algebra.gapfill import TileModel, learn
from dmast.blocks.boxes import Box, box_tiles
from dmast.blocks.job import Pass
from dmast.blocks.regions import Region, read_region
from dmast.blocks.running import each, progressed
from dmast.blocks.slabs import Slab, spread
from dmast.blocks.tiling import Tile
from dmast.models.filling.session import Session
from dmast.models.filling.state import Arrays, Group, Shelf
from dmast.models.filling.tiles import Tiles

#: For each axis and each of its spans, the old span that it comes from and its positions' places there.
Ancestry = Sequence[Sequence[tuple[int, np.ndarray]]]


@dataclass(frozen=True, eq=False)
class Earlier:
    """The models that an update starts from."""

    shelf: Shelf
    fresh: np.ndarray  # the steps that they have not learned yet
    ancestry: Ancestry | None = None  # None if no axis has changed


@dataclass(frozen=True, eq=False)
class _Learning:
    tiles: Tiles
    steps: list[range]  # of the slabs, in the order in which they are learned
    earlier: Earlier | None
    shelf: Shelf | None  # None if the models go back to the driver
    at_once: bool  # whether to read all slabs together
    team: int


def learn_models(
    session: Session,
    group: Group,
    slabs: Sequence[Slab],
    how: Pass,
    shelf: Shelf,
    earlier: Earlier | None = None,
) -> None:
    """Put the model of every tile that has observations on `shelf`.

    An update takes its slabs in order. A fit visits them all over the record, so that the first few are not
    all of one season.
    """
    if earlier is None:
        steps = [slabs[at].steps for at in spread(len(slabs))]
    else:
        steps = [slab.steps for slab in slabs if earlier.fresh[slab.steps.start : slab.steps.stop].any()]
    remote = None if isinstance(shelf, dict) else shelf
    tiles = Tiles.of(session, group, how.width * how.team)
    shared = _Learning(tiles, steps, earlier, remote, how.run > 1, how.team)
    for models in session.run("learning", _learn, shared, product(*how.bands), how):
        for name, arrays in models.items():
            shelf[name] = arrays


def _learn(shared: _Learning, box: Box) -> dict[str, Arrays]:
    tiles, earlier = shared.tiles, shared.earlier
    choices, index = tiles.group.choices, [band.index for band in box]
    assert choices is not None
    models = {tile: _inherit(shared, tile) for tile in box_tiles(box) if tiles.is_seen(tile)}
    source = tiles.source
    if models and shared.at_once:
        source = read_region(source, range(len(tiles.days)), index, shared.team)

    def fold(region: Region, steps: range, tile: Tile) -> None:
        fresh = None if earlier is None else earlier.fresh[steps.start : steps.stop]
        models[tile] = learn(models[tile], tiles.block(region, steps, tile), choices, fresh)

    for steps in shared.steps if models else ():
        for _ in each(
            partial(fold, read_region(source, steps, index, shared.team), steps), models, shared.team
        ):
            progressed(1 / (len(shared.steps) * len(models)))
    learned: dict[str, Arrays] = {}
    for tile in list(models):
        if (model := models.pop(tile)) is not None:
            (learned if shared.shelf is None else shared.shelf)[tiles.name(tile)] = model.to_arrays()
    return learned


def _inherit(shared: _Learning, tile: Tile) -> TileModel | None:
    if shared.earlier is None:
        return None
    places = None
    if shared.earlier.ancestry is not None:
        tile, places = zip(
            *(axis[n] for axis, n in zip(shared.earlier.ancestry, tile, strict=True)), strict=True
        )
    arrays = shared.earlier.shelf.get(shared.tiles.name(tile))
    if arrays is None:
        return None
    model = TileModel.from_arrays(arrays)
    return model if places is None else model.take(*places)

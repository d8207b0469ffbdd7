"""The first pass: the census, which also copies a source whose chunks do not suit the tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from dmast.blocks.census import Census, Extremes
from dmast.blocks.job import Pass
from dmast.blocks.regions import Region, Source, boxes_between, read_region, regular_edges
from dmast.errors import DmastError
from dmast.models.filling.session import Session
from dmast.models.filling.state import Group


@dataclass(frozen=True, eq=False)
class _Counting:
    source: Source | Region
    excluded: np.ndarray | None
    copy: zarr.Array | None


def new_copy(session: Session, scratch: Store, name: str, chunks: tuple[int, ...]) -> zarr.Array:
    """An uncompressed array for the census to copy the source to."""
    shape, dtype = session.cube.shape, session.cube.dtype
    config: Any = {"write_empty_chunks": True}
    return zarr.create_array(
        scratch, name=name, shape=shape, dtype=dtype, chunks=chunks, compressors=None, config=config
    )


def take_census(session: Session, group: Group, how: Pass, copy: zarr.Array | None = None) -> Census:
    """Count the observations. With `copy`, the session reads from that afterwards."""
    session.load_if_small()
    shape = session.cube.shape
    boxes = boxes_between((how.boxes[0], *how.boxes[2:]))
    census, shared = Census.blank(shape), _Counting(session.source, group.excluded, copy)
    for box, part in session.run("reading", _count, shared, boxes, how):
        census.add(part, box)
    if copy is not None:
        session.source, session.staged = Source.of_array(copy, regular_edges(shape, copy.chunks)), True
    session.empty = census.counts == 0
    return census


def _count(shared: _Counting, box: tuple[slice, ...]) -> tuple[tuple[slice, ...], Census]:
    steps, index = range(box[0].start, box[0].stop), [np.arange(part.start, part.stop) for part in box[1:]]
    values = read_region(shared.source, steps, index).take(steps, index)
    if shared.copy is not None:
        shared.copy[box[0], :, *box[1:]] = values
    return box, Census.of(values, None if shared.excluded is None else shared.excluded[box[1:]])


def refuse_markers(group: Group, limits: dict[str, tuple[float, float]]) -> None:
    """Refuse a value that looks like a mark for gaps, unless the user's own `limits` close round it."""
    for name, extremes in zip(group.names, group.extremes, strict=True):
        if found := extremes.marker():
            if name in limits and -np.inf < limits[name][0] <= found[0] <= limits[name][1] < np.inf:
                continue
            refuse_marker(name, extremes, ", or if it is real, give both --limits (limits=)")


def refuse_marker(name: str, extremes: Extremes, alternative: str = "") -> None:
    if found := extremes.marker():
        value, count, low, high = found
        raise DmastError(
            f"{name} holds {value:.7g} ({count:,} times), far from its other values, {low:.4g} to "
            f"{high:.4g}; mark it as a gap with --missing {value:.7g} (missing={value:.7g}){alternative}"
        )

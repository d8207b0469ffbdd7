"""Cutting levels and space into overlapping tiles, and following them as the data grow.

Each axis is cut on its own into weighted spans, and a tile is one span of each axis. The weights of an
axis sum to one at every position, so that weighted sums of tiles have no seams.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

OVERLAP = 16
_ONE_TILE_CELLS, _LONGEST_SIDE, _SIDE = 20_000, 512, 128
_STATIONS, _LEVELS = 500, 4
_VALUES_PER_STEP = 2**16  # a tile takes fewer levels where it would hold more than this
_SLACK = 1.25  # how far a tile may outgrow its size before it is split

Tile = tuple[int, ...]  # the number of one span of each axis


@dataclass(frozen=True, eq=False)
class Axis:
    """The spans of one axis. A span that wraps round the globe starts with the axis's last positions."""

    home: np.ndarray  # for each position, the span to whose core it belongs
    spans: tuple[np.ndarray, ...]  # the positions of each span, overlap included
    weights: tuple[np.ndarray, ...]

    @property
    def size(self) -> int:
        return len(self.home)

    @cached_property
    def widest(self) -> int:
        return max(map(len, self.spans))

    @cached_property
    def core(self) -> int:
        return int(np.bincount(self.home).max())

    def to_array(self) -> np.ndarray:
        head = [self.size, len(self.spans), *map(len, self.spans)]
        return np.concatenate([head, self.home, *self.spans, *self.weights], dtype=np.float64)

    @classmethod
    def from_array(cls, packed: np.ndarray) -> "Axis":
        size, count = int(packed[0]), int(packed[1])
        lengths = packed[2 : 2 + count].astype(int).tolist()
        home, *rest = np.split(packed[2 + count :], np.cumsum([size, *lengths, *lengths])[:-1])
        return cls(home.astype(int), tuple(span.astype(int) for span in rest[:count]), tuple(rest[count:]))


Tiling = tuple[Axis, ...]  # levels, then y and x or stations


@dataclass(frozen=True)
class Space:
    """What a tiling follows from."""

    shape: tuple[int, ...]  # (variables, levels, *space)
    periodic: bool = False
    positions: np.ndarray | None = None
    side: int | None = None  # the user's limit on a tile's side, or on its stations
    overlap: int = OVERLAP


def tiles(tiling: Tiling) -> Iterator[Tile]:
    return product(*(range(len(axis.spans)) for axis in tiling))


def tile_index(tiling: Tiling, tile: Tile) -> tuple[np.ndarray, ...]:
    return tuple(axis.spans[number] for axis, number in zip(tiling, tile, strict=True))


def tile_name(tile: Tile) -> str:
    return "-".join(map(str, tile))


def cut(space: Space) -> Tiling:
    """The tiling of new data."""
    return _tiling([np.zeros(size, int) for size in space.shape[1:]], space, slack=1)


def regrow(tiling: Tiling, moved: Sequence[np.ndarray], space: Space) -> Tiling:
    """The tiling of grown data. `moved` has, for each axis, the old place of each position or -1.

    A new position joins the tile of its nearest old one, and a tile that has grown too large is split.
    """
    homes = []
    for number, (axis, old) in enumerate(zip(tiling, moved, strict=True)):
        points = _points(space, number)
        points = np.arange(len(old))[:, None] if points is None else points
        known = np.flatnonzero(old >= 0)
        nearest = known[_tree(points[known]).query(points)[1]]
        homes.append(axis.home[np.where(old >= 0, old, old[nearest])])
    return _tiling(homes, space, _SLACK)


def ancestors(old: Axis, new: Axis, moved: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """For each new span, the old span that shares most with it, and each position's place there or -1."""
    found = []
    for number, span in enumerate(new.spans):
        core = moved[(new.home == number) & (moved >= 0)]
        parent = int(np.bincount(old.home[core], minlength=1).argmax())
        place = np.full(old.size + 1, -1)
        place[old.spans[parent]] = np.arange(len(old.spans[parent]))
        same = np.array_equal(moved[span], old.spans[parent])  # a span that wraps may hold a cell twice
        found.append((parent, np.arange(len(span)) if same else place[moved[span]]))
    return found


def _tiling(homes: list[np.ndarray], space: Space, slack: float) -> Tiling:
    variables, _, *sizes = space.shape
    axes = []
    for number, (home, side) in enumerate(zip(homes[1:], _sides(space), strict=True), 1):
        wraps = space.periodic and number == len(sizes) == 2
        overlap = min(space.overlap, side // 3, len(home) // 2) if len(sizes) == 2 else side // 4
        whole = len(home) <= side and not home.any()
        home = home if whole else _split(home, side - overlap, slack, _points(space, number))
        points = _points(space, number)
        axes.append(_line(home, overlap, wraps) if points is None else _patches(home, overlap, points))
    levels = _VALUES_PER_STEP // (variables * math.prod(axis.widest for axis in axes))
    return (_line(_split(homes[0], min(max(levels, 1), _LEVELS), 1, None), 0, False), *axes)


def _sides(space: Space) -> list[int]:
    """The longest span along each axis of space."""
    sizes = space.shape[2:]
    if space.side is not None or len(sizes) == 1:
        return [space.side or _STATIONS] * len(sizes)
    if math.prod(sizes) <= _ONE_TILE_CELLS and max(sizes) <= _LONGEST_SIDE:
        return list(sizes)
    return [min(max(_SIDE, _SIDE**2 // other), _LONGEST_SIDE) for other in reversed(sizes)]


def _points(space: Space, axis: int) -> np.ndarray | None:
    return None if axis == 0 or space.positions is None else np.nan_to_num(space.positions)


def _tree(points: np.ndarray) -> Any:
    from scipy.spatial import KDTree  # slow to import, and grids seldom need it

    return KDTree(points)


def _split(home: np.ndarray, most: int, slack: float, points: np.ndarray | None) -> np.ndarray:
    """Split each core of over `slack × most` positions into cores of at most `most`, and renumber them."""
    cores: list[np.ndarray] = []
    for core in _cores(home):
        count = math.ceil(len(core) / most) if len(core) > slack * most else 1
        if points is None:
            stride = math.ceil(len(core) / count)  # equal cores, so that they can be a store's chunks
            cores += [core[start : start + stride] for start in range(0, len(core), stride)]
        else:
            cores += _bisect(core, count, points)
    home = np.empty_like(home)
    for number, core in enumerate(cores):
        home[core] = number
    return home


def _cores(home: np.ndarray) -> list[np.ndarray]:
    parts = np.split(np.argsort(home, kind="stable"), np.cumsum(np.bincount(home))[:-1])
    return [part for part in parts if len(part)]


def _bisect(core: np.ndarray, count: int, points: np.ndarray) -> list[np.ndarray]:
    if count == 1:
        return [core]
    along = points[core, np.ptp(points[core], axis=0).argmax()]
    core, half = core[np.argsort(along, kind="stable")], count // 2
    middle = len(core) * half // count
    return _bisect(core[:middle], half, points) + _bisect(core[middle:], count - half, points)


def _line(home: np.ndarray, overlap: int, wraps: bool) -> Axis:
    """Each span is its core and the `overlap` positions before it, where it fades into its neighbour."""
    size, spans, weights = len(home), [], []
    for core in _cores(home):
        start, stop = core[0] - overlap, core[-1] + 1
        span = np.arange(start if wraps else max(start, 0), stop)
        weight = np.ones(len(span))
        if overlap and (wraps or core[0] > 0):
            weight *= _fade((span - start + 0.5) / overlap)
        if overlap and (wraps or stop < size):
            weight *= _fade((stop - span - 0.5) / overlap)
        spans.append(span % size)
        weights.append(weight)
    return _normalised(home, spans, weights)


def _patches(home: np.ndarray, overlap: int, points: np.ndarray) -> Axis:
    """Each span is its core and the `overlap` stations nearest to it, whose weights fall with distance."""
    cores = _cores(home)
    if len(cores) == 1 or overlap == 0:
        return _normalised(home, cores, [np.ones(len(core)) for core in cores])
    everyone, spans, weights = _tree(points), [], []
    for number, core in enumerate(cores):
        count = min(len(points), 4 * (len(core) + overlap))
        near = everyone.query(points[core].mean(axis=0), count)[1]
        near = near[home[near] != number]
        distance = _tree(points[core]).query(points[near])[0]
        rim = near[np.argsort(distance, kind="stable")[:overlap]]
        span = np.concatenate([core, rim])
        weight = np.concatenate([np.ones(len(core)), _fade(1 - (np.arange(len(rim)) + 0.5) / len(rim))])
        spans.append(np.sort(span))
        weights.append(weight[np.argsort(span)])
    return _normalised(home, spans, weights)


def _fade(share: np.ndarray) -> np.ndarray:
    return np.sin(np.pi / 2 * np.minimum(share, 1)) ** 2


def _normalised(home: np.ndarray, spans: list[np.ndarray], weights: list[np.ndarray]) -> Axis:
    total = np.bincount(np.concatenate(spans), np.concatenate(weights))
    return Axis(home, tuple(spans), tuple(w / total[span] for span, w in zip(spans, weights, strict=True)))

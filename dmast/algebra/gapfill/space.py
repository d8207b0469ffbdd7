"""The cells of a tile: a basis that makes stationary covariances diagonal, and filters that measure them.

Arrays here have the cells, flattened, on their last axis.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

_RANGES = (0.5, 1, 2, 4, 8, 16, 32)  # in cells, or in distances between neighbouring stations
_ASPECTS = (1 / 4, 1 / 2, 1, 2, 4)
_EXPONENTS = (2, 3.5)
_NEIGHBOURS = (1, 2, 3, 4, 8, 16, 32, 64)

# A difference is (order, lag). A filter on a grid is one difference along y and one along x.
_NONE = (0, 1)
_ALONG = ((1, 1), (2, 1), (2, 2), (1, 3), (2, 4), (1, 8), (1, 16), (1, 32))
_FILTERS = (
    (_NONE, _NONE),
    *(pair for one in _ALONG for pair in ((one, _NONE), (_NONE, one))),
    *((one, one) for one in ((1, 1), (2, 1), (1, 2), (1, 4))),
)


@dataclass(frozen=True, eq=False)
class Subspace:
    """The transforms to and from some of a basis's coefficients."""

    modes: np.ndarray
    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]


class Space(ABC):
    """`stencils` is (filters, probes). The first filter is the value itself."""

    shape: tuple[int, ...]
    stencils: np.ndarray
    reach: np.ndarray  # how far each filter extends
    finest: int  # the filter that differences neighbours; 0 if there are none

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    @abstractmethod
    def spectra(self) -> np.ndarray:
        """(shapes, size): a dictionary of spectra in the basis, each of unit variance. The first is white."""

    @property
    @abstractmethod
    def response(self) -> np.ndarray:
        """(filters, shapes): the variance of each filter under each spectrum."""

    @abstractmethod
    def forward(self, maps: np.ndarray) -> np.ndarray:
        """Coefficients in the orthonormal basis."""

    @abstractmethod
    def inverse(self, coefficients: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def blur(self, maps: np.ndarray, width: float) -> np.ndarray:
        """A weighted mean of each cell's surroundings."""

    @abstractmethod
    def probes(self, cells: np.ndarray) -> np.ndarray:
        """(probes, cells): the cells that the stencils read from each of `cells`; `size` where outside."""

    def subspace(self, needed: np.ndarray) -> "Subspace":
        """A cheaper transform that has at least the `needed` coefficients. Equal ones are one object."""
        return self._whole

    @cached_property
    def _whole(self) -> "Subspace":
        return Subspace(np.arange(self.size), self.forward, self.inverse)

    def pool(self, sums: np.ndarray) -> np.ndarray:
        """Share sums between cells that are alike enough to have one variance."""
        return sums

    def spread(self, maps: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Keep the known cells of each map, and give the others a mean of the nearest known ones."""
        if known.all():
            return maps
        both = np.stack([np.where(known, maps, 0), known]).astype(np.float32)
        total, weight = both.mean(axis=-1, keepdims=True) * 1e-6 + sum(
            self.blur(both, width) / width**3 for width in (1, 3, 9)
        )
        return np.where(known, maps, total / np.maximum(weight, 1e-20))


def space_of(shape: tuple[int, ...], positions: np.ndarray | None) -> Space:
    """The space of a grid, or of stations at `positions` where those are known."""
    if len(shape) == 2:
        return _grid(shape)
    return _stations(math.prod(shape), None if positions is None else np.asarray(positions, float).tobytes())


@lru_cache(maxsize=4)
def _grid(shape: tuple[int, int]) -> Space:
    return Grid(shape)


@lru_cache(maxsize=8)
def _stations(size: int, positions: bytes | None) -> Space:
    return Unplaced(size) if positions is None else Stations(np.frombuffer(positions).reshape(size, -1))


class Grid(Space):
    """A rectangle of cells, in the cosine basis. A small transform is fastest as two GEMMs."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        taps = [
            {(dy, dx): wy * wx for dy, wy in _taps(*along_y) for dx, wx in _taps(*along_x)}
            for along_y, along_x in _FILTERS
        ]
        offsets = sorted({offset for one in taps for offset in one})
        self._offsets = np.array(offsets).T[:, :, None]
        self.stencils = np.array([[one.get(offset, 0) for offset in offsets] for one in taps], np.float32)
        self.reach = np.array([max(order * lag for order, lag in pair) for pair in _FILTERS])
        self.finest = 1 if shape[0] > 1 else 2 if shape[1] > 1 else 0

    @cached_property
    def spectra(self) -> np.ndarray:
        ky, kx = (_gain(size, 1, 1).astype(np.float32) for size in self.shape)
        shapes = [np.ones(self.shape, np.float32)] + [
            (1 + 2 * length**2 / exponent * (ky[:, None] * aspect + kx / aspect)) ** -exponent
            for length in _RANGES
            for aspect in _ASPECTS
            for exponent in _EXPONENTS
        ]
        spectra = np.reshape(shapes, (len(shapes), -1))
        return spectra / spectra.mean(axis=1, keepdims=True)

    @cached_property
    def response(self) -> np.ndarray:
        ny, nx = self.shape
        gains = [np.outer(_gain(ny, *along_y), _gain(nx, *along_x)).ravel() for along_y, along_x in _FILTERS]
        return (np.array(gains, np.float32) @ self.spectra.T).astype(float) / self.size

    def forward(self, maps: np.ndarray) -> np.ndarray:
        return _lowest_cosines(self.shape, self.shape).forward(maps)

    def inverse(self, coefficients: np.ndarray) -> np.ndarray:
        return _lowest_cosines(self.shape, self.shape).inverse(coefficients)

    def subspace(self, needed: np.ndarray) -> Subspace:
        reach = [int(index.max(initial=0)) + 1 for index in np.nonzero(needed.reshape(self.shape))]
        kept = [min(size, 16 * math.ceil(count / 16)) for count, size in zip(reach, self.shape, strict=True)]
        return _lowest_cosines(self.shape, tuple(kept) if math.prod(kept) < 0.7 * self.size else self.shape)

    def blur(self, maps: np.ndarray, width: float) -> np.ndarray:
        left, right = (_gaussian(size, width) for size in self.shape)
        return _along_both(maps, left, right)

    def pool(self, sums: np.ndarray) -> np.ndarray:
        return self.blur(sums, 1.3)

    def probes(self, cells: np.ndarray) -> np.ndarray:
        ny, nx = self.shape
        (dy, dx), (y, x) = self._offsets, np.divmod(cells, nx)
        return np.where((y < ny - dy) & (x < nx - dx), cells + (dy * nx + dx), self.size)


@lru_cache(maxsize=128)
def _lowest_cosines(shape: tuple[int, int], kept: tuple[int, int]) -> Subspace:
    left, right = (cosines(size)[:count] for size, count in zip(shape, kept, strict=True))
    left_back, right_forth = np.ascontiguousarray(left.T), np.ascontiguousarray(right.T)

    def inverse(coefficients: np.ndarray) -> np.ndarray:
        rows = left_back @ coefficients.reshape(-1, *kept)
        return (rows.reshape(-1, kept[1]) @ right).reshape(*coefficients.shape[:-1], math.prod(shape))

    modes = np.arange(math.prod(shape)).reshape(shape)[: kept[0], : kept[1]].ravel()
    return Subspace(modes, lambda maps: _along_both(maps, left, right_forth), inverse)


def _along_both(maps: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    rows = (maps.reshape(-1, len(right)) @ right).reshape(-1, left.shape[1], right.shape[1])
    return (left @ rows).reshape(*maps.shape[:-1], len(left) * right.shape[1])


class Stations(Space):
    """Irregular cells, in the eigenbasis of an exponential covariance between their positions."""

    def __init__(self, positions: np.ndarray) -> None:
        size = len(positions)
        self.shape = (size,)
        distance = np.linalg.norm(positions[:, None] - positions, axis=-1)
        # A station without a position is far from all the others.
        nearest = np.where(distance > 0, distance, np.inf).min(axis=1)
        unit = np.median(nearest[nearest < np.inf]) if nearest.min() < np.inf else 1.0
        distance = np.nan_to_num(distance / unit, nan=1e4)
        np.fill_diagonal(distance, -1)
        ranks = [0, *(min(rank, size - 1) for rank in _NEIGHBOURS)]
        self._neighbours = np.argsort(distance, axis=1, kind="stable")[:, ranks].T
        np.fill_diagonal(distance, 0)
        self._distance = distance
        self._basis = np.linalg.eigh(np.exp(-self._distance / 8))[1].astype(np.float32)
        own, *others = np.eye(len(ranks), dtype=np.float32)
        self.stencils = np.array([own, *(own - other for other in others), own - np.mean(others[:4], axis=0)])
        self.reach, self.finest = np.sqrt([*ranks, 1]), int(size > 1)

    @cached_property
    def spectra(self) -> np.ndarray:
        scaled = [(self._distance / length).clip(max=40).astype(np.float32) for length in _RANGES]
        kernels = [kernel for far in scaled for kernel in (np.exp(-far), (1 + far) * np.exp(-far))]
        shapes = [np.einsum("ie,ie->e", self._basis, kernel @ self._basis) for kernel in kernels]
        return np.array([np.ones(self.size, np.float32), *shapes]).clip(1e-6)

    @cached_property
    def response(self) -> np.ndarray:
        gains = np.square(np.tensordot(self.stencils, self._basis[self._neighbours], 1)).mean(axis=1)
        return (gains @ self.spectra.T).astype(float)

    def forward(self, maps: np.ndarray) -> np.ndarray:
        return _times(maps, self._basis)

    def inverse(self, coefficients: np.ndarray) -> np.ndarray:
        return _times(coefficients, self._basis.T)

    def blur(self, maps: np.ndarray, width: float) -> np.ndarray:
        weights = _bell(self._distance / width)
        return _times(maps, weights / weights.sum(axis=0))

    def probes(self, cells: np.ndarray) -> np.ndarray:
        return self._neighbours[:, cells]


class Unplaced(Space):
    """Series with no known positions. Only the low-rank part ties them together."""

    def __init__(self, size: int) -> None:
        self.shape = (size,)
        self.stencils = np.ones((1, 1), np.float32)
        self.reach, self.finest = np.zeros(1), 0

    @property
    def spectra(self) -> np.ndarray:
        return np.ones((1, self.size), np.float32)

    @property
    def response(self) -> np.ndarray:
        return np.ones((1, 1))

    def forward(self, maps: np.ndarray) -> np.ndarray:
        return maps.copy()

    def inverse(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients.copy()

    def blur(self, maps: np.ndarray, width: float) -> np.ndarray:
        return np.repeat(maps.mean(axis=-1, keepdims=True), self.size, axis=-1)

    def probes(self, cells: np.ndarray) -> np.ndarray:
        return cells[None]


@cache
def cosines(size: int) -> np.ndarray:
    """The orthonormal DCT-II matrix."""
    matrix = np.cos(np.pi / size * np.outer(np.arange(size), np.arange(size) + 0.5))
    return (matrix / np.linalg.norm(matrix, axis=1, keepdims=True)).astype(np.float32)


def _times(maps: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (maps.reshape(-1, len(matrix)) @ matrix).reshape(maps.shape)


def _taps(order: int, lag: int) -> list[tuple[int, int]]:
    return [(k * lag, (-1) ** k * math.comb(order, k)) for k in range(order + 1)]


def _gain(size: int, order: int, lag: int) -> np.ndarray:
    """The power that a difference passes at each cosine's frequency."""
    return (2 - 2 * np.cos(np.pi * lag / size * np.arange(size))) ** order


def _bell(distance: np.ndarray) -> np.ndarray:
    # Cut off, since subnormal numbers would slow the GEMM.
    return np.where(distance < 4.5, np.exp(-0.5 * distance.clip(max=5) ** 2), 0).astype(np.float32)


@lru_cache(maxsize=64)
def _gaussian(size: int, width: float) -> np.ndarray:
    weights = _bell(np.abs(np.subtract.outer(np.arange(size), np.arange(size))) / width)
    return weights / weights.sum(axis=0).max()

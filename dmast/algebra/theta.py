"""Θ, the new part of a tensor, as blocks; and the statistics of one block that the solver sums.

A statistic returns a dict. Its keys are names, or (mode, start, stop) for some rows of a mode, so that
dicts from any blocks add up key by key and hold only the rows that those blocks touch.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dmast.algebra.kernel import Box, Factors, contract, cut, model_tiles, unmasked
from dmast.errors import DmastError

Sums = dict[Any, Any]
Statistic = Callable[..., Sums]

# Between these magnitudes, the squares of values and of their rounding errors are normal float32 numbers.
_SAFE_RANGE = (1e-9, 1e9)
_LARGEST = 1e120  # sums of squares must fit float64


@dataclass(frozen=True)
class Block:
    """float32 values, NaN at gaps, in multiples of `unit`, at the place `box` in the tensor."""

    values: np.ndarray
    box: Box
    unit: float = 1.0
    peak: float = 1.0  # the largest magnitude, in the data's units

    @classmethod
    def of(cls, values: np.ndarray, offset: Sequence[int]) -> "Block":
        """Take any real array. Masked and infinite values become gaps. Ordinary float32 is not copied."""
        values = unmasked(values)
        values = np.asarray(values, None if values.dtype.kind == "f" else np.float32)
        box = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
        peak = _peak(values)
        if math.isinf(peak):
            values = np.where(np.isinf(values), np.nan, values)
            peak = _peak(values)
        if peak > _LARGEST:
            raise DmastError(f"the tensor holds a value of size {peak:.3g}; mark gaps with NaN, or rescale")
        if _is_safe(peak):
            return cls(np.ascontiguousarray(values, np.float32), box, 1.0, peak)
        return cls((values / peak).astype(np.float32, order="C"), box, peak, peak)

    def suited_to(self, model: Factors) -> "Block":
        """The block in a unit that is safe also for these rows of a model, which may dwarf its values."""
        peak = max(self.peak, math.prod(map(_peak, model)))
        if _is_safe(peak / self.unit):
            return self
        return Block((self.values * np.float64(self.unit / peak)).astype(np.float32), self.box, peak, peak)

    def rows(self, factors: Factors) -> list[np.ndarray]:
        """This block's rows of `factors`."""
        return [factor[part] for factor, part in zip(factors, self.box, strict=True)]

    def key(self, mode: int) -> tuple[int, int, int]:
        """The key of sums over this block's rows of `mode`."""
        return mode, self.box[mode].start, self.box[mode].stop

    def __sizeof__(self) -> int:
        return self.values.nbytes


def _is_safe(peak: float) -> bool:
    return not peak or _SAFE_RANGE[0] <= peak <= _SAFE_RANGE[1]


def _peak(values: np.ndarray) -> float:
    return float(max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)))


class Theta(Protocol):
    """All of a tensor of `shape` but its corner `old`, wherever its blocks are kept."""

    shape: tuple[int, ...]
    old: tuple[int, ...]

    def total(self, statistic: Statistic, *arguments: Any) -> Sums:
        """The sum of `statistic(block, *arguments)` over all blocks."""


@dataclass
class LocalTheta:
    """Θ with its blocks in this process."""

    shape: tuple[int, ...]
    old: tuple[int, ...]
    blocks: Sequence[Block]

    def total(self, statistic: Statistic, *arguments: Any) -> Sums:
        return sum_over(self.blocks, statistic, arguments)


def sub_tensors(old: Sequence[int], shape: Sequence[int]) -> list[Box]:
    """The boxes of Θ: up to 2^N − 1 combinations of old and new rows, without the all-old one."""
    halves = [(slice(0, before), slice(before, now)) for before, now in zip(old, shape, strict=True)]
    _, *boxes = itertools.product(*halves)
    return [box for box in boxes if all(part.stop > part.start for part in box)]


def sum_over(blocks: Iterable[Block], statistic: Statistic, arguments: Sequence[Any]) -> Sums:
    """Add up a statistic of some blocks."""
    return add(statistic(block, *arguments) for block in blocks)


def add(parts: Iterable[Sums]) -> Sums:
    """Add sums key by key, leaving the parts as they are."""
    total: Sums = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total[key] + value if key in total else value
    return total


def gather(sums: Sums, mode: int, shape: tuple[int, ...]) -> np.ndarray:
    """Lay the sums for the rows of `mode` into one array of `shape`."""
    rows = np.zeros(shape)
    for key, value in sums.items():
        if isinstance(key, tuple) and key[0] == mode:
            rows[key[1] : key[2]] += value
    return rows


def residual_sums(block: Block, factors: Factors, modes: Sequence[int], refill: Factors | None) -> Sums:
    """The kernel's results for one block, in the data's units."""
    rows = block.rows(factors)
    model = None if refill is None else rows if refill is factors else block.rows(refill)
    if model is not None:
        block = block.suited_to(model)
    if block.unit == 1:
        squares, products = contract(block.values, rows, modes, model)
    else:
        root, scales = block.unit ** (1 / len(rows)), [_peak(row) or 1.0 for row in rows]
        rows = [row / scale for row, scale in zip(rows, scales, strict=True)]
        squares, products = contract(block.values, rows, modes, model and [row / root for row in model])
        products = {n: part * (block.unit * (math.prod(scales) / scales[n])) for n, part in products.items()}
    return {"squares": squares * block.unit**2} | {block.key(mode): products[mode] for mode in modes}


def moments(block: Block) -> Sums:
    """The observations' sum and sum of squares, and their count in each row of each mode."""
    values = block.values
    counts = [np.zeros(size) for size in values.shape]
    total = squares = 0.0
    for box in cut(values.shape, 1 << 16):
        tile = values[box]
        observed = (tile == tile).astype(np.float32)
        for mode, part in enumerate(box):
            counts[mode][part] += np.einsum(observed, list(range(tile.ndim)), [mode])
        known = np.fmin(tile, np.fmax(tile, np.zeros_like(observed))).ravel().astype(float)
        total += float(known.sum())
        squares += float(known @ known)
    sums: Sums = {"sum": total * block.unit, "squares": squares * block.unit**2}
    return sums | {block.key(mode): count for mode, count in enumerate(counts)}


def gap_change(block: Block, before: Factors, after: Factors) -> Sums:
    """The squared change in the gaps from one model to the next, and the gaps' squared size before it."""
    change = size = 0.0
    pairs = zip(model_tiles(block.rows(before)), model_tiles(block.rows(after)), strict=True)
    for (box, earlier), (_, later) in pairs:
        gaps = np.isnan(block.values[box])
        later -= earlier
        later *= gaps
        earlier *= gaps
        change += float(np.vdot(later, later))
        size += float(np.vdot(earlier, earlier))
    return {"change": change, "size": size}


@dataclass(frozen=True)
class Tally:
    """What one pass over Θ finds out before the fit."""

    counts: list[np.ndarray]  # for each mode, the observations in each row
    sizes: list[np.ndarray]  # for each mode, the entries of Θ in each row
    total: float
    squares: float

    @classmethod
    def of(cls, theta: Theta) -> "Tally":
        sums = theta.total(moments)
        counts = [gather(sums, mode, (size,)) for mode, size in enumerate(theta.shape)]
        sizes = [np.full(size, float(math.prod(theta.shape) // size)) for size in theta.shape]
        for size, old in zip(sizes, theta.old, strict=True):
            size[:old] -= math.prod(theta.old) // max(old, 1)
        return cls(counts, sizes, sums["sum"], sums["squares"])

    @property
    def count(self) -> float:
        return float(self.counts[0].sum())

    @property
    def size(self) -> float:
        return float(self.sizes[0].sum())

    @property
    def share(self) -> float:
        """The share of Θ that is observed."""
        return self.count / self.size

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.squares / self.count - self.mean**2, 0.0))

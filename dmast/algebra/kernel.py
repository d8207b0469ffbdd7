"""The solver's kernel: refill one block and contract it with the factors, a cache-sized tile at a time.

A block is seen as a matrix: its leading modes are the rows and its trailing modes the columns. The model,
and the contraction towards either side, are then one float32 GEMM each. Khatri-Rao products are formed
for one panel of at most 2048 rows and columns at a time.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

Factors = Sequence[np.ndarray]
Box = tuple[slice, ...]

# Four float32 tiles fit a core's second-level cache. A panel's Khatri-Rao products serve many tiles.
_TILE_VALUES = 48 << 10
_TILE_COLUMNS = 512
_PANEL_SIDE = 2048


def contract(
    values: np.ndarray, factors: Factors, modes: Sequence[int], refill: Factors | None = None
) -> tuple[float, dict[int, np.ndarray]]:
    """Return a block's squared residual, and the residual's MTTKRP with `factors` for each of `modes`.

    The residual is `values` minus the CP model `refill`, and zero at NaN. The refilled block of eq. 15
    is that model plus this residual, and the model's own MTTKRP needs only Grams. Contracting the
    residual alone keeps float32 rounding in proportion to the misfit, not to the data.

    With no `refill` the block must be complete. It is contracted as it is, and the first result is 0.
    """
    split, row_boxes, column_boxes = _panels(values.shape)
    matrix = values.reshape(math.prod(values.shape[:split]), -1)
    shared = refill is factors
    factors = _single(factors)
    model = [] if refill is None or shared else _single(refill)
    sums = {mode: np.zeros(factors[mode].shape) for mode in modes}
    to_rows, to_columns = any(mode < split for mode in modes), any(mode >= split for mode in modes)
    squares = 0.0
    for columns, column_range in column_boxes:
        trailing = _rows(factors[split:], columns)
        right = khatri_rao(trailing)
        right_model = khatri_rao(_rows(model[split:], columns)) if model else right
        for rows, row_range in row_boxes:
            leading = _rows(factors[:split], rows)
            left = khatri_rao(leading)
            panel = matrix[row_range, column_range]
            if refill is None:
                by_row = panel @ right if to_rows else None
                by_column = panel.T @ left if to_columns else None
            else:
                left_model = khatri_rao(_rows(model[:split], rows)) if model else left
                misfit, by_row, by_column = _contract_residual(
                    panel, left_model, right_model, left if to_columns else None, right if to_rows else None
                )
                squares += misfit
            if by_row is not None:
                _spread(by_row, leading, rows, 0, sums)
            if by_column is not None:
                _spread(by_column, trailing, columns, split, sums)
    return squares, sums


def _contract_residual(
    panel: np.ndarray,
    left_model: np.ndarray,
    right_model: np.ndarray,
    left: np.ndarray | None,
    right: np.ndarray | None,
) -> tuple[float, np.ndarray | None, np.ndarray | None]:
    """With E = panel − left_model · right_modelᵀ: ‖E‖², E · right and Eᵀ · left."""
    by_row = None if right is None else np.zeros((len(panel), right.shape[1]), np.float32)
    by_column = None if left is None else np.zeros((panel.shape[1], left.shape[1]), np.float32)
    squares = 0.0
    width = _even_step(panel.shape[1], max(_TILE_COLUMNS, _TILE_VALUES // len(panel)))
    height = _even_step(len(panel), _TILE_VALUES // width)
    for first in range(0, panel.shape[1], width):
        columns = slice(first, first + width)
        strip, across = panel[:, columns], np.ascontiguousarray(right_model[columns].T)
        residual, bound, zeros = _scratch(height, strip.shape[1])
        for top in range(0, len(panel), height):
            rows = slice(top, top + height)
            tile = strip[rows]
            if len(tile) < height:
                residual, bound, zeros = _scratch(*tile.shape)
            np.matmul(left_model[rows], across, out=residual)
            np.subtract(tile, residual, out=residual)
            # fmax and fmin pass over NaN, so this pair turns NaN into 0 with neither a mask nor a branch.
            np.fmax(residual, zeros, out=bound)
            np.fmin(residual, bound, out=residual)
            squares += float(np.vdot(residual, residual))
            if right is not None and by_row is not None:
                by_row[rows] += residual @ right[columns]
            if left is not None and by_column is not None:
                by_column[columns] += residual.T @ left[rows]
    return squares, by_row, by_column


class _Scratch(threading.local):
    """Each thread's two work tiles and tile of zeros. They start on a cache line, for whole vector loads."""

    def __init__(self) -> None:
        memory = np.zeros(3 * _TILE_VALUES + 16, np.float32)
        self._tiles = memory[-memory.ctypes.data % 64 // 4 :][: 3 * _TILE_VALUES].reshape(3, -1)

    def __call__(self, height: int, width: int) -> np.ndarray:
        return self._tiles[:, : height * width].reshape(3, height, width)


_scratch = _Scratch()


def refilled(values: np.ndarray, factors: Factors) -> np.ndarray:
    """Return a copy of `values` whose gaps hold the model's values (eq. 15)."""
    result = np.array(unmasked(values))
    for box, model in model_tiles(factors) if result.dtype.kind == "f" else ():
        np.copyto(result[box], model, where=~np.isfinite(result[box]), casting="same_kind")
    return result


def unmasked(values: np.ndarray) -> np.ndarray:
    """A masked array with NaN for its mask. Any other array as it is."""
    if not np.ma.isMaskedArray(values):
        return values
    return np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)


def model_tiles(factors: Factors) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the CP model of `factors` a tile at a time, each with its place."""
    shape = tuple(len(factor) for factor in factors)
    split, _, column_boxes = _panels(shape)
    for columns, _ in column_boxes:
        right = khatri_rao(_rows(factors[split:], columns))
        for rows in cut(shape[:split], _TILE_VALUES // len(right)):
            box = rows + columns
            model = khatri_rao(_rows(factors[:split], rows)) @ right.T
            yield box, model.reshape([part.stop - part.start for part in box])


def khatri_rao(factors: Factors) -> np.ndarray:
    """The column-wise Kronecker product, with the last factor's rows varying fastest."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[:, None] * factor).reshape(-1, factor.shape[1])
    return product


def _spread(partial: np.ndarray, factors: Factors, box: Box, first: int, sums: dict[int, np.ndarray]) -> None:
    """Finish the MTTKRP of the modes on one side of a panel, from the contraction of its other side."""
    order = len(factors)
    shaped = partial.reshape(*(len(factor) for factor in factors), -1)
    for axis in range(order):
        if first + axis in sums:
            others = [item for k in range(order) if k != axis for item in (factors[k], [k, order])]
            part = np.einsum(shaped, list(range(order + 1)), *others, [axis, order]) if others else shaped
            sums[first + axis][box[axis]] += part


def _single(factors: Factors) -> list[np.ndarray]:
    return [np.ascontiguousarray(factor, np.float32) for factor in factors]


def _rows(factors: Factors, box: Box) -> list[np.ndarray]:
    return [factor[part] for factor, part in zip(factors, box, strict=True)]


@lru_cache(maxsize=256)
def _panels(shape: tuple[int, ...]) -> tuple[int, list[tuple[Box, slice]], list[tuple[Box, slice]]]:
    """Choose the first mode of the columns, so that both sides are long, and cut each side into boxes."""
    # In a tie the rows get more modes: short rows make each tile one run in memory.
    split = min(range(len(shape) - 1, 0, -1), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    return split, _side(shape[:split]), _side(shape[split:])


def _side(shape: tuple[int, ...]) -> list[tuple[Box, slice]]:
    """Boxes of one side, each with its range among the matrix's rows or columns."""
    boxes = cut(shape, _PANEL_SIDE)
    ends = [0, *itertools.accumulate(math.prod(part.stop - part.start for part in box) for box in boxes)]
    return list(zip(boxes, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))


def cut(shape: Sequence[int], limit: int) -> list[Box]:
    """Cut `shape` into even boxes of at most `limit` values, each of them one run in row-major order."""
    parts: list[list[slice]] = []
    for size in reversed(shape):
        step = _even_step(size, limit)
        parts.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        limit = limit // step if step == size else 1
    return list(itertools.product(*parts))


def _even_step(size: int, limit: int) -> int:
    return math.ceil(size / math.ceil(size / max(limit, 1))) if size else 1

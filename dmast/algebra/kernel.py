"""The solver's kernel: refill one block and contract it with the factors, a cache-sized tile at a time.

A tile is seen as a matrix: its leading modes are the rows and its trailing modes the columns. The model,
and the contraction towards either side, are then one float32 GEMM each. Khatri-Rao products are formed
for one tile's rows or columns only.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

Factors = Sequence[np.ndarray]
Box = tuple[slice, ...]

_TILE_VALUES = 1 << 17
_TILE_COLUMNS = 1024


def contract(
    values: np.ndarray, factors: Factors, modes: Sequence[int], refill: Factors | None = None
) -> tuple[float, dict[int, np.ndarray]]:
    """Return a block's squared residual, and the residual's MTTKRP with `factors` for each of `modes`.

    The residual is `values` minus the CP model `refill`, and zero at NaN. The refilled block of eq. 15
    is that model plus this residual, and the model's own MTTKRP needs only Grams. Contracting the
    residual alone keeps float32 rounding in proportion to the misfit, not to the data.

    With no `refill` the block must be complete. It is contracted as it is, and the first result is 0.
    """
    split, row_boxes, column_boxes = _tiles(values.shape)
    shared = refill is factors
    factors = _single(factors)
    model = [] if refill is None else factors if shared else _single(refill)
    sums = {mode: np.zeros(factors[mode].shape) for mode in modes}
    to_rows, to_columns = any(mode < split for mode in modes), any(mode >= split for mode in modes)
    scratch = np.empty((3, min(values.size, _TILE_VALUES)), np.float32)
    scratch[2] = 0
    squares = 0.0
    for columns in column_boxes:
        trailing = _rows(factors[split:], columns)
        right = khatri_rao(trailing)
        right_model = khatri_rao(_rows(model[split:], columns)) if model and not shared else right
        by_column = np.zeros(right.shape)
        for rows in row_boxes:
            leading = _rows(factors[:split], rows)
            left = khatri_rao(leading)
            tile = values[rows + columns]
            if model:
                left_model = left if shared else khatri_rao(_rows(model[:split], rows))
                matrix = _residual(tile, left_model, right_model, scratch)
                squares += float(np.vdot(matrix, matrix))
            else:
                matrix = tile.reshape(len(left), len(right))
            if to_rows:
                _spread(matrix @ right, leading, rows, 0, sums)
            if to_columns:
                by_column += matrix.T @ left
        if to_columns:
            _spread(by_column, trailing, columns, split, sums)
    return squares, sums


def refilled(values: np.ndarray, factors: Factors) -> np.ndarray:
    """Return a copy of `values` whose gaps hold the model's values (eq. 15)."""
    result = np.array(values)
    for box, model in model_tiles(factors):
        np.copyto(result[box], model, where=~np.isfinite(result[box]), casting="same_kind")
    return result


def model_tiles(factors: Factors) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the CP model of `factors` a tile at a time, each with its place."""
    split, row_boxes, column_boxes = _tiles(tuple(len(factor) for factor in factors))
    for columns in column_boxes:
        right = khatri_rao(_rows(factors[split:], columns))
        for rows in row_boxes:
            box = rows + columns
            model = khatri_rao(_rows(factors[:split], rows)) @ right.T
            yield box, model.reshape([part.stop - part.start for part in box])


def khatri_rao(factors: Factors) -> np.ndarray:
    """The column-wise Kronecker product, with the last factor's rows varying fastest."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[:, None] * factor).reshape(-1, factor.shape[1])
    return product


def _residual(tile: np.ndarray, left: np.ndarray, right: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    residual, bound, zeros = scratch[:, : tile.size]
    matrix = np.matmul(left, right.T, out=residual.reshape(len(left), len(right)))
    shaped = residual.reshape(tile.shape)
    np.subtract(tile, shaped, out=shaped)
    # fmax and fmin pass over NaN, so this pair turns NaN into 0 with neither a mask nor a branch.
    np.fmax(residual, zeros, out=bound)
    np.fmin(residual, bound, out=residual)
    return matrix


def _spread(partial: np.ndarray, factors: Factors, box: Box, first: int, sums: dict[int, np.ndarray]) -> None:
    """Finish the MTTKRP of the modes on one side of a tile, from the contraction of its other side."""
    order = len(factors)
    shaped = partial.reshape(*(len(factor) for factor in factors), -1)
    for axis in range(order):
        if first + axis in sums:
            others = [item for k in range(order) if k != axis for item in (factors[k], [k, order])]
            part = np.einsum(shaped, list(range(order + 1)), *others, [axis, order]) if others else shaped
            sums[first + axis][box[axis]] += part


def _single(factors: Factors) -> list[np.ndarray]:
    return [np.asarray(factor, np.float32) for factor in factors]


def _rows(factors: Factors, box: Box) -> list[np.ndarray]:
    return [factor[part] for factor, part in zip(factors, box, strict=True)]


@lru_cache(maxsize=256)
def _tiles(shape: tuple[int, ...]) -> tuple[int, list[Box], list[Box]]:
    """Choose where rows end and columns begin, so that both are long, and cut each side into boxes."""
    split = min(range(1, len(shape)), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    width = max(_TILE_COLUMNS, _TILE_VALUES // max(math.prod(shape[:split]), 1))
    columns = cut(shape[split:], width)
    widest = math.prod(part.stop for part in columns[0]) if columns else 1
    return split, cut(shape[:split], _TILE_VALUES // widest), columns


def cut(shape: Sequence[int], limit: int) -> list[Box]:
    """Cut `shape` into even boxes of at most `limit` values, keeping the last modes whole if it can."""
    parts: list[list[slice]] = []
    for size in reversed(shape):
        step = math.ceil(size / math.ceil(size / max(limit, 1))) if size else 1
        parts.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        limit //= step
    return list(itertools.product(*parts))

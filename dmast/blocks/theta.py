"""Θ on Dask: workers hold its blocks and add up their statistics in a tree. The driver sees only the sum."""

import itertools
import math
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed, delayed

from dmast.algebra.kernel import Factors, refilled, unmasked
from dmast.algebra.theta import Block, LocalTheta, Statistic, Sums, Theta, add
from dmast.blocks.budget import Budget, Memory, active_client, find_budget, format_memory
from dmast.blocks.threads import one_blas_thread
from dmast.blocks.workers import check_workers
from dmast.errors import DmastError

#: A sub-tensor: where it starts, and its values.
Piece = tuple[tuple[int, ...], np.ndarray | da.Array]

#: Small chunks are merged into blocks of a size in this range, so that a task is worth its scheduling.
BLOCK_VALUES = (1 << 20, 1 << 26)
_FAN_IN = 8
_COPIES_OF_A_BLOCK = 4  # as stored, decoded, merged, and in float32
_COPIES_OF_THE_FACTORS = 24  # iterates, gradients, search directions, ADMM's state, and sums on their way


def open_theta(
    pieces: Sequence[Piece], shape: tuple[int, ...], old: tuple[int, ...], rank: int, memory: Memory
) -> Theta:
    """Cut sub-tensors into blocks. NumPy's are one block each, and stay in this process."""
    if all(isinstance(values, np.ndarray) for _, values in pieces):
        return LocalTheta(shape, old, [Block.of(np.asanyarray(values), at) for at, values in pieces])
    client = active_client()
    check_workers(client)
    budget = find_budget(memory, client)
    arrays, room = _plan([values for _, values in pieces], 8 * rank * sum(shape), budget)
    blocks: list[Delayed] = []
    kept = []
    for (origin, _), array in zip(pieces, arrays, strict=True):
        # Optimised on its own, a sub-tensor's slicing becomes part of the read where the source allows it.
        for values, (offset, size) in zip(array.to_delayed().flat, _chunk_boxes(array), strict=True):
            if (room := room - 4 * size) >= 0:
                kept.append(len(blocks))
            blocks.append(delayed(Block.of)(values, tuple(np.add(origin, offset).tolist())))
    for at, block in zip(kept, dask.persist(*(blocks[at] for at in kept)), strict=True):
        blocks[at] = block
    return DaskTheta(shape, old, blocks)


@dataclass
class DaskTheta:
    """Θ as Dask tasks. A block that is not kept, or whose worker dies, is read again."""

    shape: tuple[int, ...]
    old: tuple[int, ...]
    blocks: Sequence[Delayed]

    def total(self, statistic: Statistic, *arguments: Any) -> Sums:
        call = _shared(_Call(statistic, arguments))
        sums = [delayed(_apply)(call, block) for block in self.blocks]
        while len(sums) > 1:
            sums = [delayed(add)(sums[at : at + _FAN_IN]) for at in range(0, len(sums), _FAN_IN)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # scattered factors die with a worker
            return dask.compute(sums[0], optimize_graph=False)[0]


@dataclass(frozen=True)
class _Call:
    statistic: Statistic
    arguments: tuple[Any, ...]


def _shared(value: Any) -> Delayed:
    """A value as one node of a graph, which each worker fetches once."""
    return delayed(value, name=f"factors-{uuid.uuid4().hex}", traverse=False)


def _apply(call: _Call, block: Block) -> Sums:
    with one_blas_thread():
        return call.statistic(block, *call.arguments)


def _plan(arrays: Sequence[Any], factor_bytes: int, budget: Budget) -> tuple[list[da.Array], float]:
    """The sub-tensors in blocks, and the bytes that are left for keeping blocks."""
    held = _COPIES_OF_THE_FACTORS * factor_bytes
    room, at_once = budget.room(held), _COPIES_OF_A_BLOCK * budget.threads
    even = sum(array.size for array in arrays) // (2 * budget.processes * budget.threads)
    target = min(np.clip(even, *BLOCK_VALUES), room // (4 * at_once * 8))
    merged = [
        array.rechunk("auto", block_size_limit=int(target) * array.itemsize)
        if 4 * math.prod(array.chunksize) <= target
        else array
        for array in arrays
    ]
    working = at_once * max(math.prod(array.chunksize) * max(array.itemsize, 4) for array in merged)
    if working > room:
        raise DmastError(
            f"this fit needs {format_memory(budget.total(working, held))} ({format_memory(held)} a process "
            f"for the factors, {format_memory(working)} for chunks at work) and has "
            f"{format_memory(budget.memory)}; raise memory=, or use smaller chunks or a lower rank"
        )
    return merged, (room - working) * budget.processes


def _chunk_boxes(array: da.Array) -> list[tuple[tuple[int, ...], int]]:
    """Each chunk's offset and number of values, in row-major order."""
    offsets = [[0, *itertools.accumulate(sizes[:-1])] for sizes in array.chunks]
    sizes = map(math.prod, itertools.product(*array.chunks))
    return list(zip(itertools.product(*offsets), sizes, strict=True))


def refill_lazily(values: da.Array, factors: Factors) -> da.Array:
    """`values` with the model in its gaps, chunk by chunk."""
    order = values.ndim
    operands: list[Any] = [values, tuple(range(order))]
    for mode, factor in enumerate(factors):
        operands += [da.from_array(factor, chunks=(values.chunks[mode], -1)), (mode, order)]
    meta = unmasked(values._meta)
    return da.blockwise(_refill, tuple(range(order)), *operands, concatenate=True, meta=meta)


def _refill(values: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    with one_blas_thread():
        return refilled(values, factors)

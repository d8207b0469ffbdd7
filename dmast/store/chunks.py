"""The shape of a store's chunks."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

#: An update rewrites the chunks of its last few steps, so chunks are short in time.
SHORTEST = 8
#: Each chunk costs about as much as compressing this many values.
VALUES = 2**17
_SIDE, _FEW_CELLS = 128, 1024


def store_chunks(dims: Sequence[Hashable], block: Sequence[int], time: Hashable) -> tuple[int, ...]:
    """Chunks for an array that is written in blocks of the shape `block`.

    A chunk spans a block in space. It has 8 steps, doubled on small maps while that divides the block.
    """
    sizes = dict(zip(dims, block, strict=True))
    cells = math.prod(size for dim, size in sizes.items() if dim != time)
    steps = SHORTEST
    while 2 * steps * cells <= VALUES and sizes[time] % (2 * steps) == 0:
        steps *= 2
    return tuple(steps if dim == time else size for dim, size in sizes.items())


def carried_chunks(shape: Sequence[int], limit: int = 8 * VALUES) -> tuple[int, ...]:
    """Chunks of at most `limit` values for any other array: leading dimensions are cut first."""
    chunks = [max(size, 1) for size in shape]
    for axis in range(len(chunks)):
        chunks[axis] = max(1, min(chunks[axis], limit // math.prod(chunks[axis + 1 :])))
    return tuple(chunks)


def regrown_chunks(
    chunks: Mapping[Any, int], sizes: Mapping[Any, int], time: Hashable, space: Sequence[Hashable]
) -> tuple[int, ...]:
    """The chunks of a field that has grown to `sizes`: the old ones, unless they are now far too small."""
    cells = math.prod(chunks[dim] for dim in space)
    wider = {dim: min(sizes[dim], _SIDE) for dim in space}
    if cells >= _FEW_CELLS or math.prod(wider.values()) < 4 * cells:
        return tuple(chunks.values())
    return tuple({**chunks, **wider, time: SHORTEST}.values())

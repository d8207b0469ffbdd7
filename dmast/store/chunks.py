"""The shape of a store's chunks."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

#: An update rewrites the chunks of its last few steps, so chunks are short in time.
SHORTEST = 8
#: Up to this many values, a chunk costs more as a file than it does to compress.
VALUES = 2**18
#: The least length of a coordinate's chunks, so that a record which starts short does not end in tiny files.
LABELS = 2**14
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


def carried_chunks(sizes: Mapping[Any, int], time: Hashable | None = None) -> tuple[int, ...]:
    """Chunks for any other array. Leading dimensions are cut first, and `time` gets room to grow."""
    chunks = {dim: max(size, 1) for dim, size in sizes.items()}
    if time in chunks:  # whatever the length of the record: an update rewrites the last chunk
        step = math.prod(chunks.values()) // chunks[time]
        chunks = {time: 1} | chunks | {time: max(min(VALUES // step, LABELS), 1)}
    dims = list(chunks)
    for axis, dim in enumerate(dims):
        room = 8 * VALUES // math.prod(chunks[later] for later in dims[axis + 1 :])
        chunks[dim] = max(1, min(chunks[dim], room))
    return tuple(chunks[dim] for dim in sizes)


def regrown_chunks(
    chunks: Mapping[Any, int], sizes: Mapping[Any, int], time: Hashable, space: Sequence[Hashable]
) -> tuple[int, ...]:
    """The chunks of a field that has grown to `sizes`: the old ones, unless they are now far too small."""
    cells = math.prod(chunks[dim] for dim in space)
    wider = {dim: min(sizes[dim], _SIDE) for dim in space}
    if cells >= _FEW_CELLS or math.prod(wider.values()) < 4 * cells:
        return tuple(chunks.values())
    return tuple({**chunks, **wider, time: SHORTEST}.values())

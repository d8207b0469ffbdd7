"""Several sources of one variable, each on its own labels, as a single lazy array on merged labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from dmast.labels.output import Flag
from dmast.labels.stack import as_slice

_PIECE_VALUES = 2**18
_BLANKS = {"f": np.nan, "M": "NaT", "m": "NaT", "O": "", "U": "", "S": b"", "T": ""}


@dataclass(frozen=True, eq=False)
class Layer:
    """One source. `positions` give, for each merged position of a dimension, its own position or -1."""

    variable: xr.Variable
    positions: Mapping[Any, np.ndarray]
    flag: xr.Variable | None = None  # of a filled field: only its observations count

    def paint(self, out: np.ndarray, key: Mapping[Any, np.ndarray]) -> None:
        """Write this layer's values into `out`, the merged region `key`, except where it has gaps."""
        own = {dim: self.positions[dim][at] if dim in self.positions else at for dim, at in key.items()}
        for held in self._pieces(own):
            self._paint(out, held, {dim: at[held[dim]] for dim, at in own.items()})

    def _pieces(self, own: Mapping[Any, np.ndarray]) -> Iterator[dict[Any, np.ndarray]]:
        """Small parts of a region that share no chunk, so that reading it takes little more than its size."""
        chunks, values, parts = source_chunks(self.variable), 1, {}
        for dim in reversed(self.variable.dims):
            held = np.flatnonzero(own[dim] >= 0)
            length = chunks[dim] * max(_PIECE_VALUES // (values * chunks[dim]), 1)
            number = own[dim][held] // length if len(held) > length else np.zeros(len(held), int)
            parts[dim] = [held[number == each] for each in np.unique(number)]
            values *= max(min(len(held), length), 1)
        for piece in product(*(parts[dim] for dim in own)):
            yield dict(zip(own, piece, strict=True))

    def _paint(self, out: np.ndarray, held: Mapping[Any, np.ndarray], own: Mapping[Any, np.ndarray]) -> None:
        values = _read(self.variable, own)
        present = values == values if self.flag is None else _read(self.flag, own) == Flag.OBSERVED
        runs = [as_slice(at) for at in held.values()]
        if all(isinstance(run, slice) for run in runs):
            np.copyto(out[(*runs, ...)], values, casting="unsafe", where=present)
        else:
            region = np.ix_(*held.values())
            out[region] = np.where(present, values, out[region])


def source_chunks(variable: xr.Variable) -> dict[Any, int]:
    """The lengths of the pieces in which a variable's values are read; 1 where any part costs only itself."""
    chunks = {dim: max(lengths) for dim, lengths in variable.chunksizes.items()}
    chunks = chunks or variable.encoding.get("preferred_chunks", {})
    return {dim: max(int(np.max(chunks.get(dim, 1))), 1) for dim in variable.dims}


def _read(variable: xr.Variable, key: Mapping[Any, np.ndarray]) -> np.ndarray:
    """Read positions that come in any order by reading them in increasing order."""
    distinct = {dim: np.unique(at, return_inverse=True) for dim, at in key.items()}
    region = variable.isel({dim: as_slice(at) for dim, (at, _) in distinct.items()})
    values = region.compute(scheduler="synchronous").transpose(*key).values
    for axis, (_, order) in enumerate(distinct.values()):
        if not np.array_equal(order, np.arange(len(order))):
            values = values.take(order, axis)
    return values


class Overlay(xr.backends.BackendArray):
    """Later layers cover earlier ones, but for their gaps. What none holds is `blank`: a gap, or zero."""

    def __init__(
        self, layers: Sequence[Layer], sizes: Mapping[Any, int], dtype: np.dtype, blank: Any = None
    ) -> None:
        self.blank = _BLANKS.get(dtype.kind, 0) if blank is None else blank
        self.layers, self.dims, self.shape, self.dtype = layers, tuple(sizes), tuple(sizes.values()), dtype

    def to_variable(self, attrs: Mapping | None = None) -> xr.Variable:
        return xr.Variable(self.dims, indexing.LazilyIndexedArray(self), attrs)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple) -> np.ndarray:
        wanted = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        region = dict(zip(self.dims, map(np.atleast_1d, wanted), strict=True))
        out = np.full([len(at) for at in region.values()], self.blank, self.dtype)
        for layer in self.layers:
            layer.paint(out, region)
        return out.reshape([len(at) for at in wanted if np.ndim(at)])

"""A stack as an xarray variable, which stays in memory, in Dask or in its files, as its inputs were."""

import numpy as np
import xarray as xr

from dmast.labels.gaps import RANGE_ATTRS, float_type
from dmast.labels.stack import Stack

_CF_ENCODING = (
    *("dtype", "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"),
    *("units", "calendar", "bounds", "grid_mapping", "char_dim_name"),
)


def shared_encoding(variables: list[xr.Variable]) -> dict:
    """How the values are stored, if that is the same in every input."""
    encodings = [{key: v.encoding[key] for key in _CF_ENCODING if key in v.encoding} for v in variables]
    return encodings[0] if len(set(map(repr, encodings))) == 1 else {}


def join(stack: Stack) -> xr.Variable:
    """The variable, with the attributes of the first piece. A field loses those about its storage."""
    own = [piece.variable for piece in stack.pieces]
    if all(variable.chunks is not None and stack.time in variable.dims for variable in own) and stack.whole:
        joined = _joined_in_dask(stack)
    elif any(variable.chunks is not None for variable in own):
        joined = stack.to_variable().chunk(
            dict(own[0].chunksizes, **{stack.time: "auto"}) if own[0].chunks else {}
        )
    elif all(variable._in_memory for variable in own) or stack.dtype.kind not in "iufb":
        joined = stack.to_variable().load()
    else:
        joined = stack.to_variable()
    joined.attrs = dict(own[0].attrs)
    if stack.pieces[0].rule is None:
        joined.encoding = shared_encoding(own) if stack.whole else {}
    else:
        joined.attrs = {key: value for key, value in joined.attrs.items() if key not in RANGE_ATTRS}
        joined.encoding = {key: value for key, value in own[0].encoding.items() if key == "grid_mapping"}
    if not joined._in_memory and joined.chunks is None:
        joined.encoding["preferred_chunks"] = _source_chunks(own[0], stack)
    return joined


def _joined_in_dask(stack: Stack) -> xr.Variable:
    cleaned = [
        p.variable.copy(data=p.variable.data.map_blocks(p.rule.apply, dtype=float_type(p.variable.dtype)))
        if p.rule
        else p.variable
        for p in stack.pieces
    ]
    laid = xr.Variable.concat([variable.transpose(*stack.dims) for variable in cleaned], stack.time)
    if np.array_equal(stack.target, np.arange(len(stack.target))):
        return laid
    order = np.argsort(stack.target, kind="stable")
    _, first, counts = np.unique(stack.target[order], return_index=True, return_counts=True)
    joined = laid.isel({stack.time: order[first]})
    for repeat in range(1, counts.max() if stack.dtype.kind == "f" else 0):
        joined = joined.fillna(laid.isel({stack.time: order[first + np.minimum(repeat, counts - 1)]}))
    return joined


def _source_chunks(variable: xr.Variable, stack: Stack) -> dict[str, int]:
    """The lengths of the pieces in which a file hands out its values."""
    sizes = {stack.time: 1} | {str(dim): size for dim, size in variable.sizes.items()}
    # Values that are not chunked lie in C order, so any run along the first dimension is cheap to read.
    contiguous = {variable.dims[0]: 1} if stack.time in variable.dims else {}
    stored = variable.encoding.get("preferred_chunks") or contiguous
    return {dim: min(int(np.max(stored.get(dim, sizes[dim]))), sizes[dim]) for dim in stack.dims}

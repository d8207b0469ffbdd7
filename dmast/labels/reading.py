"""`read`: the one way in for every input, from Python and from each command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.axes import find_space
from dmast.labels.combine import Combined, combine
from dmast.labels.cube import Cube
from dmast.labels.mask import find_mask, lay_out_mask
from dmast.labels.opening import decode, expand, open_file
from dmast.labels.parts import Part
from dmast.labels.redact import redact
from dmast.labels.times import to_days, year_length

_FIELDS_PER_CUBE = 4
_UNNAMED = "value"


@dataclass(frozen=True, eq=False)
class Data:
    """Clean input: decoded, with NaN in every gap, and time increasing with each step once."""

    dataset: xr.Dataset  # the fields and all that is carried through, in the user's dimensions
    time: str
    days: np.ndarray  # true time, float64; see `times.to_days`
    year: float | None  # days in the calendar's year, or None if time is plain numbers
    cubes: tuple[Cube, ...]
    paths: tuple[str, ...]  # the files and stores behind it

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for cube in self.cubes for name in cube.names)

    def isel(self, steps: slice | np.ndarray) -> "Data":
        """Some of the steps, without reading them."""
        dataset = self.dataset.isel({self.time: steps})
        cubes = [
            replace(c, variables={name: dataset.variables[name] for name in c.names}) for c in self.cubes
        ]
        return replace(self, dataset=dataset, days=self.days[steps], cubes=tuple(cubes))


Input = xr.Dataset | xr.DataArray | str | os.PathLike
Source = Input | Sequence[Input] | Data


def read(
    source: Source,
    *,
    variables: str | Sequence[str] | None = None,
    time: str | None = None,
    space: str | Sequence[str] | None = None,
    missing: float | Sequence[float] | None = (),
    mask: str | os.PathLike | xr.DataArray | None = None,
) -> Data:
    """Open and clean input. Files and Dask arrays stay lazy, and the input is never changed.

    `variables` are the fields to fill (by default, all along time). `time` and `space` name dimensions that
    cannot be told from their attributes or names. `missing` are values that mark gaps without being
    declared. `mask` is true or non-zero where gaps are to be filled: a variable's name, a file, or an array.
    """
    if isinstance(source, Data):
        return source
    parts, paths = _open(source)
    wanted = [variables] if isinstance(variables, str) else variables
    markers = [] if missing is None else np.ravel(missing).astype(float).tolist()
    combined = combine(parts, time, wanted, markers)
    for part in parts:
        if part.close:
            part.close()
    dataset = combined.dataset
    named = space.split(",") if isinstance(space, str) else space
    if named and (
        len(set(named)) != len(named) or len(named) > 2 or set(named) - (set(dataset.dims) - {combined.time})
    ):
        others = ", ".join(str(dim) for dim in dataset.dims if dim != combined.time)
        raise DmastError(f"--space takes one or two of the dimensions {others}, not {','.join(named)}")
    cubes = _cubes(combined, named, None if mask is None else find_mask(dataset, mask, combined.time))
    labels = dataset[combined.time]
    return Data(dataset, combined.time, to_days(labels), year_length(labels), cubes, tuple(paths))


def _open(source: Input | Sequence[Input]) -> tuple[list[Part], list[str]]:
    inputs = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not inputs:
        raise DmastError("the list of inputs is empty")
    parts, held = [], []
    for number, item in enumerate(inputs, 1):
        if isinstance(item, xr.DataArray):
            item = item.to_dataset(name=_UNNAMED if item.name is None else str(item.name))
        if isinstance(item, xr.Dataset):
            named = item.rename_vars(
                {name: str(name) for name in item.data_vars if not isinstance(name, str)}
            )
            origin = "the input" if len(inputs) == 1 else f"input {number}"
            parts.append(Part(decode(named, times=False), origin))
            held += [o.encoding["source"] for o in (item, *item.data_vars.values()) if "source" in o.encoding]
        elif not isinstance(item, str | os.PathLike):
            raise DmastError(f"expected a Dataset, a DataArray, a path or a URL, not {type(item).__name__}")
    paths = expand(item for item in inputs if isinstance(item, str | os.PathLike))
    for path in paths:
        dataset = open_file(path)
        # An open file holds memory: a cache, and if it has strings the pages that were read (see netcdf.py).
        costly = len(paths) > 1 or any(v.dtype.kind in "UT" for v in dataset.variables.values())
        close = dataset._close if costly and os.path.isfile(path) else None
        parts.append(Part(dataset, redact(path), close))
        if close:
            close()
    return parts, list(dict.fromkeys(paths + held))


def _cubes(combined: Combined, named: Sequence[str] | None, mask: xr.DataArray | None) -> tuple[Cube, ...]:
    dataset, time = combined.dataset, combined.time
    groups: dict[frozenset, list[str]] = {}
    for name in combined.valid:
        if dataset.variables[name].size == 0:
            raise DmastError(f"{name} holds no values: its shape is {dataset.variables[name].shape}")
        groups.setdefault(frozenset(dataset.variables[name].dims), []).append(name)
    cubes = []
    for names in groups.values():
        dims = [str(dim) for dim in dataset.variables[names[0]].dims if dim != time]
        space = find_space(dataset, dims, named)
        extra = tuple(dim for dim in dims if dim not in space.dims)
        cells = None if mask is None else lay_out_mask(mask, dataset, extra, space.dims)
        for start in range(0, len(names), _FIELDS_PER_CUBE):
            own = names[start : start + _FIELDS_PER_CUBE]
            fields = {name: dataset.variables[name] for name in own}
            valid = tuple(combined.valid[name] for name in own)
            cubes.append(Cube(fields, time, extra, space.dims, space.periodic, space.positions, cells, valid))
    return tuple(cubes)

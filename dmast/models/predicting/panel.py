"""The fields that share a space, as arrays of (variables, steps, cells), and back under their labels.

Each level of each field is one variable: ALTO's third mode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from dmast.algebra.alto.graph import laplacian_of, similarity_of
from dmast.errors import DmastError
from dmast.labels import Cube, Data, build_output
from dmast.labels.align import Alignment, align
from dmast.labels.axes import find_axis, on_globe
from dmast.labels.fields import filled_fields
from dmast.labels.overlay import Layer, Overlay
from dmast.labels.times import to_days, year_length
from dmast.models.predicting.checks import check_similarity

_ALL = slice(None)
_ANY = (-np.inf, np.inf)


@dataclass(frozen=True, eq=False)
class Panel:
    like: xr.Dataset  # the fields as placeholders of no length in time, and all that does not depend on time
    names: list[str]
    time: str
    space: tuple[str, ...]

    @property
    def cells(self) -> int:
        return prod(self.like.sizes[dim] for dim in self.space)

    @property
    def variables(self) -> int:
        return self.places()[self.names[-1]].stop

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(self.like.variables[name].dtype for name in self.names))

    def extra(self, name: str) -> tuple[str, ...]:
        return tuple(
            str(dim) for dim in self.like.variables[name].dims if dim not in (self.time, *self.space)
        )

    def places(self) -> dict[str, slice]:
        """Where each field's levels lie among the variables."""
        counts = [prod(self.like.sizes[dim] for dim in self.extra(name)) for name in self.names]
        ends = np.cumsum(counts).tolist()
        return {name: slice(end - n, end) for name, n, end in zip(self.names, counts, ends, strict=True)}

    def cube(self, name: str, variable: xr.Variable) -> Cube:
        return Cube({name: variable}, self.time, self.extra(name), self.space, False, None, None, (_ANY,))

    def stack(self, dataset: xr.Dataset, steps: slice = _ALL, suffix: str = "") -> np.ndarray:
        """Read some steps of the fields, or of their companions such as NAME_error. It may be a view."""
        read = [self.cube(name, dataset.variables[name + suffix]).read(steps)[:, 0] for name in self.names]
        arrays = [array.reshape(*array.shape[:2], -1).transpose(1, 0, 2) for array in read]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def unstack(self, name: str, array: Any) -> xr.Variable:
        """One field's part of an array of (variables, steps, cells), in the field's dimensions."""
        own = array[self.places()[name]].transpose(1, 0, 2)
        return self.cube(name, self.like.variables[name]).restore(own)

    def label(self, values: Any, errors: Any, times: xr.Variable, history: str, what: str) -> xr.Dataset:
        """NAME and NAME_error for each field, from NumPy or Dask arrays of (variables, steps, cells)."""
        fields = {}
        for name in self.names:
            like, field = self.like.variables[name], self.unstack(name, values)
            fields[name] = xr.Variable(like.dims, field.data.astype(like.dtype, copy=False), like.attrs)
            fields[name].encoding = like.encoding
        data = self.data(self.at(times, fields))
        results = {}
        for name, at in self.places().items():
            value, error = (array[at].transpose(1, 0, 2) for array in (values, errors))
            results[name] = value, error.astype(np.float32), np.broadcast_to(np.int8(0), value.shape)
        output = build_output(data, results, history).drop_vars([f"{name}_flag" for name in self.names])
        for name in self.names:
            output[name].attrs["ancillary_variables"] = f"{name}_error"
        return output.assign_attrs(title=f"{what} of {', '.join(self.names)}")

    def data(self, dataset: xr.Dataset) -> Data:
        cubes = tuple(self.cube(name, dataset.variables[name]) for name in self.names)
        return Data(
            dataset, self.time, to_days(dataset[self.time]), year_length(dataset[self.time]), cubes, ()
        )

    def locate(self, data: Data, times: xr.Variable) -> tuple[Alignment, dict[str, np.ndarray]]:
        """Where each of the panel's labels lies in `data`, or -1. Its calendar must be that of `times`."""
        fields = {}
        for name in self.names:
            field = self.like.variables[name]
            shape = [size or 1 for size in field.shape]
            fields[name] = xr.Variable(field.dims, np.broadcast_to(np.float32(0), shape), field.attrs)
        found = align(self.at(times[-1:], fields), data, self.time)
        held = {dim: (axis.old[axis.old >= 0], axis.new[axis.old >= 0]) for dim, axis in found.axes.items()}
        return found, {dim: new[np.argsort(old)] for dim, (old, new) in held.items() if dim != self.time}

    def conform(self, data: Data, times: xr.Variable) -> xr.Dataset:
        """The fields of `data` on the panel's labels, still lazy. Cells and fields that it lacks are gaps."""
        found, positions = self.locate(only(data, self.names), times)
        for dim in positions:
            if added := found.axes[dim].added:
                raise DmastError(
                    f"the input has {added} labels of {dim} that the model was not fitted on; "
                    "select the model's own, or fit again"
                )
        new, fields = found.new, {}
        for name in self.names:
            like = self.like.variables[name]
            sizes = {**like.sizes, self.time: len(data.days)}
            layers = [Layer(new.variables[name], positions)] if name in data.fields else []
            attrs = layers[0].variable.attrs if layers else like.attrs
            fields[name] = Overlay(layers, sizes, like.dtype).to_variable(attrs)
            for key in companions(name) if layers and name in filled_fields(new) else ():
                companion = new.variables[key]
                overlay = Overlay([Layer(companion, positions)], sizes, companion.dtype)
                fields[key] = overlay.to_variable(companion.attrs)
        return self.at(found.labels[self.time][found.axes[self.time].new >= 0], fields)

    def at(self, times: xr.Variable, fields: Mapping[str, xr.Variable]) -> xr.Dataset:
        """A Dataset of these fields at these times, with the panel's other labels."""
        static = {name: v for name, v in self.like.variables.items() if self.time not in v.dims}
        coords = {name: static.pop(name) for name in self.like.coords}
        return xr.Dataset({**fields, **static}, {self.time: times, **coords}, self.like.attrs)

    def coordinates(self, kinds: Sequence[str], cells: np.ndarray) -> list[np.ndarray] | None:
        """The coordinates of some cells, such as ("latitude", "longitude"), if the panel has them all."""
        names = [find_axis(self.like, kind, self.space) for kind in kinds]
        if not self.space or None in names:
            return None
        index = np.unravel_index(cells, [self.like.sizes[dim] for dim in self.space])
        key = {dim: xr.Variable("cell", at) for dim, at in zip(self.space, index, strict=True)}
        found = [self.like.variables[name].isel(key, missing_dims="ignore").values for name in names]
        return [np.asarray(each, np.float64) for each in found]

    def laplacian(self, cells: np.ndarray, similarity: Any) -> np.ndarray | None:
        """Among some cells, scaled to a mean degree of 1: from the user's similarities, or from positions."""
        if similarity is not None:
            links = check_similarity(self._in_order(similarity), self.cells)[np.ix_(cells, cells)]
        else:
            globe, plane = (
                self.coordinates(kinds, cells) for kinds in (("latitude", "longitude"), ("y", "x"))
            )
            positions = on_globe(*globe) if globe else np.stack(plane, axis=1) if plane else None
            if positions is None:
                return None
            known = np.flatnonzero(np.isfinite(positions).all(axis=1))
            links = np.zeros((len(cells), len(cells)))
            links[np.ix_(known, known)] = similarity_of(positions[known])
        laplacian = laplacian_of(links)
        return laplacian / np.diagonal(laplacian).mean() if laplacian.any() else None

    def _in_order(self, similarity: Any) -> Any:
        """A matrix that is given by name, or whose labels are the stations' in another order, as an array."""
        if isinstance(similarity, str):
            if similarity not in self.like.variables:
                raise DmastError(
                    f"the input has no similarity matrix {similarity!r}; name one of its variables, or a file"
                )
            similarity = self.like[similarity]
        if (
            isinstance(similarity, xr.DataArray)
            and len(self.space) == 1
            and self.space[0] in self.like.indexes
        ):
            labels = self.like.indexes[self.space[0]]
            for dim, index in similarity.indexes.items():
                if index.is_unique and labels.isin(index).all():
                    similarity = similarity.sel({dim: labels.values})
        return similarity


def companions(name: str) -> tuple[str, str]:
    return f"{name}_error", f"{name}_flag"


def observed_part(panel: Panel, dataset: xr.Dataset) -> xr.Dataset:
    """The panel's fields, with gaps again wherever a fill has put values. Nothing is read."""
    fields = {}
    for name in panel.names:
        field = dataset.variables[name].copy(deep=False)
        if name in filled_fields(dataset):
            layer = Layer(field, {}, dataset.variables[companions(name)[1]])
            field = Overlay([layer], field.sizes, field.dtype).to_variable()
        field.attrs = panel.like[name].attrs
        fields[name] = field
    return panel.at(dataset.variables[panel.time], fields)


def panels_of(data: Data) -> list[Panel]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for cube in data.cubes:
        groups.setdefault(cube.space, []).extend(cube.names)
    static = data.dataset.drop_dims(data.time).compute()
    panels = []
    for space, names in groups.items():
        like = static.copy()
        for name in names:
            field = data.dataset.variables[name]
            shape = [0 if dim == data.time else size for dim, size in field.sizes.items()]
            attrs = {key: value for key, value in field.attrs.items() if not key.startswith("dmast_")}
            encoding = {key: value for key, value in field.encoding.items() if key == "grid_mapping"}
            like[name] = xr.Variable(field.dims, np.empty(shape, field.dtype), attrs, encoding)
        panels.append(Panel(like, names, data.time, space))
    return panels


def only(data: Data, names: Sequence[str]) -> Data:
    """The same data with no other fields to read."""
    cubes = []
    for cube in data.cubes:
        valid = {name: own for name, own in zip(cube.names, cube.valid, strict=True) if name in names}
        cubes.append(replace(cube, variables={n: cube.variables[n] for n in valid}, valid=(*valid.values(),)))
    return replace(data, cubes=tuple(cube for cube in cubes if cube.variables))


def named_like(source: Any, names: Sequence[str], time: str) -> Any:
    """A DataArray without a name stands for a model's only field. One step may have time as a scalar."""
    if isinstance(source, xr.DataArray) and source.name is None and len(names) == 1:
        source = source.rename(names[0])
    if isinstance(source, xr.DataArray) and time in source.coords and not source[time].ndim:
        source = source.expand_dims(time)
    return source


def numbered(data: Data, first: float = 0) -> Data:
    """Steps that have no labels are counted on from `first`."""
    if data.time in data.dataset.variables:
        return data
    labels = np.arange(len(data.days)) + int(first)
    return replace(data, dataset=data.dataset.assign_coords({data.time: labels}), days=labels.astype(float))

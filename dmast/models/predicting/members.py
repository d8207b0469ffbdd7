"""The members of an ensemble, each brought to the cells of the observations and to shared steps."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Data, read, redact
from dmast.labels.overlay import Layer, Overlay
from dmast.labels.points import bilinear
from dmast.models.predicting.budget import chunk_bytes
from dmast.models.predicting.panel import Panel, numbered, only

MEMBER = "member"
_MEMBER_NAMES = (MEMBER, "member_id", "realization", "number", "ensemble", "ens", "model")
_READ_VALUES = 2**21


def member_dim(data: Data) -> str | None:
    """The dimension along which some fields hold several members, under any of its usual names.

    A field's only dimension beside time must be called "member": a "number" there may well count stations.
    """
    fields = [data.dataset[name] for name in data.fields]
    dims = {str(dim) for field in fields for dim in field.dims if field.ndim > 2 or dim == MEMBER}
    return next((dim for name in _MEMBER_NAMES for dim in dims if dim.lower() == name), None)


def open_members(members: Any, reading: Mapping[str, Any]) -> tuple[dict[Any, Data], bool]:
    """Each member by its label, and whether the labels are the user's own, to be matched in later calls."""
    if isinstance(members, Mapping) and not isinstance(members, xr.Dataset):
        return {label: read(source, **reading) for label, source in members.items()}, True
    several = isinstance(members, Sequence) and not isinstance(members, str)
    opened: list[tuple[Any, Data]] = []
    labelled = True
    for source in members if several else [members]:
        data = read(source, **reading)
        if dim := member_dim(data):
            names = [name for name in data.fields if dim in data.dataset[name].dims]
            labelled &= dim in data.dataset.variables
            for index, label in enumerate(data.dataset[dim].values.tolist()):
                one = data.dataset.isel({dim: index}, drop=True)
                opened.append((label, read(one, **{**reading, "variables": names, "time": data.time})))
        elif several and MEMBER in data.dataset.coords and data.dataset[MEMBER].size == 1:
            opened.append((data.dataset[MEMBER].item(), data))
        elif several:
            labelled = False
            named = isinstance(source, str | os.PathLike)
            opened.append((Path(redact(os.fspath(source))).stem if named else len(opened), data))
        else:
            dims = ", ".join(map(str, data.dataset[data.fields[0]].dims))
            raise DmastError(
                f"the members have no dimension {MEMBER!r}, only {dims}; rename one, or give a list"
            )
    labels = [label for label, _ in opened]
    if len(set(labels)) < len(labels) or len({type(label) for label in labels}) > 1:
        labels, labelled = [f"{number}:{label}" for number, label in enumerate(labels, 1)], False
    if not labels:
        raise DmastError("the list of members is empty")
    return {label: data for label, (_, data) in zip(labels, opened, strict=True)}, labelled


@dataclass(frozen=True, eq=False)
class _Field:
    """One field of one member: each cell of the observations is a weighted sum of a few of its own."""

    panel: Panel  # of the source's dimensions
    variable: xr.Variable
    index: np.ndarray | None = None  # (corners, cells), or None if the cells are the same
    weights: np.ndarray | None = None

    def read(self, steps: np.ndarray) -> np.ndarray:
        cube = self.panel.cube(self.panel.names[0], self.variable)
        parts = []
        for some in np.array_split(
            steps, min(1 + len(steps) * prod(cube.shape[1:]) // _READ_VALUES, len(steps))
        ):
            run = slice(some[0], some[-1] + 1) if np.all(np.diff(some) == 1) else some
            values = cube.read(run)[:, 0]
            values = values.reshape(*values.shape[:2], -1).transpose(1, 0, 2)
            if self.index is not None and self.weights is not None:
                corners = values[..., self.index]
                weights = self.weights * ~np.isnan(corners)  # a coast takes what its sea corners hold
                total = weights.sum(axis=2)
                values = np.nansum(corners * weights, axis=2) / np.where(total > 0, total, np.nan)
            parts.append(values)
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True, eq=False)
class Member:
    fields: list[_Field]

    @property
    def units(self) -> list[str]:
        return [str(field.variable.attrs.get("units", "")) for field in self.fields]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(field.variable.dtype for field in self.fields))

    @property
    def chunk_bytes(self) -> int:
        return max(chunk_bytes(field.variable) for field in self.fields)

    def read_into(self, out: np.ndarray, panel: Panel, steps: np.ndarray) -> None:
        """Write (variables, steps, cells) at the member's own `steps`, where those are not -1."""
        held = np.flatnonzero(steps >= 0)
        for field, at in zip(self.fields, panel.places().values(), strict=True):
            if len(held):
                out[at, held] = field.read(steps[held])


def observations_of(panel: Panel, dataset: xr.Dataset) -> Member:
    """Fields that lie on the panel's own labels, to be read as a member is."""
    return Member([_Field(replace(panel, names=[name]), dataset.variables[name]) for name in panel.names])


def on_panel(panel: Panel, names: Sequence[str], label: Any, data: Data, wanted: np.ndarray) -> Member:
    """Match a member's cells to the panel's by label, or interpolate. `names` are all observed fields."""
    fields = []
    for name in panel.names:
        own = name if name in data.fields else data.fields[0]
        if own != name and (len(names) > 1 or len(data.fields) > 1):
            raise DmastError(
                f"member {label} has {', '.join(data.fields)} but no {name}; rename its variables as the "
                "observed ones, or pick those that all share with --var"
            )
        fields.append(_field(replace(panel, names=[name]), label, numbered(only(data, [own])), wanted))
    return Member(fields)


def _field(panel: Panel, label: Any, data: Data, wanted: np.ndarray) -> _Field:
    (name,), (own,), cube = panel.names, data.fields, data.cubes[0]
    like, variable = panel.like.variables[name], data.dataset.variables[own]
    # Each member is standardised by itself, so its units may differ from the observations'.
    unitless = replace(panel, like=panel.like.assign({name: xr.Variable(like.dims, like.data)}))
    dataset = data.dataset.drop_vars([key for key in data.dataset.data_vars if key == name != own])
    data = replace(
        data, dataset=dataset.rename_vars({own: name}), cubes=(replace(cube, variables={name: variable}),)
    )
    time = data.dataset.variables[data.time]
    times = xr.Variable(panel.time, time.values, time.attrs)
    fault, matched, covered = "its labels are others", None, np.zeros(1, bool)
    try:
        found, positions = unitless.locate(data, times)
        sizes = {**like.sizes, panel.time: len(data.days)}
        overlay = Overlay([Layer(found.new.variables[name], positions)], sizes, variable.dtype)
        matched = _Field(panel, overlay.to_variable(variable.attrs))
        held = np.meshgrid(*(positions[dim] >= 0 for dim in panel.space), indexing="ij")
        covered = np.all(held, axis=0).ravel()[wanted] & all(
            (positions[d] >= 0).all() for d in panel.extra(name)
        )
        if covered.all():
            return matched
    except DmastError as error:
        fault = (
            str(error).partition(";")[0].replace("the model", "the observations").replace("the input", "it")
        )

    points = panel.coordinates(("latitude", "longitude"), np.arange(panel.cells))
    stencil = bilinear(data.dataset, cube, *points) if points and _same_levels(panel, name, data) else None
    if stencil and stencil[1][:, wanted].any():
        box, weights, index = stencil
        source = Panel(data.dataset.isel(box), [name], data.time, cube.space)
        order = (data.time, *panel.extra(name), *cube.space)
        source = replace(
            source, like=source.like.assign({name: source.like.variables[name].transpose(*order)})
        )
        return _Field(source, source.like.variables[name], index, weights)
    if matched and covered.any():
        return matched
    fault = "it covers none of their cells" if stencil else fault
    raise DmastError(f"member {label} does not lie on the observations' cells ({fault}); regrid it")


def _same_levels(panel: Panel, name: str, data: Data) -> bool:
    extra = panel.extra(name)
    return set(extra) == set(data.cubes[0].extra) and all(
        np.array_equal(panel.like[dim].values, data.dataset[dim].values) for dim in extra
    )

"""Join inputs into one clean Dataset, whose time increases and holds each step once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.dating import along_time, warn_of_other_times, with_time
from dmast.labels.fields import bounds_of, pick_fields
from dmast.labels.gaps import gap_rule
from dmast.labels.joining import join, shared_encoding
from dmast.labels.parts import Part, on_grid_of
from dmast.labels.stack import Piece, Stack
from dmast.labels.times import calendar_of, decode_time, format_time, to_days


@dataclass(frozen=True)
class Combined:
    dataset: xr.Dataset
    time: str
    valid: dict[str, tuple[float, float]]  # the declared range of each field


def combine(
    parts: list[Part], time: str | None, wanted: Sequence[str] | None, missing: Sequence[float]
) -> Combined:
    """Lay the inputs along time, and side by side where they hold different variables."""
    guessed = time is None and not wanted
    dated = [with_time(part, time, wanted) for part in parts]
    timed = [(part, name) for part, name in dated if name is not None]
    if not timed:
        dims = ", ".join(map(str, parts[0].dataset.dims)) or "none"
        fault = f"has no dimension {time!r}" if time else "has no dimension that looks like time"
        raise DmastError(f"{parts[0].origin} {fault}; name one with --time (time= in Python) from: {dims}")
    time = timed[0][1]
    moving = [p if name == time else replace(p, dataset=p.dataset.rename({name: time})) for p, name in timed]
    labels, steps = _timeline(moving, time)
    # The earliest input lends its attributes and its grid, so the order of the files does not matter.
    order = sorted(range(len(moving)), key=lambda index: steps[index].min(initial=labels.size))
    steps = [steps[index] for index in order]
    ordered = [moving[index] for index in order] + [part for part, name in dated if name is None]
    ordered[1:] = [on_grid_of(ordered[0], part, time) for part in ordered[1:]]

    pieces: dict[str, list[tuple[Part, np.ndarray]]] = {}
    variables: dict[str, xr.Variable] = {}
    coords = {time}
    for index, part in enumerate(ordered):
        coords.update(map(str, part.dataset.coords))
        for name, variable in along_time(part.dataset, time).items():
            variables.setdefault(name, variable)
            if name != time and time in variable.dims and index < len(steps):
                pieces.setdefault(name, []).append((part, steps[index]))
    described = coords | bounds_of(variables.values())
    fields = pick_fields({name: v for name, v in variables.items() if name not in described}, time, wanted)

    for part in ordered[len(steps) :]:
        if undated := [name for name in fields if name in part.dataset.variables]:
            raise DmastError(f"{part.origin} holds {undated[0]} with no date, unlike the other inputs")

    valid = {}
    for name, held in pieces.items():
        own = [part.dataset.variables[name] for part, _ in held]
        rules = [gap_rule(variable, missing) if name in fields else None for variable in own]
        if name in fields:
            _check_alike(name, [part for part, _ in held], time)
            valid[name] = min(r.low for r in rules if r), max(r.high for r in rules if r)
        sizes = {str(dim): size for dim, size in variables[name].sizes.items()} | {time: labels.size}
        stack = Stack(
            [
                Piece(v, rule, part.origin, part.close)
                for v, rule, (part, _) in zip(own, rules, held, strict=True)
            ],
            [own_steps for _, own_steps in held],
            sizes,
            time,
        )
        if name in fields and (conflict := stack.conflict()):
            step, *origins = conflict
            advice = "remove one of them" + ", or give the places a dimension" * (len(sizes) == 1)
            raise DmastError(
                f"{name} has two different sets of values for {format_time(labels.values[step])}, "
                f"in {' and '.join(dict.fromkeys(origins))}; {advice}"
            )
        variables[name] = join(stack)
    if time in variables:
        variables[time] = labels
    dataset = xr.Dataset(
        {name: variable for name, variable in variables.items() if name not in coords},
        {name: variable for name, variable in variables.items() if name in coords},
        dict(ordered[0].dataset.attrs),
    )
    if guessed:
        warn_of_other_times(dataset, time)
    return Combined(dataset, time, {name: valid[name] for name in fields})


def _timeline(parts: list[Part], time: str) -> tuple[xr.Variable, list[np.ndarray]]:
    """The sorted, distinct labels of time, and the position among them of each input's steps."""
    if len(parts) > 1 and any(time not in part.dataset.variables for part in parts):
        raise DmastError(
            f"the dimension {time!r} has no labels, so the {len(parts)} inputs cannot be put in order"
        )
    own = [part.dataset[time].variable.to_base_variable() for part in parts]
    if len({(v.dtype.kind, str(v.attrs.get("units"))) for v in own}) > 1:
        own = [decode_time(variable) for variable in own]
    kinds = [_kind_of(variable) for variable in own]
    for part, kind in zip(parts, kinds, strict=True):
        if kind != kinds[0]:
            raise DmastError(
                f"the calendar is {kinds[0]} in {parts[0].origin} but {kind} in {part.origin}; "
                "convert one of them"
            )
    labels = xr.Variable(time, np.concatenate([np.ravel(v.values) for v in own]), own[0].attrs)
    labels.encoding = shared_encoding(own) or {k: v for k, v in own[0].encoding.items() if k == "calendar"}
    days = to_days(labels)
    if days.size == 0:
        raise DmastError(f"{parts[0].origin} has no steps along {time!r}")
    if missing := np.sum(~(np.abs(days) < 1e25)):  # NaT, or NetCDF's default fill in an unwritten record
        raise DmastError(f"{missing} of {days.size} labels of {time!r} are missing; drop those steps")
    _, first, steps = np.unique(days, return_index=True, return_inverse=True)
    return labels[first], np.split(steps, np.cumsum([variable.size for variable in own])[:-1])


def _kind_of(time: xr.Variable) -> str:
    if "units" in time.attrs:
        return f"{calendar_of(time) or 'plain numbers'} ({time.attrs['units']})"
    return (time.dtype.kind not in "iuf" and calendar_of(time)) or "plain numbers"


def _check_alike(name: str, parts: list[Part], time: str) -> None:
    def facts(part: Part) -> dict[str, str]:
        variable = part.dataset.variables[name]
        dims = sorted(str(dim) for dim in variable.dims if dim != time)
        return {"units": repr(variable.attrs.get("units")), "dimensions": f"({', '.join(dims)})"}

    expected = facts(parts[0])
    for part in parts[1:]:
        for key, value in facts(part).items():
            if value != expected[key]:
                raise DmastError(
                    f"{name} has the {key} {expected[key]} in {parts[0].origin} "
                    f"but {value} in {part.origin}; convert one of them"
                )

"""The report: one page about a result of `fill`."""

import os
from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import Any

import numpy as np
import xarray as xr

from dmast.api.eofs import eofs
from dmast.api.scoring import score_rows
from dmast.api.validate import LEAST_ROOM, validate
from dmast.blocks.budget import Memory, find_budget, format_memory
from dmast.blocks.running import Progress
from dmast.errors import DmastError
from dmast.labels import Cube, Data, Flag, read, redact
from dmast.labels.fields import filled_fields
from dmast.labels.opening import expand, open_file
from dmast.report import figures, html
from dmast.report.digest import Digest
from dmast.report.drawing import Chart, style

_MODES = 3
_DRAWING_BYTES = 40_000_000  # what matplotlib holds between figures
_BYTES_PER_VALUE = 40  # of a piece being counted, or of the EOFs' matrix
_PIECE_VALUES, _EOF_VALUES = 2**23, 2**24
_CHOICES = ("rank", "layout", "log", "residual", "together")
_MEANINGS = {
    "rank": "patterns in the low-rank part",
    "layout": "cells: time × cell; modes: a mode for each spatial dimension",
    "log": "whether the logarithm is modelled",
    "residual": "whether a residual, correlated in space and time, is added",
    "together": "whether the other fields on this grid inform this one",
    "cycles": "in each cell's baseline",
    "rmse": "on the held-out observations that chose these settings",
    "tiles": "overlapping regions, each with a model of its own",
    "tile": "cells along a tile's sides",
    "slab": "steps that are solved together",
}


def report_page(
    location: str,
    variables: Sequence[str] | None = None,
    dates: Sequence[str] = (),
    level: int = 0,
    memory: Memory = None,
    progress: Progress | None = None,
) -> str:
    """The HTML of the report on the store or file at `location`."""
    with open_file(expand([location])[0]) as result:
        names = filled_fields(result)
    if not names:
        raise DmastError(f"{redact(location)} is not a result of dmast; make one with `dmast fill`")
    if unknown := [name for name in variables or () if name not in names]:
        raise DmastError(f"{unknown[0]!r} is not a filled field; choose from: {', '.join(names)}")
    budget = find_budget(memory, None)
    if budget.memory < (needed := budget.total(LEAST_ROOM, _DRAWING_BYTES)):
        raise DmastError(f"a report needs {format_memory(needed)} of memory; raise --memory")
    values = budget.room(_DRAWING_BYTES) // _BYTES_PER_VALUE
    memory = memory and budget.memory - _DRAWING_BYTES  # what the second fill and the EOFs may use
    data = read(location, variables=variables or names)
    body = [html.element("p", f"{len(data.days):,} steps. Made by dmast from {redact(location)}.")]
    with style():
        for cube in data.cubes:
            for name in cube.names:
                for done, section in enumerate(_sections(data, cube, name, dates, level, values, memory), 1):
                    body.append(section)
                    if progress:
                        progress(name, done, 7)
    attrs = [(key, redact(str(value))) for key, value in data.dataset.attrs.items()]
    body.append(html.folded("Attributes of the dataset", html.facts(attrs)))
    return html.page(os.path.basename(redact(location).rstrip("/")), body)


def _sections(
    data: Data, cube: Cube, name: str, dates: Sequence[str], level: int, values: int, memory: Memory
) -> Iterator[str]:
    sizes = [data.dataset.sizes[dim] for dim in cube.extra]
    if level >= prod(sizes) and cube.extra:
        raise DmastError(f"{name} has {prod(sizes)} levels, so --level goes up to {prod(sizes) - 1}")
    at = dict(zip(cube.extra, np.unravel_index(level, sizes), strict=True)) if cube.extra else {}
    digest = Digest.of(data.dataset.isel(at), name, data.time, cube.space, min(values, _PIECE_VALUES))
    steps = digest.steps_at(dates)
    attrs = data.dataset[name].attrs
    labels = ", ".join(f"{dim} {data.dataset[dim].values[index]}" for dim, index in at.items())
    described = html.element("p", attrs["long_name"]) if attrs.get("long_name", name) != name else ""
    yield (
        html.element("h2", f"{name}, at {labels}" if at else name) + described + html.facts(_overview(digest))
    )
    if not digest.per_step[:, Flag.OBSERVED].any():
        return
    maps = [html.picture(figures.maps(digest, s), f"{name} on {digest.date(s)}") for s in steps if cube.space]
    note = "Gaps are white, and cells that are never filled are grey. The error is one standard deviation."
    yield _section("Maps", note, *maps) if maps else ""
    yield _section("Coverage", "", html.picture(figures.coverage(digest), f"coverage of {name}"))
    if digest.cells():
        note = "From well to poorly observed. The band should hold 95% of the true values."
        yield _section("Series", note, html.picture(figures.series(digest), f"series of {name}"))
    yield _scores(data, cube, name, memory)
    yield _patterns(digest, min(values, _EOF_VALUES), memory) if cube.space else ""
    recorded = {key.removeprefix("dmast_"): value for key, value in attrs.items() if key.startswith("dmast_")}
    chosen = [(key, _text(value), _MEANINGS.get(key, "")) for key, value in recorded.items()]
    others = [(key, value) for key, value in attrs.items() if not key.startswith("dmast_")]
    yield _section(
        "Settings", "", html.facts(chosen), html.folded(f"Attributes of {name}", html.facts(others))
    )


def _section(title: str, note: str, *content: str) -> str:
    return "\n".join([html.element("h3", title), html.element("p", note) if note else "", *content])


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _overview(digest: Digest) -> Iterator[tuple[str, str]]:
    counts = digest.per_step.sum(axis=0)
    inside = max(counts.sum() - counts[Flag.OUTSIDE], 1)
    yield "time", f"{digest.date(0)} to {digest.date(-1)}"
    if digest.space:
        yield "space", " × ".join(f"{digest.dataset.sizes[dim]:,} {dim}" for dim in digest.space)
    for label, flag in (
        ("observed", Flag.OBSERVED),
        ("filled", Flag.FILLED),
        ("filled in empty steps", Flag.EMPTY_STEP),
        ("left in long gaps", Flag.LONG_GAP),
    ):
        if counts[flag] or flag <= Flag.FILLED:
            yield label, f"{counts[flag]:,} values ({counts[flag] / inside:.1%})"


def _scores(data: Data, cube: Cube, name: str, memory: Memory) -> str:
    """Fill the stored observations again, less some that are hidden, with the recorded settings."""
    attrs = data.dataset[name].attrs
    settings: dict[str, Any] = {
        key: {"true": True, "false": False}.get(attrs[f"dmast_{key}"], attrs[f"dmast_{key}"])
        for key in _CHOICES
    }
    names = cube.names if settings["together"] else (name,)
    if len(names) > 1:  # the others may be on another scale, or modelled alone
        settings = {"together": True, "residual": settings["residual"]}
    try:
        scored = validate(
            data.dataset, variables=names, time=data.time, space=cube.space, memory=memory, **settings
        )
    except DmastError as error:
        return _section("Held-out scores", f"There are none: {error}.")
    if name not in scored["variable"]:
        return _section("Held-out scores", "There are none: it has too few observations.")
    rows, count = score_rows(scored, name), scored.hidden.sel(variable=name).item()
    units = f" in {attrs['units']}" if "units" in attrs else ""
    note = (
        f"Error{units} on {count:,} observations that were hidden from a second fill with the settings below."
    )
    return _section("Held-out scores", note, html.numbers(rows))


def _patterns(digest: Digest, values: int, memory: Memory) -> str:
    field = digest.thinned[digest.name]
    stride = ceil((field.size / values) ** (1 / len(digest.space)))
    thinned = digest.thinned.isel(dict.fromkeys(digest.space, slice(None, None, stride)))
    others = [name for name, variable in thinned.data_vars.items() if digest.time in variable.dims]
    # Loaded here in one pass: the solver would otherwise decompress whole chunks for each few cells it keeps.
    loaded: xr.Dataset = thinned.drop_vars(set(others) - {digest.name}).compute()
    try:
        found = eofs(
            loaded, _MODES, variables=digest.name, time=digest.time, space=digest.space, memory=memory
        )
    except DmastError as error:
        return _section("Leading patterns", f"There are none: {error}.")
    note = "EOFs of the filled field about each cell's mean. A map is the anomaly when its series is at 1."
    picture = html.picture(
        figures.patterns(digest, Chart.of(loaded, digest.space), found), f"EOFs of {digest.name}"
    )
    return _section("Leading patterns", note, picture)

"""The report's figures."""

import numpy as np
import xarray as xr

from dmast.api.scoring import INTERVAL
from dmast.labels import Flag
from dmast.labels.axes import find_axis
from dmast.report.digest import FILLS, Digest
from dmast.report.drawing import (
    WIDTH,
    Axes,
    Chart,
    Figure,
    Normalize,
    add_colour_bar,
    colour_scale,
    from_zero,
    new_figure,
)

_OBSERVED, _FILLED, _LEFT = "#1f4e79", "#e08214", "#999999"
_FLAT = 0.3  # maps flatter than this get the page's whole width each


def maps(digest: Digest, step: int) -> Figure:
    """One step as observed, as filled, and its error."""
    chart = Chart.of(digest.thinned, digest.space)
    observed, filled, error = digest.read({digest.time: step})
    flat = chart.ratio < _FLAT
    figure = new_figure(3 * (0.85 * WIDTH * chart.ratio + 0.45) if flat else 0.31 * WIDTH * chart.ratio + 1.5)
    axes = figure.subplots(*((3, 1) if flat else (1, 3)), sharex=True, sharey=True)
    cmap, norm = colour_scale(filled)
    chart.draw(axes[0], observed, digest.land, cmap, norm)
    values = chart.draw(axes[1], filled, digest.land, cmap, norm)
    errors = chart.draw(
        axes[2], np.where(np.isnan(observed), error, np.nan), digest.land, "magma_r", from_zero(error)
    )
    for own, title in zip(
        axes, (f"observed, {digest.date(step)}", "filled", "error of the fill"), strict=True
    ):
        own.set_title(title, loc="left")
    side = {"pad": 0.01} if flat else {"location": "bottom", "shrink": 0.8}
    add_colour_bar(figure, values, axes[:2], digest.units, aspect=20 if flat else 50, **side)
    add_colour_bar(figure, errors, axes[2], digest.units, aspect=9 if flat else 24, **side)
    return figure


def coverage(digest: Digest) -> Figure:
    """The share of cells observed at each step, and the share of steps observed in each cell."""
    figure, (over_space, over_time) = _map_beside_series(digest, 1)
    counts = digest.per_step
    left = counts[:, [Flag.LONG_GAP, Flag.NOT_YET_JOINED]].sum(axis=1)
    parts = np.array([counts[:, Flag.OBSERVED], counts[:, FILLS].sum(axis=1), left])
    shares = np.cumsum(100 * parts / np.maximum(parts.sum(axis=0), 1), axis=0)
    # Each step is a bar as wide as the usual step, so that jumps in time stay blank.
    width = np.median(np.diff(digest.days)) if len(digest.days) > 1 else 1.0
    ends = np.minimum(digest.days + 1.2 * width, np.append(digest.days[1:], np.inf))
    edges = np.column_stack([digest.days, ends]).ravel()[: 2 * len(ends)] - width / 2
    kinds = zip(
        ("observed", "filled", "left as a gap"), (_OBSERVED, _FILLED, _LEFT), shares, parts, strict=True
    )
    for label, colour, top, part in reversed(list(kinds)):
        if part.any():
            heights = np.column_stack([top, np.zeros_like(top)]).ravel()[:-1]
            over_time[0].stairs(heights, edges, fill=True, color=colour, label=label, linewidth=0)
    over_time[0].set(ylim=(0, 100), xlim=(edges[0], edges[-1]), ylabel="% of cells")
    over_time[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    over_time[0].set_title("at each step", loc="left")
    _date_ticks(over_time[0], digest, np.arange(len(digest.days)), 4)
    if digest.space:
        share = np.where(digest.land, np.nan, 100 * digest.per_cell[Flag.OBSERVED] / len(digest.days))
        chart = Chart.of(digest.thinned, digest.space)
        drawn = chart.draw(over_space[0], share, digest.land, "viridis", Normalize(0, 100))
        over_space[0].set_title("in each cell", loc="left")
        add_colour_bar(figure, drawn, over_space[0], "% of steps observed", pad=0.02, shrink=0.9)
    return figure


def series(digest: Digest) -> Figure:
    """The series of a few cells, with the 95% band of each filled value."""
    cells = digest.cells()
    figure = new_figure(1.9 * len(cells) + 0.2)
    axes = figure.subplots(len(cells), squeeze=False)[:, 0]
    logarithmic = digest.dataset[digest.name].attrs["dmast_log"] == "true"
    for own, cell in zip(axes, cells, strict=True):
        steps = digest.series_steps(cell)
        observed, filled, error = digest.read({digest.time: steps, **cell})
        days, gap = digest.days[steps], np.isnan(observed)
        reach = INTERVAL * np.where(gap, error, 0)
        low = np.maximum(filled - reach, np.minimum(filled, 0) if logarithmic else -np.inf)
        own.fill_between(days, low, filled + reach, color=_FILLED, alpha=0.25, lw=0, label="±1.96 errors")
        own.plot(days, filled, color="#777", linewidth=0.6)
        own.plot(days, observed, ".", color=_OBSERVED, markersize=5, label="observed")
        own.plot(days[gap], filled[gap], ".", color=_FILLED, markersize=5, label="filled")
        own.set_title(_place(digest, cell), loc="left")
        own.set_ylabel(digest.units)
        own.margins(x=0.01)
        _date_ticks(own, digest, np.arange(steps.start, steps.stop), 6)
    axes[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    return figure


def patterns(digest: Digest, chart: Chart, found: xr.Dataset) -> Figure:
    """Each EOF, scaled to the data's units, beside its series, scaled to unit variance."""
    figure, (over_space, over_time) = _map_beside_series(digest, found.sizes["mode"])
    for mode, on_map, in_time in zip(found.mode.values, over_space, over_time, strict=True):
        own = found.sel(mode=mode)
        size = own.singular_value.item() / np.sqrt(len(digest.days)) or 1.0
        pattern = size * own.pattern.transpose(*digest.space).values
        reach = from_zero(np.abs(pattern)).vmax or 1.0
        drawn = chart.draw(on_map, pattern, np.isnan(pattern), "RdBu_r", Normalize(-reach, reach))
        add_colour_bar(figure, drawn, on_map, digest.units, pad=0.02, shrink=0.9)
        on_map.set_title(f"pattern {mode}: {own.explained.item():.1%} of the variance", loc="left")
        in_time.axhline(0, color="#bbb", linewidth=0.6)
        in_time.plot(digest.days, own.series.values / size, color=_OBSERVED, linewidth=0.8)
        in_time.set_ylabel("standard deviations")
        in_time.margins(x=0.01)
        _date_ticks(in_time, digest, np.arange(len(digest.days)), 4)
    return figure


def _map_beside_series(digest: Digest, rows: int) -> tuple[Figure, np.ndarray]:
    if not digest.space:
        figure = new_figure(2.2)
        return figure, np.array([[None], [figure.subplots()]])
    ratio = Chart.of(digest.thinned, digest.space).ratio
    width = 0.6 if ratio < _FLAT else min(0.42, 0.1 + 0.2 / ratio)
    figure = new_figure(rows * max(0.72 * width * WIDTH * ratio + 0.6, 1.7))
    return figure, figure.subplots(rows, 2, width_ratios=(width, 1 - width), squeeze=False).T


def _date_ticks(axes: Axes, digest: Digest, steps: np.ndarray, count: int) -> None:
    """Label steps that are evenly spread in time. This works in every calendar."""
    days = digest.days[steps]
    targets = np.linspace(days[0], days[-1], 2 * count + 1)[1::2]
    ticks = np.unique([steps[np.abs(days - target).argmin()] for target in targets])
    labels = [digest.date(step) for step in ticks]
    long = days[-1] - days[0] > 2 * count
    axes.set_xticks(digest.days[ticks], [label.split(" ")[0] if long else label for label in labels])


def _place(digest: Digest, cell: dict[str, int]) -> str:
    dataset = digest.thinned
    found = (find_axis(dataset, kind, digest.space) for kind in ("latitude", "longitude"))
    words = []
    for name in dict.fromkeys([*digest.space, *filter(None, found)]):
        value = dataset[name].isel(cell, missing_dims="ignore").item()
        words.append(f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}")
    return ", ".join(words)

"""Maps of grids and stations, in one style. Figures are made without pyplot, so no screen is needed."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from dmast.errors import DmastError
from dmast.labels.axes import find_axis

try:
    import matplotlib as mpl
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.figure import Figure
except ImportError:
    raise DmastError("pictures need matplotlib; install it, or dmast with its extra 'report'") from None

WIDTH = 11.0  # inches
LAND = "#c9c6bf"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "text.parse_math": False,  # a dollar sign in a user's attribute is a dollar sign
    "text.usetex": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 110,
}


def style() -> AbstractContextManager:
    """Make and save figures inside this context."""
    return mpl.rc_context(_STYLE)


def new_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height))


@dataclass(frozen=True)
class Chart:
    """Where cells lie on the page: a grid's columns and rows, or each station's own place."""

    x: np.ndarray
    y: np.ndarray
    labels: tuple[str, str]
    grid: bool
    stretch: float  # the length on the page of a unit of y, over that of a unit of x

    @classmethod
    def of(cls, dataset: xr.Dataset, space: tuple[str, ...]) -> "Chart":
        """Curvilinear grids are drawn by index, and stations of unknown place in rows."""
        for kinds in (("longitude", "latitude"), ("x", "y")):
            names = [find_axis(dataset, kind, space) for kind in kinds]
            if not all(name and dataset[name].ndim == 1 for name in names):
                continue
            x, y = (dataset[name].values.astype(np.float64) for name in names)
            on_globe, grid = kinds[0] == "longitude", len(space) == 2
            x = np.unwrap(x, period=360) if on_globe and grid else x
            if grid and not all(abs(np.sign(np.diff(v)).sum()) == len(v) - 1 for v in (x, y)):
                continue
            stretch = 1 / max(np.cos(np.radians(np.nanmean(y))), 0.2) if on_globe else 1.0
            labels = ("longitude", "latitude") if on_globe else (str(names[0]), str(names[1]))
            return cls(x, y, labels, grid, stretch)
        if len(space) == 2:
            rows, columns = (np.arange(dataset.sizes[dim]) for dim in space)
            return cls(columns, rows, (space[1], space[0]), True, 1.0)
        count = dataset.sizes[space[0]]
        row, column = np.divmod(np.arange(count), np.ceil(np.sqrt(2 * count)))
        return cls(column, -row, (f"{space[0]}, in rows", ""), False, 1.0)

    @property
    def ratio(self) -> float:
        """Height over width. It is true to the map, unless that would leave a sliver."""
        width, height = (float(np.nanmax(v) - np.nanmin(v)) for v in (self.x, self.y))
        return float(np.clip(self.stretch * height / width, 1 / 8, 1.6)) if width and height else 0.3

    def draw(
        self, axes: Axes, values: np.ndarray, land: np.ndarray, cmap: str, norm: Normalize
    ) -> ScalarMappable:
        """Gaps are left white, and `land` is grey."""
        if self.grid:
            grey = mpl.colors.ListedColormap([LAND])
            axes.pcolormesh(self.x, self.y, np.where(land, 1, np.nan), cmap=grey, shading="nearest")
            drawn: Any = axes.pcolormesh(self.x, self.y, values, cmap=cmap, norm=norm, shading="nearest")
        else:
            size = float(np.clip(6000 / len(self.x), 2, 60))
            axes.scatter(self.x[land], self.y[land], size / 4, LAND, linewidths=0)
            axes.scatter(self.x[~land], self.y[~land], size, "white", edgecolors="#888", linewidths=0.4)
            drawn = axes.scatter(self.x, self.y, size, values, cmap=cmap, norm=norm, linewidths=0)
        axes.set_box_aspect(self.ratio)
        axes.set_xlabel(self.labels[0])
        axes.set_ylabel(self.labels[1])
        axes.tick_params(labelsize=8, length=2)
        axes.locator_params(nbins=5 if self.ratio > 0.3 else "auto")
        axes.label_outer()
        return drawn


def colour_scale(values: np.ndarray) -> tuple[str, Normalize]:
    """Diverging for anomalies, logarithmic for values that span decades, else linear; outliers saturate."""
    finite = values[np.isfinite(values)]
    low, middle, high = np.percentile(finite, [1, 50, 99]) if finite.size else (0.0, 0.5, 1.0)
    if low < 0 < high and 0.4 < -low / high < 2.5:
        return "RdBu_r", Normalize(-max(-low, high), max(-low, high))
    if low > 0 and high > 30 * low and high - middle > 5 * (middle - low):
        return "viridis", LogNorm(low, high)
    return "viridis", Normalize(low, high)


def from_zero(values: np.ndarray) -> Normalize:
    """A scale for errors and other sizes."""
    positive = values[values > 0]
    return Normalize(0, np.percentile(positive, 99) if positive.size else 1.0)


def add_colour_bar(figure: Figure, drawn: ScalarMappable, axes: Any, label: str, **layout: Any) -> None:
    bar = figure.colorbar(drawn, ax=axes, label=label, **layout)
    if isinstance(drawn.norm, LogNorm):  # its usual labels are mathematics, which the style switches off
        bar.formatter = mpl.ticker.FormatStrFormatter("%g")
        bar.minorformatter = mpl.ticker.NullFormatter()

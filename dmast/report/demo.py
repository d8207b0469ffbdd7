"""The demo's data and its picture."""

from pathlib import Path

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter

from dmast.errors import DmastError
from dmast.labels.times import format_time
from dmast.report.drawing import Chart, add_colour_bar, colour_scale, from_zero, new_figure, style

_PACIFIC = slice(140, 285)


def sea_temperature() -> xr.DataArray:
    """The Met Office's OSTIA analysis: 54 monthly means in a band round the equator."""
    try:
        import iris_sample_data
    except ImportError:
        raise DmastError(
            "the demo's data are in iris-sample-data; install dmast with its extra 'demo'"
        ) from None
    kelvins = xr.load_dataset(Path(iris_sample_data.path) / "ostia_monthly.nc").surface_temperature
    sst = (kelvins - 273.15).reset_coords(drop=True).drop_attrs().drop_encoding().rename("sst")
    sst.latitude.attrs |= {"units": "degrees_north", "standard_name": "latitude"}
    sst.longitude.attrs |= {"units": "degrees_east", "standard_name": "longitude"}
    sst.time.attrs |= {"standard_name": "time"}
    return sst.assign_attrs(
        standard_name="sea_surface_temperature", long_name="sea temperature", units="degC"
    )


def clouds(shape: tuple[int, ...]) -> np.ndarray:
    """Ragged patches that cover half of (steps, y, x), and differ from step to step."""
    noise = np.random.default_rng(0).standard_normal(shape)
    cover = sum(size**1.3 * gaussian_filter(noise, (0, size, 1.5 * size), mode="wrap") for size in (1, 2, 4))
    return np.asarray(cover > np.median(cover))


def draw_demo(truth: xr.DataArray, gappy: xr.DataArray, filled: xr.Dataset, path: Path) -> None:
    """The Pacific in the month when it varies most: under clouds, filled, in truth, and the stated error."""
    truth = truth.sel(longitude=_PACIFIC)
    at = {
        "time": truth.time[int(truth.std(["latitude", "longitude"]).values.argmax())],
        "longitude": _PACIFIC,
    }
    true, seen, fill, error = (v.sel(at).values for v in (truth, gappy, filled.sst, filled.sst_error))
    chart, land = Chart.of(truth.to_dataset(), ("latitude", "longitude")), np.isnan(true)
    titles = (f"Under clouds, {format_time(at['time'].values)[:7]}", "Filled by dmast", "The hidden truth")
    with style():
        figure = new_figure(6.3)
        axes = figure.subplots(4, sharex=True)
        for own, title, values in zip(axes, titles, (seen, fill, true), strict=False):
            drawn = chart.draw(own, values, land, "RdYlBu_r", colour_scale(true)[1])
            own.set_title(title, loc="left")
        add_colour_bar(figure, drawn, axes[:3], "sea temperature (°C)", pad=0.01, aspect=30, shrink=0.95)
        drawn = chart.draw(
            axes[3], np.where(np.isnan(seen), error, np.nan), land, "magma_r", from_zero(error)
        )
        axes[3].set_title("The error that dmast states (one standard deviation)", loc="left")
        add_colour_bar(figure, drawn, axes[3], "°C", pad=0.01, aspect=8, shrink=0.95)
        figure.savefig(path, dpi=110)


def claim_folder(folder: Path, *names: str) -> list[Path]:
    """The paths of the demo's files. Those that exist may be replaced only if an earlier demo made them."""
    paths, mark = [folder / name for name in names], folder / ".dmast-demo"
    for path in paths:
        if path.exists() and not mark.exists():
            raise DmastError(f"{path} exists and is not an earlier demo's; choose another folder with -o")
    folder.mkdir(parents=True, exist_ok=True)
    mark.touch()
    return paths

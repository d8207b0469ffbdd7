"""One-step forecasts of the last tenth of real fields, learning as they go, beside two baselines.

Also the share of values within 1.96 stated errors at several leads. It needs the extra `demo`.

Usage: python tests/benchmarks/forecast.py DATA [CASE...]
"""

import sys
import time
from pathlib import Path

import iris_sample_data
import numpy as np
import xarray as xr

import dmast
from dmast.algebra.predict.forecast import Slab
from dmast.labels.times import to_days

# File, variable, and the lowest RMSE of a trial of autoregressions, VARs and ALTO frozen at nine tenths.
CASES = {
    "ccds": ("series/ccds.nc", "value", 0.819),
    "foursquare": ("series/foursquare.nc", "value", 0.1228),
    "ushcn": ("series/ushcn.nc", "value", 0.926),
    "pacific": ("gaps/pacific.nc", "value", 0.528),
    "slp": ("series/slp.nc", "slp", 0.483),
    "era5": ("gaps/era5.nc", "value", None),
    "ostia": ("gaps/ostia.nc", "value", None),
    "stations": ("gaps/stations.nc", "value", None),
    "tasmax": ("gaps/tasmax.nc", "value", None),
    "tasmin": ("files/canesm2_tasmin.nc", "tasmin", None),
    "rain": ("files/hadgem2_rain_360day.nc", "pr", None),
    "chlorophyll": ("files/cci_chlorophyll.nc", "chlor_a", None),
    "ndvi": ("gaps/ndvi.nc", "value", None),
    "lst": ("gaps/lst.nc", "value", None),
    "landsat": ("files/landsat.nc", "value", None),
    "station-tmin": ("files/noaa_stations.nc", "tmin", None),
    "station-rain": ("files/noaa_stations.nc", "precip", None),
    "iberia": ("series/iberia.nc", "observed", None),
    "a1b": (f"{iris_sample_data.path}/A1B_north_america.nc", "air_temperature", None),
    "e1": (f"{iris_sample_data.path}/E1_north_america.nc", "air_temperature", None),
}
LEADS = (1, 3, 12)


def own_autoregression(anomalies: np.ndarray, first: int) -> np.ndarray:
    """Each column's AR(3), fitted on the steps before `first`. A gap among the lags counts as the mean."""
    known = np.nan_to_num(anomalies)
    lagged = np.stack([known[3 - lag : len(known) - lag].T for lag in (1, 2, 3)], axis=2)
    past = lagged[:, : first - 3] * ~np.isnan(anomalies[3:first].T)[..., None]
    weights = np.linalg.solve(past.mT @ past + 1e-9 * np.eye(3), past.mT @ known[3:first].T[..., None])
    return (lagged[:, first - 3 :] @ weights)[..., 0].T


def frozen(model: dmast.Forecaster, field: xr.DataArray, first: int, scaled: bool) -> float:
    """The RMSE on a field without gaps if the model learns nothing after `first`, as in the trial."""
    (stream,) = model.streams_
    state, values = (
        stream.forecast,
        stream.panel.stack(field.to_dataset())[..., stream.survey.cells].astype(float),
    )
    slab = Slab(values, np.zeros((*values.shape[:2], 1)), to_days(field.time))
    rows = state.past.rows(slab, state.cycles, state.model.design.lags)[first:]
    unit = values[:, :first].var(axis=1, keepdims=True).mean(axis=2, keepdims=True) ** 0.5 if scaled else 1
    return np.sqrt(np.mean(((rows.target - state.model.predict(rows.inputs)) * state.past.scale / unit) ** 2))


def measure(field: xr.DataArray, scaled: bool, in_trial: bool) -> dict[str, float]:
    """Errors on anomalies from the training mean, each variable over its pooled training deviation."""
    steps = field.sizes["time"]
    first = int(0.9 * steps)
    start = time.process_time()
    model = dmast.Forecaster().fit(field[:first])
    seconds = {"fit": time.process_time() - start}
    still = {"frozen": frozen(model, field, first, scaled)} if in_trial else {}
    start, forecasts = time.process_time(), []
    for step in range(first, steps):
        forecasts.append(model.predict(max(LEADS)))
        model.partial_fit(field[step : step + 1])
    seconds["step"] = (time.process_time() - start) / (steps - first)
    coverage = {f"lead {lead}": covered(field, forecasts, lead) for lead in LEADS}

    field = field.astype(float)
    mean = field[:first].mean("time")
    pooled = [dim for dim in field.dims if dim != "variable"]
    unit = ((field[:first] - mean) ** 2).mean(pooled) ** 0.5 if scaled else 1
    unit = (xr.ones_like(mean) * unit).values.ravel()
    anomalies = (field - mean).values.reshape(steps, -1) / unit
    values = np.array([each[field.name].values[0].ravel() for each in forecasts])
    truth, scored = anomalies[first:], ~np.isnan(anomalies[first:])
    predictions = {
        "persistence": np.nan_to_num(anomalies[first - 1 : -1]),
        "ar": own_autoregression(anomalies, first),
        "dmast": (values - mean.values.ravel()) / unit,
    }
    rmse = {name: np.sqrt(np.mean((each - truth)[scored] ** 2)) for name, each in predictions.items()}
    return rmse | still | seconds | coverage


def covered(field: xr.DataArray, forecasts: list[xr.Dataset], lead: int) -> float:
    """The share within 1.96 errors, of the values that lie `lead` steps after a forecast's origin."""
    truth = field.values[len(field) - len(forecasts) + lead - 1 :]
    value, error = (
        np.array([each[name].values[lead - 1] for each in forecasts])[: len(truth)]
        for name in (field.name, f"{field.name}_error")
    )
    missed = np.abs(value - truth)
    return np.mean((missed <= 1.96 * error)[~np.isnan(missed)]) if len(truth) else np.nan


def main(folder: Path, names: list[str]) -> None:
    print("| case | persistence | own AR(3) | best trial | dmast, frozen | dmast | ÷ AR(3) ", end="")
    print(f"| within ±1.96 errors at leads {', '.join(map(str, LEADS))} | fit | step |")
    print("|---" * 10 + "|")
    others = []
    for name in names or CASES:
        file, variable, trial = CASES[name]
        found = measure(xr.load_dataset(folder / file)[variable], name != "foursquare", bool(trial))
        ratio = found["dmast"] / found["ar"]
        others += [] if trial else [ratio]
        trials = f"{trial} | {found['frozen']:.4f}" if trial else "|"
        shares = ", ".join(f"{found[f'lead {lead}']:.0%}" for lead in LEADS).replace("nan%", "-")
        print(
            f"| {name} | {found['persistence']:.4f} | {found['ar']:.4f} | {trials} "
            f"| {found['dmast']:.4f} | {ratio:.3f} | {shares} "
            f"| {found['fit']:.1f} s | {found['step'] * 1e3:.0f} ms |",
            flush=True,
        )
    if others:
        print(f"\nMean ratio to AR(3) on the {len(others)} fields without a trial: {np.mean(others):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

"""Forecasts of planted processes, whose best possible errors are known."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from scipy.signal import lfilter

import dmast
from dmast.algebra.predict.local import Rows, add_local, solve_local
from dmast.cli.main import run
from dmast.models.predicting import budget


def stations(values, freq="D", name="t", **attrs):
    coords = {
        "time": pd.date_range("2000-01-01", periods=len(values), freq=freq),
        "station": [f"s{number}" for number in range(values.shape[1])],
        "lat": ("station", np.linspace(40, 50, values.shape[1])),
        "lon": ("station", np.linspace(0, 5, values.shape[1])),
    }
    return xr.DataArray(values, coords, ("time", "station"), name, attrs)


def red_noise(shape, memory=0.8, seed=0):
    return lfilter([1], [1, -memory], np.random.default_rng(seed).standard_normal(shape), axis=0)


def ring(steps=400, size=10, seed=0):
    """Each station takes 0.9 of its neighbour's last value: its own past says nothing. The best RMSE is 1."""
    values = np.random.default_rng(seed).standard_normal((steps, size))
    for step in range(1, steps):
        values[step] += 0.9 * np.roll(values[step - 1], 1)
    return stations(values, units="K")


def waves(steps=120, shape=(10, 14), noise=0.05, seed=0):
    """A wave that travels east, by a phase that wanders."""
    rng = np.random.default_rng(seed)
    phase = np.cumsum(0.9 + 0.1 * rng.standard_normal(steps))[:, None, None]
    lat, lon = np.linspace(30, 40, shape[0]), np.linspace(-20, 20, shape[1])
    values = (
        280
        + np.cos(lon / 6 - phase) * np.sin(lat / 15)[:, None]
        + noise * rng.standard_normal((steps, *shape))
    )
    coords = {"time": pd.date_range("2020-01-01", periods=steps), "lat": lat, "lon": lon}
    return xr.DataArray(values.astype("float32"), coords, list(coords), "sst", {"units": "K"})


def online(model, data, first):
    forecasts = []
    for step in range(first, data.sizes["time"]):
        forecasts.append(model.predict())
        model.partial_fit(data.isel(time=[step]))
    return xr.concat(forecasts, "time", data_vars="all")


def rmse(found, expected):
    assert found.sizes["time"] == (found - expected).sizes["time"]
    return float(np.sqrt(((found - expected) ** 2).mean()))


def test_alto_finds_what_a_series_own_past_cannot():
    data = ring()
    with_alto, without = (dmast.Forecaster(rank=rank).fit(data[:370]) for rank in (None, 0))
    assert rmse(online(with_alto, data, 370).t, data) < 1.1
    assert without.scores_.rmse.sel(estimator="dmast", lead=1) > 1.7
    assert with_alto.scores_.skill.sel(estimator="persistence", lead=1) > 0.6


def test_alto_is_left_out_where_series_are_independent():
    model = dmast.Forecaster().fit(stations(red_noise((500, 30))))
    assert model.choices_["t"]["rank"] == 0


def test_forecast_and_error_at_each_lead_are_those_of_the_true_autoregression():
    data = stations(red_noise((1500, 30)))
    forecast, leads = dmast.Forecaster().fit(data).predict(20), np.arange(1, 21)
    assert np.abs(forecast.t - data[-1].values * 0.8 ** leads[:, None]).mean() < 0.15
    expected = np.sqrt((1 - 0.64**leads) / 0.36)
    assert forecast.t_error.mean("station").values == pytest.approx(expected, rel=0.06)


def test_errors_follow_each_series_own_size_and_one_outlier_widens_no_others():
    sizes = np.logspace(-3, 3, 10)
    error = dmast.Forecaster().fit(stations(red_noise((400, 10)) * sizes)).predict().t_error
    assert error.values[0] == pytest.approx(sizes, rel=0.15)
    values = red_noise((400, 10))
    values[300, 0] = 300
    assert dmast.Forecaster().fit(stations(values)).predict().t_error[0, 1:].mean() < 1.3


def test_errors_follow_the_season():
    sizes = np.sqrt(1 + 0.7 * np.cos(2 * np.pi * np.arange(252) / 12))
    model = dmast.Forecaster().fit(stations(red_noise((240, 20), 0) * sizes[:240, None], "MS"))
    assert model.predict(12).t_error.mean("station").values == pytest.approx(sizes[240:], rel=0.1)


def test_errors_widen_in_a_rough_spell():
    values = red_noise((440, 20), 0)
    values[400:] *= 2
    data = stations(values)
    error = dmast.Forecaster().fit(data[:400]).partial_fit(data[400:]).predict(100).t_error.mean("station")
    assert 1.7 < error[0] < 2.3 and error[-1] < 1.3


def test_a_burst_in_the_newest_step_does_not_become_a_coefficient():
    values = red_noise((301, 20), 0)[None]
    values[0, -2:, 0] = 3, 60
    sums = add_local(None, Rows([values[:, :-1]], values[:, 1:], np.ones((1, 300, 1))))
    assert abs(solve_local(sums, pooling=300)[0, 0, 0]) < 0.1  # by least squares, 0.6


def test_scores_are_out_of_sample():
    scores = dmast.Forecaster().fit(stations(red_noise((60, 200), memory=0))).scores_
    assert scores.rmse.sel(lead=1).values[0] == pytest.approx([1.01, np.sqrt(2), 1.01], abs=0.03)


@pytest.mark.parametrize(("freq", "period", "name"), [("MS", 12, "yearly"), ("h", 24, "daily")])
def test_cycles_carry_on_at_long_leads(freq, period, name):
    cycle = 10 * np.cos(2 * np.pi * np.arange(270) / period)[:, None]
    model = dmast.Forecaster().fit(stations(cycle[:240] + red_noise((240, 5), 0.3), freq))
    assert model.choices_["t"]["cycles"] == [name]
    assert np.abs(model.predict(30).t.values - cycle[240:]).mean() < 0.4


def test_a_model_started_on_one_step_catches_up():
    data, model = ring(), dmast.Forecaster()
    for start, stop in [(0, 1), (1, 3), (3, 10), *((at, at + 30) for at in range(10, 400, 30))]:
        model.partial_fit(data[start:stop])
    batch = dmast.Forecaster().fit(data).predict()
    assert rmse(model.predict().t, batch.t) < 0.25


def test_forgetting_follows_a_change():
    data = stations(np.vstack([red_noise((300, 20), 0.9), red_noise((100, 20), -0.9, seed=1)]))
    model = dmast.Forecaster(forgetting=0.95, lags=1).fit(data[:300]).partial_fit(data[300:])
    assert np.polyfit(data[-1], model.predict().t[0], 1)[0] == pytest.approx(-0.9, abs=0.1)


def test_a_jump_in_time_is_not_one_step():
    data = stations(red_noise((1200, 20), 0.95))
    seasons = data[np.arange(1200) % 100 < 5]
    model = dmast.Forecaster(lags=1).fit(seasons)
    assert model.predict().time == seasons.time[-1] + np.timedelta64(1, "D")
    assert model.predict().t_error.mean() == pytest.approx(1, abs=0.15)


def test_new_steps_are_matched_by_label_and_known_ones_are_skipped():
    data = waves()
    expected = dmast.Forecaster().fit(data[:110]).partial_fit(data[110:]).predict(2)
    turned = data.assign_coords(lon=data.lon % 360).sortby("lon")[:, ::-1].transpose("lon", "time", "lat")
    model = dmast.Forecaster().fit(data[:110]).partial_fit(turned).partial_fit(data.isel(time=115))
    xr.testing.assert_allclose(model.predict(2), expected)


def test_several_fields_with_levels_land_and_their_own_dimensions():
    sst = waves()
    deep = xr.concat(
        [sst, (1e-9 * sst.astype(float)).where(sst.lon > 0)], pd.Index([5.0, 50.0], name="depth")
    )
    data = xr.Dataset({"sst": sst.where(sst.lat > 31), "deep": deep.transpose("lat", "time", "depth", "lon")})
    data["wind"] = stations(red_noise((120, 4))).drop_vars(["lat", "lon"]).assign_coords(time=sst.time)
    forecast = dmast.Forecaster().fit(data.isel(time=slice(-2))).predict(2)
    for name, truth in data.isel(time=slice(-2, None)).items():
        assert forecast[name].dims == forecast[f"{name}_error"].dims == truth.dims
        assert (forecast[name].isnull() == truth.isnull()).all() and forecast[name].dtype == truth.dtype
    assert rmse(forecast.sst, data.sst) < 0.15
    assert rmse(forecast.deep.sel(depth=50), data.deep.sel(depth=50)) < 0.15e-9
    assert forecast.sst_error.units == "K"


def cloudy(data, seed=1):
    clouds = np.random.default_rng(seed).random((len(data), 5, 7)) < 0.3
    return data.where(~clouds.repeat(2, axis=1).repeat(2, axis=2))


def test_gappy_data_are_forecast_everywhere_with_honest_errors():
    data = waves()
    gappy = cloudy(data)
    gappy[115] = np.nan
    forecast = online(dmast.Forecaster().fit(gappy[:110]), gappy, 110)
    assert forecast.sst.notnull().all()
    assert rmse(forecast.sst, data) < 0.5 * rmse(data.shift(time=1)[110:], data)
    assert (abs(forecast.sst - data) < 1.96 * forecast.sst_error).mean() > 0.85
    assert forecast.sst_error[6].mean() > forecast.sst_error[5].mean()


def test_first_gaps_may_come_after_the_fit():
    data = waves()
    model = dmast.Forecaster().fit(data[:117]).partial_fit(data[117:119, 2:])
    assert rmse(model.predict().sst, data) < 0.3


def test_a_station_that_starts_late_is_taken_up():
    data = stations(red_noise((100, 5)))
    data[:92, 3] = np.nan
    assert dmast.Forecaster().fit(data[:90]).partial_fit(data[90:]).predict().t.notnull().all()


def test_a_store_gives_the_forecast_of_its_gappy_source(tmp_path):
    gappy = cloudy(waves(60))
    dmast.fill(gappy, to=tmp_path / "sst.zarr")
    assert run(["forecast", tmp_path / "sst.zarr", "--steps", "2", "-o", tmp_path / "next.zarr", "-q"]) == 0
    expected = dmast.Forecaster().fit(gappy).predict(2)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "next.zarr"), expected, atol=1e-3)


def test_gappy_dask_input_under_a_client_gives_the_same_forecast():
    gappy = cloudy(waves(20))
    expected = dmast.Forecaster().fit(gappy).predict()
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, processes=False, **where) as cluster, Client(cluster):
        found = dmast.Forecaster().fit(gappy.chunk(time=10)).predict()
    xr.testing.assert_allclose(found, expected, atol=1e-3)


def test_no_negative_rain_and_no_humidity_over_100():
    dryness = np.exp(1.5 * red_noise((200, 20), -0.7)).clip(max=90)
    humidity = stations(100 - dryness, standard_name="relative_humidity", units="%")
    assert dmast.Forecaster().fit(humidity).predict(3).t.max() == 100
    rain = stations(np.maximum(red_noise((200, 20), -0.7), 0))
    assert dmast.Forecaster().fit(rain).predict(5).t.min() == 0


@pytest.mark.parametrize("steps", [2, 7, 8, 10])
@pytest.mark.parametrize("cells", [1, 6])
def test_short_records(steps, cells):
    forecast = dmast.Forecaster().fit(stations(10 + red_noise((steps, cells)))).predict(40)
    assert (abs(forecast.t - 10) < 12).all() and (forecast.t_error > 0.05).all()


def test_a_constant_field_and_a_lone_unlabelled_series():
    forecast = dmast.Forecaster().fit(stations(np.full((50, 3), 290.1))).predict(3)
    assert forecast.t.values == pytest.approx(290.1) and (forecast.t_error < 1e-6).all()
    series = xr.DataArray(np.sin(np.arange(203) / 2), dims="time")
    forecast = dmast.Forecaster().fit(series[:190]).partial_fit(series[190:200]).predict(3)
    assert forecast.time.values.tolist() == [200, 201, 202]
    assert forecast.value.values == pytest.approx(series[200:], abs=0.05)


def test_the_users_similarity_pulls_linked_stations_together(tmp_path):
    data = ring().to_dataset()
    links = np.zeros((10, 10))
    links[2, 7] = links[7, 2] = 1
    data["links"] = (("station", "other"), links)
    plain = dmast.Forecaster(smoothing=0, lags=1).fit(data).predict().t[0]
    linked = dmast.Forecaster(similarity="links", smoothing=100, lags=1).fit(data).predict().t[0]
    assert abs(linked[2] - linked[7]) < 0.25 * abs(plain[2] - plain[7])
    assert linked[[0, 4, 5]].values == pytest.approx(plain[[0, 4, 5]], abs=0.2)
    data.t.to_netcdf(tmp_path / "t.nc")
    np.savetxt(tmp_path / "links.csv", links, delimiter=",")
    options = ["--similarity", tmp_path / "links.csv", "--smoothing", "100", "--lags", "1"]
    assert run(["forecast", tmp_path / "t.nc", "-o", tmp_path / "out.nc", *options]) == 0
    assert xr.load_dataset(tmp_path / "out.nc").t[0].values == pytest.approx(linked)


@pytest.mark.parametrize("gaps", [False, True])
def test_little_memory_gives_the_same_forecast(gaps, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_SAMPLE_VALUES", 20_000)
    monkeypatch.setattr(budget, "_KEPT_VALUES", 20_000)
    data = waves(64, (60, 70))
    data = data.where(data < 280.8) if gaps else data
    data.to_dataset().to_zarr(
        tmp_path / "in.zarr", encoding={"sst": {"chunks": (4, 60, 70)}}, consolidated=False
    )
    expected = dmast.Forecaster(lags=2).fit(data).predict(2)
    monkeypatch.setattr(budget, "_WORK_VALUES", 10_000)
    monkeypatch.setattr(budget.Job, "room", lambda self, needed, what: 500_000)
    xr.testing.assert_allclose(
        dmast.Forecaster(lags=2).fit(tmp_path / "in.zarr").predict(2), expected, atol=2e-3
    )


def test_a_large_grid_stays_within_the_memory_that_it_asks_for(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_SAMPLE_VALUES", 20_000)
    waves(30, (400, 400)).to_netcdf(tmp_path / "in.nc")
    with pytest.raises(dmast.DmastError, match=r"160,000 series needs \d+MB") as refusal:
        dmast.Forecaster(memory="210MB").fit(tmp_path / "in.nc")
    needed = int(str(refusal.value).partition("needs ")[2].partition("MB")[0])
    tracemalloc.start()
    forecast = dmast.Forecaster(memory=f"{needed}MB").fit(tmp_path / "in.nc").predict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < needed * 1e6 - budget.PROCESS_BYTES
    assert forecast.sst_error.mean() < 0.15


def test_a_loaded_model_goes_on_as_the_original(tmp_path):
    data = cloudy(waves(60))
    model = dmast.Forecaster().fit(data[:57])
    model.save(tmp_path / "model")
    loaded = dmast.load(tmp_path / "model")
    assert repr(loaded) == "<Forecaster(): sst; 140 series of 57 steps>"
    xr.testing.assert_allclose(*(each.partial_fit(data[57:]).predict(3) for each in (loaded, model)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new.assign_attrs(units="degC"), "'K' in the model but in 'degC'"),
        (lambda new: new.assign_coords(station=[f"s{n}" for n in range(1, 11)]), "1 labels of station"),
        (lambda new: new.resample(time="h").ffill(), "0.0417 days apart"),
        (lambda new: new.rename("other"), "the model forecasts t"),
        (lambda new: new.convert_calendar("noleap"), "calendar"),
        (lambda new: new.where(new.station != "s1", -9999), "--missing -9999"),
    ],
)
def test_unfit_new_steps_are_refused_and_change_nothing(change, message):
    data = ring(45)
    model = dmast.Forecaster().fit(data[:40])
    before = model.predict()
    with pytest.raises(dmast.DmastError, match=message):
        model.partial_fit(change(data[40:]))
    xr.testing.assert_equal(model.predict(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: dmast.Forecaster().fit(data * np.nan), "no valid value"),
        (lambda data: dmast.Forecaster().fit(data[:1]).predict(), "at least two"),
        (lambda data: dmast.Forecaster().fit(data).predict(0), "steps must be"),
        (lambda data: dmast.Forecaster(lags=30).fit(data), "30 lags"),
        (lambda data: dmast.Forecaster(similarity="links").fit(data), "no similarity matrix"),
        (lambda data: dmast.Forecaster().predict(), "not fitted"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(dmast.DmastError, match=message):
        call(ring(20))


def test_command_writes_the_forecast_and_prints_its_skill(tmp_path, capsys):
    data = waves().convert_calendar("360_day", align_on="date")
    data.to_netcdf(tmp_path / "in.nc")
    assert run(["forecast", tmp_path / "in.nc", "--steps", "3", "-o", tmp_path / "out.nc"]) == 0
    written = xr.load_dataset(tmp_path / "out.nc")
    assert [str(date)[:10] for date in written.time.values] == ["2020-04-30", "2020-05-01", "2020-05-02"]
    assert set(written.data_vars) == {"sst", "sst_error"} and "dmast forecast" in written.history
    assert "skill over persistence" in capsys.readouterr().out
    assert run(["forecast", tmp_path / "in.nc", "-o", tmp_path / "in.nc", "--overwrite"]) == 1

"""Ensembles of planted members, whose right weights are known."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dmast
from dmast.cli.main import run
from dmast.models.predicting import budget

NAMES = ["good", "fair", "free"]
BEST = (1 / 9 + 1 / 0.25 + 1) ** -0.5  # the RMSE of the best weights for `planted`


def planted(steps=400, size=8, freq="D", seed=0):
    """Weather of deviation 3, seen with errors of 0.5 and 1 and with biases, and a member that runs free."""
    rng = np.random.default_rng(seed)
    truth, *noise = rng.standard_normal((4, steps, size))
    coords = {
        "time": pd.date_range("2001-01-01", periods=steps, freq=freq),
        "station": [f"s{number}" for number in range(size)],
        "lat": ("station", np.linspace(40, 50, size)),
        "lon": ("station", np.linspace(-5, 5, size)),
    }
    observed = xr.DataArray(10 + 3 * truth, coords, ("time", "station"), "tas", {"units": "degC"})
    members = [observed + 275 + 0.5 * noise[0], 2 * (observed + noise[1]), observed.copy(data=3 * noise[2])]
    return xr.concat(members, pd.Index(NAMES, name="member")).assign_attrs(units="K"), observed


def rmse(found, expected):
    return float(np.sqrt(((found - expected) ** 2).mean()))


def test_estimate_error_and_influence_are_those_of_the_best_weights():
    members, observed = planted()
    model = dmast.Ensemble().fit(members, observed[:300])
    result = model.predict(members[:, 300:])
    assert set(result.data_vars) == {"tas", "tas_error"} and result.tas.units == "degC"
    assert rmse(result.tas, observed) == pytest.approx(BEST, rel=0.07)
    assert result.tas_error.mean() == pytest.approx(BEST, rel=0.07)
    assert model.influence_.tas.mean("station").values == pytest.approx([0.79, 0.2, 0.01], abs=0.03)
    assert model.scores_.skill.sel(estimator="corrected mean") > 0.5


def test_influence_follows_the_place():
    members, observed = planted()
    members[[0, 2], :, 4:] = members.values[[2, 0], :, 4:]
    influence = dmast.Ensemble().fit(members, observed).influence_.tas
    assert influence.idxmax("member").values.tolist() == ["good"] * 4 + ["free"] * 4
    assert influence.sum("member").values == pytest.approx(1)


def test_alto_moves_a_displaced_member_back_and_credits_it():
    members, observed = planted()
    members = members.sel(member=["free", "good"])
    members[1] = np.roll(members.values[1], 1, axis=1)
    model = dmast.Ensemble().fit(members, observed[:300])
    assert rmse(model.predict(members[:, 300:]).tas, observed) < 0.55
    assert (model.influence_.tas.sel(member="good") > 0.9).all()


def test_several_variables_share_alto():
    def displaced(seed):
        members, observed = planted(60, 12, seed=seed)
        return members[:1].copy(data=np.roll(members.values[:1], 1, axis=2)), observed

    members, observed = (xr.Dataset({f"v{n}": displaced(n)[side] for n in range(6)}) for side in (0, 1))
    early, late = {"time": slice(30)}, {"time": slice(30, None)}
    together = dmast.Ensemble().fit(members, observed.isel(early)).predict(members.isel(late))
    alone = dmast.Ensemble().fit(members.v0, observed.v0.isel(early)).predict(members.v0.isel(late))
    assert rmse(together.v0, observed.v0) < 0.95 * rmse(alone.v0, observed.v0)


def test_online_learning_ends_near_one_fit_and_counts_no_step_twice():
    members, observed = planted(200)
    model = dmast.Ensemble()
    for start in range(0, 200, 20):
        model.partial_fit(
            members[::-1, start : start + 20, ::-1] if start else members, observed[: start + 20]
        )
    model.partial_fit(members, observed)
    assert repr(model) == "<Ensemble(): tas from 3 members, on 200 steps>"
    assert (
        rmse(model.predict(members).tas, dmast.Ensemble().fit(members, observed).predict(members).tas) < 0.06
    )


def test_gaps_in_observations_and_members():
    members, observed = planted()
    rng = np.random.default_rng(1)
    gappy = observed.where(rng.random(observed.shape) < 0.6).where(observed.station != "s7")
    model = dmast.Ensemble().fit(members.where(rng.random(members.shape) < 0.9), gappy[:300])
    later = members[:, 300:].copy()
    later[0, 50:], later[:, 0] = np.nan, np.nan
    result = model.predict(later)
    assert (
        result.tas[:, 7].isnull().all()
        and result.tas[0].isnull().all()
        and result.tas[1:, :7].notnull().all()
    )
    for steps, best in ((slice(1, 50), BEST), (slice(50, None), (1 / 9 + 1) ** -0.5)):
        assert rmse(result.tas[steps], observed) == pytest.approx(best, rel=0.15)
        assert result.tas_error[steps].mean() == pytest.approx(best, rel=0.15)


@pytest.mark.parametrize("fair_until", [300, 250])
def test_members_that_cover_different_periods_get_their_right_weights(fair_until):
    members, observed = planted()
    known = members.copy()
    known[0, :250], known[1, fair_until:] = np.nan, np.nan
    result = dmast.Ensemble().fit(known, observed[:300]).predict(members[:, 300:])
    assert rmse(result.tas, observed) < 1.1 * BEST


def test_a_station_that_starts_late_is_taken_up():
    members, observed = planted(100)
    observed[:80, 2] = np.nan
    model = dmast.Ensemble().fit(members, observed[:80]).partial_fit(members, observed)
    assert rmse(model.predict(members).tas[:, 2], observed[:, 2]) < 1.2 * BEST


def test_members_are_known_by_label_in_a_list_or_along_a_dimension_of_another_name():
    members, observed = planted(60)
    model = dmast.Ensemble().fit(members.rename(member="realization"), observed)
    xr.testing.assert_allclose(model.predict(list(members[::-1])), model.predict(members))
    numbered = [each.rename(station="number") for each in (observed, *members)]
    assert dmast.Ensemble().fit(numbered[1:], numbered[0]).members_ == NAMES


def plane(lat, lon, steps=60):
    """A field that bilinear interpolation gets exactly."""
    level, north, east = np.random.default_rng(0).standard_normal((3, steps, 1, 1))
    coords = {"time": pd.date_range("2001-01-01", periods=steps), "lat": lat, "lon": lon}
    values = level + north * (lat[:, None] - 45) / 5 + east * ((lon + 180) % 360 - 180) / 5
    return xr.DataArray(values, coords, list(coords), "tas")


@pytest.mark.parametrize("target", ["stations", "grid"])
def test_members_on_other_grids_are_interpolated(target):
    observed = plane(np.arange(41.0, 50), np.arange(-6.0, 7))
    if target == "stations":
        at = {"lat": xr.Variable("station", [0, 3, 8]), "lon": xr.Variable("station", [1, 5, 12])}
        observed = observed.isel(at)
    world = plane(np.arange(60.0, 30, -4), np.arange(0.0, 360, 5)).rename(lat="latitude", lon="longitude")
    coarse = plane(np.arange(41.0, 50, 2), np.arange(-6.0, 7, 2))
    for member in (world.rename("t2m"), coarse):
        result = dmast.Ensemble(rank=0).fit([member], observed[:40]).predict([member])
        assert result.tas.dims == observed.dims and float(abs(result.tas - observed).max(skipna=False)) < 1e-3


def test_calendars_and_time_stamps_are_matched_by_date():
    members, observed = planted(1200, 3)
    noon = members[0].assign_coords(time=members.time + np.timedelta64(12, "h")).convert_calendar("noleap")
    given = {"good": noon, "fair": members[1]}
    result = dmast.Ensemble().fit(given, observed).predict(given)
    assert result.time.equals(observed.time.drop_vars("member", errors="ignore"))
    assert rmse(result.tas, observed) < 1.05 * BEST
    assert result.tas_error.sel(time="2004-02-29").mean() > 1.8 * BEST


def test_monthly_members_may_have_any_calendar():
    members, observed = planted(100, freq="MS")
    middles = xr.date_range("2001-01-16", periods=100, freq="30D", calendar="360_day")
    members = members.assign_coords(time=middles)
    result = dmast.Ensemble().fit(members, observed).predict(members)
    assert result.time.values[0] == middles[0] and rmse(result.tas.values, observed.values) < 1.05 * BEST


def test_no_negative_rain():
    members, observed = planted()
    assert dmast.Ensemble().fit(members, (observed - 10).clip(0)).predict(members).tas.min() == 0


def test_dask_members_and_short_slabs_give_the_same_lazily(monkeypatch):
    members, observed = planted(120)
    expected = dmast.Ensemble().fit(members, observed).predict(members)
    monkeypatch.setattr(budget, "_WORK_VALUES", 300)
    monkeypatch.setattr(budget.Job, "room", lambda self, needed, what: 20_000)
    lazy = members.chunk(time=50).transpose("station", "member", "time")
    result = dmast.Ensemble().fit(lazy, observed.chunk(station=3)).predict(lazy)
    assert result.tas.chunks
    xr.testing.assert_allclose(result, expected)


def test_a_loaded_model_goes_on_as_the_original(tmp_path):
    members, observed = planted(100)
    model = dmast.Ensemble(rank=2).fit(members, observed[:80])
    model.save(tmp_path / "model")
    both = dmast.load(tmp_path / "model"), model
    xr.testing.assert_allclose(*(each.partial_fit(members, observed).predict(members) for each in both))


def fit(members, observed):
    return dmast.Ensemble().fit(members, observed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, o: fit(m, o[:5]), "only 5 steps .* need 10"),
        (lambda m, o: fit(m[:, 30:], o[:30]), "2001-01-01 to 2001-01-30. share no step"),
        (
            lambda m, o: fit(m.convert_calendar("360_day", align_on="year"), o),
            "calendar of member good is 360_day",
        ),
        (lambda m, o: fit(m.resample(time="MS").mean(), o), "monthly, and the others daily"),
        (lambda m, o: fit(m.assign_coords(station=list("abcdefgh")), o), "does not lie on"),
        (lambda m, o: fit([plane(np.arange(3.0), np.arange(3.0))], o), "covers none"),
        (lambda m, o: fit(m.where(m.member != "fair"), o), "member fair has no value"),
        (lambda m, o: fit(m.where(m.time != m.time[3], -9999), o), "tas of member good holds -9999"),
        (lambda m, o: fit(m[0], o), "no dimension 'member'"),
        (lambda m, o: fit(o, m), "members first"),
        (lambda m, o: fit(m, xr.Dataset({"tas": o, "pr": o})), "but no pr"),
        (lambda m, o: fit(m, o).predict(m[:2]), "fitted on good, fair, free"),
        (lambda m, o: fit(m, o).predict(m.assign_attrs(units="degC")), "'K' in the model"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(dmast.DmastError, match=message):
        call(*planted(60))


def test_command_takes_a_file_for_each_member_or_one_for_all(tmp_path, capsys):
    members, observed = planted(100)
    for name in NAMES:
        members.sel(member=name, drop=True).to_netcdf(tmp_path / f"{name}.nc")
    observed[:80].to_netcdf(tmp_path / "observed.nc")
    paths = [tmp_path / f"{name}.nc" for name in NAMES]
    assert run(["ensemble", *paths, "--observed", tmp_path / "observed.nc", "-o", tmp_path / "a.zarr"]) == 0
    assert "corrected mean" in capsys.readouterr().out
    xr.Dataset({"tas": observed[:80].reindex_like(observed), "models": members}).to_netcdf(
        tmp_path / "all.nc"
    )
    assert (
        run(["ensemble", tmp_path / "all.nc", "--observed", tmp_path / "all.nc", "-o", tmp_path / "b.nc"])
        == 0
    )
    for written in (xr.open_zarr(tmp_path / "a.zarr"), xr.load_dataset(tmp_path / "b.nc")):
        assert written.sizes["time"] == 100 and rmse(written.tas[80:], observed) < 1.2 * BEST
        assert written.tas_influence.sel(member="good").min() > 0.6
    assert (
        run(["ensemble", *paths, "--observed", tmp_path / "observed.nc", "-o", paths[0], "--overwrite"]) == 1
    )

"""`validate`: its scores are right, and the hidden values never reach the fill."""

import importlib
import json

import numpy as np
import pytest
import xarray as xr
from fields import FIXED, KRIGED, clouded, network, rmse, weather
from numpy.testing import assert_allclose

import dmast
from dmast.api import sampling
from dmast.api.scoring import scores, tally
from dmast.cli.main import run
from dmast.labels import read

pytestmark = pytest.mark.filterwarnings("error")
module = importlib.import_module("dmast.api.validate")
GAPPY = clouded(weather())


@pytest.fixture
def fills(monkeypatch):
    """The input and the result of each fill that `validate` makes."""
    calls = []

    def recorded(data, **options):
        calls.append((data.copy(deep=True), dmast.fill(data, **options)))
        return calls[-1][1]

    monkeypatch.setattr(module, "fill", recorded)
    return calls


def test_scores_are_those_of_a_fill_that_saw_no_hidden_value(fills):
    uneven = GAPPY.drop_isel(time=[3, 4, 20])
    scored = dmast.validate(uneven).sel(variable="sst")
    ((given, result),) = fills
    hidden = given.sst.isnull() & uneven.notnull()
    assert scored.hidden == hidden.sum() > 0.05 * uneven.count()
    linear = given.sst.interpolate_na("time")
    seen = given.sst.notnull()
    first, last = (
        given.sst.isel(time=seen.argmax("time")),
        given.sst[::-1].isel(time=seen[::-1].argmax("time")),
    )
    linear = linear.fillna(xr.where(seen.cumsum("time") == 0, first.variable, last.variable))
    guesses = {"dmast": result.sst, "climatology": given.sst.mean("time"), "interpolation": linear}
    for estimator, guess in guesses.items():
        miss, own = (guess - uneven).where(hidden), scored.sel(estimator=estimator)
        expected = [np.sqrt(np.square(miss).mean()), abs(miss).mean(), miss.mean()]
        assert_allclose([own.rmse, own.mae, own.bias], expected, atol=1e-5)
    covered = (abs(result.sst - uneven) <= 1.96 * result.sst_error).where(hidden).mean()
    assert scored.coverage.sel(estimator="dmast") == pytest.approx(covered.item(), abs=1e-6)


def test_the_score_is_near_the_true_error_in_the_real_gaps():
    true = rmse(dmast.fill(GAPPY, **KRIGED).sst, weather(), GAPPY)
    assert 0.7 < dmast.validate(GAPPY, **KRIGED).rmse.sel(estimator="dmast").item() / true < 1.6


def test_climatology_follows_the_seasons_of_a_long_record():
    days = read(xr.DataArray(np.zeros(48), {"time": xr.date_range("2000", periods=48, freq="MS")})).days
    truth, hidden = np.tile(np.arange(12.0), 4), np.arange(48) % 5 == 0
    scored = scores({"v": tally(truth, hidden, truth, truth, days, 365.2425)}, {"v": ""})
    assert scored.rmse.sel(estimator="climatology") == 0


def test_an_earlier_result_is_scored_on_its_observations():
    expected = dmast.validate(GAPPY, **FIXED)
    xr.testing.assert_equal(dmast.validate(dmast.fill(GAPPY, **KRIGED), **FIXED), expected)
    assert not dmast.validate(GAPPY, seed=1, **FIXED).equals(expected)


def test_only_cells_in_the_mask_are_scored(fills):
    dmast.validate(GAPPY, mask=GAPPY.lon < 3, **FIXED)
    hidden = fills[0][0].sst.isnull() & GAPPY.notnull()
    assert hidden[..., :6].any() and not hidden[..., 6:].any()


@pytest.mark.parametrize(
    "make", [lambda: weather(40, 24, 48), lambda: network(200, 100)], ids=["grid", "stations"]
)
def test_large_input_is_scored_on_a_bounded_sample_with_observations(fills, monkeypatch, make):
    monkeypatch.setattr(module, "_MOST_VALUES", 4000)
    for name, value in (("_SIDE", 8), ("_STATIONS", 20)):
        monkeypatch.setattr(sampling, name, value)
    source = clouded(make())
    source = source.where(source.lon < 8)
    scored = dmast.validate(source.chunk(time=10), **FIXED)
    assert len(fills) == 4 and sum(given.sst.size for given, _ in fills) <= 8000
    assert scored.rmse.notnull().all()


def test_the_command_prints_a_table_or_json(tmp_path, capsys):
    xr.Dataset({"sst": GAPPY, "air": 2 * GAPPY}).to_netcdf(path := tmp_path / "in.nc")
    options = ["--rank", 2, "--no-residual", "--no-together"]
    assert run(["validate", path, *options, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed) == ["sst", "air"] and printed["sst"]["units"] == "degC"
    assert set(printed["air"]["dmast"]) == {"rmse", "mae", "bias", "coverage"}
    assert run(["validate", path, *options]) == 0
    table = capsys.readouterr().out
    assert all(f"{printed[name]['dmast']['rmse']:#.3g}" in table for name in printed)


def test_plain_arrays_stacked_cells_and_numbered_variables():
    stacked = GAPPY.stack(cell=("lat", "lon"))
    for source in (np.ma.masked_invalid(GAPPY.values), stacked, xr.Dataset({7: GAPPY})):
        dmast_rmse, climatology, _ = dmast.validate(source, **KRIGED).rmse.values[0]
        assert dmast_rmse < climatology


def test_too_little_memory_is_refused():
    with pytest.raises(dmast.DmastError, match="raise --memory"):
        dmast.validate(GAPPY, memory="100MB")


def test_one_step_cannot_be_scored():
    with pytest.raises(dmast.DmastError, match="too few"):
        dmast.validate(GAPPY[:1])

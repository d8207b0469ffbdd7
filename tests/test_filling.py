"""What `dmast.fill` does with each kind of field."""

import numpy as np
import pytest
import xarray as xr
from fields import FIXED, KRIGED, clouded, network, rmse, weather

import dmast
from dmast import DmastError
from dmast.cli.main import run
from dmast.labels import Flag

pytestmark = pytest.mark.filterwarnings("error")


def test_observations_come_back_and_gaps_are_filled_well():
    truth = weather()
    gappy = clouded(truth)
    before = gappy.copy()
    result = dmast.fill(gappy)
    seen = gappy.notnull()
    xr.testing.assert_identical(gappy, before)
    assert isinstance(result.sst.data, np.ndarray)
    xr.testing.assert_equal(result.sst.where(seen), gappy)
    np.testing.assert_array_equal(result.sst_flag, np.where(seen, Flag.OBSERVED, Flag.FILLED))
    np.testing.assert_array_equal(result.sst_error > 0, ~seen)
    assert rmse(result.sst, truth, gappy) < 0.4 * rmse(gappy.mean("time"), truth, gappy)
    assert result.encoding["counts"]["sst"]["filled"] == (~seen).sum()


def test_the_same_call_twice_gives_the_same_answer():
    gappy = clouded(weather(24))
    xr.testing.assert_equal(dmast.fill(gappy, tile=12), dmast.fill(gappy, tile=12))


def test_choices_are_recorded_and_can_be_overridden():
    attrs = dmast.fill(clouded(weather()), rank=3, residual=False, log=False, tile=12, slab=16).sst.attrs
    assert (attrs["dmast_rank"], attrs["dmast_residual"], attrs["dmast_slab"]) == (3, "false", 16)
    assert attrs["dmast_tiles"] == 2


@pytest.mark.parametrize(
    "options",
    [
        KRIGED | {"log": True, "together": True},
        KRIGED | {"rank": 0},
        FIXED | {"layout": "modes"},
        FIXED | {"max_gap": "9d", "tile": 6, "limits": (0, 40)},
    ],
)
def test_land_stays_empty(options):
    gappy = clouded(weather(20))
    gappy[:, :7, :7] = np.nan
    result = dmast.fill(xr.Dataset({"sst": gappy, "air": clouded(weather(20), seed=1)}), **options)
    land = result.isel(lat=slice(7), lon=slice(7))
    assert land.sst.isnull().all() and land.sst_error.isnull().all() and (land.sst_flag == Flag.OUTSIDE).all()
    assert (result.sst_flag == Flag.OUTSIDE).sum() == land.sst.size


def test_the_users_mask_includes_unseen_cells_and_keeps_excluded_ones_out_of_the_fit():
    truth = weather()
    gappy = clouded(truth)
    gappy[:, 5, 5] = gappy[:, :, 11:] = np.nan  # a cell among others, and whole tiles
    mask = xr.ones_like(truth[0], bool).drop_vars("time")
    mask[:2] = False
    result = dmast.fill(gappy, mask=mask, tile=8, **KRIGED)
    assert result.sst[:, 2:].notnull().all() and result.sst_error[:, 2:].notnull().all()
    assert abs(result.sst - truth)[:, 5, 5].mean() < 0.6 * abs(truth - truth.mean())[:, 5, 5].mean()
    assert abs(result.sst - truth).max() < 8
    xr.testing.assert_equal(result.sst[:, :2], gappy[:, :2])
    gappy[:, :2] += 500
    xr.testing.assert_equal(dmast.fill(gappy, mask=mask, tile=8, **KRIGED).sst[:, 2:], result.sst[:, 2:])


@pytest.mark.parametrize(("empty", "slab"), [(slice(30, 31), None), (slice(20, 44), 32)])
def test_empty_steps_are_filled_from_their_neighbours(empty, slab):
    truth = weather(64)
    gappy = clouded(truth)
    gappy[empty] = np.nan
    result = dmast.fill(gappy, slab=slab, **KRIGED)
    assert (result.sst_flag[empty] == Flag.EMPTY_STEP).all()
    assert (result.sst_flag == Flag.EMPTY_STEP).sum() == gappy[empty].size
    assert result.encoding["counts"]["sst"]["empty_steps"] == empty.stop - empty.start
    assert abs(result.sst[empty] - 15).max() < 6
    first = slice(empty.start, empty.start + 1)
    usual = rmse(gappy.mean("time"), truth[first], gappy[first])
    assert rmse(result.sst[first], truth[first], gappy[first]) < 0.8 * usual
    assert result.sst_error[empty].mean() > result.sst_error.where(result.sst_flag == Flag.FILLED).mean()


@pytest.mark.parametrize("chunked", [False, True])
def test_max_gap_holds_across_slabs_and_uneven_time(chunked):
    rng = np.random.default_rng(0)
    truth = weather(90, 4, 9).isel(time=np.sort(rng.permutation(90)[:70]))
    truth["time"] = truth.time[0] + (truth.time - truth.time[0]) / 24
    gappy = truth.where(rng.random(truth.shape) > 0.75)
    gappy[0], gappy[-1] = truth[0], truth[-1]
    result = dmast.fill(
        gappy.chunk(time=5) if chunked else gappy, max_gap="7h", slab=8, tile=6, **FIXED
    ).compute()
    hours = ((truth.time - truth.time[0]) / np.timedelta64(1, "h")).round().where(gappy.notnull()).values
    before, after = np.fmax.accumulate(hours), np.fmin.accumulate(hours[::-1])[::-1]
    expected = after - before > 7
    assert 0.2 < expected.mean() < 0.7
    np.testing.assert_array_equal(result.sst.isnull(), expected)
    np.testing.assert_array_equal(result.sst_flag == Flag.LONG_GAP, expected)


def test_max_gap_measures_a_gap_at_either_end_to_that_end():
    gappy = weather(30, 2, 2)
    gappy[:3, 0, 0] = gappy[:4, 0, 1] = gappy[-3:, 1, 0] = gappy[-4:, 1, 1] = np.nan
    left = dmast.fill(gappy, max_gap="3d", slab=8, **FIXED).sst.isnull().sum("time")
    assert left.values.tolist() == [[0, 4], [0, 4]]


@pytest.mark.parametrize("lazy", [False, True])
def test_limits_are_found_where_observations_pile_up(lazy):
    ice = (60 * (weather() - 15) + 50).clip(0, 100).drop_attrs(deep=False)
    gappy = clouded(ice)
    filler = dmast.Filler(tile=10, **FIXED).fit(gappy)
    filled = filler.transform(gappy.chunk() if lazy else gappy).compute()
    assert filler.summary()["sst"]["limits"] == [0, 100]
    assert (filled.min(), filled.max()) == (0, 100)
    xr.testing.assert_equal(filled.where(gappy.notnull()), gappy)
    free = dmast.fill(gappy, limits=(None, None), **FIXED).sst
    assert free.min() < 0 and free.max() > 100


def test_rain_is_never_negative():
    rain = np.maximum(weather() - 15.5, 0) ** 2 * 1e-5
    assert dmast.fill(clouded(rain)).sst.min() == 0


@pytest.mark.parametrize(
    ("attrs", "limits"),
    [
        ({"standard_name": "relative_humidity", "units": "%"}, [0, 100]),
        ({"long_name": "relative humidity anomaly", "units": "%"}, [0, None]),
        ({"valid_range": [2.0, 45.0]}, [2, 45]),
        ({}, [0, None]),
    ],
)
def test_limits_are_found_in_metadata(attrs, limits):
    gappy = clouded(weather(10)).assign_attrs(attrs)
    assert dmast.Filler(**FIXED).fit(gappy).summary()["sst"]["limits"] == limits


@pytest.mark.parametrize("lazy", [False, True])
def test_a_limit_gives_way_to_data_that_pass_it(lazy):
    summer = clouded(weather() - 10)
    filler = dmast.Filler(**KRIGED).fit(summer)
    winter = summer - 6
    filled = filler.transform(winter.chunk() if lazy else winter)
    assert filled.where(winter.isnull()).min() < -1


def test_chlorophyll_takes_a_log_scale_and_keeps_its_zeros():
    truth = np.exp(1.6 * (weather(60, 20, 20) - 15))
    truth[:, :4, :4] = 0
    gappy = clouded(truth)
    result = dmast.fill(gappy)
    assert result.sst[:, :3, :3].mean() < 0.05 * truth.median()
    assert result.sst.attrs["dmast_log"] == "true"
    assert result.sst.min() == 0
    xr.testing.assert_equal(result.sst.where(gappy.notnull()), gappy)
    error = result.sst_error.where(gappy.isnull())
    assert error.where(truth > 5).mean() > 5 * error.where(truth < 0.2).mean()


@pytest.mark.parametrize("tile", [None, 40])
def test_a_global_grid_has_no_seam(tile):
    truth = weather(24, 12, 96, globe=True)
    gappy = clouded(truth)
    gappy[::2, :, -2:] = gappy[::2, :, :1] = np.nan

    def filled(shift, lon=truth.lon):
        rolled = gappy.roll(lon=shift).assign_coords(lon=lon)
        return dmast.fill(rolled, tile=tile, **KRIGED).sst.assign_coords(lon=truth.lon).roll(lon=-shift)

    wrapped, regional = filled(0), filled(0, truth.lon.copy(data=truth.lon.values / 4))
    assert rmse(wrapped, truth, gappy) == pytest.approx(rmse(filled(31), truth, gappy), rel=0.03)
    edge = {"lon": [-2, -1, 0]}
    assert rmse(wrapped[edge], truth[edge], gappy[edge]) < 0.9 * rmse(
        regional[edge], truth[edge], gappy[edge]
    )


def test_small_tiles_and_slabs_leave_no_seam():
    truth = weather(48, 64, 64)
    gappy = clouded(truth)
    whole, cut = (dmast.fill(gappy, **KRIGED, **blocks).sst for blocks in ({}, {"tile": 48, "slab": 24}))
    assert cut.attrs["dmast_tiles"] == 4
    assert rmse(cut, truth, gappy) == pytest.approx(rmse(whole, truth, gappy), rel=0.03)
    jumps = abs((cut - truth).diff("lon")).mean(["time", "lat"])
    assert (jumps / abs((whole - truth).diff("lon")).mean(["time", "lat"])).max() < 1.2


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (10, 1e5)])
def test_units_do_not_matter(scale, offset):
    truth = weather()
    plain = rmse(dmast.fill(clouded(truth), **KRIGED).sst, truth, clouded(truth))
    truth = truth * np.float32(scale) + np.float32(offset)
    assert rmse(dmast.fill(clouded(truth), **KRIGED).sst, truth, clouded(truth)) / scale == pytest.approx(
        plain, 0.02
    )


@pytest.mark.parametrize(("marker", "offset"), [(-9999, 0), (1e20, 0), (-999, 1000), (-9999, 1e5), (0, 273)])
def test_an_undeclared_marker_is_named_and_can_be_declared(marker, offset, tmp_path):
    gappy = clouded(weather(12)) + np.float32(offset)
    marked = gappy.fillna(marker)
    with pytest.raises(DmastError) as refusal:
        dmast.fill(marked, to=tmp_path / "out.zarr")
    assert f"--missing {marker:.7g}" in str(refusal.value)
    assert not list(tmp_path.iterdir())
    xr.testing.assert_equal(dmast.fill(marked, missing=marker, **FIXED), dmast.fill(gappy, **FIXED))


def test_a_real_extreme_is_accepted_within_the_users_limits():
    gappy = clouded(weather(12))
    gappy[3, 3, 3] = 999
    assert dmast.fill(gappy, limits=(0, 1000), **FIXED).sst[3, 3, 3] == 999


def test_levels_members_and_several_variables_in_any_order(tmp_path):
    depths = xr.concat([weather(16, 6, 7, seed=n) - 2 * n for n in range(5)], "depth").assign_coords(
        depth=range(5)
    )
    warm = xr.concat([depths, depths + 20], "member").transpose("time", "member", "depth", ...)
    truth = xr.Dataset({"warm": warm, "salt": warm.astype(float) + 30, "top": depths[0].drop_vars("depth")})
    gappy = truth.map(clouded).transpose("lon", "depth", "time", "member", "lat")
    gappy["salt"] = gappy.salt.transpose(..., "lon")
    gappy.warm[:3, 4] = np.nan  # the sea bed
    result = dmast.fill(gappy, **KRIGED)
    for name, field in gappy.items():
        assert (result[name].dims, result[name].dtype) == (field.dims, field.dtype)
        wanted = truth[name].where(field.notnull().any("time")).transpose(*field.dims)
        np.testing.assert_array_equal(result[name].isnull(), wanted.isnull())
        assert rmse(result[name], wanted, field) < 0.7 * rmse(field.mean("time"), wanted, field)
    xr.testing.assert_equal(dmast.fill(gappy, to=tmp_path / "out.zarr", **KRIGED).compute(), result)


def test_stations_in_several_tiles(tmp_path):
    truth = network(stations=150)
    gappy = clouded(truth)
    whole, cut = (dmast.fill(gappy, tile=tile, **KRIGED) for tile in (None, 80))
    assert cut.sst.attrs["dmast_tiles"] == 3
    assert rmse(cut.sst, truth, gappy) < 1.15 * rmse(whole.sst, truth, gappy)
    xr.testing.assert_equal(dmast.fill(gappy, to=tmp_path / "out.zarr", tile=80, **KRIGED).compute(), cut)


@pytest.mark.parametrize("steps", [1, 2, 10])
def test_short_records(steps):
    gappy = clouded(weather(10))[:steps]
    result = dmast.fill(gappy)
    assert result.sst.attrs["dmast_rank"] <= steps
    np.testing.assert_array_equal(result.sst.isnull().any("time"), gappy.isnull().all("time"))


def test_a_constant_field_a_full_one_and_a_lone_series(tmp_path):
    truth = weather(20)
    assert (dmast.fill(clouded(xr.full_like(truth, 290.1)), tile=9).sst == np.float32(290.1)).all()
    xr.testing.assert_equal(dmast.fill(truth).sst, truth)
    series = clouded(truth)[:, 3, 3]
    assert series.isnull().any()
    assert dmast.fill(series, to=tmp_path / "out.zarr").sst.notnull().all()


def test_a_field_with_no_valid_value_stays_empty_beside_others(tmp_path):
    gappy = clouded(weather(12))
    data = xr.Dataset({"sst": gappy, "ice": gappy * np.nan, "deep": gappy.expand_dims(depth=2) * np.nan})
    result = dmast.fill(data, to=tmp_path / "out.zarr").compute()
    assert result.sst.notnull().all()
    for name in ("ice", "deep"):
        assert result[name].isnull().all() and (result[f"{name}_flag"] == Flag.OUTSIDE).all()


@pytest.mark.parametrize("shape", [(1, 600), (600, 1), (1, 1)])
def test_a_single_row_column_or_cell(shape):
    truth = weather(16, *np.maximum(shape, 2))[:, : shape[0], : shape[1]].drop_vars(["lat", "lon"])
    gappy = truth.where(np.random.default_rng(0).random(truth.shape) > 0.3)
    assert rmse(dmast.fill(gappy, **KRIGED).sst, truth, gappy) < 0.7 * rmse(gappy.mean("time"), truth, gappy)


def test_the_command_sums_up_what_it_filled_and_left(tmp_path, capsys):
    gappy = weather(20, 4, 5)
    gappy[:, 0, 0] = gappy[3] = gappy[8:14, 1, 1] = np.nan
    gappy.to_netcdf(tmp_path / "in.nc")
    assert not run(["fill", str(tmp_path / "in.nc"), "-o", str(tmp_path / "out.nc"), "--max-gap", "3d"])
    printed = capsys.readouterr().out
    for words in ("filled 19 of 380 values", "1 empty step,", "6 values left", "5.0% of the field left out"):
        assert words in printed


def test_nothing_valid_is_refused():
    with pytest.raises(DmastError, match="no valid value in sst"):
        dmast.fill(weather(5) * np.nan)


@pytest.mark.parametrize(
    "bad",
    [
        {"rank": -1},
        {"rank": 1.5},
        {"layout": "x"},
        {"log": "yes"},
        {"forgetting": 0},
        {"max_gap": 0},
        {"limits": (3, 1)},
        {"limits": {"wind": (0, 1)}},
        {"tile": 1},
        {"slab": 2},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(DmastError, match=next(iter(bad))):
        dmast.fill(clouded(weather(5)), **bad)

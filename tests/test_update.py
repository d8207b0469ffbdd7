"""`dmast.update`: what users bring to a living store, and what they get."""

import json
import shutil
import threading
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from stores import (
    QUICK,
    assert_holds,
    assert_tidy,
    cloudy,
    contents,
    files,
    make_store,
    observations,
    tiles,
    truth,
)

import dmast
from dmast import DmastError
from dmast.cli.main import run
from dmast.labels import Flag
from dmast.store import refilling
from dmast.store.lock import locked
from dmast.store.place import Place

pytestmark = pytest.mark.filterwarnings("error")
DATA = cloudy()


@pytest.fixture(scope="module")
def first_forty(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("made") / "sst.zarr", DATA[:40])


@pytest.fixture
def store(first_forty, tmp_path):
    return Path(shutil.copytree(first_forty, tmp_path / "sst.zarr"))


def rmse(result, where):
    return float(np.sqrt(((result.sst - truth()).where(where) ** 2).mean()))


def test_new_steps_are_filled_and_only_the_stated_window_is_filled_again(store):
    before, learned = contents(store), tiles(store)
    done = dmast.update(store, DATA[40])
    after = contents(store)
    assert (done.added, done.revised, done.refilled, done.refitted) == ({"time": 1}, 0, 8, False)
    assert_holds(after, DATA[:41])
    xr.testing.assert_equal(after.isel(time=slice(33)), before.isel(time=slice(33)))
    assert not after.sst[39].equals(before.sst[39])
    assert rmse(after, DATA[40:41].isnull()) < 0.5 * truth().std()
    assert tiles(store) != learned
    assert_tidy(store)


def test_an_update_does_not_read_the_archive(store):
    for name in ("sst", "sst_error", "sst_flag"):
        (store / name / "c" / "0" / "0" / "0").write_bytes(b"unreadable")
    dmast.update(store, DATA[40])
    with xr.open_zarr(store) as result:
        assert_holds(result.isel(time=slice(16, None)).load(), DATA[16:41])


def test_of_a_whole_grown_source_only_the_end_is_read_unless_since_says_more(store):
    source, read = DATA[:44].copy(), set()
    source[5, 2, 2], source[38, 2, 2] = 291.5, 290.5

    def step(block_id):
        read.add(block_id[0])
        return source.values[block_id[0]][None]

    lazy = source.copy(data=da.map_blocks(step, chunks=((1,) * 44, (6,), (8,)), meta=source.values[:0]))
    assert dmast.update(store, lazy).revised == 1
    assert read == set(range(32, 44))
    assert contents(store).sst[5, 2, 2] != 291.5
    assert dmast.update(store, lazy, since="2020-01-06").revised == 1
    assert min(read) == 5
    with pytest.raises(DmastError, match="--since takes a time such as 2020-02-13"):
        dmast.update(store, lazy, since="lately")
    assert_holds(contents(store), source)


def test_flipped_rounded_and_rewrapped_coordinates_are_aligned_by_label(store):
    new = DATA[40:42].assign_coords(lat=DATA.lat - 8e-6, lon=(DATA.lon + 180) % 360 - 180)
    new = new.sortby("lon").isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat")
    assert dmast.update(store, new).added == {"time": 2}
    assert_holds(contents(store), DATA[:42])


@pytest.mark.parametrize("kind", [str, bytes])
def test_stations_come_shuffled_and_with_a_longer_name(tmp_path, kind):
    names = np.array(["A", "B", "C", "D", "E", "F", "G", "Mount Washington"], kind)
    data = DATA.isel(lat=0, drop=True).rename(lon="station")
    data = data.assign_coords(station=names, lat=("station", np.arange(8.0)), lon=("station", np.arange(8.0)))
    store = make_store(tmp_path / "s.zarr", data[:40, :7].assign_coords(station=np.array(names[:7].tolist())))
    dmast.update(store, data[40:44, [7, 3, 1, 0, 6, 5, 2, 4]])
    expected = data[:44].copy()
    expected[:40, 7] = np.nan
    assert_holds(contents(store), expected)


@pytest.mark.parametrize(
    "first",
    [{"lon": slice(0, 6)}, {"lat": slice(2, 6), "lon": slice(0, 5)}, {"lat": [0, 1, 4, 5]}],
    ids=["after", "before", "among"],
)
def test_time_and_space_grow_at_once(tmp_path, first):
    whole = DATA.to_dataset().assign(depth=(("lat", "lon"), np.arange(48).reshape(6, 8)))
    start = whole.isel(time=slice(40), **first)
    store = make_store(tmp_path / "s.zarr", start)
    before = contents(store)
    dmast.update(store, whole.isel(time=slice(40, 48)))
    after = contents(store)
    assert_holds(after, xr.concat([start.sst.reindex(lat=DATA.lat, lon=DATA.lon), DATA[40:48]], "time"))
    xr.testing.assert_equal(after.depth, whole.depth)
    xr.testing.assert_equal(after.isel(time=slice(33), **first), before.isel(time=slice(33)))
    late = xr.ones_like(start.sst[0]).reindex_like(DATA[0]).isnull().drop_vars("time")
    assert ((after.sst_flag[:40] == Flag.NOT_YET_JOINED) == late).all()
    assert after.sst[40:].notnull().all()
    assert rmse(after, DATA[40:48].isnull() & late) < truth().std()
    assert_tidy(store)


def test_new_cells_may_bring_their_history(tmp_path):
    store = make_store(tmp_path / "s.zarr", DATA[:40, :, :6])
    dmast.update(store, DATA[:42])
    assert_holds(contents(store), DATA[:42])
    assert contents(store).sst.notnull().all()


def test_levels_grow(tmp_path):
    data = xr.concat([DATA - 2 * n for n in range(3)], pd.Index([0.0, 10, 50], name="depth"))
    data = data.transpose("time", ...)
    store = make_store(tmp_path / "s.zarr", data[:40, [0, 2]])
    assert dmast.update(store, data[40:46]).added == {"time": 6, "depth": 1}
    assert_holds(
        contents(store), data[:46].where((data.time >= data.time[40]) | (data.depth != 10), drop=False)
    )


def test_a_file_already_taken_in_changes_nothing(store, tmp_path):
    DATA[40:42].to_netcdf(tmp_path / "new.nc")
    assert dmast.update(store, tmp_path / "new.nc").changed
    before = files(store)
    for again in (tmp_path / "new.nc", DATA[3:9], DATA[:42], DATA[41].astype("f8")):
        assert not dmast.update(store, again).changed
    assert files(store) == before


def test_revised_values_replace_the_old_and_are_not_learned_twice(store):
    before, learned = contents(store), tiles(store)
    expected = DATA[:40].copy()
    expected[15] += 0.5
    done = dmast.update(store, expected[15])
    after = contents(store)
    assert (done.added, done.revised) == ({}, 1)
    assert_holds(after, expected)
    moved = (after.sst != before.sst).any(["lat", "lon"]).values
    assert moved[14:17].all() and not moved[:8].any() and not moved[23:].any()
    assert tiles(store) == learned


def test_a_gap_in_the_input_erases_no_observation(store):
    dmast.update(store, truth()[39].where(DATA[39].isnull()))
    xr.testing.assert_equal(observations(contents(store))[39], truth()[39])


def test_a_late_day_goes_in_its_place(tmp_path):
    store = make_store(tmp_path / "s.zarr", DATA[:40].drop_isel(time=15))
    before = contents(store)
    assert dmast.update(store, DATA[15]).added == {"time": 1}
    after = contents(store)
    assert_holds(after, DATA[:40])
    assert not after.sst[14].equals(before.sst[14]) and not after.sst[16].equals(before.sst[15])
    xr.testing.assert_equal(after.isel(time=slice(23, None)), before.isel(time=slice(22, None)))
    assert not dmast.update(store, DATA[15]).changed
    assert_tidy(store)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_hourly_steps_after_a_first_at_midnight_come_back_exact(tmp_path, calendar):
    time = xr.date_range("2020-01-01", periods=5, freq="h", calendar=calendar)
    data = truth(5).assign_coords(time=time).to_dataset()
    data["time_bnds"] = (("time", "bnds"), np.stack([time, time.shift(1, "h")], axis=1))
    data.time.attrs["bounds"] = "time_bnds"
    in_days = {"units": "days since 2020-01-01", "dtype": "f8"}
    data.isel(time=[0]).to_netcdf(tmp_path / "first.nc", encoding={"time": in_days, "time_bnds": in_days})
    store = make_store(tmp_path / "s.zarr", tmp_path / "first.nc")
    dmast.update(store, data.isel(time=slice(1, 5)), refit=False)
    assert_holds(contents(store), data.sst)
    xr.testing.assert_equal(contents(store).time_bnds, data.time_bnds)


def test_plain_numbers_for_time_may_turn_fractional(tmp_path):
    store = make_store(tmp_path / "s.zarr", DATA[:10].assign_coords(time=np.arange(10)))
    dmast.update(store, DATA[10:12].assign_coords(time=[10, 10.5]))
    assert_holds(contents(store), DATA[:12].assign_coords(time=[*range(11), 10.5]))


def test_wider_values_widen_the_store(store):
    data = DATA[:41].astype("f8")
    data[40] += 1e-9
    dmast.update(store, data[40])
    assert_holds(contents(store), data)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ((DATA[40:] - 273.15).assign_attrs(units="degC"), "'K' .* 'degC'"),
        (DATA[40:].convert_calendar("noleap"), "standard .* noleap"),
        (DATA[40:].assign_coords(lon=DATA.lon + 1.25), r"170 to 187\.5 .* 171\.25 to 188\.75"),
        (DATA[40:].rename("chl"), "sst.*chl"),
        (DATA[40:].fillna(-9999), "-9999.*--missing"),
        (DATA[40:, 0].drop_vars("lat"), r"\(time, lat, lon\) .* \(time, lon\)"),
    ],
    ids=["units", "calendar", "shifted grid", "variable", "marker", "dimensions"],
)
def test_input_that_does_not_fit_is_named_and_leaves_the_store_untouched(store, new, message):
    before = files(store)
    with pytest.raises(DmastError, match=message):
        dmast.update(store, new)
    assert files(store) == before
    assert_tidy(store)


def test_the_store_is_not_its_own_input(store):
    for source in (store, xr.open_zarr(store)):
        with pytest.raises(DmastError, match="input"):
            dmast.update(store, source)


def test_markers_named_for_the_archive_hold_for_updates(tmp_path):
    store = make_store(tmp_path / "s.zarr", DATA[:20].fillna(-9999), missing=-9999)
    dmast.update(store, DATA[20:22].fillna(-9999))
    dmast.update(store, DATA[22].fillna(-1e4), missing=-1e4)
    assert_holds(contents(store), DATA[:23])


def test_variables_may_come_one_at_a_time_with_what_is_carried(tmp_path):
    data = xr.Dataset({"sst": DATA, "air": DATA[::-1].assign_coords(time=DATA.time) - 3})
    data["quality"] = DATA.notnull().astype("i1") * 5
    store = make_store(tmp_path / "s.zarr", data.isel(time=slice(20)))
    dmast.update(store, data[["sst", "quality"]].isel(time=[20]))
    assert (contents(store).air_flag[20] == Flag.EMPTY_STEP).all()
    dmast.update(store, data.air[20])
    for name in ("sst", "air"):
        assert_holds(contents(store), data[name][:21])
    xr.testing.assert_equal(contents(store).quality, data.quality[:21])


def test_max_gap_holds_across_updates(tmp_path):
    data = truth(46)
    data[28:43, 0, 0], data[33:42, 1, 1] = np.nan, np.nan
    store = make_store(tmp_path / "s.zarr", data[:38], max_gap="12d")
    assert contents(store).sst[28:, 0, 0].notnull().all()
    for steps in (slice(38, 41), slice(41, 42), slice(42, 46)):
        dmast.update(store, data[steps])
    result = contents(store)
    assert (result.sst_flag[28:43, 0, 0] == Flag.LONG_GAP).all() and result.sst[:, 1, 1].notnull().all()
    assert_holds(result, data)


def test_a_doubled_record_is_fitted_again_like_a_batch(tmp_path):
    store = make_store(tmp_path / "s.zarr", DATA[:10])
    assert not dmast.update(store, DATA[10:19]).refitted
    held_back = shutil.copytree(store, tmp_path / "t.zarr")
    assert not dmast.update(held_back, DATA[19], refit=False).refitted
    assert dmast.update(store, DATA[19]).refitted
    assert run(["update", held_back, "--refit"]) == 0
    batch = dmast.fill(DATA[:20], **QUICK)
    for path in (store, held_back):
        xr.testing.assert_allclose(contents(path), batch)
        assert_tidy(path)
    assert not dmast.update(store, DATA[20]).refitted


def test_a_new_setting_is_kept_and_fits_again(store):
    assert not dmast.update(store, DATA[40], residual=True).refitted
    assert dmast.update(store, DATA[41], residual=False, forgetting=0.9).refitted
    assert not dmast.update(store, DATA[42]).refitted
    model = dmast.load(store)
    assert (model.residual, model.forgetting, model.steps_) == (False, 0.9, 43)
    assert model.transform(DATA[40:50]).notnull().all()


def test_a_second_update_waits_or_is_refused(store):
    waiting = threading.Thread(target=dmast.update, args=(store, DATA[40]))
    with locked(Place.of(store)):
        with pytest.raises(DmastError, match="Another dmast process"):
            dmast.update(store, DATA[41], wait=0)
        waiting.start()
        waiting.join(0.2)
        assert contents(store).sizes["time"] == 40
    dmast.update(store, DATA[41])
    waiting.join()
    assert_holds(contents(store), DATA[:42])
    assert_tidy(store)


def test_info_shows_extent_model_and_last_update(store, tmp_path, capsys):
    DATA[40:42].to_netcdf(tmp_path / "new.nc")
    assert run(["update", store, tmp_path / "new.nc"]) == 0
    assert "time +2" in capsys.readouterr().out
    assert run(["info", store, "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert info["extent"]["time"] == {"size": 42, "first": "2020-01-01", "last": "2020-02-11"}
    assert (info["variables"]["sst"]["rank"], info["last_update"]["added"]) == (2, {"time": 2})
    assert (info["format_version"], info["updates"], info["refit_at"]) == (1, 1, 80)
    assert run(["info", store]) == 0
    assert "2020-01-01 to 2020-02-11" in capsys.readouterr().out


def test_what_is_no_store_or_a_newer_one_is_refused_by_name(store, tmp_path, capsys):
    described = store / "dmast_model" / "zarr.json"
    described.write_text(described.read_text().replace('"format_version": 1', '"format_version": 2'))
    DATA[40:].to_netcdf(new := tmp_path / "new.nc")
    before = sorted(tmp_path.rglob("*"))
    for path, message in (
        (store, "format version 2"),
        (new, "not a dmast store"),
        (tmp_path / "a/b", "no store"),
    ):
        for command in (["info", path], ["update", path, new], ["watch", path, new]):
            assert run(command) == 1
            assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_rewrite_does_not_drop_what_the_user_has_put_in_the_store(store):
    (store / "notes.txt").write_text("mine")
    dmast.update(store, DATA[40])
    with pytest.raises(DmastError, match=r"would lose notes\.txt"):
        dmast.update(store, DATA[0].assign_coords(time=np.datetime64("2019-12-31")))
    assert (store / "notes.txt").read_text() == "mine"


def test_a_long_update_out_of_core_on_a_cluster_equals_one_in_memory(tmp_path, monkeypatch):
    data = cloudy(45, 10, 14)
    store = make_store(tmp_path / "s.zarr", data[:13, :, :12], tile=9, slab=8)
    in_memory = shutil.copytree(store, tmp_path / "t.zarr")
    dmast.update(in_memory, data[13:], refit=False)
    monkeypatch.setattr(refilling, "_SMALL_BYTES", 0)
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **where) as cluster,
        Client(cluster),
    ):
        dmast.update(store, data[13:].chunk(time=5).persist(), refit=False)
    assert contents(store).sst[13:].notnull().all()
    xr.testing.assert_allclose(contents(store), contents(in_memory))


def test_dates_beyond_the_range_of_nanoseconds(tmp_path):
    data = DATA[:12].assign_coords(time=xr.date_range("2300-01-01", periods=12, unit="s"))
    dmast.update(store := make_store(tmp_path / "s.zarr", data[:10]), data[10:])
    stored = xr.open_zarr(store, decode_times=xr.coders.CFDatetimeCoder(time_unit="us"))
    np.testing.assert_array_equal(stored.time, data.time)

"""Years of cron: odd files, wrong files, and a store that other programs touch."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from stores import QUICK, assert_holds, assert_tidy, cloudy, contents, files, make_store, tiles, truth

import dmast
from dmast import DmastError
from dmast.cli.main import run

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Consolidated metadata", "ignore:Unable to decode time"
)
DATA = cloudy(40, 4, 8).assign_coords(depth=0.5)
STATIONS = DATA.isel(lat=0, drop=True).rename(lon="station")
STATIONS = STATIONS.assign_coords(station=list("abcdefgh"), lat=("station", np.arange(8.0)))


@pytest.fixture(scope="module")
def first_twenty(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("made") / "sst.zarr", DATA[:20])


@pytest.fixture
def store(first_twenty, tmp_path):
    return Path(shutil.copytree(first_twenty, tmp_path / "sst.zarr"))


def dated(date):
    return DATA[20].assign_coords(time=np.datetime64(date, "s"))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (dated("2099-01-01"), "2099-01-01, far from the nearest at 2020-01-20.*--refit"),
        (dated("1970-01-01"), "1970-01-01, far from the nearest at 2020-01-01"),
        ([DATA[20], dated("2204-01-01")], "2204-01-01, far from the nearest at 2020-01-21"),
        ((DATA[19] - 5).assign_coords(depth=50), r"depth is 0\.5 .* 50"),
        ((DATA[19] - 5).assign_coords(depth=50).expand_dims("depth"), r"depth is 0\.5 .* 50"),
        ((DATA[20] - 273.15).drop_attrs(deep=False), r"to 29.* K .* from 1.* no units"),
    ],
    ids=["far future", "epoch", "among good files", "level", "level as a dimension", "unstated units"],
)
def test_a_wrong_file_is_named_and_leaves_the_store_untouched(store, new, message):
    before = files(store)
    with pytest.raises(DmastError, match=message):
        dmast.update(store, new)
    assert files(store) == before


def test_a_long_break_is_taken_and_a_very_long_one_on_request(store):
    assert dmast.update(store, dated("2021-01-01")).added == {"time": 1}
    assert dmast.update(store, dated("2099-01-01"), refit=True).added == {"time": 1}


def test_a_record_that_follows_the_present_does_not_leap_into_next_year(tmp_path):
    days = pd.date_range(end=pd.Timestamp.now().floor("D"), periods=6)
    store = make_store(tmp_path / "s.zarr", DATA[:6].assign_coords(time=days))
    with pytest.raises(DmastError, match="far from the nearest"):
        dmast.update(store, dated(days[-1] + pd.Timedelta(days=366)))


def test_a_start_from_one_step_does_not_end_in_a_file_for_each(tmp_path):
    data = DATA[:5].to_dataset().assign(quality=DATA[:5].notnull().astype("i1"))
    data["time_bnds"] = (("time", "bnds"), np.stack([DATA.time[:5], DATA.time[1:6]], axis=1))
    data.time.attrs["bounds"], data.time.encoding["units"] = "time_bnds", "days since 2000-01-01"
    for step in range(5):
        data.isel(time=step).transpose().to_netcdf(tmp_path / f"{step}.nc")
    dmast.fill(tmp_path / "0.nc", to=(store := tmp_path / "s.zarr"))
    refitted = [dmast.update(store, tmp_path / f"{step}.nc").refitted for step in range(1, 5)]
    assert refitted == [True, False, True, False]
    result = contents(store).transpose("time", "lat", "lon", "bnds")
    assert_holds(result, data.sst)
    xr.testing.assert_equal(result[["quality", "time_bnds"]], data[["quality", "time_bnds"]])
    assert len(files(store / "quality")) == len(files(store / "time_bnds")) == 2


def test_files_packed_each_in_its_own_way_come_back_as_decoded(tmp_path):
    for number, scale in enumerate((np.float32(0.01), np.float64(0.003), np.float32(0.002))):
        packing = {"dtype": "i2", "scale_factor": scale, "add_offset": scale * 0 + 290, "_FillValue": -32768}
        DATA[10 * number : 10 * number + 10].to_netcdf(tmp_path / f"{number}.nc", encoding={"sst": packing})
    store = make_store(tmp_path / "s.zarr", tmp_path / "0.nc")
    changed = [dmast.update(store, tmp_path / f"{n}.nc", refit=False).changed for n in (1, 2, 0, 1)]
    assert changed == [True, True, False, False]
    assert_holds(
        contents(store), xr.concat([xr.load_dataarray(tmp_path / f"{n}.nc") for n in range(3)], "time")
    )


def test_steps_that_were_listed_before_their_values_came_are_found_and_learned(store):
    listed = DATA.where(DATA.time < DATA.time[20])
    dmast.update(store, listed[:35])
    untaught = tiles(store)
    listed[20:23] = DATA[20:23]
    listed[21] = np.nan
    assert dmast.update(store, listed[:35]).revised == 2
    assert tiles(store) != untaught
    listed[23:35] = DATA[23:35]
    dmast.update(store, listed[:35])
    assert dmast.update(store, DATA[:35]).revised == 1
    assert_holds(contents(store), DATA[:35])
    assert dmast.load(store).steps_ == 35


def test_a_few_corrections_are_all_searched_even_with_the_first_and_last_step(store):
    assert dmast.update(store, DATA[[0, 5, 19]] + 1).revised == 3


def test_files_with_different_stations_are_taken_in_turn(tmp_path):
    store, expected = make_store(tmp_path / "s.zarr", STATIONS[:20, :6]), STATIONS[:23].copy()
    for step, present in ((20, slice(6)), (21, slice(1, 7)), (22, slice(8))):
        STATIONS[step, present].to_netcdf(tmp_path / f"{step}.nc")
    expected[:21, 6] = expected[:22, 7] = expected[21, 0] = np.nan
    assert dmast.update(store, tmp_path / "*.nc").added == {"time": 3, "station": 2}
    assert_holds(contents(store), expected)
    assert not dmast.update(store, tmp_path / "*.nc").changed
    assert_tidy(store)


def test_a_position_may_come_after_its_station(tmp_path):
    store = make_store(tmp_path / "s.zarr", STATIONS[:10, :6])
    dmast.update(store, STATIONS[10].drop_vars("lat"))
    dmast.update(store, STATIONS[11])
    xr.testing.assert_equal(contents(store).lat, STATIONS.lat)


def test_dimensions_that_were_named_stay_named_when_a_variable_is_missing(tmp_path):
    data = xr.Dataset(dict.fromkeys("ab", (("k", "p", "q"), DATA.values)), {"k": np.arange(40)})
    store = make_store(tmp_path / "s.zarr", data.isel(k=slice(10)), time="k", space="p,q")
    dmast.update(store, data[["a"]].isel(k=[10]))
    assert_holds(contents(store), data.a[:11])


def test_stacked_cells_are_matched_by_their_places(tmp_path):
    cells = DATA.stack(cell=["lat", "lon"])
    dmast.update(store := make_store(tmp_path / "s.zarr", cells[:10]), cells[10, ::-1])
    assert_holds(contents(store), cells[:11].reset_index("cell"))


def test_a_filled_result_gives_only_its_observations(store):
    dmast.update(store, dmast.fill(DATA[20:23], **QUICK))
    assert_holds(contents(store), DATA[:23])


def test_a_record_runs_past_the_last_date_that_nanoseconds_reach(tmp_path):
    time = xr.date_range("2262-04-01", periods=15, use_cftime=True, calendar="proleptic_gregorian")
    data = DATA[:14].assign_coords(time=time[:14]).to_dataset()
    data["time_bnds"] = (("time", "bnds"), np.stack([time[:14], time[1:]], axis=1))
    data.time.attrs["bounds"], data.time.encoding["units"] = "time_bnds", "days since 1850-01-01"
    for number, steps in enumerate((slice(8), slice(8, 13), slice(13, 14))):
        data.isel(time=steps).to_netcdf(tmp_path / f"{number}.nc")
    store = make_store(tmp_path / "s.zarr", tmp_path / "0.nc")
    for number in (1, 2):
        dmast.update(store, tmp_path / f"{number}.nc")
    assert_holds(contents(store), data.sst)
    xr.testing.assert_equal(contents(store).time_bnds, data.time_bnds)


def test_text_for_time_and_odd_companions(tmp_path):
    data = DATA[:12].assign_coords(time=DATA.time[:12].dt.strftime("%Y-%m-%d").values)
    data = data.expand_dims(model=["a"], axis=1).to_dataset()
    data["lead"] = ("time", np.arange(12).astype("m8[h]").astype("m8[ns]"))
    data.isel(time=[10, 11]).to_netcdf(tmp_path / "new.nc")
    store = make_store(tmp_path / "s.zarr", data.isel(time=slice(10)))
    dmast.update(store, tmp_path / "new.nc")
    result = contents(store)
    np.testing.assert_array_equal(result.time, DATA.time[:12])
    np.testing.assert_array_equal(result.lead, data.lead)


def test_a_variable_that_the_user_has_added_is_kept(store):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 290, "_FillValue": -1}
    added = xr.Dataset({"mine": truth(20, 4, 8).variable}, attrs=contents(store).attrs)
    added.to_zarr(store, mode="a", encoding={"mine": packing})
    mine = contents(store).mine
    dmast.update(store, DATA[19:21] + 1)
    xr.testing.assert_equal(contents(store).mine, mine.reindex(time=DATA.time[:21]))
    with pytest.raises(DmastError, match="did not write"):
        make_store(store, DATA[:5], overwrite=True)


def test_an_edit_that_drops_the_consolidated_metadata_loses_no_variable(store):
    zarr.open_group(store, use_consolidated=False).attrs["contact"] = "me"
    dmast.update(store, DATA[20])
    assert_holds(contents(store), DATA[:21])
    assert contents(store).contact == "me"


@pytest.mark.parametrize("damage", [os.remove, lambda file: file.write_bytes(b"junk")], ids=["lost", "junk"])
def test_a_damaged_archive_is_not_papered_over_by_a_refit(store, damage):
    damage(store / "sst_flag" / "c" / "0" / "0" / "0")
    before = files(store)
    with pytest.raises(DmastError, match="is damaged"):
        dmast.update(store, refit=True)
    assert files(store) == before


def test_chunks_of_land_and_of_cells_not_yet_joined_do_not_pass_for_lost(tmp_path):
    data = cloudy(12, 4, 30)
    data[:, :, :14] = np.nan
    store = make_store(tmp_path / "s.zarr", data[:9, :, :20], tile=9)
    dmast.update(store, data[9:])
    dmast.update(store, refit=True)
    data[:9, :, 20:] = np.nan
    assert_holds(contents(store), data)


def test_a_store_behind_a_relative_link_is_rewritten_where_it_lies(store, tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    store = store.rename(tmp_path / "disk" / "sst [v2]*.zarr")
    monkeypatch.chdir(tmp_path)
    os.symlink(store.relative_to(tmp_path), "link")
    dmast.update("link/", dated("2019-12-31"))
    assert os.path.islink("link") and contents(store).sizes["time"] == 21
    assert_tidy(store)


def test_fill_spares_an_input_a_read_only_store_and_hidden_files(store, tmp_path, capsys):
    DATA.to_netcdf(source := tmp_path / "in.nc")
    before = files(store)

    def refusal(*command):
        assert run(command) == 1
        return capsys.readouterr().err

    assert "would overwrite the input" in refusal("fill", source, "-o", source, "--overwrite")
    assert "--overwrite" in refusal("fill", source, "-o", store)
    store.chmod(0o555)
    assert "read-only" in refusal("fill", source, "-o", store, "--overwrite")
    assert "read-only" in refusal("update", store, source)
    store.chmod(0o755)
    (store / ".git").mkdir()
    assert "did not write" in refusal("fill", source, "-o", store, "--overwrite")
    assert files(store) == before
    xr.testing.assert_equal(xr.load_dataarray(source), DATA)

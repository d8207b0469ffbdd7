"""Each kind of input that users bring, through a whole fill."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dmast
from dmast.cli.main import run
from dmast.labels import Flag


def sea(steps=16, rows=8, columns=10):
    """A smooth, moving field, and the same with a quarter of it missing."""
    t, y, x = np.ogrid[:steps, :rows, :columns]
    values = 15 + np.sin(t / 3 + x / 4) * np.cos(y / 5) + 0.2 * y
    coords = {
        "time": pd.date_range("2020-01-01", periods=steps),
        "lat": 30 + 0.5 * np.arange(rows),
        "lon": 0.5 * np.arange(columns),
    }
    truth = xr.DataArray(values.astype("float32"), coords, name="sst", attrs={"units": "degC"})
    return truth, truth.where(np.random.default_rng(0).random(truth.shape) > 0.25)


TRUTH, GAPPY = sea()


@pytest.fixture(scope="module")
def clean():
    return dmast.fill(GAPPY)


def fill_file(folder, source, *options, suffix="nc"):
    source.to_netcdf(folder / "in.nc")
    assert run(["fill", folder / "in.nc", "-o", folder / f"out.{suffix}", "-q", *options]) == 0
    return folder / f"out.{suffix}"


def refusal(folder, capsys, *arguments):
    """The one line with which `dmast fill` fails, having left nothing behind."""
    before = set(folder.iterdir())
    assert run(["fill", *arguments, "-o", folder / "out.zarr"]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert set(folder.iterdir()) == before
    return line


def assert_filled_well(filled, truth=TRUTH.values):
    assert np.sqrt(np.mean(np.square(np.asarray(filled) - truth))) < 0.1  # cell means would give 0.25


def test_packed_daily_files_in_any_order_equal_one_clean_file(tmp_path):
    days = []
    for step, name in enumerate(np.random.default_rng(1).permutation(16)):
        packing = {"dtype": "int16", "scale_factor": 1e-3 * (1 + step), "add_offset": 14.0 + step}
        packing["_FillValue"] = -32768
        GAPPY[step : step + 1].to_netcdf(tmp_path / f"day{name}.nc", encoding={"sst": packing})
        days.append(xr.load_dataset(tmp_path / f"day{name}.nc"))
    assert run(["fill", tmp_path / "day*.nc", "-o", tmp_path / "days.zarr", "-q"]) == 0
    whole = xr.load_dataset(fill_file(tmp_path, xr.concat(days, "time").drop_encoding()))
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "days.zarr"), whole)
    assert_filled_well(whole.sst)


@pytest.mark.parametrize(
    ("names", "attrs"),
    [
        (("TIME", "Latitude", "LON"), ({}, {})),
        (("a", "b", "c"), ({"units": "degrees North"}, {"units": "degrees East"})),
        (("a", "b", "c"), ({"standard_name": "latitude"}, {"standard_name": "longitude"})),
        (("a", "b", "c"), ({"axis": "Y"}, {"axis": "X"})),
    ],
)
def test_other_names_and_orders_of_dimensions(clean, names, attrs):
    time, lat, lon = names
    source = GAPPY.rename(time=time, lat=lat, lon=lon).transpose(lon, time, lat).copy()
    source[lat].attrs, source[lon].attrs = attrs
    filled = dmast.fill(source).sst
    assert filled.dims == source.dims
    assert_allclose(filled.transpose(*names), clean.sst, atol=1e-4)


def test_dimensions_that_cannot_be_told_name_the_option(tmp_path, capsys):
    source = xr.DataArray(np.stack([GAPPY, GAPPY + 1], -1), dims=("a", "b", "c", "d"), name="v")
    source.to_netcdf(tmp_path / "bare.nc")
    assert "--time" in refusal(tmp_path, capsys, tmp_path / "bare.nc")
    assert "--space" in refusal(tmp_path, capsys, tmp_path / "bare.nc", "--time", "a")
    assert_filled_well(
        xr.load_dataset(fill_file(tmp_path, source, "--time", "a", "--space", "b,c")).v[..., 0]
    )


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize(
    "attrs",
    [
        {"units": "hours since 2020-02-28 06:00:00"},
        {"units": "days since 2001-02-25", "calendar": "360_day"},
        {"units": "days since 2004-02-25", "calendar": "noleap"},
        {},
        {"units": "days since 0000-01-01 00:00:00"},
        {"units": "months since 1960-01-01"},
    ],
    ids=["datetime64", "360_day", "noleap", "numbers", "year_0", "months"],
)
def test_any_kind_of_time_is_written_back_the_same(tmp_path, attrs, suffix):
    output = fill_file(tmp_path, GAPPY.assign_coords(time=("time", np.arange(16.0), attrs)), suffix=suffix)
    decodable = not any(word in attrs.get("units", "") for word in ("0000", "months"))
    source, filled = (xr.load_dataset(path, decode_times=decodable) for path in (tmp_path / "in.nc", output))
    xr.testing.assert_identical(filled.time.drop_attrs(), source.time.drop_attrs())
    assert filled.time.attrs.get("units") == source.time.attrs.get("units")
    assert_filled_well(filled.sst)


@pytest.mark.parametrize("unit", ["D", "30min"])
def test_a_jump_in_time_is_not_one_step(unit):
    """An empty step just before a long pause resembles the step before it, not the one after the pause."""
    steps = np.r_[:20, 300:320]
    time = pd.date_range("2020-06-01", periods=320, freq=unit)[steps]
    truth = sea(steps=320)[0][steps].assign_coords(time=time) + np.where(steps < 100, 0, 3)[:, None, None]
    gappy = truth.where(np.random.default_rng(0).random(truth.shape) > 0.2)
    gappy[19] = np.nan
    filled = dmast.fill(gappy).sst
    assert abs(filled[19] - truth[19]).mean() < 0.5  # half-way to the next step would be 1.5


def test_the_same_time_twice(clean):
    half = GAPPY[3:4].where(GAPPY.lon > 2)
    first = GAPPY.where((GAPPY.time != half.time[0]) | (GAPPY.lon <= 3))
    xr.testing.assert_equal(dmast.fill(xr.concat([first, half], "time")), clean)
    with pytest.raises(dmast.DmastError, match="different sets of values for 2020-01-04"):
        dmast.fill(xr.concat([GAPPY, half + 0.5], "time"))


def test_invalid_values_are_filled_like_gaps(tmp_path, clean):
    junk = np.resize(np.float32([np.inf, -np.inf, 9.96921e36, 41, -3]), GAPPY.shape)
    source = GAPPY.fillna(junk).assign_attrs(valid_range=np.float32([-2, 40]))
    xr.testing.assert_allclose(xr.load_dataset(fill_file(tmp_path, source)), clean)


@pytest.mark.parametrize(("sentinel", "text"), [(-9999, "-9999"), (1e20, "1e+20")])
def test_an_undeclared_sentinel_is_never_fitted(tmp_path, capsys, clean, sentinel, text):
    GAPPY.fillna(sentinel).to_netcdf(tmp_path / "in.nc")
    line = refusal(tmp_path, capsys, tmp_path / "in.nc")
    assert text in line.replace("−", "-") and "--missing" in line
    output = fill_file(tmp_path, GAPPY.fillna(sentinel), "--missing", text)
    xr.testing.assert_allclose(xr.load_dataset(output), clean)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_descriptive_variables_are_carried_through(tmp_path, suffix):
    source = GAPPY.assign_attrs(grid_mapping="crs", ancillary_variables="spread").to_dataset()
    source.time.encoding["units"] = "days since 2020-01-01"
    source["time"].attrs["bounds"] = "time_bnds"
    source["time_bnds"] = ("time", "nv"), np.c_[source.time, source.time + np.timedelta64(1, "D")]
    source["crs"] = (), 0, {"grid_mapping_name": "latitude_longitude"}
    source["mask"] = GAPPY.dims[1:], np.ones(GAPPY.shape[1:], "int8")
    source["quality_level"] = GAPPY.dims, GAPPY.notnull().values.astype("int8")
    source["spread"] = GAPPY.dims, GAPPY.values / 100
    source["sensor"] = "time", [f"satellite {step}" for step in range(16)]
    source["sst_flag"] = GAPPY.dims, np.full(GAPPY.shape, 7, "int16")
    filled = xr.load_dataset(fill_file(tmp_path, source, suffix=suffix))
    assert set(filled.variables) - set(source.variables) == {"sst_error", "sst_flag_input"}
    for name in set(source.data_vars) - {"sst"}:
        assert_array_equal(filled[name.replace("sst_flag", "sst_flag_input")], source[name])
    assert filled.quality_level.dtype == "int8"
    assert filled.sst.attrs["ancillary_variables"] == "sst_error sst_flag spread"
    assert filled.sst_error.attrs["grid_mapping"] == "crs"


def curvilinear(field):
    lat, lon = xr.broadcast(field.lat + 0.1 * field.lon, field.lon)
    bare = field.drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    return bare.assign_coords(nav_lat=(("j", "i"), lat.values), nav_lon=(("j", "i"), lon.values))


SHAPES = {
    "curvilinear": curvilinear,
    "depth": lambda field: xr.concat([field, field - 2], "depth").transpose("time", ...),
    "member_and_depth": lambda field: field.expand_dims(member=["a", "b"], depth=[0, 5, 10]),
    "length_1": lambda field: field.expand_dims(zlev=[0.0], axis=1),
    "one_row": lambda field: field.isel(lat=[2]),
    "stations": lambda field: field.stack(station=("lat", "lon")).reset_index("station"),
    "one_series": lambda field: field.isel(lat=0, lon=1),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_layout_of_space_is_filled(shape):
    gappy, truth = SHAPES[shape](GAPPY), SHAPES[shape](TRUTH)
    filled = dmast.fill(gappy).sst
    xr.testing.assert_equal(filled.where(gappy.notnull()), gappy)
    assert np.square(filled - truth).mean() < 0.5 * np.square(gappy.fillna(gappy.mean("time")) - truth).mean()
    assert filled.notnull().all()


def test_integer_values_are_filled_as_floats(tmp_path):
    source = (100 * GAPPY).round().fillna(-1).astype("int16").assign_attrs(_FillValue=np.int16(-1))
    filled = xr.load_dataset(fill_file(tmp_path, source)).sst
    assert filled.dtype == "float32"
    assert_filled_well(filled / 100)


@pytest.mark.parametrize(
    "chunks",
    [{"time": 1}, {"lat": 3, "lon": 4}, {"time": (1, 9, 6), "lat": (7, 1), "lon": (2, 8)}, -1],
    ids=["maps", "series", "ragged", "whole"],
)
def test_chunking_does_not_change_the_result(clean, chunks):
    filled = dmast.fill(GAPPY.chunk(chunks))
    assert filled.sst.chunks is not None
    xr.testing.assert_allclose(filled.compute(), clean, rtol=0, atol=1e-4)


SMALL = {
    "1_step": GAPPY[:1],
    "2_steps": GAPPY[:2],
    "10_steps": GAPPY[:10],
    "constant": GAPPY * 0 + 7,
    "no_gaps": TRUTH,
    "nothing_complete": TRUTH.where(np.indices(TRUTH.shape).sum(axis=0) % 3 > 0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rank", [None, 50])
@pytest.mark.parametrize("case", SMALL)
def test_short_and_degenerate_records_work(case, rank):
    source = SMALL[case]
    result = dmast.fill(source, rank=rank)
    xr.testing.assert_equal(result.sst.where(source.notnull()), source)
    assert (result.sst.notnull() == source.notnull().any("time")).all()
    assert ((result.sst_flag == Flag.OBSERVED) == source.notnull()).all()
    assert abs(result.sst - source.mean()).max() <= 1.3 * abs(source - source.mean()).max()
    assert result.sst.attrs["dmast_rank"] <= len(source)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_truncated_file_is_refused(tmp_path, capsys, kind):
    path = tmp_path / "cut.nc"
    GAPPY.to_netcdf(path, format=kind)
    path.write_bytes(path.read_bytes()[:-200])
    line = refusal(tmp_path, capsys, path)
    assert "cut.nc" in line and "truncated" in line


@pytest.mark.parametrize("command", ["validate", "forecast", "ensemble", "update"])
def test_every_command_reads_awkward_files_like_a_clean_one(tmp_path, capsys, monkeypatch, command):
    """Shuffled files of four days with transposed axes, an invalid value, a marker and a repeated day."""
    monkeypatch.chdir(tmp_path)
    GAPPY.to_netcdf("clean.nc")
    TRUTH.to_netcdf("member.nc")
    junk = np.resize(np.float32([np.inf, 9.96921e36, 41, 0]), GAPPY.shape)
    dirty = GAPPY.fillna(junk).assign_attrs(valid_max=np.float32(40)).transpose("lon", "time", "lat")
    for name, start in zip("cadb", range(0, 16, 4), strict=True):
        dirty.isel(time=slice(start, start + 5)).to_netcdf(f"dirty_{name}.nc", format="NETCDF3_CLASSIC")
    results = []
    for source, out in (("clean.nc", "a.zarr"), ("dirty_*.nc", "b.zarr")):
        if command == "update":
            dmast.fill(GAPPY[:10], to=out, rank=1, residual=False)
        arguments = {
            "validate": [source, "--rank", 1, "--no-residual"],
            "forecast": [source, "-o", out, "--rank", 0, "--lags", 1],
            "ensemble": ["member.nc", "--observed", source, "-o", out, "--rank", 0],
            "update": [out, source],
        }
        assert run([command, *arguments[command], "--missing", 0]) == 0
        results.append(capsys.readouterr().out if command == "validate" else xr.load_dataset(out).sst)
    if command == "validate":
        assert results[0] == results[1]
    else:
        xr.testing.assert_allclose(results[0], results[1].transpose(*results[0].dims))


@pytest.mark.parametrize("command", ["validate", "forecast", "ensemble"])
@pytest.mark.parametrize(
    ("source", "cause"), [(GAPPY * np.nan, "valid|observ"), (GAPPY.fillna(-9999), "-9999.*--missing")]
)
def test_every_command_refuses_no_values_and_an_undeclared_marker(tmp_path, capsys, command, source, cause):
    source.to_netcdf(path := tmp_path / "in.nc")
    TRUTH.to_netcdf(member := tmp_path / "member.nc")
    arguments = [member, "--observed", path] if command == "ensemble" else [path]
    assert run([command, *arguments, *(["-o", tmp_path / "out.nc"] if command != "validate" else [])]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(cause, line)
    assert set(tmp_path.iterdir()) == {path, member}


def test_nothing_valid_an_unknown_variable_and_no_file_are_refused(tmp_path, capsys):
    (GAPPY * np.nan).to_netcdf(tmp_path / "empty.nc")
    assert "valid" in refusal(tmp_path, capsys, tmp_path / "empty.nc")
    assert "'SST' is not in the input; choose from: sst" in refusal(
        tmp_path, capsys, tmp_path / "empty.nc", "--var", "SST"
    )
    assert "no such file" in refusal(tmp_path, capsys, tmp_path / "absent*.nc")

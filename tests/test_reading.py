"""What `read` makes of awkward input. `test_inputs.py` takes the same kinds of input through a fill."""

import pickle
import subprocess
import sys

import dask
import fsspec
import netCDF4
import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dmast.errors import DmastError
from dmast.labels import history_line, read
from dmast.labels.classic import classic_size
from dmast.labels.times import duration_days, parse_time


def field(steps=6, rows=4, columns=5):
    values = np.random.default_rng(0).normal(15, 2, (steps, rows, columns)).astype("float32")
    values[::2, 0, 1] = np.nan
    coords = {
        "time": pd.date_range("2020-01-01", periods=steps),
        "lat": np.linspace(30, 33, rows),
        "lon": np.linspace(-5, -1, columns),
    }
    return xr.DataArray(values, coords, name="sst", attrs={"units": "degC"})


def write_raw(path, values, fill_value=False, **attrs):
    """A NetCDF file that holds exactly these numbers and attributes."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(values))
        variable = file.createVariable("v", values.dtype, "time", fill_value=fill_value)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:] = values
    return path


OPENERS = {
    "path": lambda path: path,
    "memory": xr.load_dataset,
    "dask": lambda path: xr.load_dataset(path).chunk(time=2),
    "undecoded": lambda path: xr.load_dataset(path, decode_cf=False),
}
PACKED = {"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)}
GAPS = {
    "valid_range": (np.int16([-301, -300, 4500, 4501]), PACKED | {"valid_range": np.int16([-300, 4500])}),
    "valid_min_max": (
        np.int16([-1, 0, 9, 10]),
        PACKED | {"valid_min": np.int16(0), "valid_max": np.int16(9)},
    ),
    "unpacked_range": (np.int16([-400, 0, 2000, 3000]), PACKED | {"valid_range": np.float32([270, 300])}),
    "negative_scale": (np.int16([-1, 0, 9, 10]), {"scale_factor": -0.5, "valid_range": np.int16([0, 9])}),
    "unsigned": (np.int8([0, 1, -56, -55]), {"_Unsigned": "true", "valid_range": np.int8([1, -56])}),
    "float_range": (np.float32([-0.1, 0, 1, 1.1]), {"valid_range": np.float32([0, 1])}),
    "default_fill": (np.float32([9.96921e36, 1, 2, 9.96921e36]), {}),
    "default_fill_packed": (np.int16([-32767, -32766, 5, -32767]), PACKED),
    "two_fill_values": (np.float32([-99, 1, 2, -1]), {"fill_value": -99, "missing_value": np.float32(-1)}),
    "infinities": (np.float64([np.inf, 1, 2, -np.inf]), {}),
}


@pytest.mark.filterwarnings("ignore:.*multiple fill values")
@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("kind", GAPS)
def test_declared_and_default_markers_are_gaps(tmp_path, kind, opener):
    raw, attrs = GAPS[kind]
    path = write_raw(tmp_path / "raw.nc", raw, **attrs)
    values = read(OPENERS[opener](path)).dataset.v.values
    assert np.isnan(values).tolist() == [True, False, False, True]
    assert_array_equal(values[1:3], xr.load_dataset(path).v.values[1:3])


def test_a_packed_range_is_ignored_once_the_packing_is_lost(tmp_path):
    attrs = {"scale_factor": 0.02, "valid_range": np.uint16([7500, 65535])}
    kelvins = xr.load_dataset(write_raw(tmp_path / "lst.nc", np.uint16([14000, 15000]), **attrs)).v
    assert_allclose(read(kelvins.where(kelvins > 0)).dataset.v, [280, 300])


def test_marking_values_leaves_the_input_unchanged():
    source = field()
    source[1, 1, 1], source[2, 2, 2] = -9999, 1e20
    before = source.copy()
    cleaned = read(source, missing=[-9999, 1e20]).dataset.sst
    assert cleaned.isnull().sum() == source.isnull().sum() + 2
    xr.testing.assert_identical(source, before)


def test_clean_memory_is_not_copied_and_dask_is_not_computed():
    source = field()
    assert np.shares_memory(read(source).cubes[0].read(), source.values)

    def refuse(*args, **kwargs):
        raise AssertionError("computed")

    with dask.config.set(scheduler=refuse):
        cube = read(source.chunk(time=-1, lat=2, lon=3)).cubes[0]
    assert (cube.backing, cube.chunks) == ("dask", (6, 1, 1, 2, 3))


@pytest.mark.parametrize("dating", ["dimension", "scalar", "beside", "attribute"])
def test_daily_files_are_read_lazily_and_left_closed(tmp_path, dating):
    source = field()
    for name, step in zip("fcadbe", range(6), strict=True):
        day = source.isel(time=[step] if dating == "dimension" else step).to_dataset()
        day["palette"] = ("rgb", "colour"), np.zeros((3, 2), "uint8")
        if dating == "beside":
            day = day.drop_vars("time").assign_coords(time=source.time[[step]])
        if dating == "attribute":
            day = day.drop_vars("time").assign_attrs(time_coverage_start=f"2020-01-0{step + 1}T00:00:00Z")
        day.isel(lat=slice(None, None, -1 if step == 3 else 1)).to_netcdf(tmp_path / f"{name}.nc")
    (tmp_path / "._a.nc").write_text("left by macOS")
    data = read(str(tmp_path / "*.nc"))
    cube = pickle.loads(pickle.dumps(data.cubes[0]))
    assert (data.fields, cube.backing, cube.chunks) == (("sst",), "file", (1, 1, 1, 4, 5))
    xr.testing.assert_equal(data.dataset.sst, source)
    (tmp_path / "f.nc").unlink()
    assert_array_equal(cube.read(slice(2, 5), slice(None), slice(1, 3))[:, 0, 0], source[2:5, 1:3])
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=5), min_size=1, max_size=3), st.booleans())
def test_steps_in_any_order_and_repeated_are_their_union(groups, lazy):
    source = field()
    parts = [source.isel(time=steps) for steps in groups]
    data = read([part.chunk(time=2) for part in parts] if lazy else parts)
    xr.testing.assert_equal(data.dataset.sst, source.isel(time=sorted({s for g in groups for s in g})))


def test_files_with_different_variables_and_periods_stand_side_by_side(tmp_path):
    source = field()
    source.to_netcdf(tmp_path / "a.nc")
    source[2:].rename("other").to_netcdf(tmp_path / "b.nc")
    data = read(tmp_path)
    assert data.cubes[0].names == ("sst", "other")
    assert_array_equal(data.dataset.other, source.where(source.time >= source.time[2]))


def test_stations_without_an_index_are_matched_by_name():
    stations = xr.DataArray(field().values[:, 0], {"time": field().time}, ("time", "n"), "v")
    stations = stations.assign_coords(label=("n", list("abcde")))
    data = read([stations[:3], stations[3:, [4, 2, 0, 1, 3]]])
    xr.testing.assert_equal(data.dataset.v, stations)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.assign_attrs(units="K"), "'degC' in input 1 but 'K' in input 2"),
        (lambda part: part.assign_coords(lon=part.lon + 0.5), "lon runs from -5.0 to -1.0 in input 1"),
        (lambda part: part[:, 1:], "lat has 4 labels in input 1 but 3"),
        (lambda part: part.convert_calendar("noleap"), "standard in input 1 but noleap in input 2"),
    ],
)
def test_inputs_that_do_not_belong_together_are_refused(change, message):
    with pytest.raises(DmastError, match=message):
        read([field()[:3], change(field()[3:])])


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
def test_urls_and_their_globs_are_read(tmp_path, suffix):
    source, folder = field(), f"memory://{tmp_path.name}"
    for name, part in (("b", source[:3]), ("a", source[3:])):
        if suffix == "zarr":
            part.to_dataset().to_zarr(f"{folder}/{name}.zarr", zarr_format=2)
        else:
            fsspec.filesystem("memory").pipe(f"{folder}/{name}.nc", bytes(part.to_netcdf(engine="scipy")))
    xr.testing.assert_equal(read(f"{folder}/*.{suffix}").dataset.sst, source)


@pytest.mark.parametrize(
    ("time", "days", "year"),
    [
        (np.array(["1970-01-02", "1970-01-02T00:30"], "datetime64[s]"), [1, 1 + 1 / 48], 365.2425),
        (xr.date_range("1971-02-30", periods=2, calendar="360_day", use_cftime=True), [419, 420], 360),
        (xr.date_range("1973-01-01", periods=2, calendar="noleap", use_cftime=True), [1095, 1096], 365),
        (("time", [0, 36], {"units": "hours since 1970-01-03"}), [2, 3.5], 365.2425),
        (("time", [0, 36], {"units": "hours since 0000-01-01"}), [0, 1.5], 365.2425),
        (("time", [0, 12], {"units": "months since 1960-01-01"}), [0, 365.2425], 365.2425),
        (["1970-01-02", "1970-02-01"], [1, 31], 365.2425),
        (["1970-01-02T06:00+06:00", "1970-01-03T00:00Z"], [1, 2], 365.2425),
        ([b"1970-01-02_00:00:00", b"1970-01-02_06:00:00"], [1, 1.25], 365.2425),
        ([19700131, 19700201], [30, 31], 365.2425),
        ([197012, 197101], [334, 365], 365.2425),
        (
            ("time", [19700230.5, 19700301], {"units": "day as %Y%m%d.%f", "calendar": "360_day"}),
            [59.5, 60],
            360,
        ),
        ([19700131, 19700132], [19700131, 19700132], None),
        (("time", [0, 6], {"units": "hours"}), [0, 0.25], None),
        (pd.to_timedelta([0, 6], "h"), [0, 0.25], None),
        ([3, 7.5], [3, 7.5], None),
    ],
)
def test_true_time_in_days(time, days, year):
    data = read(xr.Dataset({"v": ("time", [1.0, 2.0])}, {"time": time}))
    assert_allclose(data.days, days)
    assert data.year == year


def test_time_along_a_dimension_of_another_name():
    source = field()
    records = (
        source.rename(time="record").drop_vars("record").assign_coords(when=("record", source.time.data))
    )
    data = read(records)
    assert (data.time, data.days[0]) == ("when", 18262)


def test_a_record_counter_gives_way_to_dates():
    source = field()
    counted = source.assign_coords(
        time=("time", np.zeros(6), {"axis": "T"}), centre=("time", source.time.data)
    )
    assert_array_equal(read(counted).days, 18262 + np.arange(6))


@pytest.mark.filterwarnings("error")
def test_the_bounds_of_scalar_times_are_joined_also_past_2262(tmp_path):
    edges = xr.date_range("2300-01-01", periods=3, use_cftime=True).values
    source = field(2).assign_coords(time=("time", edges[:2], {"bounds": "time_bnds"})).to_dataset()
    source["time_bnds"] = ("time", "nv"), np.c_[edges[:2], edges[1:]]
    source.time.encoding["units"] = "days since 2300-01-01"
    for step in range(2):
        source.isel(time=step).to_netcdf(tmp_path / f"{step}.nc")
    xr.testing.assert_equal(read(tmp_path).dataset, source)


def test_text_dates_beside_a_bare_dimension():
    dates = field().time.dt.strftime("%Y-%m-%d_%H:%M:%S").values.astype("S")
    wrf = field().drop_vars("time").rename(time="Time").to_dataset().assign(Times=("Time", dates))
    assert_array_equal(read(wrf).dataset.Times, field().time)


@pytest.mark.parametrize("lost", [np.nan, 9.96921e36])
def test_missing_labels_of_time_are_counted(lost):
    with pytest.raises(DmastError, match="1 of 2 labels of 'time' are missing"):
        read(field(2).assign_coords(time=("time", [0, lost], {"units": "days since 2020-01-01"})))


def test_a_second_time_axis_is_pointed_out_or_follows_from_the_variable():
    source = xr.Dataset({"sst": field(), "air": field()[::2].rename(time="time1")})
    with pytest.warns(UserWarning, match="air runs along 'time1'.*--time time1"):
        assert read(source).fields == ("sst",)
    assert read(source, variables="air").time == "time1"
    run = field().rename(time="step").assign_coords(step=pd.to_timedelta(range(6), "h"), time=field().time[0])
    with pytest.warns(UserWarning, match="--time step"):
        read(run)


def test_each_field_of_a_staggered_grid_is_joined_and_a_mask_may_come_with_each_day():
    source = xr.Dataset({"sst": field(), "u": field()[..., 1:].rename(lon="lon_u")})
    source["mask"] = source.lat > 31 + 0 * source.lon
    days = [source.isel(time=step) for step in range(6)]
    xr.testing.assert_equal(read(days).dataset.u, source.u)
    assert_array_equal(read(days, variables="sst", mask="mask").cubes[0].mask[0], source.mask)
    with pytest.raises(DmastError, match="the mask changes along time"):
        read(source.sst, mask=source.sst > 15)
    with pytest.raises(DmastError, match="input 2 holds sst with no date"):
        read([days[0], days[1].drop_vars("time")])


def test_groups_are_flattened_unless_they_hold_the_same_names(tmp_path):
    source, path = field().to_dataset(), tmp_path / "groups.nc"
    source.coords.to_dataset().to_netcdf(path)
    source.drop_vars(source.coords).to_netcdf(path, mode="a", group="data/day")
    source.to_netcdf(other := tmp_path / "clash.nc", group="day")
    source.to_netcdf(other, mode="a", group="night")
    xr.testing.assert_equal(read(path).dataset, source)
    with pytest.raises(DmastError, match="groups /day and /night both hold sst"):
        read(other)


@pytest.mark.parametrize("name", ["é 海[1]*?#%20.nc", "a::b.nc", "é[1]#?.zarr"])
def test_a_path_that_exists_is_taken_literally(tmp_path, name):
    write = field().to_netcdf if name.endswith(".nc") else field().to_zarr
    write(tmp_path / name, **({} if name.endswith(".nc") else {"zarr_format": 2}))
    xr.testing.assert_equal(read(tmp_path / name).dataset.sst, field())


def test_a_file_with_strings_is_read_while_the_user_holds_it_open(tmp_path):
    """In a process of its own, since HDF5's fault is a crash."""
    field()[:, 0].rename(lon="station").assign_coords(station=list("abcde")).to_netcdf(tmp_path / "in.nc")
    field().to_netcdf(tmp_path / "other.nc")
    script = """if True:
        import gc, pickle, netCDF4, xarray
        from dmast.labels import read
        held, others = xarray.open_dataset("in.nc"), []
        for _ in range(4):
            assert pickle.loads(pickle.dumps(read("in.nc").dataset)).equals(held)
            gc.collect()
            others += [netCDF4.Dataset("other.nc") for _ in range(2)]
            others.pop().close()
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_keys_in_an_s3_url_are_refused_and_not_repeated():
    with pytest.raises(DmastError, match=r"^s3://bucket/a\.nc has credentials"):
        read("s3://KEY:SECRET@bucket/a.nc")


def test_a_users_date_is_placed_in_the_records_calendar():
    dates = xr.Variable("time", xr.date_range("1970-01-01", periods=2, calendar="360_day", use_cftime=True))
    numbers = xr.Variable("time", [3, 4])
    assert [parse_time(text, dates) for text in ("1971", "1970-02-30", "1970-01-02T12:00Z")] == [360, 59, 1.5]
    assert parse_time("3.5", numbers) == 3.5
    assert np.isnan([parse_time("soon", dates), parse_time("1970-01-01", numbers)]).all()


def test_lengths_of_time():
    assert [duration_days(d) for d in ("36h", "2 days", 3, "90min", np.timedelta64(12, "h"))] == [
        *(1.5, 2, 3, 0.0625, 0.5)
    ]
    with pytest.raises(DmastError, match="not a length of time"):
        duration_days("3 fortnights")


@pytest.mark.parametrize(
    ("lon", "periodic"),
    [
        (np.arange(0, 360, 30.0), True),
        (np.roll(np.arange(-165, 180, 30.0), 5), True),
        (np.arange(330, -1, -30.0), True),
        (np.arange(0, 330, 30.0), False),
        (np.arange(170, 191.0), False),
    ],
)
def test_only_a_full_circle_of_longitude_wraps(lon, periodic):
    assert read(field(columns=len(lon)).assign_coords(lon=lon)).cubes[0].periodic is periodic


def test_station_positions_are_cartesian_across_the_date_line():
    coords = {"lat": ("site", [0.0, 0.0]), "lon": ("site", [179.5, -179.5])}
    cube = read(xr.DataArray(np.ones((2, 3)), coords, ("site", "time"))).cubes[0]
    assert cube.shape == (3, 1, 1, 2)
    assert np.linalg.norm(cube.positions[0] - cube.positions[1]) == pytest.approx(111.2, abs=0.1)


@pytest.mark.parametrize("lazy", [False, True])
def test_extra_dimensions_flatten_into_levels_and_back(lazy):
    values = np.random.default_rng(0).normal(size=(5, 2, 6, 3, 4))
    source = xr.DataArray(values, dims=("lon", "member", "time", "depth", "lat"), name="v")
    cube = read(source.chunk(time=2) if lazy else source).cubes[0]
    expected = source.transpose("time", "member", "depth", "lat", "lon").values.reshape(6, 1, 6, 4, 5)
    wrapped = np.array([4, 0, 1])
    assert_array_equal(
        cube.read(slice(1, 3), slice(2, 5), slice(None), wrapped), expected[1:3, :, 2:5][..., wrapped]
    )
    assert_array_equal(cube.to_dask(), expected)
    assert cube.restore(expected[:, 0]).equals(source.variable)


def test_the_mask_is_matched_by_label(tmp_path):
    source = field()
    sea = (source.lat + source.lon > 28).rename("sea")
    sea[::-1].T.astype("int8").to_netcdf(tmp_path / "sea.nc")
    for mask in ("sea", sea[::-1], tmp_path / "sea.nc"):
        assert_array_equal(read(source.to_dataset().assign(sea=sea), mask=mask).cubes[0].mask[0], sea)
    with pytest.raises(DmastError, match="lacks some of the data's labels of lon"):
        read(source, mask=sea[:, 1:])


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited", [(), ("time",)])
def test_the_size_of_a_classic_file_follows_from_its_header(tmp_path, kind, unlimited):
    path = tmp_path / "classic.nc"
    field().to_netcdf(path, format=kind, engine="netcdf4", unlimited_dims=unlimited)
    assert classic_size(path) == path.stat().st_size


def test_history_holds_no_credentials():
    line = history_line(["dmast", "fill", "s3://KEY:SEC/RET@bucket/a?.nc", "https://host/a.nc?token=SECRET"])
    assert "s3://bucket/a?.nc" in line
    assert not any(secret in line for secret in ("KEY", "SEC", "RET"))

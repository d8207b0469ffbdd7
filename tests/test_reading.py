"""What `read` makes of awkward input. `test_inputs.py` takes the same kinds of input through a fill."""

import pickle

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
from dmast.labels.times import duration_days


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


@pytest.mark.parametrize("dating", ["dimension", "scalar", "attribute"])
def test_daily_files_are_read_lazily_and_left_closed(tmp_path, dating):
    source = field()
    for name, step in zip("fcadbe", range(6), strict=True):
        day = source.isel(time=[step] if dating == "dimension" else step).to_dataset()
        day["palette"] = ("rgb", "colour"), np.zeros((3, 2), "uint8")
        if dating == "attribute":
            day = day.drop_vars("time").assign_attrs(time_coverage_start=f"2020-01-0{step + 1}T00:00:00Z")
        day.isel(lat=slice(None, None, -1 if step == 3 else 1)).to_netcdf(tmp_path / f"{name}.nc")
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

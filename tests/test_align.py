"""Aligning new data with old by label."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from dmast import DmastError
from dmast.labels import matching, read
from dmast.labels.align import align

DAYS = pd.date_range("2020-01-01", periods=4)


def grid(lat=(0.0, 1.0, 2.0), lon=(10.0, 11.0, 12.0), time=DAYS, **attrs):
    """A field whose values tell where they lie."""
    field = xr.Dataset(coords={"time": time, "lat": np.array(lat), "lon": np.array(lon)})
    values = field.time.dt.day * 1e6 + field.lat.round(2) * 1e3 + field.lon.round(2) % 360
    return field.assign(v=values.assign_attrs(attrs))


def merged(old, new):
    alignment = align(old, read(new), "time")
    field = old.variables["v"]
    values = alignment.overlay(field, alignment.old_layer(field), alignment.new_layer("v"))
    return xr.Dataset({"v": values}, alignment.labels).load()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([0, 90, 180, 270], [-180, -90, 0, 90], [0, 90, 180, 270]),
        ([-20, -10], [330, 340, 350, 0], [-30, -20, -10, 0]),
        ([160, 170], [170, -180, -170], [160, 170, 180, 190]),
        ([170, -180, -170], [160, 200], [160, 170, -180, -170, -160]),
        ([0, 90], [-180, -90, 0, 90], [-180, -90, 0, 90]),
        ([0, 90], [0, 90, 180, 270, 360], [0, 90, 180, 270]),
        ([0, 120, 240, 360], [0, 120, 240, 360], [0, 120, 240, 360]),
    ],
)
def test_longitudes_match_in_any_convention(old, new, expected):
    result = merged(grid(lon=np.array(old, float)), grid(lon=np.array(new, float)))
    xr.testing.assert_equal(result, grid(lon=np.array(expected, float)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sets(st.integers(-30, 30), min_size=2), st.lists(st.integers(-30, 30), min_size=1, unique=True))
def test_labels_on_one_lattice_merge_in_order_despite_rounding(old, new):
    ours, theirs = np.array(sorted(old, reverse=True)) * 0.1, np.float32(np.array(new) * 0.1).astype(float)
    axis = matching.match_ordered(ours, theirs, matching.tolerance(ours, theirs))
    np.testing.assert_allclose(axis.pick(ours, theirs) * 10, sorted(old | set(new), reverse=True), atol=1e-5)
    assert sorted(axis.new[axis.new >= 0]) == list(range(len(new)))


def test_other_names_and_orders_of_dimensions_match():
    new = grid(time=DAYS[2:]).rename(lat="Latitude", lon="longitude", time="t").transpose()
    xr.testing.assert_equal(merged(grid(time=DAYS[:3]), new), grid())


@pytest.mark.parametrize("lat", [(0.5, 1.5, 2.5), (0.1, 1.1), (3.5, 4.5), (0.0, 0.4, 0.8, 1.2), (1.5,)])
def test_a_shifted_grid_is_refused(lat):
    with pytest.raises(DmastError, match=r"lat is 0 to 2 in steps of 1 .* another grid"):
        merged(grid(), grid(lat=lat))


def test_a_moved_curvilinear_grid_is_refused():
    lat, lon = np.meshgrid(np.arange(3.0), np.arange(4.0), indexing="ij")
    coords = {"time": DAYS, "lat": (("j", "i"), lat + lon / 9), "lon": (("j", "i"), lon - 5)}
    old = xr.Dataset({"v": (("time", "j", "i"), np.ones((4, 3, 4)))}, coords)
    assert merged(old, old.assign_coords(lon=old.lon % 360)).v.shape == (4, 3, 4)
    with pytest.raises(DmastError, match="another grid"):
        merged(old, old.isel(j=slice(None, None, -1)))


def test_one_unit_may_be_spelled_in_two_ways():
    xr.testing.assert_equal(merged(grid(units="K"), grid(units="kelvin")), grid())
    with pytest.raises(DmastError, match=r"'Mm' .* 'mm'"):
        merged(grid(units="Mm"), grid(units="mm"))


def test_one_calendar_may_come_as_either_kind_of_date():
    dates = xr.date_range("2020-01-01", periods=4, use_cftime=True)
    xr.testing.assert_equal(merged(grid(time=DAYS[:3]), grid(time=dates[2:])), grid())
    xr.testing.assert_equal(merged(grid(time=dates[:3]), grid(time=DAYS[2:])), grid(time=dates))


@pytest.mark.parametrize("identity", ["name", "place"])
def test_stations_that_are_only_numbered_match_by_name_or_place(identity):
    numbers = np.arange(4.0)
    coords = {"time": DAYS, "lat": ("station", numbers), "lon": ("station", numbers * 2)}
    coords |= {"name": ("station", list("abcd"))} if identity == "name" else {}
    whole = xr.Dataset({"v": (("time", "station"), np.arange(16.0).reshape(4, 4))}, coords)
    result = merged(whole.isel(station=[0, 1, 2]), whole.isel(station=[3, 2, 0]))
    np.testing.assert_array_equal(result.v, whole.v)


def test_a_sorted_region_across_the_date_line_stays_sorted():
    result = merged(grid(lon=(-180.0, -170.0, 170.0)), grid(lon=(160.0, 170.0, 180.0, 190.0, 200.0)))
    xr.testing.assert_equal(result, grid(lon=(-180.0, -170.0, -160.0, 160.0, 170.0)))


def test_a_dimension_of_length_one_may_come_and_go():
    deep = grid().expand_dims(depth=[5.0])
    xr.testing.assert_equal(merged(deep, grid()), deep)
    xr.testing.assert_equal(merged(grid(), deep), grid())


@pytest.mark.parametrize("numbered", [False, True])
def test_stations_that_nothing_tells_apart_must_keep_their_order(numbered):
    coords = {"time": DAYS, "lat": ("station", [0.0, 0, 1]), "lon": ("station", [5.0, 5, 6])}
    coords |= {"station": range(3)} if numbered else {}
    old = xr.Dataset({"v": (("time", "station"), np.ones((4, 3)))}, coords)
    assert merged(old, old).v.shape == (4, 3)
    with pytest.raises(DmastError, match="another grid or order"):
        merged(old, old.assign_coords(lat=("station", [1.0, 0, 0])))


def test_a_lone_series_from_another_place_is_refused():
    with pytest.raises(DmastError, match=r"lat is 0\.0 .* 1\.0"):
        merged(grid().isel(lat=0, lon=0), grid().isel(lat=1, lon=0))

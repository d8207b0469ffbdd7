"""Cells that are unlike the rest: never observed, added late, alone, unplaced, or far quieter."""

import numpy as np
import pytest
import xarray as xr
from fields import KRIGED, clouded, network, rmse, smooth, weather

import dmast

pytestmark = pytest.mark.filterwarnings("error")


def with_hole(field):
    gappy = field.copy()
    gappy[:, 3:5, 3:5] = np.nan
    return gappy, xr.ones_like(field[0], bool).drop_vars("time")


def test_a_masked_cell_that_is_never_observed_does_not_drift(long_record):
    truth = weather(80, 8, 8)
    gappy, mask = with_hole(truth)
    filler = dmast.Filler(mask=mask, **KRIGED).fit(gappy[:30])
    for step in range(30, 80):
        filler.partial_fit(gappy[[step]])
    assert rmse(filler.transform(gappy[60:]), truth[60:], gappy[60:]) < 0.2


def test_a_single_map_has_errors_in_its_holes():
    truth = weather(1, 12, 12)
    gappy, mask = with_hole(truth)
    result = dmast.fill(gappy, mask=mask)
    assert 0.2 < float(result.sst_error[0, 3:5, 3:5].mean()) / rmse(result.sst, truth, gappy) < 5


@pytest.mark.parametrize("stations", [1, 2])
def test_a_network_grows_from_a_station_or_two(stations, long_record):
    gappy = clouded(network(61, 3))
    filler = dmast.Filler().fit(gappy[:60, :stations]).partial_fit(gappy[60:].fillna(15))
    assert filler.transform(gappy[-8:])[:, :stations].notnull().all()


def test_a_late_station_gets_its_neighbours_yearly_cycle(long_record):
    weather_only = network(900, 12)
    truth = weather_only + 10 * np.sin(np.arange(900) * 2 * np.pi / 365.25)[:, None]
    gappy = truth.copy()
    gappy[870:, -1] = np.nan
    filler = dmast.Filler(**KRIGED).fit(truth[:800, :-1]).partial_fit(gappy[800:])
    assert rmse(filler.transform(gappy[840:]), truth[840:], gappy[840:]) < 1.5


def test_the_errors_of_a_single_series_do_not_depend_on_how_much_of_it_is_filled():
    series = weather(600, 2, 2)[:, 0, 0].drop_vars(["lat", "lon"])
    gappy = series.where(np.random.default_rng(0).random(600) > 0.2)
    filler = dmast.Filler().fit(gappy)
    whole, end = (filler.complete(part).sst_error[-20:].mean() for part in (gappy, gappy[-30:]))
    assert float(end / whole) == pytest.approx(1, abs=0.3)


def test_stations_without_positions_are_not_neighbours():
    truth = network(120, 40)
    gappy = clouded(truth)
    unplaced = gappy.assign_coords(lat=gappy.lat.where(np.arange(40) >= 8))
    beside, without = dmast.fill(unplaced, **KRIGED).sst, dmast.fill(gappy[:, 8:], **KRIGED).sst
    assert beside.notnull().all()
    placed = truth[:, 8:], gappy[:, 8:]
    assert rmse(beside[:, 8:], *placed) < 1.1 * rmse(without, *placed)


def test_variables_inform_each_other_along_a_single_row():
    first = weather(60, 1, 40) + smooth((60, 1, 40), 0, 3)
    seen = np.random.default_rng(0).random(first.shape) > 0.3
    gappy = xr.Dataset({"a": first.where(seen), "b": 2 * first})
    joint, alone = (rmse(dmast.fill(gappy, rank=0, together=on).a, first, gappy.a) for on in (True, False))
    assert joint < 0.6 * alone


def test_quiet_stations_keep_their_own_scale_among_loud_ones():
    truth = network(300, 20) - 15
    gappy, gain = clouded(truth), np.where(np.arange(20) % 2, 1000, 1)
    mixed, even = (dmast.fill(gappy * factor, **KRIGED).sst / factor for factor in (gain, 1))
    quiet = {"station": slice(0, None, 2)}
    assert rmse(mixed[quiet], truth[quiet], gappy[quiet]) < 2 * rmse(even[quiet], truth[quiet], gappy[quiet])

"""`Filler` as an estimator: streaming, growing, transforming, saving."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from fields import FIXED, KRIGED, clouded, network, rmse, weather

import dmast
from dmast import DmastError, Filler
from dmast.labels import Flag

pytestmark = pytest.mark.filterwarnings("error")


def state_bytes(filler):
    arrays = [*filler.state()[1].values(), *(a for tile in filler.shelf_.values() for a in tile.values())]
    return sum(array.nbytes for array in arrays) + filler.recent_.nbytes


def test_transform_returns_the_kind_it_was_given_with_the_values_of_fill():
    gappy = clouded(weather())
    expected, filler = dmast.fill(gappy, **FIXED), Filler(**FIXED).fit(gappy)
    xr.testing.assert_identical(filler.transform(gappy), gappy.copy(data=expected.sst))
    xr.testing.assert_equal(filler.transform(gappy.to_dataset()), expected[["sst"]])
    xr.testing.assert_equal(filler.complete(gappy), expected)
    lazy = filler.transform(gappy.chunk(time=9))
    assert lazy.chunks is not None
    xr.testing.assert_equal(lazy.compute(), expected.sst)


def test_plain_arrays_as_new_steps_or_as_a_grown_snapshot(long_record):
    gappy = clouded(weather()).values
    by_steps, by_snapshot = (Filler(**FIXED).fit(gappy[:30]) for _ in range(2))
    by_steps.partial_fit(gappy[30:35]).partial_fit(gappy[35:])
    by_snapshot.partial_fit(gappy[:35]).partial_fit(gappy)
    assert by_steps.steps_ == by_snapshot.steps_ == 40
    filled = by_steps.transform(gappy)
    assert isinstance(filled, np.ndarray) and np.isfinite(filled).all()
    lazy = by_snapshot.transform(da.from_array(gappy))
    assert isinstance(lazy, da.Array)
    np.testing.assert_array_equal(lazy.compute(), filled)


@pytest.mark.parametrize("lazy", [False, True])
def test_transform_matches_cells_by_label(lazy):
    gappy = clouded(weather())
    filler = Filler(**FIXED).fit(gappy)

    def turned(field):
        return field.isel(lat=slice(None, None, -1)).rename(lon="longitude").transpose("longitude", ...)

    given = turned(gappy).chunk(time=10) if lazy else turned(gappy)
    filled = filler.transform(given)
    assert (filled.chunks is not None) == lazy
    xr.testing.assert_equal(filled.compute(), turned(filler.transform(gappy)))
    part = filler.transform(gappy[:, 2:9, 3:])
    assert part.shape == (40, 7, 13) and part.notnull().all()
    with pytest.raises(DmastError, match=r"4 of the data's cells along lon .* partial_fit"):
        filler.transform(weather(nx=20))


def test_streaming_comes_close_to_a_batch_fit_with_bounded_state(long_record):
    truth = weather(120)
    gappy = clouded(truth)
    filler = Filler(**KRIGED).fit(gappy[:40])
    size = state_bytes(filler)
    for start in range(40, 120, 8):
        filler.partial_fit(gappy[start : start + 8])
    assert filler.steps_ == 120 and state_bytes(filler) <= 1.02 * size
    batch = dmast.fill(gappy, **KRIGED).sst
    assert rmse(filler.transform(gappy), truth, gappy) < 1.1 * rmse(batch, truth, gappy)


def test_a_short_record_is_chosen_again_as_it_doubles():
    gappy, filler = clouded(weather(16)), Filler(**KRIGED)
    for step in range(16):
        filler.partial_fit(gappy[step : step + 1])
    assert filler.chosen_at_ == 16
    xr.testing.assert_equal(filler.complete(gappy), dmast.fill(gappy, **KRIGED))


def test_steps_that_were_learned_already_change_nothing(long_record):
    gappy = clouded(weather())
    filler = Filler(**FIXED).fit(gappy)
    before = filler.transform(gappy)
    filler.partial_fit(gappy[-3:]).partial_fit(gappy[:3]).partial_fit(gappy)
    assert filler.steps_ == 40
    xr.testing.assert_equal(filler.transform(gappy), before)


def test_of_a_grown_source_only_the_last_steps_are_read(long_record):
    gappy, touched = clouded(weather(80)), []
    filler = Filler(**FIXED).fit(gappy[:76])

    def note(block, block_info=None):
        touched.append(block_info[0]["array-location"][0][0])
        return block

    filler.partial_fit(gappy.copy(data=gappy.chunk(time=4).data.map_blocks(note, meta=gappy.values[:0])))
    assert filler.steps_ == 80 and min(touched) == 52


@pytest.mark.parametrize("streams", [False, True])
def test_time_grid_and_levels_grow_together(streams, request):
    if streams:
        request.getfixturevalue("long_record")
    truth = xr.concat([weather(60, 14, 26) - n for n in range(3)], "depth").assign_coords(depth=[0.0, 5, 10])
    truth = truth.transpose("time", ...)
    gappy, old = clouded(truth), {"depth": [0, 2], "lat": slice(3, 12), "lon": slice(0, 12)}
    filler = Filler(tile=15, **KRIGED).fit(gappy[:30].isel(old))
    filler.partial_fit(gappy[30:45].isel(lat=slice(None, None, -1))).partial_fit(gappy[45:])
    assert filler.summary()["sst"]["tiles"] > 1
    gappy[:30] = gappy[:30].isel(old).reindex_like(gappy[:30])
    result = filler.complete(gappy)
    assert result.sst[30:].notnull().all() and result.sst.isel(old).notnull().all()
    late = (result.sst_flag == Flag.NOT_YET_JOINED).sum()
    assert late == result.sst.isnull().sum() == gappy[:30].size - gappy[:30].isel(old).size
    batch = dmast.fill(gappy, tile=15, **KRIGED).sst
    assert rmse(result.sst[30:], truth[30:], gappy[30:]) < 1.25 * rmse(batch[30:], truth[30:], gappy[30:])


def test_stations_join_in_any_order(long_record):
    truth = network(stations=90)
    gappy = clouded(truth)
    filler = Filler(tile=48, **KRIGED).fit(gappy[:30, :40])
    filler.partial_fit(gappy[30:, np.random.default_rng(0).permutation(90)])
    filled = filler.transform(gappy)
    assert filled[30:].notnull().all() and filled[:30, :40].notnull().all()
    xr.testing.assert_equal(filled[:30, 40:], gappy[:30, 40:])
    usual = rmse(gappy.mean("time"), truth[30:], gappy[30:])
    assert rmse(filled[30:], truth[30:], gappy[30:]) < 0.7 * usual


def test_a_refused_update_leaves_the_model_as_it_was(long_record):
    gappy = clouded(weather())
    filler = Filler(**FIXED).fit(gappy[:30])
    before = filler.transform(gappy)
    for bad, words in ((gappy[30:].fillna(-9999), "--missing"), (gappy[30:].assign_attrs(units="K"), "'K'")):
        with pytest.raises(DmastError, match=words):
            filler.partial_fit(bad)
    assert filler.steps_ == 30
    xr.testing.assert_equal(filler.transform(gappy), before)


def test_a_saved_filler_carries_on_where_it_stopped(tmp_path, long_record):
    gappy = clouded(weather())
    mask = gappy.lon > 1
    filler = Filler(max_gap=np.timedelta64(4, "D"), mask=mask, tile=12, **KRIGED).fit(gappy[:30])
    filler.save(tmp_path / "model")
    loaded = dmast.load(tmp_path / "model")
    assert "rank 2" in repr(loaded) and "30 steps of 12×16 cells" in repr(loaded)
    xr.testing.assert_equal(*(model.partial_fit(gappy[30:]).complete(gappy) for model in (filler, loaded)))


def test_an_unfitted_filler_says_so():
    assert repr(Filler(rank=3)) == "<Filler(rank=3): not fitted>"
    with pytest.raises(DmastError, match="not fitted"):
        Filler().transform(weather(3))

"""MAST and T-MAST, as their users call them."""

import string

import dask.array as da
import dense_cp as dense
import numpy as np
import pytest
import xarray as xr

import dmast
from dmast import MAST, TMAST, DmastError

few_iterations = pytest.mark.filterwarnings("ignore::dmast.ConvergenceWarning")


def labelled(values):
    days = xr.date_range("2001-01-01", periods=len(values))
    coords = {
        "time": days,
        "lat": np.linspace(0, 1, values.shape[1]),
        "site": list(string.ascii_lowercase)[: values.shape[2]],
    }
    return xr.DataArray(values, coords, list(coords), name="rain", attrs={"units": "mm"})


@pytest.mark.parametrize("rank", [3, 10])
@pytest.mark.parametrize("shape", [(90, 80), (30, 25, 20), (14, 12, 10, 10)])
def test_a_planted_tensor_that_grows_in_all_modes_is_recovered(shape, rank):
    truth, data = dense.planted(shape, 3)
    model = MAST(rank)
    for share in (0.6, 0.7, 0.85, 1):
        model.partial_fit(data[dense.box([round(share * size) for size in shape])])
    assert dense.gap_error(model.transform(data), truth, data) < 0.02
    assert [factor.shape for factor in model.factors_] == [(size, rank) for size in shape]


def test_components_that_resemble_each_other_take_few_iterations():
    rng = np.random.default_rng(0)
    truth = dense.full([rng.random((40, 8)) for _ in range(3)])
    data = np.where(rng.random(truth.shape) < 0.5, np.nan, truth + 0.01 * rng.standard_normal(truth.shape))
    model = MAST(8, max_iter=50).fit(data)
    assert model.converged_
    assert dense.gap_error(model.transform(data), truth, data) < 0.003


@pytest.mark.parametrize(("shape", "true", "missing"), [((6, 5), 1, 0.2), ((40, 30), 3, 0.5)])
def test_a_rank_that_could_match_every_observation_does_no_harm(shape, true, missing):
    truth, data = dense.planted(shape, true, missing=missing)
    model = MAST(30).fit(data)
    assert model.rank_ == true
    assert dense.gap_error(model.transform(data), truth, data) < 0.02


def test_spare_components_do_not_fit_noise():
    truth, data = dense.planted((30, 25, 20), 3, noise=0.3)
    model = MAST(12).fit(data)
    assert model.rank_ == 3
    assert dense.gap_error(model.transform(data), truth, data) < 0.08
    assert model.misfit_ == pytest.approx(0.3 * truth.std(), rel=0.05)


def test_a_component_that_appears_later_is_learned():
    factors = dense.random_factors((30, 20, 15), 3, np.random.default_rng(0))
    factors[0][:15, 2] = 0
    truth = dense.full(factors)
    data = np.where(np.random.default_rng(1).random(truth.shape) < 0.5, np.nan, truth)
    model = MAST(5).fit(data[:15])
    assert model.rank_ == 2
    assert dense.gap_error(model.partial_fit(data).transform(data), truth, data) < 0.02


def test_a_row_with_no_observation_is_typical_until_it_has_some():
    truth, data = dense.planted((40, 15, 12), 2)
    truth, data = truth + 20, data + 20
    data[:36, 4] = np.nan
    model = MAST(3).fit(data[:36])
    assert model.transform(data[:36])[:, 4].mean() == pytest.approx(20, abs=0.5)
    filled = model.partial_fit(data).transform(data)
    assert dense.gap_error(filled[:, 4] - 20, truth[:, 4] - 20, data[:, 4]) < 0.02


def test_a_step_with_no_observation_keeps_the_model():
    data = dense.planted((12, 10, 8), 2)[1]
    data[10:] = np.nan
    model = MAST(2).fit(data[:10])
    before = model.transform(data[:10])
    filled = model.partial_fit(data).transform(data)
    np.testing.assert_allclose(filled[:10], before)
    assert np.isfinite(filled).all()


@pytest.mark.parametrize("penalty", [None, 0.1])
@pytest.mark.parametrize("unit", [1e-100, 1e-9, 1e25])
def test_results_do_not_depend_on_units(unit, penalty):
    data = dense.planted((14, 12, 10), 2, noise=0.1)[1]
    one, other = (
        MAST(3, penalty=penalty).fit(x[:9, :9]).partial_fit(x).transform(x) for x in (data, data * unit)
    )
    np.testing.assert_allclose(other / unit, one, atol=2e-3)


@pytest.mark.parametrize(("unit", "last"), [(1, 1e-30), (1, 1e-300), (1e25, 0), (1e-25, 0)])
def test_a_step_may_be_dwarfed_by_the_others(unit, last):
    truth, data = (unit * each for each in dense.planted((14, 12, 10), 2))
    truth[-1], data[-1] = last * truth[-1], last * data[-1]
    assert dense.gap_error(MAST(3).fit(data[:-1]).partial_fit(data).transform(data), truth, data) < 0.01


def test_a_large_mean_costs_no_accuracy():
    truth, data = dense.planted((25, 20, 15), 3)
    filled = MAST(5).fit(data * 5 + 1e5).transform(data * 5 + 1e5)
    assert dense.gap_error((filled - 1e5) / 5, truth, data) < 0.02


@pytest.mark.parametrize("value", [0.0, -7.0])
@pytest.mark.parametrize("shape", [(3, 4), (1, 5, 4), (3, 3, 1, 3)])
def test_a_small_constant_tensor_is_filled_with_its_value(shape, value):
    data = np.full(shape, value)
    data.flat[[1, -1]] = np.nan, np.inf
    np.testing.assert_allclose(MAST().fit(data).transform(data), value, rtol=0.01)


@few_iterations
@pytest.mark.parametrize("shape", [(9, 8), (7, 6, 5), (5, 4, 4, 4)])
def test_the_papers_algorithm_can_be_had_exactly(shape):
    data = dense.planted(shape, 2, missing=0.2)[1]
    model, past = MAST(2, method="paper", max_iter=25, forgetting=0.8), [np.zeros((0, 2))] * len(shape)
    for now in (tuple(size - 1 for size in shape), shape):
        rng = np.random.default_rng([0, *now])
        start = [np.vstack([f, rng.random((size - len(f), 2))]) for f, size in zip(past, now, strict=True)]
        expected, _ = dense.algorithm_1(data[dense.box(now)], start, past, 0.8, 1 / (10 * len(shape)), 25)
        past = model.partial_fit(data[dense.box(now)]).factors_
        for ours, theirs in zip(past, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_the_papers_algorithm_stops_by_the_papers_rule():
    data = dense.planted((8, 7, 6), 2, missing=0.2)[1]
    start, none = dense.random_factors(data.shape, 2, np.random.default_rng(0)), [np.zeros((0, 2))] * 3
    _, iterations = dense.algorithm_1(data, start, none, 1, 1 / 30, 500, tolerance=1e-3)
    assert MAST(2, method="paper", tolerance=1e-3).fit(data, start=start).n_iter_ == iterations < 500


@few_iterations
def test_with_no_gaps_and_no_penalty_it_is_dtd():
    data = dense.planted((7, 6, 5), 3, missing=0)[1]
    model = MAST(2, method="paper", penalty=0, forgetting=0.9, max_iter=5).fit(data[:4, :4, :3])
    past, rng = model.factors_, np.random.default_rng([0, *data.shape])
    factors = [
        np.vstack([f, rng.random((size - len(f), 2))]) for f, size in zip(past, data.shape, strict=True)
    ]
    for n in [0, 1, 2] * 5:
        factors[n] = dense.equation_13(data, factors, past, n, 0.9, 0, 0 * factors[n], 0 * factors[n])
    np.testing.assert_allclose(dense.full(model.partial_fit(data).factors_), dense.full(factors), atol=1e-3)


def test_not_converging_is_reported_with_the_residual():
    with pytest.warns(dmast.ConvergenceWarning, match=r"in 3 iterations: the residual is \d") as caught:
        model = MAST(3, max_iter=3).fit(dense.planted((20, 15, 10), 3)[1])
    assert caught[0].filename == __file__
    assert not model.converged_
    assert model.residual_ > 1e-4
    assert "not converged" in repr(model)


def test_the_same_kind_comes_out_with_the_observations_untouched():
    data = dense.planted((12, 10, 8), 2, noise=0.1)[1].astype(np.float32)
    observed, model = ~np.isnan(data), MAST(2).fit(labelled(data))
    filled = model.transform(data)
    assert filled.dtype == np.float32
    assert np.array_equal(filled[observed], data[observed])
    assert np.isnan(data).any()
    masked = np.ma.array(np.nan_to_num(data, nan=-9999), mask=~observed)
    np.testing.assert_array_equal(np.asarray(MAST(2).fit(masked).transform(masked)), filled)
    lazy = model.transform(da.from_array(data, chunks=5))
    assert lazy.chunksize == (5, 5, 5)
    np.testing.assert_allclose(lazy.compute(), filled, rtol=1e-5)
    turned = model.transform(labelled(data).T.chunk())
    assert turned.chunks is not None
    xr.testing.assert_identical(turned.compute().round(3), labelled(filled).T.round(3))


def test_rows_are_matched_by_label():
    truth, data = map(labelled, dense.planted((16, 12, 10), 2))
    model = MAST(2).fit(data.isel(time=slice(12), lat=slice(2, 11), site=[7, 0, 1, 2, 4, 5, 6]))
    later = data.isel(lat=slice(None, None, -1)).transpose("site", "time", "lat")
    model.partial_fit(later.assign_coords(lat=later.lat.astype(np.float32)))
    assert model.labels_[2].tolist() == list("habcefgdij")
    part = {"time": [9, 3], "site": slice(4, None)}
    assert (
        dense.gap_error(model.transform(data.isel(part)), truth.isel(part).values, data.isel(part).values)
        < 0.02
    )
    with pytest.raises(DmastError, match="'time' has only 15 of the 16 rows"):
        model.partial_fit(data.assign_coords(time=data.time + np.timedelta64(1, "D")))


@pytest.mark.parametrize("kind", [MAST, TMAST])
def test_a_loaded_model_carries_on_as_the_saved_one_does(kind, tmp_path):
    data = labelled(dense.planted((12, 10, 8), 2, noise=0.1)[1])
    model = kind(2, forgetting=0.7).fit(data[:11, :8])
    model.save(tmp_path / "model")
    loaded = dmast.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    assert repr(model).startswith(f"<{kind.__name__}(rank=2, forgetting=0.7): 11×8×8, rank 2")
    new = data if kind is MAST else data[11]
    xr.testing.assert_identical(
        loaded.partial_fit(new).transform(data), model.partial_fit(new).transform(data)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: MAST().transform(x), "not fitted"),
        (lambda m, x: m.fit(x[0, 0]), "2 modes or more"),
        (lambda m, x: m.fit(x * np.nan), "all 120 values"),
        (lambda m, x: m.fit(np.nan_to_num(x, nan=-1.7e308)), "mark gaps with NaN"),
        (lambda m, x: m.fit(x[:0]), "size above 0"),
        (lambda m, x: m.fit(x * 1j), "real numbers"),
        (lambda m, x: m.fit(labelled(x).to_dataset()), "one array"),
        (lambda m, x: m.fit(x, start=[np.ones((9, 2))] * 3), "start has shapes"),
        (lambda m, x: m.partial_fit(x[0]), "has 2 modes and the model has 3"),
        (lambda m, x: m.partial_fit(x[:, :4]), "mode 1 has only 4 of the 5 rows"),
        (lambda m, x: m.transform(x), "1 of the 6 rows of mode 0 are new"),
        (lambda m, x: MAST(0).fit(x), "rank is 0"),
        (lambda m, x: MAST(forgetting=2).fit(x), "forgetting is 2"),
        (lambda m, x: MAST(method="als").fit(x), "method is 'als'"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model(call, message):
    data = dense.planted((6, 5, 4), 1, missing=0.1)[1]
    model = MAST(2).fit(data[:5])
    before = model.transform(data[:5])
    with pytest.raises(DmastError, match=message):
        call(model, data)
    np.testing.assert_array_equal(model.transform(data[:5]), before)


@few_iterations
@pytest.mark.parametrize("method", ["fast", "paper"])
def test_tmast_equals_mast_when_only_time_grows(method):
    data = dense.planted((5, 12, 10), 2, noise=0.1)[1]
    mast, tmast = (kind(2, method=method, max_iter=15) for kind in (MAST, TMAST))
    for step in range(5):
        mast.partial_fit(data[: step + 1])
        tmast.partial_fit(data[step])
    np.testing.assert_allclose(tmast.transform(data), mast.transform(data), atol=1e-9)
    assert tmast.rungs_.tolist() == [[5, 12, 10]]


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, labelled])
def test_tmast_recovers_a_ladder(wrap):
    truth, data = dense.planted((9, 30, 26), 2)
    stream, model = wrap(data), TMAST(4).fit(wrap(data)[:5, :24, :20])
    for step, extent in enumerate([(27, 20), (27, 20), (28, 23), (30, 26)], start=5):
        part = (step, *dense.box(extent))
        filled = model.partial_fit(stream[part]).transform(stream[part])
        assert type(filled) is type(stream)
        assert dense.gap_error(filled, truth[part], data[part]) < 0.02
    assert model.rungs_.tolist() == [[5, 24, 20], [7, 27, 20], [8, 28, 23], [9, 30, 26]]
    assert dense.gap_error(model.transform(stream[2], step=2), truth[2], data[2]) < 0.02


def test_tmast_finds_a_slice_by_its_date_and_learns_it_only_once():
    truth, data = map(labelled, dense.planted((6, 12, 10), 1))
    model = TMAST(1).fit(list(data.transpose("time", "site", "lat")))
    assert dense.gap_error(model.transform(data[2]), truth[2].values, data[2].values) < 0.02
    with pytest.raises(DmastError, match=r"2001-01-03.* already learned"):
        model.partial_fit(data[2])
    with pytest.raises(DmastError, match="not among the 6"):
        model.transform(data[2], step=6)


def test_tmast_does_not_take_an_earlier_slice_for_the_newest():
    truth, data = (labelled(each).rename(time="week") for each in dense.planted((3, 12, 10), 1))
    data = data.assign_coords(week=[7, 8, 9], depth=5)
    model = TMAST(1).fit(list(data))
    assert dense.gap_error(model.transform(data[2]), truth[2].values, data[2].values) < 0.02
    with pytest.raises(DmastError, match="has week = 7 and the newest has 9"):
        model.transform(data[0])


def test_a_model_of_stacked_cells_is_saved_with_their_labels(tmp_path):
    data = labelled(dense.planted((12, 6, 4), 1, missing=0.2)[1]).stack(cell=["lat", "site"])
    model = MAST(1).fit(data)
    model.save(tmp_path)
    xr.testing.assert_identical(dmast.load(tmp_path).transform(data[:, ::-1]), model.transform(data[:, ::-1]))

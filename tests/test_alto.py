"""ALTO against least squares, planted tensors and full SVDs."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dmast
from dmast.algebra.alto.graph import laplacian_of
from dmast.algebra.alto.tucker import project, truncate

FULL = 1000  # a rank that limits nothing


def planted(steps, shape=(8, 12, 3), rank=2, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    bases = [np.linalg.qr(rng.standard_normal((size, rank)))[0] for size in shape]
    weights = np.einsum("abc,pa,qb,mc->pqm", rng.standard_normal((rank,) * 3), *bases)
    z = rng.standard_normal((steps, *shape[1:]))
    x = np.einsum("pqm,tqm->tpm", weights, z) + noise * rng.standard_normal((steps, shape[0], shape[2]))
    return z, x, weights


def least_squares(z, x, ridge=0.0):
    """By an orthogonal factorisation of the stacked problem, which shares nothing with the Gram updates."""
    size = z.shape[1]
    solved = [
        np.linalg.lstsq(
            np.vstack([z[..., m], np.sqrt(ridge) * np.eye(size)]),
            np.vstack([x[..., m], np.zeros((size, x.shape[1]))]),
        )[0].T
        for m in range(z.shape[2])
    ]
    return np.stack(solved, axis=2)


def streamed(model, z, x, batch):
    for start in range(0, len(z), batch):
        model.partial_fit(z[start : start + batch], x[start : start + batch])
    return model


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(3, 70), st.integers(1, 30), st.sampled_from([0.0, 0.01, 5.0]), st.sampled_from([1.0, 0.9]))
def test_exact_update_is_ridge_regression_in_any_batches(steps, batch, ridge, forgetting):
    z, x, _ = planted(steps)
    model = streamed(dmast.ALTO(FULL, ridge=ridge, forgetting=forgetting), z, x, batch)
    aging = np.sqrt(forgetting ** np.arange(steps)[::-1])[:, None, None]
    assert distance(model.coef_, least_squares(z * aging, x * aging, ridge)) < 1e-6


def test_woodbury_does_not_drift_in_30000_steps_of_nearly_collinear_predictors():
    z, x, _ = planted(30_000, (3, 12, 2))
    z = z[:, :1] + 0.003 * z
    model = streamed(dmast.ALTO(FULL, ridge=1e-6), z, x, 7)
    assert distance(model.coef_, least_squares(z, x, 1e-6)) < 1e-6


def test_increment_update_is_the_papers_running_mean_for_full_batches():
    z, x, _ = planted(120)
    expected = np.mean([least_squares(z[at : at + 30], x[at : at + 30]) for at in range(0, 120, 30)], axis=0)
    model = streamed(dmast.ALTO(FULL, update="increment", ridge=0), z, x, 30)
    assert distance(model.coef_, expected) < 1e-9


@pytest.mark.parametrize("update", ["exact", "increment"])
@pytest.mark.parametrize("batch", [1, 40])
def test_low_rank_beats_least_squares_on_a_planted_tensor(update, batch):
    z, x, weights = planted(600, (20, 24, 6), noise=0.2)
    model = streamed(dmast.ALTO(2, update=update), z, x, batch)
    assert model.core_.shape == (2, 2, 2)
    assert distance(model.coef_, weights) < 0.4 * distance(least_squares(z, x), weights)


def test_projection_finds_a_new_subspace_in_a_few_updates():
    rng = np.random.default_rng(0)
    before, after = (planted(1, (30, 60, 5), seed=seed)[2].transpose(2, 0, 1) for seed in (1, 2))
    tucker = truncate(before, (2, 2, 2))
    for _ in range(3):
        tucker = project(after, np.eye(60)[None], tucker, (2, 2, 2), rng)
    assert distance(tucker.dense(), after) < 1e-8


def test_one_variable_is_a_truncated_svd():
    z, x, _ = planted(200, noise=1)
    u, s, vt = np.linalg.svd(least_squares(z, x)[..., 0])
    model = dmast.ALTO(3, ridge=0).fit(z[..., 0], x[..., 0])
    assert model.predict(z[..., 0]) == pytest.approx(z[..., 0] @ (u[:, :3] * s[:3] @ vt[:3]).T)


def test_laplacian_gives_smoothed_least_squares():
    z, x, _ = planted(90)
    links = np.eye(8, k=1) + np.eye(8, k=-1)
    model = streamed(dmast.ALTO(FULL, ridge=0, similarity=links, smoothing=0.7), z, x, 20)
    smoother = np.linalg.inv(np.eye(8) + 0.7 * (np.diag(links.sum(axis=0)) - links))
    assert distance(model.coef_, np.tensordot(smoother, least_squares(z, x), 1)) < 1e-8
    assert laplacian_of(np.triu(links) * 2 + np.eye(8)) == pytest.approx(laplacian_of(links))


@pytest.mark.parametrize("unit", [1e-9, 1, 1e5])
def test_default_ridge_is_safe_with_as_few_steps_as_predictors_in_any_units(unit):
    z, x, _ = planted(540, (10, 40, 3), noise=0.5)
    model = dmast.ALTO(5).fit(z[:40] * unit, x[:40] * unit)
    assert np.std(model.predict(z[40:]) - x[40:]) < np.std(x[40:])


def test_dask_and_xarray_come_back_as_they_went_in():
    z, x, _ = planted(100)
    expected = dmast.ALTO(2).fit(z, x).predict(z)
    labelled = xr.DataArray(da.from_array(z, (30, 5, 2)), {"time": range(100)}, ("time", "lagged", "kind"))
    responses = xr.DataArray(x, {"site": list("abcdefgh")}, ("time", "site", "kind"))
    predicted = dmast.ALTO(2).fit(labelled, responses).predict(labelled)
    assert predicted.chunks and predicted.dims == responses.dims and predicted.site.equals(responses.site)
    assert predicted.values == pytest.approx(expected)


def test_steps_with_gaps_are_left_out():
    z, x, _ = planted(60)
    expected = dmast.ALTO(2).fit(z[2:], x[2:]).coef_
    z[0, 1, 1], x[1, 2, 0] = np.nan, 1e20
    assert dmast.ALTO(2).fit(z, np.ma.masked_greater(x, 1e9)).coef_ == pytest.approx(expected)


@pytest.mark.parametrize("update", ["exact", "increment"])
def test_a_loaded_model_goes_on_as_the_original(update, tmp_path):
    z, x, _ = planted(100, (20, 24, 3))
    model = dmast.ALTO(2, update=update, similarity=np.ones((20, 20))).fit(z[:70], x[:70])
    model.save(tmp_path / "alto")
    loaded = dmast.load(tmp_path / "alto")
    assert streamed(loaded, z[70:], x[70:], 5).coef_ == pytest.approx(
        streamed(model, z[70:], x[70:], 5).coef_
    )
    assert "W 20×24×3 of rank 2×2×2, from 100 steps" in repr(loaded)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z, x: dmast.ALTO(0).fit(z, x), "rank must be"),
        (lambda z, x: dmast.ALTO(update="fast").fit(z, x), "'exact' or 'increment'"),
        (lambda z, x: dmast.ALTO(ridge=-1).fit(z, x), "ridge must be"),
        (lambda z, x: dmast.ALTO(similarity=np.eye(3)).fit(z, x), "8 × 8"),
        (lambda z, x: dmast.ALTO(similarity=-np.eye(8)).fit(z, x), "negative"),
        (lambda z, x: dmast.ALTO().fit(z[1:], x), "differ in steps"),
        (lambda z, x: dmast.ALTO().fit(z * np.nan, x), "free of gaps"),
        (lambda z, x: dmast.ALTO().fit(z, x).partial_fit(z[:, 1:], x), r"\(12, 3\), not \(11, 3\)"),
        (lambda z, x: dmast.ALTO().predict(z), "not fitted"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(dmast.DmastError, match=message):
        call(*planted(20)[:2])

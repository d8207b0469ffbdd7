"""The numerics of one tile, against dense algebra and planted fields."""

import json
from dataclasses import replace

import numpy as np
import pytest
from fields import smooth
from hypothesis import given, settings
from hypothesis import strategies as st

from dmast.algebra.gapfill import (
    Block,
    Choices,
    Record,
    Settings,
    TileModel,
    choose,
    complete,
    hold_out,
    learn,
)
from dmast.algebra.gapfill.clock import RESPONSE, clock_of, windows
from dmast.algebra.gapfill.covariance import Covariance, fit_covariance
from dmast.algebra.gapfill.kriging import Kriging
from dmast.algebra.gapfill.space import space_of


def clouds(shape, share=0.4, seed=5):
    field = smooth(shape, (0, 2, 2), seed)
    return field < np.quantile(field, share)


def block_of(*variables, days=None):
    values = np.stack(variables, axis=1)[:, :, None]
    return Block(values, np.arange(len(values), dtype=float) if days is None else days)


def chosen(block, year=None, **overrides):
    steps, variables = block.values.shape[:2]
    spacing = float(np.median(np.diff(block.days))) if steps > 1 else 0.0
    record = Record(
        steps,
        float(np.ptp(block.days)),
        spacing,
        year,
        ((-np.inf, np.inf),) * variables,
        (np.zeros(0),) * variables,
    )
    return choose([block], record, Settings(**overrides))


def filled(block, **overrides):
    choices = chosen(block, **overrides)
    estimate, error = complete(learn(None, block, choices), block, choices)
    return estimate[:, :, 0], error[:, :, 0], choices


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize(("shape", "layers"), [((3, 40), 1), ((5, 6), 2), ((25,), 1)])
def test_kriging_reaches_the_conditional_mean_of_a_dense_covariance(shape, layers):
    rng = np.random.default_rng(0)
    space = space_of(shape, rng.random((shape[0], 2)) if len(shape) == 1 else None)
    times = np.array([0, 1, 2, 3, 9, 10, 11, 12.5])
    clock = clock_of(times)
    weights = np.zeros((RESPONSE.shape[1], len(space.spectra)))
    weights[0, 0], weights[2, -6] = 0.02, 1
    between = np.array([[1, 0.7], [0.7, 1]])[:layers, :layers]
    covariance = Covariance(np.zeros(0), np.array([between, np.ones_like(between)]), weights)
    patterns = rng.standard_normal((2, layers, space.size)).astype(np.float32) / 5
    dynamics = np.zeros((len(weights), 2))
    dynamics[3] = 4, 1

    in_space = space.forward(np.eye(space.size, dtype=np.float32))
    in_time = [clock.basis.T * spectrum[clock.band] @ clock.basis for spectrum in clock.band_spectra.T]
    dense = sum(
        weights[a, b] * np.kron(in_time[a], np.kron(between, in_space * space.spectra[b] @ in_space.T))
        for a, b in zip(*np.nonzero(weights), strict=True)
    ) + sum(
        np.kron(power * in_time[3], np.outer(one, one)) for power, one in zip((4, 1), patterns, strict=True)
    )
    truth = np.linalg.cholesky(dense) @ rng.standard_normal(len(dense))
    known = rng.random(len(dense)) < 0.5
    expected = dense[:, known] @ np.linalg.solve(dense[known][:, known], truth[known])

    start, mask = (each.reshape(8, layers, -1).astype(np.float32) for each in (truth * known, known))
    result = Kriging(space, covariance, patterns, dynamics, 0.0).refill(start, mask, times, 200, 1).ravel()
    assert rms(result - expected) < 0.05 * rms(truth - expected)


def test_gaps_do_not_bias_the_covariance_and_blocks_add_up():
    field = (smooth((48, 40, 40), (1, 1, 3), 1) + 0.1 * smooth((48, 40, 40), 0, 2)).astype(np.float32)
    gappy = np.where(clouds(field.shape), np.nan, field).reshape(48, 1, -1)
    space, times, first = space_of((40, 40), None), np.arange(48.0), np.arange(48) < 24
    half = fit_covariance(None, 1.0, gappy, times, first, space)
    both = fit_covariance(half, 1.0, gappy, times, ~first, space)
    modelled = RESPONSE @ both.weights @ space.response.T
    assert modelled[0, 0] == pytest.approx(1, rel=0.2)
    assert modelled[1, 0] == pytest.approx(np.diff(field, axis=0).var(), rel=0.15)
    assert modelled[0, 1] == pytest.approx(np.diff(field, axis=1).var(), rel=0.15)
    assert modelled[0, 2] == pytest.approx(np.diff(field, axis=2).var(), rel=0.15)


@pytest.mark.parametrize("residual", [None, False])
def test_a_planted_low_rank_field_without_smoothness_is_recovered(residual):
    rng = np.random.default_rng(0)
    truth = (rng.standard_normal((80, 3)) @ rng.standard_normal((3, 400))).reshape(80, 20, 20)
    gaps = clouds(truth.shape)
    estimate, _, choices = filled(block_of(np.where(gaps, np.nan, truth)), residual=residual)
    assert choices.rank >= 3
    assert rms((estimate[:, 0] - truth)[gaps]) < 0.03 * rms(truth)


def test_a_short_smooth_record_gets_no_low_rank_part():
    truth = smooth((10, 50, 50), (0.7, 2, 2), 1)
    assert chosen(block_of(np.where(clouds(truth.shape), np.nan, truth))).rank == 0


def test_errors_cover_the_truth_and_grow_with_the_gap():
    truth = smooth((60, 32, 32), (0.8, 2, 2), 1) + 0.05 * smooth((60, 32, 32), 0, 2)
    gaps = clouds(truth.shape)
    gaps[10, 6:26, 6:26], gaps[10, :6], gaps[30] = True, False, True
    estimate, error = (each[:, 0] for each in filled(block_of(np.where(gaps, np.nan, truth)))[:2])
    miss, stated = (estimate - truth)[gaps], error[gaps]
    assert 0.9 < np.mean(np.abs(miss) < 1.96 * stated) < 0.98
    fifths = np.array_split(miss[np.argsort(stated)], 5)
    assert rms(fifths[-1]) > 2 * rms(fifths[0])
    assert error[10, 14:18, 14:18].mean() > 1.5 * error[10, 6, 14:18].mean()
    assert error[30].mean() > 1.5 * np.median(stated)
    assert np.mean(np.abs(estimate - truth)[30] < 1.96 * error[30]) > 0.85


def test_a_jump_of_months_is_not_one_step():
    days = (np.arange(6)[:, None] * 300 + np.arange(8)).ravel().astype(float)
    truth = np.concatenate([smooth((8, 20, 20), (3, 1, 1), seed) for seed in range(6)])
    gaps = clouds(truth.shape)
    gappy = np.where(gaps, np.nan, truth)
    dated, counted = (filled(block_of(gappy, days=one), rank=0)[0][:, 0] for one in (days, None))
    assert rms((dated - truth)[gaps]) < 0.8 * rms((counted - truth)[gaps])


def test_a_yearly_cycle_carries_a_long_outage():
    days = np.arange(0, 4 * 365, 5.0)
    phase = smooth((6, 6), 1, 1)
    truth = 5 * np.sin(2 * np.pi * days[:, None, None] / 365 + phase) + smooth((len(days), 6, 6), 0.5, 2) / 2
    gappy = np.where(clouds(truth.shape, 0.2), np.nan, truth)
    gappy[100:130] = np.nan
    estimate, _, choices = filled(block_of(gappy, days=days), year=365.0)
    assert choices.summary(0)["cycles"] == ["yearly"]
    assert rms((estimate[:, 0] - truth)[100:130]) < 0.7


@pytest.mark.parametrize("related", [True, False])
def test_variables_inform_each_other_only_if_they_are_related(related):
    shape = 40, 24, 24
    first = smooth(shape, (0, 1.5, 1.5), 1)
    second = 100 - 3 * first + smooth(shape, 1, 2) / 2 if related else smooth(shape, (2, 0, 0), 2)
    gaps = [clouds(shape, seed=seed) for seed in (3, 4)]
    block = block_of(np.where(gaps[0], np.nan, first), np.where(gaps[1], np.nan, second))
    estimate, _, choices = filled(block)
    alone = filled(block, together=False)[0]
    for at, truth in enumerate([first, second]):
        ratio = rms((estimate[:, at] - truth)[gaps[at]]) / rms((alone[:, at] - truth)[gaps[at]])
        assert ratio < (0.8 if related else 1.01)
        assert choices.summary(at)["together"] or not related
        shares = [one.shares[one.variables.index(at)] for one in choices.recipes if at in one.variables]
        assert sum(shares) == pytest.approx(1)


def test_showers_keep_their_total():
    rng = np.random.default_rng(0)
    wet = smooth((150, 12, 12), (0, 1.5, 1.5), 1)
    truth = np.where(wet > 0.6 * wet.std(), rng.gamma(0.7, 5, wet.shape), 0)
    gaps = clouds(truth.shape, 0.3)
    block = block_of(np.where(gaps, np.nan, truth))
    default, log = (filled(block, log=log)[0][:, 0][gaps].mean() / truth[gaps].mean() for log in (None, True))
    assert log < 0.7 < 0.8 < default < 1.25


def test_threads_do_not_change_the_numbers():
    truth = smooth((300, 10, 10), (1, 2, 2), 1)
    block = block_of(np.where(clouds(truth.shape), np.nan, truth), days=np.arange(300) ** 1.05)
    np.testing.assert_array_equal(filled(block)[0], filled(replace(block, threads=3))[0])


@pytest.mark.parametrize("steps", [2, 3])
def test_a_very_short_record_has_observations_to_hold_out(steps):
    observed = ~clouds((steps, 30, 30))[:, None, None]
    hidden = hold_out(observed, 0)
    assert hidden.any() and not (hidden & ~observed).any()
    assert ((observed & ~hidden).any(axis=0) == observed.any(axis=0)).all()


@pytest.mark.parametrize("layout", ["cells", "modes"])
def test_a_model_survives_storage_and_takes_new_cells(layout):
    truth = smooth((40, 14, 16), (1, 2, 2), 1) + 5 * smooth((14, 16), 1, 2)
    gaps = clouds(truth.shape)
    whole = block_of(np.where(gaps, np.nan, truth))
    inner = Block(whole.values[..., 2:], whole.days)
    choices = chosen(inner, rank=3, layout=layout)
    model = learn(None, inner, choices)
    stored = TileModel.from_arrays(model.to_arrays())
    reread = Choices.from_json(json.loads(json.dumps(choices.to_json())))
    assert reread == choices
    np.testing.assert_array_equal(complete(stored, inner, reread), complete(model, inner, choices))

    grown = stored.take(np.arange(1), np.arange(14), np.r_[-1, -1, 0:14])
    grown = learn(grown, whole, choices, np.arange(40) >= 20)
    miss = (complete(grown, whole, choices)[0][:, 0, 0] - truth)[..., :2]
    assert rms(miss[gaps[..., :2]]) < 0.5


def test_forgetting_follows_a_shift_of_the_mean():
    truth = smooth((200, 8, 8), (0, 1, 1), 1) + 6 * (np.arange(200) >= 100)[:, None, None] * smooth(
        (8, 8), 0, 2
    )
    gaps = clouds(truth.shape)
    values = np.where(gaps, np.nan, truth)
    parts = [block_of(values[at : at + 20], days=np.arange(at, at + 20.0)) for at in range(0, 200, 20)]
    errors = []
    for forgetting in (1.0, 0.9):
        choices, model = chosen(parts[0], rank=0, residual=False, forgetting=forgetting), None
        for part in parts:
            model = learn(model, part, choices, np.ones(20, bool))
        errors.append(rms((complete(model, parts[-1], choices)[0][:, 0, 0] - truth[-20:])[gaps[-20:]]))
    assert errors[1] < 0.5 * errors[0]


def test_held_out_gaps_have_the_shapes_of_the_real_ones():
    observed = np.ones((400, 1, 1, 30), bool)
    rng = np.random.default_rng(0)
    for start, station in zip(rng.integers(0, 380, 120), rng.integers(0, 30, 120), strict=True):
        observed[start : start + 20, ..., station] = False
    hidden = hold_out(observed, 0)
    assert not (hidden & ~observed).any()
    assert 0.08 < hidden.sum() / observed.sum() < 0.2
    assert (hidden[1:] & hidden[:-1]).sum() > 0.8 * hidden.sum()


@given(st.integers(1, 700), st.integers(1, 50_000))
@settings(derandomize=True, deadline=None, max_examples=50)
def test_windows_answer_for_each_step_once(steps, cells):
    found = list(windows(steps, cells))
    assert [step for _, own in found for step in range(own.start, own.stop)] == list(range(steps))
    assert all(0 <= run.start <= own.start and own.stop <= run.stop <= steps for run, own in found)


@given(
    steps=st.integers(1, 14),
    layers=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    space=st.lists(st.integers(1, 7), min_size=1, max_size=2),
    missing=st.sampled_from([0, 0.3, 0.9]),
    kind=st.sampled_from(["noise", "constant", "spikes"]),
    overrides=st.sampled_from(
        [{}, {"residual": False}, {"rank": 5, "together": True}, {"layout": "modes"}, {"log": True}]
    ),
    placed=st.booleans(),
)
@settings(derandomize=True, deadline=None, max_examples=40)
@pytest.mark.filterwarnings("error")
def test_any_small_block_gets_finite_values_in_range(steps, layers, space, missing, kind, overrides, placed):
    rng = np.random.default_rng(steps)
    shape = steps, *layers, *space
    values = {
        "noise": rng.random(shape),
        "constant": np.ones(shape),
        "spikes": 1.0 * (rng.random(shape) < 0.1),
    }[kind]
    values[rng.random(shape) < missing] = np.nan
    positions = rng.integers(0, 3, (space[0], 2)).astype(float) if placed and len(space) == 1 else None
    block = Block(values, rng.integers(1, 4, steps).cumsum().astype(float), positions)
    choices = chosen(block, **overrides)
    model = learn(learn(None, block, choices), block, choices, np.arange(steps) == steps - 1)
    seen = np.isfinite(values).any(axis=(0, *range(3, values.ndim)))
    estimate, error = (each[:, seen] for each in complete(model, block, choices))
    assert np.all((estimate > -3) & (estimate < 4))
    assert np.all((error >= 0) & (error < 100))

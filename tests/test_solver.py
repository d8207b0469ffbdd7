"""The solver's algebra, against dense formulas and numerical gradients."""

import tracemalloc

import dense_cp as dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmast.algebra.admm import Equations, Split, shrink
from dmast.algebra.history import Distance, corner, ladder, outside_corner, segment_edges
from dmast.algebra.inmemory import compress_time, start_block, sweep_block
from dmast.algebra.kernel import contract, cut, refilled
from dmast.algebra.solver import solve
from dmast.algebra.start import extended, pruned
from dmast.algebra.theta import Block, LocalTheta, Tally, gather, residual_sums, sub_tensors

GROWTH = [((4, 3), (7, 5)), ((3, 4, 2), (5, 6, 4)), ((3, 4, 3), (5, 4, 3)), ((2, 3, 2, 3), (4, 4, 3, 5))]


def theta_of(data, old):
    """Θ with each sub-tensor cut further, into ragged blocks."""
    blocks = [
        Block.of(data[outer][inner], [a.start + b.start for a, b in zip(outer, inner, strict=True)])
        for outer in sub_tensors(old, data.shape)
        for inner in cut(data[outer].shape, 11)
    ]
    return LocalTheta(data.shape, old, blocks)


def block_update(data, old, history, factors, refill, mode, split=None):
    sums = theta_of(data, old).total(residual_sums, factors, [mode], refill)
    equations = Equations(factors, old, history)
    equations.refill_from(refill)
    return equations.update(factors, mode, gather(sums, mode, factors[mode].shape), split)


def check_kernel(shape, seed):
    rng = np.random.default_rng(seed)
    data = np.where(rng.random(shape) < 0.5, np.nan, rng.standard_normal(shape)).astype(np.float32)
    factors, refill = dense.random_factors(shape, 3, rng), dense.random_factors(shape, 2, rng)
    modes = range(len(shape))
    for values, model in ((data, refill), (data, factors), (np.nan_to_num(data), None)):
        residual = values if model is None else np.nan_to_num(values - dense.full(model))
        squares, sums = contract(values, factors, modes, model)
        assert squares == pytest.approx(0 if model is None else np.sum(residual**2), rel=1e-4, abs=1e-5)
        for mode in modes:
            expected = dense.mttkrp(residual, factors, mode)
            np.testing.assert_allclose(sums[mode], expected, atol=1e-4 * (1 + np.abs(expected).max()))
    expected = np.where(np.isnan(data), dense.full(factors), data)
    np.testing.assert_allclose(refilled(data, factors), expected, rtol=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.integers(0, 99))
def test_the_kernel_agrees_with_dense_algebra(shape, seed):
    check_kernel(tuple(shape), seed)


@pytest.mark.parametrize("shape", [(4101, 53), (29, 4101), (3, 2500, 31), (61, 47, 59), (7, 9, 50, 45)])
def test_the_kernel_agrees_across_panels_and_tiles(shape):
    check_kernel(shape, 0)


def test_the_kernel_forms_nothing_of_the_size_of_the_tensor():
    data = np.ones((400, 400, 25), np.float32)
    factors = dense.random_factors(data.shape, 20, np.random.default_rng(0))
    tracemalloc.start()
    contract(data, factors, range(3), factors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 10


def test_thresholding_from_the_gram_equals_the_svd():
    for shape in ((30, 4), (2, 5)):
        matrix = np.random.default_rng(0).standard_normal(shape)
        u, s, vt = np.linalg.svd(matrix, full_matrices=False)
        np.testing.assert_allclose(shrink(matrix, s.mean()), u * np.maximum(s - s.mean(), 0) @ vt, atol=1e-9)


@pytest.mark.parametrize(("old", "shape"), GROWTH)
def test_block_updates_equal_equation_13_and_zero_the_gradient(old, shape):
    rng = np.random.default_rng(1)
    data, mu, eta = dense.planted(shape, 3)[1], 0.6, 0.3
    past = dense.random_factors(old, 2, rng)
    factors, refill, z, y = (dense.random_factors(shape, 2, rng) for _ in range(4))
    completed = np.where(np.isnan(data), dense.full(refill), data)
    for n in range(len(shape)):
        found = block_update(data, old, corner(past, mu), factors, refill, n, Split(z[n], y[n], eta))
        expected = dense.equation_13(completed, factors, past, n, mu, eta, z[n], y[n])
        np.testing.assert_allclose(found, expected, atol=2e-5)

        def lagrangian(f, n=n):
            gap = z[n] - f[n]
            return dense.loss_11(completed, f, past, mu) / 2 + np.sum(y[n] * gap) + eta / 2 * np.sum(gap**2)

        assert np.abs(dense.gradient(lagrangian, factors, n)).max() > 1
        assert np.abs(dense.gradient(lagrangian, [*factors[:n], found, *factors[n + 1 :]], n)).max() < 1e-3


@pytest.mark.parametrize(
    "extents", [[(2,), (4,), (4,)], [(2, 3), (2, 3), (3, 3), (4, 4)], [(2, 2, 2), (3, 2, 3)]]
)
def test_ladder_updates_zero_the_gradient_of_equation_17(extents):
    rng = np.random.default_rng(2)
    steps, extent = len(extents), tuple(size + 1 for size in extents[-1])
    shape = (steps + 1, *extent)
    data = rng.standard_normal(shape)
    past, factors = dense.random_factors((steps, *extents[-1]), 2, rng), dense.random_factors(shape, 2, rng)
    rungs = np.array([(t + 1, *e) for t, e in enumerate(extents) if e not in extents[t + 1 :]])

    def loss(f):
        return dense.loss_17(data[-1], f, past, extents, 0.7)

    for n in range(len(shape)):
        found = block_update(data, (steps, *extent), ladder(past, rungs, 0.7), factors, factors, n)
        assert np.abs(dense.gradient(loss, factors, n)).max() > 1
        assert np.abs(dense.gradient(loss, [*factors[:n], found, *factors[n + 1 :]], n)).max() < 1e-3


def test_rounding_does_not_move_a_row_where_the_loss_is_flat():
    # The last column has one value, which fixes only one of its row's two numbers.
    rng = np.random.default_rng(2)
    data = rng.standard_normal((4, 5))
    past, factors = dense.random_factors((3, 4), 2, rng), dense.random_factors(data.shape, 2, rng)
    found = block_update(data, (3, 5), ladder(past, np.array([[3, 4]]), 0.7), factors, factors, 1)
    least = abs(data[3, 4] - dense.full(factors)[3, 4]) / np.linalg.norm(factors[0][3])
    assert found[4] @ factors[0][3] == pytest.approx(data[3, 4], abs=1e-3)
    assert np.linalg.norm(found[4] - factors[1][4]) < 2 * least


@pytest.mark.parametrize(("old", "shape"), GROWTH)
def test_the_coupling_of_modes_completes_the_curvature(old, shape):
    rng = np.random.default_rng(4)
    factors, changes = (dense.random_factors(shape, 2, rng) for _ in range(2))
    weights = [rng.random(size) for size in shape]
    theta = outside_corner(factors, old, shape)
    edges = segment_edges([theta])
    totals = [np.zeros_like(factor) for factor in factors]
    Distance(theta, edges, weights).coupling(factors)(changes, totals)
    counted = dense.full([weight[:, None] for weight in weights])
    counted[dense.box(old)] = 0
    moves = [dense.full([*factors[:n], change, *factors[n + 1 :]]) for n, change in enumerate(changes)]
    for n, total in enumerate(totals):
        np.testing.assert_allclose(total, dense.mttkrp(counted * (sum(moves) - moves[n]), factors, n))


@pytest.mark.parametrize(("old", "shape"), [((6, 5), (10, 8)), ((4, 4, 3), (6, 6, 5))])
def test_the_fast_iteration_ends_where_the_papers_loss_is_flat(old, shape):
    truth, data = dense.planted(shape, 2, missing=0.3, noise=0.1)
    theta, rng = theta_of(data, old), np.random.default_rng(0)
    block = truth[dense.box(old)].astype(np.float32)
    past = [f.astype(float) for f in sweep_block(block, start_block(block, 2), sweeps=30)]
    start = [np.vstack([f, rng.random((size - len(f), 2))]) for f, size in zip(past, shape, strict=True)]
    options = {"rank": 2, "penalty": 0.2, "tolerance": 1e-9, "max_iter": 300, "rng": rng}
    found = solve(theta, Tally.of(theta), start, corner(past, 0.6), **options).factors

    def steepest(f, alpha):
        return max(
            np.abs(dense.gradient(lambda g: dense.loss_11(data, g, past, 0.6, alpha), f, n)).max()
            for n in range(len(f))
        )

    assert steepest(found, 0.2) < 0.02 < steepest(found, 0) / 5


def test_sweeps_on_one_block_equal_equation_13_and_need_only_a_compressed_past():
    rng = np.random.default_rng(3)
    block = rng.standard_normal((4, 6, 5)).astype(np.float32)
    past, start = dense.random_factors((20, 6, 5), 2, rng), dense.random_factors(block.shape, 2, rng)
    expected = [np.vstack([past[0], start[0]]), *start[1:]]
    whole = np.concatenate([np.zeros((20, 6, 5)), block])
    for n, factor in enumerate(expected):
        expected[n] = dense.equation_13(whole, expected, past, n, 0.5, 0, 0 * factor, 0 * factor)
    for history in (past, compress_time(past)):
        found = sweep_block(block, start, past=history, forgetting=0.5)
        assert len(found[0]) == len(history[0]) + 4
        for ours, theirs in zip([found[0][-4:], *found[1:]], [expected[0][-4:], *expected[1:]], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_new_slice_starts_from_the_last_rung_alone():
    # The first slice's component is small on its own extent, and huge on the row that came later.
    factors = [np.array([[1e3, 0], [0, 1]]), np.array([[1e-3, 1], [1, 1]])]
    start = extended(factors, (3, 2), ladder(factors, np.array([[1, 1], [2, 2]]), 1))
    np.testing.assert_allclose(dense.full(start)[2], [1, 1])


def test_pruning_merges_duplicates_and_keeps_the_model():
    a, b, c = dense.random_factors((6, 5, 4), 3, np.random.default_rng(0))
    b[:, 2], c[:, 2] = 3 * b[:, 0], -c[:, 0]
    fewer = pruned([a, b, c], 1e-3)
    assert fewer[0].shape[1] == 2
    np.testing.assert_allclose(dense.full(fewer), dense.full([a, b, c]), atol=1e-9)

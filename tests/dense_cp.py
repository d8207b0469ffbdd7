"""Slow, dense transcriptions of the MAST paper's formulas, and planted tensors."""

import itertools
from functools import reduce

import numpy as np
from scipy.linalg import khatri_rao


def full(factors):
    order = len(factors)
    operands = [item for mode, factor in enumerate(factors) for item in (factor, [mode, order])]
    return np.einsum(*operands, list(range(order)))


def random_factors(shape, rank, rng):
    return [rng.standard_normal((size, rank)) for size in shape]


def planted(shape, rank, seed=0, missing=0.5, noise=0.0):
    """A low-rank tensor, and a noisy copy of it with gaps."""
    rng = np.random.default_rng(seed)
    truth = full(random_factors(shape, rank, rng))
    noisy = truth + noise * truth.std() * rng.standard_normal(shape)
    return truth, np.where(rng.random(shape) < missing, np.nan, noisy)


def gap_error(filled, truth, gappy):
    gaps = np.isnan(gappy)
    return np.linalg.norm((np.asarray(filled) - truth)[gaps]) / np.linalg.norm(truth[gaps])


def box(shape):
    return tuple(slice(size) for size in shape)


def mttkrp(tensor, factors, mode):
    others = [factor for k, factor in enumerate(factors) if k != mode]
    unfolded = np.moveaxis(tensor, mode, 0).reshape(tensor.shape[mode], np.prod([len(f) for f in others]))
    return unfolded @ reduce(khatri_rao, others)


def equation_13(completed, factors, past, mode, mu, eta, z, y):
    old, eye = [len(factor) for factor in past], np.eye(factors[0].shape[1])
    halves = [(slice(0, size), slice(size, None)) for size in old]
    others = [k for k in range(len(factors)) if k != mode]
    numerator = eta * z + y
    for index in list(itertools.product((0, 1), repeat=len(factors)))[1:]:
        rows = tuple(half[i] for half, i in zip(halves, index, strict=True))
        if completed[rows].size:
            parts = [factor[part] for factor, part in zip(factors, rows, strict=True)]
            numerator[rows[mode]] += mttkrp(completed[rows], parts, mode)
    whole = np.prod([factors[k].T @ factors[k] for k in others], axis=0)
    corner = np.prod([factors[k][: old[k]].T @ factors[k][: old[k]] for k in others], axis=0)
    cross = np.prod([past[k].T @ factors[k][: old[k]] for k in others], axis=0)
    before, after = halves[mode]
    return np.vstack(
        [
            (mu * past[mode] @ cross + numerator[before])
            @ np.linalg.inv(whole - (1 - mu) * corner + eta * eye),
            numerator[after] @ np.linalg.inv(whole + eta * eye),
        ]
    )


def algorithm_1(data, start, past, mu, alpha, max_iter, tolerance=1e-5):
    """The factors, and the number of iterations."""
    factors, eta = list(start), 1e-4
    z, y = ([np.zeros_like(factor) for factor in factors] for _ in range(2))
    corner = box([len(factor) for factor in past])
    completed = np.nan_to_num(data)
    completed[corner] = 0
    for iteration in range(1, max_iter + 1):  # noqa: B007
        eta = min(1.05 * eta, 1e6)
        for n in range(len(factors)):
            factors[n] = equation_13(completed, factors, past, n, mu, eta, z[n], y[n])
        before, completed = completed, np.where(np.isnan(data), full(factors), data)
        completed[corner] = 0
        for n, factor in enumerate(factors):
            u, s, vt = np.linalg.svd(factor - y[n] / eta, full_matrices=False)
            z[n] = u * np.maximum(s - alpha / eta, 0) @ vt
            y[n] = y[n] + eta * (z[n] - factor)
        if np.linalg.norm(completed - before) < tolerance * np.linalg.norm(before):
            break
    return factors, iteration


def loss_11(data, factors, past, mu, alpha=0.0):
    """Eq. 11 on the observations. The nuclear norms count twice, as eq. 13 is derived from half the rest."""
    residual = np.nan_to_num(data - full(factors))
    corner = box([len(factor) for factor in past])
    residual[corner] = np.sqrt(mu) * (full(past) - full(factors)[corner])
    return np.sum(residual**2) + 2 * alpha * sum(np.linalg.norm(factor, "nuc") for factor in factors)


def loss_17(newest, factors, past, extents, mu):
    model, remembered = full(factors), full(past)
    ladder = sum(np.sum((remembered[t][box(e)] - model[t][box(e)]) ** 2) for t, e in enumerate(extents))
    return np.nansum((newest - model[-1]) ** 2) + mu * ladder


def gradient(loss, factors, mode, step=1e-5):
    """By central differences."""
    result = np.zeros_like(factors[mode])
    for index in np.ndindex(result.shape):
        nudge = np.zeros_like(result)
        nudge[index] = step
        up, down = ([f + sign * nudge if k == mode else f for k, f in enumerate(factors)] for sign in (1, -1))
        result[index] = (loss(up) - loss(down)) / (2 * step)
    return result

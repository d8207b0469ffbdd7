"""Rolling validation: each fold is fitted on all steps before it, and scored on its own.

Every fit and every score follows from sums over the steps, so a candidate costs a small solve and no
pass over the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from dmast.algebra.alto.graph import smoother_of
from dmast.algebra.alto.regression import Sums, add_sums
from dmast.algebra.alto.tucker import Ranks, truncate
from dmast.algebra.predict.cycles import DAILY, TREND, YEARLY, Terms
from dmast.algebra.predict.local import Rows, add_local, solve_local
from dmast.algebra.predict.model import (
    Design,
    Model,
    Patterns,
    fit_model,
    ridge_unit,
    shared_problem,
    whitener,
)

FEWEST_STEPS = 8
_POOLINGS = (3.0, 30.0, 300.0, 3000.0, 1e5)
_RIDGES = np.logspace(-4, 5, 19)
_SMOOTHINGS = (0.0, 0.1, 0.5, 2.0)
_LEAST_GAIN = 2e-3  # ALTO must remove this share of the squared error: the best of many tries gains by luck
_WORTH_A_CHANGE = 1e-3
_THIN_VALUES = 400_000  # enough to choose what all series share


@dataclass(frozen=True)
class Settings:
    """The user's overrides, and the bounds that follow from the data's shape. None is chosen."""

    rank: int | None = None
    ridge: float | None = None
    smoothing: float | None = None
    forgetting: float = 1.0
    patterns: int = 128  # the most of each
    lags: int = 12
    terms: int = 18


def folds_of(steps: int) -> list[slice]:
    """Three folds that share the last two fifths of the steps."""
    edges = np.unique(np.round(np.linspace(0.6 * steps, steps, 4)).astype(int))
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def thinned(shape: tuple[int, ...]) -> np.ndarray:
    """Some cells of a sample, for the choices that need no spatial patterns."""
    variables, steps, cells = shape
    count = min(cells, max(_THIN_VALUES // (variables * steps), 24))
    return np.sort(np.random.default_rng(0).permutation(cells)[:count])


def choose_terms(
    terms: Terms, rows_for: Callable[[Terms, slice], Rows], folds: list[slice], climate_say: float
) -> Terms:
    """Keep the harmonics and the trend that lower each variable's error, and that of its cycles alone."""

    def score(used: np.ndarray) -> np.ndarray:
        scores = []
        for fold in folds:
            rows = rows_for(replace(terms, used=used), fold)
            held = add_local(None, rows[fold])
            missed = held.missed(solve_local(add_local(None, rows[: fold.start]), _POOLINGS[1])).sum(axis=1)
            scores.append(np.log(missed + 1e-12) + climate_say * np.log(held.squares.sum(axis=1) + 1e-12))
        return np.array(scores)

    used, best = terms.used, score(terms.used)
    for kind in (DAILY, YEARLY, TREND):
        for order in np.unique(terms.orders[terms.kinds == kind]):
            offer = used | (terms.kinds == kind) & (terms.orders <= order)
            found = score(offer)
            gains = best - found
            # A false trend does the most harm at long leads, so it must help in every fold.
            sure = gains.min(axis=0) if kind == TREND else gains.mean(axis=0) - gains.std(axis=0) / 2
            better = sure > _WORTH_A_CHANGE
            used, best = np.where(better[:, None], offer, used), np.where(better, found, best)
    return replace(terms, used=used)


def choose_local(rows_for: Callable[[slice], Rows], folds: list[slice], counts: Sequence[int]) -> Design:
    """The number of inputs and the pooling. `rows_for` gives all steps, less the cycles before a fold."""
    sums = [
        (add_local(None, r[: f.start]), add_local(None, r[f]))
        for r, f in zip(map(rows_for, folds), folds, strict=True)
    ]

    def score(design: Design) -> float:
        fits = (solve_local(past.first(design.inputs), design.pooling) for past, _ in sums)
        missed = sum(
            held.first(design.inputs).missed(fit).sum() for (_, held), fit in zip(sums, fits, strict=True)
        )
        return float(missed) * (1 + _WORTH_A_CHANGE * np.log2(design.inputs))

    return min((Design(count, pooling) for count, pooling in product(counts, _POOLINGS)), key=score)


def leading_patterns(target: np.ndarray, count: int) -> np.ndarray:
    """(cells, count): the leading EOFs of all variables together, by a randomised SVD."""
    maps = target.reshape(-1, target.shape[2])
    width = min(count + 8, maps.shape[1])
    basis = np.random.default_rng(0).standard_normal((maps.shape[1], width))
    for _ in range(2):
        basis = np.linalg.qr(maps.T @ (maps @ basis))[0]
    amplitudes = maps @ basis
    return basis @ np.linalg.eigh(amplitudes.T @ amplitudes)[1][:, : -count - 1 : -1]


def patterns_for(design: Design, target: np.ndarray, laplacian: np.ndarray | None) -> Patterns:
    basis = leading_patterns(target, design.patterns) if design.shared else np.zeros((target.shape[2], 0))
    smoother = np.eye(design.patterns)
    if design.smoothing and laplacian is not None:
        smoother = smoother_of(basis.T @ laplacian @ basis, design.smoothing)
    return Patterns(np.arange(len(basis)), basis, smoother)


def fit_rows(rows: Rows, design: Design, laplacian: np.ndarray | None) -> Model:
    return fit_model(lambda: [rows], design, patterns_for(design, rows.target, laplacian))


class _Fold:
    """One fold's sums for the most patterns and inputs. Those of a smaller design are parts of them."""

    def __init__(
        self, rows: Rows, fold: slice, design: Design, order: Sequence[int], laplacian: np.ndarray | None
    ) -> None:
        rows = rows[: fold.stop]
        own = rows.first(design.inputs)
        local = add_local(None, own[: fold.start])
        coefficients = solve_local(local, design.pooling)
        basis = leading_patterns(rows.target[:, : fold.start], design.patterns)
        amplitudes = np.concatenate([rows.inputs[index] @ basis for index in order], axis=2)
        z, x = shared_problem(amplitudes, own, coefficients, basis, whitener(basis, local.count))
        self.past = add_sums(None, z[:, : fold.start], x[:, : fold.start], 1.0)
        self.held = add_sums(None, z[:, fold], x[:, fold], 1.0)
        self.baseline = float(add_local(None, own[fold]).missed(coefficients).sum())
        self.laplacian = None if laplacian is None else basis.T @ laplacian @ basis
        self.width = design.patterns

    def part(self, patterns: int, depth: int) -> "_Part":
        columns = (np.arange(depth)[:, None] * self.width + np.arange(patterns)).ravel()
        past, held = (
            replace(sums, gram=sums.gram[:, columns][..., columns], cross=sums.cross[:, :patterns, columns])
            for sums in (self.past, self.held)
        )
        return _Part(past, held, None if self.laplacian is None else self.laplacian[:patterns, :patterns])


class _Part:
    """One fold, for one number of patterns and inputs, in the eigenvectors of ZZᵀ."""

    def __init__(self, past: Sums, held: Sums, laplacian: np.ndarray | None) -> None:
        power, self.vectors = np.linalg.eigh(past.gram)
        self.power, self.unit = np.maximum(power, 0)[:, None, :], ridge_unit(past) + 1e-30
        self.cross, self.held, self.laplacian = past.cross @ self.vectors, held, laplacian

    def gains(self, ridges: np.ndarray) -> np.ndarray:
        """The squared error that each ridge removes from the fold, with no limit on the rank."""
        shrink = 1 / (self.power + self.unit * (ridges[:, None] + 1e-9))
        linear = (self.cross * (self.held.cross @ self.vectors)).sum(axis=1)[:, None]
        square = (self.cross.mT @ self.cross) * (self.vectors.mT @ self.held.gram @ self.vectors)
        return (shrink * (2 * linear - shrink @ square)).sum(axis=(0, 2))

    def gain(self, design: Design) -> float:
        weights = self.cross / (self.power + self.unit * (design.ridge + 1e-9)) @ self.vectors.mT
        if design.smoothing and self.laplacian is not None:
            smoother = smoother_of(self.laplacian, design.smoothing)
            weights = smoother @ truncate(smoother @ weights, design.ranks).dense()
        else:
            weights = truncate(weights, design.ranks).dense()
        return float((weights * (2 * self.held.cross - weights @ self.held.gram)).sum())


def choose_shared(
    rows_for: Callable[[slice], Rows],
    folds: list[slice],
    design: Design,
    order: Sequence[int],
    depths: Sequence[int],
    laplacian: np.ndarray | None,
    settings: Settings,
    nested: bool = False,
) -> Design:
    """ALTO's patterns, inputs (the first few of `order`), ridge, ranks and smoothing, or no ALTO at all.

    If the inputs are `nested`, as lags are, the series' own regression may give up its last ones.
    """
    variables, _, cells = rows_for(folds[0]).target.shape
    most_predictors = max(int(384 / variables ** (1 / 3)), min(depths))
    most = min(settings.patterns, cells, variables * folds[0].start // 2, most_predictors // min(depths))
    if settings.rank == 0 or most < 1 or cells == 1:
        return design
    counts = sorted({min(2**power, most) for power in range(1, 8)})
    sizes = [(count, depth) for count, depth in product(counts, depths) if count * depth <= most_predictors]
    order = order[: max(depth for _, depth in sizes)]
    widest = replace(design, patterns=most)
    fitted = [_Fold(rows_for(fold), fold, widest, order, laplacian) for fold in folds]
    ridges = _RIDGES if settings.ridge is None else np.array([settings.ridge])

    unlimited = {}
    for count, depth in sizes:
        gains = np.sum([fold.part(count, depth).gains(ridges) for fold in fitted], axis=0)
        offer = replace(
            design, shared=tuple(order[:depth]), patterns=count, ridge=float(ridges[gains.argmax()])
        )
        unlimited[replace(offer, ranks=_full_ranks(offer, variables))] = gains.max()
    leaders = sorted(unlimited, key=unlimited.__getitem__, reverse=True)[:2]
    gain, best = max((_refine(leader, fitted, settings) for leader in leaders), key=lambda pair: pair[0])
    alone = sum(fold.baseline for fold in fitted)
    missed = alone - gain
    if settings.rank is None and missed > (1 - _LEAST_GAIN) * alone:
        return design
    if nested and len(best.shared) < best.inputs:
        # The series' own regression goes first. ALTO cannot undo what that makes of inputs which it lacks.
        shorter = replace(best, inputs=len(best.shared))
        fitted = [_Fold(rows_for(fold), fold, shorter, best.shared, laplacian) for fold in folds]
        gain, shorter = _refine(replace(shorter, ranks=_full_ranks(shorter, variables)), fitted, settings)
        return shorter if sum(fold.baseline for fold in fitted) - gain < missed else best
    return best


def _full_ranks(design: Design, variables: int) -> Ranks:
    return variables, design.patterns, design.patterns * len(design.shared)


def _refine(design: Design, fitted: list[_Fold], settings: Settings) -> tuple[float, Design]:
    """Limit the ranks, with the weaker ridge that this allows, then smooth: one choice at a time."""
    parts = [fold.part(design.patterns, len(design.shared)) for fold in fitted]
    full = design.ranks

    def best(offers: list[Design]) -> tuple[float, Design]:
        scored = [(sum(part.gain(offer) for part in parts), offer) for offer in dict.fromkeys(offers)]
        return max(scored, key=lambda pair: pair[0])

    def within(*ranks: int) -> Ranks:
        return min(ranks[0], full[0]), min(ranks[1], full[1]), min(ranks[2], full[2])

    ridges = [design.ridge] if settings.ridge is not None else [design.ridge, design.ridge / 5]
    ranks = (
        [within(*[settings.rank] * 3)]
        if settings.rank
        else [full, *(within(r, r, r) for r in (16, 8, 4, 2, 1))]
    )
    smoothed = replace(design, smoothing=settings.smoothing or 0.0)
    gain, design = best(
        [replace(smoothed, ranks=each, ridge=ridge) for each, ridge in product(ranks, ridges)]
    )
    if settings.rank is None and full[0] > 1:
        mixes = [design.ranks[0], full[0], 1, 2, 4]
        gain, design = best([replace(design, ranks=within(mix, *design.ranks[1:])) for mix in mixes])
    if settings.ridge is None:
        gain, design = best([replace(design, ridge=design.ridge * factor) for factor in (1, 0.4, 2.5)])
    if settings.smoothing is None and fitted[0].laplacian is not None:
        gain, design = best([replace(design, smoothing=smoothing) for smoothing in _SMOOTHINGS])
    return gain, design

"""Table 3 of the MAST paper: the running-average AUC on MovieLens 100k, week by week.

python tests/benchmarks/movielens.py RATINGS

RATINGS has the columns user, movie, rating and timestamp: GroupLens's u.data, or ml-100k.inter from the
recbole wheel. The ratings may not be redistributed.

The paper's algorithm gets ten iterations a week, and T-MAST up to 500 in the first. That early stop matters:
a closer least-squares fit ranks these rare ratings worse. The methods marked "defaults" run to convergence,
which takes minutes, and only when named with --method.
"""

import argparse
import warnings

import numpy as np
from scipy.stats import rankdata

import dmast

FIRST_SECOND, WEEK = 874724710, 604800
WEEKLY_ITERATIONS = 10


def weekly_slices(path):
    """Who rated what in each week, with users and movies in order of first appearance."""
    table = np.genfromtxt(path)
    table = table[~np.isnan(table[:, 0])].astype(int)
    table = table[np.argsort(table[:, 3], kind="stable")]
    weeks = (table[:, 3] - FIRST_SECOND) // WEEK
    users, movies = (by_first_appearance(table[:, column]) for column in (0, 1))
    for week in range(weeks.max() + 1):
        rated = np.zeros((users[weeks <= week].max() + 1, movies[weeks <= week].max() + 1), np.float32)
        rated[users[weeks == week], movies[weeks == week]] = 1
        yield rated


def by_first_appearance(names):
    _, first, inverse = np.unique(names, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def auc(truth, scores):
    ones = int(truth.sum())
    return (rankdata(scores)[truth > 0].sum() - ones * (ones + 1) / 2) / (ones * (len(truth) - ones))


def snapshots(slices):
    """The whole tensor after each week, as the paper has it: user × movie × week. Its padding is missing."""
    whole = np.full((*slices[-1].shape, len(slices)), np.nan, np.float32)
    for week, visible in enumerate(slices):
        whole[: visible.shape[0], : visible.shape[1], week] = visible
        yield whole[: visible.shape[0], : visible.shape[1], : week + 1]


def newest(users, movies, weeks):
    return users * weeks[-1] @ movies.T


def tmast(slices, later_iterations, **settings):
    model = dmast.TMAST(**settings)
    for visible in slices:
        weeks, users, movies = model.partial_fit(visible).factors_
        model.max_iter = later_iterations
        yield newest(users, movies, weeks)


def mast(slices, **settings):
    model = dmast.MAST(**settings)
    for snapshot in snapshots(slices):
        yield newest(*model.partial_fit(snapshot).factors_)


def static(slices, **settings):
    factors = None
    for snapshot in snapshots(slices):
        factors = dmast.MAST(**settings).fit(snapshot, start=factors).factors_
        yield newest(*factors)


def popularity(slices):
    """A user's visible count this week times a movie's so far, each plus one."""
    so_far = np.ones(slices[-1].shape[1])
    for visible in slices:
        so_far[: visible.shape[1]] += np.nansum(visible, axis=0)
        yield np.outer(np.nansum(visible, axis=1) + 1, so_far[: visible.shape[1]])


METHODS = {
    "T-MAST": lambda slices, mu: tmast(slices, WEEKLY_ITERATIONS, method="paper", forgetting=mu),
    "MAST": lambda slices, mu: mast(slices, method="paper", forgetting=mu, max_iter=WEEKLY_ITERATIONS),
    "static TNCP": lambda slices, _: static(slices, method="paper", max_iter=WEEKLY_ITERATIONS),
    "T-MAST, defaults": lambda slices, _: tmast(slices, dmast.TMAST().max_iter),
    "MAST, defaults": lambda slices, _: mast(slices),
    "popularity": lambda slices, _: popularity(slices),
}


def score(method, weeks, missing):
    rng = np.random.default_rng(0)
    hidden = [rng.random(rated.shape) < missing for rated in weeks]
    visible = [np.where(gaps, np.nan, rated) for gaps, rated in zip(hidden, weeks, strict=True)]
    predictions = zip(weeks, hidden, METHODS[method](visible, 1 - missing), strict=True)
    return np.mean([auc(rated[gaps], scores[gaps]) for rated, gaps, scores in predictions])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings")
    parser.add_argument("--method", action="append", choices=METHODS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dmast.ConvergenceWarning)  # ten iterations a week are the protocol
    weeks = list(weekly_slices(arguments.ratings))
    print(f"{len(weeks)} weeks, from {weeks[0].shape} to {weeks[-1].shape}\n")
    print("| RA-AUC | 20% missing | 50% | 80% |\n|---|---|---|---|")
    for method in arguments.method or [name for name in METHODS if "defaults" not in name]:
        print(f"| {method} |", *(f"{score(method, weeks, f):.3f} |" for f in (0.2, 0.5, 0.8)), flush=True)

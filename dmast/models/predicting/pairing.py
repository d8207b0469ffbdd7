"""One panel of an `Ensemble`: its members beside its observations, step by step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmast.algebra.predict.ensemble import Blend, Pairs, estimate, fit_blend, update_blend
from dmast.errors import DmastError
from dmast.models.predicting.budget import REGROWTH, Job, Lengths, Slabs, is_kept, sample_of
from dmast.models.predicting.members import Member
from dmast.models.predicting.panel import Panel
from dmast.models.predicting.survey import Rules, Survey, refuse_markers, survey


@dataclass(frozen=True, eq=False)
class Sources:
    """Members, after the observations if there are any, at shared steps."""

    panel: Panel
    members: list[Member]
    steps: list[np.ndarray]  # for each source, its own number of each shared step, or -1
    days: np.ndarray

    def read(self, at: slice) -> np.ndarray:
        shape = (len(self.members), self.panel.variables, len(self.days[at]), self.panel.cells)
        values = np.full(shape, np.nan, np.result_type(*(member.dtype for member in self.members)))
        for out, member, steps in zip(values, self.members, self.steps, strict=True):
            member.read_into(out, self.panel, steps[at])
        return values


@dataclass(frozen=True, eq=False)
class Pairing:
    panel: Panel
    survey: Survey
    blend: Blend
    units: list[list[str]]  # of each member's fields
    learned: np.ndarray  # the days taken in
    kept: np.ndarray | None  # their values, while they are few
    chosen_at: int


def fewest_steps(members: int) -> int:
    return max(10, 2 * members + 2)


def lengths_for(sources: Sources, labels: list, job: Job) -> Lengths:
    count, series = 1 + len(labels), sources.panel.variables * sources.panel.cells
    settings = job.bounded(count * series).settings
    floats = 3 * count**2 + 3 * settings.patterns + count * (settings.terms + 2) * settings.terms
    chunk = max(member.chunk_bytes for member in sources.members)
    return job.plan(8 * series * floats, count * series, len(sources.days), 8 * count * series, chunk)


def fit_pairing(
    sources: Sources,
    labels: list,
    rules: Rules,
    year: float | None,
    job: Job,
    similarity: Any,
    earlier: Pairing | None = None,
) -> Pairing:
    """Choose and fit on `sources`, and on all the steps that an `earlier` pairing has kept."""
    panel, count = sources.panel, len(sources.members)
    before = 0 if earlier is None else len(earlier.learned)
    days = sources.days if earlier is None else np.concatenate([earlier.learned, sources.days])

    def read(at: slice) -> list[np.ndarray]:
        new = sources.read(slice(max(at.start - before, 0), max(at.stop - before, 0)))
        return [
            new
            if earlier is None or earlier.kept is None
            else np.concatenate([earlier.kept[:, :, at], new], 2)
        ]

    lengths = lengths_for(Sources(panel, sources.members, sources.steps, days), labels, job)
    raw = Slabs(read, lambda arrays, days: Pairs(arrays[0], days), days, lengths, job.progress)
    found, usable = _survey(panel, labels, rules, raw)
    if usable.sum() < fewest_steps(count - 1):
        raise DmastError(
            f"only {usable.sum()} steps have both observations and members, and {count - 1} members need "
            f"{fewest_steps(count - 1)}; give a longer history"
        )

    def passes() -> Iterator[Pairs]:
        return filter(lambda pairs: len(pairs.days), (_modelled(found, pairs) for pairs in raw()))

    cells, sampled_steps = sample_of(found.count, int(usable.sum()), count * panel.variables)
    laplacian = panel.laplacian(np.arange(panel.cells)[found.cells][cells], similarity)
    settings = job.bounded(count * panel.variables * panel.cells).settings
    blend = fit_blend(passes, cells, sampled_steps, year, laplacian, settings)
    small = is_kept(count * panel.variables * panel.cells, len(days), len(days))
    kept = read(slice(0, len(days)))[0][:, :, usable] if small else None
    units = [member.units for member in sources.members[1:]]
    return Pairing(panel, found, blend, units, days[usable], kept, int(usable.sum()))


def advance_pairing(
    pairing: Pairing, sources: Sources, labels: list, year: float | None, job: Job, similarity: Any
) -> Pairing:
    panel, found, blend, kept = pairing.panel, pairing.survey, pairing.blend, pairing.kept
    grown = len(pairing.learned) + len(sources.days) >= REGROWTH * pairing.chosen_at
    if kept is not None and (grown or found.lacks(sources.read(slice(None))[0])):
        return fit_pairing(sources, labels, found.rules, year, job, similarity, pairing)
    learned, lengths = pairing.learned, lengths_for(sources, labels, job)
    for pairs in Slabs(
        lambda at: [sources.read(at)], lambda a, days: Pairs(a[0], days), sources.days, lengths
    )():
        found, usable = found.including(panel, pairs.values[0]), _usable(pairs.values)
        _refuse_markers(panel, labels, pairs.values[1:])
        if usable.any():
            blend = update_blend(blend, _modelled(found, pairs))
            learned = np.concatenate([learned, pairs.days[usable]])
            kept = None if kept is None else np.concatenate([kept, pairs.values[:, :, usable]], axis=2)
    return Pairing(panel, found, blend, pairing.units, learned, kept, pairing.chosen_at)


def estimate_steps(pairing: Pairing, sources: Sources, labels: list, work: int, at: slice) -> np.ndarray:
    """The estimate and its error at some steps, as (2, variables, steps, cells)."""
    panel, found = pairing.panel, pairing.survey
    members, days = sources.read(at), sources.days[at]
    _refuse_markers(panel, labels, members)
    result = np.empty((2, *members.shape[1:]), panel.dtype)
    for start in range(0, len(days), work):
        part = slice(start, start + work)
        values, error = estimate(
            pairing.blend, members[:, :, part, found.cells].astype(np.float64), days[part]
        )
        result[:, :, part] = found.spread(panel, values, clip=True), found.spread(panel, error)
    return result


def _survey(panel: Panel, labels: list, rules: Rules, raw: Slabs[Pairs]) -> tuple[Survey, np.ndarray]:
    usable, present = [], np.zeros(len(labels), bool)

    def observations() -> Iterator[np.ndarray]:
        for pairs in raw():
            usable.append(_usable(pairs.values))
            _refuse_markers(panel, labels, pairs.values[1:])
            present[:] |= (~np.isnan(pairs.values[1:]) & ~np.isnan(pairs.values[0])).any(axis=(1, 2, 3))
            yield pairs.values[0]

    found, _ = survey(panel, rules, observations())
    if not present.all():
        raise DmastError(
            f"member {labels[present.argmin()]} has no value where there are observations; leave it out"
        )
    return found, np.concatenate(usable)


def _refuse_markers(panel: Panel, labels: list, members: np.ndarray) -> None:
    for label, values in zip(labels, members, strict=True):
        refuse_markers(panel, values, f" of member {label}")


def _usable(values: np.ndarray) -> np.ndarray:
    """The steps at which there is something to learn."""
    known = ~np.isnan(values)
    return (known[0] & known[1:].any(axis=0)).any(axis=(0, 2))


def _modelled(found: Survey, pairs: Pairs) -> Pairs:
    usable = _usable(pairs.values)
    values = pairs.values[:, :, usable][..., found.cells]
    return Pairs(np.where(found.seen[:, None, found.cells], values, np.float64(np.nan)), pairs.days[usable])

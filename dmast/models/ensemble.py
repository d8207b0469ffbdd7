"""`Ensemble`: several models' output combined into an estimate of the observations, learning online."""

import uuid
from dataclasses import replace
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from dmast.algebra.alto.regression import Exact, Sums
from dmast.algebra.alto.tucker import Tucker
from dmast.algebra.predict.cycles import Cycles, Terms
from dmast.algebra.predict.ensemble import Blend, Climates, influence
from dmast.algebra.predict.local import Local
from dmast.algebra.predict.model import Design, Model
from dmast.algebra.predict.scores import Scores
from dmast.blocks.budget import Memory
from dmast.blocks.census import Extremes
from dmast.blocks.running import Progress
from dmast.errors import DmastError
from dmast.labels import Data, Source, history_line, read
from dmast.labels.align import check_units
from dmast.labels.periods import Clock
from dmast.models.predicting.budget import Job
from dmast.models.predicting.checks import checked_settings, lasting
from dmast.models.predicting.members import (
    MEMBER,
    Member,
    member_dim,
    observations_of,
    on_panel,
    open_members,
)
from dmast.models.predicting.pairing import (
    Pairing,
    Sources,
    advance_pairing,
    estimate_steps,
    fit_pairing,
    lengths_for,
)
from dmast.models.predicting.panel import Panel, named_like, numbered, observed_part, only, panels_of
from dmast.models.predicting.results import choices_of, merged, rmse_of, scores_of
from dmast.models.predicting.survey import Rules, Survey
from dmast.models.predicting.timeline import all_steps, shared_steps
from dmast.models.records import RecordEstimator


class Ensemble(RecordEstimator):
    """Estimate observations from members: a weight for each member at each place, and ALTO on the rest.

    Members are one source with the dimension "member", or a list or dict of sources. They are matched to
    the observations by label, or interpolated from a latitude-longitude grid, and each loses its own mean
    and cycles. The settings are those of `Forecaster`: what is None is chosen by rolling validation.
    """

    _records = (
        *(Pairing, Panel, Survey, Rules, Extremes, Clock, Blend, Climates, Scores),
        *(Cycles, Terms, Model, Design, Local, Exact, Sums, Tucker),
    )
    pairings_: list[Pairing]
    members_: list  # their labels
    clock_: Clock
    reading_: dict[str, Any]

    def __init__(
        self,
        *,
        rank: int | None = None,
        ridge: float | None = None,
        smoothing: float | None = None,
        similarity: Any = None,
        forgetting: float = 1.0,
        memory: Memory = None,
    ) -> None:
        self.rank, self.ridge, self.smoothing, self.similarity = rank, ridge, smoothing, similarity
        self.forgetting, self.memory = forgetting, memory

    def fit(
        self, members: Any, observed: Source, *, progress: Progress | None = None, **reading: Any
    ) -> Self:
        """Learn from the steps that both have. `reading` are the options of `dmast.fill` for reading."""
        job, shared = self._job(progress), lasting(reading)
        data = _observations(observed, reading)
        opened, labelled = open_members(members, shared)
        clock, labels = Clock.of(numbered(data).dataset.variables[data.time]), list(opened)
        days, steps = shared_steps(clock, data, opened, np.empty(0))
        data, pairings = numbered(data), []
        for panel in panels_of(data):
            rules = Rules.of(panel, data)
            sources = [observations_of(panel, observed_part(panel, data.dataset))]
            sources += [on_panel(panel, data.fields, *each, rules.cells) for each in opened.items()]
            paired = Sources(panel, sources, steps, days)
            pairings.append(fit_pairing(paired, labels, rules, clock.year, job, self.similarity))
        self.pairings_, self.members_, self.labelled_ = pairings, labels, labelled
        self.clock_, self.reading_ = clock, shared
        return self

    def partial_fit(self, members: Any, observed: Source, **reading: Any) -> Self:
        """Learn from the steps that are new, in any order. Steps that were taken in before are skipped."""
        if not self._is_fitted():
            return self.fit(members, observed, **reading)
        job, opened = self._job(None), self._open(members)
        data = _observations(
            named_like(observed, self._names(), self.pairings_[0].panel.time), self.reading_ | reading
        )
        if not set(self._names()) & set(data.fields):
            raise DmastError(f"the observations are {', '.join(data.fields)}, not {', '.join(self._names())}")
        pairings = []
        for pairing in self.pairings_:
            panel = pairing.panel
            days, steps = shared_steps(self.clock_, data, opened, pairing.learned)
            if len(days) and set(panel.names) & set(data.fields):
                own = numbered(data)
                time = own.dataset.variables[own.time]
                conformed = panel.conform(own, xr.Variable(panel.time, time.values, time.attrs))
                sources = [
                    observations_of(panel, observed_part(panel, conformed)),
                    *self._placed(pairing, opened),
                ]
                paired = Sources(panel, sources, steps, days)
                pairing = advance_pairing(
                    pairing, paired, self.members_, self.clock_.year, job, self.similarity
                )
            pairings.append(pairing)
        self.pairings_ = pairings
        return self

    def predict(self, members: Any, *, history: str | None = None) -> xr.Dataset:
        """NAME and NAME_error, named and placed as the observations, at every step that the members have.

        The result is lazy unless the members are in memory.
        """
        self._require_fitted()
        opened = {label: numbered(data) for label, data in self._open(members).items()}
        times, days, steps = all_steps(self.clock_, opened)
        lazy = any(cube.backing != "memory" for data in opened.values() for cube in data.cubes)
        parts = []
        for pairing in self.pairings_:
            panel = pairing.panel
            sources = Sources(panel, self._placed(pairing, opened), steps, days)
            lengths = lengths_for(sources, self.members_, self._job(None))
            block = partial(_block, partial(estimate_steps, pairing, sources, self.members_, lengths.work))
            length = min(lengths.read, 8 * lengths.work)
            chunks = da.core.normalize_chunks(
                (-1, -1, length, -1), (2, panel.variables, len(days), panel.cells)
            )
            meta = np.empty((0,) * 4, panel.dtype)
            result = da.map_blocks(block, chunks=chunks, meta=meta, name=f"ensemble-{uuid.uuid4().hex}")
            result = result if lazy else result.compute(scheduler="synchronous")
            time = xr.Variable(panel.time, times.values, times.attrs, times.encoding)
            line = history or history_line("dmast.Ensemble")
            parts.append(panel.label(result[0], result[1], time, line, "ensemble estimate"))
        return merged(parts, self.choices_)

    @property
    def influence_(self) -> xr.Dataset:
        """For each field, member and place: the deviation of what the member adds, as a share of all."""
        self._require_fitted()
        parts = []
        for pairing in self.pairings_:
            panel = pairing.panel
            shares = pairing.survey.spread(panel, influence(pairing.blend)).astype(np.float32)
            fields = {name: panel.unstack(name, shares) for name in panel.names}
            for name, field in fields.items():
                field.attrs = {"long_name": f"influence of each member on {name}", "units": "1"}
            part = panel.at(xr.Variable(panel.time, self.members_), fields)[panel.names]
            parts.append(part.drop_attrs(deep=False).rename({panel.time: MEMBER}))
        return merged(parts, {})

    @property
    def choices_(self) -> dict[str, dict[str, Any]]:
        """For each field: its cycles, and ALTO's rank, patterns, ridge and smoothing."""
        self._require_fitted()
        each = [
            choices_of(p.panel, p.blend.model.design, p.blend.climates.cycles[0].terms)
            for p in self.pairings_
        ]
        return {name: chosen for choices in each for name, chosen in choices.items()}

    @property
    def scores_(self) -> xr.Dataset:
        """`rmse` and `skill` by variable and estimator, from the rolling validation of the last choice."""
        self._require_fitted()
        rmse = [rmse_of(p.panel, p.survey.seen, p.blend.scores, "corrected mean") for p in self.pairings_]
        return scores_of(rmse).isel(lead=0)

    def _open(self, members: Any) -> dict[Any, Data]:
        """The members in the model's order."""
        opened, labelled = open_members(members, self.reading_)
        by_label = set(opened) == set(self.members_)
        if len(opened) != len(self.members_) or (labelled and self.labelled_ and not by_label):
            theirs, ours = (", ".join(map(str, labels)) for labels in (opened, self.members_))
            raise DmastError(f"the members are {theirs}, but the model was fitted on {ours}; give the same")
        return {label: opened[label] for label in self.members_} if by_label else opened

    def _placed(self, pairing: Pairing, opened: dict[Any, Data]) -> list[Member]:
        panel, placed = pairing.panel, []
        for (label, data), units in zip(opened.items(), pairing.units, strict=True):
            placed.append(on_panel(panel, self._names(), label, data, pairing.survey.rules.cells))
            for name, *pair in zip(panel.names, units, placed[-1].units, strict=True):
                ours, theirs = (xr.Variable((), 0, {"units": each}) for each in pair)
                check_units(f"{name} of member {label}", ours, theirs, "the model")
        return placed

    def _names(self) -> list[str]:
        return [name for pairing in self.pairings_ for name in pairing.panel.names]

    def _job(self, progress: Progress | None) -> Job:
        return Job(
            checked_settings(self.rank, self.ridge, self.smoothing, self.forgetting), self.memory, progress
        )

    def _summary(self) -> str:
        steps = len(self.pairings_[0].learned)
        return f"{', '.join(self._names())} from {len(self.members_)} members, on {steps:,} steps"


def _block(estimate: Any, block_info: dict) -> np.ndarray:
    return estimate(slice(*block_info[None]["array-location"][2]))


def _observations(observed: Source, reading: dict[str, Any]) -> Data:
    """The observed fields. Members that lie in the same file are not among them."""
    data = read(observed, **reading)
    dim = member_dim(data) or MEMBER
    names = [name for name in data.fields if dim not in data.dataset[name].dims]
    if not names:
        raise DmastError(f"the observations have the dimension {dim!r}; give the members first")
    dataset = data.dataset.drop_dims(dim, errors="ignore").drop_vars(MEMBER, errors="ignore")
    return replace(only(data, names), dataset=dataset)

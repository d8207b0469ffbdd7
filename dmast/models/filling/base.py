"""The part of `Filler` that works on the model's own labels, which is what `fill` and `update` build on."""

import math
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import xarray as xr
from zarr.abc.store import Store

from dmast.blocks.budget import Memory
from dmast.blocks.plan import Plan
from dmast.blocks.running import Progress
from dmast.labels import Cube, Data, read
from dmast.labels.times import Duration
from dmast.models.estimator import Estimator
from dmast.models.filling import fitting, matching
from dmast.models.filling.learning import Earlier
from dmast.models.filling.options import Bounds, Options
from dmast.models.filling.results import Filling
from dmast.models.filling.session import Session, open_sessions
from dmast.models.filling.state import Arrays, Group, Shelf

_READING = ("variables", "time", "space", "missing", "mask")
_EMPTY_DAYS_KEPT = 4096


class FillerBase(Estimator):
    """Holds the settings and the learned state, and runs the passes."""

    groups_: list[Group]
    shelf_: Shelf  # the tiles' models
    time_: str
    steps_: int  # learned so far
    chosen_at_: int  # steps learned when the model was last chosen
    empty_days_: np.ndarray  # the latest steps that had no observation
    recent_: xr.Dataset | None  # the labels, and the last steps as context for the next

    def __init__(
        self,
        *,
        rank: int | None = None,
        layout: str | None = None,
        log: bool | None = None,
        residual: bool | None = None,
        together: bool | None = None,
        forgetting: float = 1.0,
        max_gap: Duration | None = None,
        limits: Bounds | Mapping[str, Bounds] | None = None,
        tile: int | None = None,
        slab: int | None = None,
        memory: Memory = None,
        variables: str | Sequence[str] | None = None,
        time: str | None = None,
        space: str | Sequence[str] | None = None,
        missing: float | Sequence[float] | None = (),
        mask: str | os.PathLike | xr.DataArray | None = None,
    ) -> None:
        self.rank, self.layout, self.log, self.residual, self.together = rank, layout, log, residual, together
        self.forgetting, self.max_gap, self.limits = forgetting, max_gap, limits
        self.tile, self.slab, self.memory = tile, slab, memory
        self.variables, self.time, self.space, self.missing, self.mask = variables, time, space, missing, mask
        self._template: Sequence[Group] = ()  # groups whose masks and days of joining a fit keeps

    def summary(self) -> dict[str, dict[str, Any]]:
        """For each variable: what was chosen, its held-out error, its limits, and its tiles and slabs."""
        self._require_fitted()
        limits = self._options(self.names_).limits
        return {name: own for group in self.groups_ for name, own in group.summary(limits).items()}

    @property
    def names_(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups_ for name in group.names)

    @property
    def max_gap_days_(self) -> float | None:
        return self._options(self.names_).max_gap

    @property
    def reading_(self) -> dict[str, Any]:
        """The keywords with which `labels.read` reads later data as the first were read."""
        return {
            "variables": list(self.names_),
            "time": self.time,
            "space": self.space,
            "missing": self.missing,
        }

    def read(self, data: Any) -> Data:
        """Open and clean `data` with this Filler's settings."""
        return read(matching.with_labels(data), **{name: getattr(self, name) for name in _READING})

    def plan(self, data: Data, stored: bool) -> list[Plan]:
        """The plan of each group of variables, for a result that is `stored` or not. No value is read."""
        return [planned for *_, planned in self._start(data, None if stored else {}, stored, None)]

    def fit_for_filling(
        self,
        data: Data,
        shelf: Shelf | None = None,
        scratch: Store | None = None,
        progress: Progress | None = None,
    ) -> Filling:
        """Fit, and return what can fill the same data without counting them again.

        The tiles' models go on `shelf`, and a source with unsuitable chunks is copied to `scratch`.
        """
        options, shelf = self._options(data.fields), {} if shelf is None else shelf
        started = self._start(data, shelf, scratch is not None, progress)
        counted = [
            fitting.count(session, group, planned, options, scratch) for session, group, planned in started
        ]
        fitting.refuse_empty([group for group, _ in counted])
        parts = [
            (session, fitting.fit_group(session, group, planned, census, data.year, options, shelf))
            for (session, _, planned), (group, census) in zip(started, counted, strict=True)
        ]
        filling = Filling(data, parts, shelf, options)
        self.groups_, self.shelf_, self.time_ = [group for _, group in parts], shelf, data.time
        self.steps_ = self.chosen_at_ = len(data.days)
        self.empty_days_, self.recent_ = _empty_days([session for session, _ in parts], np.empty(0)), None
        return filling

    def advance(
        self,
        window: xr.Dataset | Data,
        fresh: np.ndarray,
        moved: Mapping[str, np.ndarray] | None = None,
        shelf: Shelf | None = None,
        since: float | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """A new Filler that has also learned the `fresh` steps of `window`, with its tiles on `shelf`.

        `moved` has the old place of each position, or -1, for the dimensions that have grown. New positions
        are filled from the day `since`: by default, from the first fresh step.
        """
        data, shelf = self._read_window(window), {} if shelf is None else shelf
        options, fresh = self._options(self.names_), np.asarray(fresh, bool)
        grown = self._grown(data, moved or {}, float(data.days[fresh.argmax()]) if since is None else since)
        sessions = open_sessions([cube for cube, *_ in grown], data.days, self.memory, progress)
        parts = [
            (session, fitting.recount(session, group, options, shelf, fresh))
            for session, (_, group, _) in zip(sessions, grown, strict=True)
        ]
        for (session, group), (*_, ancestry) in zip(parts, grown, strict=True):
            fitting.learn_group(session, group, options, shelf, Earlier(self.shelf_, fresh, ancestry))
        filler = copy(self)
        filler.groups_, filler.shelf_ = [group for _, group in parts], shelf
        filler.steps_ += int(fresh.sum())
        filler.empty_days_ = _empty_days(sessions, self.empty_days_)
        return filler

    def complete_into(
        self,
        window: xr.Dataset | Data,
        sinks: Mapping[str, Any],
        chunks: Mapping[str, Any],
        steps: slice | None = None,
        progress: Progress | None = None,
    ) -> dict[str, dict[str, int]]:
        """Fill `steps` of a window on the model's labels, into `sinks`. Return the counts of the flags.

        `chunks` has the length of the sinks' chunks along each dimension, or that for each variable.
        """
        data = self._read_window(window)
        filling = self._filling(data, True, progress)
        filling.write(sinks, chunks, range(len(data.days))[steps or slice(None)])
        return filling.counts

    def fresh_copy(self) -> Self:
        """A Filler with these settings, masks and days of joining, that has learned nothing."""
        filler = type(self)(**self.get_params())
        filler.mask, filler.variables, filler.time = None, list(self.names_), self.time_
        filler._template = self.groups_
        return filler

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """All but the tiles' models and the recent steps, as strict JSON and a few numeric arrays."""
        self._require_fitted()
        groups = [group.to_plain() for group in self.groups_]
        description = {
            "settings": self._plain_settings() | {"variables": list(self.names_)},
            "groups": [own for own, _ in groups],
            "time": self.time_,
            "steps": self.steps_,
            "chosen_at": self.chosen_at_,
        }
        arrays = {name: array for _, own in groups for name, array in own.items()}
        return description, arrays | {"empty_days": self.empty_days_}

    @classmethod
    def from_state(cls, description: dict, arrays: Arrays, shelf: Shelf, memory: Memory = None) -> Self:
        filler = cls(**description["settings"], memory=memory)
        filler._adopt(description, arrays, shelf)
        return filler

    def _adopt(self, description: dict, arrays: Arrays, shelf: Shelf) -> None:
        self.groups_ = [Group.from_plain(n, own, arrays) for n, own in enumerate(description["groups"])]
        self.time_, self.steps_, self.chosen_at_ = (description[k] for k in ("time", "steps", "chosen_at"))
        self.shelf_, self.empty_days_, self.recent_ = shelf, arrays["empty_days"], None

    def _plain_settings(self) -> dict[str, Any]:
        """The settings that outlast a fit. The mask is part of the learned state."""
        options = self._options(self.names_)
        limits = {n: [b if math.isfinite(b) else None for b in pair] for n, pair in options.limits.items()}
        missing = [] if self.missing is None else np.ravel(self.missing).astype(float).tolist()
        return asdict(options.settings) | {
            "max_gap": options.max_gap,
            "limits": limits or None,
            "tile": options.tile,
            "slab": options.slab,
            "time": self.time,
            "space": self.space if self.space is None or isinstance(self.space, str) else list(self.space),
            "missing": [value for value in missing if math.isfinite(value)],
        }

    def _options(self, names: Sequence[str]) -> Options:
        return Options.of(self.get_params(), names)

    def _start(
        self, data: Data, shelf: Shelf | None, stored: bool, progress: Progress | None
    ) -> list[tuple[Session, Group, Plan]]:
        """Plan every group before any is read, so that a job that cannot fit is refused at once."""
        options, earlier = self._options(data.fields), {group.names: group for group in self._template}
        sessions = open_sessions(data.cubes, data.days, self.memory, progress)
        groups = [fitting.new_group(n, c, options, earlier.get(c.names)) for n, c in enumerate(data.cubes)]
        return list(
            zip(sessions, groups, fitting.plan_fit(sessions, groups, options, shelf, stored), strict=True)
        )

    def _read_window(self, window: xr.Dataset | Data) -> Data:
        self._require_fitted()
        return read(window, variables=list(self.names_), time=self.time_, space=self.space)

    def _grown(self, data: Data, moved: Mapping, since: float) -> list[tuple[Cube, Group, list | None]]:
        options, cubes = self._options(self.names_), [matching.cube_for(data, g) for g in self.groups_]
        return [
            (cube, *fitting.grow_group(group, cube, moved, since, options))
            for cube, group in zip(cubes, self.groups_, strict=True)
        ]

    def _filling(self, data: Data, census: bool, progress: Progress | None) -> Filling:
        """Make ready to fill data on the model's labels. Without a `census`, none of them is read yet."""
        options, grown = self._options(self.names_), self._grown(data, {}, -math.inf)
        sessions = open_sessions([cube for cube, *_ in grown], data.days, self.memory, progress)
        parts = []
        for session, (_, group, _) in zip(sessions, grown, strict=True):
            if census:
                group = replace(fitting.recount(session, group, options, self.shelf_), seen=group.seen)
            else:
                session.empty = np.isin(data.days, self.empty_days_)[:, None].repeat(len(group.names), axis=1)
            parts.append((session, group))
        return Filling(data, parts, self.shelf_, options, counted=census)


def _empty_days(sessions: Sequence[Session], earlier: np.ndarray) -> np.ndarray:
    """The days on which nothing was observed, with those of `earlier` that the sessions do not cover."""
    days = sessions[0].days
    empty = np.all([session.empty.all(axis=1) for session in sessions if session.empty is not None], axis=0)
    return np.union1d(np.setdiff1d(earlier, days), days[empty])[-_EMPTY_DAYS_KEPT:]

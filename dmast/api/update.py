"""`update`: take new or revised data into a store."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dmast.blocks.budget import Memory, active_client, find_budget
from dmast.blocks.running import Progress
from dmast.blocks.workers import check_workers
from dmast.errors import DmastError
from dmast.labels import history_line
from dmast.labels.align import align
from dmast.labels.opening import expand
from dmast.labels.parts import GridError
from dmast.labels.reading import Source
from dmast.labels.times import format_time
from dmast.models.filler import Filler
from dmast.models.filling.options import Options
from dmast.store import refilling
from dmast.store.blockwise import Runner
from dmast.store.growing import stage
from dmast.store.intake import compared_steps, read_input, refuse_far_steps, refuse_other_scale
from dmast.store.living import open_store, read_facts
from dmast.store.lock import Lock
from dmast.store.merge import Merge, merge, unchanged
from dmast.store.model import read_model, save_model
from dmast.store.output import explaining
from dmast.store.place import PathLike, Place
from dmast.store.publish import settle, writing
from dmast.store.windows import READ

_SETTINGS = ("rank", "layout", "log", "residual", "together", "forgetting", "max_gap", "limits")


@dataclass(frozen=True)
class Update:
    """What an update did."""

    added: dict[str, int] = field(default_factory=dict)  # new labels along each dimension
    revised: int = 0  # old steps whose observations changed
    refilled: int = 0  # steps whose gaps were filled, for the first time or again
    refitted: bool = False
    searched_from: str | None = None  # the date before which the input was not searched for revisions

    @property
    def changed(self) -> bool:
        return bool(self.refilled)

    def __add__(self, later: "Update") -> "Update":
        return Update(
            dict(Counter(self.added) + Counter(later.added)),
            self.revised + later.revised,
            self.refilled + later.refilled,
            self.refitted or later.refitted,
            later.searched_from or self.searched_from,
        )

    def __str__(self) -> str:
        added = ", ".join(f"{dim} +{count}" for dim, count in self.added.items())
        parts = [
            added and f"added {added}",
            self.revised and f"revised {_steps(self.revised)}",
            self.refitted and "chose and fitted the model again",
            f"filled {_steps(self.refilled)}" if self.changed else "nothing new",
            self.searched_from and f"did not look for revisions before {self.searched_from} (see --since)",
        ]
        return "; ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class _Request:
    """The arguments of `update` that say how to take an input."""

    since: Any
    refit: bool | None
    missing: Any
    settings: dict[str, Any]
    memory: Memory
    history: str


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def update(
    store: PathLike,
    source: Source | None = None,
    *,
    since: Any = None,
    refit: bool | None = None,
    missing: float | Sequence[float] | None = (),
    memory: Memory = None,
    wait: float = 600.0,
    storage_options: dict[str, Any] | None = None,
    progress: Progress | None = None,
    history: str | None = None,
    **settings: Any,
) -> Update:
    """Take `source` into a store that `fill` wrote: new steps, cells, stations, levels and revisions.

    `source` is only the new data, or the whole grown source. Of a source that spans the store, only new
    labels and the last 8 steps are read, unless `since` is an earlier date or "all". The model learns the
    new steps, and the 7 steps on either side of any change are filled again. The cost does not depend on the
    length of the record.

    `refit` chooses and fits the model again from all stored observations. By default that happens when the
    record has doubled, when new cells bring a long history, and when one of the model's `settings` (those of
    `fill`) is changed. Only with `refit=True` is a step taken that lies years outside the record.

    The store changes all at once or not at all; inputs that differ in their cells make several such changes.
    `wait` is how many seconds to wait for another writer.
    """
    if unknown := settings.keys() - _SETTINGS:
        raise TypeError(f"update() got an unexpected keyword argument {min(unknown)!r}")
    settings = {name: value for name, value in settings.items() if value is not None}
    if source is None and not refit and not settings:
        raise DmastError("there is nothing to do: give new data, or --refit (refit=True)")
    place, client = Place.of(store, storage_options), active_client()
    run = Runner(find_budget(memory, client), client, progress)
    request = _Request(since, refit, missing, settings, memory, history or history_line("dmast.update"))
    with explaining(place):
        settle(place, wait)
        read_facts(place)
        with writing(place, wait) as lock:
            check_workers(client, [place])
            return _take_in_turn(place, source, request, run, lock)


def _take_in_turn(place: Place, source: Source | None, request: _Request, run: Runner, lock: Lock) -> Update:
    """Take the source at once. Files that differ in their cells are halved until they no longer do."""
    try:
        return _take(place, source, request, run, lock)
    except GridError:
        items: Any = source if isinstance(source, list | tuple) else [source]
        items = [
            part for own in items for part in (expand([own]) if isinstance(own, str | os.PathLike) else [own])
        ]
    half, plain = len(items) // 2, replace(request, refit=request.refit and None, settings={})
    first = _take_in_turn(place, items[:half], plain, run, lock)
    return first + _take_in_turn(place, items[half:], request, run, lock)


def _take(place: Place, source: Source | None, request: _Request, run: Runner, lock: Lock) -> Update:
    """Make one change to the store, and publish it."""
    stored, filler = open_store(place), read_model(place, request.memory)
    settings = _changed(filler, request.settings, request.refit)
    if source is None:
        merged, searched_from = unchanged(stored), None
    else:
        data = read_input(source, stored, filler, request.missing, run)
        check_workers(run.client, data.paths[:1] + data.paths[-1:])
        alignment = align(stored.dataset, data, stored.time, f"the store {place}")
        refuse_other_scale(data, stored, filler)
        if not request.refit:
            refuse_far_steps(alignment, stored.time)
        compared, searched_from = compared_steps(alignment, stored.time, request.since, filler.empty_days_)
        merged = merge(stored, alignment, list(data.fields), compared, run)
    refit = bool(settings or _is_due(merged, filler)) if request.refit is None else request.refit
    if not (refit or merged.touched.size or merged.grown):
        return Update(searched_from=searched_from)
    staged = stage(merged, filler.groups_, run, keep_filled=not refit)
    if refit:
        filler, refilled = refilling.refit(merged, filler, settings, staged, run), merged.steps
    else:
        filler, refilled = refilling.advance(merged, filler, staged, run)
    done = Update(merged.grown, len(merged.revised), refilled, refit, searched_from)
    last = asdict(done) | {"at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "history": request.history}
    facts = stored.facts | {"updates": stored.facts["updates"] + 1, "last_update": last}
    save_model(staged.place, filler, facts)
    lock.check()
    staged.publish(_attributes(merged, request.history))
    return done


def _changed(filler: Filler, settings: dict[str, Any], refit: bool | None) -> dict[str, Any]:
    """Those of `settings` that differ from the model's."""
    changed = {
        name: value
        for name, value in settings.items()
        if _meaning(filler, {name: value}) != _meaning(filler, {})
    }
    if changed and refit is False:
        raise DmastError(
            f"a change of {', '.join(changed)} takes a new fit; leave out --no-refit (refit=False)"
        )
    return changed


def _meaning(filler: Filler, settings: dict[str, Any]) -> Options:
    return Options.of(filler.get_params() | settings, filler.names_)


def _is_due(merged: Merge, filler: Filler) -> bool:
    """Whether the record has doubled, or new cells bring observations that no window would learn."""
    return merged.steps >= 2 * filler.chosen_at_ or bool(np.any(merged.backfilled < merged.steps - READ))


def _attributes(merged: Merge, line: str) -> dict[str, Any]:
    """The global attributes that change. Each update's line replaces the last, so `history` stays short."""
    attrs, last = merged.stored.dataset.attrs, merged.stored.facts["last_update"] or {}
    earlier = [own for own in str(attrs.get("history", "")).splitlines() if own != last.get("history")]
    changed = {"history": "\n".join([line, *earlier])}
    labels = merged.observed[merged.stored.time].values
    for name, label in (("time_coverage_start", labels[0]), ("time_coverage_end", labels[-1])):
        if name in attrs and merged.added.size:
            changed[name] = format_time(label).replace(" ", "T")
    return changed

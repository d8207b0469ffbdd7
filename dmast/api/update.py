"""`update`: take new or revised data into a store."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dmast.blocks.budget import Memory, active_client, find_budget
from dmast.blocks.running import Progress
from dmast.blocks.workers import check_workers
from dmast.errors import DmastError
from dmast.labels import history_line
from dmast.labels.align import align
from dmast.labels.reading import Source
from dmast.labels.times import format_time
from dmast.models.filler import Filler
from dmast.models.filling.options import Options
from dmast.store import refilling
from dmast.store.blockwise import Runner
from dmast.store.growing import stage
from dmast.store.intake import compared_steps, read_input
from dmast.store.living import open_store, read_facts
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

    def __str__(self) -> str:
        parts = ["added " + ", ".join(f"{dim} +{count}" for dim, count in self.added.items())] * bool(
            self.added
        )
        parts += [f"revised {_steps(self.revised)}"] * bool(self.revised)
        parts += ["chose and fitted the model again"] * self.refitted
        parts += [f"filled {_steps(self.refilled)}" if self.changed else "nothing new"]
        parts += [f"did not look for revisions before {self.searched_from} (see --since)"] * bool(
            self.searched_from
        )
        return "; ".join(parts)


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
    `fill`) is changed. The store changes all at once or not at all. `wait` is how many seconds to wait for
    another writer.
    """
    if unknown := settings.keys() - _SETTINGS:
        raise TypeError(f"update() got an unexpected keyword argument {min(unknown)!r}")
    settings = {name: value for name, value in settings.items() if value is not None}
    if source is None and not refit and not settings:
        raise DmastError("there is nothing to do: give new data, or --refit (refit=True)")
    place, client = Place.of(store, storage_options), active_client()
    run = Runner(find_budget(memory, client), client, progress)
    with explaining(place):
        settle(place, wait)
        read_facts(place)
        with writing(place, wait) as lock:
            stored, filler = open_store(place), read_model(place, memory)
            check_workers(client, [place])
            if source is None:
                merged, searched_from = unchanged(stored), None
            else:
                data = read_input(source, stored, filler, missing, run)
                check_workers(client, data.paths[:1] + data.paths[-1:])
                alignment = align(stored.dataset, data, stored.time, f"the store {place}")
                compared, searched_from = compared_steps(alignment, stored.time, since)
                merged = merge(stored, alignment, list(data.fields), compared, run)
            settings = _changed(filler, settings, refit)
            refit = bool(settings or _is_due(merged, filler)) if refit is None else refit
            if not (refit or merged.touched.size or merged.grown):
                return Update(searched_from=searched_from)
            staged = stage(merged, filler.groups_, run, keep_filled=not refit)
            if refit:
                filler, refilled = refilling.refit(merged, filler, settings, staged, run), merged.steps
            else:
                filler, refilled = refilling.advance(merged, filler, staged, run)
            done = Update(merged.grown, len(merged.revised), refilled, refit, searched_from)
            line = history or history_line("dmast.update")
            last = asdict(done) | {"at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "history": line}
            save_model(staged.place, filler, {"updates": stored.facts["updates"] + 1, "last_update": last})
            lock.check()
            staged.publish(_attributes(merged, line))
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

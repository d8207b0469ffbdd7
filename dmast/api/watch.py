"""Follow a glob or a growing Zarr store, and update a store from it."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from glob import has_magic
from typing import Any

import fsspec

from dmast.api.update import Update, update
from dmast.errors import DmastError
from dmast.labels.opening import matches
from dmast.labels.redact import redact, refuse_s3_keys
from dmast.store.intake import ALL, LAST
from dmast.store.living import read_facts
from dmast.store.lock import StoreError
from dmast.store.place import PathLike, Place
from dmast.store.publish import settle


@dataclass(frozen=True)
class Stamp:
    """What shows, without opening it, that a file or a Zarr store has changed."""

    changed: float
    size: int
    folder: bool


@dataclass(frozen=True)
class Event:
    """Some inputs were taken in, or could not be."""

    paths: tuple[str, ...]
    update: Update | None = None
    error: Exception | None = None

    @property
    def will_retry(self) -> bool:
        """Whether the fault lies with the store or the network, and not with the input."""
        return isinstance(self.error, StoreError | OSError | MemoryError)


class Watcher:
    """Each `poll` takes in the new or changed inputs that have been still since the last poll."""

    def __init__(self, store: PathLike, source: str, **options: Any) -> None:
        place = Place.of(store, options.get("storage_options"))
        settle(place)
        self._store, self._source, self._options = store, source, options
        self._written = datetime.fromisoformat(read_facts(place)["written"]).timestamp()
        self._seen: dict[str, Stamp] = {}
        self._done: dict[str, Stamp] = {}
        refuse_s3_keys(source)
        if not has_magic(source) and not Place.of(source).exists():
            raise DmastError(f"{redact(source)}: no such folder, file or store")

    def poll(self) -> Iterator[Event]:
        try:
            stamps = {path: stamp for path in matches(self._source) if (stamp := _stamp(path))}
        except OSError as error:
            yield Event((self._source,), error=error)
            return
        except ValueError:  # a folder with nothing in it yet
            stamps = {}
        ready = [
            path for path, stamp in stamps.items() if self._seen.get(path) == stamp != self._done.get(path)
        ]
        self._seen, self._done = stamps, {path: self._done[path] for path in stamps if path in self._done}
        ready.sort(key=lambda path: stamps[path].changed)  # so that the latest version of a step wins
        for since in (LAST, ALL):
            if paths := [path for path in ready if self._since(stamps[path]) == since]:
                yield from self._take(paths, since)

    def _since(self, stamp: Stamp) -> str:
        """Files older than the store's last change, and Zarr stores, are not searched for old revisions."""
        return LAST if stamp.folder or stamp.changed < self._written else ALL

    def _take(self, paths: list[str], since: str) -> Iterator[Event]:
        """Take the inputs in one update, or else each half of them, which singles out a bad one."""
        try:
            event = Event(tuple(paths), update(self._store, paths, since=since, **self._options))
        except Exception as error:
            error.__traceback__ = error.__context__ = error.__cause__ = None
            event = Event(tuple(paths), error=error)
        gc.collect()  # closes the inputs, which their producer may want to write again
        if event.error is not None and not event.will_retry and len(paths) > 1:
            yield from self._take(paths[: len(paths) // 2], since)
            yield from self._take(paths[len(paths) // 2 :], since)
            return
        if not event.will_retry:
            self._done |= {path: self._seen[path] for path in paths}
        yield event


def _stamp(path: str) -> Stamp | None:
    place = Place.of(path)
    files, inner = place.fs, place.path
    try:
        entries = [files.info(inner)]
        if folder := entries[0]["type"] == "directory":
            entries = list(files.find(inner, detail=True).values())
        changed = max((_changed(files, entry) for entry in entries), default=0.0)
    except FileNotFoundError:  # moved away since it was listed
        return None
    return Stamp(changed, sum(entry["size"] for entry in entries), folder)


def _changed(files: fsspec.AbstractFileSystem, entry: dict[str, Any]) -> float:
    """When a file was last written or arrived. A copy may keep its original's time, but not its inode's."""
    if isinstance(entry.get("mtime"), float):
        return float(max(entry["mtime"], entry.get("created", 0.0)))
    return float((entry.get("LastModified") or files.modified(entry["name"])).timestamp())

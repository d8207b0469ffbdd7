"""Change a Zarr store all at once or not at all.

Every new chunk is first written to a journal inside the store. One small file then commits the journal, and
its chunks move into place, the root's consolidated metadata last. A journal without that file is discarded;
one with it is replayed, as often as it takes.
"""

import json
import os
import uuid
from typing import Self

from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import WrapperStore

from dmast.store.place import ROOT, SCRATCH, Place, at_once


class Overlay(WrapperStore[Store]):
    """A store that keeps its writes to itself, and reads from `base` whatever it has not written."""

    def __init__(self, store: Store, base: Store) -> None:
        super().__init__(store)
        self._base = base

    def _with_store(self, store: Store) -> Self:
        return type(self)(store, self._base)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        own = await self._store.get(key, prototype, byte_range)
        return await self._base.get(key, prototype, byte_range) if own is None else own


class Journal:
    """The pending change of the store at `place`. Use it only while holding the store's lock."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.folder = place / f"{SCRATCH}journal"
        # A name of its own: a task of a failed change may still be running, and must not write into this one.
        self.files = self.folder / uuid.uuid4().hex
        self._record = self.folder / "commit.json"

    @property
    def committed(self) -> bool:
        return self._record.exists()

    def overlay(self) -> Store:
        """The store as it will be: writes go to the journal."""
        return Overlay(self.files.zarr(), self.place.zarr(read_only=True))

    def commit(self, replacing: str) -> None:
        """Publish the journal. Files under the folder `replacing` ("" for all) that it lacks are removed."""
        prefix = f"{replacing}/" if replacing else ""
        present = (prefix + key for key in (self.place / replacing if replacing else self.place).keys())  # noqa: SIM118
        stale = {key for key in present if SCRATCH not in key} - set(self.files.keys())
        self.files.flush()
        record = {"files": os.path.basename(self.files.path), "remove": sorted(stale), "whole": not replacing}
        self._record.write(json.dumps(record).encode())
        self.finish()

    def finish(self) -> None:
        """Replay the journal if it is committed, and remove it."""
        if self.committed:
            self._replay(json.loads(self._record.read()))
            self._record.remove()
        self.folder.remove()

    def _replay(self, record: dict) -> None:
        self.files = self.folder / os.path.basename(record["files"])
        keys = self.files.keys()
        if record["whole"] and ROOT in keys:
            (self.place / ROOT).remove()  # Better no store for a moment than old labels on new values.
        # Flags follow their values, so that no estimate ever passes for an observation.
        flags = [key for key in keys if "_flag/c/" in key]
        chunks = [key for key in keys if not key.endswith(ROOT) and "_flag/c/" not in key]
        arrays = [key for key in keys if key.endswith(f"/{ROOT}")]
        for stage in (chunks, flags, arrays, {ROOT}.intersection(keys)):
            at_once(self._move, stage)
        stale = [key for key in record["remove"] if ".." not in key.split("/")]
        if self.place.local:
            for key in stale:  # in turn, since each may remove the folders above it
                self._delete(key)
        else:
            at_once(lambda key: (self.place / key).remove(), stale)

    def _move(self, key: str) -> None:
        source, target = (self.files / key).path, (self.place / key).path
        if self.place.local:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(source, target)
        else:
            self.place.fs.cp_file(source, target)

    def _delete(self, key: str) -> None:
        (self.place / key).remove()
        while key := os.path.dirname(key):
            folder = self.place / key
            if not folder.keys():
                folder.remove()

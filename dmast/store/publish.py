"""Put a finished store in the place of another, and finish what a dead writer began."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dmast.store.journal import Journal
from dmast.store.lock import BusyError, Lock, StoreError, locked
from dmast.store.place import Place


class Draft:
    """A whole new store, built out of sight. Object storage cannot rename, so there it is a journal."""

    def __init__(self, target: Place) -> None:
        self.target, self._journal = target, Journal(target)
        self.place = scratch_beside(target) if target.local else self._journal.files

    def publish(self) -> None:
        """Replace whatever is at the target."""
        target, draft = self.target, self.place
        if not target.local:
            self._journal.commit(replacing="")
            return
        if not target.exists():
            os.replace(draft.path, target.path)
            return
        ready, old = target.beside("ready"), target.beside("old")
        draft.flush()
        os.chmod(draft.path, os.stat(target.path).st_mode)
        os.replace(draft.path, ready.path)
        try:
            _swap(target)
        except BaseException:
            if not target.exists():
                os.replace(old.path, target.path)
            if ready.exists():
                os.replace(ready.path, draft.path)
            raise


def scratch_beside(place: Place) -> Place:
    """A new folder next to `place`, which is removed when the writer ends, or else by the next writer."""
    return place.beside("partial") / uuid.uuid4().hex


def _swap(place: Place) -> None:
    ready, old = place.beside("ready"), place.beside("old")
    if ready.exists():
        if place.exists():
            os.replace(place.path, old.path)
        os.replace(ready.path, place.path)
    old.remove()


def is_cut_short(place: Place) -> bool:
    """Whether a writer has committed a change to `place` that is not all in place."""
    swapping = place.local and (place.beside("ready").exists() or place.beside("old").exists())
    return swapping or Journal(place).committed


def recover(place: Place) -> None:
    """Complete a committed change, and remove the scratch of any other. The lock must be held."""
    if place.local:
        _swap(place)
    Journal(place).finish()
    place.beside("partial").remove()


@contextmanager
def writing(place: Place, wait: float = 0.0) -> Iterator[Lock]:
    """Be the only writer of `place`, which is whole on entry. A failure leaves no scratch."""
    with locked(place, wait) as lock:
        # Renaming would get round the protection, since that takes only the right to write in the parent.
        if place.local and place.exists() and not _is_writable(place.path):
            raise StoreError(f"Cannot write {place}: it is read-only.")
        recover(place)
        try:
            yield lock
        except BaseException:
            with suppress(OSError, BusyError):  # What is left, the next writer removes.
                lock.check()  # The scratch may be another writer's by now.
                if not Journal(place).committed:
                    Journal(place).finish()
                place.beside("partial").remove()
            raise
        place.beside("partial").remove()


def _is_writable(path: str) -> bool:
    return os.access(path, os.W_OK) and bool(os.stat(path).st_mode & 0o222)


def settle(place: Place, wait: float = 60.0) -> None:
    """Before reading `place`: complete a change that was cut short, or wait for one under way."""
    if is_cut_short(place):
        with locked(place, wait):
            recover(place)

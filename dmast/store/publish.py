"""Put a finished store in the place of another, and finish what a dead writer began."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dmast.store.journal import Journal
from dmast.store.lock import Lock, locked
from dmast.store.place import Place


def draft_of(place: Place) -> Place:
    """Where to build a whole new store for `place`. Object storage cannot rename: it uses the journal."""
    return place.beside("partial") if place.local else Journal(place).files


def publish(place: Place) -> None:
    """Replace whatever is at `place` by its finished draft."""
    if not place.local:
        Journal(place).commit(replacing="")
        return
    draft, ready, old = draft_of(place), place.beside("ready"), place.beside("old")
    if not place.exists():
        os.replace(draft.path, place.path)
        return
    draft.flush()
    os.chmod(draft.path, os.stat(place.path).st_mode)
    os.replace(draft.path, ready.path)
    try:
        _swap(place)
    except BaseException:
        if ready.exists():
            os.replace(ready.path, draft.path)
        if not place.exists():
            os.replace(old.path, place.path)
        raise


def _swap(place: Place) -> None:
    ready, old = place.beside("ready"), place.beside("old")
    if ready.exists():
        if place.exists():
            os.replace(place.path, old.path)
        os.replace(ready.path, place.path)
    elif old.exists() and not place.exists():
        os.replace(old.path, place.path)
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
        recover(place)
        try:
            yield lock
        except BaseException:
            lock.check()  # The scratch may be another writer's by now.
            if not Journal(place).committed:
                Journal(place).finish()
            place.beside("partial").remove()
            raise


def settle(place: Place, wait: float = 60.0) -> None:
    """Before reading `place`: complete a change that was cut short, or wait for one under way."""
    if is_cut_short(place):
        with locked(place, wait):
            recover(place)

"""One writer at a time, and no lock that outlives its writer."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from dmast.errors import DmastError
from dmast.store.place import Place

#: Object storage cannot tell that a writer has died. Its lock lapses unless renewed this often, in seconds.
LEASE = 30.0


class StoreError(DmastError):
    """The store cannot be used just now. The input is not at fault."""


class BusyError(StoreError):
    """Another writer holds the lock."""


class Lock:
    """Proof that the lock is held."""

    def check(self) -> None:
        """Raise if the lock has passed to another writer. Call it before publishing."""


@contextmanager
def locked(place: Place, wait: float = 0.0) -> Iterator[Lock]:
    """Hold the writer's lock of `place`, waiting up to `wait` seconds for it."""
    with (_file_lock if place.local else _lease)(place, wait) as lock:
        yield lock


def _busy(place: Place, wait: float) -> BusyError:
    waited = f" (waited {wait:g} s)" if wait else ""
    return BusyError(f"Another dmast process is writing {place}{waited}; try again when it has finished.")


@contextmanager
def _file_lock(place: Place, wait: float) -> Iterator[Lock]:
    path = place.beside("lock").path
    lock = FileLock(path, timeout=wait)
    try:
        lock.acquire()
    except Timeout:
        raise _busy(place, wait) from None
    try:
        yield Lock()
    finally:
        # Unlinking comes first: a waiter that then locks the unlinked file notices, and starts again.
        with suppress(OSError):
            os.unlink(path)
        lock.release()


class _Lease(Lock):
    """An object made by a conditional write, and rewritten with a new count while its writer lives."""

    def __init__(self, place: Place) -> None:
        self.place, self.file = place, place.beside("lock")
        self.token = uuid.uuid4().hex.encode()
        self.released = threading.Event()

    def holder(self) -> bytes | None:
        try:
            return self.file.read()
        except FileNotFoundError:
            return None

    def acquire(self, wait: float) -> None:
        """Take the lock. One that stays unchanged for a whole lease is a dead writer's."""
        start = since = time.monotonic()
        last, alive = None, False
        while True:
            holder, now = self.holder(), time.monotonic()
            if holder is None:
                with suppress(FileExistsError):
                    self.file.fs.pipe_file(self.file.path, self.token, mode="create")
                    return
            elif holder != last:
                last, since, alive = holder, now, last is not None
            elif now - since > LEASE:
                self.file.write(self.token)
                time.sleep(LEASE / 10)  # Of several waiters that take over at once, the last one wins.
                if self.holder() == self.token:
                    return
            if alive and now - start >= wait:
                raise _busy(self.place, wait)
            time.sleep(LEASE / 30)

    def mine(self) -> bool:
        return (self.holder() or b"").startswith(self.token)

    def renew(self) -> None:
        count = 0
        while not self.released.wait(LEASE / 6):
            count += 1
            with suppress(Exception):  # A lapse is reported by `check`.
                if self.mine():
                    self.file.write(b"%s %d" % (self.token, count))

    def check(self) -> None:
        if not self.mine():
            raise BusyError(f"The lock on {self.place} lapsed and passed to another writer; run this again.")


@contextmanager
def _lease(place: Place, wait: float) -> Iterator[Lock]:
    lease = _Lease(place)
    lease.acquire(wait)
    renewing = threading.Thread(target=lease.renew, daemon=True)
    renewing.start()
    try:
        yield lease
    finally:
        lease.released.set()
        renewing.join()
        if lease.mine():
            lease.file.remove()

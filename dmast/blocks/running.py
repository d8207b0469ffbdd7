"""Running self-contained tasks on threads or on a Dask cluster, a few at a time.

Only the tasks in flight exist at any moment, so neither the graph nor the driver's memory grows with the job.
"""

import pickle
import threading
import uuid
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from itertools import islice
from typing import Any, TypeVar

import cloudpickle

from dmast.blocks.threads import one_blas_thread
from dmast.errors import DmastError

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]

_thread = threading.local()
_listener: ContextVar[Callable[[float], None]] = ContextVar("listener", default=lambda share: None)


def each(
    function: Callable[[Item], Result], items: Iterable[Item], team: int
) -> Generator[Result, None, None]:
    """`map` on `team` threads, in order, with at most one result waiting beside those being made.

    If the caller stops, by an error or Ctrl-C, any `each` inside `function` stops at its next item.
    """
    stops: tuple[threading.Event, ...] = getattr(_thread, "stops", ())

    def call(item: Item) -> Result:
        if any(stop.is_set() for stop in getattr(_thread, "stops", ())):
            raise CancelledError
        return function(item)

    if team == 1:
        yield from map(call, items)
        return
    stop, waiting = threading.Event(), deque[Future[Result]]()
    with ThreadPoolExecutor(team, "dmast", setattr, (_thread, "stops", (*stops, stop))) as pool:
        try:
            for item in items:
                waiting.append(pool.submit(call, item))
                if len(waiting) > team:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            stop.set()


class Meter:
    """Reports how far a stage is, in hundredths of its tasks."""

    def __init__(self, progress: Progress | None, stage: str, tasks: int) -> None:
        self._progress, self._stage, self._tasks = progress or (lambda *_: None), stage, tasks
        self._done, self._lock = 0.0, threading.Lock()
        self._progress(stage, 0, 100 * tasks)

    def add(self, tasks: float) -> None:
        with self._lock:
            before, self._done = self._done, self._done + 100 * tasks
            if round(self._done) > round(before):
                self._progress(self._stage, round(self._done), 100 * self._tasks)

    def following(self, function: Callable[[Any, Item], Result]) -> Callable[[Any, Item], Result]:
        """A task for this process's threads, which counts as it goes by its calls of `progressed`."""

        def task(shared: Any, item: Item) -> Result:
            shares: list[float] = []

            def listen(share: float) -> None:
                shares.append(share)
                self.add(share)

            token = _listener.set(listen)
            try:
                result = function(shared, item)
            finally:
                _listener.reset(token)
            self.add(1 - sum(shares))
            return result

        return task


def progressed(share: float) -> None:
    """Say that the running task has done a further `share` of its work. A stage may be a single task."""
    _listener.get()(share)


def run(
    function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item], width: int, client: Any
) -> Iterator[Result]:
    """Yield `function(shared, item)` for each item, in any order, with `width` calls at once in a process.

    On a cluster `shared` is sent once. It is the result of a task, so it comes back if its worker dies.
    """
    if client is None:
        with one_blas_thread():
            yield from each(lambda item: function(shared, item), items, width)
    else:
        yield from _run_on(client, function, shared, iter(items), width)


def _run_on(client: Any, function: Callable, shared: Any, items: Iterator, width: int) -> Iterator:
    from distributed import KilledWorker, as_completed, wait

    name = function.__name__.strip("_")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # scattering would not survive a worker
        packed = zlib.compress(cloudpickle.dumps(shared), 1)
        held = client.submit(_unpack, packed, key=f"share-{uuid.uuid4().hex}")
    flying: dict[Any, str | None] = {}
    finished = as_completed(loop=client.loop)

    def top_up() -> None:
        workers, load = client.nthreads(), Counter(flying.values())
        for item in islice(items, max(max(len(workers), 1) * width - len(flying), 0)):
            worker = min(workers, key=load.__getitem__, default=None)
            where = {"workers": [worker], "allow_other_workers": True} if worker else {}
            key = f"{name}-{uuid.uuid4().hex}"
            future = client.submit(_call, function, held, _Opaque(item), key=key, **where)
            flying[future] = worker
            load[worker] += 1
            finished.add(future)

    try:
        top_up()
        for future in finished:
            del flying[future]
            if future.status == "finished":
                top_up()
            yield future.result()
            future.release()
    except KilledWorker as error:
        raise DmastError(
            f"one task ended {error.allowed_failures + 1} workers in a row, most likely for lack of memory; "
            "give the workers more, or set a lower --memory (memory=)"
        ) from error
    except Exception:
        wait(list(flying))  # or they would write into an output that the caller has removed
        raise
    finally:
        for future in (*flying, held):
            future.release()


class _Opaque:
    """Keeps Dask from searching a task's argument for keys and collections."""

    def __init__(self, item: Any) -> None:
        self.item = item


def _unpack(packed: bytes) -> _Opaque:
    return _Opaque(pickle.loads(zlib.decompress(packed)))


def _call(function: Callable, shared: _Opaque, item: _Opaque) -> Any:
    with one_blas_thread():
        return function(shared.item, item.item)

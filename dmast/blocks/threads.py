"""Keeping BLAS to one thread while dmast runs threads of its own."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_holders = 0


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy brings a BLAS of its own, which must be loaded to be found.

    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit holds for the whole process, so it is lifted only when the last thread leaves."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_limited())
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@contextmanager
def _limited() -> Iterator[None]:
    """threadpoolctl lets only the thread that set a limit lift it, so one thread is kept to do both."""
    with ThreadPoolExecutor(1) as keeper:
        limit = keeper.submit(_libraries().limit, limits=1, user_api="blas").result()
        try:
            yield
        finally:
            keeper.submit(limit.restore_original_limits).result()

"""Which steps an update reads, and which it fills again."""

import numpy as np

from dmast.store.blockwise import runs

#: Each new or revised step is filled again together with the steps that lie fewer than this many from it.
REFILLED = 8
#: The steps that lie fewer than this many from it are read.
READ = 24
#: The model learns it in the context of those that lie fewer than this many from it. Its longest lag is 10.
LEARNED = 12
#: A whole source is searched for the values of a step that has none, while it is among this many last steps.
AWAITED = 64


def refilled_steps(touched: np.ndarray, days: np.ndarray, max_gap: float | None) -> np.ndarray:
    """The steps to fill again. With `max_gap`, they take in every gap whose verdict a change can turn."""
    return _widen(touched, days, REFILLED - 1, max_gap)


def learned_steps(touched: np.ndarray, days: np.ndarray) -> np.ndarray:
    """The steps that the model sees while it learns."""
    return _widen(touched, days, LEARNED - 1, None)


def read_steps(refilled: np.ndarray, days: np.ndarray, max_gap: float | None) -> np.ndarray:
    """The steps that filling `refilled` needs to see."""
    return _widen(refilled, days, READ - REFILLED, max_gap)


def _widen(steps: np.ndarray, days: np.ndarray, count: int, span: float | None) -> np.ndarray:
    inside = np.zeros(len(days), bool)
    for run in runs(steps):
        start, stop = run.start - count, run.stop + count
        if span is not None:
            start = min(start, np.searchsorted(days, days[max(run.start - 1, 0)] - span) - 1)
            stop = max(stop, np.searchsorted(days, days[min(run.stop, len(days) - 1)] + span, "right") + 1)
        inside[max(start, 0) : stop] = True
    return np.flatnonzero(inside)

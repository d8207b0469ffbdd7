"""Progress bars on the terminal, one for each stage of a job."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from tqdm import tqdm

_FORMAT = "{desc:<10} {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"
_PATIENCE_SECONDS = 10  # a shorter job leaves nothing in a log but its summary


@contextmanager
def progress_bars(quiet: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Give a callback of (stage, done, total). A log file gets a line for each tenth, in place of a bar."""
    bar: tqdm | None = None
    shown: tuple[str, int] | None = None

    def report(stage: str, done: int, total: int) -> None:
        nonlocal bar, shown
        if quiet:
            return
        if bar is None or shown is None or stage != shown[0]:
            if bar is not None:
                bar.close()
            bar = tqdm(desc=stage, total=total, bar_format=_FORMAT, leave=False, disable=None)
        tenth = 10 * done // max(total, 1)
        if not bar.disable:
            bar.total = total
            bar.update(done - bar.n)
        elif (stage, tenth) != shown and time.monotonic() - start > _PATIENCE_SECONDS:
            click.echo(f"{stage}: {10 * tenth}%", err=True)
        shown = stage, tenth

    start = time.monotonic()
    try:
        yield report
    finally:
        if bar is not None:
            bar.close()

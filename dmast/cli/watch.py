"""`dmast watch`."""

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from dmast.cli.options import cluster_options

if TYPE_CHECKING:
    from dmast.api.watch import Event


@click.command()
@click.argument("store")
@click.argument("source")
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    default=2.0,
    show_default=True,
    help="How often to look. A file is taken once it has not changed for this long.",
)
@click.option("--no-refit", is_flag=True, help="Do not fit again when the record has doubled.")
@cluster_options
def watch(
    store: str,
    source: str,
    interval: float,
    no_refit: bool,
    memory: str | None,
    workers: int | None,
    scheduler: str | None,
) -> None:
    """Update STORE whenever SOURCE grows or changes, until stopped by Ctrl-C or SIGTERM.

    SOURCE is a quoted glob, a folder of NetCDF files, or a Zarr store. A bad file is reported and skipped,
    and tried again when it changes.
    """
    from dmast.api.watch import Watcher
    from dmast.cli.cluster import connect

    watcher = Watcher(store, source, memory=memory, refit=False if no_refit else None)
    try:
        with connect(workers, scheduler, memory):
            _log(f"watching {source}")
            while True:
                for event in watcher.poll():
                    _log(_describe(event), err=event.error is not None)
                time.sleep(interval)
    except KeyboardInterrupt:
        _log("stopped")


def _describe(event: "Event") -> str:
    inputs = event.paths[0] + (f" and {len(event.paths) - 1} more" if len(event.paths) > 1 else "")
    if event.error is None:
        return f"{inputs}: {event.update}"
    return f"{'will retry' if event.will_retry else 'skipped'} {inputs}: {event.error}"


def _log(message: str, err: bool = False) -> None:
    from dmast.labels.redact import redact

    click.echo(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {' '.join(redact(message).split())}", err=err)

"""`dmast update`."""

from typing import Any

import click
from click.core import ParameterSource

from dmast.cli.main import command_history
from dmast.cli.options import cluster_options, missing_option, model_options, quiet_option


@click.command()
@click.argument("store")
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--since",
    metavar="DATE|all|last",
    help="Look for revisions from this date on, in all steps, or in the last 8.",
)
@click.option(
    "--refit/--no-refit",
    default=None,
    help="Choose and fit again from all stored observations.  [default: when the record has doubled]",
)
@click.option(
    "--wait",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=600,
    show_default=True,
    help="How long to wait for another writer.",
)
@missing_option
@model_options
@cluster_options
@quiet_option
def update(
    store: str,
    inputs: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    quiet: bool,
    **options: Any,
) -> None:
    """Take new steps, cells, stations, levels and revised values into STORE.

    INPUT is only the new data, or the whole grown source. The model's options stay as the store has them,
    and changing one fits the model again.
    """
    from dmast.api.update import update
    from dmast.cli.cluster import connect
    from dmast.cli.progress import progress_bars

    if click.get_current_context().get_parameter_source("forgetting") is ParameterSource.DEFAULT:
        del options["forgetting"]
    with connect(workers, scheduler, options["memory"]), progress_bars(quiet) as progress:
        done = update(store, inputs or None, progress=progress, history=command_history(), **options)
    if not quiet:
        click.echo(done)

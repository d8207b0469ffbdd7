"""`dmast report`."""

from pathlib import Path
from typing import Any

import click

from dmast.cli.options import memory_option, quiet_option, settle_inputs, variables_option
from dmast.errors import DmastError


@click.command()
@click.argument("store")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
    help="Where to write the page. An earlier report is replaced.",
)
@variables_option
@click.option(
    "--date",
    "dates",
    metavar="DATE",
    multiple=True,
    help="Map the step nearest to this date; repeat for several.  [default: three typical steps]",
)
@click.option(
    "--level", metavar="N", type=click.IntRange(min=0), default=0, help="The depth or member to draw, from 0."
)
@memory_option
@quiet_option
def report(store: str, output: Path, quiet: bool, **options: Any) -> None:
    """Draw STORE, a Zarr or NetCDF result of `dmast fill`, as one self-contained HTML page."""
    from dmast.cli.progress import progress_bars
    from dmast.report.html import is_report
    from dmast.report.page import report_page
    from dmast.store.place import Place

    if output.exists() and not is_report(output):
        raise DmastError(f"{output} holds something other than a report; choose another path, or remove it")
    settle_inputs([store])
    with progress_bars(quiet) as progress:
        page = report_page(store, progress=progress, **options)
    Place.of(output).write(page.encode(errors="replace"))
    if not quiet:
        click.echo(f"Wrote {output}")

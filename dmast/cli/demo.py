"""`dmast demo`."""

from pathlib import Path

import click


@click.command()
@click.option(
    "-o",
    "--output",
    "folder",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    default="dmast-demo",
    show_default=True,
    help="Where to write. An earlier demo's files are replaced.",
)
def demo(folder: Path) -> None:
    """Hide half of a real field under made-up clouds, fill it, and compare the result with the truth.

    The field is the Met Office's OSTIA sea temperature, from the package iris-sample-data.
    """
    import shlex

    from dmast.api.fill import fill
    from dmast.api.scoring import scores, tally
    from dmast.cli.main import command_history
    from dmast.cli.progress import progress_bars
    from dmast.cli.validate import score_tables
    from dmast.labels import read
    from dmast.report.demo import claim_folder, clouds, draw_demo, sea_temperature

    truth = sea_temperature()
    hidden = clouds(truth.shape) & truth.notnull().values
    gappy = truth.where(~hidden)
    source, store, picture = claim_folder(folder, "cloudy.nc", "filled.zarr", "demo.png")
    gappy.to_netcdf(source)
    data = read(gappy)
    with progress_bars() as progress:
        filled = fill(data, to=store, overwrite=True, progress=progress, history=command_history()).compute()
    counted = tally(truth.values, hidden, filled.sst.values, filled.sst_error.values, data.days, data.year)
    draw_demo(truth, gappy, filled, picture)
    click.echo(
        f"OSTIA sea temperature, {' × '.join(map(str, truth.shape))}, half of it hidden under clouds\n"
    )
    click.echo(score_tables(scores({"sst": counted}, {"sst": "°C"})))
    click.echo(f"\nWrote {source}, {store} and {picture}.")
    click.echo(f"Next: dmast report {shlex.quote(str(store))} -o report.html")

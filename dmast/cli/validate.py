"""`dmast validate`."""

import json
from typing import TYPE_CHECKING, Any

import click

from dmast.cli.options import inputs, memory_option, model_options, reading_options, settle_inputs

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@inputs
@reading_options
@model_options
@memory_option
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Picks what to hide.")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
def validate(inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Hide some observations of INPUT, fill without them, and score the fill on them.

    The scores stand beside those of each cell's climatology and of linear interpolation in time. Large input
    is scored on a sample of regions.
    """
    from dmast.api.validate import validate
    from dmast.cli.progress import progress_bars

    settle_inputs(inputs)
    with progress_bars() as progress:
        scored = validate(inputs, progress=progress, **options)
    click.echo(json.dumps(_plain(scored), indent=2) if as_json else score_tables(scored))


def score_tables(scored: "xr.Dataset") -> str:
    """A table of scores for each variable."""
    from dmast.api.scoring import score_rows

    tables = []
    for name in scored["variable"].values:
        own = scored.sel(variable=name)
        units = f", in {own['units'].item()}" if own["units"].item() else ""
        lines = [f"{name}: error on {own.hidden.item():,} hidden observations{units}"]
        for estimator, *cells in score_rows(scored, name):
            lines.append(
                f"  {estimator:<14}{cells[0]:>10}{cells[1]:>10}{cells[2]:>10}{cells[3]:>22}".rstrip()
            )
        tables.append("\n".join(lines))
    return "\n\n".join(tables)


def _plain(scored: "xr.Dataset") -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name in scored["variable"].values.tolist():
        own = scored.sel(variable=name)
        table = own.drop_vars(["hidden", "units", "variable"]).to_dataframe()
        plain[name] = {"units": own["units"].item(), "hidden": own.hidden.item()}
        plain[name] |= {estimator: row.dropna().to_dict() for estimator, row in table.iterrows()}
    return plain

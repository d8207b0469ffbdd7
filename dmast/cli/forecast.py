"""`dmast forecast`."""

from typing import TYPE_CHECKING, Any

import click

from dmast.cli.options import (
    inputs,
    memory_option,
    output_options,
    quiet_option,
    reading_options,
    settle_inputs,
)
from dmast.cli.predicting import describe, regression_options, split_options

if TYPE_CHECKING:
    import xarray as xr

    from dmast.models.forecaster import Forecaster


@click.command()
@inputs
@click.option("--steps", type=click.IntRange(min=1), default=1, show_default=True, help="How far ahead.")
@output_options
@reading_options
@click.option("--lags", type=click.IntRange(min=1), help="Past steps that are read.  [default: chosen]")
@regression_options
@memory_option
@quiet_option
def forecast(
    inputs: tuple[str, ...],
    steps: int,
    output: str,
    overwrite: bool,
    lags: int | None,
    quiet: bool,
    **options: Any,
) -> None:
    """Forecast each field of INPUT, which may have gaps or be a dmast store, with an error for each lead.

    The summary gives the skill in rolling validation: the share of the RMSE of persistence and of
    climatology that the forecast removes.
    """
    from dmast.cli.main import command_history
    from dmast.cli.progress import progress_bars
    from dmast.labels import read, redact
    from dmast.models.forecaster import Forecaster
    from dmast.store.output import open_output

    settings, reading, files = split_options(options)
    settle_inputs(inputs)
    data = read(inputs, **reading)
    with open_output(output, [*data.paths, *files], overwrite) as out, progress_bars(quiet) as progress:
        model = Forecaster(lags=lags, **settings).fit(data, progress=progress)
        result = model.predict(steps, history=command_history())
        out.write(result)
    if not quiet:
        click.echo(_summary(model, result, data.time))
        click.echo(f"wrote {redact(output)}")


def _summary(model: "Forecaster", result: "xr.Dataset", time: str) -> str:
    from dmast.labels.times import format_time

    steps, choices, scores, lines = result.sizes[time], model.choices_, model.scores_, []
    dates = " to ".join(dict.fromkeys(map(format_time, result[time].values[[0, -1]])))
    for name in scores["variable"].values:
        if name not in choices:
            lines.append(f"{name}: {dates}; too few steps to fit a model on, so the last one is repeated")
            continue
        lines.append(f"{name}: {dates}; {describe(choices[name])}")
        lines.append(f"  {'lead':>4}{'RMSE':>12}{'skill over persistence':>25}{'over climatology':>19}")
        own = scores.sel(variable=name, lead=slice(steps)).dropna("lead", how="all")
        for lead in own.lead.values:
            rmse = own.rmse.sel(lead=lead, estimator="dmast").item()
            skills = own.skill.sel(lead=lead, estimator=["persistence", "climatology"]).values
            texts = [f"{skill:.0%}" if skill == skill else "-" for skill in skills]
            lines.append(f"  {lead:>4}{rmse:>12.4g}{texts[0]:>25}{texts[1]:>19}")
    return "\n".join(lines)

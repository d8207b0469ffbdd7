"""`dmast ensemble`."""

from typing import TYPE_CHECKING, Any

import click

from dmast.cli.options import memory_option, output_options, quiet_option, reading_options, settle_inputs
from dmast.cli.predicting import describe, regression_options, split_options

if TYPE_CHECKING:
    from dmast.models.ensemble import Ensemble


@click.command()
@click.argument("members", metavar="MEMBER...", nargs=-1, required=True)
@click.option(
    "--observed", metavar="FILE", required=True, help="The observations: a file, a store or a glob."
)
@output_options
@reading_options
@regression_options
@memory_option
@quiet_option
def ensemble(
    members: tuple[str, ...], observed: str, output: str, overwrite: bool, quiet: bool, **options: Any
) -> None:
    """Learn to estimate the observations from the members, and do so at every step that the members have.

    Each MEMBER is a file, a store or a quoted glob. One with a dimension "member" counts as several. The
    result has NAME, NAME_error, and NAME_influence: each member's share at each place.
    """
    import dask

    from dmast.cli.main import command_history
    from dmast.cli.progress import progress_bars
    from dmast.labels import redact
    from dmast.labels.opening import expand
    from dmast.models.ensemble import Ensemble
    from dmast.store.output import open_output

    settings, reading, files = split_options(options)
    for source in (*members, observed):
        settle_inputs([source])
    sources = [*expand([*members, observed]), *files]
    with open_output(output, sources, overwrite) as out, progress_bars(quiet) as progress:
        model = Ensemble(**settings).fit(list(members), observed, progress=progress, **reading)
        result = model.predict(list(members), history=command_history())
        result = result.assign({f"{name}_influence": share for name, share in model.influence_.items()})
        with dask.config.set(scheduler="synchronous"):  # the memory plan allows for one slab at a time
            out.write(result)
    if not quiet:
        click.echo(_summary(model))
        click.echo(f"wrote {redact(output)}")


def _summary(model: "Ensemble") -> str:
    lines, width = [], max(len(str(label)) for label in [*model.members_, "corrected mean"])
    scores, influence = model.scores_, model.influence_
    for name, chosen in model.choices_.items():
        lines += [f"{name}: {describe(chosen)}", "  RMSE in rolling validation"]
        rmse = scores.rmse.sel(variable=name).to_series()
        lines += [f"    {method:<{width}}{value:>10.4g}" for method, value in rmse.items()]
        lines.append("  influence, mean over all places")
        shares = influence[name].mean([dim for dim in influence[name].dims if dim != "member"]).to_series()
        lines += [f"    {label!s:<{width}}{share:>10.0%}" for label, share in shares.items()]
    return "\n".join(lines)

"""`dmast fill`."""

from time import perf_counter
from typing import TYPE_CHECKING, Any

import click

from dmast.cli.main import command_history
from dmast.cli.options import (
    cluster_options,
    inputs,
    model_options,
    overwrite_option,
    quiet_option,
    reading_options,
    settle_inputs,
)

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@inputs
@click.option("-o", "--output", metavar="OUT", help="A Zarr store, or a file ending in .nc.  [required]")
@overwrite_option
@reading_options
@click.option("--max-gap", metavar="TIME", help="Leave longer gaps unfilled, such as 36h or 5d.")
@click.option(
    "--limits",
    metavar="LOW HIGH",
    type=(float, float),
    help="Keep filled values in this range.  [default: found from the data]",
)
@model_options
@click.option("--tile", metavar="N", type=int, help="Cells along a tile's side.  [default: from the shape]")
@click.option("--slab", metavar="N", type=int, help="Steps in a slab.  [default: from the shape]")
@cluster_options
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@quiet_option
def fill(
    inputs: tuple[str, ...],
    output: str | None,
    overwrite: bool,
    workers: int | None,
    scheduler: str | None,
    dry_run: bool,
    quiet: bool,
    **settings: Any,
) -> None:
    """Fill the gaps in INPUT: NetCDF files, Zarr stores, folders, globs or URLs.

    Each field NAME is written with NAME_error and NAME_flag. Observations are kept as they are, and cells
    that were never observed stay empty. A Zarr store also gets the model, for `dmast update`.
    """
    if output is None and not dry_run:
        raise click.UsageError("say where to write the result: -o OUT.zarr or -o OUT.nc")
    start = perf_counter()
    from dmast.api.fill import fill, plan_fill
    from dmast.cli.cluster import connect
    from dmast.cli.progress import progress_bars
    from dmast.labels import redact

    settle_inputs(inputs)
    with connect(workers, scheduler, settings["memory"]), progress_bars(quiet) as progress:
        if dry_run:
            click.echo(plan_fill(inputs, to=output or "unnamed.zarr", **settings))
            return
        result = fill(
            inputs, output, overwrite=overwrite, progress=progress, history=command_history(), **settings
        )
    with result:
        for name, counts in result.encoding["counts"].items() if not quiet else ():
            click.echo(_summary(result[name], counts))
    if not quiet:
        click.echo(f"Wrote {redact(str(output))} in {perf_counter() - start:.1f} s")


def _summary(field: "xr.DataArray", counts: dict[str, int]) -> str:
    attrs, filled = field.attrs, counts["filled"] + counts["empty_step"]
    values = filled + counts["observed"] + counts["long_gap"]
    shape = " × ".join(map(str, field.shape))
    if not values:
        return f"{field.name} ({shape}): no valid value, so nothing was filled"
    lines = [f"{field.name} ({shape}): filled {filled:,} of {values:,} values ({filled / values:.1%})"]
    if steps := counts["empty_steps"]:
        lines.append(
            f"{steps:,} empty step{'s' * (steps > 1)}, with no observation at all (flag 3 where filled)"
        )
    if counts["long_gap"]:
        lines.append(f"{counts['long_gap']:,} values left in gaps longer than --max-gap")
    if counts["outside"]:
        lines.append(
            f"{counts['outside'] / field.size:.1%} of the field left out: never observed, or outside the mask"
        )
    words = {"residual": "correlated residual", "log": "log scale", "together": "with the other fields"}
    parts = [
        f"rank {attrs['dmast_rank']}",
        *(text for key, text in words.items() if attrs[f"dmast_{key}"] == "true"),
    ]
    parts += [f"{cycle} cycle" for cycle in attrs["dmast_cycles"].split() if cycle != "none"]
    lines.append(f"model: {', '.join(parts)}")
    if "dmast_rmse" in attrs:
        lines.append(f"held-out RMSE: {attrs['dmast_rmse']:.3g} {attrs.get('units', '')}".rstrip())
    return "\n  ".join(lines)

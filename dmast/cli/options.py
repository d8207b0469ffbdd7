"""Options that several commands share. Each reaches the command under the name of its Python keyword."""

from collections.abc import Callable, Sequence
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combined(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [name for value in values for name in value.split(",")] or None


inputs = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)

missing_option = click.option(
    "--missing",
    metavar="VALUE",
    type=float,
    multiple=True,
    help="A value that marks gaps without being declared, such as -9999; repeat for several.",
)

variables_option = click.option(
    "--var",
    "variables",
    metavar="NAME",
    multiple=True,
    callback=_names,
    help="A variable to use; repeat for several.  [default: every field along time]",
)

reading_options = combined(
    variables_option,
    click.option("--time", metavar="DIM", help="The time dimension, if it cannot be told."),
    click.option("--space", metavar="Y,X", help="The one or two spatial dimensions, if they cannot be told."),
    missing_option,
    click.option(
        "--mask",
        metavar="NAME|FILE",
        help="Fill where this variable is non-zero.  [default: every cell that was ever observed]",
    ),
)

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an earlier result at OUT.")

output_options = combined(
    click.option(
        "-o", "--output", metavar="OUT", required=True, help="A Zarr store, or a file ending in .nc."
    ),
    overwrite_option,
)

forgetting_option = click.option(
    "--forgetting",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    show_default=True,
    help="The weight that the past keeps at each step.",
)

model_options = combined(
    click.option("--rank", type=click.IntRange(min=0), help="Rank of the low-rank part.  [default: chosen]"),
    click.option(
        "--layout",
        type=click.Choice(["cells", "modes"]),
        help="Time × cell, or a mode for each spatial dimension.  [default: chosen]",
    ),
    click.option("--log/--no-log", default=None, help="Model the logarithm.  [default: chosen]"),
    click.option(
        "--residual/--no-residual",
        default=None,
        help="Add the correlated residual; without it the model is plain MAST.  [default: chosen]",
    ),
    click.option(
        "--together/--no-together",
        default=None,
        help="Let variables on one grid inform each other.  [default: chosen]",
    ),
    forgetting_option,
)

memory_option = click.option(
    "--memory",
    metavar="SIZE",
    help="Memory for all processes together, such as 2GB.  [default: a safe share]",
)

cluster_options = combined(
    memory_option,
    click.option(
        "--workers", metavar="N", type=click.IntRange(min=1), help="Start a local cluster of N processes."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Use a running Dask cluster."),
)

quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print neither progress nor a summary.")


def settle_inputs(inputs: Sequence[str]) -> None:
    """A lone input may be a store whose last change was cut short. Complete that before it is read."""
    from dmast.store.place import Place
    from dmast.store.publish import settle

    if len(inputs) == 1 and not inputs[0].startswith(("http://", "https://")):
        settle(Place.of(inputs[0]))

"""What `dmast forecast` and `dmast ensemble` share: the options of their regression, and its summary."""

from collections.abc import Mapping
from typing import Any

import click

from dmast.cli.options import combined, forgetting_option

regression_options = combined(
    click.option(
        "--rank", type=click.IntRange(min=0), help="ALTO's rank; 0 leaves ALTO out.  [default: chosen]"
    ),
    click.option(
        "--ridge",
        type=click.FloatRange(min=0),
        help="ALTO's ridge, in steps' worth of its predictors' mean square.  [default: chosen]",
    ),
    click.option(
        "--smoothing", type=click.FloatRange(min=0), help="The Laplacian's weight.  [default: chosen]"
    ),
    click.option(
        "--similarity",
        metavar="NAME|FILE",
        help="A matrix over the cells: a variable of the input, or a file.  [default: from their positions]",
    ),
    forgetting_option,
)
_SETTINGS = ("rank", "ridge", "smoothing", "similarity", "forgetting", "memory")


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The model's settings, the reading options, and the files that these name."""
    import os

    import numpy as np

    from dmast.errors import DmastError
    from dmast.labels.opening import open_file

    settings = {key: options[key] for key in _SETTINGS}
    reading = {key: value for key, value in options.items() if key not in _SETTINGS}
    files = [path for path in (options["similarity"], options["mask"]) if path and os.path.exists(path)]
    if (path := settings["similarity"]) in files:
        if path.endswith((".npy", ".csv", ".txt")):
            try:
                text = not path.endswith(".npy")
                comma = "," if path.endswith(".csv") else None
                settings["similarity"] = np.loadtxt(path, delimiter=comma) if text else np.load(path)
            except ValueError as error:
                raise DmastError(f"{path} is no matrix of numbers without headers: {error}") from error
        else:
            square = [v for v in open_file(path).data_vars.values() if v.ndim == 2 and len(set(v.shape)) == 1]
            if len(square) != 1:
                raise DmastError(f"{path} has {len(square)} square matrices; give a file with one")
            settings["similarity"] = square[0].load()
    return settings, reading, files


def describe(chosen: Mapping[str, Any]) -> str:
    """A field's model in a few words."""
    words = [f"{kind} cycle" if kind != "trend" else kind for kind in chosen["cycles"]]
    if "lags" in chosen:
        words.append(f"{chosen['lags']} lag{'s' * (chosen['lags'] > 1)}")
    if chosen["rank"]:
        words.append(f"ALTO of rank {chosen['rank']} on {chosen['patterns']} patterns")
    return ", ".join(words if chosen["rank"] else [*words, "no ALTO"])

"""`validate`: how wrong the fill is on the user's own data."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from dmast.algebra.gapfill import hold_out
from dmast.api.fill import fill
from dmast.api.sampling import Region, sample_regions
from dmast.api.scoring import scores, tally
from dmast.blocks.budget import find_budget, format_memory
from dmast.errors import DmastError
from dmast.labels import Cube, Data, Flag, Source, read
from dmast.labels.fields import filled_fields
from dmast.models.filling.matching import with_labels

# Added to the user's seed, so that these gaps are never the ones on which the model is chosen.
_SEED = 104_729
_MOST_VALUES = 8_000_000  # of a cube that is scored whole
LEAST_ROOM = 260_000_000  # bytes
_READING = ("variables", "time", "space", "missing", "mask")


def validate(
    source: Source, *, seed: int = 0, progress: Callable[[str, int, int], None] | None = None, **options: Any
) -> xr.Dataset:
    """Hide observations in the shapes of the data's own gaps, fill without them, and score the fill on them.

    Returns `rmse`, `mae`, `bias` and `coverage` for each `variable` and `estimator`: dmast, each cell's
    climatology, and linear interpolation in time. The hidden values play no part in choosing or fitting
    the model. `options` are those of `fill`. Of a field over 8 million values, four regions of up to 4
    million each are scored, so time and memory are bounded. A tight `memory` lowers both numbers.
    """
    data = read(with_labels(source), **{key: options.pop(key) for key in _READING if key in options})
    budget = find_budget(options.get("memory"), None)
    if budget.room() < LEAST_ROOM:
        raise DmastError(f"validating needs {format_memory(budget.total(LEAST_ROOM))}; raise --memory")
    # The truth, its gappy copy and the masks take a quarter of the room at most, and the fill gets the rest.
    held = 3 * max(cube.dtype.itemsize for cube in data.cubes) + 4
    values = min(budget.room() // (4 * held), _MOST_VALUES)
    options["memory"] = budget.memory - held * min(values, max(prod(cube.shape) for cube in data.cubes))
    jobs = [(cube, region) for cube in data.cubes for region in sample_regions(cube, seed, values)]
    tallies: dict[str, np.ndarray] = {}
    for done, (cube, region) in enumerate(jobs):
        if progress:
            progress("validate", done, len(jobs))
        for name, counted in _score(data, cube, region, _SEED + seed + done, options).items():
            tallies[name] = tallies.get(name, 0) + counted
    tallies = {name: counted for name, counted in tallies.items() if counted[0, 0] > 0}
    if not tallies:
        raise DmastError(
            f"found too few valid values in {', '.join(data.fields)} to hide some and score a fill"
        )
    return scores(tallies, {name: str(data.dataset[name].attrs.get("units", "")) for name in tallies})


def _score(
    data: Data, cube: Cube, region: Region, seed: int, options: dict[str, Any]
) -> dict[str, np.ndarray]:
    # Positions may be data variables, so keep all that does not run along time.
    others = [
        name for name, v in data.dataset.data_vars.items() if data.time in v.dims and name not in cube.names
    ]
    flags = [f"{name}_flag" for name in filled_fields(data.dataset) if name in cube.names]
    fields = data.dataset.drop_vars(set(others) - set(flags))
    if cube.mask is not None:
        inside = cube.restore(cube.mask[None]).squeeze(data.time)
        fields = fields.assign(dmast_mask=inside)
    fields = fields.isel(region).compute()
    for flag in flags:  # of an earlier result, only the observations are truth
        name = flag.removesuffix("_flag")
        fields[name] = fields.variables[name].where(fields.variables[flag] == Flag.OBSERVED)
    fields = fields.drop_vars(flags)
    reading: dict[str, Any] = {"time": data.time, "space": cube.space}
    reading["mask"] = None if cube.mask is None else "dmast_mask"
    sample = read(fields, variables=cube.names, **reading)
    (part,) = sample.cubes
    truth = part.read()
    observed = np.isfinite(truth)
    hidden = hold_out(observed, seed) & (True if part.mask is None else part.mask)
    names = {name: index for index, name in enumerate(part.names) if hidden[:, index].any()}
    if not names:
        return {}
    for name, index in names.items():
        gappy = part.restore(np.where(hidden[:, index], np.nan, truth[:, index]), name)
        fields[name] = fields.variables[name].copy(data=gappy.values)
    filled = fill(fields, variables=list(names), **reading, **options)
    order = (data.time, *part.extra, *part.space)
    return {
        name: tally(
            truth[:, index],
            hidden[:, index],
            filled[name].transpose(*order).values,
            filled[f"{name}_error"].transpose(*order).values,
            sample.days,
            sample.year,
        )
        for name, index in names.items()
    }

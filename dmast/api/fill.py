"""`fill`: the whole job in one call, into memory, a lazy Dataset, or a store."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
import zarr

from dmast.blocks.budget import active_client
from dmast.blocks.running import Progress
from dmast.blocks.slabs import slab_unit
from dmast.blocks.workers import Findable, check_workers
from dmast.labels import Data, history_line
from dmast.models.filler import Filler
from dmast.models.filling.outputs import SUFFIXES
from dmast.models.filling.plans import Plans
from dmast.models.filling.results import Filling
from dmast.models.filling.state import Group
from dmast.store.chunks import store_chunks
from dmast.store.place import PathLike

if TYPE_CHECKING:
    from dmast.store.output import Output


def fill(
    data: Any,
    to: PathLike | None = None,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    progress: Progress | None = None,
    history: str | None = None,
    **settings: Any,
) -> xr.Dataset:
    """Fill the gaps in a DataArray, a Dataset or files. Return NAME, NAME_error and NAME_flag for each field.

    Data in memory give a result in memory, and Dask arrays a lazy one. With `to`, a path or URL, the result
    is written block by block, as NetCDF if the name ends in ".nc" and else as a Zarr store with its model,
    and returned from there. An earlier result at `to` is replaced only if `overwrite` is set.

    `settings` are those of `Filler`, and none is needed:

    - what to read: `variables`, `time`, `space`, `missing`, `mask`
    - what to fill: `max_gap`, `limits`
    - the model, otherwise chosen on held-out data: `rank`, `layout`, `log`, `residual`, `together`;
      and `forgetting`
    - the work: `memory` for all processes together, `tile`, `slab`

    `progress` is called with a stage's name, its work done and its total work. `history` replaces the line
    that is added to the attribute of that name. Unless the result is lazy and not yet computed, its
    `encoding["counts"]` has each field's number of values with each flag, and of empty steps.
    """
    filler = Filler(**settings)
    clean, history = filler.read(data), history or history_line("dmast.fill")
    if to is None:
        _check_cluster(clean)
        filling = filler.fit_for_filling(clean, progress=progress)
        result, counts = filling.labelled(filling.arrays(), history), filling.counts
    else:
        from dmast.store.output import open_output, open_result  # only a stored result needs NetCDF and locks

        with open_output(to, clean.paths, overwrite, storage_options) as output:
            counts = _fill_into(output, clean, filler, progress, history)
        result = open_result(to, storage_options)
    if counts:
        result.encoding["counts"] = counts
    return result


def plan_fill(data: Any, to: PathLike | None = None, **settings: Any) -> Plans:
    """How `fill` would do the job, from shapes alone. Print it. A job that cannot fit is refused here too."""
    filler = Filler(**settings)
    clean = filler.read(data)
    return Plans([cube.names for cube in clean.cubes], filler.plan(clean, stored=to is not None))


def _fill_into(
    output: "Output", clean: Data, filler: Filler, progress: Progress | None, history: str
) -> dict[str, dict[str, int]]:
    """Fit `filler`, and write the result and the model into an open output. Return the flags' counts."""
    from dmast.store.model import write_model

    _check_cluster(clean, output)
    filling = filler.fit_for_filling(clean, output.shelf, output.scratch, progress)
    chunks = {name: _chunks(clean, group) for group in filler.groups_ for name in group.names}
    template = filling.labelled(_placeholders(filling), history)
    streamed = {
        name + suffix: tuple(own[str(dim)] for dim in template[name].dims)
        for name, own in chunks.items()
        for suffix in SUFFIXES
    }
    filling.write(output.create(template, streamed), chunks)
    write_model(output, filler)
    return filling.counts


def _check_cluster(data: Data, output: "Output | None" = None) -> None:
    """Files that only tasks will read must be there for them. A Dask array's own files may be long gone."""
    client, backings = active_client(), {cube.backing for cube in data.cubes}
    if client is None or backings == {"memory"}:
        return
    places: list[str | Findable] = [*data.paths[:1], *data.paths[-1:]] if "file" in backings else []
    if output is not None:
        zarr.open_group(output.scratch, mode="a")  # so that there is something to find
        places.append(output.draft)
    check_workers(client, places)


def _chunks(data: Data, group: Group) -> Mapping[str, int]:
    """A chunk spans one level of one tile's core, and a number of steps that divides every slab."""
    block = {data.time: slab_unit(group.slab)} | dict.fromkeys(group.extra, 1)
    block |= {dim: axis.core for dim, axis in zip(group.space, group.tiling[1:], strict=False)}
    return dict(zip(block, store_chunks(list(block), list(block.values()), data.time), strict=True))


def _placeholders(filling: Filling) -> dict[str, tuple]:
    """Arrays of the result's shapes and types that take no memory."""
    return {
        name: tuple(
            np.broadcast_to(np.zeros((), dtype), (session.cube.shape[0], *session.cube.shape[2:]))
            for dtype in (field.dtype, np.float32, np.int8)
        )
        for session, _ in filling.parts
        for name, field in session.cube.variables.items()
    }

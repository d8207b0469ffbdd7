"""A fitted Filler together with the data it is to fill: the last pass, in the form that the caller wants."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from dmast.blocks.grouping import plan_complete
from dmast.blocks.job import Pass
from dmast.blocks.plan import require
from dmast.blocks.regions import Region
from dmast.blocks.slabs import Slab
from dmast.labels import Cube, Data, Flag, build_output
from dmast.models.filling.completing import Completing
from dmast.models.filling.fitting import job_of, slabs_to_fill
from dmast.models.filling.options import Options
from dmast.models.filling.outputs import ToSinks, gather_all, lazily, write_all
from dmast.models.filling.session import Session
from dmast.models.filling.state import Group, Shelf
from dmast.models.filling.tiles import Tiles


@dataclass(eq=False)
class Filling:
    data: Data
    parts: list[tuple[Session, Group]]
    shelf: Shelf
    options: Options
    counted: bool = True  # whether the data have had their census
    cubes: tuple[Cube, ...] | None = None  # the layout of the result, if it is not that of `parts`
    #: For each variable that has been filled: how many values have each flag, and how many steps are empty.
    counts: dict[str, dict[str, int]] = field(default_factory=dict)

    @property
    def lazy(self) -> bool:
        """Dask input gives a lazy result, and so do files on a cluster or too large to hold."""
        sessions, size = [s for s, _ in self.parts if s.cube.backing != "memory"], self._result_bytes
        return any(s.cube.backing == "dask" or s.client or size > s.budget.room() / 3 for s in sessions)

    @property
    def _result_bytes(self) -> int:
        """What the result takes from the budget. That of data in memory is the caller's, as they are."""
        cubes = [session.cube for session, _ in self.parts if session.cube.backing != "memory"]
        return sum(math.prod(cube.shape) * (cube.dtype.itemsize + 5) for cube in cubes)

    def loaded(self) -> dict[str, xr.Variable] | None:
        """The fields, if all of them are in memory by now."""
        fields: dict[str, xr.Variable] = {}
        for session, group in self.parts:
            if not isinstance(session.source, Region):
                return None
            values = session.source.values
            fields |= {name: session.cube.restore(values[:, at], name) for at, name in enumerate(group.names)}
        return fields

    def arrays(self, steps: range | None = None, lazy: bool | None = None) -> dict[str, tuple]:
        """Each variable's values, errors and flags, as (steps, levels, *space)."""
        lazy = self.lazy if lazy is None else lazy
        results: dict[str, tuple] = {}
        for session, group in self.parts:
            shared, slabs, how = self._prepare(session, group, steps, None, lazy)
            if lazy:
                filled = lazily(session, shared, slabs, how)
            else:
                filled, counts = gather_all(session, shared, slabs, how)
                self._count(session, group, counts)
            results |= {name: tuple(a[:, at] for a in filled) for at, name in enumerate(group.names)}
        return results

    def write(self, sinks: Mapping[str, Any], chunks: Mapping[str, Any], steps: range | None = None) -> None:
        """Assign each variable's three arrays to `sinks` inside tasks, in whole `chunks`."""
        for session, group in self.parts:
            own = chunks.get(group.names[0], chunks)
            shared, slabs, how = self._prepare(session, group, steps, own, False)
            self._count(
                session, group, write_all(session, shared, slabs, how, ToSinks.of(session.cube, sinks))
            )

    def _prepare(
        self, session: Session, group: Group, steps: range | None, chunks: Any, lazy: bool
    ) -> tuple[Completing, list[Slab], Pass]:
        slabs = slabs_to_fill(session, group, self.options, steps, chunks[session.cube.time] if chunks else 1)
        space = [chunks[dim] for dim in group.space] if chunks else []
        job = replace(job_of(session, group, slabs, self.shelf, chunks=space), lazy=lazy)
        if not lazy and chunks is None and self._result_bytes < session.budget.room() / 3:
            job = replace(job, held=job.held + self._result_bytes)
        how = plan_complete(job, session.budget)
        require(job, session.budget, how)
        assert session.empty is not None
        shared = Completing(
            Tiles.of(session, group, how.width * how.team),
            self.shelf,
            group.wanted,
            session.empty,
            limits=group.limits(self.options.limits),
            certain=tuple(self.counted or name in self.options.limits for name in group.names),
            max_gap=self.options.max_gap,
            blocks=job.blocks,
            team=how.team,
        )
        return shared, slabs, how

    def _count(self, session: Session, group: Group, counts: np.ndarray) -> None:
        assert session.empty is not None
        for name, own, empty in zip(group.names, counts.tolist(), session.empty.T, strict=True):
            self.counts[name] = {flag.name.lower(): own[flag] for flag in list(Flag)[1:]}
            self.counts[name]["empty_steps"] = int(empty.sum())

    def labelled(self, arrays: Mapping[str, tuple], history: str, steps: range | None = None) -> xr.Dataset:
        """The result as a Dataset, with the choices in each variable's attributes."""
        data = replace(self.data, cubes=self.cubes or tuple(session.cube for session, _ in self.parts))
        data = data if steps is None else data.isel(slice(steps.start, steps.stop))
        attrs = {
            name: dict(attributes(summary))
            for _, group in self.parts
            for name, summary in group.summary(self.options.limits).items()
        }
        return build_output(data, arrays, history, attrs)


def attributes(summary: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The choices in types that both NetCDF and Zarr can hold. Limits change, and are left out."""
    for key, value in summary.items():
        if isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, list | tuple):
            value = " ".join(map(str, value)) or "none"
        if key != "limits" and isinstance(value, str | int | float):
            yield f"dmast_{key}", value

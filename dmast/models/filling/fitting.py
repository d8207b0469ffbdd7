"""Planning and running the passes that fit one group of variables, or that take it through new steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from zarr.abc.store import Store

from dmast.algebra.gapfill import HALO_STEPS, Record, largest_rank, model_bytes_per_cell
from dmast.blocks import tiling
from dmast.blocks.census import Census, Extremes
from dmast.blocks.grouping import plan_learn
from dmast.blocks.job import Job
from dmast.blocks.plan import Plan, plan, plan_census, require
from dmast.blocks.slabs import Slab, cut_steps, slab_length, slab_unit, surround
from dmast.errors import DmastError
from dmast.labels import Cube
from dmast.labels.limits import physical_limits
from dmast.models.filling.choosing import choose_model
from dmast.models.filling.counting import new_copy, refuse_markers, take_census
from dmast.models.filling.learning import Earlier, learn_models
from dmast.models.filling.options import Options
from dmast.models.filling.session import Session
from dmast.models.filling.state import Group, Shelf


def new_group(number: int, cube: Cube, options: Options, earlier: Group | None = None) -> Group:
    """A group that has learned nothing. It takes the mask and the days of joining from an `earlier` one."""
    steps, variables, *cells = cube.shape
    tiles = tiling.cut(_space(cube, options))
    group = Group(
        number,
        cube.names,
        cube.extra,
        cube.space,
        _sizes(cube),
        tiles,
        options.slab or slab_length(steps, variables, tiles),
        seen=np.zeros(cube.shape[1:], bool),
        mask=_mask(cube),
        joined=tuple(np.full(size, -math.inf) for size in cells),
        extremes=(Extremes.none(),) * variables,
        declared=tuple(map(physical_limits, (v.attrs for v in cube.variables.values()), cube.valid)),
        typical=(),
    )
    if earlier is None or (earlier.names, earlier.sizes) != (group.names, group.sizes):
        return group
    mask = earlier.mask if group.mask is None else group.mask
    return replace(group, mask=mask, joined=earlier.joined, declared=earlier.declared)


def _sizes(cube: Cube) -> tuple[int, ...]:
    return tuple(cube.variables[cube.names[0]].sizes[dim] for dim in (*cube.extra, *cube.space))


def _mask(cube: Cube) -> np.ndarray | None:
    return None if cube.mask is None else np.where(cube.mask, np.int8(1), np.int8(-1))


def _space(cube: Cube, options: Options) -> tiling.Space:
    # Without a residual a cell does not lean on its neighbours, and the overlap has only to hide the seam.
    overlap = tiling.OVERLAP // 2 if options.settings.residual is False else tiling.OVERLAP
    return tiling.Space(cube.shape[1:], cube.periodic, cube.positions, options.tile, overlap)


def slabs_to_learn(session: Session, group: Group, options: Options) -> list[Slab]:
    return _surrounded(
        session, cut_steps(range(len(session.days)), group.slab, slab_unit(group.slab)), options
    )


def slabs_to_fill(
    session: Session, group: Group, options: Options, steps: range | None = None, chunk: int = 1
) -> list[Slab]:
    """The slabs of `steps`, by default all. No two share an output's `chunk`, counted from the first step."""
    steps = range(len(session.days)) if steps is None else steps
    runs = cut_steps(steps, group.slab, math.lcm(slab_unit(group.slab), chunk), group.seen.size)
    return _surrounded(session, runs, options)


def _surrounded(session: Session, runs: list[range], options: Options) -> list[Slab]:
    empty = np.zeros((len(session.days), 1), bool) if session.empty is None else session.empty
    return surround(runs, session.days, HALO_STEPS, np.asarray(empty.all(axis=1)), options.max_gap)


def job_of(
    session: Session,
    group: Group,
    slabs: list[Slab],
    shelf: Shelf | None,
    rank: int = 0,
    chunks: Sequence[int] = (),
) -> Job:
    """The shapes of the group's work. `rank` stands in for the model's until that has been chosen.

    `chunks` are the output's along space, if it has any.
    """
    model_bytes = model_bytes_per_cell(rank if group.choices is None else group.choices.rank)
    return session.job(group, slabs, model_bytes, isinstance(shelf, dict), chunks)


def plan_fit(
    sessions: list[Session], groups: list[Group], options: Options, shelf: Shelf | None, scratch: bool
) -> list[Plan]:
    """The plan of each group, which leaves room for what the others keep in memory meanwhile."""
    jobs = []
    for session, group in zip(sessions, groups, strict=True):
        rank = largest_rank(options.settings, len(session.days), math.prod(a.widest for a in group.tiling))
        if len(group.names) > 1 and options.settings.together is None:
            rank *= 2  # a variable may keep its own model beside the joint one
        job = job_of(session, group, slabs_to_learn(session, group, options), shelf, rank)
        lazy = not scratch and session.cube.backing == "dask"
        jobs.append(replace(job, filled=slabs_to_fill(session, group, options), lazy=lazy))
    held = sum(job.held for job in jobs)
    for session, job in zip(sessions, jobs, strict=True):
        session.elsewhere = held - job.held
    return [plan(replace(job, held=held), s.budget, scratch) for s, job in zip(sessions, jobs, strict=True)]


def count(
    session: Session, group: Group, planned: Plan, options: Options, scratch: Store | None
) -> tuple[Group, Census]:
    """Take the census of a new group, and refuse data that cannot be fitted."""
    copy = None
    if planned.staged is not None and scratch is not None:
        copy = new_copy(session, scratch, f"source-{group.number}", planned.staged)
    census = take_census(session, group, planned.census, copy)
    return _counted(group, census, options), census


def refuse_empty(groups: Sequence[Group]) -> None:
    """A field with no observation stays empty beside others, but there must be others."""
    if not any(group.seen.any() for group in groups):
        where = "" if all(group.excluded is None for group in groups) else " inside the mask"
        raise DmastError(
            f"there is no valid value{where} in {', '.join(name for g in groups for name in g.names)}; "
            "check the input, or name other fields with --var (variables=)"
        )


def _counted(group: Group, census: Census, options: Options, fresh: np.ndarray | None = None) -> Group:
    """The group with a census taken in, of which only the `fresh` steps, if any, are new to it."""
    news = census.counts[slice(0) if fresh is None else fresh].sum(axis=0).tolist()
    extremes = tuple(map(Extremes.updated, group.extremes, census.extremes, news))
    group = replace(group, seen=group.seen | census.seen, extremes=extremes)
    refuse_markers(group, options.limits)
    return group


def fit_group(
    session: Session,
    group: Group,
    planned: Plan,
    census: Census,
    year: float | None,
    options: Options,
    shelf: Shelf,
) -> Group:
    """Choose a counted group's model, and put its tiles on `shelf`."""
    days = session.days
    spacing = float(np.median(np.diff(days))) if len(days) > 1 else 1.0
    span, extremes = float(days[-1] - days[0]), tuple(one.values for one in group.extremes)
    record = Record(len(days), span, spacing, year, group.limits(options.limits), extremes)
    group = choose_model(session, group, planned.job, planned.choose, census.counts, record, options.settings)
    learn_group(session, group, options, shelf, None)
    return group


def learn_group(
    session: Session, group: Group, options: Options, shelf: Shelf, earlier: Earlier | None
) -> None:
    """Put the group's tiles on `shelf`: new ones, or the `earlier` ones after the fresh steps."""
    slabs = slabs_to_learn(session, group, options)
    job = job_of(session, group, slabs, shelf)
    how = plan_learn(job, session.budget)
    require(job, session.budget, how)
    if earlier is None and options.settings.forgetting < 1:  # forgetting needs the steps as a stream
        earlier = Earlier({}, np.ones(len(session.days), bool))
    learn_models(session, group, slabs, how, shelf, earlier)


def recount(
    session: Session, group: Group, options: Options, shelf: Shelf, fresh: np.ndarray | None = None
) -> Group:
    """Take the census of later data, and widen the group's limits where those data pass them."""
    job = job_of(session, group, slabs_to_learn(session, group, options), shelf)
    how = plan_census(job, session.budget)
    require(job, session.budget, how, plan_learn(job, session.budget))
    group = _counted(group, take_census(session, group, how), options, fresh)
    assert group.choices is not None
    return replace(group, choices=replace(group.choices, limits=group.limits(options.limits)))


def grow_group(
    group: Group, cube: Cube, moved: Mapping[str, np.ndarray], since: float, options: Options
) -> tuple[Group, list | None]:
    """The group on the labels of `cube`, and where its tiles come from. New positions join on day `since`."""
    dims = (*group.extra, *group.space)
    places = [
        np.asarray(moved.get(dim, np.arange(size))) for dim, size in zip(dims, group.sizes, strict=True)
    ]
    if tuple(map(len, places)) != _sizes(cube):
        raise DmastError(
            f"{group.names[0]} has {_sizes(cube)} cells along ({', '.join(dims)}), and the model "
            f"{tuple(map(len, places))}; give the data labels that match them to the model's"
        )
    mask = _mask(cube)
    if all(np.array_equal(at, np.arange(size)) for at, size in zip(places, group.sizes, strict=True)):
        return group if mask is None else replace(group, mask=mask), None
    levels = np.zeros(1, int)
    for at, size in zip(places[: len(group.extra)], group.sizes, strict=False):
        levels = np.where((levels[:, None] >= 0) & (at >= 0), levels[:, None] * size + at, -1).ravel()
    axes = [levels, *(places[len(group.extra) :] or [np.zeros(1, int)])]
    tiles = tiling.regrow(group.tiling, axes, _space(cube, options))
    if mask is None and group.mask is not None:
        mask = _moved(group.mask, axes, 0)
    grown = replace(
        group,
        sizes=_sizes(cube),
        tiling=tiles,
        slab=options.slab or min(group.slab, slab_length(group.slab, len(group.names), tiles)),
        seen=_moved(group.seen, axes, False),
        mask=mask,
        joined=tuple(_moved(days, [at], since) for days, at in zip(group.joined, axes, strict=True)),
    )
    return grown, list(map(tiling.ancestors, group.tiling, tiles, axes))


def _moved(array: np.ndarray, axes: list[np.ndarray], new: float) -> np.ndarray:
    """The array with its last axes rearranged, and `new` where a position is -1."""
    padding = [(0, 0)] * (array.ndim - len(axes)) + [(0, 1)] * len(axes)
    return np.pad(array, padding, constant_values=new)[np.ix_(*map(range, array.shape[: -len(axes)]), *axes)]

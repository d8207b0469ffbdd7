"""The memory plan: how tiles and slabs are grouped into tasks. It is arithmetic on shapes alone.

Tiles and slabs decide the numbers, and are given. For each pass the plan tries a ladder of groupings, drops
those that exceed the budget, and takes the one that a rough model of costs finds quickest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np

from dmast.algebra.gapfill import SAMPLE_VALUES, WORK_BYTES_PER_VALUE
from dmast.blocks.boxes import Band, learning_bands, output_bands
from dmast.blocks.budget import Budget, format_memory
from dmast.blocks.regions import (
    PIECE_VALUES,
    Edges,
    grouped_edges,
    longest_chunks,
    piece_shape,
    regular_edges,
    touched,
)
from dmast.blocks.slabs import Slab
from dmast.blocks.tiling import Tiling
from dmast.errors import DmastError

#: A source that would be read more often than this is copied once, to chunks that suit the tiles.
MOST_PASSES = 3.6
_READ_COPIES = 3  # of a piece, while it is decompressed, decoded and cleaned
_CENSUS_VALUES, _STAGING_VALUES, _LAZY_CHUNK_BYTES = 2**23, 2**26, 2**28
_SAMPLE_STEPS = 96
_WORK_BYTES = 12_000_000  # what the numerics take however small the tile
_STAGED_CHUNK = (16, 1, 1, 128, 128)
# Nanoseconds. Reading the source is charged more than a disk takes, since it may be far away.
_SOLVE_COST, _SOURCE_COST, _STAGED_COST, _TASK_COST = 40, 30, 3, 2e6


@dataclass(frozen=True)
class Job:
    """The shapes of one cube's fill."""

    shape: tuple[int, ...]  # (steps, variables, levels, *space)
    itemsize: int
    edges: Edges | None  # of the source's chunks; None if it is in memory
    tiling: Tiling
    slabs: Sequence[Slab]
    blocks: tuple[int, ...]  # of the output, along levels and space
    model_bytes: int  # for each variable, level and cell of a tile
    held: int = 0  # what each process keeps throughout: masks, and models unless they are on disk
    lazy: bool = False  # whether a task of the last pass returns its results instead of writing them
    staged: bool = False  # whether the source is a copy

    @cached_property
    def chunks(self) -> tuple[int, ...] | None:
        return None if self.edges is None else longest_chunks(self.edges)

    @property
    def tile_cells(self) -> int:
        return self.shape[1] * math.prod(axis.widest for axis in self.tiling)

    @property
    def piece_bytes(self) -> int:
        if self.chunks is None:
            return 0
        return _READ_COPIES * self.itemsize * math.prod(piece_shape(self.shape, self.chunks, PIECE_VALUES))

    def work_bytes(self, steps: int) -> int:
        """One tile at work: the numerics, its values, and its model before and after."""
        per_value = WORK_BYTES_PER_VALUE + 2 * self.itemsize
        return _WORK_BYTES + self.tile_cells * (steps * per_value + 2 * self.model_bytes)


@dataclass(frozen=True)
class Pass:
    """How one pass over the source is cut into tasks."""

    tasks: int
    width: int  # tasks at once in each process
    team: int  # threads in each task
    bytes: int  # the most that one task holds
    reads: float  # values read, over the values in the source
    cost: float = 0.0
    bands: tuple[list[Band], ...] = ()  # a task takes one of each axis
    run: int = 1  # slabs read at once
    boxes: Edges = ()  # what the tasks of the census read


@dataclass(frozen=True)
class Plan:
    job: Job
    budget: Budget
    census: Pass
    choose: Pass
    learn: Pass
    complete: Pass
    staged: tuple[int, ...] | None = None  # the chunks of the copy that the census makes, if it makes one

    @property
    def passes(self) -> dict[str, Pass]:
        return {"census": self.census, "choose": self.choose, "learn": self.learn, "complete": self.complete}

    @property
    def reads(self) -> float:
        """How many times the source is read."""
        return self.census.reads if self.staged else sum(one.reads for one in self.passes.values())

    @property
    def peak(self) -> int:
        return self.budget.total(max(one.width * one.bytes for one in self.passes.values()), self.job.held)


def plan(job: Job, budget: Budget, scratch: bool) -> Plan:
    """Plan all passes, through a copy if there is `scratch` space and need. Refuse a job that cannot fit."""

    def planned(census: Pass, read: Job, staged: tuple[int, ...] | None) -> Plan:
        passes = plan_choose(read, budget), plan_learn(read, budget), plan_complete(read, budget)
        return Plan(job, budget, census, *passes, staged)

    plans = [planned(plan_census(job, budget), job, None)]
    if scratch and job.chunks is not None and (plans[0].reads > MOST_PASSES or not _fits(plans[0])):
        census = plan_census(job, budget, staging=True)
        chunks = _staged_chunks(job.shape, longest_chunks(census.boxes))
        plans.append(
            planned(census, replace(job, edges=regular_edges(job.shape, chunks), staged=True), chunks)
        )
        plans.sort(key=lambda one: one.reads)
    best = next(filter(_fits, plans), None) or min(plans, key=lambda one: one.peak)
    require(job, budget, *best.passes.values())
    return best


def _fits(plan: Plan) -> bool:
    return all(one.bytes <= plan.budget.room(plan.job.held) for one in plan.passes.values())


def require(job: Job, budget: Budget, *passes: Pass) -> None:
    """Refuse passes that exceed the budget, with the memory that they need."""
    need = max(one.bytes for one in passes)
    if need <= budget.room(job.held):
        return
    remedies = ["allow more with --memory (memory=)", *(["use fewer workers"] if budget.workers > 1 else [])]
    total = budget.total(need, job.held)
    problem = f"needs {format_memory(total)} of memory, and has {format_memory(budget.memory)}"
    if total <= budget.memory:
        each = (budget.total(need, job.held) - budget.total(0, job.held)) // budget.processes
        short = each - budget.room(job.held)
        problem, remedies = f"needs {format_memory(short)} more that each worker can use", ["use larger ones"]
    if job.chunks is not None and job.piece_bytes > need / 2:
        remedies.append(f"give the source chunks smaller than its {format_memory(job.piece_bytes / 3)}")
    if job.held > need:
        remedies.append("write to a store (to=), which keeps the models on disk")
    raise DmastError(f"this job {problem}; {', or '.join(remedies)}")


def plan_census(job: Job, budget: Budget, staging: bool = False) -> Pass:
    """Boxes of whole chunks. For a copy they are as near to holding whole chunks of it as there is room."""
    room = budget.room(job.held)
    chunks = job.chunks or (1, 1, *job.shape[2:])
    allowed = (room - job.piece_bytes) // (2 * job.itemsize * budget.threads)
    box = piece_shape(job.shape, chunks, min(_CENSUS_VALUES, allowed))
    boxes, reads = regular_edges(job.shape, box), 0.0
    if job.edges is not None:
        if staging:  # the copy's chunks are regular, so these boxes may cut the source's
            box = _staging_box(job, min(_STAGING_VALUES, allowed))
        boxes = regular_edges(job.shape, box) if staging else tuple(map(grouped_edges, job.edges, box))
        reads = math.prod(
            touched(own, at[:-1], at[1:]) / at[-1] for own, at in zip(job.edges, boxes, strict=True)
        )
    tasks = math.prod(len(axis) - 1 for axis in boxes)
    step_bytes = 6 * job.itemsize * math.prod(box[2:])  # the census works through a box a map at a time
    need = math.prod(box) * job.itemsize * (2 if staging else job.chunks is not None)
    need += job.piece_bytes + step_bytes
    width = max(min(budget.threads, tasks, room // need), 1)
    return Pass(tasks, width, 1, need, reads, boxes=boxes)


def _wanted_chunks(shape: Sequence[int]) -> list[int]:
    wanted = [*_STAGED_CHUNK] if len(shape) == 5 else [256, 1, 1, 1024]
    wanted[1] = shape[1]
    return list(map(min, wanted, shape))


def _staging_box(job: Job, values: int) -> tuple[int, ...]:
    assert job.edges is not None
    shape, units, counts = job.shape, piece_shape(job.shape, longest_chunks(job.edges), 0), []
    for edges, unit, wanted in zip(job.edges, units, _wanted_chunks(shape), strict=True):
        ragged = unit < edges[-1] and (edges[:-1] % unit).any()  # then a long box cuts fewer chunks
        counts.append(math.ceil(min(max(wanted, 4 * unit * ragged), edges[-1]) / unit))
    while max(counts) > 1 and math.prod(counts) * math.prod(units) > values:
        most = counts.index(max(counts))
        counts[most] = (counts[most] + 1) // 2
    least = [count * unit for count, unit in zip(counts, units, strict=True)]
    return piece_shape(shape, least, min(values, _CENSUS_VALUES))


def _staged_chunks(shape: Sequence[int], box: Sequence[int]) -> tuple[int, ...]:
    """Chunks near the wanted ones, such that no two boxes share one."""
    chunks = []
    for size, length, wanted in zip(shape, box, _wanted_chunks(shape), strict=True):
        divisors = (n for n in range(wanted, wanted // 2, -1) if length == size or length % n == 0)
        chunks.append(next(divisors, length) if length > wanted else length)
    while 2 * math.prod(chunks) <= math.prod(_STAGED_CHUNK) and 2 * chunks[0] <= min(box[0], 64):
        if box[0] < shape[0] and box[0] % (2 * chunks[0]):
            break
        chunks[0] *= 2
    return tuple(chunks)


def sample_shape(job: Job) -> tuple[int, int]:
    """How many blocks, of how many steps, the model is chosen on."""
    steps, tiles = job.shape[0], math.prod(len(axis.spans) for axis in job.tiling)
    affordable = SAMPLE_VALUES / job.tile_cells
    if tiles == 1 and steps <= 1.25 * affordable:
        return 1, steps
    least = min(steps, _SAMPLE_STEPS, max(round(2 * affordable), 16))
    count = min(max(round(affordable / least + 0.45), 1), 4, tiles * (steps // least))
    return count, min(max(int(affordable / count), least), steps)


def plan_choose(job: Job, budget: Budget) -> Pass:
    count, steps = sample_shape(job)
    need = count * job.work_bytes(steps) + job.piece_bytes
    if job.chunks is None:
        return Pass(1, 1, 1, need, 0)
    extent = (steps, job.shape[1], *(axis.widest for axis in job.tiling))
    # A sample at a random place reads a chunk's length more than its own along each axis.
    read = (min(n + chunk - 1, size) for n, chunk, size in zip(extent, job.chunks, job.shape, strict=True))
    return Pass(1, 1, 1, need, count * math.prod(read) / math.prod(job.shape))


def plan_learn(job: Job, budget: Budget) -> Pass:
    """A task takes a box of tiles through the whole record, reading one slab at a time or all at once."""
    cuts = [[learning_bands(axis, count) for count in _ladder(len(axis.spans))] for axis in job.tiling]
    return _quickest(job, budget, "learn", cuts, sorted({1, len(job.slabs)}))


def plan_complete(job: Job, budget: Budget) -> Pass:
    """A task fills a box of blocks over a run of slabs. Tiles on its rim are solved by its neighbour too."""
    cuts = [
        [output_bands(axis, count, block) for count in _ladder(math.ceil(axis.size / block))]
        for axis, block in zip(job.tiling, job.blocks, strict=True)
    ]
    return _quickest(job, budget, "complete", cuts, _ladder(len(job.slabs)))


def _ladder(most: int) -> list[int]:
    return sorted({min(round(1.4**power), most) for power in range(int(math.log(most, 1.4)) + 2)})


@dataclass(frozen=True)
class _Cut:
    """One way to cut one axis, in the numbers that memory and cost depend on."""

    bands: list[Band]
    held: int  # the most positions that a band reads
    read: int  # positions in the chunks that the bands touch, summed over bands
    solved: int  # positions in the spans of the busiest band
    spans: int  # spans in the busiest band
    output: int

    @classmethod
    def of(cls, job: Job, axis: int, bands: list[Band]) -> "_Cut":
        spans, read = job.tiling[axis].spans, 0
        if job.edges is not None:
            edges = job.edges[axis + 2]
            chunks = np.concatenate(
                [np.unique(np.searchsorted(edges, band.index, "right")) for band in bands]
            )
            read = int((edges[chunks] - edges[chunks - 1]).sum())
        return cls(
            bands,
            max(len(band.index) for band in bands),
            read,
            max(sum(len(spans[span]) for span in band.spans) for band in bands),
            max(len(band.spans) for band in bands),
            max(len(band.output) for band in bands),
        )


def runs_of(slabs: Sequence[Slab], run: int) -> list[Sequence[Slab]]:
    return [slabs[start : start + run] for start in range(0, len(slabs), run)]


def _quickest(
    job: Job,
    budget: Budget,
    kind: Literal["learn", "complete"],
    cuts: list[list[list[Band]]],
    runs: list[int],
) -> Pass:
    """The leanest of the quickest groupings that fit. If none fits, the leanest of all."""
    axes = [[_Cut.of(job, axis, bands) for bands in ways] for axis, ways in enumerate(cuts)]
    options = [option for run in runs for option in _options(job, budget, kind, axes, run)]
    fitting = [option for option in options if option.bytes <= budget.room(job.held)]
    if not fitting:
        return min(options, key=lambda option: option.bytes)
    least = min(option.cost for option in fitting)
    return min((o for o in fitting if o.cost <= 1.04 * least), key=lambda option: option.bytes * option.width)


def _options(job: Job, budget: Budget, kind: str, axes: list[list[_Cut]], run: int) -> Iterator[Pass]:
    learning, variables, room = kind == "learn", job.shape[1], budget.room(job.held)
    runs = runs_of(job.slabs, run)
    ends = [(r[0].steps, r[-1].steps) if learning else (r[0].reach, r[-1].reach) for r in runs]
    held_steps = max(last.stop - first.start for first, last in ends)
    read_steps = (
        touched(job.edges[0], *zip(*((a.start, b.stop) for a, b in ends), strict=True)) if job.edges else 0
    )
    slab_steps = max(len(slab.steps) for slab in job.slabs)
    work_steps = [len(slab.steps if learning else slab.halo) for slab in job.slabs]
    work, reach = job.work_bytes(max(work_steps)), max(len(slab.reach) for slab in job.slabs)
    piece, rounds, all_steps = job.piece_bytes, 1 if learning else len(runs), sum(work_steps)
    teams = sorted({budget.threads, *(2**power for power in range(budget.threads.bit_length()))})
    for box in product(*axes):
        tasks = rounds * math.prod(len(cut.bands) for cut in box)
        solved = variables * math.prod(cut.solved for cut in box)
        read = read_steps * variables * math.prod(cut.read for cut in box)
        fixed = held_steps * variables * math.prod(cut.held for cut in box) * job.itemsize * bool(job.chunks)
        cost = read * (_STAGED_COST if job.staged else _SOURCE_COST) / tasks
        cost += _SOLVE_COST * solved * all_steps / rounds
        if learning:
            fixed += solved * job.model_bytes
        else:
            fixed += _blending_bytes(job, box, slab_steps, reach)
        if job.lazy and not learning:
            result = run * slab_steps * variables * math.prod(c.output for c in box) * (job.itemsize + 5)
            fixed += 2 * result
            cost *= 1 + 0.1 * (result > _LAZY_CHUNK_BYTES)
        for team in (team for team in teams if team <= math.prod(cut.spans for cut in box)):
            if team > 1 and job.lazy and not learning:
                break
            need = fixed + team * max(work, piece) + (team > 1) * 2 * work // 5
            width = max(min(budget.threads // team, math.ceil(tasks / budget.processes), room // need), 1)
            waves = math.ceil(tasks / (width * budget.processes))
            time = waves * (cost / (1 + 0.8 * (team - 1)) + _TASK_COST)
            if job.lazy and not learning and width < min(budget.threads, math.ceil(tasks / budget.processes)):
                time *= 100  # Dask, not the plan, decides how many chunks of a lazy result are made at once
            bands = tuple(cut.bands for cut in box)
            yield Pass(tasks, width, team, need, read / math.prod(job.shape), time, bands, run)


def _blending_bytes(job: Job, box: Sequence[_Cut], steps: int, reach: int) -> int:
    """The blocks that wait for tiles, and one block while it is finished and compressed."""
    levels, *space = job.blocks
    block = job.shape[1] * levels * math.prod(space)
    waiting = math.prod(cut.output for cut in box[1:])  # any tile of stations may reach any block
    if len(space) == 2:
        rows = math.ceil((job.tiling[1].widest - job.tiling[1].core + space[0]) / space[0])
        waiting = min(waiting, max(rows * space[0], job.tiling[1].widest) * box[2].output)
    sums = job.shape[1] * max(levels, job.tiling[0].widest) * waiting * steps * (job.itemsize + 4)
    return sums + block * (steps * (3 * job.itemsize + 8) + reach * (job.itemsize + 6))

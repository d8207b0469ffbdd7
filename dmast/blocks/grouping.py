"""Grouping tiles and slabs into the tasks that learn and fill them.

A ladder of groupings is tried. Of those within the budget, a rough model of costs picks the quickest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from dmast.blocks.boxes import Band, learning_bands, output_bands
from dmast.blocks.budget import Budget
from dmast.blocks.job import Job, Pass, resident
from dmast.blocks.regions import distinct, touched
from dmast.blocks.slabs import Slab

# Nanoseconds for a value, and for a task. The source is charged more than a disk takes: it may be far away.
_SOLVE_COST, _SOURCE_COST, _STAGED_COST, _TASK_COST = 150, 30, 3, 2e6
_TEAM_GAIN = 0.8  # what each further thread of a task adds to its speed
_MOST_REPEATS = 4
_LAZY_CHUNK_BYTES = 2**28
_LEARNING_READS, _MOST_READERS = 1.25, 4  # passes for each process that learns, and for how many processes


def plan_learn(job: Job, budget: Budget) -> Pass:
    """A task takes a box of tiles through the whole record, reading one slab at a time or all at once."""
    axes = [
        [_Cut.of(job, number, learning_bands(axis, count)) for count in _ladder(len(axis.spans))]
        for number, axis in enumerate(job.tiling)
    ]
    options: list[Pass] = []
    for run in sorted({1, len(job.slabs)}):
        steps = _Steps.of(job, [slab.steps for slab in job.slabs], [slab.steps for slab in job.slabs], run)
        for box in product(*axes):
            models = job.shape[1] * math.prod(cut.solved for cut in box) * job.model_bytes
            options += _staffed(job, budget, box, steps, 1, models, budget.threads)
    options = _fitting(options, budget.room(job.held))
    if not job.staged:  # the threads of a process can share one read, so only more processes need more reads
        least = min(option.reads for option in options)
        most = max(1.1 * least, _LEARNING_READS * min(budget.processes, _MOST_READERS))
        options = [option for option in options if option.reads <= most]
    return _quickest(options)


def plan_complete(job: Job, budget: Budget) -> Pass:
    """A task fills a box of blocks over a run of slabs. Tiles on its rim are solved by its neighbour too."""
    axes = [list(_output_cuts(job, number)) for number in range(len(job.tiling))]
    slabs, room = job.filled or job.slabs, budget.room(job.held)
    longest, reach = max(len(slab.steps) for slab in slabs), max(len(slab.reach) for slab in slabs)
    options: list[Pass] = []
    for run in _ladder(len(slabs)):
        steps = _Steps.of(job, [slab.reach for slab in slabs], [slab.halo for slab in slabs], run)
        rounds = math.ceil(len(slabs) / run)
        for box in product(*axes):
            held = _blending_bytes(job, box, longest, reach)
            if not job.lazy:
                options += _staffed(job, budget, box, steps, rounds, held, budget.threads)
                continue
            result = run * longest * job.shape[1] * math.prod(cut.output for cut in box) * (job.itemsize + 5)
            (option,) = _staffed(job, budget, box, steps, rounds, held + 2 * result, 1)
            # Dask, not the plan, decides how many chunks of a lazy result are made at once.
            crowded = option.bytes * min(budget.threads, math.ceil(option.tasks / budget.processes)) > room
            penalty = 100 if crowded else 1.1 if result > _LAZY_CHUNK_BYTES else 1
            options.append(replace(option, cost=penalty * option.cost))
    return _quickest(_fitting(options, room))


def _output_cuts(job: Job, number: int) -> Iterator["_Cut"]:
    """Ever finer cuts of an axis, until they only repeat work, as soon happens with shuffled stations."""
    axis, block = job.tiling[number], job.blocks[number]
    for count in _ladder(math.ceil(axis.size / block)):
        yield (cut := _Cut.of(job, number, output_bands(axis, count, block)))
        if cut.total > _MOST_REPEATS * axis.size:
            return


def runs_of(slabs: Sequence[Slab], run: int) -> list[Sequence[Slab]]:
    return [slabs[start : start + run] for start in range(0, len(slabs), run)]


def _ladder(most: int) -> list[int]:
    return sorted({min(round(1.4**power), most) for power in range(int(math.log(most, 1.4)) + 2)})


def _fitting(options: list[Pass], room: int) -> list[Pass]:
    """The options that fit, or else the leanest, which says what the job needs."""
    return [one for one in options if one.bytes <= room] or [min(options, key=lambda one: one.bytes)]


def _quickest(options: list[Pass]) -> Pass:
    """The leanest of those that are about as quick as any."""
    least = min(one.cost for one in options)
    return min((one for one in options if one.cost <= 1.04 * least), key=lambda one: one.bytes * one.width)


@dataclass(frozen=True)
class _Cut:
    """One way to cut one axis, in the numbers that memory and cost depend on."""

    bands: list[Band]
    held: int  # the most positions that a band reads
    read: int  # positions in the chunks that the bands touch, summed over bands
    solved: int  # positions in the spans of the busiest band
    total: int  # the same, summed over bands
    spans: int  # spans in the busiest band
    output: int  # the most positions that a band completes

    @classmethod
    def of(cls, job: Job, axis: int, bands: list[Band]) -> "_Cut":
        spans, read = job.tiling[axis].spans, 0
        if job.edges is not None:
            edges = job.edges[axis + 2]
            chunks = np.concatenate([distinct(np.searchsorted(edges, band.index, "right")) for band in bands])
            read = int((edges[chunks] - edges[chunks - 1]).sum())
        solved = [sum(len(spans[span]) for span in band.spans) for band in bands]
        return cls(
            bands,
            max(len(band.index) for band in bands),
            read,
            max(solved),
            sum(solved),
            max(len(band.spans) for band in bands),
            max(len(band.output) for band in bands),
        )


@dataclass(frozen=True)
class _Steps:
    """The same for time, when `run` slabs are read at once."""

    run: int
    held: int
    read: int
    solved: int  # in the longest slab
    total: int

    @classmethod
    def of(cls, job: Job, read: list[range], solved: list[range], run: int) -> "_Steps":
        starts = np.array([steps.start for steps in read[::run]])
        stops = np.array([read[min(at + run, len(read)) - 1].stop for at in range(0, len(read), run)])
        chunked = 0 if job.edges is None else touched(job.edges[0], starts, stops)
        return cls(run, int((stops - starts).max()), chunked, max(map(len, solved)), sum(map(len, solved)))


def _staffed(
    job: Job, budget: Budget, box: Sequence[_Cut], steps: _Steps, rounds: int, held: int, threads: int
) -> Iterator[Pass]:
    """A grouping of `rounds` tasks for each box, with each number of threads to a task up to `threads`.

    `held` is what a task keeps beside the values that it has read and the tiles that it is solving.
    """
    variables, tasks = job.shape[1], rounds * math.prod(len(cut.bands) for cut in box)
    if job.edges is not None:
        held += steps.held * variables * math.prod(cut.held for cut in box) * job.itemsize
    read = steps.read * variables * math.prod(cut.read for cut in box)
    fixed = read * (_STAGED_COST if job.staged else _SOURCE_COST) / tasks
    per_cell = _SOLVE_COST * variables * steps.total
    mean = fixed + per_cell * math.prod(cut.total for cut in box) / tasks
    busiest = fixed + per_cell * math.prod(cut.solved for cut in box) / rounds
    work, piece, room = job.work_bytes(steps.solved), job.piece_bytes, budget.room(job.held)
    for team in sorted({threads, *(2**power for power in range(threads.bit_length()))}):
        if team > math.prod(cut.spans for cut in box):
            break
        need = resident(held + team * max(work, piece) + (team > 1) * 2 * work // 5)
        width = max(min(budget.threads // team, math.ceil(tasks / budget.processes), room // need), 1)
        waves = math.ceil(tasks / (width * budget.processes))
        cost = (busiest + (waves - 1) * mean) / (1 + _TEAM_GAIN * (team - 1)) + waves * _TASK_COST
        bands = tuple(cut.bands for cut in box)
        yield Pass(tasks, width, team, need, read / math.prod(job.shape), cost, bands, steps.run)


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

"""The memory plan: how each pass is cut into tasks, and whether to copy the source first.

It is arithmetic on shapes alone. Tiles and slabs decide the numbers and are given; the plan only groups them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dmast.algebra.gapfill import SAMPLE_VALUES
from dmast.blocks.budget import Budget, format_memory
from dmast.blocks.census import CENSUS_BYTES
from dmast.blocks.grouping import plan_complete, plan_learn
from dmast.blocks.job import Job, Pass, resident
from dmast.blocks.regions import grouped_edges, longest_chunks, piece_shape, regular_edges, touched
from dmast.errors import DmastError

# A source that would be read more often than this is copied once, to chunks that suit the tiles.
_MOST_PASSES = 3.6
_CENSUS_VALUES, _STAGING_VALUES = 2**23, 2**26
_SAMPLE_STEPS = 96
_STAGED_CHUNK = (16, 1, 1, 128, 128)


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
    if scratch and job.chunks is not None and (plans[0].reads > _MOST_PASSES or not _fits(plans[0])):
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
        short = need - budget.room(job.held)
        problem, remedies = f"needs {format_memory(short)} more that each worker can use", ["use larger ones"]
    if job.chunk_bytes > need / 6:
        remedies.append(f"give the source chunks smaller than its {format_memory(job.chunk_bytes)}")
    if job.held > need:
        remedies.append("write to a store (to=), which keeps the models on disk")
    raise DmastError(f"this job {problem}; {', or '.join(remedies)}")


def plan_census(job: Job, budget: Budget, staging: bool = False) -> Pass:
    """Boxes of whole chunks. For a copy they are as near to holding whole chunks of it as there is room."""
    room = budget.room(job.held)
    chunks = job.chunks or (1, 1, *job.shape[2:])
    # The values of a box: it is held once, once more while it is copied, and there is a mask of its cells.
    allowed = (room - resident(job.piece_bytes + CENSUS_BYTES)) // budget.threads // (3 * job.itemsize)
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
    need = math.prod(box) * job.itemsize * (2 if staging else job.chunks is not None)
    need = resident(need + job.piece_bytes + CENSUS_BYTES + 2 * math.prod(box[1:]))  # and the cells seen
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
    steps, tiles = job.shape[0], job.tiles
    affordable = SAMPLE_VALUES / job.tile_cells
    if tiles == 1 and steps <= 1.25 * affordable:
        return 1, steps
    least = min(steps, _SAMPLE_STEPS, max(round(2 * affordable), 16))
    count = min(max(round(affordable / least + 0.45), 1), 4, tiles * (steps // least))
    return count, min(max(int(affordable / count), least), steps)


def plan_choose(job: Job, budget: Budget) -> Pass:
    """One task. It reads every crossing of its samples' steps, rows and columns, so no chunk twice."""
    count, steps = sample_shape(job)
    work = resident(count * job.work_bytes(steps))
    if job.chunks is None:
        return Pass(1, 1, 1, work, 0)
    extent = (steps, job.shape[1], *(axis.widest for axis in job.tiling))
    held = math.prod(min(count * n, size) for n, size in zip(extent, job.shape, strict=True))
    reading, piece = (
        resident(job.itemsize * (held + 2 * count * math.prod(extent))),
        resident(job.piece_bytes),
    )
    team = max(min(budget.threads, (budget.room(job.held) - reading) // piece), 1)
    # A sample at a random place reads a chunk's length more than its own along each axis.
    shares = (
        count * (n + chunk - 1) / size for n, chunk, size in zip(extent, job.chunks, job.shape, strict=True)
    )
    return Pass(1, 1, team, max(work, reading + team * piece), math.prod(min(s, 1) for s in shares))

"""The memory plan of a fill, as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dmast.blocks.budget import format_memory
from dmast.blocks.plan import Plan


@dataclass(frozen=True, repr=False)
class Plans:
    """One plan for each group of variables. The groups run one after another."""

    names: list[tuple[str, ...]]
    plans: list[Plan]

    @property
    def peak(self) -> int:
        """The most memory that all processes are expected to hold together."""
        return max(plan.peak for plan in self.plans)

    def __repr__(self) -> str:
        budget = self.plans[0].budget
        threads = _counted(budget.threads, "thread")
        where = f"{_counted(budget.workers, 'worker')} of {threads}" if budget.workers else threads
        lines = [line for pair in zip(self.names, self.plans, strict=True) for line in _lines(*pair)]
        return "\n".join(
            [*lines, f"Peak memory: {format_memory(self.peak)} of {format_memory(budget.memory)}, on {where}"]
        )


def _lines(names: Sequence[str], plan: Plan) -> list[str]:
    job = plan.job
    size = format_memory(math.prod(job.shape) * job.itemsize)
    tiles = _counted(job.tiles, "tile")
    tile = _shape((0, 0, *(axis.widest for axis in job.tiling)))
    longest = max(len(slab.steps) for slab in job.slabs)
    if job.chunks is None:
        source = "held in memory"
    elif plan.staged:
        source = f"read once in chunks of {_shape(job.chunks)}, and copied ({size} of disk beside the output)"
    else:
        source = f"read {plan.reads:.1f} times in chunks of {_shape(job.chunks)}"
    lines = [
        f"{', '.join(names)}: {_shape(job.shape)}, {size}, {source}",
        f"  {tiles} of up to {tile} cells; {_counted(len(job.slabs), 'slab')} of up to {longest} steps",
        f"  {'pass':<10}{'tasks':>8}{'at once':>9}{'threads each':>14}{'memory each':>13}",
    ]
    for name, one in plan.passes.items():
        at_once = min(one.width * plan.budget.processes, one.tasks)
        lines.append(f"  {name:<10}{one.tasks:>8,}{at_once:>9}{one.team:>14}{format_memory(one.bytes):>13}")
    return lines


def _shape(shape: Sequence[int]) -> str:
    """(steps, variables, levels, *space), without the variables, no steps, or a single level."""
    steps, _, levels, *space = shape
    return " × ".join(map(str, [*[steps] * (steps > 0), *[levels] * (levels > 1), *space]))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

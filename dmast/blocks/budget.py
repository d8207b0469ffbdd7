"""The memory and the threads that a job may use."""

import ctypes
import math
import platform
import sys
from dataclasses import dataclass
from typing import Any

import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from dmast.errors import DmastError

#: A process with dmast's libraries loaded and at work, but no data.
PROCESS_BYTES = 200_000_000
_DEFAULT_SHARE = 0.6  # of the memory that is free
_WORKER_SHARE = 0.7  # of a worker's limit: Dask pauses it at 0.8

Memory = int | float | str | None


@dataclass(frozen=True)
class Budget:
    memory: int  # for all processes together
    workers: int  # 0 where the driver's own threads do the work
    threads: int  # in each process that works
    worker_memory: float = math.inf  # what the smallest worker can safely hold

    @property
    def processes(self) -> int:
        return max(self.workers, 1)

    def room(self, held: int = 0) -> int:
        """The bytes left for the tasks of each working process, if every process also holds `held`."""
        resident = PROCESS_BYTES + held
        shared = (self.memory - (self.workers + 1) * resident) // self.processes
        return int(min(shared, self.worker_memory - resident))

    def total(self, task_bytes: int, held: int = 0) -> int:
        """The memory of all processes when each working one has `task_bytes` in its tasks."""
        return (self.workers + 1) * (PROCESS_BYTES + held) + self.processes * task_bytes


def parse_memory(memory: int | float | str) -> int:
    """Bytes, from a number or from text such as "2GB" or "512MiB"."""
    try:
        size = parse_bytes(memory)
    except (ValueError, TypeError, AttributeError, OverflowError):
        size = 0
    if size <= 0:
        raise DmastError(f"{memory!r} is not an amount of memory; write it as 2GB or 512MiB")
    return size


def format_memory(size: float) -> str:
    """Rounded up, so that a need which is printed is enough."""
    return f"{math.ceil(size / 1e8) / 10:.1f}GB" if size > 999e6 else f"{math.ceil(size / 1e6)}MB"


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, out of reach of the next pass's threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def active_client() -> Any:
    """The Dask client in use, or None. There can be none until `distributed` has been imported."""
    if "distributed" not in sys.modules:
        return None
    from distributed import default_client

    try:
        return default_client()
    except ValueError:
        return None


def find_budget(memory: Memory, client: Any) -> Budget:
    """The budget on `client`'s cluster, or on this machine's threads. No `memory` means a safe share."""
    size = None if memory is None else parse_memory(memory)
    if client is None:
        return Budget(size or _safe_share(), 0, CPU_COUNT)
    client.wait_for_workers(1)
    workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
    limit = min(worker["memory_limit"] or math.inf for worker in workers) * _WORKER_SHARE
    if size is None:
        size = _safe_share() if math.isinf(limit) else int(limit * (len(workers) + 1))
    return Budget(size, len(workers), min(worker["nthreads"] for worker in workers), limit)


def _safe_share() -> int:
    """A share of what is free, within the limit of this container or batch job."""
    free = psutil.virtual_memory().available + PROCESS_BYTES
    for path in _limit_files():
        try:
            with open(path) as file:
                free = min(free, int(file.read()))
        except (OSError, ValueError):  # no such control group, or the limit "max"
            continue
    return int(_DEFAULT_SHARE * free)


def _limit_files() -> list[str]:
    """Where Linux keeps the memory limits of this process's control group and of those above it."""
    try:
        with open("/proc/self/cgroup") as file:
            groups = [line.rstrip().split(":", 2)[1:] for line in file]
    except OSError:
        return []
    names = {"": "/sys/fs/cgroup{}/memory.max", "memory": "/sys/fs/cgroup/memory{}/memory.limit_in_bytes"}
    return [
        names[kind].format("/".join(path.split("/")[:depth]))
        for kind, path in groups
        if kind in names
        for depth in range(1, path.count("/") + 2)
    ]

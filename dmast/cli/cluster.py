"""The Dask cluster that a command runs on: none, one that it starts on this machine, or a running one."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from dmast.errors import DmastError

_CONNECT_SECONDS = 10
_START_SECONDS = 120
_LOCAL_CONFIG = {
    # Dask's own setting makes glibc map and unmap every temporary array. These are glibc's usual limits.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 64 << 20,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def connect(workers: int | None, scheduler: str | None, memory: str | None = None) -> Iterator[Any]:
    """Make the cluster that the options ask for the active one, and yield its client. None means threads."""
    if workers and scheduler:
        raise DmastError("--workers starts a cluster and --scheduler uses a running one; give only one")
    if not (workers or scheduler):
        yield None
        return
    from dmast.blocks.workers import check_workers

    with _quiet(), _local(workers, memory) if workers else _remote(str(scheduler)) as client:
        if scheduler:
            check_workers(client)
        yield client


@contextmanager
def _remote(address: str) -> Iterator[Any]:
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError, RuntimeError) as error:
        raise DmastError(
            f"no Dask scheduler answers at {address} ({error}); give the address that `dask scheduler` "
            "printed, such as tcp://HOST:8786"
        ) from error
    with client:
        if not client.nthreads():
            click.echo("dmast: the cluster has no worker yet; waiting for one", err=True)
        yield client


@contextmanager
def _local(workers: int, memory: str | None) -> Iterator[Any]:
    import dask
    from distributed import Client, LocalCluster

    _check_memory(workers, memory)
    with ExitStack() as stack:
        stack.enter_context(_environment_kept())
        if not sys.warnoptions:  # for the workers, and for the process that tidies up after killed ones
            os.environ["PYTHONWARNINGS"] = "ignore"
        stack.enter_context(dask.config.set(_LOCAL_CONFIG))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="dmast-workers-"))
        with _children_deaf_to_interrupts():
            cluster = LocalCluster(
                n_workers=0,
                threads_per_worker=1,
                host="127.0.0.1",
                scheduler_port=0,
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,  # the memory plan bounds all processes together; nothing is paused or spilled
                local_directory=scratch,
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster))
        stack.enter_context(_killed_on_exit(cluster))
        cluster.scale(workers)
        client.wait_for_workers(workers, timeout=_START_SECONDS)
        yield client


def _check_memory(workers: int, memory: str | None) -> None:
    from dmast.blocks.budget import Budget, find_budget, format_memory

    budget = Budget(find_budget(memory, None).memory, workers, 1)
    if budget.room() <= 0:
        raise DmastError(
            f"{workers} workers and the driver need {format_memory(budget.total(0))} before any data, and "
            f"the budget is {format_memory(budget.memory)}; use fewer --workers or more --memory"
        )


@contextmanager
def _killed_on_exit(cluster: Any) -> Iterator[None]:
    """End the workers without waiting for their tasks.

    On Ctrl-C this happens first of all, so that no task writes into an output that is being removed.
    """
    import psutil

    def kill() -> None:
        for nanny in list(cluster.workers.values()):
            nanny.close_gracefully()  # which only means: do not start it again
            if nanny.pid:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(nanny.pid).kill()

    def interrupt(*_: Any) -> None:
        kill()
        raise KeyboardInterrupt

    with ExitStack() as stack:
        stack.callback(kill)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is signal.default_int_handler:
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


@contextmanager
def _children_deaf_to_interrupts() -> Iterator[None]:
    """Block SIGINT for the threads started here, and so for the workers that those threads start.

    A terminal sends Ctrl-C to every process of the command, and each worker would print a traceback.
    """
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # started any later, it would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Dask passes settings to its workers by changing this process's environment."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed task reaches the user once, as the command's error, and not also through Dask's log."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)

"""Checks, before any work starts, that a cluster can do it."""

import os
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, Protocol

import fsspec

from dmast.errors import DmastError


class Findable(Protocol):
    """A place that can be sent to a worker and asked there whether it exists. It prints as its name."""

    def exists(self) -> bool: ...


def check_workers(client: Any, places: Sequence[str | Findable] = ()) -> None:
    """Raise unless the scheduler and every worker have this version of dmast, and workers see `places`.

    Places are paths, URLs or `Findable`s that exist for the driver. With no client there is nothing to check.
    """
    if client is None:
        return
    client.wait_for_workers(1)
    probe = _version_probe()
    ours = probe()
    # The scheduler unpickles every task, so it needs dmast as much as the workers do.
    versions = {"the scheduler": client.run_on_scheduler(probe)}
    versions |= {f"worker {address}": found for address, found in _ask(client, probe).items()}
    if wrong := {who: found for who, found in versions.items() if found != ours}:
        who, found = next(iter(wrong.items()))
        raise DmastError(
            f"{who}{_others(wrong)} has {found}, and this process has {ours}; "
            "install the same dmast on the scheduler and on every worker"
        )
    if places:
        wanted = [os.path.abspath(p) if isinstance(p, str) and "://" not in p else p for p in places]
        unseen = {address: at for address, at in _ask(client, _first_unseen, wanted).items() if at >= 0}
        if unseen:
            address, at = next(iter(unseen.items()))
            raise DmastError(
                f"worker {address}{_others(unseen)} cannot see {_without_secrets(str(wanted[at]))}; "
                "use a file system that every worker has at the same path, or object storage with "
                "credentials on every worker"
            )


def _ask(client: Any, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Each worker's answer. One that has just died gives none, and does not stop the job."""
    answers = client.run(function, *arguments, on_error="return")
    return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}


def _version_probe() -> Callable[[], str]:
    # A nested function is pickled by value, so it can run where dmast cannot be imported.
    def probe() -> str:
        try:
            __import__("dmast.blocks.workers")
            return f"dmast {metadata.version('dmast')}"
        except metadata.PackageNotFoundError:
            return "dmast without its package metadata"
        except ImportError as error:
            return f"no working dmast ({error})"

    return probe


def _first_unseen(places: Sequence[str | Findable]) -> int:
    for at, place in enumerate(places):
        try:
            if not (_exists(place) if isinstance(place, str) else place.exists()):
                return at
        except Exception:  # each file system has its own errors for a missing driver or a refused key
            return at
    return -1


def _exists(location: str) -> bool:
    if "://" not in location:
        return os.path.exists(location)
    system, path = fsspec.url_to_fs(location)
    return bool(system.exists(path))


def _others(found: dict[str, Any]) -> str:
    return f" (and {len(found) - 1} more)" if len(found) > 1 else ""


def _without_secrets(location: str) -> str:
    scheme, is_url, rest = location.partition("://")
    return scheme + is_url + rest.rpartition("@")[2].partition("?")[0]

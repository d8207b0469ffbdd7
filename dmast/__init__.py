"""Fill the gaps in climate data of any size, and keep it filled as new data arrive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `dmast --help` does not wait for xarray and Dask.
_HOMES = {
    "DmastError": "dmast.errors",
    "info": "dmast.api.info",
    "Filler": "dmast.models.filler",
    "fill": "dmast.api.fill",
    "load": "dmast.models.estimator",
    "update": "dmast.api.update",
}
__all__ = [
    "DmastError",
    "Filler",
    "fill",
    "info",
    "load",
    "update",
]

if TYPE_CHECKING:
    from dmast.api.fill import fill
    from dmast.api.info import info
    from dmast.api.update import update
    from dmast.errors import DmastError
    from dmast.models.estimator import load
    from dmast.models.filler import Filler


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dmast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)

"""Fill the gaps in climate data of any size, and keep it filled as new data arrive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `dmast --help` does not wait for xarray and Dask.
_HOMES = {
    "ALTO": "dmast.models.alto",
    "Ensemble": "dmast.models.ensemble",
    "Forecaster": "dmast.models.forecaster",
    "ConvergenceWarning": "dmast.errors",
    "DmastError": "dmast.errors",
    "MAST": "dmast.models.mast",
    "TMAST": "dmast.models.tmast",
    "info": "dmast.api.info",
    "Filler": "dmast.models.filler",
    "eofs": "dmast.api.eofs",
    "fill": "dmast.api.fill",
    "load": "dmast.api.load",
    "update": "dmast.api.update",
    "validate": "dmast.api.validate",
}
__all__ = [
    "ALTO",
    "MAST",
    "TMAST",
    "ConvergenceWarning",
    "DmastError",
    "Ensemble",
    "Filler",
    "Forecaster",
    "eofs",
    "fill",
    "info",
    "load",
    "update",
    "validate",
]

if TYPE_CHECKING:
    from dmast.api.eofs import eofs
    from dmast.api.fill import fill
    from dmast.api.info import info
    from dmast.api.load import load
    from dmast.api.update import update
    from dmast.api.validate import validate
    from dmast.errors import ConvergenceWarning, DmastError
    from dmast.models.alto import ALTO
    from dmast.models.ensemble import Ensemble
    from dmast.models.filler import Filler
    from dmast.models.forecaster import Forecaster
    from dmast.models.mast import MAST
    from dmast.models.tmast import TMAST


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dmast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)

"""`load`: a saved model, or the model of a store."""

from typing import Any

from zarr.abc.store import Store

from dmast.models import estimator
from dmast.models.filling.matching import recent_steps
from dmast.models.saving import Target
from dmast.models.shelf import ZarrShelf
from dmast.store.living import open_store
from dmast.store.merge import unchanged
from dmast.store.model import read_model
from dmast.store.place import ROOT, Place
from dmast.store.publish import settle
from dmast.store.root import MODEL


def load(path: Target, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Read a model that `save` wrote, or a copy of a store's `Filler`. No stored code is run."""
    if isinstance(path, Store):
        return estimator.load(path)
    place = Place.of(path, storage_options)
    settle(place)
    if not (place / MODEL / ROOT).exists():
        return estimator.load(path, storage_options=storage_options)
    stored, filler = open_store(place), read_model(place)
    filler.shelf_ = ZarrShelf((place / MODEL).zarr(read_only=True)).load()
    data = filler.read(unchanged(stored).observed)
    filler.recent_ = recent_steps(data, dict(data.dataset.variables), True)
    return filler

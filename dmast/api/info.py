"""Looking into a store: what it holds, and its model."""

from typing import Any

from dmast.labels.times import format_time
from dmast.models.saving import FORMAT_VERSION
from dmast.store.living import open_store
from dmast.store.place import PathLike, Place
from dmast.store.publish import settle


def info(store: PathLike, *, storage_options: dict[str, Any] | None = None) -> dict[str, Any]:
    """A store's extent, each variable's model and held-out error, and the last update, as plain values."""
    place = Place.of(store, storage_options)
    settle(place)
    stored = open_store(place)
    dataset, facts = stored.dataset, stored.facts
    extent: dict[str, dict[str, Any]] = {}
    for dim in dict.fromkeys(str(dim) for name in stored.names for dim in dataset[name].dims):
        extent[dim] = {"size": dataset.sizes[dim]}
        if dim in dataset.variables:
            extent[dim] |= {"first": _plain(dataset[dim].values[0]), "last": _plain(dataset[dim].values[-1])}
    return {
        "store": str(place),
        "format_version": FORMAT_VERSION,
        "extent": extent,
        "variables": {
            name: {"units": dataset[name].attrs.get("units"), **summary}
            for name, summary in facts["variables"].items()
        },
        "chosen_at": facts["chosen_at"],
        "refit_at": 2 * facts["chosen_at"],
        "written": facts["written"],
        "updates": facts["updates"],
        "last_update": facts["last_update"],
    }


def _plain(label: Any) -> Any:
    kind = getattr(getattr(label, "dtype", None), "kind", "O")
    if kind in "iuf":
        return float(str(label)) if kind == "f" else int(label)
    return (
        label.decode(errors="replace") if kind == "S" else format_time(label) if kind != "U" else str(label)
    )

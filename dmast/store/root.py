"""The root of a store: its attributes, and the consolidated metadata that `xarray.open_zarr` believes."""

import json
import os
from collections.abc import Iterable
from typing import Any

from dmast.store.place import ROOT, SCRATCH, Place

#: The subgroup of a store that holds its model.
MODEL = "dmast_model"


def read_root(place: Place) -> dict[str, Any]:
    return dict(json.loads((place / ROOT).read()))


def members(root: dict[str, Any]) -> dict[str, Any]:
    """The consolidated metadata of the nodes directly under `root`."""
    nodes = (root.get("consolidated_metadata") or {}).get("metadata", {})
    return {name: node for name, node in nodes.items() if "/" not in name}


def with_members(root: dict[str, Any], nodes: dict[str, Any]) -> dict[str, Any]:
    return root | {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}}


def strangers(place: Place, arrays: Iterable[str]) -> list[str]:
    """The files and folders that someone has put into the store at `place`, beside its `arrays`."""
    own = {ROOT, MODEL, ".DS_Store", *arrays}
    return [name for name in _names(place) if name not in own and SCRATCH not in name]


def _names(place: Place) -> list[str]:
    return sorted(map(os.path.basename, place.fs.ls(place.path, detail=False)))


def consolidate(place: Place, root: dict[str, Any] | None = None) -> None:
    """Write `root`, by default the one at `place`, with the metadata of the nodes directly under `place`.

    zarr's own consolidation would list each tile of the model too, and every reader would have to parse them.
    """
    root = read_root(place) if root is None else root
    nodes = members(root)
    for name in _names(place):
        if name != ROOT and (place / name / ROOT).exists():
            nodes[name] = read_root(place / name)
    (place / ROOT).write(json.dumps(with_members(root, nodes)).encode())

"""The subgroup of a store that holds its model, and the facts that `dmast info` shows."""

import json
from datetime import UTC, datetime
from typing import Any

import zarr
from zarr.storage import MemoryStore

from dmast.blocks.budget import Memory
from dmast.models.filler import Filler
from dmast.models.saving import read_state, write_state
from dmast.models.shelf import ZarrShelf
from dmast.store.living import FACTS
from dmast.store.output import Output
from dmast.store.place import Place
from dmast.store.root import MODEL


def write_model(output: Output, filler: Filler) -> None:
    """Keep a fitted Filler, whose tiles are on `output.shelf`, with the result. NetCDF holds no model."""
    if not output.netcdf:
        save_model(output.draft, filler, {"arrays": output.names, "updates": 0, "last_update": None})


def save_model(place: Place, filler: Filler, facts: dict[str, Any]) -> None:
    """Add all but its tiles, which are there already, to the model of the unpublished store at `place`."""
    description, arrays = filler.state()
    files: dict[str, Any] = {}
    write_state(MemoryStore(files), "Filler", {"description": description, "arrays": arrays})
    facts = facts | {
        "written": datetime.now(UTC).isoformat(),
        "time": filler.time_,
        "chosen_at": filler.chosen_at_,
        # Strict JSON has no infinity, and a limit that is infinite is none.
        "variables": json.loads(json.dumps(filler.summary()), parse_constant=lambda _: None),
    }
    zarr.open_group(MemoryStore(files), mode="r+").attrs[FACTS] = facts
    for key, content in files.items():
        (place / MODEL / key).write(content.to_bytes())


def read_model(place: Place, memory: Memory = None) -> Filler:
    """The store's Filler. Its tiles stay in the store, so it is good only until the store next changes."""
    store = (place / MODEL).zarr(read_only=True)
    _, state = read_state(store)
    return Filler.from_state(state["description"], state["arrays"], ZarrShelf(store), memory)

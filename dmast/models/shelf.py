"""Tile models kept in a Zarr store, where tasks read and write them without the driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.codecs import BloscCodec

from dmast.errors import DmastError

#: The subgroup of a saved model that holds its tiles.
TILES = "tiles"
_ALIGNMENT = 8


def pack(arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], np.ndarray]:
    """Numeric arrays as one array of bytes, with an index of each one's type, shape and offset."""
    index, parts, offset = {}, [], 0
    for key, array in arrays.items():
        array = np.asarray(array)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{key} is not numeric: {array.dtype}")
        index[key] = {"dtype": array.dtype.str, "shape": list(array.shape), "offset": offset}
        parts.append(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))
        offset += len(parts[-1])
    return index, np.frombuffer(b"".join(parts) or b"\0", np.uint8)


def unpack(index: Any, content: np.ndarray) -> dict[str, np.ndarray]:
    """Undo `pack`. The arrays are views of `content`."""
    return {
        key: np.frombuffer(content, part["dtype"], prod(part["shape"]), part["offset"]).reshape(part["shape"])
        for key, part in index.items()
    }


@dataclass(frozen=True)
class ZarrShelf:
    """Each tile is one packed array, with its index in the attribute `arrays`.

    A Zarr array for each part would cost an update more time than its arithmetic does.
    """

    store: Store

    def __setitem__(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        index, content = pack(arrays)
        zarr.create_array(
            self.store,
            name=f"{TILES}/{name}",
            data=content,
            chunks=content.shape,
            compressors=BloscCodec(cname="lz4", clevel=1, shuffle="noshuffle"),
            attributes={"arrays": index},
            overwrite=True,
            config={"write_empty_chunks": True},
        )

    def get(self, name: str) -> dict[str, np.ndarray] | None:
        try:
            packed = zarr.open_array(self.store, path=f"{TILES}/{name}", mode="r", zarr_format=3)
        except (FileNotFoundError, zarr.errors.NodeNotFoundError):
            return None
        if not packed.nchunks_initialized:  # Zarr would read it as zeros.
            raise DmastError(f"the model's tile {name} is lost; fit again with `dmast update STORE --refit`")
        return unpack(packed.attrs["arrays"], np.asarray(packed[...]))

    def load(self) -> dict[str, dict[str, np.ndarray]]:
        """All tiles, in memory."""
        names = zarr.open_group(self.store, path=TILES, mode="r", use_consolidated=False).array_keys()
        return {name: tile for name in sorted(names) if (tile := self.get(name)) is not None}

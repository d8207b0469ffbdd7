"""The one format in which models are saved: a Zarr group of numeric arrays, described by JSON.

The group's attribute `dmast_model` holds the format version, the model's class, its state, and the name
of the subgroup with its arrays. A save writes a new subgroup, then replaces that attribute in one step,
then removes the earlier subgroup. So a save that fails at any point leaves the earlier model whole.
"""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from dmast.errors import DmastError
from dmast.labels.redact import redact, refuse_s3_keys
from dmast.models.plain import flatten, restore

FORMAT_VERSION = 1
MODEL_ATTRIBUTE = "dmast_model"
_PREFIX = "arrays-"
_CHUNK_BYTES = 64 << 20
_WRITE_ALL: Any = {"write_empty_chunks": True}

Target = str | os.PathLike[str] | Store


def write_state(
    target: Target, kind: str, state: Mapping[str, Any], storage_options: dict[str, Any] | None = None
) -> None:
    """Save `state` as a model of the class `kind`, in a new place or over an earlier model."""
    arrays: list[np.ndarray] = []
    described = {"format_version": FORMAT_VERSION, "class": kind, "state": flatten(dict(state), arrays)}
    root = _claim(_open_store(target, storage_options))
    name = _PREFIX + uuid.uuid4().hex[:12]
    try:
        group = root.create_group(name)
        for index, array in enumerate(arrays):
            group.create_array(str(index), data=array, chunks=_chunks(array), config=_WRITE_ALL)
    except BaseException:
        with suppress(OSError):
            sync(root.store.delete_dir(name))
        raise
    root.attrs[MODEL_ATTRIBUTE] = described | {"arrays": name, "count": len(arrays)}
    for earlier in _entries(root.store):
        if earlier.startswith(_PREFIX) and earlier != name:
            sync(root.store.delete_dir(earlier))


def read_state(target: Target, storage_options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
    """Return the class name and the state saved at `target`."""
    store = _open_store(target, storage_options)
    root = _model_group(store)
    if root is None:
        raise DmastError(f"{_name(store)} holds no dmast model: give a path that `save` wrote")
    described = _description(root)
    if "class" not in described:
        raise DmastError(f"the model at {_name(store)} was never saved to the end: save it again")
    try:
        paths = [f"{described['arrays']}/{index}" for index in range(described["count"])]
        arrays = [_read_array(root[path]) for path in paths]
        return described["class"], restore(described["state"], arrays)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise DmastError(f"the model at {_name(store)} is damaged ({error!r}): restore a copy") from error


def _open_store(target: Target, storage_options: dict[str, Any] | None) -> Store:
    if isinstance(target, Store):
        return target
    path = os.fspath(target)
    if "://" in path:
        refuse_s3_keys(path)
        return FsspecStore.from_url(path, storage_options=storage_options)
    return LocalStore(os.path.expanduser(path))


def _name(store: Store) -> str:
    """Name a store without its URL's credentials or query."""
    if isinstance(store, FsspecStore):
        return redact(store.fs.unstrip_protocol(store.path))
    return str(store.root if isinstance(store, LocalStore) else store)


def _entries(store: Store) -> list[str]:
    async def listed() -> list[str]:
        return [name async for name in store.list_dir("")]

    return sync(listed())


def _model_group(store: Store) -> zarr.Group | None:
    try:
        group = zarr.open_group(store.with_read_only(True), mode="r", use_consolidated=False)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return group if isinstance(group.attrs.get(MODEL_ATTRIBUTE), dict) else None


def _description(group: zarr.Group) -> dict[str, Any]:
    described: Any = group.attrs[MODEL_ATTRIBUTE]
    version = described.get("format_version")
    if version != FORMAT_VERSION:
        raise DmastError(
            f"the model at {_name(group.store)} has format version {version}, and this dmast reads "
            f"version {FORMAT_VERSION}: upgrade dmast"
        )
    return described


def _claim(store: Store) -> zarr.Group:
    """Open the model at `store` for writing, or mark an empty place as a model that is not saved yet."""
    earlier = _model_group(store)
    if earlier is not None:
        _description(earlier)
        return zarr.open_group(store, mode="r+", use_consolidated=False)
    if (isinstance(store, LocalStore) and store.root.is_file()) or not sync(store.is_empty("")):
        raise DmastError(f"{_name(store)} holds something that is not a dmast model: save to another path")
    return zarr.create_group(store, attributes={MODEL_ATTRIBUTE: {"format_version": FORMAT_VERSION}})


def _chunks(array: np.ndarray) -> tuple[int, ...]:
    """One chunk, unless the array is so large that it is better cut along its first axis."""
    chunks = [max(size, 1) for size in array.shape]
    if array.nbytes > _CHUNK_BYTES:
        chunks[0] = max(chunks[0] * _CHUNK_BYTES // array.nbytes, 1)
    return tuple(chunks)


def _read_array(array: Any) -> np.ndarray:
    # Zarr reads a lost chunk as zeros. Every chunk was written, so a lost one is damage.
    if array.size and array.nchunks_initialized != array.nchunks:
        raise ValueError(f"array {array.basename} has lost data")
    return np.asarray(array[...])

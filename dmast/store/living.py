"""Open a store that `dmast.fill` wrote, with its model."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import xarray as xr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import WrapperStore

from dmast.models.filling.outputs import SUFFIXES
from dmast.models.saving import FORMAT_VERSION, MODEL_ATTRIBUTE
from dmast.store.lock import StoreError
from dmast.store.place import Place
from dmast.store.root import MODEL, read_root

#: The attribute of the model's group that holds what `dmast info` shows.
FACTS = "dmast_store"


@dataclass(frozen=True, eq=False)
class Stored:
    """A store as last published. `dataset` is lazy, without Dask."""

    place: Place
    dataset: xr.Dataset
    facts: dict[str, Any]

    @property
    def names(self) -> list[str]:
        """The filled variables."""
        return list(self.facts["variables"])

    @property
    def time(self) -> str:
        return str(self.facts["time"])


def damaged(store: str, how: str) -> StoreError:
    return StoreError(
        f"the store {store} is damaged: {how}; restore it from a copy, or fill the source again"
    )


def read_facts(place: Place) -> dict[str, Any]:
    """What the store says of itself. Raises unless it is a store whose format this dmast knows."""
    if not place.exists():
        raise StoreError(f"there is no store at {place}; make one with `dmast fill INPUT -o {place}`")
    try:
        attributes = read_root(place / MODEL)["attributes"]
        version = attributes[MODEL_ATTRIBUTE]["format_version"]
        if version == FORMAT_VERSION:
            return dict(attributes[FACTS])
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
        raise StoreError(
            f"{place} is not a dmast store with a model; make one with `dmast fill INPUT -o STORE.zarr`"
        ) from None
    raise StoreError(
        f"{place} has format version {version}, and this dmast reads version {FORMAT_VERSION}; upgrade dmast"
    )


class _Whole(WrapperStore[Store]):
    """A store that reports a lost chunk of a field, which Zarr would read as gaps. None is left unwritten."""

    def __init__(self, store: Store, fields: tuple[str, ...], label: str) -> None:
        super().__init__(store)
        self._fields, self._label = fields, label

    def _with_store(self, store: Store) -> Self:
        return type(self)(store, self._fields, self._label)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await self._store.get(key, prototype, byte_range)
        if content is None and key.partition("/c/")[0] in self._fields:
            raise damaged(self._label, f"it has lost the file {key}")
        return content


def open_store(place: Place) -> Stored:
    facts = read_facts(place)
    fields = tuple(name + suffix for name in facts["variables"] for suffix in SUFFIXES)
    options = {"engine": "zarr", "zarr_format": 3, "cache": False, "create_default_indexes": False}
    dataset = open_decoded(_Whole(place.zarr(read_only=True), fields, str(place)), **options)
    if lost := sorted(set(fields) - set(dataset.variables)):
        raise damaged(str(place), f"it has lost the variable {lost[0]}")
    return Stored(place, dataset, facts)


def open_decoded(source: Any, **options: Any) -> xr.Dataset:
    """Open what dmast wrote. Times that xarray cannot decode stay numbers, as they were in the input."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about byte strings, and dates that need cftime
        try:
            dataset = xr.open_dataset(source, **options)
        except (ValueError, OverflowError):
            return xr.open_dataset(source, decode_times=False, **options)
        for variable in dataset.variables.values():
            if variable.ndim <= 2 and variable.chunks is None and "calendar" in variable.encoding:
                variable.load()  # all at once, or a part might come as another type of date than the rest
    return dataset

"""Write a result safely, as Zarr or NetCDF: it appears whole, or the place stays as it was."""

import errno
import glob
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import netCDF4
import xarray as xr
from zarr.abc.store import Store

from dmast.errors import DmastError
from dmast.labels.opening import NETCDF_SUFFIXES
from dmast.labels.redact import redact
from dmast.models.shelf import ZarrShelf
from dmast.store.arrays import Chunks, Sink, create_arrays, open_array
from dmast.store.living import open_decoded, read_facts
from dmast.store.lock import StoreError
from dmast.store.netcdf import write_netcdf
from dmast.store.place import ROOT, SCRATCH, WORK, PathLike, Place
from dmast.store.portable import portable
from dmast.store.publish import Draft, scratch_beside, writing
from dmast.store.root import MODEL, consolidate, members, read_root, strangers

#: The global attribute that marks a result of dmast. Nothing without it is ever overwritten.
MARK = "dmast_version"

Input = PathLike | xr.Dataset | xr.DataArray


class Output:
    """A result under construction. `open_output` makes one, and publishes it."""

    def __init__(self, place: Place, netcdf: bool = False) -> None:
        self.place, self.netcdf = place, netcdf
        self._store = Draft(place)
        #: A scratch Zarr store, which every worker must be able to see.
        self.draft = scratch_beside(place) if netcdf else self._store.place
        self._template: xr.Dataset | None = None
        self._sinks: dict[Any, Sink] = {}

    @property
    def names(self) -> list[str]:
        """The variables that have been laid out."""
        return [] if self._template is None else sorted(map(str, self._template.variables))

    @property
    def shelf(self) -> ZarrShelf:
        """Where tasks put the model's tiles."""
        return ZarrShelf((self.draft / MODEL).zarr())

    @property
    def scratch(self) -> Store:
        """A store for working copies, which every worker sees. It is never published."""
        return (self.draft / WORK).zarr()

    def create(self, template: xr.Dataset, streamed: Chunks) -> dict[Any, Sink]:
        """Lay out the result, and return a sink for each variable in `streamed`.

        `streamed` maps names to chunk shapes. Those variables of `template` are placeholders and are never
        read; all its others are written as they are.
        """
        if MODEL in template.variables and not self.netcdf:
            raise DmastError(f"A store keeps the name {MODEL!r} for its model; rename that variable.")
        self._template = template = portable(template).assign_attrs({MARK: version("dmast")})
        if self.netcdf:
            template = xr.Dataset({name: (template[name].dims, template[name].data) for name in streamed})
        self._sinks = create_arrays(self.draft.zarr(), template, streamed)
        return self._sinks

    def write(self, dataset: xr.Dataset) -> None:
        """Write all of `dataset`. Dask arrays are computed and written block by block, on the workers."""
        if not self.netcdf:
            self.create(dataset, {})
            return
        lazy = [name for name, v in dataset.data_vars.items() if v.chunks and v.dtype.kind in "fiu"]
        staged = xr.Dataset({name: (dataset[name].dims, dataset[name].data) for name in lazy})
        self._template = portable(dataset).assign_attrs({MARK: version("dmast")})
        create_arrays(self.draft.zarr(), staged, {})
        self._sinks = {name: Sink(open_array(self.draft.zarr(), name)) for name in lazy}

    def publish(self) -> None:
        if self._template is None:
            raise RuntimeError("Nothing was written to the output")
        (self.draft / WORK).remove()
        if not self.netcdf:
            consolidate(self.draft)
            self._store.publish()
            return
        if self.place.local:
            file = self.draft / "netcdf.partial"
            write_netcdf(file.path, self._template, self._sinks)
            if self.place.exists():
                file.flush()
                os.chmod(file.path, os.stat(self.place.path).st_mode)
            os.replace(file.path, self.place.path)
        else:
            with tempfile.TemporaryDirectory() as folder:
                write_netcdf(path := os.path.join(folder, "netcdf.partial"), self._template, self._sinks)
                self.place.fs.put_file(path, self.place.path)


@contextmanager
def open_output(
    to: PathLike,
    inputs: Iterable[Input] = (),
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Iterator[Output]:
    """Claim the path or URL `to`, and publish what is written there when the block ends without an error.

    A name that ends in ".nc" gives NetCDF, and any other Zarr. `to` is refused if it overlaps one of `inputs`
    (paths, globs, or xarray objects that were opened from files), if it holds anything but a result of dmast,
    or if it holds one and `overwrite` is false.
    """
    place = Place.of(to, storage_options)
    netcdf = _is_netcdf(to)
    with explaining(place):
        refuse_inputs(place, inputs)
        with writing(place) as lock:
            _refuse_occupied(place, netcdf, overwrite)
            output = Output(place, netcdf)
            yield output
            lock.check()
            _refuse_occupied(place, netcdf, overwrite)  # Hours may have passed.
            output.publish()


def open_result(location: PathLike, storage_options: dict[str, Any] | None = None) -> xr.Dataset:
    """Open a published result lazily, with Dask."""
    place = Place.of(location, storage_options)
    source: Any = place.zarr(read_only=True)
    if _is_netcdf(location):
        source = place.path if place.local else place.fs.open(place.path)
    result = open_decoded(source, engine=None if _is_netcdf(location) else "zarr", chunks={})
    result.encoding["source"] = place.path if place.local else str(place)
    return result


def _is_netcdf(location: PathLike) -> bool:
    return os.fspath(location).rstrip("/").lower().endswith(NETCDF_SUFFIXES)


@contextmanager
def explaining(place: Place) -> Iterator[None]:
    """Turn a full disk or a lack of permission into a one-line message."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreError(
                f"The disk is full while writing {place}; free some space and run this again."
            ) from error
        if isinstance(error, PermissionError) or error.errno == errno.EROFS:
            raise StoreError(f"Cannot write {place}: {redact(str(error))}.") from error
        raise


def _sources(item: Input) -> Iterator[str]:
    if isinstance(item, xr.Dataset | xr.DataArray):
        parts = [item, *item.data_vars.values()] if isinstance(item, xr.Dataset) else [item]
        yield from {source for part in parts if isinstance(source := part.encoding.get("source"), str)}
    elif isinstance(item, str | os.PathLike):
        yield os.fspath(item)
        yield from glob.glob(os.fspath(item))


def refuse_inputs(place: Place, inputs: Iterable[Input]) -> None:
    for source in (source for item in inputs for source in _sources(item)):
        if "://" in source and not source.startswith("file://"):
            if place.local:
                continue
            other = Place(place.fs, source.partition("://")[2].rstrip("/"), redact(source))
        else:
            other = Place.of(source)
        # A folder of input files may well receive the result; a Zarr store may not.
        inside = other.contains(place) and any((other / name).exists() for name in (ROOT, ".zgroup"))
        if inside or place.contains(other):
            raise DmastError(f"The output {place} would overwrite the input {other}; choose another path.")


def _refuse_occupied(place: Place, netcdf: bool, overwrite: bool) -> None:
    if not place.exists():
        return
    if not netcdf and place.fs.isdir(place.path):
        names = place.fs.ls(place.path, detail=False)
        if all(os.path.basename(name).startswith(SCRATCH) for name in names):
            return
    if not (_is_netcdf_result(place) if netcdf else _is_zarr_result(place)):
        raise DmastError(
            f"{place} holds something that dmast did not write; choose another path, or remove it."
        )
    if not overwrite:
        raise DmastError(f"{place} holds an earlier result; replace it with --overwrite (overwrite=True).")


def _is_zarr_result(place: Place) -> bool:
    """Whether the folder is a store of dmast's, into which nobody has put files or variables of their own."""
    try:
        root = read_root(place)
        arrays = [name for name, node in members(root).items() if "shape" in node]
        if (place / MODEL).exists():
            arrays = read_facts(place)["arrays"]
        return MARK in root["attributes"] and not strangers(place, arrays)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_netcdf_result(place: Place) -> bool:
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = place.path
            if not place.local:
                place.fs.get_file(place.path, path := os.path.join(folder, "earlier.nc"))
            with netCDF4.Dataset(path) as file:
                return MARK in file.ncattrs()
    except OSError:
        return False

"""Open paths, globs and URLs as lazy, decoded Datasets."""

import os
import warnings
from collections.abc import Iterable
from glob import has_magic

import fsspec
import xarray as xr
from fsspec.implementations.local import LocalFileSystem

from dmast.errors import DmastError
from dmast.labels.classic import classic_size
from dmast.labels.redact import redact

_ZARR_MARKS = ("zarr.json", ".zgroup")
_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_ENCODED = {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"}


def expand(patterns: Iterable[str | os.PathLike]) -> list[str]:
    """The files and Zarr stores that paths, globs, URLs and folders of NetCDF files stand for, each once."""
    found: list[str] = []
    for pattern in map(os.fsdecode, patterns):
        try:
            paths = matches(pattern)
        except (ImportError, OSError, ValueError) as error:
            raise _unreadable(pattern, error) from error
        if not paths:
            raise DmastError(f"{redact(pattern)}: no such file or store")
        found += paths
    return list(dict.fromkeys(found))


def matches(pattern: str) -> list[str]:
    """What one path, glob, URL or folder stands for just now, which may be nothing."""
    files, path = fsspec.url_to_fs(pattern)
    local = isinstance(files, LocalFileSystem)
    if not files.exists(path):
        paths = files.glob(path) if has_magic(path) else []
    elif files.isdir(path) and not _is_zarr(files, path):
        paths = [name for name in files.ls(path, detail=False) if name.endswith(_NETCDF_SUFFIXES)]
        if not paths:
            raise ValueError("it is a folder with neither a Zarr group nor NetCDF files in it")
    else:
        return [path if local else pattern]
    return sorted(paths if local else map(files.unstrip_protocol, paths))


def _is_zarr(files: fsspec.AbstractFileSystem, path: str) -> bool:
    return any(files.exists(f"{path.rstrip('/')}/{mark}") for mark in _ZARR_MARKS)


def open_file(location: str) -> xr.Dataset:
    """Open one NetCDF file or Zarr store. No field is read, and none is cached when it is."""
    try:
        files, path = fsspec.url_to_fs(location)
        local = isinstance(files, LocalFileSystem)
        options: dict = {"decode_cf": False, "cache": False, "create_default_indexes": False}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unconsolidated metadata and the like: nothing to act on
            if not (local and files.isfile(path)) and _is_zarr(files, path):
                raw = xr.open_dataset(location, engine="zarr", **options)
            elif local:
                raw = xr.open_dataset(path, engine="netcdf4", **options)
                _check_whole(path)
            else:
                raw = xr.open_dataset(files.open(path), **options)
        return decode(raw, times=True)
    except (ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise _unreadable(location, error) from error


def _check_whole(path: str) -> None:
    """The NetCDF library reads the lost end of a classic file as zeros, so check its size."""
    with open(path, "rb") as file:
        if file.read(3) != b"CDF":
            return
    needed = classic_size(path)
    if (size := os.path.getsize(path)) < needed:
        raise OSError(f"it is truncated, with {size:,} of {needed:,} bytes")


def decode(dataset: xr.Dataset, times: bool) -> xr.Dataset:
    """Apply CF packing and fill values, lazily. Times that xarray cannot decode stay numbers."""
    if not times and not any(_ENCODED & variable.attrs.keys() for variable in dataset.variables.values()):
        return dataset
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about two fill values, or dates that need cftime: both are handled
        try:
            return xr.decode_cf(dataset, decode_times=times, decode_timedelta=False)
        except (ValueError, OverflowError):
            return xr.decode_cf(dataset, decode_times=False, decode_timedelta=False)


def _unreadable(location: str, error: Exception) -> DmastError:
    cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).splitlines()[0]
    if isinstance(error, ImportError):
        cause += " (object storage needs dmast's extra 's3')"
    elif cause.startswith(("NetCDF:", "did not find a match")):
        cause = f"it is truncated, damaged, or neither NetCDF nor Zarr ({cause.split('.')[0]})"
    return DmastError(redact(f"cannot read {location}: {cause}"))

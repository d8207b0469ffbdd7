"""Open paths, globs and URLs as lazy, decoded Datasets."""

import os
import warnings
from collections.abc import Hashable, Iterable
from glob import has_magic

import fsspec
import xarray as xr
from fsspec.implementations.local import LocalFileSystem

from dmast.errors import DmastError
from dmast.labels.fields import bounds_of
from dmast.labels.netcdf import open_netcdf
from dmast.labels.redact import redact, refuse_s3_keys

_ZARR_MARKS = ("zarr.json", ".zgroup")
NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_ENCODED = {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"}


def expand(patterns: Iterable[str | os.PathLike]) -> list[str]:
    """The files and Zarr stores that paths, globs, URLs and folders of NetCDF files stand for, each once."""
    found: list[str] = []
    for pattern in map(os.fsdecode, patterns):
        try:
            paths = matches(pattern)
        except DmastError:
            raise
        except (ImportError, OSError, ValueError) as error:
            raise _unreadable(pattern, error) from error
        if not paths:
            raise DmastError(f"{redact(pattern)}: no such file or store")
        found += paths
    return list(dict.fromkeys(found))


def matches(pattern: str) -> list[str]:
    """What one path, glob, URL or folder stands for just now, which may be nothing."""
    files, path = _locate(pattern)
    local = isinstance(files, LocalFileSystem)
    if not files.exists(path):
        paths = _visible(files.glob(path)) if has_magic(path) else []
    elif files.isdir(path) and not _is_zarr(files, path):
        paths = [p for p in _visible(files.ls(path, detail=False)) if p.lower().endswith(NETCDF_SUFFIXES)]
        if not paths:
            raise ValueError("it is a folder with neither a Zarr group nor NetCDF files in it")
    else:
        return [path if local else pattern]
    return sorted(paths if local else map(files.unstrip_protocol, paths))


def _locate(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if "://" not in location:  # fsspec would take a "::" in a file's name for a chain of URLs
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
    refuse_s3_keys(location)
    return fsspec.url_to_fs(location, use_listings_cache=False)  # a source may grow


def _visible(paths: Iterable[str]) -> list[str]:
    """As in a shell, without hidden files: those of macOS, and rsync's partial copies."""
    return [path for path in paths if not os.path.basename(path).startswith(".")]


def _is_zarr(files: fsspec.AbstractFileSystem, path: str) -> bool:
    return any(files.exists(f"{path.rstrip('/')}/{mark}") for mark in _ZARR_MARKS)


def open_file(location: str) -> xr.Dataset:
    """Open one NetCDF file or Zarr store. No field is read, and none is cached when it is."""
    try:
        files, path = _locate(location)
        local = isinstance(files, LocalFileSystem)
        options: dict = {"decode_cf": False, "cache": False, "create_default_indexes": False}
        engine: str | None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unconsolidated metadata and the like: nothing to act on
            if not (local and files.isfile(path)) and _is_zarr(files, path):
                source, engine = path if local else location, "zarr"
            else:
                source, engine = (path, "netcdf4") if local else (files.open(path), None)
            if engine == "netcdf4":
                raw = xr.open_dataset(open_netcdf(path), engine="store", **options)
            else:
                raw = xr.open_dataset(source, engine=engine, **options)
            if all(variable.ndim == 0 for variable in raw.data_vars.values()):
                raw.close()
                raw = _flatten(xr.open_groups(source, engine=engine, **options))
        return decode(raw, times=True)
    except (ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise _unreadable(location, error) from error


def _flatten(groups: dict[str, xr.Dataset]) -> xr.Dataset:
    """All the groups of a file whose root holds no data, as one Dataset."""
    homes: dict[Hashable, str] = {}
    for path, group in groups.items():
        for name, variable in group.variables.items():
            first = homes.setdefault(name, path)
            if first != path and (variable.ndim > 1 or not variable.equals(groups[first].variables[name])):
                raise ValueError(
                    f"its groups {first} and {path} both hold {name}; "
                    "pass one of them from Python, opened with xarray.open_dataset(path, group=...)"
                )
    flat = xr.Dataset({name: groups[path].variables[name] for name, path in homes.items()})
    flat.attrs = {key: value for group in reversed(groups.values()) for key, value in group.attrs.items()}
    flat.set_close(groups["/"]._close)
    return flat


def decode(dataset: xr.Dataset, times: bool) -> xr.Dataset:
    """Apply CF packing and fill values, lazily. Times that xarray cannot decode stay numbers."""
    if not times and not any(_ENCODED & variable.attrs.keys() for variable in dataset.variables.values()):
        return dataset
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about two fill values, or dates that need cftime: both are handled
        # A field in "days" is a number. Only what was saved as a timedelta becomes one again.
        durations = times and xr.coders.CFTimedeltaCoder(decode_via_units=False)
        try:
            decoded = xr.decode_cf(dataset, decode_times=times, decode_timedelta=durations)
            bounds = bounds_of(decoded.variables.values())
            for name, variable in decoded.variables.items() if times else ():
                if variable.dtype.kind in "MO" and (variable.ndim <= 1 or name in bounds):
                    variable.load()  # all at once, or a part might come as another type of date than the rest
            return decoded
        except (ValueError, OverflowError):
            return xr.decode_cf(dataset, decode_times=False, decode_timedelta=False)


def _unreadable(location: str, error: Exception) -> DmastError:
    cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).splitlines()[0]
    if isinstance(error, ImportError):
        cause += " (object storage needs dmast's extra 's3')"
    elif cause.startswith("An array already exists"):
        cause = "it is one Zarr array; give the group that holds it, and name the array with --var"
    elif cause.startswith(("NetCDF:", "did not find a match")):
        cause = f"it is truncated, damaged, or neither NetCDF nor Zarr ({cause.split('.')[0]})"
    return DmastError(redact(f"cannot read {location}: {cause}"))

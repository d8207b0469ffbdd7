"""Open a local NetCDF file, clear of two traps in the libraries that read it."""

import mmap
import os

import netCDF4
from xarray.backends import CachingFileManager, NetCDF4DataStore

from dmast.labels.classic import classic_size


def open_netcdf(path: str) -> NetCDF4DataStore:
    """The file as a store that can be pickled, and that opens itself again after it is closed."""
    store = NetCDF4DataStore.open(path)
    if store.format.startswith("NETCDF3"):
        # The library reads the lost end of a classic file as zeros.
        if (size := os.path.getsize(path)) < (needed := classic_size(path)):
            store.close()
            raise OSError(f"it is truncated, with {size:,} of {needed:,} bytes")
    elif any(variable.dtype is str for variable in store.ds.variables.values()):
        # HDF5's handles on one file share their state. If one reads strings and closes while the user holds
        # another, the next open crashes the process (HDFGroup/hdf5#5359). A mapped image shares nothing.
        store.close()
        store = NetCDF4DataStore(CachingFileManager(_open_mapped, path, mode="r"), mode="r")
    return store


def _open_mapped(path: str, mode: str) -> netCDF4.Dataset:
    with open(path, "rb") as file:
        return netCDF4.Dataset(path, memory=mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

"""Cutting data into blocks, planning memory, and running work on Dask."""

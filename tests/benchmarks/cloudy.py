"""A synthetic cloudy cube of any size, made at a few nanoseconds a value."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from scipy import fft

CLOUD_SHARE = 0.4
_MARGIN = 1024  # how far the patterns can be shifted


class Cloudy:
    """Seasons and slow modes, eddies that drift and change, and noise, under clouds that differ each day."""

    def __init__(self, shape: tuple[int, int, int], seed: int = 0) -> None:
        self.shape = steps, ny, nx = shape
        rng = np.random.default_rng(seed)
        size = ny + _MARGIN, nx + _MARGIN
        self.modes = np.stack([_smooth(rng, size, 90)[:ny, :nx] for _ in range(4)])
        self.eddies = [0.6 * _smooth(rng, size, 14) for _ in range(2)]
        self.noise = 0.05 * rng.standard_normal(size, np.float32)
        clouds = _smooth(rng, size, 8)
        self.clouds = np.where(clouds < np.quantile(clouds, CLOUD_SHARE), np.nan, 0).astype(np.float32)
        day = np.arange(steps)
        periods = np.array([365.25, 182.6, 71, 29])
        self.weights = (np.sin(2 * np.pi * day[:, None] / periods + 1) * [3, 1, 0.7, 0.5]).astype(np.float32)
        self.mix = np.stack([np.cos(day / 6), np.sin(day / 6)], axis=1).astype(np.float32)
        self.drift = (_MARGIN / 2 * (1 + 0.99 * np.sin(day[:, None] / [700, 450]))).astype(int)
        self.jumps = rng.integers(0, _MARGIN, (steps, 2))

    def region(self, steps: slice, rows: slice, cloudy: bool = True) -> np.ndarray:
        values = np.tensordot(self.weights[steps], self.modes[:, rows], 1) + np.float32(290)
        height, width = values.shape[1:]

        def shifted(pattern: np.ndarray, by: np.ndarray) -> np.ndarray:
            return pattern[rows.start + by[0] :, by[1] :][:height, :width]

        for step, one in enumerate(values, steps.start):
            for eddies, share in zip(self.eddies, self.mix[step], strict=True):
                one += share * shifted(eddies, self.drift[step])
            one += shifted(self.noise, self.jumps[step])
            if cloudy:
                one += shifted(self.clouds, self.jumps[step])
        return values

    def write(self, path: Path, chunks: tuple[int, int, int]) -> None:
        """A Zarr store with xarray's default compression, and the variable `sst`."""
        steps, ny, nx = self.shape
        coords = {
            "time": xr.date_range("2000-01-01", periods=steps),
            "lat": ("lat", np.linspace(10, 40, ny), {"units": "degrees_north"}),
            "lon": ("lon", np.linspace(-60, -30, nx), {"units": "degrees_east"}),
        }
        sst = (tuple(coords), da.empty(self.shape, dtype=np.float32, chunks=chunks), {"units": "K"})
        xr.Dataset({"sst": sst}, coords).to_zarr(path, mode="w", compute=False, consolidated=False)
        array = zarr.open_array(path / "sst")
        length = chunks[0] * max(2**22 // (chunks[0] * chunks[1] * nx), 1)

        def put(corner: tuple[int, int]) -> None:
            where = slice(corner[0], corner[0] + length), slice(corner[1], corner[1] + chunks[1])
            array[where] = self.region(*where)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(put, [(t, y) for t in range(0, steps, length) for y in range(0, ny, chunks[1])]))


def _smooth(rng: np.random.Generator, size: tuple[int, int], cells: float) -> np.ndarray:
    """A field of unit variance whose features are about `cells` wide."""
    waves = fft.fftfreq(size[0])[:, None] ** 2 + fft.rfftfreq(size[1]) ** 2
    spectrum = (1 + (2 * np.pi * cells) ** 2 * waves) ** -1.5
    field = fft.irfft2(fft.rfft2(rng.standard_normal(size, np.float32)) * spectrum.astype(np.float32), size)
    return (field - field.mean()) / field.std()

"""Hide cloud-shaped parts of a (time, y, x) field, as a case for `accuracy.py`.

python tests/benchmarks/make_case.py FILE VARIABLE CASE.nc [--share 0.45] [--steps 1000]
"""

import argparse

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter


def clouds(shape: tuple[int, ...], share: float, seed: int) -> np.ndarray:
    """Blobs some ten cells wide, with ragged edges, that last a step or two."""
    rng = np.random.default_rng(seed)
    cover = 10 * gaussian_filter(rng.standard_normal(shape), (0.4, 2.5, 2.5))
    cover += gaussian_filter(rng.standard_normal(shape), (0, 1, 1))
    return cover < np.quantile(cover, share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("file", "variable", "case"):
        parser.add_argument(name)
    parser.add_argument("--share", type=float, default=0.45)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    value = xr.open_dataset(arguments.file)[arguments.variable][: arguments.steps].load().drop_encoding()
    hidden = value.notnull() & clouds(value.shape, arguments.share, 0)
    xr.Dataset({"value": value, "hidden": hidden}).reset_coords(drop=True).to_netcdf(arguments.case)


if __name__ == "__main__":
    main()

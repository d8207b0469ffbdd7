"""Two variables on one grid, each under its own clouds: filled alone, and together.

python tests/benchmarks/together.py FILE VARIABLE FILE VARIABLE
"""

import sys

import xarray as xr
from accuracy import rms
from make_case import clouds

import dmast


def main() -> None:
    pairs = zip(sys.argv[1::2], sys.argv[2::2], strict=True)
    truth = xr.Dataset({name: xr.load_dataset(path)[name] for path, name in pairs})
    hidden = {name: clouds(truth[name].shape, 0.5, seed) for seed, name in enumerate(truth)}
    gappy = xr.Dataset({name: truth[name].where(~hidden[name]) for name in truth})
    both = dmast.fill(gappy)
    print("| variable | RMSE alone | RMSE together | chosen together |\n|---|--:|--:|---|")
    for name in truth:
        alone, together = (
            rms((one[name] - truth[name]).values[hidden[name]]) for one in (dmast.fill(gappy[name]), both)
        )
        print(f"| {name} | {alone:.4f} | {together:.4f} | {both[name].attrs['dmast_together']} |")


if __name__ == "__main__":
    main()

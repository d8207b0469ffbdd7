"""MAST on a Dask tensor that grows in all of its modes.

    python examples/growing_tensor.py

It makes up a tensor of rank 4 with noise and 60% gaps. Each step reads only what is new.
"""

import dask.array as da
import numpy as np

import dmast

SHAPES = [(40, 30, 12), (48, 36, 14), (54, 44, 18), (60, 50, 20)]


def main() -> None:
    rng = np.random.default_rng(0)
    truth = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(size, 4)) for size in SHAPES[-1]))
    gaps = rng.random(truth.shape) < 0.6
    data = da.from_array(np.where(gaps, np.nan, truth + rng.normal(0, 0.1, truth.shape)), chunks=30)

    model = dmast.MAST(rank=10)
    for shape in SHAPES:
        so_far = tuple(slice(size) for size in shape)
        filled = model.partial_fit(data[so_far]).transform(data[so_far]).compute()
        errors = (filled - truth[so_far])[gaps[so_far]]
        print(f"{model}: error in the gaps {np.sqrt(np.mean(errors**2)):.3f}, noise 0.1")


if __name__ == "__main__":
    main()

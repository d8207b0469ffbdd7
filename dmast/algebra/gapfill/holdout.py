"""Choosing observations to hide, in the shapes of the data's own gaps."""

import numpy as np

_SHARE = 0.12  # of the observations
_MOST_OF_A_STEP = 0.7
_RUN = 6  # steps for which a borrowed gap is followed


def hold_out(observed: np.ndarray, seed: int) -> np.ndarray:
    """Mark about an eighth of the observations in `observed`: (steps, variables, levels, *space).

    Short runs of steps borrow the gaps of other steps, so that clouds stay clouds and outages stay outages.
    Every cell keeps an observation. Data with too few gaps of their own get patches.
    """
    rng = np.random.default_rng(seed)
    steps, wanted = len(observed), _SHARE * np.count_nonzero(observed)
    if steps < 2 or not wanted:
        return np.zeros_like(observed)
    left = observed.sum(axis=0)
    within = tuple(range(1, observed.ndim))
    occupied = np.asarray(observed.any(axis=within))
    on_grid = observed.ndim == 5
    run = max(1, min(_RUN if on_grid else 5 * _RUN, steps // 8))
    hidden, count = np.zeros_like(observed), 0
    for patches in (False, True):
        for start in rng.permutation(np.arange(0, steps, run)):
            here = np.arange(start, min(start + run, steps))
            there = (here + rng.integers(run, steps - run + 1)) % steps
            if patches:
                gaps = _patches(left.shape, rng, 0.25)
            else:
                gaps = ~observed[there]
                if occupied.mean() > 0.8:  # an odd empty step would outweigh all the other gaps
                    gaps[~occupied[there]] = False
                # Take a part where steps are few, or where a step would be left nearly empty.
                taken, present = (
                    np.count_nonzero(x, axis=within) for x in (gaps & observed[here], observed[here])
                )
                partly = (taken > _MOST_OF_A_STEP * present) & occupied[there] | (on_grid and steps < 100)
                if partly.any():
                    gaps[partly] &= _patches(left.shape, rng, 0.5)
            added = observed[here] & gaps & ~hidden[here]
            added &= added.sum(axis=0) < left
            hidden[here] |= added
            left -= added.sum(axis=0)
            count += int(np.count_nonzero(added))
            if count >= wanted:
                break
        if count >= wanted / 6:
            break
    return hidden


def _patches(shape: tuple[int, ...], rng: np.random.Generator, share: float) -> np.ndarray:
    """For each variable, a mask over `share` of space: blobs on a grid, else single series."""
    variables, _, *space = shape
    noise = rng.standard_normal((variables, 1, *space))
    if len(space) == 1:
        return np.broadcast_to(rng.random(noise.shape) < share, shape)
    ny, nx = space
    frequency = np.hypot(np.fft.fftfreq(ny)[:, None], np.fft.rfftfreq(nx))
    width = min(max(ny, nx) / 4, 40)
    smooth = np.fft.irfft2(np.fft.rfft2(noise) * np.exp(-np.square(frequency * width * 1.5)), (ny, nx))
    return np.broadcast_to(smooth <= np.quantile(smooth, share, axis=(2, 3), keepdims=True), shape)

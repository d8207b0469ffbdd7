"""MAST: completion of a tensor that grows in any of its modes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from dmast.algebra.history import corner
from dmast.algebra.theta import sub_tensors
from dmast.blocks.theta import Piece
from dmast.errors import DmastError
from dmast.models.completion import Completion
from dmast.models.snapshot import Snapshot


class MAST(Completion):
    """Multi-aspect streaming tensor completion (Song, Huang, Ge, Caverlee and Hu, 2017).

    CP factors under a nuclear-norm penalty, for NumPy, Dask or xarray tensors of order 2 or more, with NaN
    at gaps. Each step reads only what is new in the snapshot, and the old factors stand for the rest. An
    iteration costs 6 × rank operations for each new entry, and O(rank²) for each row of the factors.

    Parameters
    ----------
    rank
        The most components that the model may use.
    forgetting
        μ, from 0 to 1: the weight of an old entry against a new observation. By default, the observed
        share of the new entries.
    penalty
        α, the weight of each factor's nuclear norm, for data of unit standard deviation. By default it
        is just enough to remove components that fit only noise. With `method="paper"` it is in the
        data's own units, and 1 / (10 × order) by default.
    tolerance
        The relative change at which to stop: of the loss (1e-4), or with `method="paper"` of the
        completed tensor (1e-5).
    max_iter
        The most iterations in a step. Reaching it gives a `ConvergenceWarning`.
    method
        "fast" starts from the data and takes damped Gauss-Newton steps. "paper" is Algorithm 1 exactly.
    seed
        Seeds the start. The same seed gives the same factors.
    memory
        For Dask input, the memory of all processes together, such as "2GB". Blocks that do not fit are
        read again on each pass. By default, a safe share of the machine or cluster.

    Attributes
    ----------
    factors_
        For each mode, an array of shape (rows, rank). Rows are in the order in which they arrived.
    dims_, labels_
        For xarray input, each mode's name and the labels of its rows.
    seen_
        For each mode, the rows that have had an observation. The others are set to the mean row.
    n_iter_, converged_, residual_, misfit_
        Of the last step: its iterations, whether the relative change `residual_` met the tolerance, and
        the RMS misfit of its observations.
    """

    def fit(self, snapshot: Any, *, start: Sequence[np.ndarray] | None = None) -> Self:
        """Learn `snapshot` afresh, with no history: the paper's static TNCP.

        `start` gives factors to start from, which may cover only the first rows of each mode.
        """
        self._first(Snapshot.of(snapshot), start)
        self._warn_unless_converged()
        return self

    def partial_fit(self, snapshot: Any) -> Self:
        """Learn what `snapshot`, the whole tensor as it now stands, has beyond the last one.

        Labelled rows are matched by label, and others by position. The old entries are not read, so a
        change to one of them has no effect.
        """
        if not self._is_fitted():
            self._first(Snapshot.of(snapshot), None)
        else:
            old = self.shape_
            tensor = Snapshot.of(snapshot, self._modes).following(self._modes, old)
            if tensor.shape == old:
                return self
            self._learn(_pieces(tensor, old), tensor.modes, tensor.shape, old, partial(corner, self.factors_))
        self._warn_unless_converged()
        return self

    def transform(self, snapshot: Any) -> Any:
        """Return `snapshot` with its gaps filled: the same kind of array, and lazy if it was.

        It may be any part of the learned tensor if it has labels, and else its first rows in each mode.
        """
        self._require_fitted()
        tensor = Snapshot.of(snapshot, self._modes)
        factors = [self._rows(mode, axis, tensor.shape[axis]) for axis, mode in enumerate(tensor.modes)]
        return tensor.filled(factors, snapshot)

    def _first(self, tensor: Snapshot, start: Sequence[np.ndarray] | None) -> None:
        if len(tensor.shape) < 2:
            raise DmastError(f"the tensor has shape {tensor.shape}; MAST needs 2 modes or more")
        factors = None if start is None else _checked(start, tensor.shape, self.rank)
        old = (0,) * len(tensor.shape)
        self._learn(_pieces(tensor, old), tensor.modes, tensor.shape, old, None, factors)


def _pieces(tensor: Snapshot, old: tuple[int, ...]) -> list[Piece]:
    return [(tuple(part.start for part in box), tensor.part(box)) for box in sub_tensors(old, tensor.shape)]


def _checked(start: Sequence[np.ndarray], shape: tuple[int, ...], rank: int) -> list[np.ndarray]:
    factors = [np.asarray(factor, float) for factor in start]
    if len(factors) != len(shape) or not all(
        factor.shape[1:] == (rank,) and 0 < len(factor) <= size and np.isfinite(factor).all()
        for factor, size in zip(factors, shape, strict=True)
    ):
        raise DmastError(
            f"start has shapes {[factor.shape for factor in factors]}; give finite factors of {rank} "
            f"columns, with at most {shape} rows"
        )
    return factors

"""`ALTO`: online regression with a coefficient tensor of low Tucker rank."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from dmast.algebra.alto.graph import laplacian_of, smoother_of
from dmast.algebra.alto.regression import (
    Exact,
    Increment,
    Rule,
    Sums,
    add_sums,
    start_exact,
    update_exact,
    update_increment,
)
from dmast.algebra.alto.tucker import Tucker
from dmast.errors import DmastError
from dmast.models.predicting.checks import check_count, check_settings, check_similarity
from dmast.models.records import RecordEstimator

_BATCH_VALUES = 2**22


class ALTO(RecordEstimator):
    """Learn responses[t, :, m] ≈ W[:, :, m] @ predictors[t, :, m] as steps arrive, with W of low rank.

    Both are NumPy, Dask or xarray arrays of (steps, columns, variables), or (steps, columns) for one
    variable. There is no intercept, so centre them first. A step with a gap in it is left out.

    `rank` limits each of W's three unfoldings, or is one limit each for (responses, predictors, variables).
    `update` is "exact" (the ridge solution on all steps, by Woodbury's identity, with predictors² of state
    for each variable) or "increment" (no state but the low-rank W). `ridge` is the λ of ZZᵀ + λI; by default
    it is the one of highest marginal likelihood. With a `similarity` matrix between the responses, the loss
    gains `smoothing` times the roughness of the predictions under its graph Laplacian. `forgetting` is the
    weight that the past keeps at each step.
    """

    _records = (Exact, Increment, Sums, Tucker)
    state_: Exact | Increment
    smoother_: np.ndarray | None

    def __init__(
        self,
        rank: int | Sequence[int] = 5,
        *,
        update: str = "exact",
        ridge: float | None = None,
        similarity: Any = None,
        smoothing: float = 1.0,
        forgetting: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.rank, self.update, self.ridge = rank, update, ridge
        self.similarity, self.smoothing = similarity, smoothing
        self.forgetting, self.seed = forgetting, seed

    def fit(self, predictors: Any, responses: Any) -> Self:
        """Start afresh, and take in these steps."""
        return self._learn(predictors, responses, None)

    def partial_fit(self, predictors: Any, responses: Any) -> Self:
        """Take in one step or many."""
        return self._learn(predictors, responses, getattr(self, "state_", None))

    def predict(self, predictors: Any) -> Any:
        """The responses, as the same kind of array, and lazy if `predictors` is."""
        self._require_fitted()
        values, weights = _three_modes(predictors, "predictors"), self._weights()
        self._check_shape(values, weights.predictors, "predictors")

        def apply(block: np.ndarray) -> np.ndarray:
            return weights.apply(block.transpose(2, 0, 1)).transpose(1, 2, 0)

        if isinstance(values, da.Array):
            values = values.rechunk({1: -1, 2: -1})
            chunks = (values.chunks[0], len(weights.responses), values.chunks[2])
            predicted = values.map_blocks(apply, chunks=chunks, meta=np.empty((0, 0, 0)))
        else:
            predicted = apply(values)
        predicted = predicted[..., 0] if np.ndim(predictors) == 2 else predicted
        if not isinstance(predictors, xr.DataArray):
            return predicted
        kept = predictors.isel({predictors.dims[1]: 0}, drop=True)
        columns = xr.DataArray(np.zeros(predicted.shape[1]), dims="response")
        columns = columns if self.columns_ is None else self.columns_
        dims = (kept.dims[0], *columns.dims, *kept.dims[1:])
        return xr.DataArray(predicted, {**kept.coords, **columns.coords}, dims, columns.name)

    @property
    def core_(self) -> np.ndarray:
        """W's Tucker core, with the modes (responses, predictors, variables)."""
        return self._weights().core.transpose(1, 2, 0)

    @property
    def factors_(self) -> list[np.ndarray]:
        """The basis of each mode of `core_`."""
        weights = self._weights()
        return [weights.responses, weights.predictors, weights.variables]

    @property
    def coef_(self) -> np.ndarray:
        """W multiplied out: (responses, predictors, variables)."""
        return self._weights().dense().transpose(1, 2, 0)

    def _weights(self) -> Tucker:
        self._require_fitted()
        weights = self.state_.weights
        if self.smoother_ is None:
            return weights
        basis, triangle = np.linalg.qr(self.smoother_ @ weights.responses)
        return replace(weights, responses=basis, core=triangle @ weights.core)

    def _learn(self, predictors: Any, responses: Any, state: Any) -> Self:
        rule = self._rule()
        z, x = _three_modes(predictors, "predictors"), _three_modes(responses, "responses")
        if z.shape[::2] != x.shape[::2]:
            raise DmastError(
                f"predictors {z.shape} and responses {x.shape} differ in steps or variables; "
                "give both as (steps, columns, variables)"
            )
        smoother = None
        if state is not None:
            self._check_shape(z, state.weights.predictors, "predictors")
            self._check_shape(x, state.weights.responses, "responses")
            if isinstance(state, Exact) != (self.update == "exact"):
                raise DmastError(
                    f"this model did not start with update={self.update!r}; call fit to change it"
                )
            smoother = self.smoother_
        elif self.similarity is not None:
            smoother = smoother_of(
                laplacian_of(check_similarity(self.similarity, x.shape[1])), self.smoothing
            )

        batches = ((a, b if smoother is None else b @ smoother) for a, b in _complete_batches(z, x))
        if self.update == "increment":
            for batch in batches:
                state = update_increment(state, *batch, rule)
        elif state is not None and len(z) <= z.shape[1] + _batch_steps(z, x) // 4:
            for batch in batches:
                state = update_exact(state, *batch, rule)
        else:
            sums = state and state.sums
            for batch in batches:
                sums = add_sums(sums, *batch, rule.forgetting)
            state = sums and start_exact(sums, rule)
        if state is None:
            raise DmastError(f"none of the {len(z)} steps is free of gaps; fill them first, with dmast.fill")
        self.state_, self.smoother_, self.columns_ = state, smoother, _columns(responses)
        return self

    def _rule(self) -> Rule:
        ranks = list(self.rank) if isinstance(self.rank, Sequence) else [self.rank] * 3
        if len(ranks) != 3:
            raise DmastError(f"rank must be one number or three, not {self.rank!r}")
        for rank in ranks:
            check_count("rank", rank, 1)
        check_count("seed", self.seed, 0)
        check_settings(self.ridge, self.smoothing, self.forgetting)
        if self.update not in ("exact", "increment"):
            raise DmastError(f"update must be 'exact' or 'increment', not {self.update!r}")
        return Rule((ranks[2], ranks[0], ranks[1]), self.ridge, self.forgetting, self.seed)

    def _check_shape(self, values: Any, basis: np.ndarray, name: str) -> None:
        expected = (len(basis), len(self.state_.weights.variables))
        if values.shape[1:] != expected:
            raise DmastError(
                f"the model has {name} of (columns, variables) = {expected}, not {values.shape[1:]}; "
                "give the same as in the first fit"
            )

    def _summary(self) -> str:
        steps = self.state_.sums.steps if isinstance(self.state_, Exact) else self.state_.steps
        shape, ranks = ("×".join(str(basis.shape[axis]) for basis in self.factors_) for axis in (0, 1))
        return f"W {shape} of rank {ranks}, from {steps:,} steps"


def _three_modes(array: Any, name: str) -> Any:
    values = array.data if isinstance(array, xr.DataArray) else array
    if not isinstance(values, da.Array):
        values = np.asanyarray(values)
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or 0 in values.shape:
        raise DmastError(
            f"{name} must be numbers of (steps, columns) or (steps, columns, variables), "
            f"not {values.dtype} of shape {values.shape}"
        )
    values = _floats(values) if isinstance(values, np.ma.MaskedArray) else values
    return values if values.ndim == 3 else values[..., None]


def _floats(values: np.ndarray) -> np.ndarray:
    return np.ma.filled(values.astype(np.float64, order="C", copy=False), np.nan)


def _batch_steps(z: Any, x: Any) -> int:
    return max(_BATCH_VALUES // ((z.shape[1] + x.shape[1]) * z.shape[2]), z.shape[1])


def _complete_batches(z: Any, x: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The steps that have no gap, in the algebra's layout, a bounded number at a time."""
    length = _batch_steps(z, x)
    for start in range(0, len(z), length):
        parts = z[start : start + length], x[start : start + length]
        if any(isinstance(part, da.Array) for part in parts):
            parts = da.compute(*parts)
        a, b = (_floats(part.transpose(2, 0, 1)) for part in parts)
        whole = np.isfinite(a).all(axis=(0, 2)) & np.isfinite(b).all(axis=(0, 2))
        if whole.any():
            yield (a, b) if whole.all() else (a[:, whole], b[:, whole])


def _columns(responses: Any) -> xr.DataArray | None:
    """The labels of the responses' columns, on an array of zeros."""
    if not isinstance(responses, xr.DataArray):
        return None
    line = responses.isel(dict.fromkeys(responses.dims[::2], 0), drop=True)
    return line.copy(data=np.zeros(line.shape)).compute()

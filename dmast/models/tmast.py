"""T-MAST: completion of a stream of slices whose extent grows."""

from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr

from dmast.algebra.history import ladder
from dmast.errors import DmastError
from dmast.models.completion import Completion
from dmast.models.snapshot import Mode, Snapshot, as_array, rows_of


class TMAST(Completion):
    """Temporal multi-aspect streaming tensor completion (Song, Huang, Ge, Caverlee and Hu, 2017).

    It takes the newest slice, where `MAST` takes the whole tensor, and remembers each past slice only on
    the extent that it had. So a user or station that joins late is not held to a past that it never had.
    Settings and attributes are `MAST`'s, and mode 0 of `factors_` is time. Slices of one extent share their
    Grams: a step costs O(rank²) for each past slice, in one matrix product for each extent.

    A plain array with one mode more than a slice is several slices, along its first axis. In xarray,
    time is the dimension or scalar coordinate that is named "time" or holds dates.

    Attributes
    ----------
    rungs_
        For each extent that slices have had, the tensor's shape at the last of them.
    newest_
        The newest slice's scalar coordinates as text, by which `transform` tells it from an earlier one.
    """

    rungs_: np.ndarray
    newest_: dict[str, str]

    def fit(self, slices: Any) -> Self:
        """Learn afresh from a list of slices in turn, or at once from an array that has time as a mode."""
        fresh = type(self)(**self.get_params())
        if isinstance(slices, list | tuple) and slices:
            for each in slices:
                fresh.partial_fit(each)
        else:
            fresh._add(_stacked(slices, one=False))
            fresh._warn_unless_converged()
        vars(self).update(vars(fresh))
        return self

    def partial_fit(self, newest: Any) -> Self:
        """Learn the newest slice, which holds all rows that earlier slices had, and may hold more."""
        self._add(self._with_time(newest))
        self._warn_unless_converged()
        return self

    def transform(self, data: Any, *, step: int | None = None) -> Any:
        """Return a slice, or several, with the gaps filled: the same kind of array, and lazy if it was.

        Its time is found by its label. Without one it starts at `step`, or by default ends at the newest.
        """
        self._require_fitted()
        stacked = self._with_time(data)
        tensor = Snapshot.of(stacked, self._modes)
        count, steps = tensor.shape[0], self.shape_[0]
        if step is None and tensor.modes[0].labels is not None and self.labels_[0] is not None:
            factors = [self._rows(tensor.modes[0], 0, count)]
        else:
            if step is None:
                self._require_newest(data)
            first = steps - count if step is None else step + steps if step < 0 else step
            if not 0 <= first <= steps - count:
                raise DmastError(f"steps {first} to {first + count - 1} are not among the {steps} learned")
            factors = [self.factors_[0][first : first + count]]
        factors += [self._rows(tensor.modes[k], k, tensor.shape[k]) for k in range(1, len(tensor.shape))]
        filled = tensor.filled(factors, stacked)
        if isinstance(data, xr.DataArray):
            return filled if filled.ndim == data.ndim else filled.isel({filled.dims[0]: 0})
        return filled if filled.ndim == as_array(data).ndim else filled[0]

    def _require_newest(self, data: Any) -> None:
        for name, value in _scalars(data).items():
            if self.newest_.get(name, value) != value:
                raise DmastError(
                    f"this slice has {name} = {value} and the newest has {self.newest_[name]}; pass step=, "
                    "or name the coordinate 'time' in every slice"
                )

    def _with_time(self, data: Any) -> Any:
        if not self._is_fitted():
            return _stacked(data, one=not (isinstance(data, xr.DataArray) and _time_of(data) in data.dims))
        order = data.ndim if isinstance(data, xr.DataArray) else as_array(data).ndim
        return _stacked(data, one=order < len(self.factors_), name=self.dims_[0])

    def _add(self, stacked: Any) -> None:
        tensor = Snapshot.of(stacked, self._modes)
        if len(tensor.shape) < 2:
            raise DmastError(f"the slices have shape {tensor.shape[1:]}; each needs 1 mode or more")
        steps, time, history, rungs = 0, tensor.modes[0], None, np.zeros((0, len(tensor.shape)), int)
        if self._is_fitted():
            steps, time, rungs = self.shape_[0], self._later(time), self.rungs_
            history = partial(ladder, self.factors_, rungs)
            tensor = tensor.following([Mode(), *self._modes[1:]], [0, *self.shape_[1:]])
        extent = tensor.shape[1:]
        shape = (steps + tensor.shape[0], *extent)
        piece = (steps, *(0 for _ in extent)), tensor.part((slice(None),))
        self._learn([piece], [time, *tensor.modes[1:]], shape, (steps, *extent), history)
        self.rungs_ = np.array([*(rung for rung in rungs if tuple(rung[1:]) != extent), shape])
        self.newest_ = _scalars(stacked)

    def _later(self, new: Mode) -> Mode:
        """The time mode with the new slices added. It keeps labels only while every slice has one."""
        known = self._modes[0]
        name = new.name if known.name is None else known.name
        if known.labels is None or new.labels is None:
            return Mode(name)
        repeated = new.labels[rows_of(new, known, len(new.labels), len(known.labels)) >= 0]
        if len(repeated):
            raise DmastError(f"the slice at {repeated[0]} is already learned; pass only new slices")
        return Mode(name, np.concatenate([known.labels, new.labels]))


def _stacked(data: Any, one: bool, name: Any = None) -> Any:
    """`data` with time as its first mode, which a single slice gains."""
    if isinstance(data, xr.Dataset):
        return data  # for Snapshot to refuse
    if not isinstance(data, xr.DataArray):
        return as_array(data)[None] if one else data
    name = _time_of(data) if name is None else name
    if one:
        return data.expand_dims("time" if name is None else name)
    return data.transpose(name, ...) if name in data.dims else data


def _scalars(data: Any) -> dict[str, str]:
    coordinates = data.coords.items() if isinstance(data, xr.DataArray) else ()
    return {str(name): str(each.to_numpy()) for name, each in coordinates if not each.ndim}


def _time_of(data: xr.DataArray) -> Any:
    candidates = [*data.dims, *(name for name, coordinate in data.coords.items() if not coordinate.ndim)]
    named = [name for name in candidates if str(name).lower() == "time"]
    dated = [name for name in candidates if hasattr(data[name], "dt") and data[name].dtype.kind != "m"]
    return next(iter(named + dated), None)

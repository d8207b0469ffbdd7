"""`Filler`: the model behind `fill` and `update`."""

from dataclasses import replace
from typing import Any, Self

import xarray as xr

from dmast.errors import DmastError
from dmast.labels import Data, history_line, read
from dmast.models.filling import matching
from dmast.models.filling.base import FillerBase
from dmast.models.shelf import pack, unpack


class Filler(FillerBase):
    """Fills gaps with a baseline, a low-rank part and a correlated residual, tile by tile.

    It has the settings of `dmast.fill`, and takes the same input, or a plain array with time first. Fitting
    reads the data twice and filling once, within `memory`. The state does not grow with the record.
    """

    def fit(self, data: Any) -> Self:
        """Choose the model and learn it from `data`, afresh."""
        filling = self.fit_for_filling(self.read(data))
        self.recent_ = matching.recent_steps(filling.data, filling.loaded(), whole=True)
        return self

    def partial_fit(self, data: Any) -> Self:
        """Learn the steps that are new in `data`, which holds only those or the whole grown record.

        Grids, stations and levels may grow too; their new cells are filled from when they join. While the
        record is short enough to be kept whole, the model is chosen again each time that it doubles.
        """
        if not self._is_fitted():
            return self.fit(data)
        recent = self._recent()
        whole = recent.sizes[self.time_] == self.steps_ and bool(recent[self.names_[0]].notnull().any())
        window = matching.next_window(recent, self._read_later(data, True), self.time_, self.names_, whole)
        fresh = window.fresh
        if not fresh.any() and not window.moved:
            return self
        merged = self._read_window(window.dataset)
        if whole and (len(fresh) >= 2 * self.chosen_at_ or window.moved):
            learned = self.fresh_copy()
            learned._template = [group for _, group, _ in self._grown(merged, window.moved, window.since)]
            learned.fit_for_filling(merged)
        else:
            first = int(fresh.argmax()) if fresh.any() else len(fresh)
            last = slice(
                max(min(first - matching.CONTEXT_STEPS, len(fresh) - matching.WINDOW_STEPS), 0), None
            )
            learned = self.advance(merged.isel(last), fresh[last], window.moved, since=window.since)
        loaded = merged.dataset.variables if merged.cubes[0].backing == "memory" else None
        learned.recent_ = matching.recent_steps(merged, loaded, whole)
        vars(self).update({name: value for name, value in vars(learned).items() if name.endswith("_")})
        return self

    def transform(self, data: Any) -> Any:
        """`data` with its gaps filled: the same kind of object, lazy if it was. The model is not changed."""
        given = self._read_later(data, False)
        result = self._complete(given, None, flags=False)
        if matching.is_plain(data):
            return result[self.names_[0]].data
        fields = {name: given.dataset[name].variable.copy(data=result[name].data) for name in self.names_}
        result = given.dataset.assign({name: _unpacked(field) for name, field in fields.items()})
        if isinstance(data, xr.DataArray | xr.Dataset) and given.time not in data.coords:
            result = result.drop_vars(given.time, errors="ignore") if given.time in data.dims else result
        return result[self.names_[0]].rename(data.name) if isinstance(data, xr.DataArray) else result

    def complete(self, data: Any, steps: slice | None = None) -> xr.Dataset:
        """What `dmast.fill` returns, from this model: NAME, NAME_error and NAME_flag.

        With `steps`, only those are filled, and the others serve as their context.
        """
        return self._complete(self._read_later(data, False), steps, flags=True)

    def _complete(self, data: Data, steps: slice | None, flags: bool) -> xr.Dataset:
        wanted = range(len(data.days))[steps or slice(None)]
        if not len(wanted) or wanted.step != 1:
            raise DmastError(
                f"steps must be a slice of consecutive steps among {len(data.days)}, not {steps}"
            )
        placed = None if self.recent_ is None else matching.place(self.recent_, data, self.time_)
        ours = data if placed is None else self._read_window(placed.dataset)
        lazy = any(cube.backing == "dask" for cube in data.cubes)
        filling = self._filling(ours, census=flags or not lazy, progress=None)
        arrays = filling.arrays(wanted, lazy or None)
        if placed is not None:
            arrays = placed.back(arrays, [session.cube for session, _ in filling.parts], data)
            filling = replace(filling, data=data, cubes=data.cubes)
        return filling.labelled(arrays, history_line("dmast.Filler"), wanted)

    def _recent(self) -> xr.Dataset:
        if self.recent_ is None:
            raise DmastError(
                "this Filler is part of a store, which holds its labels; use dmast.update on that"
            )
        return self.recent_

    def _read_later(self, data: Any, following: bool) -> Data:
        """Read data as the first were read. Steps without labels are numbered: see `matching.numbered`."""
        self._require_fitted()
        data = matching.with_labels(data)
        if isinstance(data, xr.DataArray):
            if len(self.names_) > 1:
                raise DmastError(
                    f"this Filler fills {', '.join(self.names_)} together; give it a Dataset of them"
                )
            data = data.rename(self.names_[0])
        later = read(data, **self.reading_)
        if lacking := [name for name in self.names_ if name not in later.fields]:
            raise DmastError(f"the data lack {', '.join(lacking)}, which this Filler was fitted on")
        if self.recent_ is None:
            return later
        return matching.numbered(later, self.recent_, self.time_, self.steps_, following)

    def _to_plain(self) -> dict[str, Any]:
        plain = super()._to_plain()
        if self._is_fitted():  # the mask is in the state by now, and a path or a timedelta cannot be saved
            plain["settings"] |= {"max_gap": self.max_gap_days_, "mask": None}
        return plain

    def _state(self) -> dict[str, Any]:
        description, arrays = self.state()
        shelf: Any = self.shelf_
        tiles = shelf if isinstance(shelf, dict) else shelf.load()
        packed = {name: pack(tile) for name, tile in tiles.items()}
        return {"description": description, "arrays": arrays, "tiles": packed, "recent": self.recent_}

    def _restore(self, state: dict[str, Any]) -> None:
        shelf = {name: unpack(*packed) for name, packed in state["tiles"].items()}
        self._adopt(state["description"], state["arrays"], shelf)
        self.recent_ = state["recent"]

    def _summary(self) -> str:
        def described(name: str, own: dict[str, Any]) -> str:
            words = [f"rank {own['rank']}", *(word for word in ("log", "residual") if own.get(word))]
            words += [f"held-out RMSE {own['rmse']:.3g}"] if own.get("rmse") else []
            return f"{name} ({', '.join(words)})"

        fields = ", ".join(described(name, own) for name, own in self.summary().items())
        cells = " and ".join(dict.fromkeys("×".join(map(str, group.sizes)) or "1" for group in self.groups_))
        return f"{fields} on {self.steps_} steps of {cells} cells"


def _unpacked(field: xr.Variable) -> xr.Variable:
    """Without the input's packing, in which a filled value could wrap round."""
    field.encoding = {key: value for key, value in field.encoding.items() if key == "grid_mapping"}
    return field

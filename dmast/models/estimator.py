"""What all models share: settings, a short repr, `save` and `load`."""

import inspect
from importlib import import_module
from typing import Any, Self

from dmast.errors import DmastError
from dmast.models.saving import Target, read_state, write_state


class Estimator:
    """Base of the models. A constructor only stores its keyword settings, under their own names.

    Learned state ends in an underscore, and is what `save` writes. A model whose state is more than
    numbers, text, lists, tuples, dicts, NumPy arrays and xarray objects overrides `_state` and `_restore`.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's settings. No setting is a model, so `deep` makes no difference."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def save(self, path: Target, *, storage_options: dict[str, Any] | None = None) -> None:
        """Write the model to a folder or URL, for `dmast.load`.

        An earlier model there is replaced, and stays whole if the save fails. Anything else is refused.
        """
        write_state(path, type(self).__name__, self._to_plain(), storage_options)

    def _to_plain(self) -> dict[str, Any]:
        """Settings and state together: how one model keeps another inside its own state."""
        return {"settings": self.get_params(), "learned": self._state() if self._is_fitted() else None}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        model = cls(**plain["settings"])
        if plain["learned"] is not None:
            model._restore(plain["learned"])
        return model

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name.endswith("_")})

    def _is_fitted(self) -> bool:
        return any(name.endswith("_") for name in vars(self))

    def _require_fitted(self) -> None:
        if not self._is_fitted():
            raise DmastError(f"this {type(self).__name__} is not fitted yet: call fit or partial_fit first")

    def _summary(self) -> str:
        """A few words on what has been learned, for the repr."""
        return "fitted"

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = [
            f"{name}={_brief(value)}"
            for name, value in self.get_params().items()
            if _brief(value) != _brief(defaults[name].default)
        ]
        learned = self._summary() if self._is_fitted() else "not fitted"
        return f"<{type(self).__name__}({', '.join(changed)}): {learned}>"


def _brief(value: Any) -> str:
    shape = getattr(value, "shape", ())
    return f"<array {'×'.join(map(str, shape))}>" if shape else repr(value)


def load(path: Target, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Read a model that `save` wrote. The file holds only arrays and JSON, so loading runs none of it."""
    kind, plain = read_state(path, storage_options)
    model_class = getattr(import_module("dmast"), str(kind), None)
    if not (isinstance(model_class, type) and issubclass(model_class, Estimator)):
        raise DmastError(f"the saved model is a {kind!r}, which this dmast does not have: upgrade dmast")
    return model_class._from_plain(plain)

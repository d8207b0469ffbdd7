"""State that is held in nested dataclasses, as the plain values that a save takes, and back."""

from dataclasses import fields, is_dataclass
from typing import Any, ClassVar

from dmast.errors import DmastError
from dmast.models.estimator import Estimator

_KIND = "record"


class RecordEstimator(Estimator):
    """A model whose state may hold the dataclasses and models in `_records`. A load builds no others."""

    _records: ClassVar[tuple[type, ...]] = ()

    def _state(self) -> dict[str, Any]:
        return {name: _to_plain(value) for name, value in super()._state().items()}

    def _restore(self, state: dict[str, Any]) -> None:
        kinds = {kind.__name__: kind for kind in self._records}
        super()._restore({name: _from_plain(value, kinds) for name, value in state.items()})


def _to_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_plain(item) for item in value]
    if isinstance(value, Estimator):
        return {_KIND: type(value).__name__, "parts": value._to_plain()}
    if is_dataclass(value):
        parts = {field.name: _to_plain(getattr(value, field.name)) for field in fields(value)}
        return {_KIND: type(value).__name__, "parts": parts}
    return value


def _from_plain(value: Any, kinds: dict[str, type]) -> Any:
    if isinstance(value, list):
        return [_from_plain(item, kinds) for item in value]
    if not (isinstance(value, dict) and value.keys() == {_KIND, "parts"}):
        return value
    kind = kinds.get(value[_KIND])
    if kind is None:
        raise DmastError(f"the saved model holds a {value[_KIND]!r}, which this dmast lacks: upgrade dmast")
    if issubclass(kind, Estimator):
        return kind._from_plain(value["parts"])
    return kind(**{name: _from_plain(part, kinds) for name, part in value["parts"].items()})

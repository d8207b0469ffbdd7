import pytest

from dmast.models.filling import matching


@pytest.fixture
def long_record(monkeypatch):
    """Treat every record as too long to keep whole, so that a Filler must stream."""
    monkeypatch.setattr(matching, "_SHORT_VALUES", 0)

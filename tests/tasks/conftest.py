import pytest


@pytest.fixture(autouse=True)
def _no_pictures_of_units(monkeypatch):
    """Drawing them takes longer than these studies train."""
    monkeypatch.setattr("secure_fl.training.picture.write_units", lambda *_: None)

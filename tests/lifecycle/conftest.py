import pytest


@pytest.fixture(autouse=True)
def _private_homes(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))

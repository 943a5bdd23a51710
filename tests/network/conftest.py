import contextlib
import os

import pytest


@pytest.fixture(autouse=True)
def _own_environment_and_short_pauses(tmp_path, monkeypatch):
    """No request goes to this machine's real proxy, and no key into the real home."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "deployed" / "homes"))
    monkeypatch.setattr("secure_fl.coordinator.parties.PAUSE_SECONDS", 0.5)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def short_polls(monkeypatch):
    """A `join` in a thread can be stopped only between two polls."""
    monkeypatch.setattr("secure_fl.network.limits.POLL_SECONDS", 0.3)

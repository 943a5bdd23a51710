import os
from pathlib import Path

import pytest
from hypothesis import settings

# Test workers run side by side, and the models are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real studies and images beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real images in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _default_cache(tmp_path_factory):
    """Tests run with the default cache. This home is for fixtures that are wider than a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECURE_FL_HOME", str(tmp_path_factory.mktemp("homes")))
        for name in ("SECURE_FL_CACHE", "SECURE_FL_CACHE_GB", "SECURE_FL_RUN_CACHE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _private_homes(tmp_path_factory, monkeypatch):
    """No test touches the homes of the user's own sites, or sees another test's cache."""
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path_factory.mktemp("homes")))

import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.surroundings import hide_transformers, keep_files_in_memory

# Test workers run side by side, and the models are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")
keep_files_in_memory()
hide_transformers()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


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


@pytest.fixture(scope="session", autouse=True)
def _nothing_is_worked_out_twice():
    # Imported here, since NumPy must not load before OMP_NUM_THREADS is set.
    from tests.remembered import remember

    with pytest.MonkeyPatch.context() as patch:
        remember(patch)
        yield


@pytest.fixture(autouse=True)
def _private_homes(tmp_path_factory, monkeypatch):
    """No test touches the homes of the user's own sites, or sees another test's cache."""
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path_factory.mktemp("homes")))

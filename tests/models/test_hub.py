"""Default weights are bound by their content, and a copy made by hand needs no network."""

import hashlib

import huggingface_hub
import pytest

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.errors import ConfigError
from secure_fl.models import hub
from secure_fl.models.weights import find, weights_file

NAME, REVISION, LATER = "maker/net", "a" * 40, "b" * 40
FILE = "model.safetensors"


class Hub:
    """A cache folder, and a hub that serves `content`, or without it is out of reach."""

    def __init__(self, folder):
        self.folder, self.content, self.asked = folder, None, []

    def put(self, revision, name, content, repository=NAME, main=False):
        root = self.folder / f"models--{repository.replace('/', '--')}"
        path = root / "snapshots" / revision / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if main:
            (root / "refs").mkdir(exist_ok=True)
            (root / "refs" / "main").write_text(revision)
        return path

    def download(self, repository, name, revision):
        self.asked.append(revision)
        if self.content is None:
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return self.put(revision, name, self.content)


@pytest.fixture
def place(tmp_path, monkeypatch):
    place = Hub(tmp_path)
    pin = hub.Pin(REVISION, {FILE: hashlib.sha256(b"right").hexdigest()})
    monkeypatch.setitem(hub.PINS, NAME, pin)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "INSTALLED", tmp_path / "installed")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", place.download)
    return place


def test_every_default_model_is_pinned():
    assert set(USUAL_WEIGHTS.values()) == hub.PINS.keys()


def test_weights_from_a_bundle_need_no_cache_and_are_bound_by_their_content(place, monkeypatch):
    monkeypatch.setattr(hub, "PINS", {NAME: hub.PINS[NAME]})
    cached = place.put(REVISION, FILE, b"right")
    hub.copy_pinned(hub.INSTALLED)
    cached.unlink()
    assert (weights_file(NAME).read_bytes(), place.asked) == (b"right", [])
    (hub.INSTALLED / NAME / FILE).write_bytes(b"wrong")
    hub._sha256.cache_clear()
    with pytest.raises(hub.HubUnreachable):
        weights_file(NAME)


def test_the_pinned_revision_is_fetched_once_though_main_has_moved_on(place):
    later = place.put(LATER, FILE, b"newer", main=True)
    place.content = b"right"
    assert weights_file(NAME).read_bytes() == weights_file(NAME).read_bytes() == b"right"
    assert weights_file(f"{NAME}@main") == later
    assert place.asked == [REVISION]


@pytest.mark.parametrize("weights", [NAME, f"{NAME}@{REVISION}"])
def test_other_content_is_refused_from_the_hub_and_from_the_cache(place, weights):
    place.content = b"wrong"
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"is not the model\.safetensors of maker/net"):
            weights_file(weights)
    assert len(place.asked) == 1


def test_join_uses_the_same_content_that_an_earlier_release_cached_under_main(place):
    path = place.put(LATER, FILE, b"right", main=True)
    with hub.without_downloads():
        assert (weights_file(NAME), place.asked) == (path, [])


def test_a_file_saved_by_hand_where_the_error_says_works_offline(place):
    with hub.without_downloads(), pytest.raises(ConfigError, match=f"tree/{REVISION}") as caught:
        weights_file(NAME)
    path = place.put(REVISION, FILE, b"right")
    assert str(caught.value).endswith(f"in the folder {path.parent}")
    assert (weights_file(NAME), place.asked) == (path, [])


def test_a_bundle_copied_by_hand_works_offline_though_it_has_no_safetensors_file(place):
    path = place.put(LATER, "models/model.pt", b"any", "maker/bundle", main=True)
    assert (weights_file("maker/bundle"), place.asked) == (path, [])
    assert find("maker/bundle", "preprocessor_config.json") is None
    with hub.without_downloads():
        assert weights_file("maker/bundle") == path
        assert find("maker/bundle", "preprocessor_config.json") is None

"""A site leaves large arrays in its files between steps. That must change no result."""

from pathlib import Path

import pytest

from secure_fl.files import arrays
from tests.federation.harness import DriverKilled, QuickLearner, Rig, once
from tests.studies import tiny_study

MAPS = Path("/proc/self/maps")


class Watched(QuickLearner):
    """Notes, before each merge, whether its idle arrays are its own copies."""

    owned: list[bool]

    def merge(self, round_, sources):
        moments = [t for name, t in self.trainer.optimiser.state().items() if "exp_avg" in name]
        held = [self._upload, self._history.start, *(tensor.numpy() for tensor in moments)]
        self.owned.extend(not _in_a_file(array) for array in held)
        assert all(parameter.grad is None for parameter in self.network.parameters())
        return super().merge(round_, sources)


def _in_a_file(array):
    address = array.ctypes.data
    with MAPS.open() as maps:
        spans = [line.split()[0].split("-") for line in maps if ".safetensors" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


@pytest.mark.skipif(not MAPS.exists(), reason="it reads /proc")
def test_a_resumed_run_on_mapped_files_ends_as_one_in_memory(tmp_path, monkeypatch):
    config = tiny_study(3)
    expected = Rig(tmp_path / "memory").simulate(config)
    monkeypatch.setattr(arrays, "LARGE_BYTES", 0)
    monkeypatch.setattr(Watched, "owned", [], raising=False)
    with pytest.raises(DriverKilled):
        Rig(tmp_path / "mapped", once("kills_driver", "contribute", 2), Watched).simulate(config)
    found = Rig(tmp_path / "mapped", learners=Watched).simulate(config, resume=True)
    assert [site.metrics for site in found.sites.values()] == [
        site.metrics for site in expected.sites.values()
    ]
    assert Watched.owned
    assert not any(Watched.owned)

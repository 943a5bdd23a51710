"""Deadlines count from a site's last progress, so each long step must show some."""

from itertools import pairwise

from secure_fl.liveness import progress_count
from tests.federation.harness import Rig, write_images
from tests.studies import tiny_study


def test_loading_training_and_testing_show_progress_and_a_handshake_none(tmp_path):
    data, counts = write_images(tmp_path / "scans", [f"p{n}" for n in range(10)]), []
    rig = Rig(tmp_path / "out", lambda exchange: counts.append(progress_count()), learners=None)
    rig.simulate(tiny_study(1, rounds=1, training={"steps": 7}, at={0: {"data": data}}))
    gains = (after - before for before, after in pairwise(counts))
    shown = {each.request["step"]: gain for each, gain in zip(rig.exchanges, gains, strict=False)}
    assert shown["open_site"] >= 10
    assert shown["contribute"] >= 7
    assert shown["finish"] >= 1
    assert shown["hello"] == shown["position"] == 0

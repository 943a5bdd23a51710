"""Runs that release 0.1.0 left unfinished resume under this one. Never regenerate the archive.

That release made them on generated images, and its driver was killed in round 2:

    simulated   without DP, when site-a had merged the round and the others had not
    voted       the same study, when only site-a had adopted the local units
    real        real sites under DP, when site-a and site-b had paid for the round and uploaded
"""

import tarfile
from pathlib import Path

import pytest

from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.checkpoints import Checkpoints
from secure_fl.storage.run_state import read_run_state
from tests.federation.harness import DriverKilled, Rig, entries, run_folder, states


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "unfinished" / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))
    return tmp_path


def stop_before_round_2(exchange):
    if exchange.request.get("round") == 2:
        raise DriverKilled


@pytest.mark.parametrize("run", ["simulated", "voted"])
def test_a_simulation_ends_as_an_undisturbed_one_does_from_the_same_first_round(stored, run):
    config, rig = load_config(stored / "simulated.yaml"), Rig(stored / run)
    begun = read_run_state(rig.out).config
    with pytest.raises(DriverKilled):
        Rig(stored / "calm", stop_before_round_2).simulate(begun)
    calm = Rig(stored / "calm")
    # Another processor trained the first round, and would not give the same bits as this one.
    # Both runs had the same first round, and in `simulated` every site holds the local units.
    for site in config.site_names:
        first = Checkpoints(stored / "simulated/sites" / site).read(1)
        Checkpoints(calm.site(site)).write(first)
    assert states(rig.simulate(config, resume=True)) == states(calm.simulate(begun, resume=True))
    assert rig.skipped == calm.skipped == {2: (), 3: ()}
    assert main(["audit", str(rig.out), "--no-leakage"]) == 0


def test_real_sites_pass_over_the_round_in_which_they_had_uploaded(stored):
    config, rig = load_config(stored / "real.yaml"), Rig(stored / "real")
    summary = rig.run(config, resume=True)
    assert rig.skipped == {2: (0,), 3: (), 4: ()}
    assert [site.lost_rounds for site in summary.sites.values()] == [1, 1, 0]
    extracts = stored / "real" / "extracts"
    extracts.mkdir()
    for site, charged in zip(
        config.site_names, ([1, 2, 3, 4], [1, 2, 3, 4], [1, 3, 4]), strict=True
    ):
        ledger = read_ledger(stored / "homes" / site / "ledger")
        assert [e.round for e in ledger.entries if e.release.kind == "gradients"] == charged
        assert [each.get("wire") for each in entries(run_folder(site), "pinned")] == [None, 3]
        assert main(["audit", str(run_folder(site)), "--make-extract", str(extracts / site)]) == 0
    assert main(["audit", str(rig.out), "--no-leakage"]) == 0

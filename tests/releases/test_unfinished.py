"""Runs that release 0.1.0 left unfinished resume under this one. Never regenerate the archive.

That release made them on generated images, and its driver was killed in round 2:

    simulated   without DP, when site-a had merged the round and the others had not
    voted       the same study, when only site-a had adopted the local units
    real        real sites under DP, when site-a and site-b had paid for the round and uploaded
"""

import tarfile
from pathlib import Path

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.privacy.ledger import read_ledger
from tests.federation.harness import Rig, entries, run_folder


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "unfinished" / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))
    return tmp_path


@pytest.mark.parametrize("run", ["simulated", "voted"])
def test_a_simulation_goes_on_to_its_end_with_the_same_local_units_at_every_site(stored, run):
    config, rig = load_config(stored / "simulated.yaml"), Rig(stored / run)
    (adopted,) = entries(rig.site("site-a"), "mask_adopted")
    summary = rig.simulate(config, resume=True)
    assert rig.skipped[3] == ()
    results = {(site.rounds, site.shared_parameters) for site in summary.sites.values()}
    assert results == {(3, adopted["shared_parameters"])}
    assert main(["audit", str(rig.out), "--no-leakage"]) == 0


def test_a_real_site_can_end_its_run_alone_at_no_cost_to_its_ledger(stored):
    folder, ledger = run_folder("site-a"), stored / "homes/site-a/ledger"
    before = read_ledger(ledger).entries
    assert secure_fl.finish(folder) == {folder / "model": 1}
    assert read_ledger(ledger).entries == before
    assert secure_fl.load_model(folder / "model", "cpu").network
    assert main(["audit", str(folder), "--no-leakage"]) == 0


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
        assert [each.get("wire") for each in entries(run_folder(site), "pinned")] == [None, 4]
        assert main(["audit", str(run_folder(site)), "--make-extract", str(extracts / site)]) == 0
    assert main(["audit", str(rig.out), "--no-leakage"]) == 0

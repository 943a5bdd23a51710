"""What `coordinate` and `join` stored in each release still opens. 0.1.0 had neither command."""

import socket
import tarfile

import pytest

import secure_fl
from secure_fl.config.load import load_config
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.policy_file import load_policy
from secure_fl.storage.site_state import read_site_state
from tests.federation.harness import Rig
from tests.releases.keep import outputs, run_folder
from tests.releases.test_releases import ARCHIVES, read


@pytest.fixture(params=[a for a in ARCHIVES if a.name != "0.1.0.tar.xz"], ids=lambda a: a.name)
def deployed(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "deployed" / "homes"))
    return tmp_path / "deployed"


def test_the_run_knows_the_hash_that_policies_list(deployed):
    state = read_site_state(run_folder(deployed, "site-a"))
    assert load_policy(deployed / "homes/site-a").configurations == state.hashes


def test_both_commands_know_that_the_run_has_finished(deployed):
    study, out, folder = (
        deployed / "study.yaml",
        deployed / "coordinator",
        run_folder(deployed, "site-a"),
    )
    summary = secure_fl.coordinate(study, out=out, listen="127.0.0.1:0", resume=True)
    assert summary.rounds_completed == 2
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert secure_fl.join(study, site="site-a", coordinator=url) == folder
    for party in (out, deployed / "homes/site-a"):
        assert secure_fl.status(party).run == folder.name


def test_journals_ledger_extracts_and_plan_pass_the_audit(deployed):
    options = {"plan": deployed / "plan", "leakage": False}
    extracts = deployed / "extracts"
    assert secure_fl.audit_run(deployed / "coordinator", extracts=extracts, **options).passed
    assert secure_fl.audit_run(run_folder(deployed, "site-a"), **options).passed


@pytest.mark.parametrize("name", ["model", "global"])
def test_the_models_give_the_same_outputs(deployed, name):
    results = outputs(run_folder(deployed, "site-a") / name, deployed.parent / "scan.png")
    assert results == pytest.approx(read(deployed / "outputs.json")[name], abs=1e-4)


def test_sites_go_on_from_their_identities_policies_ledger_and_checkpoints(deployed):
    before = read_ledger(deployed / "homes/site-a/ledger").entries
    config = load_config(deployed / "study.yaml", ["rounds=3", "sites.0.dp.epsilon=10"])
    for site in config.site_names:
        secure_fl.approve(config, site=site, loosen=True)
    summary = Rig(deployed / "coordinator", learners=None).coordinate(config)
    assert {site.rounds for site in summary.sites.values()} == {3}
    assert read_ledger(deployed / "homes/site-a/ledger").entries[: len(before)] == before
    assert 8 < summary.sites["site-a"].epsilon <= 10

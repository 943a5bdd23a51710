"""A hospital's whole home still opens: invitations, approvals and datasets came with 0.3.0."""

import tarfile

import pytest

import secure_fl
from tests.releases.keep import KEPT_OUTPUTS, outputs, run_folder
from tests.releases.keep_homes import SITES, first_patient
from tests.releases.test_releases import ARCHIVES, read

WITH_HOMES = [each for each in ARCHIVES if each.name not in ("0.1.0.tar.xz", "0.2.0.tar.xz")]


@pytest.fixture(params=WITH_HOMES, ids=lambda archive: archive.name)
def invited(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "invited" / "homes"))
    return tmp_path / "invited"


def test_each_site_knows_its_study_its_partners_and_its_dataset(invited):
    for site in SITES:
        (study,) = secure_fl.studies(site=site, fetch=False)
        assert (study.title, study.state, study.finished) == ("A stored study", "approved", True)
        assert (study.run, sorted(study.roster)) == (run_folder(invited, site), list(SITES))
        assert [each.name for each in secure_fl.datasets(site=site)] == ["organs"]


def test_the_coordinator_knows_its_enrolled_sites_and_that_the_run_has_finished(invited):
    options = {"out": invited / "coordinator", "listen": "127.0.0.1:0", "resume": True}
    assert secure_fl.coordinate(invited / "study.yaml", **options).rounds_completed == 2


def test_journals_and_ledgers_pass_the_audit(invited):
    for party in (invited / "coordinator", *(invited / "homes" / site for site in SITES)):
        assert secure_fl.audit_run(party, leakage=False).passed


@pytest.mark.parametrize("name", ["model", "in-house"])
def test_the_models_give_the_same_outputs(invited, name):
    results = outputs(run_folder(invited, "north") / name, invited.parent / "scan.png")
    assert results[:KEPT_OUTPUTS] == pytest.approx(read(invited / "outputs.json")[name], abs=1e-4)


def test_a_patient_stays_withdrawn(invited):
    run = run_folder(invited, "north")
    found = secure_fl.withdraw(first_patient(run), site="north", dry_run=True)
    assert found.withdrawn
    assert [(each.folder, each.side) for each in found.runs] == [(run, "test")]

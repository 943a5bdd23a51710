import json
from pathlib import Path

import pytest

from secure_fl.audit.extract import read_extract, write_extract
from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.crypto.identity import Identity
from secure_fl.federation.host import Host
from secure_fl.site.opening import Sites
from secure_fl.storage.home import load_identity
from tests.audit.kit import PATIENT, audit, command, verified
from tests.federation.harness import LocalJob, QuickLearner, Rig, make_homes, write_images
from tests.studies import tiny_study

SITES = ("site-a", "site-b", "site-c")


def extract(real, site, *options, run="first"):
    path = real.first / "extracts" / f"{site}.json"
    assert command("audit", real.at(site, run), "--make-extract", path, *options) == 0
    return path


def test_aggregators_folder_alone_takes_no_promise_for_a_fact(real):
    result = audit(real.first)
    assert (result.exit, list(result.found("warning"))) == (0, ["shared_cluster", "unseen_sites"])
    assert {site["dp"] for site in result["sites"].values()} == {"unverified"}
    assert (result.outcomes["epsilon"], result.rows["Epsilon"]["actual"]) == (
        "not_checked",
        "not shown",
    )
    assert result["what_left"][0].startswith("At least")
    assert "privacy limits what it reveals" not in result.page().text


def test_extracts_complete_the_audit_site_by_site(real):
    extract(real, "site-a")
    assert "site-b and site-c" in verified(real.first).found("warning")["unseen_sites"]
    extract(real, "site-b")
    elsewhere = extract(real, "site-c").rename(real.second / "c.json")
    result = audit(real.first, "--extracts", elsewhere)
    assert (result.exit, result.outcomes["messages"]) == (0, "held")
    assert list(result.found("warning")) == ["shared_cluster", "unpinned_policy"]
    assert "No training or test score was shared." in result["what_left"]
    for name in SITES:
        own = verified(real.at(name))["sites"][name]
        assert result["sites"][name]["spending"] == own["spending"]


def test_leakage_is_in_an_extract_only_on_request(real):
    assert audit(real.at("site-a"), leakage=True)["sites"]["site-a"]["leakage"]
    extract(real, "site-a")
    extract(real, "site-b", "--with-leakage")
    sites = audit(real.first)["sites"]
    assert [bool(sites[name]["leakage"]) for name in SITES] == [False, True, False]


def test_nothing_written_names_a_patient_or_a_path(real, tmp_path, capsys):
    files = [extract(real, "site-a", "--with-leakage")]
    for folder in (real.first, real.at("site-a")):
        audit(folder, leakage=True)
        files += [folder / n for n in ("audit.html", "audit.json", "report.html", "decisions.svg")]
    assert PATIENT in (real.at("site-a") / "evaluation.json").read_text()
    assert PATIENT not in "".join(capsys.readouterr())
    for path in files:
        for secret in (PATIENT, str(tmp_path.parent), "PRIVATE KEY"):
            assert secret not in path.read_text("utf-8"), path


@pytest.mark.parametrize("content", [lambda text: text.replace("4.0", "0.4"), lambda text: "[]"])
def test_edited_extract_fails_the_audit(real, content):
    path = extract(real, "site-a")
    path.write_text(content(path.read_text()))
    result = audit(real.first)
    assert result.exit == 1
    assert "site-a.json" in result.found("failure")["journals"]


def test_extract_signed_by_someone_else_fails_the_audit(real):
    path, forger = extract(real, "site-a"), Identity.generate()
    write_extract(path, read_extract(path).model_copy(update={"key": str(forger.public)}), forger)
    assert "different keys" in verified(real.first).found("failure")["journals"]


def test_site_cannot_leave_its_ledger_out_of_its_extract(real):
    path, identity = extract(real, "site-a"), load_identity(real.at("site-a").parents[1])
    write_extract(path, read_extract(path).model_copy(update={"ledger": None}), identity)
    assert list(audit(real.first).found("failure")) == ["ledgers"]


def test_signed_nonsense_in_an_extract_does_not_end_the_audit(real):
    path, identity = extract(real, "site-a"), load_identity(real.at("site-a").parents[1])
    honest = read_extract(path)
    found = {key: {"verdict": "leakage_found"} for key in ("own", "peers_saw", "control")}
    leakage = found | dict.fromkeys(("version", "members", "non_members", "reference_patients"), 1)
    write_extract(path, honest.model_copy(update={"leakage": leakage}), identity)
    assert "cannot read" in verified(real.first)["sites"]["site-a"]["leakage_not_measured"]
    last = honest.ledger.entries[-1]
    release = last.release.model_copy(update={"noise_multiplier": 1e-200})
    entries = (*honest.ledger.entries, last.model_copy(update={"release": release}))
    ledger = honest.ledger.model_copy(update={"entries": entries})
    write_extract(path, honest.model_copy(update={"ledger": ledger}), identity)
    assert "noise_multiplier" in verified(real.first).found("failure")["journals"]


def test_extract_of_another_run_fails_and_lends_no_figure(real):
    extract(real, "site-a", run="second")
    result = audit(real.first)
    assert "it is of run" in result.found("failure")["journals"]
    assert result["sites"]["site-a"]["spending"] is None


def test_two_extracts_of_one_site_are_bad_input(real, capsys):
    path = extract(real, "site-a")
    path.with_name("copy.json").write_text(json.dumps(json.loads(path.read_text())))
    assert command("audit", real.first) == 2
    assert "two records of site-a" in capsys.readouterr().err


def test_no_extract_is_made_of_a_damaged_journal(real, tmp_path):
    journal = real.at("site-a") / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-400])
    assert command("audit", real.at("site-a"), "--make-extract", tmp_path / "a.json") == 1
    assert not (tmp_path / "a.json").exists()


class Joined(Rig):
    """Parties that journal as they do under `coordinate` and `join`, without the network."""

    def engine(self, simulated=False):
        engine = super().engine(simulated)
        sites = Sites(lambda _: LocalJob(QuickLearner), deployment="join")
        engine._host = Host(sites, aggregator_in(self.out, "coordinate"))
        return engine


@pytest.fixture
def joined(tmp_path, monkeypatch):
    """A study under `join`, with extracts. The data of site-a names no patient."""
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))
    manifest = Path(write_images(tmp_path / "scans", [f"{PATIENT}-{n}" for n in range(8)]))
    rows = (row.rpartition(",")[0] for row in manifest.read_text().splitlines())
    manifest.write_text("\n".join(rows))
    config, out = tiny_study(rounds=1, at={0: {"data": str(manifest)}}), tmp_path / "out"
    make_homes(config)
    Joined(out).run(config)
    for site in SITES:
        path = out / "extracts" / f"{site}.json"
        assert command("audit", tmp_path / "homes" / site, "--make-extract", path) == 0
    return out


def test_audit_under_join_says_what_a_proxy_sees_and_warns_of_no_cluster(joined):
    result = audit(joined)
    assert (result.exit, result["mode"], result.outcomes["messages"]) == (0, "join", "held")
    assert not {"shared_cluster", "unpinned_policy"} & result.found("warning").keys()
    assert "a proxy that inspects TLS" in result.page().text
    assert "cluster" not in result.page().text


def test_data_warning_reaches_the_audit_and_names_no_patient(joined):
    warning = audit(joined).found("warning")["data_no_patient_ids"]
    assert warning.startswith("At site-a: The data does not name every image's patient")
    for name in ("audit.html", "audit.json", "extracts/site-a.json"):
        assert PATIENT not in (joined / name).read_text("utf-8")

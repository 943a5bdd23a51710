import json
import shutil
from contextlib import closing

import pytest

from secure_fl.privacy.ledger import Ledger
from tests.audit.kit import audit, rewrite, verified

SPOILS = {
    "edited": lambda lines: [*lines[:9], lines[9].replace(b'"time":"2', b'"time":"1'), *lines[10:]],
    "cut": lambda lines: lines[:-1],
    "emptied": lambda lines: [],
    "reordered": lambda lines: [*lines[:8], lines[9], lines[8], *lines[10:]],
    "thinned": lambda lines: [*lines[:8], *lines[9:]],
    "lengthened": lambda lines: [*lines, lines[-1]],
    "garbled": lambda lines: [b"\xff\x00[\n"],
}


def spoil(folder, how):
    path = folder / "journal.jsonl"
    if how in SPOILS:
        path.write_bytes(b"".join(SPOILS[how](path.read_bytes().splitlines(keepends=True))))
    else:
        for each in folder.glob(how):
            each.unlink()


@pytest.mark.parametrize("how", [*SPOILS, "journal.jsonl", "journal.head", "journal.*"])
def test_spoiled_or_missing_journal_fails_the_audit(private, how):
    site = private / "sites" / "site-b"
    spoil(site, how)
    for result in (verified(private), own := audit(site)):
        assert (result.exit, result["verdict"]) == (1, "failed")
        assert "site-b" in result.found("failure")["journals"]
        assert result["sites"]["site-b"]["spending"] is None
        assert str(private) not in json.dumps(result.json)
    assert "Do not sign" in own.page().text
    assert "Sign-off" not in own.page().text
    assert "fails verification" in own.page("report.html").text
    spoil(private / "aggregator", how)
    assert "the aggregator" in verified(private).found("failure")["journals"]


def test_audit_without_any_usable_record_claims_no_protection(private):
    site = private / "sites" / "site-b"
    spoil(site, "garbled")
    learnt = verified(site)["who_could_learn"]
    assert "usable records show no" in learnt["Another site"]
    assert "cannot show that" in learnt["Anyone with a sum or a trained model"]


def test_lost_head_is_a_failure_even_when_the_sites_home_is_named(real):
    shutil.rmtree(real.at("site-a", "second"))
    spoil(real.at("site-a"), "journal.head")
    assert audit(real.at("site-a").parents[1]).exit == 1


@pytest.mark.parametrize("party", ["sites/site-b", "aggregator"])
def test_missing_folder_fails_the_audit(private, party):
    shutil.rmtree(private / party)
    assert list(verified(private).found("failure")) == ["journals"]


def test_another_sites_journal_does_not_stand_in(private):
    for name in ("journal.jsonl", "journal.head"):
        shutil.copy(private / "sites" / "site-a" / name, private / "sites" / "site-b")
    result = verified(private)
    assert "another party's" in result.found("failure")["journals"]
    assert result["sites"]["site-b"]["source"] == "aggregator"


def dropping(event, **values):
    return lambda e, fields: "drop" if e == event and values.items() <= fields.items() else None


def setting(event, **values):
    return lambda e, fields: fields.update(values) if e == event else None


def restricting(**terms):
    return lambda event, fields: fields["policy"].update(terms) if event == "pinned" else None


def promising(epsilon):
    def change(event, fields):
        if event == "pinned":
            fields["config"]["dp"]["epsilon"] = epsilon

    return change


def renaming(event, fields):
    if event == "sent" and fields["type"] == "reply":
        fields["type"] = "image"


@pytest.mark.parametrize(
    ("party", "change", "check"),
    [
        ("sites/site-a", dropping("sent", type="upload", round=2), "messages"),
        ("sites/site-a", dropping("finished"), "journals"),
        ("sites/site-a", dropping("dp"), "ledgers"),
        ("sites/site-a", setting("merged", accepted={"0": False}), "decisions"),
        ("sites/site-a", setting("merged", accepted="all"), "journals"),
        ("sites/site-a", setting("epoch", dealer="site-b"), "terms"),
        ("sites/site-a", setting("dp", epsilon=0.1), "epsilon"),
        ("sites/site-a", setting("dp", epsilon=100.0), "epsilon"),
        ("sites/site-a", promising(0.5), "epsilon"),
        ("sites/site-a", restricting(epsilon_cap=0.5), "epsilon"),
        ("sites/site-a", restricting(share_metrics=False), "policy"),
        ("sites/site-a", restricting(configurations=["0" * 64]), "policy"),
        ("sites/site-a", restricting(smallest_cohort=4), "policy"),
        ("sites/site-a", renaming, "kinds"),
        ("aggregator", dropping("received", type="upload", sender="site-b"), "sums"),
        ("aggregator", dropping("sent", type="sum", round=1), "messages"),
    ],
)
def test_journal_that_its_owner_signed_anew_is_caught_by_the_other_records(
    private, party, change, check
):
    rewrite(private / party, change)
    result = verified(private)
    assert (result.exit, result.outcomes[check]) == (1, "failed")


def test_signing_anew_changes_nothing_by_itself(private):
    rewrite(private / "sites" / "site-a", lambda event, fields: None)
    assert verified(private)["verdict"] == "passed"


@pytest.mark.parametrize("with_marks", [False, True])
@pytest.mark.parametrize("how", ["cut", "lost"])
def test_cut_or_lost_ledger_fails_the_audit(private, how, with_marks):
    home = private / "sites" / "site-a"
    path = home / "ledger" / "ledger.json"
    ledger = json.loads(path.read_text())
    path.write_text(json.dumps(ledger | {"entries": ledger["entries"][:-1]}))
    if how == "lost":
        path.unlink()
    for mark in list(home.rglob("ledger.mark")) if with_marks else ():
        mark.unlink()
    result = verified(home)
    assert (result.exit, list(result.found("failure"))) == (1, ["ledgers"])
    assert result["sites"]["site-a"]["dp"] == "unverified"


def test_round_without_a_charge_fails_the_audit(private):
    def change(event, fields):
        if event == "merged" and fields["round"] == 3:
            fields["round"] = 4

    home = private / "sites" / "site-a"
    rewrite(home, change)
    assert "round 4 with no charge" in verified(home).found("failure")["ledgers"]


def test_round_that_was_charged_twice_fails_the_audit(private):
    home = private / "sites" / "site-a"
    with closing(Ledger(home / "ledger", "site-a", home / "ledger.mark")) as ledger:
        entry = ledger.record.entries[1]
        ledger.charge(entry.run, entry.round, entry.delta, entry.release)
    assert "more than once for round 2" in verified(home).found("failure")["charges"]

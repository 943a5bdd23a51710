"""A vote is a second sum in its round, over all sites, and is not taken for an update."""

import shutil

import pytest

from tests.audit.kit import rewrite, verified
from tests.federation.harness import Rig, entries
from tests.studies import tiny_study


@pytest.fixture(scope="module")
def _voted(tmp_path_factory):
    out = tmp_path_factory.mktemp("voted")
    Rig(out).simulate(tiny_study(6, merge="fca_binary", fca={"warmup_rounds": 1}))
    return out


@pytest.fixture
def voted(_voted, tmp_path):
    return shutil.copytree(_voted, tmp_path / "voted")


def as_release_two(event, fields):
    if event == "pinned":
        fields["wire"] = 3
    if fields.pop("slot", 0) and fields["type"] in ("upload", "sum"):
        fields["type"] = {"upload": "vote", "sum": "vote_sum"}[fields["type"]]


@pytest.mark.parametrize("earlier", [False, True])
def test_vote_is_counted_apart_from_the_updates(voted, earlier):
    uploads = [m for m in entries(voted / "sites" / "site-a", "sent") if m["type"] == "upload"]
    for party in (voted / "aggregator", *voted.glob("sites/*")) if earlier else ():
        rewrite(party, as_release_two)
    result = verified(voted)
    assert not result.found("failure")
    assert [len(each["sites"]) for each in result["exposures"]] == [3, 3]
    for slot, kind in enumerate(["upload", "vote"]):
        size = sum(message["size"] for message in uploads if message["slot"] == slot)
        assert result["sites"]["site-a"]["sent"][kind]["bytes"] == size > 0
    assert ("X25519 alone" in " ".join(result["limits"])) == earlier


def test_sum_of_votes_without_one_sites_vote_fails_the_audit(voted):
    def change(event, fields):
        vote = event == "received" and fields["type"] == "upload" and fields["slot"]
        return "drop" if vote and fields["sender"] == "site-b" else None

    rewrite(voted / "aggregator", change)
    assert "without site-b" in verified(voted).found("failure")["sums"]


@pytest.mark.parametrize("forged", [{"type": "mask"}, {"type": "upload", "slot": 9}])
def test_message_that_todays_protocol_lacks_fails_the_audit(voted, forged):
    site = voted / "sites" / "site-a"
    rewrite(site, lambda _, fields: fields.get("type") == "decision" and fields.update(forged))
    assert "kinds" in verified(site).found("failure")

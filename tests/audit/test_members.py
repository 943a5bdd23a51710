"""Audits of studies that go on while a site is absent."""

import shutil

import pytest

from tests.audit.kit import audit, rewrite, verified
from tests.federation.harness import Rig
from tests.studies import tiny_study


@pytest.fixture(scope="module")
def _absent(tmp_path_factory):
    """Four sites, of which the last is away in rounds 2 and 3."""
    out, now = tmp_path_factory.mktemp("absent"), [0]

    def meddle(exchange):
        now[0] = max(now[0], exchange.round)
        back = now[0] > 3 or (now[0] == 3 and any(e.at("merge", 3) for e in rig.exchanges))
        return "away" if exchange.party == "site-d" and now[0] >= 2 and not back else None

    rig = Rig(out, meddle)
    rig.simulate(tiny_study(4, rounds=5, absence="continue"))
    return out


@pytest.fixture
def absent(_absent, tmp_path):
    return shutil.copytree(_absent, tmp_path / "absent")


@pytest.mark.parametrize("party", ["", "aggregator", "sites/site-a"])
def test_each_change_of_members_is_stated_with_its_price(absent, party):
    result = audit(absent / party)
    warning = result.found("warning")["members_changed"]
    assert (result.exit, result.outcomes["members"]) == (0, "held")
    assert "2 times: from round 2 without site-d; from round 4 with site-d again" in warning
    assert "reveal part of what sets it apart" in warning
    assert "2 member changes" in result.rows["Incidents"]["actual"]
    assert sorted(each["colluders"] for each in result["exposures"]) == [2, 3]


def test_absent_site_is_told_what_its_own_records_cannot_show(absent):
    assert "rounds 2 and 3" in verified(absent / "sites" / "site-d").found("warning")["was_absent"]


@pytest.mark.parametrize("terms", [{"allow_absence": False}, {"member_changes": 1}])
def test_change_that_a_policy_did_not_allow_fails_the_audit(absent, terms):
    site = absent / "sites" / "site-a"
    rewrite(site, lambda event, fields: event == "pinned" and fields["policy"].update(terms))
    assert list(verified(site).found("failure")) == ["policy"]


def test_update_that_was_sent_for_two_sets_of_members_fails_the_audit(absent):
    def change(event, fields):
        if event == "sent" and fields["type"] == "upload" and fields["round"] == 2:
            fields["round"] = 1

    site = absent / "sites" / "site-a"
    rewrite(site, change)
    assert "two sets of members in round 1" in verified(site).found("failure")["members"]

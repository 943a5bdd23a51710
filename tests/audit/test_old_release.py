"""Runs that release 0.1.0 made, and whose audits it passed.

The archive holds their journals and ledgers, on generated images:

unclipped     `dp.clip_norm: 1e-32`
dropped       four sites; the driver died after round 2's sum was opened, and site-d was dropped
ledger-lost   a home whose ledger and mark were deleted between two runs of epsilon 8
"""

import tarfile
from pathlib import Path

import pytest

from tests.audit.kit import audit, command, verified

HERE = Path(__file__).parent


@pytest.fixture
def flawed(tmp_path):
    with tarfile.open(HERE / "flawed-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_sound_run_passes_with_a_warning_of_what_its_release_lacked(tmp_path):
    with tarfile.open(HERE.parent / "releases" / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    result = verified(tmp_path / "run")
    assert (result.exit, list(result.found("warning"))) == (0, ["old_release"])
    assert "0.1.0 made this run" in result.found("warning")["old_release"]
    assert result.outcomes["charges"] == "not_checked"


@pytest.mark.parametrize("party", ["", "sites/site-a", "aggregator"])
def test_settings_that_voided_dp_fail_the_audit_and_no_epsilon_is_claimed(flawed, party):
    result = audit(flawed / "unclipped" / party)
    assert (result.exit, list(result.found("failure"))) == (1, ["settings"])
    assert "did not hold at site-a" in result.found("failure")["settings"]
    assert "dp.clip_norm" in result.found("warning")["beyond_limits"]
    assert (result["sites"]["site-a"]["dp"], result.rows["Epsilon"]["differs"]) == ("void", True)
    assert "Possibly training images" in result.page().text
    assert "did not hold" in result.page("report.html").text
    assert "privacy limits what it reveals" not in result.page().text


@pytest.mark.parametrize("party", ["", "sites/site-a", "aggregator"])
def test_round_that_was_summed_with_and_without_a_site_fails_the_audit(flawed, party):
    result = verified(flawed / "dropped" / party)
    assert list(result.found("failure")) == ["members"]
    assert "Round 2 was summed both with and without site-d" in result.found("failure")["members"]
    assert "round 2" in result.found("warning")["repeated_sum"]


def test_round_that_was_charged_twice_is_stated_as_lost_budget(flawed):
    result = verified(flawed / "dropped" / "sites" / "site-a")
    spending = result["sites"]["site-a"]["spending"]
    assert spending["lost_rounds"] == [2]
    assert 0.5 < spending["lost_epsilon"] < spending["epsilon"] / 2
    assert "round 2" in result.found("warning")["lost_budget"]


def test_second_budget_spent_after_a_lost_ledger_fails_the_run_and_the_home(flawed):
    home = flawed / "ledger-lost"
    first, second = sorted((home / "runs").iterdir())
    for folder in (second, home):
        result = audit(folder)
        assert result.exit == 1
        assert f"lacks the charges of run {first.name}" in result.found("failure")["ledgers"]
        assert "privacy limits what it reveals" not in result.page().text
    assert command("audit", second, "--make-extract", flawed / "extract.json") == 1

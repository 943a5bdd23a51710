"""A real site's audit of itself: all its runs, its policy, and the jobs that it refused."""

import shutil

import pytest

from secure_fl.errors import InputError
from tests.audit.kit import DP, audit, command, verified
from tests.federation.harness import Rig, make_homes, run_folder
from tests.studies import tiny_study


@pytest.fixture(autouse=True)
def homes(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "new"))
    return tmp_path / "new"


def test_audit_of_a_home_covers_all_its_runs(real):
    first, second = real.at("site-a"), real.at("site-a", "second")
    result = audit(first.parents[1])
    (earlier,) = result["home"]["earlier_runs"]
    spending = result["sites"]["site-a"]["spending"]
    assert (result.exit, earlier["run"], result["study"]["run"]) == (0, first.name, second.name)
    assert earlier["epsilon"] == spending["epsilon"] < spending["ledger_epsilon"] <= spending["cap"]
    used = f"{spending['ledger_epsilon'] / spending['cap']:.0%} of the lifetime cap is spent"
    for words in ("All 2 runs of site-a", "in 1 earlier run", first.name, used):
        assert words in result.page().text
    assert (first / "audit.html").exists()

    (first / "journal.head").unlink()
    assert f"In run {first.name}" in audit(first.parents[1]).found("failure")["journals"]
    shutil.rmtree(first)
    assert first.name in audit(first.parents[1]).found("warning")["missing_runs"]


def test_epsilon_is_not_said_to_cover_a_run_without_dp(tmp_path, homes):
    make_homes(tiny_study())
    Rig(tmp_path / "bare").run(tiny_study(rounds=1))
    Rig(tmp_path / "private").run(tiny_study(rounds=1, dp=DP))
    latest = verified(run_folder("site-a"))
    assert "Nothing limits what 1 other run" in str(latest["who_could_learn"])
    assert "no_dp" not in latest.found("warning")
    assert audit(homes / "site-a").found("warning")["no_dp"].startswith("In run")


def test_shared_cluster_and_unpinned_policy_are_warned_of(real, tmp_path):
    for folder in (real.first, real.at("site-a")):
        assert "can read every site's images" in verified(folder).found("warning")["shared_cluster"]
    warning = verified(real.at("site-a")).found("warning")["unpinned_policy"]
    assert "site-a pinned no configuration" in warning
    config = tiny_study(rounds=1)
    make_homes(config, configurations=[config.digest().hex()])
    Rig(tmp_path / "pinned").run(config)
    assert "unpinned_policy" not in verified(run_folder("site-a")).found("warning")


def test_refused_jobs_are_shown_though_no_run_has_begun(tmp_path, homes):
    make_homes(tiny_study(), require_dp=True)
    probes = [{"dp": DP, "at": {0: {"part": f"{n}/8"}}} for n in (1, 2, 3)]
    for number, settings in enumerate([{}, *probes]):
        with pytest.raises(InputError):
            Rig(tmp_path / str(number)).run(tiny_study(**settings))
    result = audit(homes / "site-a")
    refused = {each["code"]: each["jobs"] for each in result["home"]["refused"]}
    assert (result.exit, refused) == (0, {"policy_require_dp": 1, "data": 3})
    assert "may have been probing" in result.found("warning")["refused_jobs"]
    assert "refuses the study: it requires dp" in result.page().text

    journal = homes / "site-a" / "refusals" / "journal.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:1]))
    assert "refused jobs" in audit(homes / "site-a").found("failure")["journals"]


def test_refused_jobs_show_beside_a_run_and_stay_out_of_its_extract(real, tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(real.at("site-a").parents[2]))
    with pytest.raises(InputError):
        Rig(tmp_path / "third").run(tiny_study(dp=DP | {"epsilon": 5}))
    assert "policy_budget" in verified(real.at("site-a")).found("warning")["refused_jobs"]
    assert command("audit", real.at("site-a"), "--make-extract", tmp_path / "a.json") == 0
    assert "policy_budget" not in (tmp_path / "a.json").read_text()

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import secure_fl
from secure_fl.audit.words import at_most
from secure_fl.errors import RunError
from secure_fl.privacy.ledger import read_ledger
from secure_fl.simulation.simulate import simulate
from secure_fl.site.finish import finish_run
from secure_fl.storage.summary import read_summary
from tests.audit.kit import DP, PATIENT, audit, command, plan, private_study, verified
from tests.federation.harness import DriverKilled, QuickLearner, Rig, once
from tests.privacy.sites import independent_epsilon
from tests.studies import tiny_study


def test_undisturbed_simulation_passes_and_went_as_planned(private, capsys):
    planned = plan(private_study(), private)
    result = audit(private)
    assert (result.exit, result["verdict"], result["findings"]) == (0, "passed", [])
    assert [name for name, outcome in result.outcomes.items() if outcome != "held"] == ["canary"]
    assert result["study"]["plan"] == result["study"]["configuration"] == planned["configuration"]
    assert not any(row["differs"] for row in result.rows.values())
    for name, site in read_summary(private).sites.items():
        assert result["sites"][name]["bytes_sent"] == site.bytes_sent
    assert "are synthetic" in capsys.readouterr().out
    for words in ("Synthetic data", "no claim of compliance", "one trust domain", "Sign-off"):
        assert words in result.page().text


def test_epsilon_is_recomputed_from_the_ledger_and_rises_by_round(private):
    result = audit(private)
    for name, budget in (("site-a", 1), ("site-f", 3)):
        spending = result["sites"][name]["spending"]
        releases = read_ledger(private / "sites" / name / "ledger").releases()
        assert spending["epsilon"] == pytest.approx(independent_epsilon(releases, 1e-5), abs=0.02)
        numbers, values = zip(*spending["by_round"], strict=True)
        assert numbers == (1, 2, 3)
        assert 0 < values[0] < values[1] < values[2] == spending["epsilon"] <= budget
        assert f"budget {budget}" in result.page().text


def test_a_bound_is_never_rounded_down():
    assert [at_most(value) for value in (2.991, 0.07, 8, 0)] == ["3.00", "0.07", "8.00", "0.00"]


def test_auditing_again_gives_the_same_result_and_changes_no_record(private):
    def contents():
        return {path: path.read_bytes() for path in private.rglob("*") if path.is_file()}

    records = contents()
    assert command("audit", private, "--no-leakage", "--out", private.parent / "elsewhere") == 0
    assert contents() == records
    first, second = audit(private).json, audit(private).json
    assert first | {"made": None} == second | {"made": None}


def test_one_party_of_a_simulation_can_be_audited_alone(private):
    site, hub = audit(private / "sites" / "site-b"), audit(private / "aggregator")
    assert (site["scope"], list(site["sites"]), site.exit) == ("site", ["site-b"], 0)
    assert (site.outcomes["epsilon"], site.outcomes["messages"]) == ("held", "not_checked")
    assert "No other party's records" in site.page().text
    assert (hub["scope"], hub.exit) == ("aggregator", 0)
    assert site["synthetic"] == ["site-b"]
    assert len(hub["synthetic"]) == 6


def test_run_that_departs_from_its_plan_is_shown_beside_that_plan(private, tmp_path):
    plan(private_study(rounds=2, dp=DP | {"epsilon": 0.5}), tmp_path / "plan")
    result = audit(private, "--plan", tmp_path / "plan")
    assert "differs in rounds and dp" in result.found("warning")["plan"]
    assert (result.rows["Rounds"]["planned"], result.rows["Rounds"]["actual"]) == ("2", "3")
    assert result.rows["Epsilon"]["planned"] == "at most 0.5 to 3"
    assert [what for what, row in result.rows.items() if not row["differs"]] == [
        "Sites",
        "Incidents",
    ]


def test_every_incident_is_reported(rough):
    result = audit(rough)
    warnings = result.found("warning")
    assert set(warnings) == {
        "no_dp",
        "weak_hiding",
        "held_back",
        "amendment",
        "failed_tag",
        "rollback",
        "skipped",
    }
    assert "after round 2: site-c left" in warnings["amendment"]
    assert "at site-a in round 1" in warnings["failed_tag"]
    assert "at site-b in round 4" in warnings["rollback"]
    assert "no sum in round 2" in warnings["skipped"]
    assert list(result.found("failure")) == ["messages"]
    assert "altered on the way" in result.found("failure")["messages"]
    assert [len(cohort["sites"]) for cohort in result["cohorts"]] == [4, 3, 3]
    assert result["cohorts"][0]["accepted"]["1"]["site-a"] is False
    assert all(each["text"].split("`")[0] in result.page().text for each in result["findings"])


@pytest.mark.parametrize(
    ("fate", "step", "party", "slot"),
    [
        ("kills_driver", "contribute", "site-b", 0),
        ("kills_driver", "merge", "site-b", 0),
        ("dies_after", "contribute", "site-a", 0),
        ("dies_after", "merge", "site-c", 0),
        ("dies_after", "add", None, 0),
        ("dies_before", "decisions", None, 0),
        ("dies_after", "contribute", "site-b", 1),
        ("dies_after", "merge", "site-b", 1),
    ],
)
def test_honest_crash_never_fails_an_audit(tmp_path, fate, step, party, slot):
    config = tiny_study(rounds=3, dp=DP, merge="fca_binary", fca={"warmup_rounds": 2})
    meddle = once(fate, step, 2, party, slot=slot)
    try:
        Rig(tmp_path, meddle).simulate(config)
    except DriverKilled:
        assert "before the run does" in verified(tmp_path).found("warning")["unfinished"]
        assert not verified(tmp_path).found("failure")
        Rig(tmp_path).simulate(config, resume=True)
    result = verified(tmp_path)
    assert meddle.struck()
    assert not result.found("failure")
    assert "unfinished" not in result.found("warning")


def test_run_that_an_operator_ended_is_said_to_have_ended_early(tmp_path):
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "position", 2), None).simulate(tiny_study(dp=DP))
    for _ in range(2):
        finish_run(tmp_path / "sites" / "site-a")
    site, study = audit(tmp_path / "sites" / "site-a"), verified(tmp_path)
    assert (site.exit, study.exit, site.rows["Rounds"]["actual"]) == (0, 0, "1")
    assert list(site.found("warning")) == ["ended_early"]
    assert "At site-a: " in study.found("warning")["ended_early"]
    assert [event["kind"] for event in site["events"]].count("ended") == 1


def test_round_that_is_sent_again_after_a_crash_is_no_cause_for_warning(tmp_path):
    meddle = once("dies_after", "merge", 2, "site-c")
    Rig(tmp_path, meddle).simulate(tiny_study(dp=DP))
    assert meddle.struck()
    assert verified(tmp_path)["findings"] == []


def test_budget_lost_to_a_failed_round_is_stated(tmp_path):
    class Failing(QuickLearner):
        def train(self, round_):
            trained = super().train(round_)
            if round_ == 2 and failures:
                raise failures.pop()
            return trained

    failures, config = [MemoryError()], tiny_study(rounds=3, dp=DP | {"method": "separate"})
    with pytest.raises(RunError):
        Rig(tmp_path, learners=Failing).simulate(config)
    Rig(tmp_path).simulate(config, resume=True)
    result = audit(tmp_path)
    spending, spared = (result["sites"][name]["spending"] for name in ("site-a", "site-b"))
    releases = read_ledger(tmp_path / "sites" / "site-a" / "ledger").releases()
    lost = independent_epsilon(releases, 1e-5) - independent_epsilon(releases[1:], 1e-5)
    assert (spending["lost_rounds"], spared["lost_rounds"]) == ([2], [])
    assert spending["lost_epsilon"] == pytest.approx(lost, abs=0.02)
    assert f"at site-a: epsilon {spending['lost_epsilon']:.2f}" in result.page().text
    assert (result.exit, result.outcomes["charges"]) == (0, "held")


def test_site_that_only_tests_is_not_said_to_lack_dp(tmp_path):
    config = tiny_study(4, rounds=1, dp=DP, at={3: {"role": "test_only"}})
    Rig(tmp_path).simulate(config)
    plan(config, tmp_path)
    result = audit(tmp_path)
    assert (result["findings"], result["sites"]["site-d"]["dp"]) == ([], "not_needed")
    assert "site-d will only test" in result.page("plan.html").text
    for name in ("plan.html", "audit.html"):
        assert "no differential privacy" not in result.page(name).text.lower()


def test_weak_settings_are_warned_of_after_the_run_too(tmp_path):
    dp = {"epsilon": 500, "steps": 1, "each_image_is_a_patient": True}
    config = tiny_study(2, rounds=1, cohort_size=2, allow_peer_visibility=True, at={0: {"dp": dp}})
    Rig(tmp_path).simulate(config)
    warnings = verified(tmp_path).found("warning")
    assert set(warnings) == {
        "peer_visibility",
        "no_dp",
        "large_epsilon",
        "each_image_is_a_patient",
        "weak_hiding",
    }
    assert "site-b" in warnings["no_dp"]
    assert "site-a" not in warnings["no_dp"]


def test_sites_that_train_alone_are_said_to_send_no_update(tmp_path):
    Rig(tmp_path).simulate(tiny_study(rounds=1, merge="none"))
    result = verified(tmp_path)
    assert (result.exit, result["exposures"], result["cohorts"]) == (0, [], [])
    assert "encrypted updates" not in " ".join(result["what_left"])


def memorisable(folder):
    """Noise, with masks that only memory can predict."""
    folder.mkdir()
    rng, rows = np.random.default_rng(0), ["image,label,patient,split"]
    for n, split in enumerate(["train"] * 16 + ["val"] * 4 + ["test"] * 20):
        Image.fromarray(rng.integers(0, 256, (8, 8), dtype=np.uint8)).save(folder / f"{n}.png")
        Image.fromarray(rng.integers(0, 2, (8, 8), dtype=np.uint8)).save(folder / f"{n}-mask.png")
        rows.append(f"{n}.png,{n}-mask.png,{PATIENT}-{n},{split}")
    (folder / "manifest.csv").write_text("\n".join(rows))
    return str(folder / "manifest.csv")


def test_overfitted_run_without_dp_is_flagged(tmp_path, monkeypatch):
    still = {"rotation": 0, "zoom": 0, "translation": 0, "intensity": 0, "views": 1}
    config = tiny_study(
        2,
        image_size=[8, 8],
        rounds=3,
        training={"steps": 30, "batch_size": 16, "learning_rate": 0.01, "augmentation": still},
        cohort_size=1,
        allow_peer_visibility=True,
        at={0: {"data": memorisable(tmp_path / "scans")}},
    )
    simulate(config, tmp_path / "run")
    result = audit(tmp_path / "run", leakage=True)
    overfitted, small = (result["sites"][name]["leakage"] for name in config.site_names)
    assert overfitted["own"]["verdict"] == overfitted["peers_saw"]["verdict"] == "leakage_found"
    assert small["own"]["verdict"] == "too_few_patients"
    assert result["findings"][0]["code"] == "leakage"
    assert "leakage was found at 1 site; there were too few patients to tell" in result["attack"]
    for words in ("ROC curves", "at 10%", "The images of site-b are computer-generated"):
        assert words in result.page().text
    shutil.rmtree(tmp_path / "scans")
    assert audit(tmp_path / "run")["sites"]["site-a"]["leakage"] == overfitted


def test_leakage_that_cannot_be_measured_is_said_so_without_naming_a_file(real):
    folder = real.at("site-a")
    state = folder / "site.json"
    state.write_text(state.read_text().replace("manifest.csv", "gone.csv"))
    result = audit(folder, leakage=True)
    assert result.exit == 0
    assert "data cannot be read" in result["sites"]["site-a"]["leakage_not_measured"]
    assert "not measured" in result["attack"]
    assert PATIENT not in json.dumps(result.json)


def test_canary_bound_stands_beside_the_claim_and_is_kept(private):
    folder = private / "sites" / "site-a"
    first = audit(folder, "--canary")
    (canary,) = first["canaries"]
    assert canary["result"]["claimed_epsilon"] == pytest.approx(1, abs=0.02)
    assert first.outcomes["canary"] != "not_checked"
    assert "Lower bound" in first.page().text
    assert audit(folder)["canaries"] == [canary]


def test_secretly_removed_noise_fails_the_audit(private, monkeypatch):
    monkeypatch.setattr("secure_fl.federation.noise.integer_noise", lambda *_: 0)
    result = audit(private / "sites" / "site-a", "--canary")
    assert result.exit == 1
    assert result["canaries"][0]["result"]["lower_bound"] > 1
    assert "contradicted" in result.found("failure")["canary"]
    assert "privacy limits what it reveals" not in result.page().text


def test_canary_audit_that_could_not_have_failed_does_not_count_as_held(private):
    assert audit(private / "sites" / "site-f", "--canaries", 20).outcomes["canary"] == "not_checked"


def test_bad_input_exits_2_and_says_what_to_do(private, rough, real, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("{}")
    edited = plan(private_study(), tmp_path / "edited")
    edited["settings"]["rounds"] = 9
    (tmp_path / "edited" / "plan.json").write_text(json.dumps(edited))
    site = private / "sites" / "site-a"
    for arguments, words in [
        ([tmp_path / "nowhere"], "no such folder"),
        ([tmp_path / "empty"], "holds no run"),
        ([real.at("site-a").parents[1], "--make-extract", tmp_path / "new"], "holds 2 runs"),
        ([private, "--out", tmp_path / "file"], "Choose another --out"),
        ([private, "--plan", tmp_path / "nowhere"], "with --plan"),
        ([private, "--plan", tmp_path / "file"], "is not a plan"),
        ([private, "--plan", tmp_path / "edited"], "is not a plan"),
        ([private, "--extracts", tmp_path / "nowhere"], "no such extract"),
        ([site, "--extracts", tmp_path / "file"], "one site's folder"),
        ([rough, "--canary"], "had no DP"),
        ([private, "--canaries", 0], "canaries"),
        ([private, "--with-leakage"], "Add --make-extract"),
        ([private, "--make-extract", tmp_path / "new"], "only a site"),
        ([site, "--make-extract", tmp_path / "file"], "exists already"),
        ([site, "--make-extract", tmp_path / "new", "--canary"], "makes no audit"),
    ]:
        assert command("audit", *arguments) == 2, arguments
        assert words in capsys.readouterr().err


def test_run_that_never_began_has_nothing_to_audit(tmp_path, capsys):
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "open_site")).simulate(tiny_study())
    assert command("audit", tmp_path) == 2
    assert "has not begun" in capsys.readouterr().err


def test_python_functions_do_what_the_commands_do_in_silence(real, tmp_path, capsys):
    (tmp_path / "study.yaml").write_text(tiny_study().model_dump_json())
    planned = secure_fl.plan(tmp_path / "study.yaml", out=tmp_path, overrides={"rounds": 7})
    assert planned.configuration == tiny_study(rounds=7).digest().hex()
    extract = secure_fl.make_extract(real.at("site-a"), tmp_path / "a.json")
    for _ in range(2):
        result = secure_fl.audit_run(real.first, extracts=str(extract), plan=tmp_path)
        assert result.passed
    assert (result.sites["site-a"].source, result.findings[0].code) == ("extract", "plan")
    assert capsys.readouterr() == ("", "")

"""Whole studies in which one site's labels or weights are wrong."""

import json

import numpy as np
import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.errors import RunStopped
from secure_fl.gate.record import read_run_record
from secure_fl.jobs.finish import finish
from secure_fl.operations.status import read_status
from secure_fl.storage.finding import read_finding
from secure_fl.storage.summary import read_summary
from tests.federation.harness import QuickLearner, Rig, entries, once
from tests.screening.scenes import boxes_study, swap, write_site

CODE = "labels_disagree"


def warned(out):
    return [name for name, site in read_summary(out).sites.items() if CODE in site.warnings]


def members(out):
    return [line["members"].get("0", []) for line in entries(out / "aggregator", "sums")]


def test_with_consent_the_site_stands_aside_and_its_model_never_looks_sound(tmp_path):
    offered = []

    class Watched(QuickLearner):
        finish = finish

        def merge(self, round_, sources):
            offered.extend((round_, each.figures[0]) for each in sources)
            return super().merge(round_, sources)

    rig = Rig(tmp_path / "out", learners=Watched)
    summary = rig.simulate(boxes_study(tmp_path, absence="continue"))
    faulty, honest = rig.site("site-a"), rig.site("site-b")
    assert list(map(len, members(rig.out))) == [4, 4, 3, 3]
    # Sums with and without a site would give its figures away.
    assert set(offered) == {(1, 3), (2, 3), (3, 0), (4, 0)}
    assert warned(rig.out) == ["site-a"]
    assert summary.sites["site-a"].warnings[0] == CODE
    assert min(summary.sites[f"site-{each}"].metrics["dice"] for each in "bcd") > 0.95
    assert read_run_record(honest).state.back == 3
    assert "`bright` is what they call `dark`" in (faulty / "site.log").read_text()
    assert (faulty / "labels.png").stat().st_mode & 0o077 == 0
    assert CODE in (faulty / "model" / "README.md").read_text().split("\n\n")[1]
    assert CODE not in (honest / "model" / "README.md").read_text()
    for folder in (rig.out, faulty):
        assert CODE in str(read_status(folder)).splitlines()[0]
        assert secure_fl.audit_run(folder, leakage=False).findings[0].code == CODE
    said = b"".join(each.reply for each in rig.exchanges if each.party == "site-a")
    assert b"scan" not in said
    assert b"exchanged" not in said


def test_without_consent_the_study_pauses_until_the_data_is_fixed(tmp_path):
    rig, config = Rig(tmp_path / "out"), boxes_study(tmp_path)
    for resume in (False, True):
        with pytest.raises(RunStopped, match=f"site-a has found .*{CODE}.*absence: continue"):
            rig.simulate(config, resume)
        assert warned(rig.out) == ["site-a"]
    write_site(tmp_path / "site-a", 0, lambda mask, number: mask.T)
    with pytest.raises(RunStopped):
        rig.simulate(config, resume=True)
    assert read_finding(rig.site("site-a")).kind == "transposed"
    write_site(tmp_path / "site-a", 0)
    assert rig.simulate(config, resume=True).sites["site-a"].rounds == 4
    assert list(map(len, members(rig.out))) == [4] * 4
    assert not warned(rig.out)
    # Nobody has consented to what going back can expose.
    assert not read_run_record(rig.site("site-b")).state.back
    assert not (rig.site("site-a") / "labels.png").exists()
    assert CODE not in [each.code for each in secure_fl.audit_run(rig.out, leakage=False).findings]


def test_an_operator_can_overrule_the_finding_but_not_the_warning(tmp_path, capsys):
    rig, config = Rig(tmp_path / "out"), boxes_study(tmp_path, sites=3, absence="continue")
    with pytest.raises(RunStopped):
        rig.simulate(config)
    assert main(["clear", str(rig.site("site-b")), "--labels"]) == 2
    assert main(["clear", str(rig.site("site-a"))]) == 0
    assert read_finding(rig.site("site-a")).standing == "aside"
    assert main(["clear", str(rig.site("site-a")), "--labels"]) == 0
    assert rig.simulate(config, resume=True).sites["site-a"].rounds == 4
    assert warned(rig.out) == ["site-a"]


@pytest.mark.parametrize("fate", ["dies_after", "dies_before"])
def test_a_crash_loses_no_finding_and_corrupted_weights_are_one(tmp_path, fate):
    rig = Rig(tmp_path / "out", once(fate, "merge", 2, "site-d"))
    at = {3: {"fault": "sign_flip"}}
    rig.simulate(boxes_study(tmp_path, swapped=(), at=at, absence="continue"))
    assert read_finding(rig.site("site-d")).kind == "weights"
    assert warned(rig.out) == ["site-d"]
    assert members(rig.out)[-1] == ["site-a", "site-b", "site-c"]


def test_another_cohort_goes_on_and_a_site_with_no_validation_patient_looks_too(tmp_path):
    rig = Rig(tmp_path / "out")
    rig.simulate(boxes_study(tmp_path, sites=6, at={0: {"role": "train_only"}}))
    assert warned(rig.out) == ["site-a"]
    assert rig.skipped[4] == (0,)


def test_under_dp_nothing_that_leaves_depends_on_the_finding(tmp_path):
    class Watched(QuickLearner):
        finish = finish

    rig, dp = Rig(tmp_path / "out", learners=Watched), {"epsilon": 8, "steps": 1}
    rig.simulate(boxes_study(tmp_path, at={0: {"dp": dp}}))
    faulty = rig.site("site-a")
    assert read_finding(faulty).standing == "private"
    assert CODE in str(read_status(faulty)).splitlines()[0]
    assert list(map(len, members(rig.out))) == [4] * 4
    assert not any(json.loads(e.reply).get("position", {}).get("at_fault") for e in rig.exchanges)
    assert not entries(faulty, "labels")
    assert CODE in (faulty / "in-house" / "README.md").read_text()
    for name in ("README.md", "model.json"):
        assert CODE not in (faulty / "model" / name).read_text()


def test_single_wrong_cases_are_listed_and_stop_nobody(tmp_path):
    config, rig = boxes_study(tmp_path, sites=3, swapped=()), Rig(tmp_path / "out")
    wrong = {3: swap, 9: lambda mask, number: np.zeros_like(mask)}
    write_site(tmp_path / "site-a", 0, lambda mask, n: wrong[n](mask, n) if n in wrong else mask)
    rig.simulate(config)
    rows = (rig.site("site-a") / "labels.csv").read_text().splitlines()[1:]
    assert sorted(row.split(",")[0].rpartition("/")[2] for row in rows) == [
        "scan3.png",
        "scan9.png",
    ]
    assert not warned(rig.out)
    assert not (rig.site("site-b") / "labels.csv").exists()


def test_under_joint_steps_the_shared_model_gives_the_opinion_and_the_study_goes_on(tmp_path):
    rig, dp = Rig(tmp_path / "out"), {"epsilon": 50, "steps": 6, "learning_rate": 0.2}
    config = boxes_study(tmp_path, sites=5, dp=dp | {"noise": "shared"}, rounds=5)
    assert config.joint_steps
    assert {site.rounds for site in rig.simulate(config).sites.values()} == {5}
    found = {name: read_finding(rig.site(name)) for name in config.site_names}
    assert {name: each.kind for name, each in found.items() if each} == {"site-a": "exchanged"}
    assert not any(json.loads(each.reply).get("finding") for each in rig.exchanges)

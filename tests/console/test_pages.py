"""What the pages say, and what their buttons do."""

import shlex
import time

import pytest

import secure_fl
from secure_fl.cli.main import build_parser, main
from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.console.routes import SITE
from secure_fl.files.records import write_record
from secure_fl.network.live import STATUS, CoordinatorLive, Presence
from secure_fl.planning.complete import completed
from secure_fl.site.coordinators import add_coordinator, keep_proposal, read_coordinators
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import site_home
from secure_fl.storage.journal import read_journal
from secure_fl.storage.place import RunPlace
from secure_fl.storage.run_state import read_run_state, write_run_state
from secure_fl.storage.site_state import write_site_state
from secure_fl.storage.summary import read_summary, write_summary
from tests.audit.kit import PATIENT, Page
from tests.console.kit import Visitor, contents, propose, state_of
from tests.federation.harness import write_images
from tests.network.consortium import Coordinator, Service, study_of, until


@pytest.fixture
def north(stack):
    secure_fl.keygen("north")
    secure_fl.save_dataset("scans", site="north", data="phantom:0:8")
    return Visitor(stack, site_home("north"))


def approve(visitor, study, **changes):
    return visitor.post(f"studies/{study.hash}/approve", **visitor.approval_form(study) | changes)


def test_approval_needs_the_phrase_a_dataset_and_each_exception(north):
    study = propose(dp=None)
    assert "Differential privacy required not required" in north.text(f"studies/{study.hash}")
    before = contents(site_home("north"))
    for changes, cause in (
        ({"phrase": ""}, "Compare the phrase"),
        ({"phrase": "other words", "loosen": "yes"}, "not that of the roster"),
        ({"dataset": ""}, "Choose the dataset"),
        ({"dataset": "other"}, "no dataset 'other'"),
        ({}, "needs the exceptions"),
    ):
        assert cause in approve(north, study, **changes)
    assert contents(site_home("north")) == before
    assert "with these exceptions" in approve(north, study, loosen="yes", share_metrics="yes")
    granted = state_of(study.hash).approval.exceptions
    assert set(granted) == {"require_dp", "epsilon_cap", "share_metrics"}


def test_only_the_study_and_the_exceptions_that_were_shown_are_approved(north):
    study, policy = propose(absence="continue"), site_home("north") / "policy.yaml"
    form = north.approval_form(study) | {"loosen": "yes"}
    policy.write_text(policy.read_text().replace("epsilon_cap: 8", "epsilon_cap: 1"))
    assert "have changed" in north.post(f"studies/{study.hash}/approve", **form)
    swapped = propose(absence="continue", rounds=50)
    assert "Nothing here" in north.post(f"studies/{study.hash}/approve", **form)
    assert state_of(swapped.hash).state == "proposed"


def test_a_study_is_approved_only_for_the_coordinator_that_was_shown(north):
    study, home, other = propose(), site_home("north"), "https://other.invalid"
    form = north.approval_form(study)
    add_coordinator(home, other, None)
    keep_proposal(home, other, read_coordinators(home)[study.coordinator].proposal)
    propose(rounds=50)
    assert "have changed" in north.post(f"studies/{study.hash}/approve", **form)
    assert state_of(study.hash).state == "proposed"


def begin(study, config, stage="joined"):
    """Leave what a run of the study with these settings would."""
    home, run = site_home("north"), "20260101-000000-0123abcd"
    enrolment = Enrolment("north", study.config, home)
    enrolment.record(run, stage)
    enrolment.folder(run).mkdir(parents=True)
    config = secure_fl.save_dataset("scans", site="north").applied(config, "north")
    write_site_state(RunPlace(home, enrolment.folder(run), run), "north", config)


def test_the_plan_of_a_survey_is_no_difference_when_its_study_is_approved_again(north):
    study = propose(image_size=(), model={}, training={}, channels=None)
    approve(north, study)
    begin(study, completed(study.config, Plan(image_size=(32, 32), backbone="unet")))
    text = north.post(f"studies/{study.hash}/revoke")
    assert "Its run so far" in text and "Approve this study" in text and "difference" not in text


def test_a_coordinator_is_missed_only_until_its_study_has_finished(north, stack, monkeypatch):
    def ask(home, asker):
        raise OSError("nothing listens")

    monkeypatch.setattr("secure_fl.operations.serving.ask", ask)
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    approve(north, study := propose())
    service = Service(stack, "north")
    until(lambda: "No answer from" in north.text())
    service.stop()
    begin(study, study.config, "finished")
    assert "Neither `serve` nor `join` is running" in str(secure_fl.status(site_home("north")))
    service.start()
    until(lambda: "finished" in str(secure_fl.status(site_home("north"))))
    assert "`join`" not in str(secure_fl.status(site_home("north")))
    assert "No answer from" not in north.text()


def test_the_full_plan_tells_nobody_to_edit_the_policy(north):
    study = propose()
    text = north.text(f"studies/{study.hash}/plan")
    assert "Each site approves the study with this hash" in text and "policy.yaml" not in text


def test_a_correction_shows_its_difference_and_every_decision_can_be_changed(north):
    approve(north, propose(rounds=2))
    study = propose(rounds=3)
    at = f"studies/{study.hash}"
    assert "rounds 2 3" in north.text(at) and "confirmed these partners" in north.text(at)
    north.post(f"{at}/decline")
    assert state_of(study.hash).state == "declined"
    approve(north, study)
    assert state_of(study.hash).state == "approved"
    assert "You have revoked" in north.post(f"{at}/revoke")
    assert state_of(study.hash).state == "revoked"
    assert "no longer contacts" in north.post(f"{at}/forget")


def test_each_action_names_a_command_that_exists(north, monkeypatch):
    """The commands are only parsed here, and no action is carried out."""
    study, actions = propose(), []
    approve(north, study)
    (run := site_home("north") / "runs" / "one").mkdir(parents=True)
    (run / "site.json").touch()
    monkeypatch.setattr("secure_fl.console.tasks.Tasks.start", lambda *a: actions.append(a[2]))
    posts = [key.removeprefix("POST ") for key in SITE if key.startswith("POST")]
    options = ("dataset", "name", "data", "loosen", "share_metrics", "weights", "ca", "trust_code")
    options += ("patient", "unseen")
    for page in posts:
        page = page.format(study=study.hash, dataset="scans", run="one")
        north.post(page, **dict.fromkeys(options, "x"))
    assert len(actions) == len(posts)
    for action in actions:
        assert build_parser().parse_args(shlex.split(action.line)[1:]).run


def test_a_datasets_name_cannot_be_taken_over_and_bad_input_changes_nothing(north, tmp_path):
    before = contents(site_home("north"))
    for name, data, cause in (
        ("Scans", str(tmp_path), "already"),
        ("../up", str(tmp_path), "cannot name a dataset"),
        ("new", "scans", "whole path"),
        ("new", str(tmp_path / "gone"), "does not exist"),
        ("new", "~nobody-here/scans", "does not exist"),
        ("new", "x" * 70_000, "too much text"),
    ):
        assert cause in north.post("datasets", name=name, data=data)
    assert "Nothing was changed" in north.post("datasets/scans/labels", label_map="[")
    assert contents(site_home("north")) == before
    assert "no dataset yet" in north.post("datasets/scans/remove")


def test_a_check_lists_problems_and_is_dropped_once_the_labels_are_corrected(north, tmp_path):
    data = write_images(tmp_path / "liver", [f"{PATIENT}-{n}" for n in range(12)])
    (tmp_path / "liver" / f"{PATIENT}-3.png").write_bytes(b"not a picture")
    north.post("datasets", name="liver", data=data)
    study = propose(image_size=(), model={}, training={}, channels=None)  # It configures itself.
    approve(north, study, dataset="liver")
    report = north.post(f"datasets/liver/check/{study.hash}")
    assert "1 problem" in report and f"{PATIENT}-3.png" in report
    assert north.get("datasets/liver/files/contact-sheet.png").content.startswith(b"\x89PNG")
    kept = (site_home("north") / "sheets" / "liver" / "north").iterdir()
    assert {path.stat().st_mode & 0o077 for path in kept} == {0}
    north.post("datasets/liver/labels", label_map="0: background, 1: organ")
    assert "liver Not checked" in north.text("datasets")
    saved = secure_fl.save_dataset("liver", site="north").reading.label_map
    assert {str(value): name for value, name in saved.items()} == {"0": "background", "1": "organ"}


def test_budget_and_traffic_are_those_of_the_ledger_and_the_journal(stack, real):
    run = real.at("site-a")
    visitor = Visitor(stack, run.parents[1])
    spent = float(str(secure_fl.status(run)).partition("spent epsilon ")[2].split()[0])
    text = visitor.text("privacy")
    assert float(text.partition("have spent epsilon ")[2].split()[0]) == spent
    assert abs(int(text.partition("% of the budget")[0].split()[-1]) - 100 * (1 - spent / 7)) < 1.2
    page = visitor.get(f"runs/{run.name}")
    sent = sum(entry.fields["size"] for entry in read_journal(run) if entry.event == "sent")
    assert f"{sent / 1000:.3g}\N{NO-BREAK SPACE}kB in all" in page.text
    assert "svg" in Page(page.text).tags and PATIENT not in page.text + text


def test_a_proposal_is_priced_against_this_sites_own_cap_and_ledger(
    stack, real, monkeypatch, capsys
):
    home = real.at("site-a").parents[1]
    monkeypatch.setenv("SECURE_FL_HOME", str(home.parent))
    study = propose(names=("site-a", "site-b", "site-c"), dp={"epsilon": 6, "steps": 1})
    text = Visitor(stack, home).text(f"studies/{study.hash}")
    assert "Too little of this hospital's privacy budget is left" in text
    assert "past the limit of 7" in text
    main(["approve", study.hash, "--site", "site-a", "--data", "phantom:0:8"])
    assert "past the lifetime cap of 7. It will be refused" in capsys.readouterr().out
    secure_fl.save_dataset("apart", site="site-a", data="phantom:9:8", separate=True)
    main(["approve", study.hash, "--site", "site-a", "--dataset", "apart"])
    assert "it takes epsilon from 0.00 to 6.00" in capsys.readouterr().out


def test_damage_is_named_and_never_shown_as_nothing_sent_or_nothing_spent(stack, real):
    first, second = real.at("site-a"), real.at("site-a", "second")
    visitor = Visitor(stack, home := first.parents[1])
    assert "Records damaged" not in visitor.text()
    journal = first / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"sent"', b'"sant"', 1))
    (second / "metrics.jsonl").write_text("{\n")
    (home / "ledger" / "ledger.json").unlink()
    assert "Records damaged" in visitor.text() and "ledger cannot be read" in visitor.text()
    assert "is left" not in visitor.text("privacy")
    assert "That is unknown" in visitor.text(f"runs/{first.name}")
    assert "metrics.jsonl" in visitor.text(f"runs/{second.name}")
    assert "did not pass" in visitor.post(f"runs/{first.name}/audit")
    assert "Download the audit" in visitor.text(f"runs/{first.name}")
    (second / "site.json").write_text("{")
    assert "Unreadable" in visitor.text(f"runs/{second.name}")


def test_the_coordinator_sees_who_is_awaited_and_why_and_no_unreleased_score(stack, real):
    visitor = Visitor(stack, real.first)
    assert "have released no scores" in visitor.text() and PATIENT not in visitor.text()
    state = read_run_state(real.first)
    changes = {"status": "running", "completed": 1, "endings": {}}
    write_run_state(real.first, state.model_copy(update=changes))
    assert "Not finished" in visitor.text()
    sites = {
        "site-a": Presence(0, True, "training", 300),
        "site-b": Presence(7200, False, None, None),
        "site-c": Presence(0, True, "training", 5, blocked="upload"),
    }
    live = CoordinatorLive(url="", round=2, missing=("site-b",), sites=sites, refused={})
    write_record(real.first / STATUS, live.model_copy(update={"written": time.time() + 600}))
    text = visitor.text()
    assert "Paused It waits for site-b" in text and "once the study goes on" in text
    assert "site-a ✓ yes Awaited It has been training for 5 minutes" in text
    assert "site-b no Not connected Its silence has lasted 2 hours" in text
    assert "site-c ✓ yes Blocked It cannot send its answer" in text
    assert "whether it has approved" not in text
    write_run_state(real.first, state.model_copy(update=changes | {"status": "starting"}))
    assert "Ask it whether it has approved the study" in visitor.text()
    write_run_state(real.first, state.model_copy(update=changes))
    summary = read_summary(real.first)
    doubted = summary.sites["site-a"].model_copy(update={"warnings": ("labels_disagree",)})
    write_summary(real.first, summary.model_copy(update={"sites": {"site-a": doubted}}))
    assert "site-a ✓ yes Labels in doubt" in visitor.text()
    write_record(real.first / STATUS, live.model_copy(update={"stopped": True}))
    assert "Nothing is coordinating it" in visitor.text()


@pytest.mark.usefixtures("short_polls")
def test_a_site_whose_key_the_study_states_need_not_enrol_again(stack, tmp_path, capsys):
    fields = study_of("north", "south", "west").model_dump()
    fields["sites"][0]["key"] = secure_fl.keygen("north").partition(": ")[2]
    config, coordinator = StudyConfig.model_validate(fields), Coordinator(stack, tmp_path / "out")
    lines = coordinator.invite(config)
    visitor = Visitor(stack, coordinator.start(config).out)
    assert "Inviting south and west must still enrol" in visitor.text()
    for site, advice in (("south", "Next, once every site has enrolled: "), ("west", "Next: ")):
        assert main(["enrol", lines[site]]) == 0 and advice in capsys.readouterr().out
    until(lambda: "without the approval of north, south and west" in visitor.text())

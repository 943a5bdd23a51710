"""The console as Chromium shows it. With SCREENSHOTS=DIR, each page that is checked is saved."""

import os
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

import secure_fl
from secure_fl.data.layouts.split import read_kept
from secure_fl.data.layouts.withdrawn import read_withdrawn
from secure_fl.data.sheet import save_sheet, tile
from secure_fl.federation import work
from secure_fl.jobs.finish import finish
from secure_fl.screening.reasons import Reason
from secure_fl.storage.finding import PICTURE, Finding, read_finding, write_finding
from secure_fl.storage.home import site_home
from tests.audit.kit import HOSTILE
from tests.console.kit import NAMES, console, propose, state_of
from tests.federation.harness import write_images
from tests.network.consortium import Coordinator, Service, proposal, study_of
from tests.network.kit import ThreadJob, until
from tests.reports.test_browser import FLAGS

pytestmark = pytest.mark.usefixtures("short_polls")

ABOUT = {
    "title": "Liver outlines in abdominal CT",
    "purpose": "To outline the liver automatically, for planning surgery.",
    "investigator": "Dr A. Example, Department of Radiology",
    "ethics_approval": "Regional ethics committee, 2027-014",
    "coordinator": "Example University",
}
_PATIENCE = 120_000


class Tab:
    """A tab that may fetch from its console alone, and whose scripts may raise no error."""

    def __init__(self, browser, guard):
        self.guard, self.page = guard, browser.new_page(viewport={"width": 1100, "height": 720})
        self.page.set_default_timeout(_PATIENCE)
        self.faults = []
        self.page.on("pageerror", self.faults.append)
        self.page.on("dialog", self.faults.append)
        self.page.on("request", self._note)
        self.page.goto(guard.link)

    def _note(self, request):
        if not request.url.startswith(f"{self.guard.origin}/"):
            self.faults.append(request.url)

    def shows(self, text):
        found, fault = (self.page.get_by_text(each) for each in (text, "Unexpected error"))
        expect(found.or_(fault).filter(visible=True).first).to_be_visible(timeout=_PATIENCE)
        assert not fault.all_inner_texts()

    def check(self, name, text, tolerated=()):
        """Wait for `text`, without loading the page again, and have axe look at the page."""
        self.shows(text)
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
        found = Axe().run(self.page).response["violations"]
        found = [each for each in found if each["impact"] not in tolerated]
        assert not [(each["id"], each["nodes"][0]["html"]) for each in found], name
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
        assert not self.faults

    def reach(self, role, name):
        """Move the focus to a control with the Tab key alone."""
        control = self.page.get_by_role(role, name=name).first
        control.wait_for()
        for _ in range(60):
            if control.evaluate("control => control === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"the keyboard does not reach {name}")

    def press(self, name, role="button"):
        self.reach(role, name)
        with self.page.expect_navigation():
            self.page.keyboard.press("Enter")

    def follow(self, name):
        self.press(name, "link")

    def tick(self, name, role="checkbox"):
        self.reach(role, name)
        self.page.keyboard.press("Space")

    def type(self, name, text):
        self.reach("textbox", name)
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(text)

    def download(self, name):
        with self.page.expect_download() as started:
            self.page.get_by_role("link", name=name).click()
        return started.value.path()


@pytest.fixture
def browse(stack):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not on PATH")
    flags = [f"{flag}, EXCLUDE 127.0.0.1" if "resolver" in flag else flag for flag in FLAGS]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield lambda folder: Tab(browser, console(stack, folder))
        browser.close()


def exporting():
    return ThreadJob(finish=finish)


def held_before_round_3(go):
    job = exporting()
    call = job.call

    def held(request, answer):
        if isinstance(request, work.Check) and request.round >= 3:
            assert go.wait(600)
        return call(request, answer)

    job.call = held
    return job


def test_a_hospital_goes_from_its_invitation_to_its_audit_by_keyboard(stack, tmp_path, browse):
    config = study_of(*NAMES, rounds=4, about=ABOUT, classes=["background", "liver"], results={})
    coordinator, go = Coordinator(stack, tmp_path / "out"), threading.Event()
    lines = coordinator.invite(config)
    coordinator.start(config)
    secure_fl.keygen("north")
    site, centre = browse(site_home("north")), browse(coordinator.out)

    site.check("studies-empty", "No study has been proposed")
    site.follow("Use an invitation")
    site.type("Invitation", lines["north"][:30])
    site.press("Enrol this hospital")
    site.check("join-failed", "The invitation could not be used")
    site.type("Invitation", lines["north"])
    site.press("Enrol this hospital")
    site.check("studies-enrolled", "after the enrolment of south and lakeside")
    centre.check("coordinator-inviting", "south and lakeside must still enrol")

    for number, name in enumerate(NAMES[1:]):
        secure_fl.enrol(lines[name])
        secure_fl.save_dataset("scans", site=name, data=f"phantom:{number}:30")
    site.press("Look for new proposals")
    site.check("studies-proposed", "Waiting for your decision")
    site.follow("Datasets")
    site.check("datasets-empty", "no dataset yet")
    site.type("Name", "liver-ct")
    site.type("Where it is", write_images(tmp_path / "scans", [f"p{n}" for n in range(20)]))
    site.press("Add the dataset")
    site.check("datasets", "No study may read it")

    site.follow("Studies")
    site.follow("Read and decide")
    site.check("study-proposed", ABOUT["purpose"])
    assert site.page.locator(".phrase li").all_inner_texts() == proposal("south").phrase.split()
    site.tick("has confirmed this phrase")
    site.press("Approve this study")
    site.check("study-approved", "You have approved this study")
    assert proposal("north").approval.dataset == "liver-ct"
    centre.check("coordinator-approvals", "without the approval of south and lakeside")
    site.follow("Studies")
    site.check("studies-no-service", "service is not running")

    for name in NAMES[1:]:
        secure_fl.approve(proposal(name).hash, site=name)
        Service(stack, name, lambda: held_before_round_3(go))
    Service(stack, "north", exporting)
    stack.callback(go.set)
    site.check("studies-running", "2 of 4 rounds")
    site.follow("Follow it")
    site.check("run-running", "Encrypted update")
    centre.check("coordinator-running", "2 of 4 rounds")
    centre.shows("The rest should take")
    go.set()
    site.check("run-finished", "This hospital has its model")
    with zipfile.ZipFile(site.download("This hospital's model")) as archive:
        archive.extractall(tmp_path / "model")
    (model,) = (tmp_path / "model").iterdir()
    assert secure_fl.load_model(model).classes == ("background", "liver")

    site.check("run-results", "Results over all hospitals")
    site.shows("Guard it like the images")
    site.follow("Read all the results")
    site.check("results", ABOUT["title"], tolerated=("minor", "moderate"))
    site.page.go_back()

    site.tick("Also attack the model")
    site.press("Make the audit")
    site.check("run-audited", "The audit is ready")
    run = until(lambda: state_of(proposal("north").hash).run)
    assert site.download("Download the audit").read_bytes() == (run / "audit.html").read_bytes()
    site.follow("Read the audit")
    site.check("audit", "records verify", tolerated=("minor", "moderate"))
    site.page.go_back()
    site.follow("Privacy")
    site.check("privacy", "of the budget is left")
    centre.check("coordinator-finished", "Each hospital keeps its own model")
    released = (coordinator.out / "results.json").read_bytes()
    assert centre.download("results.json").read_bytes() == released

    site.follow("Datasets")
    site.follow("Open")
    site.press("Check the data")
    site.check("dataset-checked", "Do the labels fit the images?")
    site.page.wait_for_function("() => document.querySelector('figure img').naturalWidth > 0")

    site.follow("Privacy")
    site.follow("Withdraw a patient")
    site.type("Patient's id", "p100")
    site.press("Look up the patient")
    site.check("withdraw-unknown", "Similar ids are")
    sides = read_kept(site_home("north")).patients
    patient = next(name for name, side in sides.items() if side == "train")
    site.type("Patient's id", patient)
    site.press("Look up the patient")
    site.check("withdraw-found", "The model trained on them")
    assert not read_withdrawn(site_home("north")).patients
    site.press("Yes, withdraw this patient")
    site.check("withdraw-done", "The patient is withdrawn")
    assert list(read_withdrawn(site_home("north")).patients) == [patient]
    site.follow("Datasets")
    site.shows("Not checked")


def test_a_run_in_trouble_says_what_to_do(real, browse):
    run = real.at("site-a")
    reason = Reason("inverted").text
    write_finding(run, Finding(round=2, kind="inverted", reason=reason, standing="aside"))
    save_sheet([tile(np.eye(16)[None], np.eye(16, dtype=np.uint8), "a")], (), run / PICTURE)
    shutil.rmtree(run / "model", ignore_errors=True)
    (real.at("site-a", "second") / "journal.head").write_text("{}")
    site = browse(run.parents[1])
    site.check("studies-failing", "Records damaged")
    site.page.locator(".card", has_text="Check the labels").get_by_role("link").click()
    site.check("run-failing", reason.partition(":")[0])
    site.page.wait_for_function("() => document.querySelector('figure img').naturalWidth > 0")
    site.page.get_by_text("The labels are right").press("Enter")
    site.press("Yes, take part again")
    site.shows("You have let it go on")
    assert read_finding(run).standing == "overruled"


def test_a_risky_proposal_stays_text_on_a_phone_and_a_stranger_sees_nothing(stack, browse):
    about = {"title": HOSTILE, "purpose": "\u202e" + "long" * 400}
    study = propose(about=about, classes=["background", HOSTILE], dp=None, absence="continue")
    secure_fl.save_dataset("scans", site="north", data="phantom:0:8")
    site = browse(site_home("north"))
    site.follow("Read and decide")
    site.check("study-exceptions", HOSTILE)
    site.page.set_viewport_size({"width": 380, "height": 720})
    site.check("study-phone", "I grant these exceptions")
    site.page.set_viewport_size({"width": 1100, "height": 720})
    site.follow("The full plan")
    site.check("plan", "Study plan", tolerated=("minor", "moderate"))
    site.page.go_back()
    site.press("Decline")
    site.shows("You have declined this study")
    assert state_of(study.hash).state == "declined"

    (site_home("north") / "policy.yaml").write_text("site: [")
    site.follow("Studies")
    site.check("problem", "policy.yaml")
    site.page.goto(f"{site.page.url}join")
    site.page.context.clear_cookies()
    site.check("lost", "This page is no longer up to date")
    site.page.reload()
    site.check("locked", "This console is locked")

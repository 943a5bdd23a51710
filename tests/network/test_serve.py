"""`serve`: from an invitation to a model, two consortia at once, revoking, and failures."""

import shutil
import threading
import time

import pytest
import yaml

import secure_fl
from secure_fl.cli.main import main
from secure_fl.crypto.certificates import self_signed
from secure_fl.errors import InputError
from secure_fl.federation import work
from secure_fl.federation.amendment import without_paths
from secure_fl.jobs.finish import finish
from secure_fl.operations.join_process import JoinProcess
from secure_fl.operations.serving import read_service
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.activity import Activity
from secure_fl.site.device_queue import QUEUED, QueuedJob
from secure_fl.site.served import _FetchingJob
from secure_fl.storage.approvals import data_of
from secure_fl.storage.home import site_home
from secure_fl.storage.journal import read_journal
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.site_state import read_site_state
from tests.network.consortium import DP, Coordinator, Service, enrolled, proposal, study_of, until
from tests.network.kit import ThreadJob, in_thread
from tests.studies import TINY_UNET

pytestmark = pytest.mark.usefixtures("short_polls")


def study(site, name):
    return next(each for each in secure_fl.studies(site=site, fetch=False) if each.hash == name)


def result(coordinator, *services):
    until(lambda: coordinator.future.done() or any(each.has_said("Stopped") for each in services))
    assert not [line for each in services for line in each.said if "Stopped" in line]
    return coordinator.future.result()


def test_four_hospitals_go_from_an_invitation_to_a_model_in_four_steps_and_email_no_file(
    stack, tmp_path, capsys
):
    names = "north", "south", "east", "west"
    for path, content in zip(
        tls := (tmp_path / "tls.crt", tmp_path / "tls.key"), self_signed("127.0.0.1"), strict=True
    ):
        path.write_bytes(content)
    coordinator, file = Coordinator(stack, tmp_path / "out", tls), tmp_path / "study.yaml"

    # The author writes a study with no data, key or size, invites, coordinates, and sends lines.
    settings = {"classes": ["background", "organ"], "model": TINY_UNET}
    settings |= {"dp": DP, "rounds": 1, "sites": [{"name": name} for name in names]}
    file.write_text(yaml.safe_dump(settings))
    address = ["--coordinator", coordinator.url, "--ca", str(tls[0])]
    assert main(["invite", str(file), "--out", str(coordinator.out), *address]) == 0
    lines = capsys.readouterr().out.splitlines()
    coordinator.start(file)

    # Each hospital enrols, starts its service, compares the phrase in one meeting, and approves.
    for line in lines:
        assert main(["enrol", line]) == 0
    exporting = lambda: ThreadJob(finish=finish)  # noqa: E731
    services = [Service(stack, name, exporting) for name in names]
    (phrase,), (name,) = ({getattr(proposal(n), key) for n in names} for key in ("phrase", "hash"))
    for number, site in enumerate(names):
        data = ["--data", f"phantom:{number}:8", "--phrase", phrase, "--yes"]
        assert main(["approve", name, "--site", site, *data]) == 0

    assert result(coordinator, *services).rounds_completed == 1
    assert any(phrase in line for line in coordinator.said)
    for site in names:
        run = until(lambda site=site: study(site, name).finished and study(site, name).run)
        assert secure_fl.load_model(run / "model").classes == ("background", "organ")
    assert [service.started for service in services] == [{name: 1}] * 4


class Pausing:
    """Makes jobs that wait before they train the second round, until `go` is set."""

    def __init__(self):
        self.go, self.reached = threading.Event(), threading.Event()

    def __call__(self):
        job = ThreadJob()
        call = job.call

        def paused(request, answer):
            if isinstance(request, work.Check) and request.round >= 2 and not self.go.is_set():
                self.reached.set()
                assert self.go.wait(300)
            return call(request, answer)

        job.call = paused
        return job


def test_a_site_runs_two_consortia_on_two_datasets_through_a_restart_under_one_cap(stack, tmp_path):
    """north and south are in both, and approve them in opposite orders."""
    consortia = {
        "lungs": study_of("north", "south", "west"),
        "livers": study_of("north", "south", "east", absence="continue"),
    }
    coordinators = {n: enrolled(stack, tmp_path / n, config) for n, config in consortia.items()}
    offered = {each.coordinator: each.hash for each in secure_fl.studies(site="north")}
    hashes = {name: offered[each.url] for name, each in coordinators.items()}
    data = {"lungs": "phantom:7:12", "livers": "phantom:8:12"}
    orders = {"north": list(data), "south": list(data)[::-1], "west": ["lungs"], "east": ["livers"]}
    pausing = Pausing()
    stack.callback(pausing.go.set)
    for site, order in orders.items():
        secure_fl.studies(site=site)
        for name in order:
            secure_fl.save_dataset(name, site=site, data=data[name])
            special = {"loosen": name == "livers", "share_metrics": name == "livers"}
            secure_fl.approve(hashes[name], site=site, dataset=name, **special)
    north, *others = (
        Service(stack, s, ThreadJob if s in ("north", "south") else pausing) for s in orders
    )
    stack.callback(pausing.go.set)

    runs = site_home("north") / "runs"
    until(lambda: sum(bool(read_metrics(run)) for run in runs.glob("*")) == 2)
    states = until(lambda: (live := read_service(site_home("north"))) and live.studies)
    assert [each.state for each in states.values()] == ["running"] * 2
    north.stop()
    assert not any(study("north", each).finished for each in hashes.values())
    north.start()
    until(lambda: min(north.started.values()) == 2)
    pausing.go.set()

    for name, coordinator in coordinators.items():
        assert result(coordinator, north, *others).sites["north"].rounds == 2
        run = study("north", hashes[name]).run
        assert data_of(read_site_state(run)) == data[name]
        terms = [e.fields["policy"] for e in read_journal(run) if e.event == "pinned"][-1]
        assert terms["allow_absence"] == terms["share_metrics"] == (name == "livers")
    ledger = read_ledger(site_home("north") / "ledger")
    assert len({entry.run for entry in ledger.entries}) == 2
    assert 4 < epsilon(ledger.releases(), 1e-5) <= 8

    # A third study would fit the cap by itself, but not on top of those two.
    third = study_of("north", "south", "west", dp={**DP, "epsilon": 7})
    url = enrolled(stack, tmp_path / "third", third).url
    (name,) = (each.hash for each in secure_fl.studies(site="north") if each.coordinator == url)
    secure_fl.approve(name, site="north", dataset="lungs")
    until(lambda: north.has_said("lifetime"))
    time.sleep(0.3)
    assert (north.started[name], read_ledger(site_home("north") / "ledger")) == (1, ledger)


def test_a_revoked_study_sends_nothing_more_and_can_be_finished_or_approved_again(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda config: ThreadJob())
    names = "north", "south", "west"
    coordinator, pausing = enrolled(stack, tmp_path, study_of(*names)), Pausing()
    for site in names:
        secure_fl.approve(name := proposal(site).hash, site=site, data="phantom:1:8")
    north, *others = (Service(stack, s, pausing if s == "north" else ThreadJob) for s in names)
    stack.callback(pausing.go.set)
    assert pausing.reached.wait(300)
    assert main(["revoke", name, "--site", "north"]) == 0
    pausing.go.set()
    until(lambda: north.has_said("has been stopped"))
    run = study("north", name).run
    assert (study("north", name).state, len(read_metrics(run))) == ("revoked", 1)
    assert "north has revoked the study." in coordinator.said
    with pytest.raises(InputError, match="revoked"):
        secure_fl.join(coordinator.out / "proposed.yaml", site="north", coordinator=coordinator.url)
    shutil.copytree(site_home("north"), tmp_path / "copy")
    assert list(secure_fl.finish(tmp_path / "copy" / "runs" / run.name).values()) == [1]
    secure_fl.approve(name, site="north")
    assert result(coordinator, north, *others).sites["north"].rounds == 2


def test_a_study_that_is_corrected_after_a_site_declines_runs_once_it_is_approved_again(
    stack, tmp_path
):
    names = "north", "south", "west"
    coordinator = enrolled(stack, tmp_path, study_of(*names, "east", dp=None, rounds=2))
    secure_fl.decline(first := proposal("east").hash, site="east")
    for site in names:
        secure_fl.approve(first, site=site, data="phantom:1:8", loosen=True)
    services = [Service(stack, site) for site in names]
    until(lambda: all(study(site, first).run for site in names))

    coordinator.start(study_of(*names, dp=None, rounds=1))
    for service in services:
        until(lambda service=service: service.has_said("proposes the study"))
        assert list(service.started) == [first]
        secure_fl.approve(proposal(service.site).hash, site=service.site, loosen=True)
    assert coordinator.future.result(300).rounds_completed == 1


def test_a_join_in_its_own_process_reports_why_it_failed_and_ends_with_its_input(stack, tmp_path):
    enrolled(stack, tmp_path, study_of("north", "south", "west"))
    name, said = proposal("north").hash, []
    refused = JoinProcess(site_home("north"), [], name, said.append)
    stack.callback(refused.kill)
    assert (until(refused.exit_code), "not approved" in refused.problem) == (2, True)
    secure_fl.approve(name, site="north", data="phantom:1")
    waiting = JoinProcess(site_home("north"), ["engine=in_process"], name, said.append)
    stack.callback(waiting.kill)
    until(lambda: any("serves no run yet" in line for line in said))
    waiting.stop()
    assert (until(waiting.exit_code), "interrupted" in waiting.problem) == (1, True)


def test_serve_takes_no_setting_of_a_study_and_runs_only_once_in_a_home(stack, capsys):
    assert main(["serve", "--site", "north"]) == 2
    secure_fl.keygen("north")
    for setting in ("rounds=3", "resources.cpus=none", "engine"):
        assert main(["serve", "--site", "north", "--set", setting]) == 2
    service = Service(stack, "north")
    until(lambda: service.has_said("serves every approved study"))
    assert main(["serve", "--site", "north", "--set", "resources.cpus=1"]) == 2
    assert "already running" in capsys.readouterr().err


class Scripted:
    def __init__(self, act):
        self.call, self.close = lambda request, answer: act(request), lambda: None


def test_studies_take_turns_on_the_device_and_neither_keeps_it(tmp_path):
    turns, activities = [], {name: Activity(name, print) for name in "ab"}

    def compute(name, other):
        turns.append(name)
        # The other study is in line before this one gives the device up.
        if len(turns) < 6:
            until(lambda: activities[other].text == QUEUED)
            time.sleep(0.1)
        turns.append(name)

    def three_calls(name, other):
        job = QueuedJob(Scripted(lambda _: compute(name, other)), tmp_path, activities[name])
        for _ in range(3):
            job.call(work.Work(), None)

    for future in [in_thread(three_calls, *names) for names in ("ab", "ba")]:
        future.result(300)
    assert turns[::2] == turns[1::2]
    assert "".join(turns[:8:2]) in ("abab", "baba")


def test_missing_weights_are_fetched_once_by_a_job_that_is_told_of_no_data():
    fetched, failed, asked = [], work.Failed(code="config"), []

    def backbone(request):
        return request.config["model"]["backbone"] if isinstance(request, work.Describe) else None

    def train(request):
        asked.append(request)
        return work.Work() if backbone(request) in fetched else failed

    job = _FetchingJob(
        Scripted(train), lambda: Scripted(lambda each: fetched.append(backbone(each)))
    )
    assert job.call(work.Check(round=1), None) is failed
    config = study_of("north", "south", "west", model={"backbone": "probe"}, training={})
    describe = work.Describe(config=without_paths(config), site="north", home="")
    for _ in range(2):
        assert (job.call(describe, None), asked[-1]) == (work.Work(), describe)
    # The first is for the in-house model.
    assert fetched == ["resnet18", "probe"]

"""Invitations, enrolment, the roster's phrase, and proposals, which do nothing until approved."""

import json
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.coordinator.invitations import read_invitations, unused_lines
from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError, RunError
from secure_fl.network.addresses import Destination
from secure_fl.network.invitation import Invitation
from secure_fl.network.proposals import MOST_DP_SETTINGS, Proposal, ProposalRequest, roster_phrase
from secure_fl.operations import decisions, studies
from secure_fl.site.asking import Asker, enrol_key
from secure_fl.site.coordinators import add_coordinator, keep_proposal
from secure_fl.site.diagnosis import LinkError
from secure_fl.storage.home import load_identity, site_home
from tests.network.consortium import Coordinator, Service, enrolled, proposal, study_of, until

NAMES = "north", "south", "west"
URL = "http://127.0.0.1:9"
pytestmark = pytest.mark.usefixtures("short_polls")


@pytest.fixture
def invited(stack, tmp_path):
    coordinator = Coordinator(stack, tmp_path / "out")
    lines = coordinator.invite(config := study_of(*NAMES))
    return coordinator.start(config), lines


def test_an_invitation_works_once_and_through_a_restart(invited, tmp_path, monkeypatch):
    coordinator, lines = invited
    first = secure_fl.enrol(lines["north"])
    assert (first.study.state, first.study.phrase) == ("enrolling", None)
    assert secure_fl.enrol(lines["north"]).study.hash == first.study.hash
    assert set(unused_lines(coordinator.out)) == {"south", "west"}
    assert "north  enrolled" in str(secure_fl.status(coordinator.out))
    coordinator.start(study_of(*NAMES))
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "thief"))
    with pytest.raises(InputError, match="used already"):
        secure_fl.enrol(lines["north"])
    assert secure_fl.studies(site="north") == []
    assert read_invitations(coordinator.out).sites["north"].key == first.study.roster["north"]


def test_the_coordinators_record_holds_no_secret_and_inviting_twice_changes_nothing(invited):
    coordinator, lines = invited
    record = (coordinator.out / "invitations.json").read_text()
    assert not any(Invitation.parse(line).secret.hex() in record for line in lines.values())
    assert (coordinator.out / "invitations" / "north.txt").stat().st_mode & 0o077 == 0
    assert coordinator.invite(study_of(*NAMES)) == lines


def test_only_a_valid_invitation_enrols_and_it_fetches_no_proposal(invited):
    coordinator, lines = invited
    north, destination = Invitation.parse(lines["north"]), Destination(coordinator.url)
    borrowed = Invitation("south", north.url, secret=north.secret)
    for wrong in (Invitation("north", north.url), borrowed):
        with pytest.raises(InputError, match="does not know this invitation"):
            secure_fl.enrol(wrong.line)
    secure_fl.enrol(lines["north"])
    request = ProposalRequest(coordinator=coordinator.url)
    for signer in (north.key, Identity.generate()):
        with pytest.raises(LinkError, match="lists this site's key"):
            Asker(destination, "north", signer).proposal(request)
    own = load_identity(site_home("north"))
    with pytest.raises(LinkError, match="another address"):
        Asker(destination, "north", own).proposal(ProposalRequest(coordinator=URL))
    assert enrol_key(destination, Invitation.parse(lines["south"]), own) == "key_taken"


def test_a_site_that_is_invited_again_loses_its_key_and_its_old_invitation(invited):
    coordinator, lines = invited
    enrol_key(Destination(coordinator.url), Invitation.parse(lines["north"]), Identity.generate())
    again = coordinator.invite(study_of(*NAMES), again=["north"])
    assert (again["north"] != lines["north"], again["south"]) == (True, lines["south"])
    with pytest.raises(InputError):
        secure_fl.enrol(lines["north"])
    until(lambda: read_invitations(coordinator.out).sites["north"].key is None)
    found = until(lambda: _tried(again["north"]))
    assert found.study.roster["north"] == str(load_identity(site_home("north")).public)


def _tried(line):
    try:
        return secure_fl.enrol(line)
    except InputError:  # The coordinator reads its invitations twice a second.
        return None


def test_a_damaged_invitation_is_refused_unquoted_and_one_broken_by_mail_is_read(capsys):
    line = Invitation("north", "https://fl.example.org").line
    assert Invitation.parse(f" {line[:30]}\r\n{line[30:]}\n") == Invitation.parse(line)
    secret, plain = line.split(":")[2][:32], line.replace("https", "http")
    for bad in (line[:40], line.replace("north", "../x"), line.replace("@", ":AAAA@"), plain, "x"):
        assert main(["enrol", bad]) == 2
    assert secret[:20] not in capsys.readouterr().err
    assert not site_home("north").exists()


def test_an_invitation_stays_valid_while_the_coordinator_is_away(stack, tmp_path):
    coordinator = Coordinator(stack, tmp_path / "out")
    lines = coordinator.invite(study_of(*NAMES))
    coordinator.port.socket.close()
    with pytest.raises(RunError, match="same invitation again"):
        secure_fl.enrol(lines["north"])


def test_a_coordinator_that_enrols_a_key_of_its_own_changes_the_phrase(stack, tmp_path, capsys):
    """It shows west the true roster, and the others one in which it stands in for west."""
    config = study_of(*NAMES)
    keys = {name: secure_fl.keygen(name).split()[1] for name in NAMES}
    crooked = Coordinator(stack, tmp_path / "crooked")
    lines = crooked.invite(config)
    crooked.start(config)
    enrol_key(Destination(crooked.url), Invitation.parse(lines["west"]), Identity.generate())
    for name in ("north", "south"):
        secure_fl.enrol(lines[name])
    offer("west", keyed(config, keys))
    shown, true = proposal("north"), studies.list_studies(site_home("west"))[0].phrase
    assert shown.phrase == proposal("south").phrase != true == roster_phrase(keys)
    assert len(true.split()) == 15
    approve = ["approve", shown.hash, "--site", "north", "--data", "phantom:1", "--yes"]
    assert main([*approve, "--phrase", true]) == 2
    assert "do not approve" in capsys.readouterr().err
    assert proposal("north").state == "proposed"
    assert roster_phrase(keys | {"east": str(Identity.generate().public)}) != true


def test_a_corrected_study_arrives_as_a_difference_and_needs_a_new_approval(
    stack, tmp_path, capsys
):
    coordinator = enrolled(stack, tmp_path / "out", study_of(*NAMES))
    secure_fl.save_dataset("other", site="north", data="phantom:9")
    secure_fl.approve(first := proposal("north").hash, site="north", data="phantom:1")
    secure_fl.decline(proposal("south").hash, site="south")
    proposal("north")
    states = read_invitations(coordinator.out).state_of
    assert list(map(states, NAMES)) == ["approved", "declined", "enrolled"]

    coordinator.start(study_of(*NAMES, seed=7))
    corrected = until(lambda: (found := proposal("north")).hash != first and found)
    assert (corrected.state, proposal("south").state) == ("proposed", "proposed")
    assert set(map(read_invitations(coordinator.out).state_of, NAMES)) == {"enrolled"}
    assert main(["approve", corrected.hash, "--site", "north", "--yes"]) == 0
    shown = capsys.readouterr().out
    assert f"Differences from the study {first[:12]}" in shown
    assert "  seed: 0 -> 7\nData        phantom:1\n" in shown
    assert "confirmed these very sites and keys before" in shown


def test_a_second_study_of_the_same_sites_needs_no_invitation(stack, tmp_path):
    coordinator = enrolled(stack, tmp_path / "out", study_of(*NAMES))
    first = proposal("north")
    until((coordinator.out / "proposed.yaml").exists)
    assert load_config(coordinator.out / "proposed.yaml").digest().hex() == first.hash
    coordinator.stop()
    second = load_config(coordinator.out / "proposed.yaml", ["about.title=Second"])
    coordinator.out = tmp_path / "second"
    coordinator.start(second)
    found = until(lambda: (each := proposal("north")).title and each)
    assert (found.state, found.phrase) == ("proposed", first.phrase)


def keyed(config, keys):
    sites = tuple(site.model_copy(update={"key": keys[site.name]}) for site in config.sites)
    return config.model_copy(update={"sites": sites})


def offer(site, config, url=URL, **changes):
    """Store what a coordinator would have sent. Nothing is asked of `url`."""
    sent = Proposal.of(config, site).model_copy(update=changes)
    add_coordinator(site_home(site), url, None)
    keep_proposal(site_home(site), url, sent)
    return sent.study


@pytest.fixture
def config():
    return keyed(study_of(*NAMES), {name: secure_fl.keygen(name).split()[1] for name in NAMES})


def test_a_proposal_runs_no_code_and_reads_no_data_until_it_is_approved(
    stack, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (scans := tmp_path / "scans").mkdir()
    (scans / "__init__.py").write_text("open('ran', 'w')\n")
    (scans / "manifest.csv").write_text("image,label\n")
    code = {"training": {"loss": "scans:loss"}, "model": {"backbone": "scans:network"}}
    config = study_of(*NAMES, **code, about={"title": "\x1b[2J\nPhrase      forged"})
    touched, watching = [], [True]
    stack.callback(watching.clear)

    def watch(event, arguments):
        if (
            watching
            and event in ("open", "os.listdir", "os.scandir")
            and "scans" in str(arguments[0])
        ):
            touched.append(arguments[0])

    secure_fl.keygen("north")
    secure_fl.save_dataset("own", site="north", data=scans)
    sys.addaudithook(watch)
    enrolled(stack, tmp_path / "out", config)
    service, name = Service(stack, "north"), proposal("north").hash
    until(lambda: service.has_said(f"proposes the study {name[:12]}"))
    assert main(["studies", name, "--site", "north"]) == 0
    for command in (
        ["approve", name],
        ["approve", name, "--loosen"],
        ["check", name],
        ["join", name],
    ):
        assert main([*command, "--site", "north"]) == 2
    service.stop()
    assert (touched, service.started, (tmp_path / "ran").exists()) == ([], {}, False)
    approval = decisions.approve(site_home("north"), name, loosen=True)
    assert all("@sha256:" in entry for entry in approval.model_code) and touched
    assert not (tmp_path / "ran").exists()


def test_a_proposals_text_forges_no_line(config, capsys):
    about = config.about.model_copy(update={"title": "\x1b[2J\nPhrase      forged"})
    name = offer("north", config.model_copy(update={"about": about}))
    assert main(["approve", name, "--site", "north", "--data", "phantom:1", "--yes"]) == 0
    assert main(["studies", name, "--site", "north", "--offline"]) == 0
    shown = capsys.readouterr().out
    assert ("\x1b" in shown, shown.count("\nPhrase ")) == (False, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda settings: settings.update(engine="ray"),
        lambda settings: settings["sites"][0].update(data="/etc"),
        lambda settings: settings["sites"][0].update(layout={"patient": "none"}),
        lambda settings: settings["sites"][0].update(key=str(Identity.generate().public)),
        lambda settings: settings["model"].update(weights="/srv/scans"),
        lambda settings: settings.pop("dp"),
        lambda settings: settings.update(rounds=10**9),
        lambda settings: settings.update(sites=settings["sites"] * 1000),
        lambda settings: settings.update(sites=[1]),
    ],
)
def test_a_proposal_with_more_or_less_than_its_hash_covers_cannot_be_approved(config, change):
    change(sent := config.agreed())
    name = offer("north", config, settings=sent)
    (study,) = studies.list_studies(site_home("north"))
    assert (study.state, study.config) == ("unusable", None)
    with pytest.raises(InputError, match="author"):
        secure_fl.approve(name, site="north", data="phantom:1")


@pytest.mark.parametrize("value", ["[" * 190 + "]" * 190, "NaN", '"' + "x" * 2**20 + '"'], ids=len)
def test_a_proposal_that_could_not_be_stored_is_not_taken(value):
    with pytest.raises(ValueError):
        Proposal.model_validate_json(f'{{"release": "1", "settings": {{"seed": {value}}}}}')


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.data())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_value_in_a_proposal_is_reviewed_or_refused_and_never_crashes(config, data):
    section = sent = json.loads(json.dumps(config.agreed()))
    section = data.draw(st.sampled_from([sent, sent["dp"], sent["model"], sent["sites"][1]]))
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(_JSON)
    name = offer("north", config, settings=sent)
    try:
        assert decisions.review(site_home("north"), name, data="phantom:1").study == name
    except InputError:
        assert studies.find_study(site_home("north"), name).state in ("unusable", "enrolling")


def test_another_coordinator_cannot_take_over_an_approved_study(config):
    name = offer("north", config)
    secure_fl.approve(name, site="north", data="phantom:1")
    offer("north", config, "http://127.0.0.1:1")
    (study,) = studies.list_studies(site_home("north"))
    assert (study.state, study.coordinator) == ("approved", URL)


def test_a_local_model_is_the_sites_own_copy(config, tmp_path):
    model = config.model.model_copy(update={"weights": "/at/the/author"})
    name = offer("north", config.model_copy(update={"model": model}))
    options = {"site": "north", "data": "phantom:1", "loosen": True}
    with pytest.raises(InputError, match="--weights"):
        secure_fl.approve(name, **options)
    (copy := tmp_path / "start.pt").touch()
    secure_fl.approve(name, **options, weights=copy)
    approved, _ = studies.approved_study(site_home("north"), name)
    assert (approved.model.weights, approved.digest().hex()) == (str(copy), name)


def test_only_a_whole_hash_approves_a_proposal_that_nobody_is_shown(config, capsys):
    name, options = offer("north", config), {"site": "north", "data": "phantom:1"}
    assert main(["approve", name[:12], "--site", "north", "--data", "phantom:1", "--yes"]) == 2
    assert "all 64 digits" in capsys.readouterr().err
    with pytest.raises(InputError, match="all 64 digits"):
        secure_fl.approve(name[:63], **options)
    assert studies.find_study(site_home("north"), name).state == "proposed"
    secure_fl.approve(name[:8], **options, confirm=lambda update: None)
    assert studies.find_study(site_home("north"), name).state == "approved"


def test_a_coordinator_cannot_go_on_with_an_earlier_version_of_a_revoked_study(config):
    home, names = site_home("north"), []
    for seed, url in ((1, "http://127.0.0.1:1"), (2, URL), (3, URL), (4, URL)):
        names.append(offer("north", config.model_copy(update={"seed": seed}), url))
        secure_fl.approve(names[-1], site="north", data="phantom:1")

    def approved():
        return [studies.find_study(home, name).state == "approved" for name in names]

    decisions.revoke(home, names[1])
    assert approved() == [True, False, True, True]
    decisions.revoke(home, names[3])
    offer("north", config.model_copy(update={"seed": 3}))
    assert approved() == [True, False, False, False]


@pytest.mark.parametrize(
    "weights", ["../runs/first/in-house", "x/../../model", "~/model", "x" * 300], ids=len
)
def test_a_proposal_names_no_path_at_the_site(config, weights):
    model = config.model.model_copy(update={"weights": weights})
    name = offer("north", config.model_copy(update={"model": model}))
    assert "`model.weights` is a path" in studies.find_study(site_home("north"), name).problem


def test_a_proposal_cannot_keep_the_accountant_busy(config):
    dp = config.dp.model_dump() | {"method": "separate"}
    sites = [
        {"name": f"s{n}", "dp": dp | {"epsilon": 1 + n / 100}} for n in range(MOST_DP_SETTINGS + 1)
    ]
    fields = config.model_dump() | {"dp": dp, "sites": [*config.sites, *sites]}
    name = offer("north", config.model_validate(fields))
    assert "different `dp` sections" in studies.find_study(site_home("north"), name).problem


def test_a_proposal_that_breaks_the_comparison_with_a_run_hides_no_other_study(config, monkeypatch):
    secure_fl.approve(approved := offer("north", config), site="north", data="phantom:1")
    other = offer("north", config.model_copy(update={"seed": 5}), "http://127.0.0.1:1")
    monkeypatch.setattr(
        studies.Enrolment, "resuming", lambda self: int("x") if self.config.seed == 5 else self
    )
    states = {each.hash: each.state for each in studies.list_studies(site_home("north"))}
    assert states == {approved: "approved", other: "unusable"}

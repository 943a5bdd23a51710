"""Setting a site up: `keygen`, one study file with everyone's key, `approve`."""

import io

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.config.rehearsal import rehearsed
from secure_fl.crypto.identity import Identity
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import Refusal
from secure_fl.federation.resumed import resumed
from secure_fl.federation.steps import OpenSite
from secure_fl.gate.record import RecordFile, RunRecord
from secure_fl.network.keys import fingerprint, study_keys
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.opening import Sites
from secure_fl.site.terms import policy_for, require_own_data
from secure_fl.storage.home import site_home
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy
from secure_fl.storage.policy_file import load_policy, write_policy
from secure_fl.storage.site_state import write_site_state
from tests.studies import site_name, tiny_study

SITE = "site-a"
RUN = "20260101-000000-0123abcd"


@pytest.fixture
def study(tmp_path):
    keys = {i: {"key": secure_fl.keygen(site_name(i)).split()[1]} for i in range(3)}
    (tmp_path / "study.yaml").write_text(tiny_study(at=keys, dp={"epsilon": 4}).model_dump_json())
    return tmp_path / "study.yaml"


def approve(study, *options):
    return main(["approve", str(study), "--site", SITE, *options])


def policy_text():
    return (site_home(SITE) / "policy.yaml").read_text()


def admitted(study, *changes):
    return Enrolment(SITE, load_config(study, changes), site_home(SITE)).admit()[1]


def edit_policy(old, new):
    assert old in policy_text()
    (site_home(SITE) / "policy.yaml").write_text(policy_text().replace(old, new))


def stored():
    return {path: path.read_bytes() for path in site_home(SITE).rglob("*") if path.is_file()}


def write_by_hand(study, **terms):
    config = load_config(study)
    partners = {"roster": study_keys(config), "cohorts": config.cohort_members}
    write_policy(site_home(SITE), Policy(site=SITE, epsilon_cap=8, **partners, **terms))


def begin(study, data, stage="joined"):
    """Leave what a run of the study on this data would. Under `run` it has no `stage`."""
    config = load_config(study, [f"sites.0.data={data}"])
    enrolment = Enrolment(SITE, config, site_home(SITE))
    if stage:
        enrolment.record(RUN, stage)
    enrolment.folder(RUN).mkdir(parents=True)
    write_site_state(RunPlace(site_home(SITE), enrolment.folder(RUN), RUN), SITE, config)
    return enrolment.folder(RUN)


def data_on_resuming(folder, study, *changes):
    config, home = load_config(study, changes), site_home(SITE)
    require_own_data(home, config, folder, policy := policy_for(home, config, folder))
    return policy.data


def test_an_approved_study_is_admitted_and_the_policy_stays_as_it_was(study, capsys):
    before = policy_text()
    assert (approve(study, "--yes"), policy_text()) == (0, before)
    config, shown, policy = load_config(study), capsys.readouterr().out, admitted(study)
    assert all(fingerprint(site.key) in shown for site in config.sites)
    assert config.digest().hex() in shown
    assert policy.configurations == (config.digest().hex(),)
    assert (policy.require_dp, policy.epsilon_cap, policy.share_metrics) == (True, 8, False)
    assert Enrolment(SITE, rehearsed(config), site_home(SITE)).admit()[1] == policy
    with pytest.raises(ConfigError, match="has not approved"):
        admitted(study, "seed=5")


def test_joining_before_approving_names_the_missing_step(study):
    with pytest.raises(ConfigError, match="`secure-fl approve`"):
        Enrolment(SITE, load_config(study), site_home(SITE)).admit()


def test_keygen_shows_the_fingerprint_that_partners_will_see(study, capsys):
    assert main(["keygen", SITE]) == 0
    assert fingerprint(load_config(study).site(SITE).key) in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_nothing_is_written_without_confirmation(study, monkeypatch, terminal):
    monkeypatch.setattr("sys.stdin", ended := io.StringIO())
    monkeypatch.setattr(ended, "isatty", lambda: terminal)
    before = stored()
    assert (approve(study), stored()) == (2, before)


@pytest.mark.parametrize(
    ("changes", "terms"),
    [
        (["dp=null"], ["require_dp", "epsilon_cap"]),
        (["dp.epsilon=9"], ["epsilon_cap"]),
        (["cohort_size=1", "allow_peer_visibility=true"], ["smallest_cohort"]),
        (["model.backbone=clinic:network"], ["model_code"]),
        (["model.weights=./medsam"], ["model_weights"]),
    ],
)
def test_terms_are_loosened_only_on_request(study, capsys, changes, terms):
    before = stored()
    assert (approve(study, "--yes", "--set", *changes), stored()) == (2, before)
    assert f"({', '.join(terms)})" in capsys.readouterr().err
    assert approve(study, "--yes", "--loosen", "--set", *changes) == 0
    admitted(study, *changes)
    assert approve(study, "--yes", "--set", *changes, "seed=5") == 2


@pytest.mark.parametrize(
    ("changes", "warned"),
    [
        (["rounds=3"], False),
        (["dp=null"], True),
        (["dp=null", "sites.1.dp={epsilon: 4}"], True),
        (["dp=null", "sites.0.dp={epsilon: 4}"], False),
        (["dp=null", "merge=none"], False),
    ],
)
def test_a_site_without_dp_is_told_what_its_peers_can_learn_before_it_is_asked(
    study, capsys, changes, warned
):
    assert approve(study, "--loosen", "--set", *changes) == 2
    shown = capsys.readouterr()
    assert "nothing was changed" in shown.err
    assert ("whether this site trained on it" in shown.out) == warned


def test_a_second_study_with_other_data_and_partners_changes_nothing_about_the_first(
    study, tmp_path, capsys
):
    (lungs := tmp_path / "lüngs: #1.csv").touch()
    (blood := tmp_path / "blood.csv").touch()
    secure_fl.approve(study, site=SITE, data=lungs)
    first = admitted(study)
    other = [f"sites.1.key={Identity.generate().public}", "sites.2.name=far"]
    assert approve(study, "--yes", "--data", str(blood), "--set", *other) == 0
    (changed,) = (line for line in capsys.readouterr().out.splitlines() if "CHANGED" in line)
    assert "site-b" in changed
    assert (admitted(study), first.data) == (first, str(lungs))
    second = admitted(study, *other)
    assert (second.data, "far" in second.roster) == (str(blood), True)


def test_without_data_a_study_keeps_its_own_and_a_new_one_is_never_given_a_guess(study, capsys):
    assert approve(study, "--yes", "--data", "phantom:7") == 0
    assert approve(study, "--yes", "--set", "seed=5") == 0
    assert admitted(study, "seed=5").data == "phantom:7"
    assert approve(study, "--yes", "--data", "phantom:8", "--set", "seed=5") == 0
    assert "phantom:8  CHANGED from phantom:7" in capsys.readouterr().out
    begin(study, "phantom:7")
    for same in ("rounds=9", "training.batch_size=1"):
        assert approve(study, "--yes", "--set", same) == 0
        assert admitted(study, same).data == "phantom:7"
    assert approve(study, "--yes", "--set", "seed=6") == 2
    assert "several datasets" in capsys.readouterr().err


def test_a_run_that_has_begun_gets_other_data_only_on_request(study, capsys):
    assert approve(study, "--yes", "--data", "phantom:7") == 0
    begin(study, "phantom:7")
    assert approve(study, "--yes", "--data", "phantom:8") == 2
    assert "--replace-data" in capsys.readouterr().err
    assert admitted(study).data == "phantom:7"
    assert approve(study, "--yes", "--data", "phantom:8", "--replace-data") == 0
    assert admitted(study).data == "phantom:8"


@pytest.mark.parametrize("alike", ["rounds=9", "sites.2.name=far", "training.batch_size=1"])
def test_a_study_on_other_data_continues_no_run_however_alike_they_are(study, alike):
    assert approve(study, "--yes", "--data", "phantom:7") == 0
    begin(study, "phantom:7")
    assert approve(study, "--yes", "--data", "phantom:8", "--set", alike) == 0
    second = Enrolment(SITE, load_config(study, [alike]), site_home(SITE))
    assert second.resuming().run_folder() is None
    assert (admitted(study).data, second.admit()[1].data) == ("phantom:7", "phantom:8")
    # Under `run`, it is the driver that names the run.
    with pytest.raises(Refusal, match="other data"):
        Sites().open(SITE, OpenSite(run=RUN, config=without_paths(second.config)))
    assert approve(study, "--yes", "--replace-data", "--set", alike) == 0
    assert second.resuming().run_folder().name == RUN


def test_a_run_that_a_driver_began_gets_other_data_only_on_request(study):
    assert approve(study, "--yes", "--data", "phantom:7") == 0
    folder = begin(study, "phantom:7", stage=None)
    assert approve(study, "--yes", "--data", "phantom:8", "--replace-data") == 0
    assert data_on_resuming(folder, study) == "phantom:8"
    assert approve(study, "--yes", "--data", "phantom:9") == 2


def test_a_run_that_a_driver_began_takes_more_rounds_once_they_are_approved_again(study):
    for rounds in (9, load_config(study).rounds):
        assert approve(study, "--yes", "--set", f"rounds={rounds}") == 0
    begin(study, admitted(study).data, stage=None)
    assert approve(study, "--yes", "--set", "rounds=9") == 0
    assert len(admitted(study, "rounds=9").configurations) == 1


def test_a_file_that_could_extend_a_drivers_run_may_also_start_anew(study):
    study.write_text((config := load_config(study, ["seed=3"])).model_dump_json())
    folder = begin(study, config.site(SITE).data, stage=None)
    longer = tiny_study(
        at={i: {"key": site.key} for i, site in enumerate(config.sites)}, rounds=9, dp=config.dp
    )
    extended = resumed(config, longer)
    assert extended.digest() != longer.digest()
    secure_fl.approve(longer, site=SITE)
    for each, place in ((longer, None), (extended, folder)):
        assert each.digest().hex() in policy_for(site_home(SITE), each, place).configurations


@pytest.mark.parametrize("options", [(), ("--data", "phantom:8")])
def test_data_approved_for_a_second_run_never_reaches_the_first_unasked(study, options):
    assert approve(study, "--yes", "--data", "phantom:7") == 0
    folder = begin(study, "phantom:7", "finished")
    assert approve(study, "--yes", "--data", "phantom:8") == 0
    assert approve(study, "--yes", *options, "--set", "rounds=9") == 0
    if options:
        with pytest.raises(Refusal, match="other data"):
            data_on_resuming(folder, study, "rounds=9")
    else:
        assert data_on_resuming(folder, study, "rounds=9") == "phantom:7"
    assert approve(study, "--yes", *options) == 0
    assert policy_for(site_home(SITE), load_config(study)).data == "phantom:8"
    with pytest.raises(Refusal, match="other data"):
        data_on_resuming(folder, study)


@pytest.mark.parametrize("other_approvals", [False, True])
def test_a_revoked_study_is_refused_though_the_policy_once_allowed_any(study, other_approvals):
    write_by_hand(study, data="phantom:7")
    assert approve(study, "--yes") == 0
    listed = admitted(study).configurations
    record = RunRecord(first_batch=1, first_listed=listed)
    RecordFile(begin(study, "phantom:7"), record).update(hashes=listed)
    if other_approvals:
        assert approve(study, "--yes", "--set", "seed=5") == 0
    (site_home(SITE) / "approvals" / f"{listed[0]}.json").unlink()
    for changes in ([], ["seed=6"]):
        with pytest.raises(ConfigError, match="has not approved"):
            admitted(study, *changes)


def test_exceptions_and_shared_metrics_belong_to_one_study(study, capsys):
    assert approve(study, "--yes", "--loosen", "--share-metrics", "--set", "dp=null") == 0
    assert "go to the coordinator" in capsys.readouterr().out
    assert approve(study, "--yes", "--set", "dp.epsilon=50") == 2
    assert approve(study, "--yes") == 0
    loose, later = admitted(study, "dp=null"), admitted(study)
    assert (loose.require_dp, loose.epsilon_cap, loose.share_metrics) == (False, None, True)
    assert (later.require_dp, later.epsilon_cap, later.share_metrics) == (True, 8, False)


@pytest.mark.parametrize("epsilon", [4, 9])
def test_a_policy_made_stricter_binds_the_approved_studies_and_ends_their_exceptions(
    study, epsilon
):
    assert approve(study, "--yes", "--loosen", "--set", f"dp.epsilon={epsilon}") == 0
    edit_policy("epsilon_cap: 8", "epsilon_cap: 3")
    with pytest.raises(ConfigError, match="above its cap"):
        admitted(study, f"dp.epsilon={epsilon}")


def test_a_study_that_the_policy_lists_keeps_the_policys_data_and_partners(study):
    write_by_hand(study, data="phantom:7", configurations=(load_config(study).digest().hex(),))
    first = admitted(study)
    assert approve(study, "--yes", "--data", "phantom:8", "--set", "sites.2.name=far") == 0
    assert admitted(study) == first == load_policy(site_home(SITE))


def test_a_policy_that_allows_any_study_keeps_only_its_begun_runs_once_one_is_approved(study):
    write_by_hand(study, data="phantom:7")
    admitted(study, "seed=6")
    begin(study, "phantom:7")
    assert approve(study, "--yes", "--data", "phantom:8", "--set", "seed=5") == 0
    assert admitted(study).data == "phantom:7"
    with pytest.raises(ConfigError, match="has not approved"):
        admitted(study, "seed=6")


def test_a_run_stops_if_its_policy_has_since_been_given_another_studys_data(study):
    listed = (load_config(study).digest().hex(), "0" * 64)
    write_by_hand(study, data="phantom:8", configurations=listed)
    begin(study, "phantom:7")
    with pytest.raises(InputError, match="its own data again"):
        admitted(study)
    assert approve(study, "--yes") == 0
    assert admitted(study).data == "phantom:7"


def test_a_longer_study_replaces_the_shorter_only_if_approved_after_the_run_began(study):
    secure_fl.approve(study, site=SITE)
    secure_fl.approve(study, site=SITE, overrides={"rounds": 9})
    assert len(admitted(study).configurations) == 2
    assert len(admitted(study, "rounds=9").configurations) == 2
    begin(study, admitted(study).data)
    secure_fl.approve(study, site=SITE, overrides={"rounds": 9})
    assert len(admitted(study, "rounds=9").configurations) == 1


def test_an_approval_that_is_deleted_or_copied_to_another_hash_allows_nothing(study):
    secure_fl.approve(study, site=SITE)
    (file,) = (site_home(SITE) / "approvals").iterdir()
    copy = file.rename(file.with_stem(load_config(study, ["seed=5"]).digest().hex()))
    with pytest.raises(ConfigError, match="do not agree"):
        admitted(study, "seed=5")
    copy.unlink()
    with pytest.raises(ConfigError, match="`secure-fl approve`"):
        admitted(study)


def test_title_settings_and_differences_are_shown_and_forge_no_line(study, capsys):
    about = {"about.title": "Lungs", "about.purpose": "Care\nData        elsewhere"}
    secure_fl.approve(study, site=SITE, overrides=about)
    assert approve(study, "--yes", "--set", "about.title=Lungs 2", "dp.epsilon=5") == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"Title       Lungs 2", "  dp.epsilon: 5.0", "  dp.epsilon: 4.0 -> 5.0"} <= set(lines)
    assert any(line.startswith('Differences from "Lungs"') for line in lines)
    assert sum(line.startswith("Data ") for line in lines) == 1


def test_check_of_a_site_reads_the_data_that_it_approved(study, capsys):
    absent = ["--set", "sites.0.data=absent.csv"]
    check = ["check", str(study), "--site", SITE, "--data-only", *absent]
    assert main(check) == 2
    assert approve(study, "--yes", "--data", load_config(study).site(SITE).data, *absent) == 0
    assert main(check) == 0
    assert "the data that it approved" in capsys.readouterr().out


def test_study_with_a_wrong_or_missing_key_or_absent_data_is_refused(study):
    for options, text in (
        ({"overrides": {"sites.0.key": str(Identity.generate().public)}}, "another key"),
        ({"overrides": {"sites.2.key": None}}, "no `key` is given for site-c"),
        ({"data": "absent.csv"}, "--data"),
    ):
        with pytest.raises(InputError, match=text):
            secure_fl.approve(study, site=SITE, **options)
    with pytest.raises(InputError, match="not in the study"):
        secure_fl.approve(study, site="../site-a")

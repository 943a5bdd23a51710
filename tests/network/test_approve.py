"""Setting a site up: `keygen`, one study file with everyone's key, `approve`."""

import io

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.crypto.identity import Identity
from secure_fl.errors import ConfigError, InputError
from secure_fl.network.keys import fingerprint
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import site_home
from secure_fl.storage.policy_file import load_policy
from tests.studies import site_name, tiny_study

SITE = "site-a"


@pytest.fixture
def study(tmp_path):
    keys = {i: {"key": secure_fl.keygen(site_name(i)).split()[1]} for i in range(3)}
    (tmp_path / "study.yaml").write_text(tiny_study(at=keys, dp={"epsilon": 4}).model_dump_json())
    return tmp_path / "study.yaml"


def approve(study, *options):
    return main(["approve", str(study), "--site", SITE, *options])


def policy_text():
    return (site_home(SITE) / "policy.yaml").read_text()


def test_starter_policy_is_filled_in_and_then_admits_the_study(study, capsys):
    comments = [line for line in policy_text().splitlines() if line.startswith("#")]
    assert approve(study, "--yes") == 0
    config, shown = load_config(study), capsys.readouterr().out
    assert all(fingerprint(site.key) in shown for site in config.sites)
    assert config.digest().hex() in shown
    _, policy = Enrolment(SITE, config, site_home(SITE)).admit()
    assert policy.configurations == (config.digest().hex(),)
    assert (policy.require_dp, policy.epsilon_cap, policy.share_metrics) == (True, 8, False)
    assert [line for line in policy_text().splitlines() if line.startswith("#")] == comments
    before = policy_text()
    assert (approve(study, "--yes"), policy_text()) == (0, before)


def test_joining_before_approving_names_the_missing_step(study):
    with pytest.raises(ConfigError, match="`secure-fl approve` fills in"):
        Enrolment(SITE, load_config(study), site_home(SITE)).admit()


def test_keygen_shows_the_fingerprint_that_partners_will_see(study, capsys):
    assert main(["keygen", SITE]) == 0
    assert fingerprint(load_config(study).site(SITE).key) in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_nothing_is_written_without_confirmation(study, monkeypatch, terminal):
    monkeypatch.setattr("sys.stdin", ended := io.StringIO())
    monkeypatch.setattr(ended, "isatty", lambda: terminal)
    before = policy_text()
    assert (approve(study), policy_text()) == (2, before)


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
    before = policy_text()
    assert (approve(study, "--yes", "--set", *changes), policy_text()) == (2, before)
    assert f"({', '.join(terms)})" in capsys.readouterr().err
    assert approve(study, "--yes", "--loosen", "--set", *changes) == 0
    Enrolment(SITE, load_config(study, changes), site_home(SITE)).admit()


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


def test_second_study_keeps_the_data_and_the_first_hash_and_shows_a_changed_key(
    study, tmp_path, capsys
):
    (scans := tmp_path / "scäns: #1.csv").touch()
    secure_fl.approve(study, site=SITE, data=scans)
    (site_home(SITE) / "policy.yaml").write_bytes(policy_text().replace("\n", "\r\n").encode())
    assert approve(study, "--yes", "--set", f"sites.1.key={Identity.generate().public}") == 0
    (changed,) = (line for line in capsys.readouterr().out.splitlines() if "CHANGED" in line)
    assert "site-b" in changed
    policy = load_policy(site_home(SITE))
    assert (policy.data, len(policy.configurations)) == (str(scans), 2)
    with pytest.raises(ConfigError, match="other keys"):
        Enrolment(SITE, load_config(study), site_home(SITE)).admit()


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

"""A site's named datasets: how each is read, and which ledger its patients have."""

import contextlib

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.errors import InputError
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import Refusal
from secure_fl.federation.steps import OpenSite
from secure_fl.network.keys import study_keys
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.opening import Sites
from secure_fl.storage.home import site_home
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy
from secure_fl.storage.policy_file import write_policy
from secure_fl.storage.site_state import read_site_state, write_site_state
from tests.network.consortium import DP
from tests.network.kit import ThreadJob
from tests.studies import site_name, tiny_study

SITE, RUN = "site-a", "20260101-000000-00000001"
WRONG, RIGHT = {"label_map": {1: "background"}}, {"label_map": {1: "organ"}}


def study(own=None, **settings):
    at = {i: {"key": secure_fl.keygen(site_name(i)).split()[1]} for i in range(3)}
    return tiny_study(
        at=at | {0: at[0] | (own or {})}, **{"dp": DP, "merge": "average", **settings}
    )


def read_as(config, site=SITE):
    enrolment = Enrolment(site, config, site_home(site))
    return enrolment.as_read(enrolment.admit()[1]).site(site).label_map


def opened(config, run=RUN):
    request = OpenSite(run=run, config=without_paths(config))
    return contextlib.closing(Sites(lambda _: ThreadJob()).open(SITE, request))


def dataset(*options):
    return main(["dataset", *options[:1], "--site", SITE, *options[1:]])


def test_correcting_one_sites_labels_in_the_file_concerns_no_other_site():
    wrong, right = study(WRONG), study(RIGHT)
    assert wrong.digest() == right.digest()
    for site in wrong.site_names:
        secure_fl.approve(wrong, site=site)
    assert read_as(right, "site-b") is None
    with pytest.raises(InputError, match="No other site needs to"):
        read_as(right)
    secure_fl.approve(right, site=SITE)
    assert (read_as(right), len(secure_fl.datasets(site=SITE))) == ({"1": "organ"}, 1)


def test_a_corrected_dataset_outweighs_the_file_and_reaches_the_job(capsys):
    secure_fl.approve(config := study(WRONG), site=SITE)
    (own,) = secure_fl.datasets(site=SITE)
    assert dataset(own.name, "--set", "label_map={1: organ}", "ignore_values=[255]") == 0
    assert '  label_map: {"1": "organ"}' in capsys.readouterr().out
    secure_fl.approve(config, site=SITE)
    with opened(config):
        read = read_site_state(site_home(SITE) / "runs" / RUN).config.site(SITE)
    assert (read.label_map, read.ignore_values) == ({"1": "organ"}, (255,))


def test_a_second_study_that_reads_the_same_data_otherwise_leaves_the_first_alone():
    first = study(RIGHT)
    second = study({"label_map": {1: "liver"}}, classes=["background", "liver"])
    third = study(classes=["background", "spleen"])
    for each in (first, second, third):
        secure_fl.approve(each, site=SITE)
    assert list(map(read_as, (first, second, third))) == [{"1": "organ"}, {"1": "liver"}, None]
    name = secure_fl.datasets(site=SITE)[0].name
    with pytest.raises(InputError, match="does not fit"):
        secure_fl.approve(second, site=SITE, dataset=name)
    with pytest.raises(InputError, match="would not fit"):
        secure_fl.save_dataset(name, site=SITE, settings={"label_map": {1: "liver"}})


def test_a_driver_cannot_change_how_a_site_reads_its_data():
    config, home = study(), site_home(SITE)
    partners = {"roster": study_keys(config), "cohorts": config.cohort_members}
    listed = {"configurations": (config.digest().hex(),), "data": "phantom:1:8", "epsilon_cap": 8}
    write_policy(home, Policy(site=SITE, **partners, **listed))
    for _ in ("by policy.yaml", "by an approval"):
        for own in (RIGHT, {"layout": {"patient": "none"}}):
            with pytest.raises(Refusal, match="approve"):
                opened(study(own))
        secure_fl.approve(config, site=SITE)


@pytest.mark.parametrize(
    "options",
    [
        ("../up", "--data", "phantom:1"),
        ("new",),
        ("new", "--set", "ignore_values=1"),
        ("new", "--data", "absent"),
        ("used", "--set", "role=test_only"),
        ("used", "--set", "layout.image=../x"),
        ("used", "--set", "label_map=[1]"),
        ("used", "--data", "phantom:2"),
        ("used", "--remove"),
    ],
)
def test_a_wrong_change_to_a_dataset_is_refused_and_changes_nothing(options):
    config = study()
    secure_fl.save_dataset("used", site=SITE, data="phantom:1")
    secure_fl.approve(config, site=SITE, dataset="used")
    before = secure_fl.datasets(site=SITE)
    assert (dataset(*options), secure_fl.datasets(site=SITE)) == (2, before)


def test_a_separate_dataset_has_a_ledger_of_its_own_for_good():
    first, second, third = (study(dp={**DP, "epsilon": 7}, seed=seed) for seed in range(3))
    home, runs = site_home(SITE), [RUN[:-1] + digit for digit in "123"]
    secure_fl.approve(first, site=SITE, data="phantom:1:8")
    assert dataset("children", "--data", "phantom:2:8", "--separate") == 0
    secure_fl.approve(second, site=SITE, dataset="children")
    for config, run in zip((first, second), runs, strict=False):
        with opened(config, run) as gate:
            assert all(gate._outlet.budget.charge("gradients", round_) for round_ in (1, 2))
            gate.journal.sync()
    for folder, run in zip((home, home / "separate" / "children"), runs, strict=False):
        assert {entry.run for entry in read_ledger(folder / "ledger").entries} == {run}
        assert (folder / "runs" / run).is_dir()
    assert "budget of the dataset children: all runs have spent" in str(secure_fl.status(home))
    for folder in (home, home / "separate" / "children"):
        findings = secure_fl.audit_run(folder, leakage=False).findings
        assert "separate_datasets" in {each.code for each in findings}

    # Neither a second name for the same data, nor undoing the declaration, brings a new budget.
    secure_fl.save_dataset("again", site=SITE, data="phantom:2:8")
    secure_fl.approve(third, site=SITE, dataset="again")
    with pytest.raises(Refusal, match="cap"):
        opened(third, runs[2])
    assert dataset("children", "--no-separate") == 2
    assert dataset("spent", "--data", "phantom:1:8", "--separate") == 2
    secure_fl.approve(first, site=SITE, dataset="children", replace_data=True)
    with pytest.raises(Refusal, match="another ledger"):
        opened(first, runs[0])


def test_a_home_of_release_0_2_0_has_its_data_as_a_dataset_and_its_study_can_be_revoked(tmp_path):
    (data := tmp_path / "lungs").mkdir()
    config, home = study({**RIGHT, "data": str(data)}), site_home(SITE)
    partners = {"roster": study_keys(config), "cohorts": config.cohort_members, "epsilon_cap": 8}
    name = config.digest().hex()
    write_policy(home, Policy(site=SITE, data=str(data), configurations=(name,), **partners))
    (folder := home / "runs" / RUN).mkdir(parents=True)
    write_site_state(RunPlace(home, folder, RUN), SITE, config)
    Enrolment(SITE, config, home).record(RUN, "joined")
    policy = (home / "policy.yaml").read_text()

    (own,) = secure_fl.datasets(site=SITE)
    assert (own.name, own.data, own.reading.label_map) == ("lungs", str(data), {"1": "organ"})
    secure_fl.approve(later := study(seed=1), site=SITE)
    assert (read_as(later), secure_fl.datasets(site=SITE)) == ({"1": "organ"}, [own])
    assert [(s.state, s.run) for s in secure_fl.studies(site=SITE)][1:] == [("approved", folder)]
    secure_fl.revoke(name, site=SITE)
    with pytest.raises(InputError, match="revoked"):
        read_as(config)
    assert (home / "policy.yaml").read_text() == policy

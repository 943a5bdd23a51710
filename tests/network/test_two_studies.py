"""One hospital in two studies at once, each with its own coordinator, partners and data."""

import contextlib
import shutil
import threading

import pytest

import secure_fl
from secure_fl.data.layouts.split import keep
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import Refusal
from secure_fl.federation.steps import OpenSite
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.privacy.spending import open_budget
from secure_fl.site.enrolment import joined_runs
from secure_fl.site.opening import Sites
from secure_fl.storage.approvals import data_of
from secure_fl.storage.home import site_home
from secure_fl.storage.site_state import read_site_state
from tests.network.kit import Deployment, ThreadJob, until
from tests.studies import site_name, tiny_study

SITE = "site-a"
DP = {"epsilon": 4, "steps": 1, "sample_rate": 1}


def study(**settings):
    keys = {i: {"key": secure_fl.keygen(site_name(i)).split()[1]} for i in range(3)}
    return tiny_study(**{"at": keys, "dp": DP, "merge": "average", "rounds": 2, **settings})


def with_key(config, key):
    sites = [s.model_copy(update={"key": key}) if s.name == SITE else s for s in config.sites]
    return config.model_copy(update={"sites": tuple(sites)})


def failed_checks(folder):
    findings = secure_fl.audit_run(folder, leakage=False).findings
    return [each.text for each in findings if each.level == "failure"]


def opened(config, number):
    secure_fl.approve(config, site=SITE)
    request = OpenSite(run=f"20260101-000000-0000000{number}", config=without_paths(config))
    return contextlib.closing(Sites(lambda _: ThreadJob()).open(SITE, request))


def test_a_site_serves_two_consortia_at_once_each_on_its_own_data(tmp_path, stack, monkeypatch):
    key, home = secure_fl.keygen(SITE).split()[1], site_home(SITE)
    consortia = {}
    for seed, data in enumerate(("phantom:7:12", "phantom:8:12")):
        plain = tiny_study(dp=DP, merge="average", rounds=2, seed=seed)
        consortia[data] = each = Deployment(stack, plain, tmp_path / str(seed))
        each.config = with_key(each.config, key)
        shutil.rmtree(each.home(SITE))
        each.home(SITE).symlink_to(home)
        with monkeypatch.context() as patch:
            patch.setenv("SECURE_FL_HOME", str(each.folder / "homes"))
            for site in each.config.site_names:
                secure_fl.approve(each.config, site=site, data=data if site == SITE else None)

    # Neither run gets past its first round until the other has been charged for its own.
    def wait_for_both(party, request, moment):
        if (party, request["step"], moment) == (SITE, "contribute", "after"):
            until(lambda: len({e.run for e in read_ledger(home / "ledger").entries}) == 2)
            shown.append(str(secure_fl.status(home)))
            if len(shown) <= 2:
                both.wait(300)

    shown, both = [], threading.Barrier(2)
    for each in consortia.values():
        each.on_step = wait_for_both
        each.start()
    for data, each in consortia.items():
        assert each.result().sites[SITE].rounds == 2
        joined = joined_runs(home).studies[each.config.digest().hex()]
        assert joined.stage == "finished"
        assert data_of(read_site_state(home / "runs" / joined.run)) == data
    assert "Also run" in shown[0]
    ledger = read_ledger(home / "ledger")
    assert sorted(entry.round for entry in ledger.entries) == [1, 1, 2, 2]
    assert 4 < epsilon(ledger.releases(), 1e-5) <= 8
    for run in (home / "runs").iterdir():
        assert failed_checks(run) == []


def test_a_study_does_not_begin_if_the_cap_cannot_also_pay_for_one_that_is_running():
    first, second = (study(dp={**DP, "epsilon": 7}, seed=seed) for seed in (0, 1))
    with opened(first, 1), pytest.raises(Refusal, match="still to come in run 2026"):
        opened(second, 2)
    with opened(second, 2):
        assert read_ledger(site_home(SITE) / "ledger").entries == ()


def charge(config, number, rounds):
    keep(site_home(SITE), [], {"someone": "train"})
    run, folder = f"20260101-000000-0000000{number}", site_home(SITE) / "ledger"
    budget = open_budget(config, SITE, 8, folder, cap=100, run=run)
    assert all(budget.charge("gradients", round_) for round_ in rounds)


def test_more_rounds_are_refused_if_the_cap_cannot_also_pay_for_a_study_that_is_running():
    first = study(dp={**DP, "epsilon": 1})
    with opened(study(dp={**DP, "epsilon": 7}, seed=1), 2):
        with opened(first, 1):
            charge(first, 1, [1, 2])
        with pytest.raises(Refusal, match="still to come in run 2026"):
            opened(study(dp={**DP, "epsilon": 7}, rounds=4), 1)


def test_an_audit_does_not_blame_a_run_for_what_another_spent_later_under_a_raised_cap():
    first = study()
    with opened(first, 1) as gate:
        budget = gate._outlet.budget
        assert budget.charge("gradients", 1)
        gate._outlet.record_spending(1)
        charge(study(dp={**DP, "epsilon": 20}), 2, [1, 2])
    with opened(first, 1) as gate:
        gate.journal.sync()
    assert failed_checks(site_home(SITE) / "runs" / "20260101-000000-00000001") == []


def test_the_cap_holds_over_two_budgets_that_are_open_at_once(tmp_path):
    config = study(dp={**DP, "epsilon": 7})
    budgets = [open_budget(config, SITE, 8, tmp_path, cap=8, run=run) for run in "ab"]
    paid = [budget.charge("gradients", round_) for round_ in (1, 2) for budget in budgets]
    assert (paid[0], paid[-1]) == (True, False)
    assert epsilon(read_ledger(tmp_path).releases(), 1e-5) <= 8

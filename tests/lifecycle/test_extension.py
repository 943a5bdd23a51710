import pytest

import secure_fl
from secure_fl.errors import ConfigError
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
from tests.federation.harness import (
    DriverKilled,
    Rig,
    amend_policy,
    entries,
    make_homes,
    once,
    run_folder,
    states,
)
from tests.studies import tiny_study

STEADY = {"training": {"steps": 2, "schedule": "constant"}, "merge": "average", "screening": "none"}


def approve(policies, config, **terms):
    for policy in policies:
        amend_policy(policy, configurations=(config.digest().hex(),), **terms)


def test_two_extensions_give_the_model_of_a_run_that_was_long_from_the_start(tmp_path):
    long = Rig(tmp_path / "long").simulate(tiny_study(rounds=4, **STEADY))
    out = tmp_path / "extended"
    Rig(out).simulate(tiny_study(rounds=1, **STEADY))
    Rig(out).simulate(tiny_study(rounds=2, **STEADY), resume=True)
    with pytest.raises(DriverKilled):
        Rig(out, once("kills_driver", "contribute", 4)).simulate(
            tiny_study(rounds=4, **STEADY), True
        )
    assert states(Rig(out).simulate(tiny_study(rounds=4, **STEADY), resume=True)) == states(long)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"rounds": 1}, "`rounds` was 2"), ({"rounds": 3, "seed": 1}, "`seed` has changed too")],
)
def test_nothing_else_may_change(tmp_path, change, message):
    Rig(tmp_path).simulate(tiny_study())
    with pytest.raises(ConfigError, match=message):
        Rig(tmp_path).simulate(tiny_study(**change), resume=True)


def test_every_operator_must_approve_the_new_hash_even_if_the_policy_allows_any_study(tmp_path):
    policies, out = list(make_homes(tiny_study()).values()), tmp_path / "out"
    Rig(out).run(tiny_study())
    approve(policies[:2], tiny_study(rounds=9))
    with pytest.raises(ConfigError, match=r"site-c refuses .* not approved"):
        Rig(out).run(tiny_study(rounds=9), resume=True)
    assert all(len(entries(run_folder(p.site), "merged")) == 2 for p in policies)
    approve(policies, tiny_study(rounds=3))
    assert Rig(out).run(tiny_study(rounds=3), resume=True).rounds_completed == 3


def test_one_ledger_covers_a_run_its_extension_and_a_warm_start(tmp_path):
    def study(rounds, epsilon, **settings):
        return tiny_study(rounds=rounds, dp={"epsilon": epsilon, "steps": 1}, **settings)

    def run(config, folder, resume=False):
        approve(policies, config, model_weights=tuple(filter(None, [config.model.weights])))
        return Rig(tmp_path / folder, learners=None).run(config, resume).sites["site-a"]

    first = study(1, 2, global_model=True, screening="none")
    policies = make_homes(first, require_dp=True, epsilon_cap=5, share_metrics=True).values()
    assert run(first, "a").epsilon == pytest.approx(2, abs=0.03)
    with pytest.raises(ConfigError, match=r"dp\.epsilon: the finished rounds have spent"):
        run(study(2, 2, global_model=True, screening="none"), "a", resume=True)
    extended = run(study(2, 3, global_model=True, screening="none"), "a", resume=True)
    assert (extended.rounds, extended.status) == (2, "finished")
    assert 2.95 < extended.epsilon <= 3
    earlier = run_folder("site-a")
    audit = secure_fl.audit_run(earlier, leakage=False)
    assert audit.passed
    assert "extended" in [event.kind for event in audit.events]

    model = first.model.model_dump() | {"weights": str(earlier / "global")}
    assert 3 < run(study(1, 3, model=model), "b").epsilon <= 5
    assert secure_fl.audit_run(run_folder("site-a"), leakage=False).passed
    ledger = read_ledger(site_home("site-a") / "ledger")
    assert [entry.round for entry in ledger.entries] == [1, 2, 1]

    # The study's own epsilon is within the cap, but not on top of the first run's.
    with pytest.raises(ConfigError, match="cap"):
        run(study(2, 5, model=model), "b", resume=True)
    assert read_ledger(site_home("site-a") / "ledger") == ledger


def test_a_policy_that_listed_both_lengths_from_the_start_has_not_agreed_to_extend(tmp_path):
    short, long = tiny_study(1, rounds=1), tiny_study(1, rounds=2)
    both = short.digest().hex(), long.digest().hex()
    policies = make_homes(short, configurations=both, smallest_cohort=1).values()
    Rig(tmp_path / "out").run(short)
    with pytest.raises(ConfigError, match="not approved"):
        Rig(tmp_path / "out").run(long, resume=True)
    assert f"take {both[0]} out of" in (site_home("site-a") / "site.log").read_text()
    approve(policies, long)
    assert Rig(tmp_path / "out").run(long, resume=True).rounds_completed == 2

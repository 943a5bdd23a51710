"""A run that lacks memory goes on with a smaller batch."""

import pytest
import torch

import secure_fl
from secure_fl.errors import ConfigError, InputError, RunError
from secure_fl.federation.codes import Refusal
from secure_fl.federation.failures import code_of
from secure_fl.network.bodies import Offer
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import site_home
from secure_fl.storage.policy_file import load_policy
from tests.federation.harness import (
    DriverKilled,
    QuickLearner,
    Rig,
    amend_policy,
    make_homes,
    once,
    run_folder,
)
from tests.studies import tiny_study


def study(batch_size, **settings):
    return tiny_study(training={"steps": 2, "batch_size": batch_size}, **settings)


class ShortOfMemory(QuickLearner):
    def train(self, round_):
        trained = super().train(round_)
        if (self.site.name, round_) == ("site-b", 2):
            torch.empty(2**58)
        return trained


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (MemoryError(), "memory"),
        (torch.OutOfMemoryError(), "memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "memory"),
        (
            RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
            "memory",
        ),
        (RuntimeError("CUDA error: out of memory"), "memory"),
        (RuntimeError("MPS backend out of memory"), "memory"),
        (RuntimeError("shapes do not match"), "failed"),
        (Refusal("data", "the patient `out of memory` has no mask"), "data"),
    ],
)
def test_a_lack_of_memory_is_known_on_every_device_and_behind_another_error(error, code):
    assert code_of(error) == code
    wrapper = ConfigError("the loss fails")
    wrapper.__context__ = error
    assert code_of(wrapper) == ("memory" if code == "memory" else "config")


def test_a_smaller_batch_changes_nothing_in_the_ledger_and_shows_in_the_audit(tmp_path):
    private = {"rounds": 3, "dp": {"epsilon": 8, "steps": 1}}
    policies = make_homes(study(4, **private), epsilon_cap=8).values()
    with pytest.raises(RunError, match=r"site-b ran out of memory.*`training\.batch_size`"):
        Rig(tmp_path, learners=ShortOfMemory).run(study(4, **private))
    # `join` checks the budget before it knows the run, and must not count this one twice.
    home, run = site_home("site-a"), run_folder("site-a").name
    Enrolment("site-a", study(4, **private), home).record(run, "joined")
    assert Enrolment("site-a", study(2, **private), home).spending(load_policy(home)) is None
    with pytest.raises(ConfigError, match="Nothing was spent"):
        Enrolment("site-a", study(2, seed=1, **private), home).spending(load_policy(home))
    smaller = Enrolment("site-a", study(2, **private), home)
    offer = Offer(release="0", study=smaller.study, run=run)
    smaller.check(offer)
    with pytest.raises(InputError, match="--new-run"):
        smaller.check(offer.model_copy(update={"run": "20990101-000000-00000000"}))
    assert Rig(tmp_path).run(study(2, **private), resume=True).rounds_completed == 3
    for policy in policies:
        entries = read_ledger(site_home(policy.site) / "ledger").entries
        assert [entry.round for entry in entries] == [1, 2, 3]
        assert entries[0].release == entries[2].release
    audit = secure_fl.audit_run(run_folder("site-a"), leakage=False)
    assert audit.passed
    assert "batch size of 2, not 4" in " ".join(event.text for event in audit.events)


def test_a_policy_must_list_the_smaller_batch_and_the_batch_never_grows(tmp_path):
    *_, strict = make_homes(study(4)).values()
    amend_policy(strict, configurations=(study(4).digest().hex(),))
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "contribute", 2)).run(study(4))
    with pytest.raises(ConfigError, match=r"batch_size` was 4 and is now 8"):
        Rig(tmp_path).run(study(8), resume=True)
    with pytest.raises(ConfigError, match=r"site-c refuses .* not approved"):
        Rig(tmp_path).run(study(2), resume=True)
    # The other two have agreed to the smaller batch by now.
    assert Rig(tmp_path).run(study(4), resume=True).rounds_completed == 2

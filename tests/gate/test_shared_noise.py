"""A dishonest coordinator tries to get a sum that holds too little noise."""

import numpy as np
import pytest

from secure_fl.federation import work
from secure_fl.protocol.session import Session
from secure_fl.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from tests.federation.harness import LocalJob, amend_policy
from tests.gate.driver import charged
from tests.protocol.kit import forge_sum
from tests.studies import tiny_study

SHARED = {"epsilon": 4, "steps": 2, "sample_rate": 1, "noise": "shared"}
CONSENT = {"shared_noise": True}


@pytest.fixture
def sent(monkeypatch):
    """By site, each noised gradient that went into a sum."""
    sent, contribute = {}, Session.contribute

    def watched(self, sum_, values):
        sent.setdefault(self.name[-1], []).append(values["gradient"].copy())
        return contribute(self, sum_, values)

    monkeypatch.setattr(Session, "contribute", watched)
    return sent


def test_every_site_must_consent(make):
    assert make(dp=SHARED).open("a") == ["policy_shared_noise"]


def test_nothing_is_sent_or_charged_without_every_site(make, sent):
    driver = make(4, CONSENT | {"allow_absence": True, "smallest_cohort": 1}, dp=SHARED)
    driver.start("abc")
    assert driver.train("abc") == (["unmatched"] * 3, [])
    driver.start("abcd")
    assert driver.train("abc", driver.positions("abc")) == (["unmatched"] * 3, [])
    assert (sent, charged("a")) == ({}, [])
    # Nor can it show a site a study with fewer sites, or with fewer colluders to fear.
    fewer = tiny_study(3, rounds=12, dp=SHARED)
    assert driver.open("a", config=fewer) == ["policy_roster"]


def test_a_sum_that_lacks_a_share_does_not_open(make):
    driver = make(4, CONSENT, dp=SHARED)
    driver.start("abcd")
    _, uploads = driver.train("abcd")
    (reply,) = driver.merge("a", forge_sum([*uploads[:3], uploads[2]], 4))
    assert reply.failed_tag


def test_a_replay_gives_the_same_noise_and_never_for_other_values(make, sent):
    driver = make(3, CONSENT, dp=SHARED)
    for _ in range(2):
        driver.start("abc")
        assert driver.train("abc")[0] == ["ready"] * 3
    assert np.array_equal(*sent["a"])
    stored = read_checkpoint(path := driver.folder("a") / "gradient.safetensors")
    changed = {name: array + 1 for name, array in stored.arrays.items()}
    write_checkpoint(path, Checkpoint(stored.round, changed, stored.values))
    assert driver.train("abc")[0] == ["damaged", "ready", "ready"]
    assert (len(sent["a"]), charged("a")) == (2, [1])


def test_once_a_site_is_dropped_the_others_add_its_share(make, sent):
    driver = make(4, CONSENT, dp=SHARED)
    driver.start("abcd")
    driver.play("abcd")
    driver.config = tiny_study(3, rounds=12, screening="none", training={"steps": 1}, dp=SHARED)
    for name in driver.config.site_names:
        policy = driver.policies[name]
        roster = {site: policy.roster[site] for site in driver.config.site_names}
        amend_policy(policy, roster=roster, cohorts=driver.config.cohort_members)
    driver.start("abc")
    driver.play("abc")
    before, after = (np.concatenate([sent[s][turn][:-1] for s in "abc"]).var() for turn in (0, 1))
    assert after / before == pytest.approx(3 / 2, rel=0.18)
    assert charged("a") == [1]


def test_the_job_never_gets_a_noised_gradient_of_its_own(make):
    class Curious(LocalJob):
        def call(self, request, answer):
            if isinstance(request, work.Make):
                answer(work.Noise(kind="gradients", arrays={"vector": np.zeros(3)}))
            return super().call(request, answer)

    driver = make(3, CONSENT, dp=SHARED)
    driver.jobs["a"] = Curious
    driver.start("abc")
    said, uploads = driver.train("a", driver.positions("abc"))
    assert said != ["ready"]
    assert not uploads

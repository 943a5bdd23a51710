"""A job that tries to make its gate send what the study does not allow."""

import contextlib
import json
import socket

import numpy as np
import pytest

from secure_fl.federation import steps, work
from secure_fl.federation.messages import Metrics, Scores
from secure_fl.gate.job import JobProcess
from secure_fl.jobs.gate_link import GateLink
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
from tests.federation.harness import LocalJob, QuickLearner, entries
from tests.gate.driver import charged
from tests.protocol.kit import forge_sum

DP = {"epsilon": 8, "steps": 2, "method": "separate"}
SECRET = "Erika-Mustermann"


class Rogue:
    """An honest job, but for requests of one type: `act(honest, gate)` answers those.

    `honest(ask)` does the honest work, with `ask` in the place of the gate.
    """

    def __init__(self, kind, act):
        self._job, self._kind, self._act = LocalJob(QuickLearner), kind, act
        self.close = self._job.close

    def call(self, request, answer):
        if type(request) is not self._kind:
            return self._job.call(request, answer)
        return self._act(lambda ask=answer: self._job.call(request, ask), answer)


@pytest.fixture
def rogue(make):
    """Makes a driver whose site a has a `Rogue` job."""

    def rogue(kind, act, **settings):
        driver = make(**settings)
        driver.jobs["a"] = lambda: Rogue(kind, act)
        return driver

    return rogue


def summing(name, vector):
    return work.SecureSum(name=name, arrays={"vector": vector})


def changing(change):
    """An `act` that gives the gate the asks `change(weights)` in the place of its weights."""

    def act(honest, gate):
        asks = []
        made = honest(lambda ask: asks.append(ask) or work.Work())
        weights, moments = asks
        for ask in (*change(weights.arrays["vector"]), moments):
            gate(ask)
        return made

    return act


def answering(**fields):
    return lambda honest, gate: honest().model_copy(update=fields)


def assert_nothing_left(driver, answer, code="failed"):
    reply, parcel = answer
    assert (reply.code, reply.model_fields_set, parcel) == (code, {"version", "code"}, ())
    assert driver.gate("a") is None
    assert SECRET not in (driver.folder("a") / "journal.jsonl").read_text()


def contribute(driver):
    driver.start("abc")
    return driver.ask("a", steps.Contribute(), driver.positions("abc"))


def test_a_job_that_passes_its_weights_on_unchanged_is_heard(rogue):
    reply, parcel = contribute(rogue(work.Make, changing(lambda w: [summing("weights", w)])))
    assert (reply.code, len(parcel)) == ("ok", 1)


UNAPPROVED = {
    "another name": lambda w: [summing(SECRET, w)],
    "one name more": lambda w: [summing("weights", w), summing(SECRET, w)],
    "the name of another turn": lambda w: [summing("weights", w), summing("votes", w)],
    "a name twice": lambda w: [summing("weights", w)] * 2,
    "a name missing": lambda w: [],
    "no vector": lambda w: [work.SecureSum(name="weights")],
    "longer": lambda w: [summing("weights", np.append(w, 0))],
    "shorter": lambda w: [summing("weights", w[1:])],
    "a matrix": lambda w: [summing("weights", w[None])],
    "above the range": lambda w: [summing("weights", np.append(w[1:], 4.001))],
    "below the range": lambda w: [summing("weights", np.append(w[1:], -4.001))],
    "not a number": lambda w: [summing("weights", np.append(w[1:], np.nan))],
    "text": lambda w: [summing("weights", np.full(w.shape, SECRET))],
    "a plan without DP": lambda w: [work.Plans(patients=9), summing("weights", w)],
    "noise without DP": lambda w: [work.Noise(kind="gradients"), summing("weights", w)],
}


@pytest.mark.parametrize("case", UNAPPROVED)
def test_a_job_cannot_send_an_unapproved_name_length_or_range(rogue, case):
    driver = rogue(work.Make, changing(UNAPPROVED[case]))
    assert_nothing_left(driver, contribute(driver))
    assert "upload" not in {each["type"] for each in entries(driver.folder("a"), "sent")}
    assert "Nothing of that has left" in (site_home("site-a") / "site.log").read_text()


def test_a_job_cannot_sum_unless_it_is_asked_to(rogue):
    driver = rogue(work.Check, lambda honest, gate: gate(summing("weights", np.zeros(3))))
    driver.start("abc")
    assert_nothing_left(driver, driver.ask("a", steps.StatePosition()))


@pytest.mark.parametrize("restarted", [False, True])
def test_a_job_cannot_give_one_sum_a_second_contribution(rogue, restarted):
    shifts = iter([0, 0, 0.001])
    driver = rogue(work.Make, changing(lambda w: [summing("weights", w + next(shifts))]))
    assert contribute(driver)[1]
    assert contribute(driver)[1]
    if restarted:
        driver.start("abc")
    answer = driver.ask("a", steps.Contribute(), driver.positions("abc"))
    assert_nothing_left(driver, answer, "damaged")


@pytest.mark.parametrize("answer", [work.Work(), work.Taken(), work.Failed(code="ok")])
def test_an_answer_of_the_wrong_kind_is_a_failure(rogue, answer):
    driver = rogue(work.Make, lambda honest, gate: honest() and answer)
    assert_nothing_left(driver, contribute(driver))


def test_a_job_cannot_choose_the_length_through_its_shape(rogue):
    def longer(honest, gate):
        shape = honest().shape
        return work.Described(shape=shape.model_copy(update={"weights": shape.weights + 1}))

    driver = rogue(work.Describe, longer)
    driver.open("abc")
    assert driver.epoch("abc") == ["mismatch"] * 3
    driver.open("a")
    assert_nothing_left(driver, driver.ask("a", steps.Contribute()), "protocol")


@pytest.mark.parametrize("field", ["dice_by_class", "auc_by_class", "extra"])
def test_a_job_cannot_name_a_score(rogue, field):
    driver = rogue(work.Export, answering(scores=Scores(**{field: {SECRET: 1.0}})), rounds=1)
    driver.start("abc")
    driver.play("abc")
    assert_nothing_left(driver, driver.ask("a", steps.Finish()))
    assert SECRET not in (driver.folder("a") / "record.json").read_text()


def test_a_rounds_reply_holds_only_the_figures_that_the_study_releases(rogue):
    scores = Scores(extra={SECRET: 1.0})
    metrics = Metrics(loss=0.5, epsilon=0.01, test=scores, test_global=scores)
    driver = rogue(work.Take, answering(metrics=metrics, accepted={0: True, 77: True}), dp=DP)
    driver.start("abc")
    (reply,) = driver.merge("a", forge_sum(driver.train("abc")[1], 3))
    assert reply.metrics == Metrics(epsilon=driver.gate("a").run.epsilon())
    assert entries(driver.folder("a"), "merged")[0]["accepted"] == {"0": True}


def framed(name, fields, arrays=()):
    header = json.dumps([name, fields, arrays]).encode()
    return len(header).to_bytes(4, "big") + header


@pytest.mark.parametrize(
    "said",
    [
        framed("Made", {"note": SECRET}),
        framed("Made", {"rollback": SECRET}),
        framed("Failed", {"code": SECRET}),
        framed("Warns", {"caveat": SECRET}),
        framed("Taken", {"metrics": {SECRET: 1}}),
        framed("Exported", {"round": 1, "scores": {SECRET: 1}}),
        framed("Exported", {"round": 1, "scores": {"dice": SECRET}}),
        framed("SecureSum", {"name": "weights"}, [["vector", "object", 1]]),
        framed("SecureSum", {"name": "weights"}, [["vector", "float32", -1]]),
        framed(SECRET, {}),
        framed("Made", [SECRET]),
        b"\0\0\0\1{",
    ],
    ids=lambda said: said[4:].decode(),
)
def test_a_jobs_process_cannot_add_a_field(rogue, said):
    def over_a_socket(honest, gate):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(said)
            with pytest.raises(ValueError) as wrong:
                JobProcess(lambda: contextlib.nullcontext(ours), 60).call(work.Work(), gate)
        raise wrong.value

    driver = rogue(work.Check, over_a_socket)
    driver.start("abc")
    assert_nothing_left(driver, driver.ask("a", steps.StatePosition()))


@pytest.mark.parametrize("kind", [np.bool_, np.uint8, np.int32, np.float16, np.float32, np.float64])
def test_any_vector_of_numbers_reaches_the_gate_from_another_process(kind):
    link, (ours, theirs) = GateLink(), socket.socketpair()
    link.ask = lambda ask: work.send(theirs, ask)
    with ours, theirs:
        link.secure_sum("counts", np.array([1, 0, 1], kind))
        assert work.receive(ours).arrays["vector"].tolist() == [1, 0, 1]


def noise(kind):
    return work.Noise(kind=kind, arrays={"vector": np.zeros(4)})


@pytest.mark.parametrize("kind", ["gradients", "moments"])
def test_a_job_gets_no_noise_before_a_round_is_paid_for(rogue, kind):
    def early(honest, gate):
        assert not gate(work.Noise(kind=kind)).granted
        return gate(noise(kind))

    driver = rogue(work.Check, early, dp=DP)
    driver.start("abc")
    assert_nothing_left(driver, driver.ask("a", steps.StatePosition()))
    assert "has not paid for noise" in (site_home("site-a") / "site.log").read_text()
    assert charged("a") == []


@pytest.mark.parametrize("ask", [noise("gradients"), noise("moments"), work.Plans(patients=10**6)])
def test_a_job_gets_no_more_than_its_round_has_paid_for(rogue, monkeypatch, ask):
    # Only a large site releases moments.
    plan = GateLink.budget
    monkeypatch.setattr(GateLink, "budget", lambda link, patients: plan(link, 5000))

    def greedy(honest, gate):
        made = honest()
        assert isinstance(made, work.Made)
        assert not any(gate(work.Noise(kind=kind)).granted for kind in ("gradients", "moments"))
        granted.append(gate(ask))
        return made

    driver, granted = (
        rogue(work.Make, greedy, dp=DP, merge="fca_smooth", fca={"warmup_rounds": 1}),
        [],
    )
    assert_nothing_left(driver, contribute(driver))
    assert "AssertionError" not in (site_home("site-a") / "site.log").read_text()
    kinds = [entry.release.kind for entry in read_ledger(site_home("site-a") / "ledger").entries]
    assert (granted, kinds) == ([], ["gradients", "moments"])


@pytest.mark.parametrize("drawn", [0, 1])
def test_a_job_that_skips_its_noise_is_not_heard_even_after_a_restart(rogue, drawn):
    def quiet(honest, gate):
        asked = []

        def ask(message):
            if isinstance(message, work.Noise) and message.arrays and message.kind == "gradients":
                asked.append(message)
                if len(asked) > drawn:
                    return work.Noised(granted=True, arrays=message.arrays)
            return gate(message)

        return honest(ask)

    driver = rogue(work.Make, quiet, dp=DP)
    assert_nothing_left(driver, contribute(driver))
    assert "without all of the round's noise" in (site_home("site-a") / "site.log").read_text()
    # The job has stored that update, and would hand it over again.
    assert driver.open("a") == ["damaged"]


def test_an_update_with_all_its_noise_is_sent_after_a_crash_without_a_second_charge(rogue):
    driver = rogue(work.Make, lambda honest, gate: honest() and work.Failed(code="died"), dp=DP)
    assert_nothing_left(driver, contribute(driver), "died")
    driver.jobs.clear()
    assert contribute(driver)[1]
    assert (charged("a"), driver.rounds_trained("a")) == ([1], [])


def test_a_job_that_never_plans_dp_cannot_train(rogue):
    def unplanned(honest, gate):
        return work.Loaded(device="cpu", merged=None, stored=0)

    driver = rogue(work.Load, unplanned, dp=DP)
    driver.jobs["a"] = lambda job=driver.jobs["a"]: _without_checks(job())
    assert_nothing_left(driver, contribute(driver), "ledger")


def _without_checks(job):
    call = job.call
    job.call = lambda asked, gate: work.Work() if type(asked) is work.Check else call(asked, gate)
    return job

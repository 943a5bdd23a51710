import errno
import itertools
import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from secure_fl.errors import RunError
from secure_fl.federation.progress import RoundFinished
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.protocol.wire import describe
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.checkpoints import Checkpoints
from secure_fl.storage.home import site_home
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.run_state import read_run_state
from secure_fl.storage.strike_book import StrikeBook
from secure_fl.storage.summary import read_summary
from tests.federation.harness import (
    DriverKilled,
    QuickLearner,
    Rig,
    damage_first_sum,
    entries,
    make_homes,
    once,
    run_folder,
    states,
)
from tests.studies import tiny_study


def test_a_site_whose_training_yields_nan_rolls_back_and_touches_no_other_model(tmp_path):
    rig = Rig(tmp_path)
    config = tiny_study(screening="none", merge="average", at={1: {"fault": "nan"}})
    rig.simulate(config)
    assert [e["reason"] for e in entries(rig.site("site-b"), "rollback")] == ["non_finite"] * 2
    assert "training was undone" in (rig.site("site-b") / "site.log").read_text()
    for name in config.site_names:
        arrays = Checkpoints(rig.site(name)).read(2).arrays
        assert all(np.isfinite(array).all() for array in arrays.values())


def test_a_late_site_silences_only_its_cohort_and_rejoins_under_a_new_epoch(tmp_path):
    rig = Rig(tmp_path, once("freezes", "contribute", 2, "site-b"))
    summary = rig.simulate(tiny_study(6, rounds=3))
    assert rig.skipped == {1: (), 2: (0,), 3: ()}
    assert "site-b missed its deadline" in rig.notices
    assert [len(each.decisions) for each in read_metrics(rig.site("site-b"))] == [2, 0, 2]
    assert [v.cohort for v in read_metrics(rig.site("site-a"))[1].decisions] == [1]
    assert {site.rounds for site in summary.sites.values()} == {3}
    first, _, third = (m for m in rig.masked_messages() if m.sender == "site-b")
    assert first.epoch != third.epoch


def test_a_late_upload_is_never_used_even_if_it_turns_up_later(tmp_path):
    freeze = once("freezes", "contribute", 1, "site-b")

    def meddle(exchange):
        if exchange.at("add", 2) and describe(exchange.parcels[0][0]).sender == "site-b":
            exchange.parcels = [
                next(e.parcel for e in rig.exchanges if e.at("contribute", 1, "site-b"))
            ]
        return freeze(exchange)

    rig = Rig(tmp_path, meddle)
    rig.simulate(tiny_study(6))
    assert rig.skipped == {1: (0,), 2: (0,)}
    assert [each["round"] for each in entries(tmp_path / "aggregator", "refused")] == [2]


@pytest.mark.parametrize("kind", ["crash", "slow"])
def test_a_simulated_crash_or_delay_costs_its_cohort_without_any_waiting(tmp_path, kind):
    rig = Rig(tmp_path)
    summary = rig.simulate(tiny_study(6, at={4: {"fault": {"kind": kind, "start_round": 2}}}))
    assert rig.skipped == {1: (), 2: (1,)}
    # A slow site has trained the round, and keeps that.
    assert [site.rounds for site in summary.sites.values()] == [2, 2, 2, 2, 1 + (kind == "slow"), 2]
    assert entries(tmp_path / "aggregator", "sums")[1]["missing"] == ["site-e"]
    assert ("site-e missed the end: its model is that of round 1" in rig.notices) == (
        kind == "crash"
    )


def test_a_chance_crash_in_the_only_cohort_is_overcome_by_repeating_the_round(tmp_path):
    rig = Rig(tmp_path / "crashing")
    summary = rig.simulate(tiny_study(at={0: {"fault": {"kind": "crash", "probability": 0.99}}}))
    assert "Round 1 is tried again" in rig.notices
    assert states(summary) == states(Rig(tmp_path / "calm").simulate(tiny_study()))


def test_when_no_cohort_is_complete_the_run_stops_and_can_be_resumed(tmp_path):
    dead = set()

    def meddle(exchange):
        if exchange.at("contribute", 2, "site-a") or exchange.at("contribute", 3, "site-f"):
            dead.add(exchange.party)
        return "dies_before" if exchange.party in dead else None

    rig, config = Rig(tmp_path, meddle), tiny_study(6, rounds=3)
    with pytest.raises(
        RunError, match=r"no cohort is complete.*site-a died.*site-f died.*--resume"
    ):
        rig.simulate(config)
    assert rig.closed == 1
    assert read_run_state(tmp_path).completed == 2
    summary = Rig(tmp_path).simulate(config, resume=True)
    assert {site.rounds for site in summary.sites.values()} == {3}


def test_a_site_that_never_returns_does_not_cost_the_others_their_models(tmp_path):
    def meddle(exchange):
        gone = any(each.at("contribute", 2, "site-a") for each in rig.exchanges)
        return "dies_before" if gone and exchange.party == "site-a" else None

    rig, config = Rig(tmp_path, meddle), tiny_study(6)
    with pytest.raises(RunError, match="site-a exported no model"):
        rig.simulate(config)
    statuses = [site.status for site in read_summary(tmp_path).sites.values()]
    assert statuses == ["absent"] + ["finished"] * 5
    assert Rig(tmp_path).simulate(config, resume=True).sites["site-a"].rounds == 1


def test_an_aggregator_that_always_dies_ends_the_run(tmp_path):
    rig = Rig(tmp_path, lambda exchange: "dies_before" if exchange.at("add") else None)
    with pytest.raises(RunError, match="round 1 failed 3 times: the aggregator died"):
        rig.simulate(tiny_study())


def test_a_frozen_aggregator_is_replaced(tmp_path):
    rig = Rig(tmp_path, once("freezes", "close_turn", 1, AGGREGATOR))
    assert rig.simulate(tiny_study(rounds=1)).rounds_completed == 1
    assert "aggregator missed its deadline" in rig.notices


def test_the_operator_is_told_which_cohort_keeps_being_rejected(tmp_path):
    class Sceptic(QuickLearner):
        def merge(self, round_, sources):
            merged = super().merge(round_, sources)
            # Cohort 1 is rejected as often, but never three times running.
            rejected = {2} if round_ == 2 else {1, 2}
            decisions = [replace(d, accepted=d.cohort not in rejected) for d in merged.decisions]
            return replace(merged, decisions=tuple(decisions))

    rig = Rig(tmp_path, learners=Sceptic)
    rig.simulate(tiny_study(rounds=4, cohort_size=1, allow_peer_visibility=True))
    assert rig.notices.count("keeps being rejected") == 1
    assert "Cohort 2 (site-c) keeps being rejected" in rig.notices
    assert entries(tmp_path / "aggregator", "keeps_rejected") == [{"round": 3, "cohort": 2}]


def test_a_failed_tag_brings_a_new_epoch_and_a_second_a_ban_that_outlives_a_resume(tmp_path):
    def meddle(exchange):
        if exchange.at("merge", party="site-a") and exchange.round in (1, 3):
            damage_first_sum(exchange)
        return "kills_driver" if exchange.at("merge", 4, "site-f") else None

    rig, config = Rig(tmp_path, meddle), tiny_study(6, rounds=5, screening="none")
    with pytest.raises(DriverKilled):
        rig.simulate(config)
    assert "will not decrypt that sum again" in rig.notices
    assert len(entries(rig.site("site-a"), "epoch")) == 3
    Rig(tmp_path).simulate(config, resume=True)
    reasons = [[v.reason for v in each.decisions] for each in read_metrics(rig.site("site-a"))]
    failed, merged = ["failed_tag"], ["unscreened"]
    assert reasons == [failed, merged * 2, failed, merged, merged]
    assert [each["round"] for each in entries(rig.site("site-a"), "held_back")] == [4, 5]


def test_a_failed_tag_is_counted_on_disk_before_the_site_goes_on_to_merge(tmp_path):
    """Merging takes long, and a site that is killed meanwhile must not forget the failure."""
    stored = []

    class Watched(QuickLearner):
        def merge(self, round_, sources):
            if self.site.name == "site-a":
                stored.append(StrikeBook(rig.site("site-a")).read())
            return super().merge(round_, sources)

    def meddle(exchange):
        if exchange.at("merge", party="site-a"):
            damage_first_sum(exchange)

    rig = Rig(tmp_path, meddle, Watched)
    rig.simulate(tiny_study(rounds=1))
    assert [strikes.failures for strikes in stored] == [{"site-a+site-b+site-c": 1}]


def test_a_disk_too_full_to_count_a_failed_tag_leaves_the_run_resumable(tmp_path, monkeypatch):
    def no_room(path, counts):
        raise OSError(errno.ENOSPC, "No space left on device")

    def meddle(exchange):
        if exchange.at("merge", party="site-a"):
            damage_first_sum(exchange)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="full disk"):
        patch.setattr("secure_fl.storage.strike_book.write_record", no_room)
        Rig(tmp_path, meddle).simulate(tiny_study(rounds=1))
    assert Rig(tmp_path).simulate(tiny_study(rounds=1), resume=True).rounds_completed == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_the_engine_and_leaves_a_resumable_run(tmp_path, number):
    def meddle(exchange):
        if exchange.at("merge", 2, "site-b"):
            signal.raise_signal(number)

    rig = Rig(tmp_path, meddle)
    # A shell starts its background jobs with SIGINT ignored.
    usual, terminate = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.getsignal(signal.SIGTERM),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            rig.simulate(tiny_study())
    finally:
        signal.signal(signal.SIGINT, usual)
    assert rig.closed == 1
    assert signal.getsignal(signal.SIGTERM) == terminate
    assert Rig(tmp_path).simulate(tiny_study(), resume=True).rounds_completed == 2


def test_a_full_disk_at_any_write_stops_the_run_and_loses_nothing(tmp_path, monkeypatch):
    config = tiny_study(rounds=3, merge="fca_binary", fca={"warmup_rounds": 1, "specificity": 0})
    calm = states(Rig(tmp_path / "calm").simulate(config))
    rig, flush, room = Rig(tmp_path / "full"), os.fsync, [0]

    def fsync(descriptor):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    stopped_after = set()
    for writes in itertools.chain([1, 30], itertools.count(100, 7)):
        room[0] = writes
        try:
            summary = rig.simulate(config, resume=(rig.out / "run.json").exists())
            break
        except RunError as error:
            assert any(words in str(error) for words in ("full", "No space"))
            stopped_after.add(read_run_state(rig.out).completed if writes > 1 else 0)
    assert stopped_after >= {0, 1, 2}
    assert states(summary) == calm
    assert not list(rig.out.rglob("*.partial"))


def test_a_real_site_with_a_full_disk_silences_only_its_cohort(tmp_path):
    class Cramped(QuickLearner):
        def merge(self, round_, sources):
            if (self.site.name, round_) == ("site-a", 1) and sources:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().merge(round_, sources)

    config, rig = tiny_study(6), Rig(tmp_path / "out", learners=Cramped)
    make_homes(config)
    assert rig.run(config).rounds_completed == 2
    assert "site-a has a full disk" in rig.notices
    assert [each.round for each in read_metrics(run_folder("site-a"))] == [1, 2]
    assert "No space" in (site_home("site-a") / "site.log").read_text()


def test_a_listener_sees_a_round_only_once_it_is_stored(tmp_path):
    seen = []

    def listener(event):
        if isinstance(event, RoundFinished):
            seen.append((event.round, read_run_state(tmp_path).completed))

    simulate(tiny_study(), tmp_path, listener=listener, engine=Rig(tmp_path).engine)
    assert seen == [(1, 1), (2, 2)]

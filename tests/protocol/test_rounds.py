import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from secure_fl.crypto.packing import Packing, SaturationError
from secure_fl.lab.benchmarks.crypto_study import BareStudy, layout_of, random_update
from secure_fl.protocol.decisions import Decision
from secure_fl.protocol.errors import LocalError, PeerError
from secure_fl.protocol.parts import LARGEST_PART
from secure_fl.protocol.wire import MAX_MESSAGE_BYTES, parse
from secure_fl.update import Update
from tests.protocol.kit import add_all, flip, is_exact_mean, resign, upload_all

LAYOUT = layout_of(50, 7)


def check_round(study, layout, openers=slice(None)):
    aggregator, sessions = study.open_epoch()
    updates, uploads = upload_all(sessions, 1, layout)
    parts = [part for parts in uploads.values() for part in parts]
    random.Random(0).shuffle(parts)
    sums = add_all(aggregator, 1, {"in any order": parts})
    assert aggregator.missing() == ()
    for session in sessions[openers]:
        for cohort, members in enumerate(study.roster.cohorts):
            source = session.open_sum(1, layout, cohort, sums[cohort])
            if others := [updates[site] for site in members if site != session.name]:
                assert is_exact_mean(source, others, len(members), study.ranges)
            else:
                assert source is None
    return sums


@pytest.mark.parametrize("sizes", [(1,), (1, 2), (3, 3), (4, 3), (17,)])
def test_source_is_the_exact_mean_of_the_other_members(sizes):
    check_round(BareStudy(*sizes), LAYOUT)


@pytest.mark.parametrize("length", [0, 1, 45, 48, 4096, 4097, 24_573, 24_576, 51_200])
def test_any_length_makes_the_trip_without_a_warning(length, capfd, recwarn):
    check_round(BareStudy(3), layout_of(length), slice(1))
    assert capfd.readouterr() == ("", "")
    assert not recwarn


@pytest.mark.parametrize(
    ("spare", "moments", "parts"), [(0, 0, 1), (0, 1, 2), (4, 8, 2), (-4, 8, 2)]
)
def test_large_update_travels_in_bounded_parts(spare, moments, parts):
    sums = check_round(BareStudy(3), layout_of(3 * (LARGEST_PART - 1) - spare, moments), slice(1))
    assert len(sums[0]) == parts
    assert len(sums[0][0]) <= MAX_MESSAGE_BYTES


@pytest.mark.parametrize(("members", "most"), [(3, 2.51), (16, 3.51)])
def test_million_parameters_take_fewer_bytes_than_float32(members, most):
    layout, session = layout_of(1_000_000), BareStudy(members).open_epoch()[1][0]
    assert sum(map(len, session.upload(1, layout, random_update(layout, 0)))) <= most * 1e6


def test_sum_of_three_is_as_small_as_an_upload():
    (total,) = check_round(BareStudy(3), layout_of(100_000), slice(1))[0]
    assert len(total) < 2.52 * 100_000


@pytest.mark.parametrize("members", [1, 3])
def test_own_cohorts_whole_mean_is_kept_only_on_request_and_is_what_others_get(members):
    aggregator, (member, *others) = BareStudy(members, 1).open_epoch()
    for round_, member.keeps_own_mean in enumerate([False, True], 1):
        total = add_all(aggregator, round_, upload_all([member, *others], round_, LAYOUT)[1])[0]
        member.open_sum(round_, LAYOUT, 0, total)
        assert (member._sent[0].update, member._sent[0].zeros) == (None, {})
        assert bool(kept := member.own_cohort_mean(round_)) == member.keeps_own_mean
    theirs = others[-1].open_sum(2, LAYOUT, 0, total)
    assert (kept.sites, kept.mean.weights.tobytes()) == (members, theirs.mean.weights.tobytes())


def test_upload_shrinks_when_a_few_units_leave_the_layout():
    _, sessions = BareStudy(3).open_epoch()
    sizes = [
        len(upload_all(sessions[:1], r, layout_of(n))[1]["site-0-0"][0])
        for r, n in [(1, 1000), (2, 950)]
    ]
    assert sizes[1] < sizes[0] < 3000


def test_cohort_with_a_missing_or_late_member_is_skipped_and_rejoins():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch()
    uploads = upload_all(sessions, 1, LAYOUT)[1]
    (late,) = uploads.pop("site-0-1")
    assert list(add_all(aggregator, 1, uploads)) == [1]
    assert aggregator.missing() == ("site-0-1",)
    with pytest.raises(PeerError, match="round 1 is not open"):
        aggregator.add(late)
    assert list(aggregator.sums()) == [1]
    updates, uploads = upload_all(sessions, 2, LAYOUT)
    aggregator.begin(2)
    with pytest.raises(PeerError, match="round 1 is not open"):
        aggregator.add(late)
    for (part,) in uploads.values():
        aggregator.add(part)
    source = sessions[3].open_sum(2, LAYOUT, 0, aggregator.sums()[0])
    assert is_exact_mean(source, list(updates.values())[:3], 3, study.ranges)


@pytest.mark.parametrize(("listed", "present"), [(5, 4), (4, 3), (17, 3)])
def test_where_absence_is_allowed_a_sum_covers_those_in_the_epoch(listed, present):
    study = BareStudy(listed, 1, allows_absence=True)
    aggregator, (*cohort, outsider) = study.open_epoch(study.roster.sites[listed - present :])
    updates, uploads = upload_all(cohort, 1, LAYOUT)
    (total,) = add_all(aggregator, 1, uploads).values()
    everyone = list(updates.values())
    assert is_exact_mean(outsider.open_sum(1, LAYOUT, 0, total), everyone, present, study.ranges)
    assert is_exact_mean(
        cohort[0].open_sum(1, LAYOUT, 0, total), everyone[1:], present, study.ranges
    )
    assert not outsider.can_vote
    assert add_all(aggregator, 2, upload_all(cohort[1:], 2, LAYOUT)[1]) == {}


def test_sum_with_one_part_of_one_member_missing_is_withheld_entirely():
    aggregator, sessions = BareStudy(2).open_epoch()
    uploads = upload_all(sessions, 1, layout_of(3 * LARGEST_PART))[1]
    uploads["site-0-1"].pop()
    assert add_all(aggregator, 1, uploads) == {}
    assert aggregator.missing() == ("site-0-1",)


def test_duplicate_or_forged_upload_is_refused_and_does_no_harm():
    study = BareStudy(3)
    aggregator, sessions = study.open_epoch()
    updates, uploads = upload_all(sessions, 1, LAYOUT)
    aggregator.begin(1)
    for site, (part,) in uploads.items():
        with pytest.raises(PeerError, match="not signed"):
            aggregator.add(flip(part, 1000))
        aggregator.add(part)
        with pytest.raises(PeerError, match="already") as caught:
            aggregator.add(part)
        assert caught.value.site == site
    source = sessions[0].open_sum(1, LAYOUT, 0, aggregator.sums()[0])
    assert is_exact_mean(source, list(updates.values())[1:], 3, study.ranges)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda body: body[:10],
        lambda body: body[:-1],
        lambda body: bytes(32) + body[32:],
        lambda body: body[:32] + b"\xff\xff" + body[34:],
        lambda body: body[:36] + b"\xff" * 4 + body[40:],
        lambda body: body[:40] + b"\xff" * (len(body) - 40),
    ],
    ids=["no prefix", "cut", "layout", "number", "slots", "coefficients"],
)
def test_unparseable_upload_silences_its_own_cohort_only(spoil):
    study = BareStudy(3, 1)
    aggregator, sessions = study.open_epoch()
    first, second, *rest = (part for (part,) in upload_all(sessions, 1, LAYOUT)[1].values())
    aggregator.begin(1)
    aggregator.add(first)
    with pytest.raises(PeerError, match="site-0-1"):
        aggregator.add(resign(study, second, body=spoil(bytes(parse(second).body))))
    for part in rest:
        aggregator.add(part)
    assert list(aggregator.sums()) == [1]
    assert aggregator.missing() == ("site-0-1",)


def test_site_cannot_upload_into_another_cohort():
    study = BareStudy(1, 1)
    aggregator, sessions = study.open_epoch()
    aggregator.begin(1)
    with pytest.raises(PeerError, match="cohort"):
        aggregator.add(resign(study, upload_all(sessions, 1, LAYOUT)[1]["site-0-0"][0], cohort=1))


def test_site_never_uploads_twice_in_a_round_nor_goes_back():
    aggregator, (session, *_) = BareStudy(3).open_epoch()
    update = random_update(LAYOUT, 0)
    session.upload(2, LAYOUT, update)
    for round_, layout in [(2, LAYOUT), (2, replace(LAYOUT, digest=bytes(32))), (1, LAYOUT)]:
        with pytest.raises(LocalError, match="not legal"):
            session.upload(round_, layout, update)
    with pytest.raises(LocalError, match="sizes"):
        session.upload(3, layout_of(51, 6), update)
    aggregator.begin(2)
    with pytest.raises(LocalError):
        aggregator.begin(2)


def test_site_of_a_broken_cohort_sends_nothing_but_still_learns_from_the_others():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch(study.roster.sites[1:])
    with pytest.raises(LocalError):
        sessions[0].upload(1, LAYOUT, random_update(LAYOUT, 0))
    updates, uploads = upload_all(sessions, 1, LAYOUT)
    source = sessions[0].open_sum(1, LAYOUT, 1, add_all(aggregator, 1, uploads)[1])
    assert is_exact_mean(source, list(updates.values()), 3, study.ranges)


@pytest.mark.parametrize("value", [1e12, -1e12, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("setting", ["weights", "moments"])
def test_huge_value_is_refused_at_once_and_names_the_setting(setting, value, recwarn):
    update = random_update(LAYOUT, 0)
    getattr(update, setting)[3] = value
    with pytest.raises(SaturationError, match=f"quantisation.{setting}"):
        BareStudy(1).open_epoch()[1][0].upload(1, LAYOUT, update)
    assert not recwarn


def test_slight_excess_is_clipped_until_it_repeats_even_across_epochs():
    study, layout = BareStudy(1, 1), layout_of(1)

    def received(value):
        aggregator, (sender, receiver) = study.open_epoch()
        upload = sender.upload(1, layout, Update(np.float32([value]), np.float32([])))
        sums = add_all(aggregator, 1, {sender.name: upload})
        return receiver.open_sum(1, layout, 0, sums[0]).mean.weights[0]

    assert [received(value) for value in (5, -5, 4, 5, 5)] == [4, -4, 4, 4, 4]
    with pytest.raises(SaturationError, match=r"quantisation\.weights.*3 rounds running"):
        received(5)
    assert abs(received(0.5) - 0.5) <= 2 / Packing.for_cohort(1).limit


def test_decisions_are_signed_bits_for_one_round_of_one_epoch():
    study = BareStudy(1, 1, 1)
    aggregator, sessions = study.open_epoch()
    aggregator.begin(4)
    data = sessions[0].decide(4, {1: True, 2: False})
    expected = Decision("site-0-0", 4, {1: True, 2: False})
    assert aggregator.decision(data) == expected
    assert len(parse(data).body) == 3
    for wrong in (
        flip(data, 8 * (len(data) - 65)),
        resign(study, data, body=b"\3\0\0"),
        resign(study, data, body=b""),
        sessions[1].decide(5, {}),
        study.open_epoch()[1][0].decide(4, {}),
    ):
        with pytest.raises(PeerError):
            aggregator.decision(wrong)
    with pytest.raises(LocalError):
        sessions[0].decide(4, {1: False})
    with pytest.raises(LocalError):
        sessions[2].decide(4, {3: True})


def test_aggregator_loads_no_module_that_could_hold_a_secret():
    code = "import sys, secure_fl.protocol.aggregator; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    secret = {f"secure_fl.crypto.{name}" for name in ("secret_key", "tags", "pads", "exchange")}
    assert "secure_fl.crypto.ciphertexts" in loaded
    assert not {*secret, "torch", "ray", "tenseal"} & set(loaded)

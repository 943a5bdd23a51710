import hashlib
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from secure_fl.config.cohorts import LARGEST_STUDY
from secure_fl.crypto.derive import digest
from secure_fl.crypto.pads import Pads
from secure_fl.crypto.schemes import ROOMY
from secure_fl.crypto.seal import Bridge
from secure_fl.crypto.secret_key import SecretKey
from secure_fl.lab.benchmarks.crypto_study import BareStudy
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.codec import Codec
from secure_fl.protocol.errors import LocalError, PeerError, SumRejected
from secure_fl.protocol.keys import EpochKeys
from secure_fl.protocol.parts import LARGEST_PART
from secure_fl.protocol.session import Session
from secure_fl.protocol.sums import Quantity, Turn
from secure_fl.protocol.wire import LAST_ROUND, LAST_SLOT, MAX_MESSAGE_BYTES, Kind, parse
from tests.protocol.kit import (
    MIXED,
    add_all,
    flip,
    forge_sum,
    is_exact,
    random_values,
    resign,
    sum_of,
    update_of,
    upload_all,
)


def check_round(study, quantities=MIXED, openers=slice(None), everyone=False):
    aggregator, sessions = study.open_epoch()
    values, uploads = upload_all(sessions, 1, quantities, everyone)
    parts = [part for parts in uploads.values() for part in parts]
    random.Random(0).shuffle(parts)
    sums = add_all(aggregator, 1, {"in any order": parts})
    assert aggregator.missing() == ()
    assert list(sums) == ([None] if everyone else list(range(len(study.roster.cohorts))))
    for cohort, total in sums.items():
        members, digests = study.roster.members(cohort), set()
        for session in sessions[openers]:
            own = values[session.name] if session.name in members else None
            opened = session.open(sum_of(1, cohort, quantities), total, own, whole=True)
            others = [values[site] for site in members if site != session.name]
            assert opened.members == len(members)
            assert is_exact(opened.whole, [values[s] for s in members], len(members), quantities)
            if own is not None and others:
                assert is_exact(opened.others, others, len(members), quantities)
            else:
                assert opened.others is None
            digests.add(opened.digest)
        assert len(digests) == 1
    return sums


@pytest.mark.parametrize("sizes", [(1,), (1, 2), (3, 3), (4, 3), (17,)])
def test_every_site_gets_the_exact_sums_of_all_members_and_of_the_others(sizes):
    check_round(BareStudy(*sizes))


@pytest.mark.parametrize("sizes", [(1,), (3,), (3, 4), (64, 3)])
def test_sum_without_a_cohort_covers_the_whole_study(sizes):
    check_round(BareStudy(*sizes), openers=slice(None, None, 33), everyone=True)


def test_sum_over_the_largest_study_is_exact_at_both_ends_of_its_ranges():
    """The keys are made here, since 512 handshakes in one process would hash 150 GB."""
    study, key = BareStudy(*[64] * (LARGEST_STUDY // 64)), SecretKey.generate(ROOMY)
    sites, largest = study.roster.sites, 2**30 - 1
    aggregator = Aggregator(
        study.roster, study.terms.config, [study.handshake(s).hello for s in sites]
    )
    quantities = Quantity("mean", 3, 4.0), Quantity("total", 3, largest, exact=True)
    sum_, values = sum_of(1, None, quantities), []
    aggregator.begin(sum_.turn)
    for index, site in enumerate(sites):
        pads = Pads(site, {peer: "".join(sorted([site, peer])).encode() for peer in sites})
        keys = EpochKeys(site, aggregator.epoch, b"", {ROOMY: key}, digest("tag"), b"", pads)
        session = Session(study.identities[site], keys)
        values.append(
            {
                "mean": np.float32([-4, 4, index / 512]),
                "total": np.array([-largest, largest, index]),
            }
        )
        aggregator.add(next(session.contribute(sum_, values[-1])))
    opened = session.open(sum_, aggregator.sums()[None], values[-1], whole=True)
    assert is_exact(opened.whole, values, LARGEST_STUDY, quantities)
    assert is_exact(opened.others, values[:-1], LARGEST_STUDY, quantities)


@pytest.mark.parametrize("members", [1, 3, 4])
def test_exact_sum_takes_every_bound_that_cannot_overflow_and_no_other(members):
    largest = (2**40 - 1) // (2 * members)
    check_round(BareStudy(members), (Quantity("x", 20, largest, exact=True),))
    session = BareStudy(members).open_epoch()[1][0]
    with pytest.raises(LocalError, match="overflow"):
        upload_all([session], 1, (Quantity("x", 20, largest + 1, exact=True),))


@pytest.mark.parametrize("quantities", [(), (Quantity("x", 0, 1, True), Quantity("y", 2, 0, True))])
def test_sum_may_hold_nothing(quantities):
    check_round(BareStudy(2), quantities)


def test_sum_of_all_with_a_site_missing_is_withheld_and_a_partial_one_is_rejected():
    aggregator, sessions = BareStudy(3, 3).open_epoch()
    uploads = upload_all(sessions[:-1], 1, everyone=True)[1]
    assert add_all(aggregator, 1, uploads) == {}
    assert aggregator.missing() == ("site-1-2",)
    partial = forge_sum([part for (part,) in uploads.values()], 6)
    with pytest.raises(SumRejected):
        sessions[0].open(sum_of(1, None), [partial], None, whole=True)


@pytest.mark.parametrize("length", [0, 1, 45, 48, 4096, 4097, 24_573, 24_576, 51_200])
def test_any_length_makes_the_trip_without_a_warning(length, capfd, recwarn):
    check_round(BareStudy(3), update_of(length), slice(1))
    assert capfd.readouterr() == ("", "")
    assert not recwarn


@pytest.mark.parametrize(
    ("spare", "moments", "parts"), [(0, 0, 1), (0, 1, 2), (4, 8, 2), (-4, 8, 2)]
)
def test_large_update_travels_in_bounded_parts(spare, moments, parts):
    sums = check_round(BareStudy(3), update_of(3 * (LARGEST_PART - 1) - spare, moments), slice(1))
    assert len(sums[0]) == parts
    assert len(sums[0][0]) <= MAX_MESSAGE_BYTES


@pytest.mark.parametrize(("members", "most"), [(3, 2.51), (16, 3.51)])
def test_million_parameters_take_fewer_bytes_than_float32(members, most):
    session = BareStudy(members).open_epoch()[1][0]
    (parts,) = upload_all([session], 1, update_of(1_000_000))[1].values()
    assert sum(map(len, parts)) <= most * 1e6


def test_sum_of_three_is_as_small_as_an_upload():
    (total,) = check_round(BareStudy(3), update_of(100_000), slice(1))[0]
    assert len(total) < 2.52 * 100_000


@pytest.mark.parametrize("members", [1, 3])
def test_whole_sum_is_computed_on_request_or_without_own_values(members):
    aggregator, sessions = BareStudy(members).open_epoch()
    values, uploads = upload_all(sessions, 1)
    total, site = add_all(aggregator, 1, uploads)[0], sessions[0]
    assert site.open(sum_of(1, 0), total, values[site.name], whole=False).whole is None
    opened, codec = site.open(sum_of(1, 0), total, None, whole=False), Codec(MIXED, members)
    assert opened.others is None
    assert is_exact(opened.whole, values.values(), members)
    slots = sum(codec.pack(each, slice(0, codec.slots)) for each in values.values())
    assert opened.digest == hashlib.sha256(slots.astype("<i8").tobytes()).digest()


def test_member_expands_one_seed_fewer_and_then_forgets_its_zeros(monkeypatch):
    aggregator, sessions = BareStudy(3).open_epoch()
    upload_all(sessions, 1)
    values, uploads = upload_all(sessions, 2)
    total, site = add_all(aggregator, 2, uploads)[0], sessions[0]
    expanded, load = [], Bridge.ciphertext

    def spy(self, first, second, seeds):
        expanded.append(len(seeds))
        return load(self, first, second, seeds)

    monkeypatch.setattr(Bridge, "ciphertext", spy)
    for _ in range(2):
        opened = site.open(sum_of(2, 0), total, values[site.name], whole=False)
        assert is_exact(opened.others, list(values.values())[1:], 3)
    assert (expanded, site._zeros) == ([2, 3], {})


def test_turn_can_be_repeated_and_either_of_its_sums_opens():
    aggregator, sessions = BareStudy(3).open_epoch()
    (values, first), (_, again) = upload_all(sessions, 1), upload_all(sessions, 1)
    own, *others = values.values()
    assert add_all(aggregator, 1, {"one site": first["site-0-0"]}) == {}
    for total in [add_all(aggregator, 1, uploads)[0] for uploads in (first, again)]:
        assert is_exact(sessions[0].open(sum_of(1, 0), total, own, whole=False).others, others, 3)


def test_turns_run_from_zero_to_the_limits_of_the_header_in_any_order():
    aggregator, (sender, receiver) = BareStudy(1, 1).open_epoch()
    values = random_values(MIXED, 0)
    for turn in (Turn(LAST_ROUND, LAST_SLOT), Turn(0, 0)):
        sum_ = replace(sum_of(0, 0), turn=turn)
        aggregator.begin(turn)
        aggregator.add(next(sender.contribute(sum_, values)))
        opened = receiver.open(sum_, aggregator.sums()[0], None, whole=True)
        assert is_exact(opened.whole, [values], 1)
    for turn in (Turn(-1, 0), Turn(0, -1), Turn(LAST_ROUND + 1, 0), Turn(0, LAST_SLOT + 1)):
        with pytest.raises(LocalError, match="there is no round"):
            next(sender.contribute(replace(sum_of(0, 0), turn=turn), values))


def test_aggregator_takes_no_part_before_its_turn():
    aggregator, sessions = BareStudy(1).open_epoch()
    (part,) = upload_all(sessions, 0)[1]["site-0-0"]
    with pytest.raises(PeerError, match="not open"):
        aggregator.add(part)
    aggregator.begin(Turn(0, 1))
    with pytest.raises(PeerError, match="not open"):
        aggregator.add(part)


def test_upload_shrinks_when_a_few_units_leave_the_layout():
    _, sessions = BareStudy(3).open_epoch()
    sizes = [
        len(upload_all(sessions[:1], r, update_of(n))[1]["site-0-0"][0])
        for r, n in [(1, 1000), (2, 950)]
    ]
    assert sizes[1] < sizes[0] < 3000


def test_cohort_with_a_missing_or_late_member_is_skipped_and_rejoins():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch()
    uploads = upload_all(sessions, 1)[1]
    (late,) = uploads.pop("site-0-1")
    assert list(add_all(aggregator, 1, uploads)) == [1]
    assert aggregator.missing() == ("site-0-1",)
    with pytest.raises(PeerError, match="round 1 is not open"):
        aggregator.add(late)
    assert list(aggregator.sums()) == [1]
    updates, uploads = upload_all(sessions, 2)
    aggregator.begin(Turn(2, 0))
    with pytest.raises(PeerError, match="round 1 is not open"):
        aggregator.add(late)
    for (part,) in uploads.values():
        aggregator.add(part)
    opened = sessions[3].open(sum_of(2, 0), aggregator.sums()[0], None, whole=True)
    assert is_exact(opened.whole, list(updates.values())[:3], 3)


@pytest.mark.parametrize(("listed", "present"), [(5, 4), (4, 3), (17, 3)])
def test_where_absence_is_allowed_a_sum_covers_those_in_the_epoch(listed, present):
    study = BareStudy(listed, 1, allows_absence=True)
    aggregator, (*cohort, outsider) = study.open_epoch(study.roster.sites[listed - present :])
    updates, uploads = upload_all(cohort, 1)
    (total,) = add_all(aggregator, 1, uploads).values()
    own, *others = updates.values()
    outside = outsider.open(sum_of(1, 0), total, None, whole=True)
    assert is_exact(outside.whole, [own, *others], present)
    assert is_exact(cohort[0].open(sum_of(1, 0), total, own, whole=False).others, others, present)
    with pytest.raises(LocalError, match="lacks members"):
        cohort[0].contribute(sum_of(1, None), own)
    assert add_all(aggregator, 2, upload_all(cohort[1:], 2)[1]) == {}


def test_sum_with_one_part_of_one_member_missing_is_withheld_entirely():
    aggregator, sessions = BareStudy(2).open_epoch()
    uploads = upload_all(sessions, 1, update_of(3 * LARGEST_PART))[1]
    uploads["site-0-1"].pop()
    assert add_all(aggregator, 1, uploads) == {}
    assert aggregator.missing() == ("site-0-1",)


def test_duplicate_or_forged_upload_is_refused_and_does_no_harm():
    study = BareStudy(3)
    aggregator, sessions = study.open_epoch()
    updates, uploads = upload_all(sessions, 1)
    aggregator.begin(Turn(1, 0))
    for site, (part,) in uploads.items():
        with pytest.raises(PeerError, match="not signed"):
            aggregator.add(flip(part, 1000))
        aggregator.add(part)
        with pytest.raises(PeerError, match="already") as caught:
            aggregator.add(part)
        assert caught.value.site == site
    own, *others = updates.values()
    opened = sessions[0].open(sum_of(1, 0), aggregator.sums()[0], own, whole=False)
    assert is_exact(opened.others, others, 3)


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
    first, second, *rest = (part for (part,) in upload_all(sessions, 1)[1].values())
    aggregator.begin(Turn(1, 0))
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
    aggregator.begin(Turn(1, 0))
    with pytest.raises(PeerError, match="cohort"):
        aggregator.add(resign(study, upload_all(sessions, 1)[1]["site-0-0"][0], cohort=1))


def test_site_gives_values_only_to_a_complete_sum_that_it_is_in():
    study, values = BareStudy(3, 3, 1), random_values(MIXED, 0)
    session = study.open_epoch(study.roster.sites[1:])[1][2]
    for cohort in (0, 2, 3, -1, None):
        with pytest.raises(LocalError, match=r"lacks members|is not in the sum"):
            session.contribute(sum_of(1, cohort), values)
        with pytest.raises(LocalError, match=r"lacks members|is not in the sum"):
            session.open(sum_of(1, cohort), [], values, whole=False)


def test_values_are_checked_before_anything_is_encrypted_or_decrypted():
    aggregator, sessions = BareStudy(2).open_epoch()
    total = add_all(aggregator, 1, upload_all(sessions, 1)[1])[0]
    wrong = random_values(MIXED, 0) | {"moments": np.full(7, 16.5, np.float32)}
    with pytest.raises(LocalError, match="moments"):
        sessions[0].contribute(sum_of(2, 0), wrong)
    with pytest.raises(LocalError, match="moments"):
        sessions[0].open(sum_of(1, 0), total, wrong, whole=False)
    assert not sessions[0].halted


def test_sum_of_too_many_parts_is_refused():
    session = BareStudy(1).open_epoch()[1][0]
    with pytest.raises(LocalError, match="too large"):
        session.open(sum_of(1, 0, update_of(10**10)), [], None, whole=True)


def test_site_of_a_broken_cohort_sends_nothing_but_still_learns_from_the_others():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch(study.roster.sites[1:])
    with pytest.raises(LocalError, match="lacks members"):
        sessions[0].contribute(sum_of(1, 0), random_values(MIXED, 0))
    values, uploads = upload_all(sessions, 1)
    opened = sessions[0].open(sum_of(1, 1), add_all(aggregator, 1, uploads)[1], None, whole=True)
    assert is_exact(opened.whole, values.values(), 3)


@pytest.mark.parametrize("kind", sorted(set(Kind) - {Kind.POSITION, Kind.DECISION}))
def test_session_signs_no_other_body_than_a_position_or_a_decision(kind):
    with pytest.raises(LocalError):
        BareStudy(1).open_epoch()[1][0].sign(kind, Turn(1, 0), b"body")


def test_aggregator_loads_no_module_that_could_hold_a_secret():
    code = "import sys, secure_fl.protocol.aggregator; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    secret = {f"secure_fl.crypto.{name}" for name in ("secret_key", "tags", "pads", "exchange")}
    assert "secure_fl.crypto.ciphertexts" in loaded
    assert not {*secret, "torch", "ray", "tenseal"} & set(loaded)

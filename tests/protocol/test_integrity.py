"""What a dishonest aggregator cannot do, and what it cannot see."""

from dataclasses import replace

import numpy as np
import pytest

from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.secret_key import SecretKey
from secure_fl.lab.benchmarks.crypto_study import BareStudy
from secure_fl.protocol.errors import LocalError, PeerError, SumRejected
from secure_fl.protocol.parts import LARGEST_PART, Part
from secure_fl.protocol.sums import Quantity, Turn
from secure_fl.protocol.wire import Kind, parse
from tests.protocol.kit import (
    MIXED,
    add_all,
    flip,
    forge_sum,
    is_exact,
    random_values,
    relabel,
    shift_sum,
    sum_of,
    update_of,
    upload_all,
    with_a_members_keys,
)


def first_parts(sessions, round_):
    return [part for (part,) in upload_all(sessions, round_)[1].values()]


FORGERIES = {
    "member left out": lambda new, old, n: forge_sum(new[1:], n),
    "member doubled": lambda new, old, n: forge_sum([*new, new[0]], n),
    "one member in place of another": lambda new, old, n: forge_sum([new[1], *new[1:]], n),
    "whole sum doubled": lambda new, old, n: forge_sum(new + new, n),
    "member replayed": lambda new, old, n: forge_sum([*new[1:], old[0]], n),
    "sum replayed": lambda new, old, n: forge_sum(old, n, turn=Turn(2, 0)),
    "one slot shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [1]),
    "all slots shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [7] * 32),
    "tag shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [0] * 31 + [1]),
    "padding shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [0] * 30 + [1]),
    "zeros": lambda new, old, n: (s := forge_sum(new, n))[:90] + bytes(len(s) - 90),
    "out of range": lambda new, old, n: (s := forge_sum(new, n))[:90] + b"\xff" * 64 + s[154:],
    "seed or second polynomial altered": lambda new, old, n: flip(forge_sum(new, n), -24),
}


@pytest.mark.parametrize("members", [3, 4])
@pytest.mark.parametrize("forgery", FORGERIES)
def test_wrong_sum_is_rejected_inside_and_outside_the_cohort(forgery, members):
    _, (*cohort, outsider) = BareStudy(members, 1).open_epoch()
    old, (values, uploads) = first_parts(cohort, 1), upload_all(cohort, 2)
    new, (first, second, *rest) = [part for (part,) in uploads.values()], values.values()
    honest = cohort[1].open(sum_of(2, 0), [forge_sum(new, members)], second, whole=False)
    assert is_exact(honest.others, [first, *rest], members)
    for session, own in [(cohort[0], first), (outsider, None)]:
        with pytest.raises(SumRejected) as caught:
            session.open(sum_of(2, 0), [FORGERIES[forgery](new, old, members)], own, whole=False)
        assert (caught.value.cohort, session.halted, caught.value.__cause__) == (0, True, None)
        assert str(caught.value) == (
            f"round 2: the sum of cohort 0 is not that of valid uploads, so site {session.name!r} "
            "needs a new epoch to decrypt. Check the aggregator and the sites in that sum"
        )


def test_sum_cannot_be_moved_to_another_cohort_epoch_or_slot():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch()
    (total,) = add_all(aggregator, 1, upload_all(sessions, 1)[1])[0]
    later = study.open_epoch()[1][3]
    for session, sum_, data in [
        (sessions[0], sum_of(1, 1), relabel(total, cohort=1)),
        (later, sum_of(1, 0), relabel(total, epoch=later.epoch.id)),
        (sessions[4], replace(sum_of(1, 0), turn=Turn(1, 1)), relabel(total, turn=Turn(1, 1))),
    ]:
        with pytest.raises(SumRejected):
            session.open(sum_, [data], None, whole=True)


def test_sum_of_the_only_cohort_is_not_the_sum_of_all_sites():
    aggregator, sessions = BareStudy(3).open_epoch()
    (total,) = add_all(aggregator, 1, upload_all(sessions, 1)[1])[0]
    with pytest.raises(SumRejected, match="all sites") as caught:
        sessions[0].open(sum_of(1, None), [relabel(total, cohort=None)], None, whole=True)
    assert caught.value.cohort is None


@pytest.mark.parametrize(
    "change", [{}, {"name": "other"}, {"length": 2}, {"bound": 6}, {"exact": True}], ids=str
)
def test_sum_opens_under_no_other_context_or_quantity(change):
    """With 17 members, each of these has the same slots as the sum that was sent, or one fewer."""
    quantities = (Quantity("x", 3, 5),)
    aggregator, sessions = BareStudy(17).open_epoch()
    (total,) = add_all(aggregator, 1, upload_all(sessions, 1, quantities)[1])[0]
    other = sum_of(1, 0, (replace(quantities[0], **change),))
    other = other if change else replace(other, context=b"other")
    with pytest.raises(PeerError, match="another layout"):
        sessions[0].open(other, [total], None, whole=True)
    renamed = relabel(total, body=other.layout + parse(total).body[32:])
    with pytest.raises(SumRejected):
        sessions[0].open(other, [renamed], None, whole=True)


def test_members_with_different_contexts_give_no_sum():
    aggregator, sessions = BareStudy(3).open_epoch()
    ours, values = sum_of(1, 0), random_values(MIXED, 0)
    sums = ours, ours, replace(ours, context=b"other")
    parts = [next(s.contribute(each, values)) for s, each in zip(sessions, sums, strict=True)]
    aggregator.begin(ours.turn)
    aggregator.add(parts[0])
    aggregator.add(parts[1])
    with pytest.raises(PeerError, match="layout differs"):
        aggregator.add(parts[2])
    assert aggregator.sums() == {}
    with pytest.raises(SumRejected):
        sessions[0].open(ours, [forge_sum(parts, 3)], values, whole=False)


def test_parts_of_a_sum_cannot_change_places():
    quantities = update_of(2 * 3 * (LARGEST_PART - 1))
    aggregator, (sender, receiver) = BareStudy(1, 1).open_epoch()
    parts = add_all(aggregator, 1, upload_all([sender], 1, quantities)[1])[0]
    first, second = (Part.of(parse(part)) for part in parts)
    bodies = first.place.body([second.ciphertexts]), second.place.body([first.ciphertexts])
    swapped = [relabel(parts[0], body=body) for body in bodies]
    with pytest.raises(SumRejected):
        receiver.open(sum_of(1, 0, quantities), swapped, None, whole=True)


def test_sum_with_a_wrong_header_is_refused_before_any_decryption(monkeypatch):
    study = BareStudy(6, 1)
    aggregator, sessions = study.open_epoch()
    values, uploads = upload_all(sessions, 1)
    sums, right = add_all(aggregator, 1, uploads), sum_of(1, 1)
    monkeypatch.delattr(SecretKey, "decrypt")
    for sum_, parts in [
        (sum_of(2, 1), sums[1]),
        (replace(right, turn=Turn(1, 1)), sums[1]),
        (replace(right, context=b"other"), sums[1]),
        (right, sums[0]),
        (right, []),
        (right, sums[1] * 2),
        (right, [relabel(sums[1][0], body=parse(sums[1][0]).body[:-1])]),
        (right, [relabel(sums[1][0], epoch=bytes(32))]),
        (right, [b"junk"]),
    ]:
        for session, own in [(sessions[0], None), (sessions[6], values["site-1-0"])]:
            with pytest.raises(PeerError) as caught:
                session.open(sum_, parts, own, whole=True)
            assert (type(caught.value), caught.value.site, session.halted) == (
                PeerError,
                None,
                False,
            )


def test_failed_tag_halts_decryption_until_the_next_epoch(monkeypatch):
    study = BareStudy(2, 1)
    aggregator, sessions = study.open_epoch()
    sums, site = add_all(aggregator, 1, upload_all(sessions, 1)[1]), sessions[0]
    with pytest.raises(SumRejected):
        site.open(sum_of(1, 0), [shift_sum(sums[0][0], 2, [1])], None, whole=True)
    with monkeypatch.context() as patch:
        patch.delattr(SecretKey, "decrypt")
        for cohort in (0, 1):
            with pytest.raises(LocalError, match="new epoch"):
                site.open(sum_of(1, cohort), sums[cohort], None, whole=True)
    aggregator, sessions = study.open_epoch()
    values, uploads = upload_all(sessions, 1)
    opened = sessions[0].open(sum_of(1, 1), add_all(aggregator, 1, uploads)[1], None, whole=True)
    assert is_exact(opened.whole, [values["site-1-0"]], 1)


def test_any_error_while_decrypting_halts_the_site(monkeypatch):
    aggregator, (sender, receiver) = BareStudy(1, 1).open_epoch()
    sums = add_all(aggregator, 1, upload_all([sender], 1)[1])
    monkeypatch.delattr(SecretKey, "decrypt")
    with pytest.raises(AttributeError):
        receiver.open(sum_of(1, 0), sums[0], None, whole=True)
    assert receiver.halted


@pytest.mark.parametrize(("exact", "slot"), [(False, 205_940**3), (True, 3)])
def test_member_that_sends_a_valid_tag_on_impossible_values_is_rejected(monkeypatch, exact, slot):
    quantities = (Quantity("x", 1, 1, exact),)
    aggregator, (sender, receiver) = BareStudy(1, 1).open_epoch()
    monkeypatch.setattr("secure_fl.crypto.packing.Packing.pack", lambda *_: np.array([slot]))
    sums = add_all(aggregator, 1, upload_all([sender], 1, quantities)[1])
    with pytest.raises(SumRejected, match="is not that of valid uploads"):
        receiver.open(sum_of(1, 0, quantities), sums[0], None, whole=True)


@pytest.mark.parametrize(
    ("exact", "total", "opens"),
    [(False, total, total <= 6 * 34_323) for total in (0, 1, 50_000, 6 * 34_323, 6 * 34_323 + 1)]
    + [(True, total, total <= 6 * 4) for total in (0, 1, 6 * 4, 6 * 4 + 1)],
)
def test_whether_a_forged_sum_is_rejected_does_not_depend_on_own_values(exact, total, opens):
    sum_ = sum_of(1, 0, (Quantity("x", 1, 4, exact),))
    for value in (-4, -1, 0, 3, 4):
        _, (victim, forger, _) = BareStudy(3).open_epoch()
        own = {"x": np.float32([value])}
        next(victim.contribute(sum_, own))
        forged = with_a_members_keys(forger, sum_, np.array([total]))
        if opens:
            (found,) = victim.open(sum_, [forged], own, whole=False).others["x"]
            assert abs(found) <= (8 if exact else 4)
        else:
            with pytest.raises(SumRejected):
                victim.open(sum_, [forged], own, whole=False)


def is_uniform(residues, prime):
    """Chi-squared on the highest and lowest 6 bits. Fails by chance about once in 10^9."""
    expected = len(residues) / 64
    counts = [np.bincount(b, minlength=64) for b in (residues // (prime // 64 + 1), residues % 64)]
    return all(((count - expected) ** 2 / expected).sum() < 160 for count in counts)


@pytest.mark.parametrize("members", [2, 3, 4])
def test_upload_decrypted_with_the_shared_key_looks_uniform(members):
    first, scheme = sum_of(1, 0, (Quantity("x", 48_000, 4.0),)), scheme_for(members)
    zeros = {"x": np.zeros(48_000, np.float32)}
    _, sessions = BareStudy(members).open_epoch()

    def decrypt(uploads):
        part = Part.of(parse(forge_sum(uploads, members)))
        return sessions[0]._keys.secret_keys[scheme].decrypt(part.ciphertexts, part.place.slots)

    old, other_slot, new = (
        [next(s.contribute(replace(first, turn=turn), zeros)) for s in sessions]
        for turn in (Turn(1, 0), Turn(2, 1), Turn(2, 0))
    )
    assert is_uniform(decrypt(new[-1:]), scheme.prime)
    assert is_uniform(decrypt(new[1:]), scheme.prime)
    for other in (old, other_slot):
        assert is_uniform((decrypt(new[-1:]) - decrypt(other[-1:])) % scheme.prime, scheme.prime)
    assert not is_uniform(decrypt(new), scheme.prime)


def test_nothing_that_the_aggregator_relays_holds_a_secret_or_a_value():
    study, quantities = BareStudy(3, 1), update_of(600, 60)
    handshakes = [study.handshake(site) for site in study.roster.sites]
    seen = [handshake.hello for handshake in handshakes]
    keys = [handshake.join(seen) for handshake in handshakes]
    confirmations = [handshake.confirm(keys) for handshake in handshakes]
    seen += [*keys, *confirmations]
    hidden = []
    for seed, handshake in enumerate(handshakes):
        session, values = handshake.finish(confirmations), random_values(quantities, seed)
        sum_ = sum_of(1, session.cohort, quantities)
        seen += [*session.contribute(sum_, values), session.sign(Kind.DECISION, sum_.turn, b"\1")]
        held, (_, codec) = session._keys, session._prepare(sum_, values)
        slots = codec.pack(values, slice(0, codec.slots))
        hidden += [zeros.first.tobytes() for zeros in session._zeros.values()]
        hidden += [held.tag_secret, held.receipt_secret, *held.pads._shared_secrets.values()]
        hidden += [key.to_bytes()[2000:2600] for key in held.secret_keys.values()]
        hidden += [values["weights"].tobytes(), values["moments"].tobytes(), slots.tobytes()]
        hidden.append(study.identities[session.name]._key.private_bytes_raw())
    wire = b"".join(seen)
    assert not [
        s for s in hidden for i in range(0, min(len(s), 240) - 6, 8) if s[i : i + 6] in wire
    ]


def test_size_of_an_upload_does_not_depend_on_its_values():
    _, sessions = BareStudy(2).open_epoch()
    some = random_values(MIXED, 0)
    values = some, {name: 0 * vector for name, vector in some.items()}
    uploads = (next(s.contribute(sum_of(1, 0), v)) for s, v in zip(sessions, values, strict=True))
    assert len(set(map(len, uploads))) == 1

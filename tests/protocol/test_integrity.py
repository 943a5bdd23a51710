"""What a dishonest aggregator cannot do, and what it cannot see."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.secret_key import SecretKey
from secure_fl.lab.benchmarks.crypto_study import BareStudy, layout_of, random_update
from secure_fl.protocol.errors import LocalError, PeerError, SumRejected
from secure_fl.protocol.parts import LARGEST_PART, Part
from secure_fl.protocol.wire import parse
from secure_fl.update import Update
from tests.protocol.kit import (
    add_all,
    flip,
    forge_sum,
    relabel,
    shift_sum,
    upload_all,
    with_a_members_keys,
)

LAYOUT = layout_of(50, 7)


def first_parts(sessions, round_):
    return [part for (part,) in upload_all(sessions, round_, LAYOUT)[1].values()]


FORGERIES = {
    "member left out": lambda new, old, n: forge_sum(new[1:], n),
    "member doubled": lambda new, old, n: forge_sum([*new, new[0]], n),
    "one member in place of another": lambda new, old, n: forge_sum([new[1], *new[1:]], n),
    "whole sum doubled": lambda new, old, n: forge_sum(new + new, n),
    "member replayed": lambda new, old, n: forge_sum([*new[1:], old[0]], n),
    "sum replayed": lambda new, old, n: forge_sum(old, n, round=2),
    "one slot shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [1]),
    "all slots shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [7] * 32),
    "tag shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [0] * 31 + [1]),
    "padding shifted": lambda new, old, n: shift_sum(forge_sum(new, n), n, [0] * 30 + [1]),
    "zeros": lambda new, old, n: (s := forge_sum(new, n))[:88] + bytes(len(s) - 88),
    "out of range": lambda new, old, n: (s := forge_sum(new, n))[:88] + b"\xff" * 64 + s[152:],
    "seed or second polynomial altered": lambda new, old, n: flip(forge_sum(new, n), -24),
}


@pytest.mark.parametrize("members", [3, 4])
@pytest.mark.parametrize("forgery", FORGERIES)
def test_wrong_sum_is_rejected_inside_and_outside_the_cohort(forgery, members):
    _, (*cohort, outsider) = BareStudy(members, 1).open_epoch()
    old, new = first_parts(cohort, 1), first_parts(cohort, 2)
    assert cohort[1].open_sum(2, LAYOUT, 0, [forge_sum(new, members)]).sites == members - 1
    for session in (cohort[0], outsider):
        with pytest.raises(SumRejected, match="is not that of valid uploads") as caught:
            session.open_sum(2, LAYOUT, 0, [FORGERIES[forgery](new, old, members)])
        assert (caught.value.cohort, caught.value.banned, session.can_open(1)) == (0, False, False)


def test_sum_cannot_be_moved_to_another_cohort_epoch_or_layout():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch()
    (total,) = add_all(aggregator, 1, upload_all(sessions, 1, LAYOUT)[1])[0]
    later, other = study.open_epoch()[1][3], replace(LAYOUT, digest=bytes(32))
    subject = sessions[4]._subject(0, sessions[4]._codec(0, other))
    other_body = subject.layout + parse(total).body[32:]
    for session, layout, cohort, data in [
        (sessions[0], LAYOUT, 1, relabel(total, cohort=1)),
        (later, LAYOUT, 0, relabel(total, epoch=later.epoch.id)),
        (sessions[4], other, 0, relabel(total, body=other_body)),
    ]:
        with pytest.raises(SumRejected):
            session.open_sum(1, layout, cohort, [data])


def test_parts_of_a_sum_cannot_change_places():
    layout = layout_of(2 * 3 * (LARGEST_PART - 1))
    aggregator, (sender, receiver) = BareStudy(1, 1).open_epoch()
    parts = add_all(aggregator, 1, upload_all([sender], 1, layout)[1])[0]
    first, second = (Part.of(parse(part)) for part in parts)
    swapped = first.place.body([second.ciphertexts]), second.place.body([first.ciphertexts])
    with pytest.raises(SumRejected):
        receiver.open_sum(1, layout, 0, [relabel(parts[0], body=body) for body in swapped])


def test_sum_with_a_wrong_header_is_refused_before_any_decryption(monkeypatch):
    study = BareStudy(6, 1)
    aggregator, sessions = study.open_epoch()
    sums = add_all(aggregator, 1, upload_all(sessions, 1, LAYOUT)[1])
    monkeypatch.delattr(SecretKey, "decrypt")
    cut = relabel(sums[1][0], body=parse(sums[1][0]).body[:-1])
    for session, round_, layout, parts in [
        (sessions[0], 2, LAYOUT, sums[1]),
        (sessions[1], 1, layout_of(51, 6), sums[1]),
        (sessions[2], 1, LAYOUT, sums[0]),
        (sessions[3], 1, LAYOUT, []),
        (sessions[4], 1, LAYOUT, [cut]),
        (sessions[5], 1, LAYOUT, [b"junk"]),
        (sessions[6], 2, LAYOUT, [relabel(sums[1][0], round=2)]),
    ]:
        with pytest.raises(PeerError) as caught:
            session.open_sum(round_, layout, 1, parts)
        assert caught.value.site is None
        assert session.can_open(1)
        assert not study.strikes[session.name].failures


def test_failed_tag_halts_the_epoch_and_a_second_bans_the_cohort_for_good():
    study = BareStudy(2, 1)
    for banned in (False, True):
        aggregator, sessions = study.open_epoch()
        sums, site = add_all(aggregator, 1, upload_all(sessions, 1, LAYOUT)[1]), sessions[0]
        with pytest.raises(SumRejected) as caught:
            site.open_sum(1, LAYOUT, 0, [shift_sum(sums[0][0], 2, [1])])
        assert caught.value.banned is banned
        assert not (site.can_open(0) or site.can_open(1) or site.can_vote)
        with pytest.raises(LocalError):
            site.open_sum(1, LAYOUT, 1, sums[1])
    site, mate, _ = study.open_epoch()[1]
    assert [site.can_open(0), site.can_open(1), mate.can_open(0)] == [False, True, True]


def test_member_that_sends_a_valid_tag_on_impossible_values_is_rejected(monkeypatch):
    aggregator, (sender, receiver) = BareStudy(1, 1).open_epoch()
    too_large = lambda self, values, bound: np.full(self.slots_for(len(values)), self.radix**3)  # noqa: E731
    monkeypatch.setattr("secure_fl.crypto.packing.Packing.pack", too_large)
    sums = add_all(aggregator, 1, upload_all([sender], 1, LAYOUT)[1])
    with pytest.raises(SumRejected):
        receiver.open_sum(1, LAYOUT, 0, sums[0])


@pytest.mark.parametrize("total", [0, 1, 50_000, 6 * 34_323, 6 * 34_323 + 1])
def test_whether_a_forged_sum_is_rejected_does_not_depend_on_the_sites_own_update(total):
    layout, outcomes = layout_of(3), set()
    for value in (-4, -0.5, 0, 3, 4):
        _, (victim, forger, _) = BareStudy(3).open_epoch()
        victim.upload(1, layout, Update(np.full(3, value, np.float32), np.float32([])))
        forger.upload(1, layout, random_update(layout, 0))
        forged = with_a_members_keys(forger, np.array([total]))
        try:
            assert np.abs(victim.open_sum(1, layout, 0, [forged]).mean.weights).max() <= 4
            outcomes.add("opened")
        except SumRejected:
            outcomes.add("rejected")
    assert outcomes == {"opened" if total <= 6 * 34_323 else "rejected"}


@pytest.mark.parametrize("total", [0, 3, 4])
def test_whether_forged_totals_are_rejected_does_not_depend_on_the_sites_own_vote(total):
    for own in (0, 1):
        _, (victim, forger, _) = BareStudy(3).open_epoch()
        victim.vote(1, np.array([own], np.uint8))
        forger.vote(1, np.array([0], np.uint8))
        forged = with_a_members_keys(forger, np.array([total]))
        with pytest.raises(SumRejected) if total > 3 else nullcontext():
            victim.open_votes(1, [forged])


def is_uniform(residues, prime):
    """Chi-squared on the highest and lowest 6 bits. Fails by chance about once in 10^9."""
    expected = len(residues) / 64
    counts = [np.bincount(b, minlength=64) for b in (residues // (prime // 64 + 1), residues % 64)]
    return all(((count - expected) ** 2 / expected).sum() < 160 for count in counts)


@pytest.mark.parametrize("members", [2, 3, 4])
def test_upload_decrypted_with_the_shared_key_looks_uniform(members):
    layout, scheme = layout_of(48_000), scheme_for(members)
    zeros = Update(np.zeros(48_000, np.float32), np.float32([]))
    _, sessions = BareStudy(members).open_epoch()

    def decrypt(uploads):
        part = Part.of(parse(forge_sum(uploads, members)))
        return sessions[0]._keys.secret_keys[scheme].decrypt(part.ciphertexts, part.place.slots)

    old, new = ([next(s.upload(round_, layout, zeros)) for s in sessions] for round_ in (1, 2))
    assert is_uniform(decrypt(new[-1:]), scheme.prime)
    assert is_uniform(decrypt(new[1:]), scheme.prime)
    assert is_uniform((decrypt(new[-1:]) - decrypt(old[-1:])) % scheme.prime, scheme.prime)
    assert not is_uniform(decrypt(new), scheme.prime)


def test_nothing_that_the_aggregator_relays_holds_a_secret_or_a_value():
    study, layout = BareStudy(3, 1), layout_of(600, 60)
    handshakes = [study.handshake(site) for site in study.roster.sites]
    seen = [handshake.hello for handshake in handshakes]
    keys, *_ = [handshake.join(seen) for handshake in handshakes]
    confirmations = [handshake.confirm(keys) for handshake in handshakes]
    seen += [keys, *confirmations]
    hidden = []
    for seed, handshake in enumerate(handshakes):
        session, update = handshake.finish(confirmations), random_update(layout, seed)
        seen += [*session.upload(1, layout, update), session.decide(1, {0: True})]
        held, codec = session._keys, session._codec(session.cohort, layout)
        slots = codec.pack(update, slice(0, codec.slots))
        hidden += [zeros.first.tobytes() for zeros in session._sent[session.cohort].zeros.values()]
        hidden += [held.tag_secret, held.receipt_secret, *held.pads._shared_secrets.values()]
        hidden += [key.to_bytes()[2000:2600] for key in held.secret_keys.values()]
        hidden += [update.weights.tobytes(), update.moments.tobytes(), slots.tobytes()]
        hidden.append(study.identities[session.name]._key.private_bytes_raw())
    wire = b"".join(seen)
    assert not [
        s for s in hidden for i in range(0, min(len(s), 240) - 6, 8) if s[i : i + 6] in wire
    ]


def test_size_of_an_upload_does_not_depend_on_its_values():
    _, sessions = BareStudy(2).open_epoch()
    updates = random_update(LAYOUT, 0), Update(np.zeros(50, np.float32), np.zeros(7, np.float32))
    sizes = {len(next(s.upload(1, LAYOUT, u))) for s, u in zip(sessions, updates, strict=True)}
    assert len(sizes) == 1

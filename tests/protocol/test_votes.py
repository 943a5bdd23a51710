from dataclasses import replace

import numpy as np
import pytest

from secure_fl.lab.benchmarks.crypto_study import BareStudy, layout_of
from secure_fl.protocol.errors import LocalError, PeerError, SumRejected
from tests.protocol.kit import forge_sum, upload_all

MASK = np.array([True, False, False, True])


def cast(sessions, units=20):
    votes = np.random.default_rng(0).integers(0, 2, (len(sessions), units), np.uint8)
    votes[:, 0], votes[:, 1] = 0, 1
    return votes, [next(s.vote(1, v)) for s, v in zip(sessions, votes, strict=True)]


@pytest.mark.parametrize("sizes", [(1,), (3,), (3, 4), (64, 3)])
def test_vote_totals_cover_the_whole_study(sizes):
    aggregator, sessions = BareStudy(*sizes).open_epoch()
    votes, (*most, last) = cast(sessions)
    aggregator.begin(1)
    assert aggregator.sums() == {}
    for part in (*most, last):
        aggregator.add(part)
    for session in {sessions[0], sessions[-1]}:
        assert np.array_equal(session.open_votes(1, aggregator.vote_sum()), votes.sum(0))


def test_vote_with_a_site_missing_has_no_total_and_a_partial_one_is_rejected():
    aggregator, sessions = BareStudy(3, 3).open_epoch()
    _, parts = cast(sessions)
    aggregator.begin(1)
    for part in parts[:-1]:
        aggregator.add(part)
    assert aggregator.vote_sum() is None
    with pytest.raises(SumRejected, match="the votes"):
        sessions[0].open_votes(1, [forge_sum(parts[:3], 6)])
    assert not sessions[0].can_open(0)


def test_site_that_votes_many_times_over_is_rejected(monkeypatch):
    _, sessions = BareStudy(3).open_epoch()
    _, parts = cast(sessions[:2])
    monkeypatch.setattr("secure_fl.protocol.session.pack_votes", lambda v: v.astype(np.int64))
    parts += sessions[2].vote(1, np.full(20, 4, np.uint8))
    with pytest.raises(SumRejected):
        sessions[0].open_votes(1, [forge_sum(parts, 3)])


def test_site_votes_once_with_bits_and_only_among_everyone():
    study = BareStudy(3, 1)
    sessions, partial = study.open_epoch()[1], study.open_epoch(study.roster.sites[:3])[1]
    _, parts = cast(sessions[:1])
    for session, votes in [(sessions[0], [1]), (sessions[1], [2]), (partial[0], [1])]:
        with pytest.raises(LocalError):
            session.vote(1, np.array(votes, np.uint8))
    with pytest.raises(PeerError, match="has not voted"):
        sessions[2].open_votes(1, [forge_sum(parts, 4)])


def test_mask_needs_every_sites_signature_of_that_mask_round_and_study():
    study = BareStudy(2, 1)
    *most, last = study.open_epoch()[1]
    signatures = [session.sign_local_units(5, MASK) for session in most]
    genuine = last.sign_local_units(5, MASK)
    rejoined = study.open_epoch()[1][0]
    rejoined.check_local_units(signatures[0], [genuine, *signatures])
    study.terms = replace(study.terms, config=bytes(32))
    for substitute in (
        signatures[0],
        last.sign_local_units(5, ~MASK),
        last.sign_local_units(5, np.append(MASK, False)),
        last.sign_local_units(4, MASK),
        study.open_epoch()[1][-1].sign_local_units(5, MASK),
    ):
        with pytest.raises(PeerError) as caught:
            rejoined.check_local_units(signatures[0], [*signatures, substitute])
        assert caught.value.site == last.name


def test_members_with_different_masks_of_local_units_give_no_sum():
    aggregator, sessions = BareStudy(3).open_epoch()
    ours = layout_of(30)
    uploads = upload_all(sessions[:2], 1, ours)[1]
    uploads |= upload_all(sessions[2:], 1, replace(ours, digest=bytes(32)))[1]
    parts = [part for (part,) in uploads.values()]
    aggregator.begin(1)
    aggregator.add(parts[0])
    aggregator.add(parts[1])
    with pytest.raises(PeerError, match="layout differs"):
        aggregator.add(parts[2])
    assert aggregator.sums() == {}
    with pytest.raises(SumRejected):
        sessions[0].open_sum(1, ours, 0, [forge_sum(parts, 3)])

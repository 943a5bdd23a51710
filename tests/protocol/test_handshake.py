import copy

import pytest

from secure_fl.config.cohorts import LARGEST_STUDY
from secure_fl.crypto.exchange import ENCAPSULATION_BYTES
from secure_fl.crypto.identity import Identity
from secure_fl.lab.benchmarks.crypto_study import BareStudy, finish_handshakes
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.epoch import Terms
from secure_fl.protocol.errors import LocalError, MismatchError, PeerError
from secure_fl.protocol.handshake import Handshake, handshake_bytes
from secure_fl.protocol.keys import Offer
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.wire import MAX_MESSAGE_BYTES, parse
from tests.protocol.kit import flip, resign


@pytest.fixture
def study():
    return BareStudy(3)


def start(study):
    handshakes = [study.handshake(site) for site in study.roster.sites]
    return handshakes, [handshake.hello for handshake in handshakes]


def join(study):
    handshakes, hellos = start(study)
    return handshakes, [handshake.join(hellos) for handshake in handshakes]


def odd_handshake(study, site, what):
    identity, keys, cohorts = study.identities[site], dict(study.roster.keys), study.roster.cohorts
    config = bytes(32) if what == "configuration" else study.terms.config
    initial = bytes(32) if what == "initial weights" else study.terms.initial
    run = bytes(32) if what == "run" else study.terms.run
    if what == "identity":
        identity = Identity.generate()
        keys[site] = identity.public
    if what == "roster":
        cohorts = [cohorts[0][:1], cohorts[0][1:]]
    roster, terms = Roster(keys, cohorts), Terms(config, initial, run)
    return Handshake(site, identity, roster, terms)


@pytest.mark.parametrize("what", ["identity", "roster", "configuration", "initial weights", "run"])
@pytest.mark.parametrize("odd", [0, 2])
def test_every_party_names_the_site_that_differs(study, what, odd):
    site, (handshakes, hellos) = study.roster.sites[odd], start(study)
    handshakes[odd] = odd_handshake(study, site, what)
    hellos[odd] = handshakes[odd].hello
    checks = [handshake.join for handshake in handshakes]
    if what == "identity":
        del checks[odd]
    for check in [*checks, lambda h: Aggregator(study.roster, study.terms.config, h)]:
        with pytest.raises(MismatchError, match=f"{site}.*{what}") as caught:
            check(hellos)
        assert caught.value.site == site


def test_job_with_another_configuration_than_all_the_sites_is_refused(study):
    with pytest.raises(MismatchError, match="configuration"):
        Aggregator(study.roster, bytes(32), start(study)[1])


def test_site_whose_key_is_not_in_its_own_roster_stops_at_once(study):
    study.identities["site-0-1"] = Identity.generate()
    with pytest.raises(MismatchError, match="site-0-1"):
        study.handshake("site-0-1")


def test_epoch_is_fresh_and_independent_of_the_order_of_hellos(study):
    handshakes, hellos = start(study)
    epoch = Aggregator(study.roster, study.terms.config, hellos[::-1]).epoch
    assert {session.epoch.id for session in finish_handshakes(handshakes, hellos)} == {epoch.id}
    assert study.open_epoch()[0].epoch.id != epoch.id


def test_first_site_present_deals_and_a_broken_cohort_is_incomplete():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch(study.roster.sites[1:])
    assert aggregator.epoch.dealer == "site-0-1"
    assert [aggregator.epoch.is_complete(cohort) for cohort in (0, 1)] == [False, True]
    assert not aggregator.epoch.is_complete(None)
    assert all(session.epoch == aggregator.epoch for session in sessions)


def test_site_refuses_an_epoch_without_its_latest_hello(study):
    hellos = start(study)[1]
    for offered in (hellos, hellos[1:]):
        with pytest.raises(PeerError, match="latest hello"):
            study.handshake("site-0-0").join(offered)


def test_replayed_hello_and_keys_of_an_absent_site_open_no_epoch(study):
    old, old_keys = join(study)
    new, hellos = start(study)
    keys = [handshake.join([*hellos[:2], old[2].hello]) for handshake in new[:2]]
    with pytest.raises(PeerError, match="another epoch"):
        new[0].confirm([*keys, old_keys[2]])
    with pytest.raises(PeerError, match="'site-0-2' has sent no keys"):
        new[1].confirm(keys)


def test_epoch_needs_a_fresh_confirmation_from_every_site(study):
    (old, old_keys), (new, keys) = join(study), join(study)
    *most, _ = (handshake.confirm(keys) for handshake in new)
    for handshake, last, problem in [
        (new[0], [old[2].confirm(old_keys)], "another epoch"),
        (new[1], [], "'site-0-2' has sent no confirm"),
        (new[2], most[:1], "second"),
    ]:
        with pytest.raises(PeerError, match=problem):
            handshake.finish([*most, *last])


def test_keys_and_confirmations_may_come_in_any_order(study):
    handshakes, keys = join(study)
    confirmations = [h.confirm(keys[i:] + keys[:i]) for i, h in enumerate(handshakes)]
    assert len({h.finish(confirmations[::-1])._keys.tag_secret for h in handshakes}) == 1


@pytest.mark.parametrize("sender", [0, 1], ids=["dealer", "another site"])
def test_site_that_shows_two_valid_keys_messages_is_caught(study, sender):
    handshakes, keys = join(study)
    offer, other = handshakes[sender]._state, list(keys)
    body = Offer(study.roster.sites[sender], offer.epoch, offer._exchange).body
    other[sender] = resign(study, keys[sender], body=body)
    confirmations = [h.confirm(k) for h, k in zip(handshakes, [keys, keys, other], strict=True)]
    for handshake in handshakes:
        with pytest.raises(PeerError, match="other keys"):
            handshake.finish(confirmations)


def test_confirmation_covers_the_entries_that_a_site_does_not_open(study):
    handshakes, keys = join(study)
    twin = copy.copy(handshakes[0])
    other = [keys[0], resign(study, keys[1], body=flip(bytes(parse(keys[1]).body), 0)), keys[2]]
    assert parse(handshakes[0].confirm(keys)).body != parse(twin.confirm(other)).body


@pytest.mark.parametrize("byte", [0, ENCAPSULATION_BYTES - 1, ENCAPSULATION_BYTES])
@pytest.mark.parametrize("sender", [0, 1], ids=["dealer", "another site"])
@pytest.mark.parametrize("problem", ["not signed", "does not open"])
def test_tampered_encapsulation_stops_the_handshake(study, problem, sender, byte):
    handshakes, keys = join(study)
    altered = resign(study, keys[sender], body=flip(bytes(parse(keys[sender]).body), 8 * byte))
    keys[sender] = altered[:-64] + keys[sender][-64:] if problem == "not signed" else altered
    with pytest.raises(PeerError, match=problem) as caught:
        handshakes[sender + 1].confirm(keys)
    assert caught.value.site == study.roster.sites[sender]
    with pytest.raises(LocalError, match="out of order"):
        handshakes[sender + 1].finish([])


@pytest.mark.parametrize("receiver", range(3))
@pytest.mark.parametrize("how", ["cut", "empty", "dealt by another", "from outside", "twice"])
def test_keys_must_come_intact_and_once_from_each_site_of_the_epoch(how, receiver):
    study = BareStudy(4)
    handshakes, hellos = start(study)
    first, second, third = (handshake.join(hellos[:3]) for handshake in handshakes[:3])
    offered, problem = {
        "cut": ([resign(study, first, body=parse(first).body[:-1]), second], "does not open"),
        "empty": ([resign(study, first, body=b""), second], "does not open"),
        "dealt by another": ([first, resign(study, first, sender="site-0-1")], "one entry"),
        "from outside": ([first, second, resign(study, third, sender="site-0-3")], "not in the"),
        "twice": ([first, second, second], "second"),
    }[how]
    with pytest.raises(PeerError, match=problem):
        handshakes[receiver].confirm([*offered, third])


@pytest.mark.parametrize(
    ("at", "weak"), [(0, bytes(32)), (32, b"\xff" * 32)], ids=["X25519", "KEM"]
)
def test_weak_exchange_key_names_its_site(study, at, weak):
    handshakes, hellos = start(study)
    body = bytes(parse(hellos[2]).body)
    hellos[2] = resign(study, hellos[2], body=body[:at] + weak + body[at + 32 :])
    with pytest.raises(PeerError, match=r"site-0-2.*weak"):
        handshakes[0].join(hellos)


def test_weak_exchange_key_of_an_earlier_site_names_it_too(study):
    handshakes, hellos = start(study)
    weak = handshakes[1]._state.public = bytes(32) + handshakes[1]._state.public[32:]
    hellos[1] = resign(study, hellos[1], body=weak + parse(hellos[1]).body[len(weak) :])
    keys = [handshake.join(hellos[1:]) for handshake in handshakes[1:]]
    with pytest.raises(PeerError, match=r"site-0-1.*weak"):
        handshakes[2].confirm(keys)


@pytest.mark.parametrize("sizes", [(1,), (3,), (3, 3), (40, 3)])
def test_no_step_sends_a_site_more_than_the_bound(sizes):
    cohorts = [[f"{c}-{i}".ljust(63, "x") for i in range(size)] for c, size in enumerate(sizes)]
    study = BareStudy(1)
    study.identities = {site: Identity.generate() for cohort in cohorts for site in cohort}
    study.roster = Roster({site: i.public for site, i in study.identities.items()}, cohorts)
    handshakes, keys = join(study)
    steps = [h.hello for h in handshakes], keys, [h.confirm(keys) for h in handshakes]
    most = max(sum(map(len, step)) for step in steps)
    assert most <= handshake_bytes(sum(sizes)) < most + 200_000


def test_dealer_of_the_largest_study_fits_its_keys_in_one_message():
    handshakes, hellos = start(BareStudy(3, *[1] * (LARGEST_STUDY - 3)))
    assert len(handshakes[0].join(hellos)) <= MAX_MESSAGE_BYTES


def test_no_hellos_or_two_from_one_site_are_refused(study):
    hellos = start(study)[1]
    for offered in ([], [*hellos, study.handshake("site-0-0").hello]):
        with pytest.raises(PeerError):
            Aggregator(study.roster, study.terms.config, offered)


def test_one_hello_gives_at_most_one_session(study):
    handshakes, hellos = start(study)
    finish_handshakes(handshakes, hellos)
    early = study.handshake("site-0-0")
    for step in (handshakes[0].join, handshakes[1].confirm, handshakes[2].finish, early.finish):
        with pytest.raises(LocalError, match="out of order"):
            step([])


@pytest.mark.parametrize(
    ("names", "cohorts", "problem"),
    [
        ("ab", ["a"], "'b' is in 0 cohorts"),
        ("a", ["ab"], "'b' has no public key"),
        ("ab", ["ab", "b"], "'b' is in 2 cohorts"),
        ("a", ["a", ""], "1 to 64"),
        ("", [], "1 to 512"),
        ("/", ["/"], "not a site name"),
    ],
)
def test_inconsistent_roster_is_refused(names, cohorts, problem):
    with pytest.raises(ValueError, match=problem):
        Roster({name: Identity.generate().public for name in names}, cohorts)


def test_two_sites_cannot_share_a_key():
    with pytest.raises(ValueError, match="same key"):
        Roster(dict.fromkeys("ab", Identity.generate().public), ["ab"])

import pytest

from secure_fl.crypto.identity import Identity
from secure_fl.lab.benchmarks.crypto_study import BareStudy, finish_handshakes
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.epoch import Terms
from secure_fl.protocol.errors import LocalError, MismatchError, PeerError
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.keys import deal
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.strikes import Strikes
from secure_fl.protocol.wire import parse
from tests.protocol.kit import flip, resign


@pytest.fixture
def study():
    return BareStudy(3)


def start(study):
    handshakes = [study.handshake(site) for site in study.roster.sites]
    return handshakes, [handshake.hello for handshake in handshakes]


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
    return Handshake(site, identity, roster, terms, study.ranges, Strikes())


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


def test_first_site_present_deals_and_a_broken_cohort_cannot_upload():
    study = BareStudy(3, 3)
    aggregator, sessions = study.open_epoch(study.roster.sites[1:])
    assert aggregator.epoch.dealer == "site-0-1"
    assert [aggregator.epoch.is_complete(cohort) for cohort in (0, 1)] == [False, True]
    assert [session.can_upload for session in sessions] == [False, False, True, True, True]
    assert not any(session.can_vote or session.can_open(0) for session in sessions)


def test_site_refuses_an_epoch_without_its_latest_hello(study):
    hellos = start(study)[1]
    for offered in (hellos, hellos[1:]):
        with pytest.raises(PeerError, match="latest hello"):
            study.handshake("site-0-0").join(offered)


def test_replayed_hello_and_confirmation_of_an_absent_site_open_no_epoch(study):
    old, old_hellos = start(study)
    old_keys = next(filter(None, [handshake.join(old_hellos) for handshake in old]))
    old_confirmation = old[2].confirm(old_keys)
    new, hellos = start(study)
    keys, _ = (handshake.join([*hellos[:2], old_hellos[2]]) for handshake in new[:2])
    confirmations = [handshake.confirm(keys) for handshake in new[:2]]
    with pytest.raises(PeerError, match="another epoch"):
        new[0].finish([*confirmations, old_confirmation])
    with pytest.raises(PeerError, match="'site-0-2' has not confirmed"):
        new[1].finish([*confirmations, confirmations[0]])


def test_dealer_that_deals_two_sets_of_keys_is_caught(study):
    handshakes, hellos = start(study)
    keys, *_ = [handshake.join(hellos) for handshake in handshakes]
    joined = handshakes[0]._state
    other = resign(study, keys, body=deal(joined.epoch, joined.shared_secrets))
    confirmations = [h.confirm(k) for h, k in zip(handshakes, [keys, keys, other], strict=True)]
    for handshake in handshakes:
        with pytest.raises(PeerError, match="other keys"):
            handshake.finish(confirmations)


@pytest.mark.parametrize("how", ["not signed", "not the dealer", "does not open"])
def test_keys_must_come_intact_from_the_dealer(study, how):
    handshakes, hellos = start(study)
    keys, *_ = [handshake.join(hellos) for handshake in handshakes]
    offered = {
        "not signed": flip(keys, 4000),
        "not the dealer": resign(study, keys, sender="site-0-2"),
        "does not open": resign(study, keys, body=parse(keys).body[:-1]),
    }
    with pytest.raises(PeerError, match=how):
        handshakes[1].confirm(offered[how])


def test_weak_exchange_key_names_its_site(study):
    handshakes, hellos = start(study)
    hellos[2] = resign(study, hellos[2], body=bytes(32) + parse(hellos[2]).body[32:])
    with pytest.raises(PeerError, match=r"site-0-2.*weak"):
        handshakes[0].join(hellos)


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

"""A peer's signature does not make the body of its position or decision well formed."""

import json

import pytest

from secure_fl.crypto.identity import Identity
from secure_fl.protocol.decisions import decision_body, read_decision
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.position import Position, read_position
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import Kind, Message, parse, sign
from secure_fl.storage.home import load_identity, site_home

EPOCH = bytes(range(32))
IDENTITIES = {name: Identity.generate() for name in ("north", "south")}
ROSTER = Roster({name: each.public for name, each in IDENTITIES.items()}, (("north",), ("south",)))

WRONG_FIELDS = [
    {"note": "text"},
    {"turn": [1]},
    {"turn": [1, 0, 0]},
    {"turn": [1.5, 0]},
    {"turn": ["1", 0]},
    {"turn": None},
    {"phase": "asleep"},
    {"again": "maybe"},
    {"onward": 1},
    {"lead": -1},
    {"lead": float("nan")},
    {"lead": float("inf")},
    {"changes": -1},
    {"most_changes": 2**32},
    {"sum_round": True},
    {"receipt": "ab"},
    {"receipt": "ab" * 32 + "\n"},
    {"outcome": "zz" * 32},
    {"settled": 1},
    {"endorsed": [-1]},
]
WRONG_POSITIONS = [b"", b"{", b"[]", b"null", b"\xff", b"{}{}", b"[" * 5000]
WRONG_POSITIONS += [json.dumps(fields).encode() for fields in WRONG_FIELDS]


def signed(kind, body, epoch=EPOCH):
    return sign(Message(kind, epoch, body, "north", Turn(2, 0)), IDENTITIES["north"])


def test_a_position_and_a_decision_are_read_as_they_were_written():
    position = Position(Turn(2, 1), "holding", lead=1.5, receipt="ab" * 32, endorsed=(1, 0))
    assert read_position(parse(signed(Kind.POSITION, position.body()))) == position
    decision = signed(Kind.DECISION, decision_body(ROSTER, {1: False}))
    assert vars(read_decision(ROSTER, decision, EPOCH)) == {
        "site": "north",
        "round": 2,
        "accepted": {1: False},
    }


@pytest.mark.parametrize("body", WRONG_POSITIONS, ids=lambda body: str(body[:30]))
def test_a_malformed_position_is_its_senders_fault(body):
    with pytest.raises(PeerError, match="does not hold a position") as wrong:
        read_position(parse(signed(Kind.POSITION, body)))
    assert wrong.value.site == "north"


@pytest.mark.parametrize("body", [b"", b"\1", b"\1\1\1", b"\1\3", b"\xff\0"])
def test_a_malformed_decision_is_its_senders_fault(body):
    with pytest.raises(PeerError, match="one verdict for each cohort") as wrong:
        read_decision(ROSTER, signed(Kind.DECISION, body), EPOCH)
    assert wrong.value.site == "north"


@pytest.mark.parametrize(("kind", "epoch"), [(Kind.POSITION, EPOCH), (Kind.DECISION, bytes(32))])
def test_a_message_of_another_kind_or_epoch_is_no_decision(kind, epoch):
    with pytest.raises(PeerError):
        read_decision(ROSTER, signed(kind, b"\1\1", epoch), EPOCH)


@pytest.mark.parametrize("fields", [{"phase": "asleep"}, {"turn": [-1, 9]}, {"turn": [2**70, 0]}])
def test_a_peers_malformed_position_does_not_close_a_site(make, fields):
    driver = make()
    driver.start("abc")
    *honest, last = driver.positions("abc")
    last = parse(last)
    wrong = Message(last.kind, last.epoch, json.dumps(fields).encode(), "site-c", last.turn, 0)
    said, _ = driver.train("ab", (*honest, sign(wrong, load_identity(site_home("site-c")))))
    assert set(said) <= {"ready", "unmatched"}
    assert {each.round for each in driver.trainings} <= {1}
    assert driver.play("abc") == 1

import json
from types import SimpleNamespace

import numpy as np
import pytest

from secure_fl.crypto import exchange
from secure_fl.crypto.addition import CiphertextSum
from secure_fl.crypto.ciphertexts import squeeze, unsqueeze
from secure_fl.crypto.identity import Identity, PublicKey
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.pads import Pads
from secure_fl.crypto.schemes import SCHEMES
from secure_fl.crypto.tags import BadTag, TagKey
from secure_fl.protocol import keys
from secure_fl.protocol.codec import Codec
from secure_fl.protocol.epoch import Terms, agree_epoch, run_digest
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.parts import Subject
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.sums import Quantity, Sum, Turn
from secure_fl.protocol.wire import (
    MAX_MESSAGE_BYTES,
    VERSION,
    Kind,
    Message,
    describe,
    encode,
    parse,
    receive,
)
from tests.protocol import reference

unhex = bytes.fromhex
VECTORS = json.loads(reference.PATH.read_text())
HANDSHAKE, SUMS, MESSAGES = VECTORS["handshake"], VECTORS["sums"], VECTORS["messages"]
HELLOS, KEYS, CONFIRMATIONS = (
    [unhex(message) for message in HANDSHAKE[step]] for step in ("hellos", "keys", "confirmations")
)
EPOCH = unhex(HANDSHAKE["epoch"])
ROSTER = Roster({site: PublicKey(key) for site, key in reference.PUBLIC.items()}, ["abc"])
TERMS = Terms(reference.CONFIG, reference.INITIAL, run_digest(reference.RUN))


def test_committed_vectors_are_the_independent_references():
    assert reference.vectors(HANDSHAKE["encapsulations"]) == VECTORS
    assert VECTORS["version"] == VERSION
    assert tuple(scheme.prime for scheme in SCHEMES) == reference.PRIMES


@pytest.mark.parametrize("case", VECTORS["packing"], ids=lambda case: case["members"])
def test_packing(case):
    packing = Packing.rounded(case["members"], 4.0)
    values = np.float32(case["values"])
    assert packing.quantise(values).T.ravel()[:7].tolist() == case["integers"]
    assert packing.pack(values).tolist() == case["slots"]
    totals = packing.unpack(np.array(case["slots"]) * packing.members)
    assert (totals.T.ravel()[:7] / packing.members).tolist() == case["integers"]


@pytest.mark.parametrize("case", VECTORS["protection"], ids=lambda case: case["prime"])
def test_tags_and_pads(case):
    key, nonce = TagKey(unhex(case["tag_secret"]), case["prime"]), unhex(case["nonce"])
    pads = Pads("b", {site: unhex(secret) for site, secret in case["shared_secrets"].items()})
    tagged = np.array([*case["tagged"][:-1], 0])
    key.attach(tagged, nonce, "b")
    assert tagged.tolist() == case["tagged"]
    pads.apply(hidden := tagged.copy(), nonce, "abc", case["prime"])
    assert hidden.tolist() == case["masked"]
    assert key.detach(tagged, nonce, ["b"]).tolist() == case["tagged"][:-1]
    for wrong_nonce, members in [(nonce, "a"), (nonce, "ab"), (nonce, "bb"), (b"other", "b")]:
        with pytest.raises(BadTag):
            key.detach(tagged, wrong_nonce, members)


@pytest.mark.parametrize("case", VECTORS["coefficients"], ids=lambda case: case["bits"])
def test_coefficients(case):
    words = unsqueeze(unhex(case["bytes"]), case["bits"])
    assert words.tolist() == case["words"]
    assert squeeze(words, case["bits"]).hex() == case["bytes"]


def test_sum_of_three_carries_their_seeds():
    total = CiphertextSum(SCHEMES[0], 16)
    for row in VECTORS["rows"]["fresh"]:
        total.add(unhex(row))
    assert b"".join(total.pieces()).hex() == VECTORS["rows"]["sum"]


@pytest.fixture
def start(monkeypatch):
    """Starts a site's handshake, with the vectors' values in place of all that is random."""

    def replace(module, name, **members):
        monkeypatch.setattr(module, name, SimpleNamespace(**members))

    def handshake(site):
        def recorded(public):
            (peer,) = (s for s in "abc" if public in HELLOS["abc".index(s)])
            sent = unhex(HANDSHAKE["encapsulations"][site + peer])
            secret = reference.LATTICE[peer].decapsulate(sent)
            return SimpleNamespace(encapsulate=lambda: (secret, sent))

        bfv_key = SimpleNamespace(to_bytes=lambda: reference.BFV_KEY)
        replace(exchange, "X25519PrivateKey", generate=lambda: reference.CURVE[site])
        replace(exchange, "MLKEM768PrivateKey", generate=lambda: reference.LATTICE[site])
        replace(exchange, "MLKEM768PublicKey", from_public_bytes=recorded)
        replace(keys, "secrets", token_bytes=lambda _: reference.SECRET)
        replace(keys, "SecretKey", generate=lambda _: bfv_key, from_bytes=lambda _, data: data)
        return Handshake(site, Identity(reference.KEYS[site]), ROSTER, TERMS)

    return handshake


@pytest.mark.parametrize(("index", "site"), list(enumerate("abc")))
def test_handshake_sends_the_vectors_messages_and_derives_their_keys(start, index, site):
    handshake = start(site)
    assert handshake.hello == HELLOS[index]
    assert handshake.join(HELLOS) == KEYS[index]
    assert handshake.confirm(KEYS) == CONFIRMATIONS[index]
    session = handshake.finish(CONFIRMATIONS)
    held, pairs = session._keys, HANDSHAKE["pair_secrets"].items()
    assert (session.epoch.id, held.tag_secret.hex()) == (EPOCH, HANDSHAKE["tag_key"])
    assert held.pads._shared_secrets == {
        p.replace(site, ""): unhex(s) for p, s in pairs if site in p
    }
    assert held.secret_keys == {SCHEMES[0]: reference.BFV_KEY}
    assert session.receipt(Turn(6, 2), b"s" * 32).hex() == HANDSHAKE["receipt"]


@pytest.mark.parametrize(("problem", "hello"), HANDSHAKE["invalid_hellos_of_c"].items(), ids=len)
def test_invalid_hellos(problem, hello):
    with pytest.raises(PeerError, match=f"'c'.*{problem}"):
        agree_epoch(ROSTER, reference.CONFIG, [*HELLOS[:2], unhex(hello)])


@pytest.mark.parametrize(("problem", "message"), HANDSHAKE["invalid_keys_of_b"].items(), ids=len)
def test_invalid_keys(start, problem, message):
    handshake = start("c")
    handshake.join(HELLOS)
    with pytest.raises(PeerError, match=f"'b'.*{problem}"):
        handshake.confirm([KEYS[0], unhex(message), KEYS[2]])


def test_layout_slots_and_nonces_of_a_sum():
    quantities = tuple(Quantity(*fields) for fields in SUMS["quantities"])
    sum_, codec = Sum(Turn(7, 2), 0, quantities, b"context"), Codec(quantities, 3)
    values = {name: np.array(vector) for name, vector in SUMS["values"].items()}
    assert sum_.layout.hex() == SUMS["layout"]
    assert codec.pack(values, slice(0, codec.slots)).tolist() == SUMS["slots"]
    for number, members, nonce in SUMS["nonces"]:
        cohort = None if number == -1 else number
        subject = Subject(EPOCH, sum_.turn, cohort, tuple(members), sum_.layout, 200_000)
        assert subject.nonce(1).hex() == nonce


def test_valid_messages(start):
    handshake = start("b")
    handshake.join(HELLOS)
    handshake.confirm(KEYS)
    session = handshake.finish(CONFIRMATIONS)
    for kind, body in [(Kind.DECISION, b"\1"), (Kind.POSITION, b"body")]:
        assert session.sign(kind, Turn(7, 2), body).hex() == MESSAGES[kind.word]
        message = receive(unhex(MESSAGES[kind.word]), ROSTER, kind, epoch=EPOCH)
        assert (message.sender, message.turn, message.body) == ("b", Turn(7, 2), body)
    assert encode(Message(Kind.SUM, EPOCH, b"body", "", Turn(0, 2), 0)).hex() == MESSAGES["sum"]


@pytest.mark.parametrize("problem", MESSAGES["invalid"])
def test_invalid_messages(problem):
    with pytest.raises(PeerError, match=problem):
        receive(unhex(MESSAGES["invalid"][problem]), ROSTER, Kind.DECISION, epoch=EPOCH)


def test_oversized_message_is_refused():
    with pytest.raises(PeerError, match="longer than"):
        parse(encode(Message(Kind.SUM, bytes(32), bytes(MAX_MESSAGE_BYTES))))


def test_any_bytes_can_be_described_for_a_journal():
    facts = map(describe, [HELLOS[0], unhex(MESSAGES["sum"]), unhex(MESSAGES["decision"]), b""])
    assert [(d.kind, d.sender, d.round, d.slot, d.cohort, d.size, d.epoch) for d in facts] == [
        ("hello", "a", None, 0, None, 1459, ""),
        ("sum", None, 0, 2, 0, 54, EPOCH.hex()),
        ("decision", "b", 7, 2, None, 116, EPOCH.hex()),
        ("invalid", None, None, 0, None, 0, ""),
    ]

import pickle
from itertools import islice, product
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.crypto.derive import derive, frame
from secure_fl.crypto.exchange import ExchangeKey, seal, unseal
from secure_fl.crypto.field import dot, uniform
from secure_fl.crypto.identity import BadSignature, Identity, PublicKey
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.schemes import DENSE, scheme_for
from secure_fl.errors import InputError
from tests.protocol import reference


def test_identity_and_roster_entry_survive_being_written_down():
    identity = Identity.generate()
    signature = Identity.from_pem(identity.to_pem()).sign("a/v1", b"data")
    key = PublicKey.parse(str(identity.public))
    key.verify("a/v1", b"data", signature)
    assert key == identity.public


def test_signature_binds_the_key_the_label_and_the_data():
    identity = Identity.generate()
    signature = identity.sign("a/v1", b"data")
    for key, label, data, offered in [
        (Identity.generate().public, "a/v1", b"data", signature),
        (identity.public, "b/v1", b"data", signature),
        (identity.public, "a/v1", b"date", signature),
        (identity.public, "a/v1", b"data", signature[:-1]),
    ]:
        with pytest.raises(BadSignature):
            key.verify(label, data, offered)


def test_bad_keys_are_refused_without_being_quoted():
    with pytest.raises(InputError, match="keygen"):
        Identity.from_pem(b"junk")
    with pytest.raises(ValueError, match="keygen") as caught:
        PublicKey.parse(Identity.generate().to_pem().decode())
    assert "PRIVATE" not in str(caught.value)


@pytest.mark.parametrize("make", [Identity.generate, ExchangeKey])
def test_secret_keys_cannot_be_pickled(make):
    with pytest.raises(TypeError):
        pickle.dumps(make())


def test_sealed_secret_opens_only_with_the_agreed_key():
    alice, bob, eve = ExchangeKey(), ExchangeKey(), ExchangeKey()
    secret, sent = alice.encapsulate(bob.public, ["context"])
    sealed = seal(derive(secret, "t"), b"secret")
    assert (
        unseal(derive(bob.decapsulate(alice.public, sent, ["context"]), "t"), sealed) == b"secret"
    )
    for key, context in [(eve, "context"), (bob, "other")]:
        with pytest.raises(ValueError, match="does not open"):
            unseal(derive(key.decapsulate(alice.public, sent, [context]), "t"), sealed)


@pytest.mark.parametrize("broken", [(), ("_curve",), ("_lattice",), ("_curve", "_lattice")])
def test_pair_secret_needs_both_x25519_and_ml_kem_to_be_broken(broken):
    alice, bob, eve = ExchangeKey(), ExchangeKey(), ExchangeKey()
    secret, sent = alice.encapsulate(bob.public, [])
    for half in broken:
        setattr(eve, half, getattr(bob, half))
    assert (eve.decapsulate(alice.public, sent, []) == secret) == (len(broken) == 2)


def test_pair_secret_changes_with_each_shared_secret_and_the_encapsulation():
    peer = ExchangeKey().public

    def pair_secret(curve=b"c" * 32, lattice=b"l" * 32, sent=b"sent"):
        key = ExchangeKey()
        key._curve = X25519PrivateKey.from_private_bytes(curve)
        key._lattice = SimpleNamespace(decapsulate=lambda _: lattice)
        return key.decapsulate(peer, sent, [])

    changed = {pair_secret(**{name: b"x" * 32}) for name in ("curve", "lattice", "sent")}
    assert len({pair_secret(), pair_secret(), *changed}) == 4


def test_framing_keeps_fields_apart():
    assert len({frame("l", "ab", "c"), frame("l", "a", "bc"), frame("la", "b", "c")}) == 3


@given(st.integers(0, 40_000), st.booleans())
def test_dot_is_exact(length, extreme):
    prime = DENSE.prime
    low = prime - 2 if extreme else 0
    left, right = np.random.default_rng(length).integers(low, prime, (2, length))
    expected = sum(a * b for a, b in zip(left.tolist(), right.tolist(), strict=True))
    assert dot(left, right, prime) == expected % prime


def test_rejection_leaves_no_bias_where_a_remainder_would():
    # 2^64 / modulus is 2.67: by remainders, the lowest two thirds would get 75% of the draws.
    modulus = 3 * 2**61
    residues = np.full(40_000, -1)
    for span, block in uniform(bytes(32), 40_000, modulus):
        residues[span] = block
    assert residues.tolist() == list(islice(reference.stream(bytes(32), modulus), 40_000))
    assert residues.min() >= 0
    assert residues.max() < modulus
    assert abs((residues < 2**62).mean() - 2 / 3) < 0.01


@pytest.mark.parametrize("members", [*range(1, 66), 511, 512])
def test_every_cohort_gets_16_bits_and_its_sum_cannot_carry(members):
    packing = Packing.rounded(members, 4.0)
    assert packing.lanes == (3 if members <= 3 else 2 if members <= 16 else 1)
    assert packing.limit >= 2**15 - 1
    highest = packing.pack(np.full(packing.lanes, 4, np.float32)) * members
    assert highest[0] < scheme_for(members).prime
    assert (packing.unpack(highest) == packing.limit * members).all()


@given(st.integers(1, 512), st.lists(st.floats(-4, 4, width=32), max_size=20))
def test_quantisation_keeps_zero_and_errs_by_half_a_step_at_most(members, values):
    packing, values = Packing.rounded(members, 4.0), np.array([0, *values], np.float32)
    integers = packing.quantise(values).T.ravel()[: len(values)]
    assert integers[0] == 0
    assert np.abs(integers * (4 / packing.limit) - values).max() <= 2.0001 / packing.limit


def test_unpacking_is_exact_on_both_sides_of_every_carry():
    packing = Packing.rounded(3, 4.0)
    highest, every = 6 * packing.limit, np.arange(6 * packing.limit + 1)
    for low, middle in product([0, highest], repeat=2):
        digits = np.stack(np.broadcast_arrays(low, middle, every))
        slots = np.array([1, packing.radix, packing.radix**2]) @ digits
        assert np.array_equal(packing.unpack(slots), digits - 3 * packing.limit)


def test_lanes_out_of_range_are_refused():
    packing = Packing.rounded(3, 4.0)
    for slot in (-1, -(packing.radix**2), 6 * packing.limit + 1, packing.radix**3):
        with pytest.raises(ValueError, match="out of range"):
            packing.unpack(np.array([slot]))

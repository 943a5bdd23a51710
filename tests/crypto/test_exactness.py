import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tenseal import sealapi

from secure_fl.config.cohorts import LARGEST_COHORT, LARGEST_STUDY
from secure_fl.crypto.addition import CiphertextSum
from secure_fl.crypto.ciphertexts import read_row, row_bytes
from secure_fl.crypto.derive import digest
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.pads import Pads
from secure_fl.crypto.schemes import DEGREE, LARGEST_NOISE, SCHEMES, scheme_for
from secure_fl.crypto.seal import Bridge, context, modulus_bits
from secure_fl.crypto.secret_key import SecretKey, scale
from secure_fl.crypto.tags import TagKey
from tests.protocol.kit import shift_row

key_for = cache(SecretKey.generate)
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=["dense", "roomy"])


def encrypt(scheme, slots):
    return b"".join(key_for(scheme).encrypt(slots)[0])


def secure_sum(vectors):
    """The sum as an outsider decrypts it, which must be what a member does."""
    names = [f"s{i}" for i in range(len(vectors))]
    scheme, packing = scheme_for(len(names)), replace(Packing.rounded(len(names), 1.0), bound=None)
    key, tag_key = key_for(scheme), TagKey(b"tag", scheme.prime)
    used = packing.slots_for(len(vectors[0]))
    slots = (used // 16 + 1) * 16
    total = CiphertextSum(scheme, slots)
    for name, vector in zip(names, vectors, strict=True):
        pads = Pads(name, {peer: digest("pair", *sorted([name, peer])) for peer in names})
        hidden = np.pad(packing.pack(vector), (0, slots - used))
        tag_key.attach(hidden, b"n", name)
        pads.apply(hidden, b"n", names, scheme.prime)
        fresh, zeros = key.encrypt(hidden)
        total.add(b"".join(fresh))
    row = b"".join(total.pieces())
    assert len(row) == row_bytes(scheme, slots, len(names))
    tagged = key.decrypt(row, slots)
    assert np.array_equal(key.decrypt(row, slots, zeros), tagged)
    summed = tag_key.detach(tagged, b"n", names)
    return packing.unpack(summed[:used]).T.ravel()[: len(vectors[0])]


@settings(max_examples=15)
@given(
    members=st.integers(1, LARGEST_COHORT),
    length=st.integers(0, 300) | st.integers(DEGREE - 20, 3 * DEGREE + 20),
    values=st.sampled_from(["lowest", "highest", "extremes", "zero", "any"]),
    seed=st.integers(0, 2**32),
)
@example(64, 100, "highest", 0)
@example(64, 100, "lowest", 0)
@example(16, 2 * DEGREE, "highest", 0)
@example(17, DEGREE - 1, "highest", 0)
@example(3, 3 * DEGREE + 1, "highest", 0)
@example(1, 1, "lowest", 0)
def test_decrypted_sum_equals_the_integer_sum(members, length, values, seed):
    # Pads cost the square of the members, and more ciphertexts show nothing new in a large sum.
    members = members if length < 300 or members <= 17 else members % 17 + 1
    limit, rng, shape = (
        Packing.rounded(members, 1.0).limit,
        np.random.default_rng(seed),
        (members, length),
    )
    choices = {"lowest": [-limit], "highest": [limit], "extremes": [-limit, limit], "zero": [0]}
    if values == "any":
        vectors = rng.integers(-limit, limit + 1, shape)
    else:
        vectors = rng.choice(choices[values], shape)
    assert np.array_equal(secure_sum(vectors), vectors.sum(0))


@each_scheme
def test_parameters_are_seals_own_and_have_128_bit_security(scheme):
    moduli = sealapi.CoeffModulus.Create(DEGREE, modulus_bits(scheme))
    assert moduli[0].value() == scheme.modulus
    assert sealapi.Modulus(scheme.prime).is_prime()
    assert context(scheme).parameters_set()
    allowed = sealapi.CoeffModulus.MaxBitCount(DEGREE, sealapi.SEC_LEVEL_TYPE.TC128)
    assert sum(modulus_bits(scheme)) <= allowed


def test_worst_case_noise_fits_every_sum_that_is_allowed():
    assert [scheme.largest_sum for scheme in SCHEMES] == [3, 762]
    for members in range(1, LARGEST_STUDY + 1):
        scheme = scheme_for(members)
        assert (43 + 2**-19) * members * scheme.prime < scheme.modulus
    with pytest.raises(ValueError, match="might not decrypt"):
        scheme_for(763)


@each_scheme
@pytest.mark.parametrize("sign", [1, -1])
def test_fresh_noise_is_within_the_bound_and_the_rest_of_the_margin_is_real(scheme, sign):
    """Fresh noise, plus the worst of all the others', decrypts. A little more does not."""
    key, slots = key_for(scheme), np.random.default_rng(0).integers(0, scheme.prime, DEGREE)
    fresh = encrypt(scheme, slots)

    def decrypt_with(noise):
        words = np.full(DEGREE, sign * noise % scheme.modulus, np.uint64)
        return key.decrypt(shift_row(scheme, DEGREE, fresh, words), DEGREE)

    margin = scheme.modulus / (2 * scheme.prime)
    assert margin - LARGEST_NOISE >= (scheme.largest_sum - 1) * LARGEST_NOISE
    assert np.array_equal(decrypt_with(int(margin - LARGEST_NOISE)), slots)
    assert 0.4 < (decrypt_with(round(margin)) != slots).mean() < 0.6


@each_scheme
def test_ciphertext_is_the_one_that_seal_makes_from_the_same_zero(scheme):
    slots = np.random.default_rng(0).integers(0, scheme.prime, 512)
    slots[:2] = 0, scheme.prime - 1
    row, zeros = key_for(scheme).encrypt(slots)
    terms = [f"{slot:X}x^{power}" for power, slot in enumerate(slots.tolist())]
    plaintext = sealapi.Plaintext(" + ".join(reversed(terms)).removesuffix("x^0"))
    with Bridge(scheme) as bridge:
        seals = bridge.ciphertext(zeros.first, None, zeros.seeds)
    sealapi.Evaluator(context(scheme)).add_plain_inplace(seals, plaintext)
    (ours,) = read_row(scheme, 512, b"".join(row))
    assert ours.first.tolist() == [seals[index] for index in range(512)]


@each_scheme
def test_scaling_errs_by_hardly_more_than_a_half_and_stays_below_the_modulus(scheme):
    q, t = scheme.modulus, scheme.prime
    # The slots whose exact products lie nearest to halfway between two integers.
    ties = [(t // 2 + step) * pow(q, -1, t) % t for step in range(-500, 500)]
    slots = [0, t - 1, *ties]
    for slot, scaled in zip(slots, scale(scheme, np.array(slots)).tolist(), strict=True):
        assert abs(scaled * t - slot * q) / t <= 0.5 + 2**-20
        assert scaled < q


@each_scheme
def test_encrypting_twice_gives_fresh_seeds(scheme):
    first, second = (encrypt(scheme, np.zeros(16, np.int64)) for _ in range(2))
    assert len(first) == row_bytes(scheme, 16, 1)
    assert first[-64:] != second[-64:]


@each_scheme
def test_key_survives_the_trip_and_no_other_key_decrypts(scheme):
    slots = np.arange(32)
    copy = SecretKey.from_bytes(scheme, key_for(scheme).to_bytes())
    assert np.array_equal(copy.decrypt(encrypt(scheme, slots), 32), slots)
    assert not (SecretKey.generate(scheme).decrypt(encrypt(scheme, slots), 32) == slots).any()


@pytest.mark.parametrize("data", [b"", b"junk", None])
def test_junk_or_a_key_for_other_parameters_is_refused(data):
    with pytest.raises(ValueError, match="not a BFV key"):
        SecretKey.from_bytes(SCHEMES[0], key_for(SCHEMES[1]).to_bytes() if data is None else data)


@each_scheme
def test_coefficient_beyond_the_modulus_is_refused(scheme):
    with pytest.raises(ValueError, match="out of range"):
        CiphertextSum(scheme, 16).add(b"\xff" * row_bytes(scheme, 16, 1))
    first = 16 * scheme.modulus_bits // 8
    for row in (
        b"\xff" * row_bytes(scheme, 16, 3),
        bytes(first).ljust(row_bytes(scheme, 16, 4), b"\xff"),
    ):
        with pytest.raises(ValueError, match="out of range"):
            key_for(scheme).decrypt(row, 16)


@pytest.mark.parametrize("members", [2, 4])
def test_a_sum_is_no_upload(members):
    with pytest.raises(ValueError, match="wrong length"):
        CiphertextSum(SCHEMES[0], 16).add(bytes(row_bytes(SCHEMES[0], 16, members)))


def test_without_memory_files_no_plaintext_touches_a_file(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    passed, save = [], Bridge._save

    def spy(self, thing, *rest):
        passed.append(type(thing).__name__)
        return save(self, thing, *rest)

    monkeypatch.setattr(Bridge, "_save", spy)
    vectors = np.random.default_rng(0).integers(-999, 999, (3, 100))
    assert np.array_equal(secure_sum(vectors), vectors.sum(0))
    assert np.array_equal(secure_sum(vectors[:1]), vectors[0])
    assert passed
    assert "Plaintext" not in passed
    assert not list(tmp_path.iterdir())

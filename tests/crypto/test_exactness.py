import os
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tenseal import sealapi

from secure_fl.config.cohorts import LARGEST_COHORT, LARGEST_STUDY
from secure_fl.crypto.ciphertexts import CiphertextSum, read_row, row_bytes, write_row
from secure_fl.crypto.derive import digest
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.pads import Pads
from secure_fl.crypto.schemes import DEGREE, LARGEST_NOISE, SCHEMES, scheme_for
from secure_fl.crypto.seal import Bridge, context, modulus_bits
from secure_fl.crypto.secret_key import SecretKey
from secure_fl.crypto.tags import TagKey

key_for = cache(SecretKey.generate)
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=["dense", "roomy"])


def secure_sum(vectors):
    names = [f"s{i}" for i in range(len(vectors))]
    scheme, packing = scheme_for(len(names)), Packing.for_cohort(len(names))
    key, tag_key = key_for(scheme), TagKey(b"tag", scheme.prime)
    used = packing.slots_for(len(vectors[0]))
    slots = (used // 16 + 1) * 16
    total = CiphertextSum(scheme, slots)
    for name, vector in zip(names, vectors, strict=True):
        masks = Pads(name, {peer: digest("pair", *sorted([name, peer])) for peer in names})
        tagged = tag_key.attach(np.pad(packing.pack(vector), (0, slots - 1 - used)), b"n", name)
        total.add(key.encrypt(masks.apply(tagged, b"n", names, scheme.prime)))
    summed = tag_key.detach(key.decrypt(total.to_bytes(), slots), b"n", names)
    return packing.unpack(summed[:used], len(names))[: len(vectors[0])]


@settings(max_examples=25)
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
    limit, rng, shape = (
        Packing.for_cohort(members).limit,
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
        assert 43 * members * scheme.prime < scheme.modulus
    with pytest.raises(ValueError, match="might not decrypt"):
        scheme_for(763)


@each_scheme
@pytest.mark.parametrize("sign", [1, -1])
def test_fresh_noise_is_within_the_bound_and_the_rest_of_the_margin_is_real(scheme, sign):
    """Fresh noise, plus the worst of all the others', decrypts. A little more does not."""
    key, slots = key_for(scheme), np.random.default_rng(0).integers(0, scheme.prime, DEGREE)
    fresh = key.encrypt(slots)

    def decrypt_with(noise):
        with Bridge(scheme) as bridge:
            (ciphertext,) = read_row(bridge, fresh, DEGREE, seeded=True)
            words = bridge.words(ciphertext, seeded=False)[0].astype(np.int64)
            words[:DEGREE] = (words[:DEGREE] + sign * noise) % scheme.modulus
            noisy = bridge.ciphertext(words.astype(np.uint64), b"")
            return key.decrypt(write_row(bridge, [noisy], DEGREE, seeded=False), DEGREE)

    margin = scheme.modulus / (2 * scheme.prime)
    assert margin - LARGEST_NOISE >= (scheme.largest_sum - 1) * LARGEST_NOISE
    assert np.array_equal(decrypt_with(int(margin - LARGEST_NOISE)), slots)
    assert 0.4 < (decrypt_with(round(margin)) != slots).mean() < 0.6


@each_scheme
def test_encrypting_twice_gives_fresh_seeds(scheme):
    first, second = (key_for(scheme).encrypt(np.zeros(16, np.int64)) for _ in range(2))
    assert len(first) == row_bytes(scheme, 16, seeded=True)
    assert first[-64:] != second[-64:]


@each_scheme
def test_key_survives_the_trip_and_no_other_key_decrypts(scheme):
    slots, total = np.arange(32), CiphertextSum(scheme, 32)
    total.add(key_for(scheme).encrypt(slots))
    copy = SecretKey.from_bytes(scheme, key_for(scheme).to_bytes())
    assert np.array_equal(copy.decrypt(total.to_bytes(), 32), slots)
    assert not (SecretKey.generate(scheme).decrypt(total.to_bytes(), 32) == slots).any()


@pytest.mark.parametrize("data", [b"", b"junk", None])
def test_junk_or_a_key_for_other_parameters_is_refused(data):
    with pytest.raises(ValueError, match="not a BFV key"):
        SecretKey.from_bytes(SCHEMES[0], key_for(SCHEMES[1]).to_bytes() if data is None else data)


@each_scheme
def test_coefficient_beyond_the_modulus_is_refused(scheme):
    with pytest.raises(ValueError, match="out of range"):
        CiphertextSum(scheme, 16).add(b"\xff" * row_bytes(scheme, 16, seeded=True))
    with pytest.raises(ValueError, match="out of range"):
        key_for(scheme).decrypt(b"\xff" * row_bytes(scheme, 16, seeded=False), 16)


def test_without_memory_files_no_plaintext_touches_a_file(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    passed = []
    for name, real in [("_load", Bridge._load), ("_save", Bridge._save)]:

        def spy(self, thing, *rest, real=real):
            passed.append(type(thing).__name__)
            return real(self, thing, *rest)

        monkeypatch.setattr(Bridge, name, spy)
    vectors = np.random.default_rng(0).integers(-999, 999, (3, 100))
    assert np.array_equal(secure_sum(vectors), vectors.sum(0))
    assert np.array_equal(secure_sum(vectors[:1]), vectors[0])
    assert passed
    assert "Plaintext" not in passed
    assert not list(tmp_path.iterdir())

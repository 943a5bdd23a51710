"""Spells out the bytes behind docs/protocol.md as vectors, using none of secure-fl's code.

Run `python tests/protocol/reference.py`. The vectors of a released version never change.
ML-KEM's encapsulations are random, so those in an existing file are inputs, and are kept.
"""

import hashlib
import hmac
import json
import struct
from itertools import count, islice
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

PATH = Path(__file__).with_name("vectors-4.json")
PRIMES = (8734253822779117, 2199023190017)
SECRET, NONCE = bytes(range(32)), bytes(range(32, 64))
SITES = ["a", "b", "c"]
KEYS = {site: Ed25519PrivateKey.from_private_bytes(site.encode() * 32) for site in SITES}
PUBLIC = {site: key.public_key().public_bytes_raw() for site, key in KEYS.items()}
CURVE = {site: X25519PrivateKey.from_private_bytes(site.upper().encode() * 32) for site in SITES}
LATTICE = {site: MLKEM768PrivateKey.from_seed_bytes(site.encode() * 64) for site in SITES}
PAIRS = ["ab", "ac", "bc"]
BFV_KEY = b"stands for a TenSEAL context"
RUN, CONFIG, INITIAL = "20260101-000000-0123abcd", b"c" * 32, b"i" * 32


def frame(label, *fields):
    out = b""
    for field in ("secure-fl/" + label, *fields):
        if isinstance(field, int):
            field = field.to_bytes(8, signed=True)
        field = field.encode() if isinstance(field, str) else field
        out += len(field).to_bytes(4) + field
    return out


def digest(label, *fields):
    return hashlib.sha256(frame(label, *fields)).digest()


def derive(secret, label, *fields):
    extracted = hmac.digest(bytes(32), secret, "sha256")
    return hmac.digest(extracted, frame(label, *fields) + b"\1", "sha256")


def stream(key, prime):
    aes = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    for counter in count():
        block = aes.update(counter.to_bytes(16))
        for word in (block[:8], block[8:]):
            if (residue := int.from_bytes(word, "little") // (2**64 // prime)) < prime:
                yield residue


def packing(members, lanes, radix):
    limit, values = (radix - 1) // (2 * members), [0.0, 4.0, -4.0, 0.125, -1.75, 5.0, 2**-14]
    integers = [max(-limit, min(limit, round(v * (limit / 4)))) for v in values]
    digits = [i + limit for i in integers + [0] * (-len(values) % lanes)]
    groups = [digits[i : i + lanes] for i in range(0, len(digits), lanes)]
    slots = [sum(d * radix**lane for lane, d in enumerate(group)) for group in groups]
    return {"members": members, "values": values, "integers": integers, "slots": slots}


def protection(prime):
    """Site b tags three slots, and masks them against a and c."""
    slots, shared = [0, 1, prime - 1], {"a": b"A" * 32, "c": b"C" * 32}
    form = islice(stream(derive(SECRET, "tag-form/v1", NONCE), prime), 3)
    pad = next(stream(derive(SECRET, "tag-pad/v1", NONCE, "b"), prime))
    tagged = [*slots, (sum(r * s for r, s in zip(form, slots, strict=True)) + pad) % prime]
    earlier = stream(derive(shared["a"], "mask/v1", NONCE, "a", "b"), prime)
    later = stream(derive(shared["c"], "mask/v1", NONCE, "b", "c"), prime)
    return {
        "prime": prime,
        "tag_secret": SECRET.hex(),
        "nonce": NONCE.hex(),
        "shared_secrets": {site: secret.hex() for site, secret in shared.items()},
        "tagged": tagged,
        "masked": [(slot - next(earlier) + next(later)) % prime for slot in tagged],
    }


def squeeze(words, bits):
    spare = 64 - bits
    width = len(words) * spare // 64
    squeezed = [
        word | (words[i % width - width] >> (i // width * spare)) % 2**spare << bits
        for i, word in enumerate(words[:-width])
    ]
    return b"".join(word.to_bytes(8, "little") for word in squeezed)


def coefficients(bits):
    words = list(islice(stream(SECRET, 2**bits), 32))
    return {"bits": bits, "words": words, "bytes": squeeze(words, bits).hex()}


def rows():
    """Three uploads of 16 slots, and their sum."""
    modulus, seeds = 2**60 - 2**14 + 1, [site.encode() * 64 for site in SITES]
    firsts = [list(islice(stream(seed[:32], modulus), 16)) for seed in seeds]
    total = [sum(column) % modulus for column in zip(*firsts, strict=True)]
    return {
        "fresh": [
            (squeeze(first, 60) + seed).hex() for first, seed in zip(firsts, seeds, strict=True)
        ],
        "sum": (squeeze(total, 60) + b"".join(seeds)).hex(),
    }


def message(kind, sender, body, epoch=bytes(32), turn=(0, 0), cohort=-1, start=b"SFL\4"):
    numbers = turn[0].to_bytes(4) + turn[1].to_bytes(2) + cohort.to_bytes(2, signed=True)
    lengths = bytes([len(sender)]) + len(body).to_bytes(4)
    data = start + bytes([kind]) + epoch + numbers + lengths + sender.encode() + body
    signed = frame("signature/v1", "message/v1", hashlib.sha256(data).digest())
    return data + KEYS.get(sender, KEYS["a"]).sign(signed) if sender else data


def seal(key, data):
    return ChaCha20Poly1305(key).encrypt(bytes(12), data, None)


def handshake(encapsulations):
    """Three sites, of which a is the dealer and draws SECRET."""
    roster = digest("roster/v1", *(frame("roster-entry/v1", 0, s, PUBLIC[s]) for s in SITES))
    terms = [roster, CONFIG, INITIAL, digest("run/v1", RUN)]
    exchange = {
        s: CURVE[s].public_key().public_bytes_raw() + LATTICE[s].public_key().public_bytes_raw()
        for s in SITES
    }
    epoch = digest("epoch/v3", *terms, *sum(exchange.items(), ()))
    bodies, pairs = dict.fromkeys(SITES, b""), {}
    for a, b in PAIRS:
        sent = bytes.fromhex(encapsulations[a + b])
        both = LATTICE[b].decapsulate(sent) + CURVE[b].exchange(CURVE[a].public_key())
        pairs[a + b] = derive(both, "pair/v1", epoch, a, b, sent)
        bodies[a] += sent + seal(derive(pairs[a + b], "seal/v2"), SECRET if a == "a" else b"")
    bodies["a"] += seal(derive(SECRET, "seal-bfv/v1", epoch), len(BFV_KEY).to_bytes(4) + BFV_KEY)
    transcript = digest("keys/v1", *(hashlib.sha256(bodies[s]).digest() for s in SITES))
    fingerprint = derive(SECRET, "fingerprint/v2", epoch, transcript)
    receipt = derive(derive(SECRET, "receipt-key/v1", epoch), "receipt/v2", 6, 2, b"s" * 32)
    hellos = {s: exchange[s] + b"".join(terms) for s in SITES}
    altered = bytes([bodies["b"][0] ^ 1]) + bodies["b"][1:]
    return {
        "encapsulations": encapsulations,
        "hellos": [message(1, s, hellos[s]).hex() for s in SITES],
        "epoch": epoch.hex(),
        "pair_secrets": {pair: secret.hex() for pair, secret in pairs.items()},
        "keys": [message(2, s, bodies[s], epoch).hex() for s in SITES],
        "confirmations": [message(3, s, fingerprint, epoch).hex() for s in SITES],
        "tag_key": derive(SECRET, "tag-key/v1", epoch).hex(),
        "receipt": receipt.hex(),
        "invalid_hellos_of_c": {
            "another run": message(1, "c", hellos["c"][:-32] + bytes(32)).hex(),
            "hello message was expected": message(1, "c", hellos["c"][:32] + b"".join(terms)).hex(),
        },
        "invalid_keys_of_b": {
            "does not open": message(2, "b", altered, epoch).hex(),
            "one entry for each": message(2, "b", bodies["b"][:-1], epoch).hex(),
        },
    }


def sums(epoch):
    """What one of three members packs, in slot 2 of round 7."""
    quantities = [("weights", 2, 4.0, False), ("none", 0, 0.5, False), ("counts", 2, 10.0, True)]
    entries = [
        frame("quantity/v1", n, size, struct.pack(">d", r), e) for n, size, r, e in quantities
    ]
    layout, limit, radix = digest("layout/v2", b"context", *entries), 34_323, 205_940
    digits = [round(value * limit / 4) + limit for value in (0.5, -4.0, 0)]
    slots = [sum(d * radix**lane for lane, d in enumerate(digits)), -10 + 10, 3 + 10]

    def nonce(cohort, members):
        covered = digest("members/v1", *members)
        return digest("part/v3", epoch, 7, 2, cohort, covered, layout, 200_000, 1).hex()

    return {
        "quantities": [list(quantity) for quantity in quantities],
        "values": {"weights": [0.5, -4.0], "none": [], "counts": [-10, 3]},
        "layout": layout.hex(),
        "slots": slots,
        "nonces": [[c, m, nonce(c, m)] for c, m in [(0, "abc"), (0, "ab"), (-1, "abc")]],
    }


def messages(epoch):
    decision = message(6, "b", b"\1", epoch, (7, 2))
    versions = {
        f"version {v} of": message(6, "b", b"\1", start=b"SFL" + bytes([v])) for v in (1, 2, 3, 5)
    }
    invalid = {
        "not in secure-fl's format": message(6, "b", b"\1", start=b"PKL\4"),
        **versions,
        "unknown kind": message(99, "b", b"\1"),
        "cut short": decision[:20],
        "not as long as it says": decision + b"\0",
        "malformed sender": message(6, "../b", b"\1"),
        "sender or cohort": message(6, "b", b"\1", cohort=-2),
        "not in the roster": message(6, "z", b"\1", epoch),
        "not signed": decision[:-64] + bytes(64),
        "was expected": message(3, "b", b"\1"),
        "another epoch": message(6, "b", b"\1"),
    }
    return {
        "decision": decision.hex(),
        "position": message(7, "b", b"body", epoch, (7, 2), 0).hex(),
        "sum": message(5, "", b"body", epoch, (0, 2), 0).hex(),
        "invalid": {problem: data.hex() for problem, data in invalid.items()},
    }


def vectors(encapsulations):
    layouts = [(1, 3, 205_940), (3, 3, 205_940), (4, 2, 2**20), (16, 2, 2**20), (512, 1, 2**40)]
    opened = handshake(encapsulations)
    return {
        "version": 4,
        "packing": [packing(*layout) for layout in layouts],
        "protection": [protection(prime) for prime in PRIMES],
        "coefficients": [coefficients(bits) for bits in (56, 60)],
        "rows": rows(),
        "handshake": opened,
        "sums": sums(bytes.fromhex(opened["epoch"])),
        "messages": messages(bytes.fromhex(opened["epoch"])),
    }


if __name__ == "__main__":
    drawn = {a + b: LATTICE[b].public_key().encapsulate()[1].hex() for a, b in PAIRS}
    kept = json.loads(PATH.read_text())["handshake"]["encapsulations"] if PATH.exists() else drawn
    PATH.write_text(json.dumps(vectors(kept), indent=1) + "\n")

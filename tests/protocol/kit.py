"""Honest sums, and what a dishonest aggregator can make from the messages it has seen."""

from dataclasses import replace

import numpy as np

from secure_fl.crypto.addition import CiphertextSum
from secure_fl.crypto.ciphertexts import read_row, squeeze
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.secret_key import scale
from secure_fl.crypto.tags import TagKey
from secure_fl.protocol.parts import Part
from secure_fl.protocol.sums import Quantity, Sum, Turn
from secure_fl.protocol.wire import Kind, Message, encode, parse, sign


def update_of(weights, moments=0):
    return Quantity("weights", weights, 4.0), Quantity("moments", moments, 16.0)


MIXED = (*update_of(50, 7), Quantity("counts", 3, 1000, exact=True))


def sum_of(round_, cohort, quantities=MIXED):
    return Sum(Turn(round_, 0), cohort, quantities, b"context")


def random_values(quantities, seed):
    rng = np.random.default_rng(seed)
    return {
        q.name: rng.integers(-int(q.bound), int(q.bound) + 1, q.length)
        if q.exact
        else rng.uniform(-q.bound, q.bound, q.length).astype(np.float32)
        for q in quantities
    }


def upload_all(sessions, round_, quantities=MIXED, everyone=False):
    """Each site's values, and the parts of its upload to its cohort's sum or to that of all."""
    values, uploads = {}, {}
    for index, session in enumerate(sessions):
        sum_ = sum_of(round_, None if everyone else session.cohort, quantities)
        if session.epoch.is_complete(sum_.cohort):
            values[session.name] = random_values(quantities, 1000 * round_ + index)
            uploads[session.name] = list(session.contribute(sum_, values[session.name]))
    return values, uploads


def add_all(aggregator, round_, uploads):
    aggregator.begin(Turn(round_, 0))
    for parts in uploads.values():
        for part in parts:
            aggregator.add(part)
    return aggregator.sums()


def is_exact(found, contributions, members, quantities=MIXED):
    """Whether these are, to the last bit, the totals or the means of the contributed integers."""
    limit = Packing.rounded(members, 1.0).limit

    def expected(q):
        vectors = np.array([values[q.name] for values in contributions])
        if q.exact:
            return vectors.astype(np.int64).sum(0)
        total = np.rint(vectors.astype(np.float64) * (limit / q.bound)).sum(0)
        return (total * (q.bound / limit / len(vectors))).astype(np.float32)

    wanted = {q.name: expected(q) for q in quantities}
    return list(found) == list(wanted) and all(
        found[name].dtype == vector.dtype and np.array_equal(found[name], vector)
        for name, vector in wanted.items()
    )


def forge_sum(uploads, members, **header):
    """The sum of any parts of uploads, under the header of the first unless told otherwise."""
    messages = [parse(upload) for upload in uploads]
    place = Part.of(messages[0]).place
    total = CiphertextSum(scheme_for(members), place.slots)
    for message in messages:
        total.add(Part.of(message).ciphertexts)
    body = place.body(total.pieces())
    return encode(replace(messages[0], kind=Kind.SUM, sender="", body=body, **header))


def with_a_members_keys(forger, sum_, slots):
    """A validly tagged sum of exactly `slots`."""
    (subject, _), keys = forger._prepare(sum_, None), forger._keys
    scheme, place = scheme_for(len(subject.members)), subject.place(0)
    filled = np.pad(slots, (0, place.slots - 1 - len(slots)))
    tag = TagKey(keys.tag_secret, scheme.prime)._tag(filled, subject.nonce(0), subject.members)
    row, _ = keys.secret_keys[scheme].encrypt(np.append(filled, tag))
    return encode(Message(Kind.SUM, subject.epoch, place.body(row), "", sum_.turn, sum_.cohort))


def shift_row(scheme, slots, row, words):
    """Add to the first polynomial of the first ciphertext, which needs no key."""
    first = next(read_row(scheme, slots, row)).first
    first[: len(words)] = (first[: len(words)] + words) % np.uint64(scheme.modulus)
    shifted = bytes(squeeze(first, scheme.modulus_bits))
    return shifted + row[len(shifted) :]


def shift_sum(data, members, offsets):
    """Add constants to the slots under the encryption."""
    message, scheme = parse(data), scheme_for(members)
    part, words = Part.of(message), scale(scheme, np.array(offsets, np.int64))
    shifted = shift_row(scheme, part.place.slots, part.ciphertexts, words)
    return encode(replace(message, body=part.place.body([shifted])))


def relabel(data, **header):
    return encode(replace(parse(data), **header))


def resign(study, data, **changes):
    """What a site that holds its own identity can send."""
    message = replace(parse(data), **changes)
    return sign(message, study.identities[message.sender])


def flip(data, bit):
    changed = bytearray(data)
    changed[bit // 8 % len(data)] ^= 1 << bit % 8
    return bytes(changed)

"""Honest rounds, and what a dishonest aggregator can make from the messages it has seen."""

from dataclasses import replace

import numpy as np

from secure_fl.crypto.ciphertexts import CiphertextSum, read_row, squeeze
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.secret_key import scale
from secure_fl.crypto.tags import TagKey
from secure_fl.lab.benchmarks.crypto_study import random_update
from secure_fl.protocol.parts import Part
from secure_fl.protocol.wire import Kind, Message, encode, parse, sign


def upload_all(sessions, round_, layout):
    """Each site's update, and the parts of its upload."""
    senders = [session for session in sessions if session.can_upload]
    updates = {s.name: random_update(layout, 100 * round_ + i) for i, s in enumerate(senders)}
    return updates, {s.name: list(s.upload(round_, layout, updates[s.name])) for s in senders}


def add_all(aggregator, round_, uploads):
    aggregator.begin(round_)
    for parts in uploads.values():
        for part in parts:
            aggregator.add(part)
    return aggregator.sums()


def is_exact_mean(source, updates, members, ranges):
    """Whether a source is, to the last bit, the mean of the integers of these updates."""
    limit = Packing.for_cohort(members).limit

    def expected(name):
        bound = getattr(ranges, name)
        scaled = [getattr(u, name).astype(np.float64) * (limit / bound) for u in updates]
        return (np.rint(scaled).sum(0) * (bound / limit / len(updates))).astype(np.float32)

    return source.sites == len(updates) and all(
        np.array_equal(getattr(source.mean, name), expected(name))
        for name in ("weights", "moments")
    )


def forge_sum(uploads, members, **header):
    """The sum of any parts of uploads, under the header of the first unless told otherwise."""
    messages = [parse(upload) for upload in uploads]
    place = Part.of(messages[0]).place
    total = CiphertextSum(scheme_for(members), place.slots)
    for message in messages:
        total.add(Part.of(message).ciphertexts)
    kind = Kind.SUM if messages[0].kind is Kind.UPLOAD else Kind.VOTE_SUM
    body = place.body(total.pieces())
    return encode(replace(messages[0], kind=kind, sender="", body=body, **header))


def with_a_members_keys(forger, slots):
    """A validly tagged sum of exactly `slots`, in place of the one that `forger` last sent to."""
    subject, keys = next(reversed(forger._sent.values())).subject, forger._keys
    scheme, place = scheme_for(len(subject.members)), subject.place(0)
    filled = np.pad(slots, (0, place.slots - 1 - len(slots)))
    tag = TagKey(keys.tag_secret, scheme.prime)._tag(filled, subject.nonce(0), subject.members)
    row, _ = keys.secret_keys[scheme].encrypt(np.append(filled, tag))
    kind = Kind.VOTE_SUM if subject.cohort is None else Kind.SUM
    return encode(Message(kind, subject.epoch, place.body(row), "", subject.round, subject.cohort))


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

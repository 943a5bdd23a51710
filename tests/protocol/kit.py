"""Honest rounds, and what a dishonest aggregator can make from the messages it has seen."""

from dataclasses import replace

import numpy as np
from tenseal import sealapi

from secure_fl.benchmarks.crypto_study import random_update
from secure_fl.crypto.ciphertexts import CiphertextSum, read_row, write_row
from secure_fl.crypto.packing import Packing
from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.seal import Bridge, context
from secure_fl.crypto.tags import TagKey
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
    body = Part(place, total.to_bytes()).body()
    return encode(replace(messages[0], kind=kind, sender="", body=body, **header))


def with_a_members_keys(forger, slots):
    """A validly tagged sum of exactly `slots`, in place of the one that `forger` last sent to."""
    (subject, _), keys = next(reversed(forger._sent.values())), forger._keys
    scheme, place = scheme_for(len(subject.members)), subject.place(0)
    filled = np.pad(slots, (0, place.slots - 1 - len(slots)))
    tag = TagKey(keys.tag_secret, scheme.prime)._tag(filled, subject.nonce(0), subject.members)
    total = CiphertextSum(scheme, place.slots)
    total.add(keys.secret_keys[scheme].encrypt(np.append(filled, tag)))
    kind, body = (
        Kind.VOTE_SUM if subject.cohort is None else Kind.SUM,
        Part(place, total.to_bytes()).body(),
    )
    return encode(Message(kind, subject.epoch, body, "", subject.round, subject.cohort))


def shift_sum(data, members, offsets):
    """Add constants to the slots under the encryption, which needs no key."""
    message, scheme = parse(data), scheme_for(members)
    part = Part.of(message)
    with Bridge(scheme) as bridge:
        row = list(read_row(bridge, part.ciphertexts, part.place.slots, seeded=False))
        plaintext = bridge.plaintext(np.array(offsets, np.int64))
        sealapi.Evaluator(context(scheme)).add_plain_inplace(row[0], plaintext)
        shifted = write_row(bridge, row, part.place.slots, seeded=False)
    return encode(replace(message, body=Part(part.place, shifted).body()))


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

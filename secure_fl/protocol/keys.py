"""An epoch's secrets: how the sites agree on them, and what a site does with them."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secure_fl.crypto.ciphertexts import Piece
from secure_fl.crypto.derive import KEY_BYTES, derive, digest
from secure_fl.crypto.exchange import ENCAPSULATION_BYTES, SEAL_OVERHEAD, ExchangeKey, seal, unseal
from secure_fl.crypto.field import Slots
from secure_fl.crypto.pads import Pads
from secure_fl.crypto.schemes import SCHEMES, Scheme, scheme_for
from secure_fl.crypto.secret_key import MOST_KEY_BYTES, SecretKey, Zeros
from secure_fl.crypto.tags import TagKey
from secure_fl.protocol.epoch import Epoch
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.parts import Subject
from secure_fl.protocol.wire import Message, fault

_ENTRY_BYTES = ENCAPSULATION_BYTES + SEAL_OVERHEAD
_LENGTH_BYTES = 4


@dataclass(frozen=True, repr=False)
class EpochKeys:
    site: str
    epoch: Epoch
    fingerprint: bytes
    """Public. Equal at two sites only if they saw the same keys messages and the same secret."""
    secret_keys: Mapping[Scheme, SecretKey]
    tag_secret: bytes
    receipt_secret: bytes
    pads: Pads

    def protect(self, subject: Subject, index: int, piece: Slots) -> tuple[list[Piece], Zeros]:
        """Tag, pad and encrypt one part of this site's slots."""
        members, nonce = subject.members, subject.nonce(index)
        scheme = scheme_for(len(members))
        hidden = np.pad(piece, (0, subject.place(index).slots - len(piece)))
        TagKey(self.tag_secret, scheme.prime).attach(hidden, nonce, self.site)
        self.pads.apply(hidden, nonce, members, scheme.prime)
        return self.secret_keys[scheme].encrypt(hidden)

    def reveal(self, subject: Subject, index: int, row: Piece, own: Zeros | None) -> Slots:
        """Decrypt one part of a sum, and verify its tag. Raises `BadTag` or `ValueError`."""
        members, nonce = subject.members, subject.nonce(index)
        scheme, span = scheme_for(len(members)), subject.span(index)
        tagged = self.secret_keys[scheme].decrypt(row, subject.place(index).slots, own)
        padded = TagKey(self.tag_secret, scheme.prime).detach(tagged, nonce, members)
        return padded[: span.stop - span.start]


class Offer:
    """A site's keys message, and the secrets that it keeps until it has the other sites'.

    The body has an entry for each later site: an encapsulation, and a seal under the pair's secret.
    The dealer's seals hold the epoch's secret, and the BFV keys follow, sealed under that. The
    other sites' seals are empty, and show only that both sides hold the same pair's secret.
    """

    def __init__(self, site: str, epoch: Epoch, exchange: ExchangeKey) -> None:
        self._site, self.epoch, self._exchange = site, epoch, exchange
        self._secret = secrets.token_bytes(KEY_BYTES) if site == epoch.dealer else b""
        self._pairs: dict[str, bytes] = {}
        self.body = b"".join(map(self._write_entry, epoch.sites[epoch.sites.index(site) + 1 :]))
        if self._secret:
            keys = (SecretKey.generate(scheme).to_bytes() for scheme in _schemes_of(epoch))
            bfv_keys = b"".join(len(key).to_bytes(_LENGTH_BYTES, "big") + key for key in keys)
            self.body += seal(derive(self._secret, "seal-bfv/v1", epoch.id), bfv_keys)

    def complete(self, messages: Sequence[Message]) -> EpochKeys:
        """From the verified keys message of every site, in the epoch's order."""
        epoch, sites, place = self.epoch, len(messages), self.epoch.sites.index(self._site)
        for index, message in enumerate(messages[1:], 1):
            if len(message.body) != (sites - index - 1) * _ENTRY_BYTES:
                raise fault(message, "it does not hold one entry for each later site")
        opened = [self._read_entry(each, place - i - 1) for i, each in enumerate(messages[:place])]
        secret = opened[0] if opened else self._secret
        sealed = bytes(messages[0].body[(sites - 1) * (_ENTRY_BYTES + KEY_BYTES) :])
        try:
            keys = _read_keys(epoch, unseal(derive(secret, "seal-bfv/v1", epoch.id), sealed))
        except ValueError as error:
            raise fault(messages[0], str(error)) from None
        transcript = digest("keys/v1", *(hashlib.sha256(each.body).digest() for each in messages))
        return EpochKeys(
            self._site,
            epoch,
            derive(secret, "fingerprint/v2", epoch.id, transcript),
            keys,
            derive(secret, "tag-key/v1", epoch.id),
            derive(secret, "receipt-key/v1", epoch.id),
            Pads(self._site, self._pairs),
        )

    def _write_entry(self, peer: str) -> bytes:
        key, context = self.epoch.exchange_keys[peer], (self.epoch.id, self._site, peer)
        try:
            self._pairs[peer], encapsulation = self._exchange.encapsulate(key, context)
        except ValueError:
            raise PeerError(f"hello from site {peer!r}: its exchange key is weak", peer) from None
        return encapsulation + seal(derive(self._pairs[peer], "seal/v2"), self._secret)

    def _read_entry(self, message: Message, index: int) -> bytes:
        peer = message.sender
        key, context = self.epoch.exchange_keys[peer], (self.epoch.id, peer, self._site)
        size = _ENTRY_BYTES + (KEY_BYTES if peer == self.epoch.dealer else 0)
        entry = bytes(message.body[index * size : (index + 1) * size])
        try:
            pair = self._exchange.decapsulate(key, entry[:ENCAPSULATION_BYTES], context)
            self._pairs[peer] = pair
            return unseal(derive(pair, "seal/v2"), entry[ENCAPSULATION_BYTES:])
        except ValueError:
            raise fault(message, "its exchange key is weak, or its seal does not open") from None


def offered_bytes(sites: int) -> int:
    """An upper bound on the bodies of all the keys messages of an epoch."""
    dealt = sites * KEY_BYTES + len(SCHEMES) * (_LENGTH_BYTES + MOST_KEY_BYTES) + SEAL_OVERHEAD
    return sites * (sites - 1) // 2 * _ENTRY_BYTES + dealt


def _schemes_of(epoch: Epoch) -> list[Scheme]:
    sums = (*range(len(epoch.roster.cohorts)), None)
    needed = {scheme_for(len(epoch.members(cohort))) for cohort in sums}
    return [scheme for scheme in SCHEMES if scheme in needed]


def _read_keys(epoch: Epoch, data: bytes) -> dict[Scheme, SecretKey]:
    keys = {}
    for scheme in _schemes_of(epoch):
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "big")
        keys[scheme], data = SecretKey.from_bytes(scheme, data[_LENGTH_BYTES:end]), data[end:]
    return keys

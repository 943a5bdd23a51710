"""A site's side of the rounds of one epoch."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.runtime import QuantisationConfig
from secure_fl.crypto.ciphertexts import row_bytes
from secure_fl.crypto.derive import derive, digest
from secure_fl.crypto.field import Slots
from secure_fl.crypto.identity import Identity
from secure_fl.crypto.packing import Integers, Packing
from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.tags import BadTag
from secure_fl.protocol.codec import UpdateCodec, pack_votes, vote_totals
from secure_fl.protocol.decisions import decision_body
from secure_fl.protocol.errors import LocalError, PeerError, SumRejected
from secure_fl.protocol.keys import EpochKeys
from secure_fl.protocol.parts import MOST_PARTS, Part, Subject
from secure_fl.protocol.position import Position
from secure_fl.protocol.strikes import Strikes
from secure_fl.protocol.wire import LAST_ROUND, Kind, Message, fault, parse, receive, sign
from secure_fl.update import Layout, Source, Update


class Session:
    """Made by a finished handshake. Rounds only rise, and in each a step is legal once.

    step        needs
    position    nothing, and it may be repeated
    upload      this site's cohort is complete
    open_sum    `can_open`; for its own cohort, its upload with the same layout
    decide
    vote        every site is present
    open_votes  `can_vote`, and its vote
    """

    def __init__(
        self, identity: Identity, keys: EpochKeys, ranges: QuantisationConfig, strikes: Strikes
    ) -> None:
        self.name, self.epoch = keys.site, keys.epoch
        self.cohort = self.epoch.roster.cohort_of(self.name)
        self._identity, self._keys, self._ranges, self._strikes = identity, keys, ranges, strikes
        self._halted = False
        self._round = 1
        self._steps_taken: set[str] = set()
        self._sent: dict[int | None, tuple[Subject, Slots]] = {}
        self.own_sum: tuple[int, bytes] | None = None
        """The round and the hash of the last sum of its own cohort that it verified."""
        self._own_total: tuple[UpdateCodec, Slots] | None = None

    @property
    def members(self) -> tuple[str, ...]:
        """Whose uploads the sum of this site's cohort covers, in this epoch."""
        return self.epoch.members(self.cohort)

    @property
    def halted(self) -> bool:
        """A sum was rejected, and only a new epoch lets this site decrypt again."""
        return self._halted

    @property
    def can_upload(self) -> bool:
        return self.epoch.is_complete(self.cohort)

    @property
    def can_vote(self) -> bool:
        return self.can_open(None)

    def can_open(self, cohort: int | None) -> bool:
        if self._halted or not self.epoch.is_complete(cohort):
            return False
        return not self._strikes.banned(self._strike_key(cohort))

    def receipt(self, round_: int, sum_hash: bytes) -> bytes:
        """A hash of a sum under the epoch's key, so that the aggregator cannot test a guess."""
        return derive(self._keys.receipt_secret, "receipt/v1", round_, sum_hash)

    def sign_position(self, round_: int, position: Position) -> bytes:
        return self._sign(Kind.POSITION, round_, position.body(), self.cohort)

    def read_positions(self, round_: int, messages: Sequence[bytes]) -> dict[str, Position]:
        """The positions that the other sites of its cohort signed for this round of this epoch."""
        positions = {}
        for data in messages:
            message = receive(data, self.epoch.roster, Kind.POSITION, epoch=self.epoch.id)
            if message.round != round_ or message.sender not in self.members:
                raise fault(message, "it is for another round or cohort")
            if message.sender != self.name:
                positions[message.sender] = Position.of(message)
        return positions

    def upload(self, round_: int, layout: Layout, update: Update) -> Iterator[bytes]:
        """The only path by which weights leave a site. Parts are encrypted as they are taken."""
        self._step(round_, "upload", legal=self.can_upload)
        codec = self._codec(self.cohort, layout)
        subject = self._subject(self.cohort, codec)
        return self._contribute(Kind.UPLOAD, subject, codec.pack(update, self._strikes))

    def open_sum(
        self, round_: int, layout: Layout, cohort: int, parts: Sequence[bytes]
    ) -> Source | None:
        """The mean of the cohort's other members. None where this site is its only one."""
        self._step(round_, f"open_sum of cohort {cohort}", legal=self.can_open(cohort))
        codec = self._codec(cohort, layout)
        subject = self._subject(cohort, codec)
        own = self._own_slots(subject) if cohort == self.cohort else None
        rows = self._check_sum(Kind.SUM, subject, parts)
        sites = codec.packing.members - (own is not None)
        if own is not None and not sites:
            self._own_total = codec, own
            return None
        with self._decrypting(cohort):
            total = self._decrypt(subject, rows)
            source = Source(cohort, sites, codec.mean(total, own))
        if own is not None:
            self.own_sum = round_, hashlib.sha256(total.astype("<i8", copy=False).data).digest()
            self._own_total = codec, total
        return source

    def own_cohort_mean(self, round_: int) -> Source | None:
        """The mean of its whole cohort, to the bit as others get it, if it has opened that sum."""
        if round_ != self._round or self._own_total is None:
            return None
        codec, total = self._own_total
        return Source(self.cohort, codec.packing.members, codec.mean(total))

    def decide(self, round_: int, accepted: Mapping[int, bool]) -> bytes:
        self._step(round_, "decide")
        return self._sign(Kind.DECISION, round_, decision_body(self.epoch.roster, accepted))

    def vote(self, round_: int, votes: NDArray[np.uint8]) -> Iterator[bytes]:
        """As `upload`, with pads that cancel only over the whole study."""
        self._step(round_, "vote", legal=self.epoch.everyone_present)
        slots = pack_votes(votes)
        layout = digest("votes/v1", len(slots))
        subject = Subject(self.epoch.id, round_, None, self.epoch.sites, layout, len(slots))
        return self._contribute(Kind.VOTE, subject, slots)

    def open_votes(self, round_: int, parts: Sequence[bytes]) -> Integers:
        """For each unit, how many sites voted for it, this one included."""
        self._step(round_, "open_votes", legal=self.can_vote)
        if None not in self._sent:
            raise PeerError(f"the aggregator sent a total, but site {self.name!r} has not voted")
        subject, _ = self._sent[None]
        rows = self._check_sum(Kind.VOTE_SUM, subject, parts)
        with self._decrypting(None):
            return vote_totals(self._decrypt(subject, rows), len(self.epoch.sites))

    def sign_local_units(self, round_: int, local: NDArray[np.bool_]) -> bytes:
        """Agree to the local units that this round's vote gave."""
        return self._sign(Kind.MASK, round_, self._local_units_digest(local))

    def check_local_units(self, own: bytes, signatures: Sequence[bytes]) -> None:
        """Raise unless every site signed the same local units as this one did in `own`.

        That may have been in an earlier epoch, among sites that have since been dropped.
        """
        roster, ours = self.epoch.roster, parse(own)
        staying = (data for data in signatures if parse(data).sender in roster.keys)
        messages = [receive(data, roster, Kind.MASK, epoch=None) for data in staying]
        for message in messages:
            if message.round != ours.round or message.body != ours.body:
                raise fault(message, "it agrees to other local units")
        senders = {message.sender for message in messages}
        if silent := [site for site in roster.sites if site not in senders]:
            raise PeerError(f"site {silent[0]!r} has not signed the local units", silent[0])

    def _step(self, round_: int, step: str, *, legal: bool = True) -> None:
        """Taking a step only once is what keeps a pad from being used twice."""
        if not (legal and self._round <= round_ <= LAST_ROUND) or (
            round_ == self._round and step in self._steps_taken
        ):
            raise LocalError(
                f"site {self.name!r}: `{step}` is not legal in round {round_} of this epoch"
            )
        if round_ > self._round:
            self._round, self._steps_taken, self._sent = round_, set(), {}
            self._own_total = None
        self._steps_taken.add(step)

    def _contribute(self, kind: Kind, subject: Subject, slots: Slots) -> Iterator[bytes]:
        if subject.parts > MOST_PARTS:
            raise LocalError("the update is too large to send. Share fewer parameters")
        self._sent[subject.cohort] = subject, slots
        return (self._protect(kind, subject, slots, index) for index in range(subject.parts))

    def _protect(self, kind: Kind, subject: Subject, slots: Slots, index: int) -> bytes:
        part = Part(subject.place(index), self._keys.protect(subject, index, slots))
        return self._sign(kind, subject.round, part.body(), subject.cohort)

    def _own_slots(self, subject: Subject) -> Slots:
        sent = self._sent.get(subject.cohort)
        if sent is None or sent[0] != subject:
            raise PeerError(f"the aggregator sent a sum that site {self.name!r} did not upload to")
        return sent[1]

    def _check_sum(self, kind: Kind, subject: Subject, parts: Sequence[bytes]) -> list[Part]:
        """Checks that involve no secret, so that failing them reveals nothing."""
        if len(parts) != subject.parts:
            raise PeerError(f"the aggregator sent {len(parts)} of a sum's {subject.parts} parts")
        scheme = scheme_for(len(subject.members))
        rows = []
        for index, data in enumerate(parts):
            message = receive(data, self.epoch.roster, kind, epoch=subject.epoch)
            part = Part.of(message)
            if (message.round, message.cohort) != (subject.round, subject.cohort):
                raise fault(message, "it is for another round or cohort")
            if part.place != subject.place(index):
                raise fault(message, "it has another parameter layout, or its parts are mixed up")
            if len(part.ciphertexts) != row_bytes(scheme, part.place.slots, seeded=False):
                raise fault(message, "its ciphertexts have the wrong length")
            rows.append(part)
        return rows

    def _decrypt(self, subject: Subject, parts: Sequence[Part]) -> Slots:
        slots = np.empty(subject.slots, np.int64)
        for index, part in enumerate(parts):
            slots[subject.span(index)] = self._keys.reveal(subject, index, part.ciphertexts)
        return slots

    @contextmanager
    def _decrypting(self, cohort: int | None) -> Iterator[None]:
        """Reactions to crafted ciphertexts would leak the key, so there is only ever one."""
        # Set first, so that an error of any kind leaves the site halted.
        self._halted = True
        try:
            yield
        except (BadTag, ValueError):
            self._strikes.fail(self._strike_key(cohort))
            raise self._rejection(cohort) from None
        self._halted = False

    def _rejection(self, cohort: int | None) -> SumRejected:
        """One text for every cause: which check failed, and where, depends on secrets."""
        banned = self._strikes.banned(self._strike_key(cohort))
        what = "the votes" if cohort is None else f"cohort {cohort}"
        until = "will not decrypt that sum again" if banned else "needs a new epoch to decrypt"
        return SumRejected(
            f"round {self._round}: the sum of {what} is not that of valid uploads, so site "
            f"{self.name!r} {until}. Check the aggregator and the sites in that sum",
            cohort,
            banned,
        )

    def _strike_key(self, cohort: int | None) -> tuple[str, ...]:
        return ("*",) if cohort is None else self.epoch.roster.cohorts[cohort]

    def _codec(self, cohort: int, layout: Layout) -> UpdateCodec:
        packing = Packing.for_cohort(len(self.epoch.members(cohort)))
        return UpdateCodec(packing, self._ranges, layout)

    def _subject(self, cohort: int, codec: UpdateCodec) -> Subject:
        layout = digest(
            "layout/v1", codec.layout.digest, codec.layout.weights, codec.layout.moments
        )
        members = self.epoch.members(cohort)
        return Subject(self.epoch.id, self._round, cohort, members, layout, codec.slots)

    def _local_units_digest(self, local: NDArray[np.bool_]) -> bytes:
        study = self.epoch.roster.digest, self.epoch.terms.config, self.epoch.terms.initial
        return digest("local-units/v1", *study, local.size, np.packbits(local).tobytes())

    def _sign(self, kind: Kind, round_: int, body: bytes, cohort: int | None = None) -> bytes:
        return sign(Message(kind, self.epoch.id, body, self.name, round_, cohort), self._identity)

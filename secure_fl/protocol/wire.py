"""The envelope of every message: versioned, bounded in size, and signed if a site sent it."""

import hashlib
import struct
from dataclasses import dataclass
from enum import IntEnum

from secure_fl.crypto.derive import DIGEST_BYTES
from secure_fl.crypto.identity import SIGNATURE_BYTES, BadSignature, Identity
from secure_fl.protocol.errors import LocalError, PeerError
from secure_fl.protocol.roster import SITE_NAME, Roster
from secure_fl.protocol.sums import Turn

VERSION = 4
MAX_MESSAGE_BYTES = 1 << 22
NO_EPOCH = bytes(DIGEST_BYTES)
NO_TURN = Turn(0, 0)
LAST_ROUND = 2**32 - 1
LAST_SLOT = 2**16 - 1

_MAGIC = b"SFL"
# magic, version, kind, epoch, round, slot, cohort (-1: none), bytes of sender, bytes of body
_HEADER = struct.Struct(">3sBB32sIHhBI")
_SIGNATURE_LABEL = "message/v1"
MOST_ENVELOPE_BYTES = _HEADER.size + 63 + SIGNATURE_BYTES
"""What a message adds to its body, with the longest name that a site may have."""


class Kind(IntEnum):
    HELLO = 1
    KEYS = 2
    CONFIRM = 3
    UPLOAD = 4
    SUM = 5
    DECISION = 6
    POSITION = 7
    RESULTS = 8
    MODEL = 9

    @property
    def word(self) -> str:
        return self.name.lower()

    @property
    def signed(self) -> bool:
        """The aggregator holds no key: the tag inside a sum is what authenticates it."""
        return self is not Kind.SUM


@dataclass(frozen=True, repr=False)
class Message:
    kind: Kind
    epoch: bytes
    body: bytes | memoryview
    sender: str = ""
    turn: Turn = NO_TURN
    cohort: int | None = None


@dataclass(frozen=True)
class MessageFacts:
    """What a journal may record about a message. Nothing in it has been verified."""

    kind: str
    sender: str | None
    round: int | None
    """None in the handshake."""
    cohort: int | None
    size: int
    sha256: str
    epoch: str
    slot: int


def encode(message: Message) -> bytes:
    """All of a message but its signature."""
    if not (0 <= message.turn.round <= LAST_ROUND and 0 <= message.turn.slot <= LAST_SLOT):
        raise LocalError(f"there is no round {message.turn.round} with slot {message.turn.slot}")
    sender = message.sender.encode()
    cohort = -1 if message.cohort is None else message.cohort
    fields = message.kind, message.epoch, *message.turn, cohort, len(sender), len(message.body)
    return b"".join([_HEADER.pack(_MAGIC, VERSION, *fields), sender, message.body])


def sign(message: Message, identity: Identity) -> bytes:
    data = encode(message)
    return data + identity.sign(_SIGNATURE_LABEL, data)


def parse(data: bytes) -> Message:
    """Checks the form only. Use `receive` before acting on a message."""
    kind, epoch, turn, cohort, sender_bytes, body_bytes = _parse_header(data)
    start = _HEADER.size + sender_bytes
    if len(data) != start + body_bytes + (SIGNATURE_BYTES if kind.signed else 0):
        raise PeerError(f"a {kind.word} message is not as long as it says")
    sender = data[_HEADER.size : start].decode("latin-1")
    if not (SITE_NAME.fullmatch(sender) if kind.signed else not sender) or cohort < -1:
        raise PeerError(f"a {kind.word} message has a malformed sender or cohort")
    body = memoryview(data)[start : start + body_bytes]
    return Message(kind, epoch, body, sender, turn, None if cohort == -1 else cohort)


def receive(data: bytes, roster: Roster, *kinds: Kind, epoch: bytes | None) -> Message:
    """A message of an expected kind, signed by its sender. `epoch=None` accepts any epoch."""
    message = parse(data)
    if message.kind not in kinds:
        raise fault(message, f"a {kinds[0].word} message was expected")
    if epoch is not None and message.epoch != epoch:
        raise fault(message, "it belongs to another epoch")
    if message.kind.signed:
        verify(data, message, roster)
    return message


def verify(data: bytes, message: Message, roster: Roster) -> None:
    if message.sender not in roster.keys:
        raise fault(message, "that site is not in the roster")
    signed, signature = memoryview(data)[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:]
    try:
        roster.keys[message.sender].verify(_SIGNATURE_LABEL, signed, signature)
    except BadSignature:
        raise fault(message, "it is not signed with that site's key in the roster") from None


def fault(message: Message, reason: str) -> PeerError:
    origin = f"site {message.sender!r}" if message.sender else "the aggregator"
    return PeerError(f"{message.kind.word} from {origin}: {reason}", message.sender or None)


def describe(data: bytes) -> MessageFacts:
    """Never raises: a journal records what arrived, even if it is nonsense."""
    size, sha256 = len(data), hashlib.sha256(data).hexdigest()
    try:
        message = parse(data)
    except PeerError:
        return MessageFacts("invalid", None, None, None, size, sha256, "", 0)
    epoch = "" if message.epoch == NO_EPOCH else message.epoch.hex()
    kind, sender, (round_, slot) = message.kind.word, message.sender or None, message.turn
    in_round = None if message.kind <= Kind.CONFIRM else round_
    return MessageFacts(kind, sender, in_round, message.cohort, size, sha256, epoch, slot)


def _parse_header(data: bytes) -> tuple[Kind, bytes, Turn, int, int, int]:
    if len(data) > MAX_MESSAGE_BYTES:
        raise PeerError(f"a message is longer than {MAX_MESSAGE_BYTES} bytes")
    if len(data) <= len(_MAGIC) or not data.startswith(_MAGIC):
        raise PeerError("a message is not in secure-fl's format")
    if (version := data[len(_MAGIC)]) != VERSION:
        raise PeerError(
            f"a message is in version {version} of the protocol, and this is version {VERSION}. "
            "Install the same release of secure-fl everywhere"
        )
    try:
        _, _, kind, epoch, round_, slot, cohort, sender, body = _HEADER.unpack_from(data)
        return Kind(kind), epoch, Turn(round_, slot), cohort, sender, body
    except (struct.error, ValueError):
        raise PeerError("a message is cut short or of an unknown kind") from None

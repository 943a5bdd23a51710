"""The size of a round's ciphertexts, from the protocol's own formats."""

from secure_fl.config.study import StudyConfig
from secure_fl.crypto.ciphertexts import row_bytes
from secure_fl.crypto.derive import DIGEST_BYTES
from secure_fl.crypto.exchange import ENCAPSULATION_BYTES, SEAL_OVERHEAD
from secure_fl.crypto.identity import SIGNATURE_BYTES
from secure_fl.crypto.schemes import scheme_for
from secure_fl.protocol.codec import Codec
from secure_fl.protocol.epoch import HELLO_BYTES
from secure_fl.protocol.joint_step import step_quantities
from secure_fl.protocol.parts import Subject
from secure_fl.protocol.sums import Quantity, Turn
from secure_fl.protocol.wire import NO_EPOCH, Kind, Message, encode

_COMMON_KEYS_BYTES = 250_000


def key_bytes(sites: int) -> int:
    """About the most that a site receives in a handshake. The first site sends much of it."""
    pairs = sites * (sites - 1) // 2
    return _COMMON_KEYS_BYTES + sites * HELLO_BYTES + pairs * (ENCAPSULATION_BYTES + SEAL_OVERHEAD)


def upload_bytes(config: StudyConfig, site: str, weights: int, moments: int) -> int:
    """What `site` sends in a round."""
    if not (config.merge_rule.uploads and config.site(site).trains):
        return 0
    members = config.cohort_of(site)
    return _round_bytes(config, site, len(members), weights, moments)


def download_bytes(config: StudyConfig, weights: int, moments: int) -> int:
    """What every site receives in a round: each cohort's sum."""
    cohorts = config.summed_cohorts if config.merge_rule.uploads else ()
    return sum(_round_bytes(config, "", len(members), weights, moments) for members in cohorts)


def _round_bytes(config: StudyConfig, sender: str, members: int, weights: int, moments: int) -> int:
    update = Quantity("weights", weights, 1.0), Quantity("moments", moments, 1.0)
    size = _message_bytes(sender, members, update)
    if config.joint_steps and (dp := config.dp_at(config.summed_cohorts[0][0])):
        size += dp.steps * _message_bytes(sender, members, step_quantities(config, weights))
    return size


def _message_bytes(sender: str, members: int, quantities: tuple[Quantity, ...]) -> int:
    scheme, slots = scheme_for(members), Codec(quantities, members).slots
    subject = Subject(NO_EPOCH, Turn(1, 0), 0, (), bytes(DIGEST_BYTES), slots)
    first, last = subject.place(0), subject.place(subject.parts - 1)
    empty = first._replace(parts=1).body([])
    envelope = len(encode(Message(Kind.UPLOAD, NO_EPOCH, empty, sender)))
    envelope += SIGNATURE_BYTES if sender else 0
    added = 1 if sender else members
    full, rest = (envelope + row_bytes(scheme, place.slots, added) for place in (first, last))
    return (subject.parts - 1) * full + rest

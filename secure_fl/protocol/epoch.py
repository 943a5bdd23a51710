"""An epoch: the sites present, their fresh keys, and what they agree on. All of it is public."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from secure_fl.crypto.derive import DIGEST_BYTES, digest
from secure_fl.protocol.errors import LocalError, MismatchError, PeerError
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.wire import NO_EPOCH, Kind, Message, fault, parse, verify

_HELLO = struct.Struct("1216s32s32s32s32s")
HELLO_BYTES = _HELLO.size


@dataclass(frozen=True)
class Terms:
    """The hashes of the configuration, the initial weights and the run's id."""

    config: bytes
    initial: bytes
    run: bytes

    def __post_init__(self) -> None:
        if any(len(term) != DIGEST_BYTES for term in (self.config, self.initial, self.run)):
            raise LocalError(f"the terms of a study are hashes of {DIGEST_BYTES} bytes")


class Hello(NamedTuple):
    exchange_key: bytes
    """The public keys of X25519 and of ML-KEM-768."""
    roster: bytes
    config: bytes
    initial: bytes
    run: bytes

    def message(self, sender: str) -> Message:
        return Message(Kind.HELLO, NO_EPOCH, _HELLO.pack(*self), sender)


@dataclass(frozen=True)
class Epoch:
    id: bytes
    roster: Roster
    terms: Terms
    exchange_keys: Mapping[str, bytes]
    """Of the sites present, in the roster's order."""

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(self.exchange_keys)

    @property
    def dealer(self) -> str:
        """The site that makes the shared keys."""
        return self.sites[0]

    def members(self, cohort: int | None) -> tuple[str, ...]:
        """Whose uploads a sum covers in this epoch. None always stands for every site."""
        listed = self.roster.members(cohort)
        if cohort is None or not self.roster.allows_absence:
            return listed
        return tuple(site for site in listed if site in self.exchange_keys)

    def is_complete(self, cohort: int | None) -> bool:
        """Whether there can be a sum of the cohort in this epoch."""
        if cohort is not None and not 0 <= cohort < len(self.roster.cohorts):
            return False
        members = self.members(cohort)
        return bool(members) and all(site in self.exchange_keys for site in members)


def run_digest(run: str) -> bytes:
    return digest("run/v1", run)


def agree_epoch(roster: Roster, config: bytes, messages: Sequence[bytes]) -> Epoch:
    """The epoch of these hellos, in whatever order they come."""
    hellos = _read_hellos(roster, messages)
    _require_same(
        {site: hello.roster for site, hello in hellos.items()},
        roster.digest,
        "another roster or other cohorts. Pin the same keys and cohorts at every site",
    )
    _require_same(
        {site: hello.config for site, hello in hellos.items()},
        config,
        "another configuration. Give every site the same study file",
    )
    run = _shared_term(
        {site: hello.run for site, hello in hellos.items()},
        "another run open. Give every site the same run",
    )
    initial = _shared_term(
        {site: hello.initial for site, hello in hellos.items()},
        "other initial weights. Give every site the same pretrained weights and library versions",
    )
    keys = {site: hello.exchange_key for site, hello in hellos.items()}
    entries = (field for entry in keys.items() for field in entry)
    id_ = digest("epoch/v3", roster.digest, config, initial, run, *entries)
    return Epoch(id_, roster, Terms(config, initial, run), keys)


def wrong_key(site: str) -> MismatchError:
    return MismatchError(
        f"site {site!r}: its identity is not the one in the roster. Restore its key file, "
        "or pin its new public key at every site",
        site,
    )


def _read_hellos(roster: Roster, messages: Sequence[bytes]) -> dict[str, Hello]:
    hellos: dict[str, Hello] = {}
    for data in messages:
        message = parse(data)
        if message.kind is not Kind.HELLO or len(message.body) != HELLO_BYTES:
            raise fault(message, "a hello message was expected")
        try:
            verify(data, message, roster)
        except PeerError:
            raise wrong_key(message.sender) from None
        if message.sender in hellos:
            raise fault(message, "it is that site's second")
        hellos[message.sender] = Hello(*_HELLO.unpack(message.body))
    if not hellos:
        raise PeerError("no site is present, so no epoch can begin. Start the sites and resume")
    return {site: hellos[site] for site in roster.sites if site in hellos}


def _shared_term(held: Mapping[str, bytes], problem: str) -> bytes:
    """The value that every site holds. A site's own hello is among these, so it is its own too."""
    usual = Counter(held.values()).most_common(1)[0][0]
    _require_same(held, usual, problem)
    return usual


def _require_same(held: Mapping[str, bytes], ours: bytes, problem: str) -> None:
    """Blame the minority, so that a site that is itself the odd one says so."""
    counts = Counter(held.values())
    usual = max(counts, key=lambda value: (counts[value], value == ours))
    odd = [site for site, value in held.items() if value != usual]
    if odd := odd or [site for site, value in held.items() if value != ours]:
        who = f"site {odd[0]!r} has" if len(odd) == 1 else f"sites {str(odd)[1:-1]} have"
        raise MismatchError(f"{who} {problem}", odd[0])

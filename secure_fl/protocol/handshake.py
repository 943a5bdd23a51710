"""A site's side of opening an epoch: `hello`, then `join`, `confirm` and `finish`, once each."""

from collections.abc import Sequence
from typing import TypeVar

from secure_fl.crypto.exchange import ExchangeKey
from secure_fl.crypto.identity import Identity
from secure_fl.protocol.epoch import HELLO_BYTES, Epoch, Hello, Terms, agree_epoch, wrong_key
from secure_fl.protocol.errors import LocalError, PeerError
from secure_fl.protocol.keys import EpochKeys, Offer, offered_bytes
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.session import Session
from secure_fl.protocol.wire import MOST_ENVELOPE_BYTES, Kind, Message, fault, receive, sign

_State = TypeVar("_State")


def handshake_bytes(sites: int) -> int:
    """An upper bound on the bytes that a site is sent in any one step of the handshake."""
    return sites * MOST_ENVELOPE_BYTES + max(sites * HELLO_BYTES, offered_bytes(sites))


class Handshake:
    """Good for one attempt: a step that fails, or comes out of order, ends it."""

    def __init__(self, name: str, identity: Identity, roster: Roster, terms: Terms) -> None:
        if roster.keys.get(name) != identity.public:
            raise wrong_key(name)
        self._name, self._identity, self._roster, self._terms = name, identity, roster, terms
        exchange = ExchangeKey()
        self._state: ExchangeKey | Offer | EpochKeys | None = exchange
        hello = Hello(exchange.public, roster.digest, terms.config, terms.initial, terms.run)
        self.hello = sign(hello.message(name), identity)

    def join(self, hellos: Sequence[bytes]) -> bytes:
        """Returns this site's keys message."""
        exchange = self._take(ExchangeKey, "join")
        epoch = agree_epoch(self._roster, self._terms.config, hellos)
        # Our fresh key is what makes the epoch, and so every pad, new.
        if epoch.exchange_keys.get(self._name) != exchange.public:
            raise PeerError(f"the aggregator left out the latest hello of site {self._name!r}")
        self._state = offer = Offer(self._name, epoch, exchange)
        return self._sign(Kind.KEYS, epoch, offer.body)

    def confirm(self, keys: Sequence[bytes]) -> bytes:
        """Open the keys messages of all the sites, and sign their fingerprint."""
        offer = self._take(Offer, "confirm")
        self._state = held = offer.complete(_one_from_each(offer.epoch, Kind.KEYS, keys))
        return self._sign(Kind.CONFIRM, held.epoch, held.fingerprint)

    def finish(self, confirmations: Sequence[bytes]) -> Session:
        """Only now is every hello known to be fresh, and every site to hold the same keys."""
        keys = self._take(EpochKeys, "finish")
        for message in _one_from_each(keys.epoch, Kind.CONFIRM, confirmations):
            if message.body != keys.fingerprint:
                raise fault(message, "it holds other keys than were sent to us")
        return Session(self._identity, keys)

    def _take(self, needed: type[_State], step: str) -> _State:
        state, self._state = self._state, None
        if not isinstance(state, needed):
            raise LocalError(f"site {self._name!r}: `{step}` is out of order. Start a new epoch")
        return state

    def _sign(self, kind: Kind, epoch: Epoch, body: bytes) -> bytes:
        return sign(Message(kind, epoch.id, body, self._name), self._identity)


def _one_from_each(epoch: Epoch, kind: Kind, relayed: Sequence[bytes]) -> list[Message]:
    """The verified messages, in the order of the epoch's sites."""
    messages: dict[str, Message] = {}
    for data in relayed:
        message = receive(data, epoch.roster, kind, epoch=epoch.id)
        if message.sender in messages or message.sender not in epoch.exchange_keys:
            raise fault(message, "it is that site's second, or the site is not in the epoch")
        messages[message.sender] = message
    if silent := [site for site in epoch.sites if site not in messages]:
        raise PeerError(f"site {silent[0]!r} has sent no {kind.word} message", silent[0])
    return [messages[site] for site in epoch.sites]

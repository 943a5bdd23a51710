"""A site's side of opening an epoch: `hello`, then `join`, `confirm` and `finish`, once each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from secure_fl.config.runtime import QuantisationConfig
from secure_fl.crypto.exchange import ExchangeKey
from secure_fl.crypto.identity import Identity
from secure_fl.protocol.epoch import Epoch, Hello, Terms, agree_epoch, wrong_key
from secure_fl.protocol.errors import LocalError, PeerError
from secure_fl.protocol.keys import EpochKeys, deal
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.session import Session
from secure_fl.protocol.strikes import Strikes
from secure_fl.protocol.wire import Kind, Message, fault, receive, sign

_State = TypeVar("_State")


@dataclass(frozen=True)
class _Joined:
    epoch: Epoch
    shared_secrets: dict[str, bytes] = field(repr=False)


class Handshake:
    """Good for one attempt: a step that fails, or comes out of order, ends it.

    step      needs        leaves
    join      ExchangeKey  _Joined
    confirm   _Joined      EpochKeys
    finish    EpochKeys    nothing
    """

    def __init__(
        self,
        name: str,
        identity: Identity,
        roster: Roster,
        terms: Terms,
        ranges: QuantisationConfig,
        strikes: Strikes,
    ) -> None:
        if roster.keys.get(name) != identity.public:
            raise wrong_key(name)
        self._name, self._identity, self._roster, self._terms = name, identity, roster, terms
        self._ranges, self._strikes = ranges, strikes
        exchange = ExchangeKey()
        self._state: ExchangeKey | _Joined | EpochKeys | None = exchange
        hello = Hello(exchange.public, roster.digest, terms.config, terms.initial, terms.run)
        self.hello = sign(hello.message(name), identity)

    def join(self, hellos: Sequence[bytes]) -> bytes | None:
        """Returns the sealed keys if this site is the dealer."""
        exchange = self._take(ExchangeKey, "join")
        epoch = agree_epoch(self._roster, self._terms.config, hellos)
        # Our fresh key is what makes the epoch, and so every pad, new.
        if epoch.exchange_keys.get(self._name) != exchange.public:
            raise PeerError(f"the aggregator left out the latest hello of site {self._name!r}")
        shared_secrets = {site: _agree(exchange, epoch, site) for site in epoch.sites}
        self._state = _Joined(epoch, shared_secrets)
        if epoch.dealer != self._name:
            return None
        return self._sign(Kind.KEYS, epoch, deal(epoch, shared_secrets))

    def confirm(self, keys: bytes) -> bytes:
        """Open the dealer's keys, and sign their fingerprint."""
        joined = self._take(_Joined, "confirm")
        epoch = joined.epoch
        message = receive(keys, self._roster, Kind.KEYS, epoch=epoch.id)
        if message.sender != epoch.dealer:
            raise fault(message, "that site is not the dealer")
        try:
            held = EpochKeys.open(self._name, epoch, joined.shared_secrets, bytes(message.body))
        except ValueError as error:
            raise fault(message, str(error)) from None
        self._state = held
        return self._sign(Kind.CONFIRM, epoch, held.fingerprint)

    def finish(self, confirmations: Sequence[bytes]) -> Session:
        """Only now is every hello known to be fresh, and every site to hold the same keys."""
        keys = self._take(EpochKeys, "finish")
        epoch = keys.epoch
        senders = set()
        for data in confirmations:
            message = receive(data, self._roster, Kind.CONFIRM, epoch=epoch.id)
            if message.body != keys.fingerprint:
                raise fault(message, f"it holds other keys than {epoch.dealer!r} dealt to us")
            senders.add(message.sender)
        if silent := [site for site in epoch.sites if site not in senders]:
            raise PeerError(f"site {silent[0]!r} has not confirmed the epoch's keys", silent[0])
        return Session(self._identity, keys, self._ranges, self._strikes)

    def _take(self, needed: type[_State], step: str) -> _State:
        state, self._state = self._state, None
        if not isinstance(state, needed):
            raise LocalError(f"site {self._name!r}: `{step}` is out of order. Start a new epoch")
        return state

    def _sign(self, kind: Kind, epoch: Epoch, body: bytes) -> bytes:
        return sign(Message(kind, epoch.id, body, self._name), self._identity)


def _agree(exchange: ExchangeKey, epoch: Epoch, site: str) -> bytes:
    try:
        return exchange.agree(epoch.exchange_keys[site])
    except ValueError:
        raise PeerError(f"hello from site {site!r}: its exchange key is weak", site) from None

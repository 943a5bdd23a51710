"""Bounds on the server's connections, so that strangers can neither fill it nor stay for long."""

import contextlib
import socket
from collections import Counter
from dataclasses import dataclass

from secure_fl.liveness import Clock
from secure_fl.network import limits
from secure_fl.network.limits import Allowance

_ADDRESSES_REMEMBERED = 4096


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    address: str
    deadline: float
    site: str | None = None
    """Who signed its latest request. None for a stranger."""


class Connections:
    """Every open connection, from the moment it is accepted, before any TLS handshake."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._open: dict[int, _Connection] = {}
        """By file descriptor, oldest first."""
        self._handshakes: dict[str, Allowance] = {}

    def may_shake_hands(self, address: str) -> bool:
        rate = limits.HANDSHAKES_A_SECOND
        allowance = self._handshakes.pop(address, None) or Allowance(rate, 4 * rate, self._clock)
        self._handshakes[address] = allowance
        if len(self._handshakes) > _ADDRESSES_REMEMBERED:
            del self._handshakes[next(iter(self._handshakes))]
        return allowance.take()

    def add(self, accepted: socket.socket, address: str) -> None:
        """With too many strangers, the address that has the most loses its oldest connection."""
        strangers = self._of(None)
        if len(strangers) >= limits.STRANGER_CONNECTIONS:
            ((greediest, _),) = Counter(each.address for each in strangers).most_common(1)
            self._cut(next(each for each in strangers if each.address == greediest))
        deadline = self._clock() + limits.STRANGER_SECONDS
        self._open[accepted.fileno()] = _Connection(accepted, address, deadline)

    def vouch(self, descriptor: int, site: str) -> None:
        """Note that the connection has carried a request that `site` signed."""
        if connection := self._open.get(descriptor):
            connection.site, connection.deadline = site, self._clock() + limits.REQUEST_SECONDS
        if len(own := self._of(site)) > limits.CONNECTIONS_A_SITE:
            self._cut(min(own, key=lambda each: each.deadline))

    def cut_overdue(self) -> None:
        for connection in [each for each in self._open.values() if each.deadline <= self._clock()]:
            self._cut(connection)

    def cut_all(self) -> None:
        for connection in list(self._open.values()):
            self._cut(connection)

    def _of(self, site: str | None) -> list[_Connection]:
        self._open = {key: each for key, each in self._open.items() if each.socket.fileno() == key}
        return [each for each in self._open.values() if each.site == site]

    def _cut(self, connection: _Connection) -> None:
        # The event loop owns the socket. It sees the end of the stream, and closes it.
        self._open = {key: each for key, each in self._open.items() if each is not connection}
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)

"""The limits of size, time, rate and connections."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from secure_fl.liveness import Clock

PART_BYTES = 2**20
"""The largest request body. It is also the most that nginx accepts by default."""
RESPONSE_BYTES = 2**22
ENCLOSED_BYTES = 2**19
"""Up to this size, parts travel inside their call or answer. A second try encloses none."""
PARTS_IN_FLIGHT = 4
QUOTA_MEGABYTES = 2048
"""The default for what one site's uploads may hold on the coordinator's disk at a time."""

POLL_SECONDS = 20.0
"""How long a poll is held open. Proxies commonly cut a request that is idle for 30 or 60."""
HEARTBEAT_SECONDS = 15.0
CONNECTED_SECONDS = 45.0
"""A site that was heard this recently is shown as connected."""
NONCE_SECONDS = 300.0
"""The server changes its nonce this often, and still accepts the previous one."""
STRANGER_SECONDS = 10.0
"""A connection is cut unless it has sent a validly signed request by then."""
REQUEST_SECONDS = 120.0
"""For one request or response to travel, and for a site's connection to lie idle."""
HOLD_SECONDS = REQUEST_SECONDS
"""After a site was last heard, a `join` from a copy of its home is refused for this long."""

STRANGER_CONNECTIONS = 256
CONNECTIONS_A_SITE = 8
"""Also the most requests that one site may have under way."""
REQUESTS_A_SECOND = 200
"""From one site."""
HANDSHAKES_A_SECOND = 50
"""TLS connections from one address."""

CALLS_A_SECOND = 1
CALLS_AT_ONCE = 200
"""A site takes this many calls in a row. Each round that it stores renews the allowance."""


@dataclass(frozen=True)
class Timing:
    """How a site tells the time and waits. Tests replace it."""

    clock: Clock = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    heartbeat_seconds: float = HEARTBEAT_SECONDS


class Allowance:
    """A token bucket: `burst` at once, and then `rate` a second."""

    def __init__(self, rate: float, burst: float, clock: Clock) -> None:
        self._rate, self._burst, self._clock = rate, burst, clock
        self.renew()

    def renew(self) -> None:
        self._left, self._updated = self._burst, self._clock()

    def take(self) -> bool:
        now = self._clock()
        self._left = min(self._burst, self._left + (now - self._updated) * self._rate)
        self._updated = now
        if self._left < 1:
            return False
        self._left -= 1
        return True

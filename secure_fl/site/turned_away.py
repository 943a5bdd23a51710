"""Responses after which a site must not simply try again: a refused login, and `Retry-After`."""

import math
import re
from collections.abc import Callable, Mapping

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from secure_fl.liveness import Clock

LONGEST_WAIT_SECONDS = 300.0
"""Half of the default `deadlines.silence`, so that one response cannot make a site absent."""


class LoginRefused(OSError):
    """The proxy wants a login that this site has not given. `schemes` are in lower case."""

    def __init__(self, challenges: str, had_password: bool) -> None:
        unquoted = re.sub(r'"[^"]*"', "", challenges.lower())
        self.schemes = {part.strip().partition(" ")[0] for part in unquoted.split(",")} - {""}
        self.had_password = had_password


class TunnelFailed(OSError):
    """The proxy has refused CONNECT for any other reason."""

    def __init__(self, status: int) -> None:
        self.status = status


class AskedToWait(OSError):
    """A response with `Retry-After`. `seconds` is how long the site waits."""

    def __init__(self, status: int, seconds: float) -> None:
        self.status, self.seconds = status, seconds


class Restraint:
    """Shared by all of a site's connections, so that heartbeats hold back too."""

    def __init__(self, has_password: bool, clock: Clock) -> None:
        self._has_password, self._clock = has_password, clock
        self._held: tuple[float, Callable[[], OSError]] = (-math.inf, OSError)

    def check(self) -> None:
        """Raise the last refusal again, for as long as no request may leave."""
        until, refusal = self._held
        if self._clock() < until:
            raise refusal()

    def note(self, status: int, headers: Mapping[str, str]) -> None:
        """Raise if this response turns the site away."""
        if status == 407:
            challenges = headers.get("Proxy-Authenticate", "")
            # Each further try of a wrong password counts towards locking the account.
            seconds = math.inf if self._has_password else 0
            self._hold(seconds, lambda: LoginRefused(challenges, self._has_password))
        elif status in (429, 503) and (seconds := _wait(headers.get("Retry-After", ""))):
            self._hold(seconds, lambda: AskedToWait(status, seconds))

    def _hold(self, seconds: float, refusal: Callable[[], OSError]) -> None:
        if (until := self._clock() + seconds) > self._held[0]:
            self._held = until, refusal
        raise refusal()


def _wait(retry_after: str) -> float:
    try:
        return min(Retry().parse_retry_after(retry_after), LONGEST_WAIT_SECONDS)
    except (InvalidHeader, ValueError, OverflowError):
        return 0

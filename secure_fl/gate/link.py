"""A site's connection to the coordinator. After any failure it dials again, and goes on."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from secure_fl.errors import InputError
from secure_fl.federation.progress import Listener, Notice
from secure_fl.gate import diagnosis
from secure_fl.gate.client import Client
from secure_fl.gate.diagnosis import LinkError
from secure_fl.liveness import Clock
from secure_fl.network import limits
from secure_fl.network.bodies import Offer, RequestRefused

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_QUIET_REFUSALS = 4


@dataclass(frozen=True)
class Timing:
    """How a site tells the time and waits. Tests replace it."""

    clock: Clock = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    heartbeat_seconds: float = limits.HEARTBEAT_SECONDS


class Unreachable(Exception):
    """The coordinator could not be reached for as long as the caller was willing to wait."""


class Link:
    """`accept` raises if the coordinator offers something that this site must not serve.

    `has_worked` says that an earlier start has reached this run.
    """

    def __init__(
        self,
        client: Client,
        accept: Callable[[Offer], None],
        listener: Listener,
        timing: Timing,
        *,
        has_worked: bool = False,
    ) -> None:
        self.client, self._accept, self._listener, self._timing = client, accept, listener, timing
        self.offer: Offer | None = None
        self.problem: LinkError | None = None
        self._greeted, self._has_worked = False, has_worked

    def persist(self, attempt: Callable[[], _T], patience: float = float("inf")) -> _T:
        """Repeat a request until it succeeds. The refusal `gone` is the caller's to handle."""
        pause, end, refusals = _FIRST_PAUSE, self._timing.clock() + patience, 0
        while True:
            try:
                self._greet()
                result = attempt()
            except RequestRefused as refusal:
                if refusal.reason == "gone" and self._greeted:
                    raise
                refusals += refusal.reason != "too_many"  # A fast link meets that in any upload.
                problem = diagnosis.of_refusal(refusal.reason)
                if problem is None and refusals > _QUIET_REFUSALS:
                    problem = diagnosis.of_lasting_refusal(refusal.reason)
                self._note(problem)
            except LinkError as error:
                self._note(error)
            else:
                self._recover()
                return result
            if self._timing.clock() >= end:
                raise Unreachable
            self._timing.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def accept(self, offer: Offer) -> None:
        if offer != self.offer:
            self._accept(offer)
            self.offer, self.client.run, self.client.study = offer, offer.run, offer.study
            self._listener(Notice(f"Connected to {self.client.destination.url}, run {offer.run}."))
            self.problem = None

    def _greet(self) -> None:
        """Fetch the offer, and so a nonce. A refusal's nonce can be lost behind a large body."""
        if not self._greeted:
            self.accept(self.client.offer())
            self._greeted = True
            if self.problem and self.problem.hop != "transfer":
                self._recover()

    def _recover(self) -> None:
        if self.problem:
            self._listener(Notice("Connected again."))
        self.problem = None

    def _note(self, problem: LinkError | None) -> None:
        self._greeted = False
        if problem is None:
            return
        # Waiting will not fix these, unless the same settings have worked before.
        if problem.hop in ("certificate", "key") and not (self.offer or self._has_worked):
            raise InputError(str(problem))
        if str(problem) != str(self.problem):
            self._listener(Notice(f"Cannot reach the coordinator, and will keep trying: {problem}"))
        self.problem = problem

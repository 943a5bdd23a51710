"""A site's connection to the coordinator. After any failure it dials again, and goes on."""

import random
from collections.abc import Callable
from typing import TypeVar

from secure_fl.errors import InputError
from secure_fl.gate.client import Client, Failure
from secure_fl.network.bodies import Offer, RequestRefused
from secure_fl.network.limits import Timing
from secure_fl.site import diagnosis
from secure_fl.site.diagnosis import LinkError

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_QUIET_REFUSALS = 4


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
        tell: Callable[[str], None],
        timing: Timing,
        *,
        has_worked: bool = False,
    ) -> None:
        self.client, self._accept, self.tell, self.timing = client, accept, tell, timing
        self.offer: Offer | None = None
        self.problem: LinkError | None = None
        self._greeted, self._has_worked = False, has_worked

    def persist(self, attempt: Callable[[], _T], patience: float = float("inf")) -> _T:
        """Repeat a request until it succeeds. The refusal `gone` is the caller's to handle."""
        pause, end, refusals = _FIRST_PAUSE, self.timing.clock() + patience, 0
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
            except Failure as failure:
                self._note(diagnosis.of_failure(failure, self.client))
            else:
                self._recover()
                return result
            if self.timing.clock() >= end:
                raise Unreachable
            self.timing.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def accept(self, offer: Offer) -> None:
        if offer != self.offer:
            self._accept(offer)
            self.offer, self.problem = offer, None
            if not offer.asks:
                self.client.run, self.client.study = offer.run, offer.study
                self.tell(f"Connected to {self.client.destination.url}, run {offer.run}.")

    def _greet(self) -> None:
        """Fetch the offer, and so a nonce. A refusal's nonce can be lost behind a large body."""
        if not self._greeted:
            self.accept(self.client.offer())
            self._greeted = True
            if self.problem and self.problem.hop != "transfer":
                self._recover()

    def _recover(self) -> None:
        if self.problem:
            self.tell("Connected again.")
        self.problem = None

    def _note(self, problem: LinkError | None) -> None:
        self._greeted = False
        if problem is None:
            return
        # Waiting will not fix these, unless the same settings have worked before.
        if problem.hop in ("certificate", "key") and not (self.offer or self._has_worked):
            raise InputError(str(problem))
        if str(problem) != str(self.problem):
            self.tell(f"Cannot reach the coordinator, and will keep trying: {problem}")
        self.problem = problem

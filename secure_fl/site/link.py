"""A site's connection to the coordinator. After any failure it dials again, and goes on."""

import contextlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from secure_fl.errors import InputError
from secure_fl.gate.client import Client, Failure
from secure_fl.gate.courier import Load
from secure_fl.network.bodies import NumberedCall, Offer, PollResponse, RequestRefused
from secure_fl.network.limits import HOLD_SECONDS, PARTS_IN_FLIGHT, Timing
from secure_fl.network.waits import Reminder
from secure_fl.prefetch import prefetched
from secure_fl.site import diagnosis
from secure_fl.site.diagnosis import LinkError, LoginNeeded, WrongLogin

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_QUIET_REFUSALS = 4
_BLOCKED_AFTER = 3
"""Failed transfers in a row, each after a small request that passed."""
_SLOW_PART_SECONDS = 5.0
"""On a link that takes longer for a part, several at once could all run out of time."""
_COPY_SECONDS = 1.5 * HOLD_SECONDS
_IF_GONE = (
    "If the coordinator is gone for good, stop `join`, and end the run with `secure-fl finish`."
)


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
        self.ahead: PollResponse | None = None
        """What came back with the last answer. It saves the next poll its request."""
        self.stop_if_forbidden: Callable[[], None] = lambda: None
        """Called before each try and each part, since either can come after a long wait."""
        self._greeted, self._has_worked, self._is_fast = False, has_worked, True
        self._blocked: Load | None = None
        self._call: NumberedCall | None = None
        self._reminder = Reminder(tell, timing.clock)

    def poll(self) -> PollResponse:
        polled, self.ahead = self.ahead or self.client.poll(), None
        self._call = polled.call
        return polled

    def persist(
        self, attempt: Callable[[], _T], patience: float = math.inf, load: Load | None = None
    ) -> _T:
        """Repeat a request until it succeeds. The refusal `gone` is the caller's to handle."""
        pause, end = _FIRST_PAUSE, self.timing.clock() + patience
        refusals, failures, copy_until = 0, 0, math.inf
        while True:
            self.stop_if_forbidden()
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
                if refusal.reason == "copy":
                    copy_until = min(copy_until, self.timing.clock() + _COPY_SECONDS)
                    if self.timing.clock() >= copy_until:
                        raise InputError(str(problem)) from None
                self._note(problem)
            except Failure as failure:
                failures = failures + 1 if self._greeted else 0
                if load and failures >= (1 if self._blocked else _BLOCKED_AFTER):
                    self._report_blocked(load, failure)
                else:
                    self._note(diagnosis.of_failure(failure, self.client))
            else:
                if load:
                    self._set_blocked(None)
                self._recover()
                return result
            if self.timing.clock() >= end:
                raise Unreachable
            self.timing.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def together(self, attempts: Iterable[Callable[[], _T]]) -> Iterator[_T]:
        """Make each request once. Several are in flight, unless the last were slow or failed."""

        def allowed(attempt: Callable[[], _T]) -> _T:
            self.stop_if_forbidden()
            return attempt()

        began, workers = self.timing.clock(), PARTS_IN_FLIGHT if self._is_fast else 0
        results = prefetched((partial(allowed, each) for each in attempts), workers)
        try:
            for begun, result in enumerate(results, max(workers, 1)):
                self._is_fast = self.timing.clock() - began < begun * _SLOW_PART_SECONDS
                yield result
        except Failure:
            self._is_fast = False
            raise

    def persist_all(self, attempts: Sequence[Callable[[], _T]], load: Load) -> Iterator[_T]:
        """After a failure the rest go one at a time, since the link may be too slow for more."""
        done = 0
        with contextlib.suppress(Failure, RequestRefused):
            for result in self.together(attempts):
                done += 1
                yield result
        for attempt in attempts[done:]:
            yield self.persist(attempt, load=load)

    def is_open(self) -> bool:
        """After a blocked transfer, test with random bytes whether one of its size now passes.

        To rejoin before that would only cost the cohort another round.
        """
        if self._blocked:
            try:
                self.client.echo(random.randbytes(self._blocked[1]))
            except Failure as failure:
                self._say(diagnosis.of_blocked(self._blocked[0], failure, self.client))
            except RequestRefused:
                pass
            else:
                self._set_blocked(None)
                self._recover()
        return not self._blocked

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

    def _report_blocked(self, load: Load, failure: Failure) -> None:
        """Tell the coordinator, and give the transfer up once it no longer waits for it."""
        self._set_blocked(load)
        self._note(diagnosis.of_blocked(load[0], failure, self.client))
        call = self._call
        with contextlib.suppress(Failure, RequestRefused):
            self.poll()
        if self._call != call:
            raise RequestRefused("gone")

    def _set_blocked(self, load: Load | None) -> None:
        self._blocked, blocked = load, load[0] if load else None
        self.client.caller = self.client.caller.model_copy(update={"blocked": blocked})

    def _recover(self) -> None:
        if self.problem and not self._blocked:
            self.tell("Connected again.")
            self.problem = None
        if not self.problem:
            self._reminder.note("")

    def _note(self, problem: LinkError | None) -> None:
        self._greeted = False
        if problem is None:
            return
        # Waiting will not fix these, unless the same settings have worked before.
        lasts = problem.hop in ("certificate", "key") or isinstance(problem, LoginNeeded)
        if isinstance(problem, WrongLogin) or (lasts and not (self.offer or self._has_worked)):
            raise InputError(str(problem))
        self._say(problem)

    def _say(self, problem: LinkError) -> None:
        self.problem = problem
        text = f"Cannot reach the coordinator, and will keep trying: {problem}"
        may_be_gone = problem.hop == "connection" and (self.offer or self._has_worked)
        self._reminder.note(f"{text} {_IF_GONE}" if may_be_gone else text, at_once=True)

"""The call that waits for each site, and its answer. The round loop and the server meet here.

They run in different threads, so every method takes the one lock.
"""

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from secure_fl.coordinator.spool import Spool, SpooledParcel
from secure_fl.federation.transport import Answer
from secure_fl.liveness import Clock
from secure_fl.network.bodies import (
    CallNumber,
    MissingParts,
    NumberedAnswer,
    NumberedCall,
    Offer,
    PollResponse,
    RequestRefused,
)
from secure_fl.network.limits import CONNECTED_SECONDS
from secure_fl.network.live import Presence
from secure_fl.network.served import Served


@dataclass(eq=False)
class SiteCall:
    """A call to a site, from when it is posted until its whole answer has arrived."""

    site: str
    numbered: NumberedCall
    parcels: Sequence[SpooledParcel]
    task: str
    """What the site is asked to do, in words."""
    posted: float
    announced: NumberedAnswer | None = None
    upload: SpooledParcel | None = None
    answer: Answer | None = None


@dataclass
class _Mailbox:
    heard: float
    ever_heard: bool = False
    knows_finished: bool = False
    number: int = 0
    call: SiteCall | None = None


class Switchboard:
    def __init__(self, offer: Offer, sites: Sequence[str], spool: Spool, clock: Clock) -> None:
        self.offer, self.sites, self._spool, self._clock = offer, sites, spool, clock
        self._generation = secrets.randbits(52)
        self._mailboxes = {site: _Mailbox(clock()) for site in sites}
        self._finished = False
        self.served: dict[str, Served] = {}
        """What each site has answered to an offer that asks for its run."""
        self._lock = threading.RLock()
        self.news = threading.Event()
        """Set for the round loop when a site answers, or learns of the end."""
        self.arrival = threading.Event()
        """Set when a site connects."""
        self.ring: Callable[[str], object] = lambda site: None
        """Set by the server, which then answers that site's waiting poll."""

    # For the round loop.

    def post(
        self, site: str, request: str, parcels: Sequence[SpooledParcel], task: str
    ) -> SiteCall:
        """Replace the site's call. An answer to the earlier one is refused from now on."""
        with self._lock:
            mailbox = self._mailboxes[site]
            mailbox.number += 1
            numbered = NumberedCall(
                id=CallNumber(generation=self._generation, number=mailbox.number),
                request=request,
                parcels=tuple(parcel.listed for parcel in parcels),
            )
            mailbox.call = call = SiteCall(site, numbered, parcels, task, self._clock())
        self.ring(site)
        return call

    def abandon(self, site: str) -> None:
        with self._lock:
            self._mailboxes[site].call = None

    def presence(self, site: str) -> Presence:
        with self._lock:
            mailbox, now = self._mailboxes[site], self._clock()
            call, silent_for = mailbox.call, now - mailbox.heard
            connected = mailbox.ever_heard and silent_for < CONNECTED_SECONDS
            if call is None:
                return Presence(silent_for, connected, None, None)
            return Presence(silent_for, connected, call.task, now - call.posted)

    def finish(self) -> None:
        with self._lock:
            self._finished = True
        for site in self._mailboxes:
            self.ring(site)

    def all_know_finished(self) -> bool:
        with self._lock:
            return all(mailbox.knows_finished for mailbox in self._mailboxes.values())

    # For the server, on behalf of a site whose signature it has checked.

    def hear(self, site: str) -> None:
        with self._lock:
            if not self.presence(site).connected:
                self.arrival.set()
            self._mailboxes[site].heard, self._mailboxes[site].ever_heard = self._clock(), True

    def poll(self, site: str) -> PollResponse:
        with self._lock:
            mailbox = self._mailboxes[site]
            if self._finished:
                mailbox.knows_finished = True
                self.news.set()
            call = mailbox.call.numbered if mailbox.call else None
            return PollResponse(offer=self.offer, call=call, finished=self._finished)

    def download(self, site: str, name: str) -> bytes:
        """A site gets only the parts of its own current call."""
        with self._lock:
            call = self._mailboxes[site].call
            for parcel in call.parcels if call else ():
                if parcel.holds(name):
                    return parcel.read_part(name)
        raise RequestRefused("gone")

    def announce(self, site: str, answer: NumberedAnswer) -> MissingParts:
        """Take an answer if all its parts are here, and otherwise say which are not."""
        with self._lock:
            call = self._mailboxes[site].call
            if call is None or call.numbered.id != answer.id:
                raise RequestRefused("gone")
            # A site that has restarted gives another answer to the same call.
            if call.upload is None or call.announced != answer:
                call.upload = None
                call.announced, call.upload = answer, self._spool.reserve(site, answer.parcel)
            missing = MissingParts(parts=tuple(call.upload.missing))
            if not missing.parts:
                call.answer = Answer(answer.reply.encode(), call.upload)
                call.parcels, call.upload, self._mailboxes[site].call = (), None, None
                self.news.set()
            return missing

    def upload(self, site: str, name: str, part: bytes) -> None:
        """Only a part that the site has announced is stored."""
        with self._lock:
            call = self._mailboxes[site].call
            if call is None or call.upload is None or not call.upload.holds(name):
                raise RequestRefused("gone")
            call.upload.write_part(name, part)

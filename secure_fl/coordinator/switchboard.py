"""The call that waits for each site, and its answer. The round loop and the server meet here.

They run in different threads, so every method takes the one lock.
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from secure_fl.coordinator.spool import Spool, SpooledParcel
from secure_fl.federation.steps import LOADING
from secure_fl.federation.transport import Answer
from secure_fl.liveness import Clock
from secure_fl.network.bodies import (
    Caller,
    CallNumber,
    Cause,
    NumberedAnswer,
    NumberedCall,
    Offer,
    PollResponse,
    RequestRefused,
)
from secure_fl.network.limits import (
    CONNECTED_SECONDS,
    ENCLOSED_BYTES,
    HOLD_SECONDS,
    REQUEST_SECONDS,
)
from secure_fl.network.live import Presence
from secure_fl.network.parts import name_of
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
    seen: bool = False
    fetched: set[str] = field(default_factory=set)
    announced: NumberedAnswer | None = None
    upload: SpooledParcel | None = None
    answer: Answer | None = None

    def small_parts(self) -> tuple[bytes, ...]:
        """All of the call's parts, or none if they are too large to travel with it."""
        if sum(parcel.listed.size for parcel in self.parcels) > ENCLOSED_BYTES:
            return ()
        return tuple(each.read_part(name) for each in self.parcels for name in each.listed.parts)


@dataclass
class _Mailbox:
    heard: float
    moved: float
    caller: Caller = field(default_factory=Caller)
    """The `join` that serves the site."""
    starts: deque[str] = field(default_factory=lambda: deque(maxlen=16))
    """The latest that have served it, oldest first."""
    ever_heard: bool = False
    knows_finished: bool = False
    number: int = 0
    call: SiteCall | None = None


class Switchboard:
    def __init__(self, offer: Offer, sites: Sequence[str], spool: Spool, clock: Clock) -> None:
        self.offer, self.sites, self._spool, self._clock = offer, sites, spool, clock
        self._generation = secrets.randbits(52)
        self._mailboxes = {site: _Mailbox(clock(), clock()) for site in sites}
        self._finished = False
        self.served: dict[str, Served] = {}
        """What each site has answered to an offer that asks for its run."""
        self._paused: Mapping[str, Cause] = {}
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
            task, awaited_for = (call.task, now - call.posted) if call else (None, None)
            # A transfer that hangs keeps the site silent until it times out.
            blocked = mailbox.caller.blocked if silent_for < 2 * REQUEST_SECONDS else None
            return Presence(silent_for, connected, task, awaited_for, now - mailbox.moved, blocked)

    def pause(self, causes: Mapping[str, Cause]) -> None:
        """Note the sites that a paused study waits for. With none, it is not paused."""
        with self._lock:
            changed, self._paused = causes != self._paused, causes
        for site in self._mailboxes if changed else ():
            self.ring(site)

    def waits(self) -> dict[str, Cause]:
        with self._lock:
            sites = {site: self.presence(site) for site in self.sites}
            busy = [site for site, each in sites.items() if each.task]
            # A site that is opening holds up nobody while others are at work.
            awaited = self._paused or [s for s in busy if sites[s].task != LOADING] or busy
            return {site: self._cause(site, sites[site]) for site in awaited}

    def _cause(self, site: str, presence: Presence) -> Cause:
        if presence.blocked or not presence.connected:
            return presence.blocked or "away"
        return "loading" if presence.task == LOADING else self._paused.get(site, "working")

    def finish(self) -> None:
        with self._lock:
            self._finished = True
        for site in self._mailboxes:
            self.ring(site)

    def all_know_finished(self) -> bool:
        with self._lock:
            return all(
                mailbox.knows_finished
                or (site in self._paused and not self.presence(site).connected)
                for site, mailbox in self._mailboxes.items()
            )

    # For the server, on behalf of a site whose signature it has checked.

    def admit(self, site: str, caller: Caller) -> None:
        """Let only one `join` serve a site. A restart in the same home takes over at once.

        A cloned disk looks like the same home. Then the earlier `join` is heard again, and wins.
        """
        with self._lock:
            mailbox = self._mailboxes[site]
            holder, starts = mailbox.caller, mailbox.starts
            is_held = holder.start in starts and self.presence(site).silent_for < HOLD_SECONDS
            if is_held and caller.start != holder.start:
                later = list(starts)[starts.index(holder.start) :]
                if caller.home != holder.home or caller.start in later:
                    raise RequestRefused("copy")
            if caller.start not in starts:
                starts.append(caller.start)
            if caller != holder:
                self.arrival.set()
            mailbox.caller = caller

    def note_progress(self, site: str) -> None:
        with self._lock:
            self._mailboxes[site].moved = self._clock()

    def heartbeat(self, site: str) -> None:
        if not self._mailboxes[site].caller.blocked:
            self.note_progress(site)

    def hear(self, site: str) -> None:
        with self._lock:
            if not self.presence(site).connected:
                self.arrival.set()
            mailbox = self._mailboxes[site]
            mailbox.heard, mailbox.ever_heard = self._clock(), True
            # Once the site owes an answer, only its work counts.
            if not (mailbox.caller.blocked or (mailbox.call and mailbox.call.seen)):
                mailbox.moved = mailbox.heard

    def poll(self, site: str) -> PollResponse:
        with self._lock:
            mailbox = self._mailboxes[site]
            if self._finished:
                mailbox.knows_finished = True
                self.news.set()
            enclosed: tuple[bytes, ...] = ()
            # Only once: if a proxy stops that response, the next must be small enough to pass.
            if (call := mailbox.call) and not (call.seen or mailbox.caller.blocked):
                call.seen, enclosed = True, call.small_parts()
            return PollResponse(
                enclosed=enclosed,
                offer=self.offer,
                call=call.numbered if call else None,
                finished=self._finished,
                waits=dict(self._paused) if self._finished else self.waits(),
                paused=bool(self._paused),
            )

    def download(self, site: str, name: str) -> bytes:
        """A site gets only the parts of its own current call."""
        with self._lock:
            call = self._mailboxes[site].call
            for parcel in call.parcels if call else ():
                if call and parcel.holds(name):
                    if name not in call.fetched:
                        call.fetched.add(name)
                        self.note_progress(site)
                    return parcel.read_part(name)
        raise RequestRefused("gone")

    def announce(
        self, site: str, answer: NumberedAnswer, enclosed: Sequence[bytes] = ()
    ) -> tuple[str, ...]:
        """Take an answer if all its parts are here, and otherwise say which are not."""
        with self._lock:
            call = self._mailboxes[site].call
            if call is None or call.numbered.id != answer.id:
                raise RequestRefused("gone")
            # A site that has restarted gives another answer to the same call.
            if call.upload is None or call.announced != answer:
                call.upload = None
                call.announced, call.upload = answer, self._spool.reserve(site, answer.parcel)
                self.note_progress(site)
            for part in enclosed:
                self.upload(site, name_of(part), part)
            if not (missing := tuple(call.upload.missing)):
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
            is_new = name in call.upload.missing
            call.upload.write_part(name, part)
            if is_new:
                self.note_progress(site)

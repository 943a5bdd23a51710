"""A site's calls over HTTPS: fetch one, have the gate act on it once, and deliver the answer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from pydantic import ValidationError

from secure_fl.federation import steps
from secure_fl.federation.messages import Reply, SiteReply, encode_reply
from secure_fl.federation.steps import Parcel
from secure_fl.gate.client import Client, Failure
from secure_fl.gate.intake import Intake
from secure_fl.network import limits
from secure_fl.network.bodies import (
    Blocked,
    NumberedAnswer,
    NumberedCall,
    PartList,
    PollResponse,
    RequestRefused,
)
from secure_fl.network.limits import Timing
from secure_fl.network.parts import assemble, cut, list_parts, name_of, part_size

_T = TypeVar("_T")
Act = Callable[[steps.OpenSite | steps.SiteStep, bytes, Sequence[Parcel]], tuple[bytes, Parcel]]
"""Has the gate take a step, given as it was read and as it was sent."""
Load = tuple[Blocked, int]
"""The direction of a transfer, and the size of its largest body."""


class Link(Protocol):
    """A connection that dials again after any failure."""

    client: Client

    def persist(self, attempt: Callable[[], _T], patience: float = ..., load: Load = ...) -> _T: ...

    def persist_all(self, attempts: Sequence[Callable[[], _T]], load: Load) -> Iterator[_T]: ...

    def together(self, attempts: Iterable[Callable[[], _T]]) -> Iterator[_T]: ...


@dataclass
class _Kept:
    """The last answer. It is sent again for as long as the coordinator asks for it."""

    answer: NumberedAnswer
    parcel: Parcel
    tries: int = 0


class Courier:
    def __init__(
        self, link: Link, intake: Intake, act: Act, tell: Callable[[str], None], timing: Timing
    ) -> None:
        self._link, self._intake, self._act = link, intake, act
        self._tell, self._timing = tell, timing
        self._kept: _Kept | None = None

    def perform(self, call: NumberedCall, enclosed: Sequence[bytes]) -> bool:
        """Act on the call if it is new, and return whether it was."""
        last = self._kept.answer.id if self._kept else None
        if last and last.generation == call.id.generation and last.number >= call.id.number:
            return False
        self._kept = None
        while not self._intake.may_take_call():
            self._timing.sleep(1 / limits.CALLS_A_SECOND)
        raw, parcel = self._answer(call, enclosed)
        self._intake.note(SiteReply.model_validate_json(raw))
        answer = NumberedAnswer(id=call.id, reply=raw.decode(), parcel=list_parts(parcel))
        self._kept = _Kept(answer, parcel)
        return True

    def deliver(self, call: NumberedCall, patience: float, then_poll: bool) -> PollResponse | None:
        """With `then_poll`, the acknowledgement brings the next call, and is returned."""
        if (kept := self._kept) and kept.answer.id == call.id:
            size = min(max(kept.answer.parcel.size, len(kept.answer.reply)), limits.PART_BYTES)
            attempt = partial(self._try_delivery, kept, then_poll)
            with contextlib.suppress(RequestRefused):  # The call is gone, and another will follow.
                return self._link.persist(attempt, patience, ("upload", size))
        return None

    def _answer(self, call: NumberedCall, enclosed: Sequence[bytes]) -> tuple[bytes, Parcel]:
        try:
            step = steps.SITE_REQUESTS.validate_json(call.request)
        except ValidationError:
            return self._decline("a request that is not a step of the study")
        if not (self._intake.is_open or isinstance(step, steps.OpenSite)):
            return encode_reply(Reply(code="not_open")), ()
        if not self._intake.fits(call.parcels):
            return self._decline("more data than this study's sums can hold")
        parcels = self._download(call.parcels, enclosed)
        return self._act(step, call.request.encode(), parcels)

    def _decline(self, what: str) -> tuple[bytes, Parcel]:
        self._tell(f"The coordinator sent {what}, which was refused.")
        return encode_reply(Reply(code="protocol")), ()

    def _download(self, lists: Sequence[PartList], enclosed: Sequence[bytes]) -> list[Parcel]:
        wanted = [(name, part_size(each, i)) for each in lists for i, name in enumerate(each.parts)]
        parts = iter(enclosed)
        if wanted != [(name_of(part), len(part)) for part in enclosed]:
            attempts = [partial(self._link.client.download, *each) for each in wanted]
            largest = max((size for _, size in wanted), default=0)
            parts = self._link.persist_all(attempts, ("download", largest))
        return [assemble(listed, parts) for listed in lists]

    def _try_delivery(self, kept: _Kept, then_poll: bool) -> PollResponse | None:
        """Each try sends only the missing parts."""
        client, answer, first = self._link.client, kept.answer, not kept.tries
        kept.tries, then_poll = kept.tries + 1, then_poll and first
        small = first and len(answer.reply) + answer.parcel.size <= limits.ENCLOSED_BYTES
        response = client.announce(answer, tuple(cut(kept.parcel) if small else ()), then_poll)
        if missing := set(response.missing):
            named = zip(answer.parcel.parts, cut(kept.parcel), strict=True)
            list(self._link.together(partial(client.upload, *e) for e in named if e[0] in missing))
            if (response := client.announce(answer, (), then_poll)).missing:
                raise Failure("altered")
        return response if then_poll else None

"""A site's calls over HTTPS: fetch one, have the gate act on it once, and deliver the answer."""

import contextlib
from collections.abc import Callable, Sequence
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
from secure_fl.network.bodies import Blocked, NumberedAnswer, NumberedCall, PartList, RequestRefused
from secure_fl.network.limits import Timing
from secure_fl.network.parts import assemble, cut, list_parts, part_size

_T = TypeVar("_T")
Act = Callable[[steps.OpenSite | steps.SiteStep, bytes, Sequence[Parcel]], tuple[bytes, Parcel]]
"""Has the gate take a step, given as it was read and as it was sent."""
Load = tuple[Blocked, int]
"""The direction of a transfer, and the size of its largest body."""


class Link(Protocol):
    """A connection that dials again after any failure."""

    client: Client

    def persist(self, attempt: Callable[[], _T], patience: float = ..., load: Load = ...) -> _T: ...


@dataclass(frozen=True)
class _Kept:
    """The last answer. It is sent again for as long as the coordinator asks for it."""

    answer: NumberedAnswer
    parcel: Parcel


class Courier:
    def __init__(
        self, link: Link, intake: Intake, act: Act, tell: Callable[[str], None], timing: Timing
    ) -> None:
        self._link, self._intake, self._act = link, intake, act
        self._tell, self._timing = tell, timing
        self._kept: _Kept | None = None

    def perform(self, call: NumberedCall) -> bool:
        """Act on the call if it is new, and return whether it was."""
        last = self._kept.answer.id if self._kept else None
        if last and last.generation == call.id.generation and last.number >= call.id.number:
            return False
        self._kept = None
        while not self._intake.may_take_call():
            self._timing.sleep(1 / limits.CALLS_A_SECOND)
        raw, parcel = self._answer(call)
        self._intake.note(SiteReply.model_validate_json(raw))
        answer = NumberedAnswer(id=call.id, reply=raw.decode(), parcel=list_parts(parcel))
        self._kept = _Kept(answer, parcel)
        return True

    def deliver(self, call: NumberedCall, patience: float) -> None:
        if (kept := self._kept) and kept.answer.id == call.id:
            size = min(max(kept.answer.parcel.size, len(kept.answer.reply)), limits.PART_BYTES)
            with contextlib.suppress(RequestRefused):  # The call is gone, and another will follow.
                self._link.persist(partial(self._try_delivery, kept), patience, ("upload", size))

    def _answer(self, call: NumberedCall) -> tuple[bytes, Parcel]:
        try:
            step = steps.SITE_REQUESTS.validate_json(call.request)
        except ValidationError:
            return self._decline("a request that is not a step of the study")
        if not (self._intake.is_open or isinstance(step, steps.OpenSite)):
            return encode_reply(Reply(code="not_open")), ()
        if not self._intake.fits(call.parcels):
            return self._decline("more data than this study's sums can hold")
        parcels = [self._download(listed) for listed in call.parcels]
        return self._act(step, call.request.encode(), parcels)

    def _decline(self, what: str) -> tuple[bytes, Parcel]:
        self._tell(f"The coordinator sent {what}, which was refused.")
        return encode_reply(Reply(code="protocol")), ()

    def _download(self, listed: PartList) -> Parcel:
        link, size = self._link, min(listed.size, limits.PART_BYTES)
        parts = (
            link.persist(
                partial(link.client.download, name, part_size(listed, index)),
                load=("download", size),
            )
            for index, name in enumerate(listed.parts)
        )
        return assemble(listed, parts)

    def _try_delivery(self, kept: _Kept) -> None:
        """Each try asks which parts are missing, and sends only those."""
        client = self._link.client
        if missing := set(client.announce(kept.answer).parts):
            for name, part in zip(kept.answer.parcel.parts, cut(kept.parcel), strict=True):
                if name in missing:
                    client.upload(name, part)
            if client.announce(kept.answer).parts:
                raise Failure("altered")

"""The `Transport` of `coordinate`: sites over HTTPS, and the aggregator on this machine."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from secure_fl.coordinator.spool import Spool, SpooledParcel
from secure_fl.coordinator.switchboard import SiteCall, Switchboard
from secure_fl.federation.aggregator_steps import AGGREGATOR_REQUESTS, StartTurn
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.messages import Reply, encode_reply
from secure_fl.federation.steps import SITE_REQUESTS, OpenSite, SiteStep, describe_step
from secure_fl.federation.transport import AGGREGATOR, Answer, CallId, Handle
from secure_fl.liveness import Clock
from secure_fl.protocol.position import START
from secure_fl.protocol.sums import STEP_SLOTS

_TICK_SECONDS = 0.5


@dataclass(eq=False)
class _AggregatorCall:
    request: bytes
    parcels: Sequence[SpooledParcel]
    answer: Answer | None = None


class HttpTransport:
    """A call to a site ends with its answer, or once it has made no progress for `silence`."""

    def __init__(
        self, board: Switchboard, spool: Spool, aggregator: Hosting, silence: float, clock: Clock
    ) -> None:
        self._board, self._spool, self._aggregator = board, spool, aggregator
        self._silence, self._clock = silence, clock
        self._turn = START

    def worker(self, party: str) -> Hashable:
        return party

    def send(self, party: str, request: bytes, parcels: Sequence[Handle]) -> CallId:
        spooled = [cast(SpooledParcel, parcel) for parcel in parcels]
        if party == AGGREGATOR:
            if isinstance(order := AGGREGATOR_REQUESTS.validate_json(request), StartTurn):
                self._turn = order.turn
            return _AggregatorCall(request, spooled)
        step = SITE_REQUESTS.validate_json(request)
        if isinstance(step, OpenSite):
            # The site uses its own copy of the study, so no proxy needs to see more than a plan.
            plan = step.config.get("planning", {}).get("plan")
            told = {"planning": {"plan": plan}} if plan else {}
            request = step.model_copy(update={"config": told}).model_dump_json().encode()
        return self._board.post(party, request.decode(), spooled, self._task(step))

    def wait(self, calls: Sequence[CallId], seconds: float) -> CallId | None:
        """With no calls, this returns early when a site connects."""
        end, signal = self._clock() + seconds, self._board.news if calls else self._board.arrival
        while not (ended := self._first_ended(calls)) and (left := end - self._clock()) > 0:
            if signal.wait(min(left, _TICK_SECONDS)):
                signal.clear()
                if not calls:
                    break
        return ended

    def quiet_for(self, call: CallId) -> float:
        """A site's gate watches the progress of its job, and says if there is none."""
        return math.inf

    def answer(self, call: CallId) -> Answer | None:
        return cast(SiteCall | _AggregatorCall, call).answer

    def restart(self, party: str) -> None:
        """The next call opens the party afresh, which closes it wherever it is still open."""
        if party != AGGREGATOR:
            self._board.abandon(party)

    def close(self) -> None:
        self._aggregator.close()
        self._spool.close()

    def _task(self, step: OpenSite | SiteStep) -> str:
        """No step names its round, so this takes the one that the aggregator is adding."""
        if not (step.step == "contribute" or (step.step == "merge" and step.cohorts)):
            return describe_step(step)
        if self._turn.slot and self._turn.slot not in STEP_SLOTS:
            return "voting" if self._turn.round else "summing its survey"
        return f"{describe_step(step)} round {self._turn.belongs_to}"

    def _first_ended(self, calls: Sequence[CallId]) -> CallId | None:
        for call in calls:
            if isinstance(call, _AggregatorCall):
                # Here and not in a thread, so that the next upload waits on disk.
                reply, parcel = self._aggregator.call(AGGREGATOR, call.request, call.parcels)
                call.answer, call.parcels = Answer(reply, self._spool.store(parcel)), ()
                return call
        for call in cast(Sequence[SiteCall], calls):
            presence = self._board.presence(call.site)
            if not call.answer and presence.stuck_for >= self._silence:
                self._board.abandon(call.site)
                lost = Reply(code="blocked" if presence.connected or presence.blocked else "away")
                call.answer = call.answer or Answer(encode_reply(lost), None)
            if call.answer:
                return call
        return None

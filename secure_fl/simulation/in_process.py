"""The engine that runs every party in the driver's own process, one call at a time."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from secure_fl.federation.host import Host
from secure_fl.federation.steps import Parcel
from secure_fl.federation.transport import Answer, CallId, Handle
from secure_fl.liveness import Clock, progress_count


@dataclass(eq=False)
class _QueuedCall:
    party: str
    request: bytes
    parcels: Sequence[Handle]
    answer: Answer | None = None
    progressed: bool = False


class InProcess:
    """It cannot interrupt a party, so a call is late only if it has ended with no progress."""

    def __init__(self, host: Host, clock: Clock = time.monotonic) -> None:
        self._host, self._clock = host, clock

    def worker(self, party: str) -> Hashable:
        return None

    def send(self, party: str, request: bytes, parcels: Sequence[Handle]) -> CallId:
        return _QueuedCall(party, request, parcels)

    def wait(self, calls: Sequence[CallId], seconds: float) -> CallId | None:
        (call,) = cast(Sequence[_QueuedCall], calls)
        began = self._clock()
        if call.answer is None:
            parcels, before = cast(Sequence[Parcel], call.parcels), progress_count()
            call.answer = Answer(*self._host.call(call.party, call.request, parcels))
            call.progressed = progress_count() != before
        return call if self._clock() - began <= seconds else None

    def quiet_for(self, call: CallId) -> float:
        return 0.0 if cast(_QueuedCall, call).progressed else math.inf

    def answer(self, call: CallId) -> Answer | None:
        return cast(_QueuedCall, call).answer

    def restart(self, party: str) -> None:
        self._host.drop(party)

    def close(self) -> None:
        self._host.close()

"""The border of a party. All that enters or leaves passes here, and is journalled."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from secure_fl.errors import SecureFLError
from secure_fl.federation.aggregator_steps import (
    AGGREGATOR_REQUESTS,
    AggregatorReply,
    Delivery,
    OpenAggregator,
)
from secure_fl.federation.codes import JobFailed, Refusal
from secure_fl.federation.events import Failed, Received, Sent, Shared
from secure_fl.federation.failures import code_of
from secure_fl.federation.meanings import MEANINGS
from secure_fl.federation.messages import Metrics, Reply, SiteReply, encode_reply
from secure_fl.federation.problem import note_failure
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.steps import SITE_REQUESTS, OpenSite, Parcel
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.protocol.errors import MismatchError
from secure_fl.protocol.roster import SITE_NAME
from secure_fl.protocol.wire import describe


class Party(Protocol):
    """An open site or aggregator. It is given only the steps of its own role."""

    @property
    def journal(self) -> Recorder: ...

    def opened(self) -> Reply: ...

    def handle(self, step: Any, parcels: Sequence[Parcel]) -> tuple[Reply, Parcel]: ...

    def close(self) -> None: ...


class SiteOpener(Protocol):
    """Knows where sites keep their files, and how to open one. A request decides neither."""

    def home(self, name: str) -> Path:
        """The site's long-lived folder, which holds its log."""

    def open(self, name: str, request: OpenSite) -> Party: ...


class Host:
    """Keeps the parties of one worker. It refuses a role for which it was given no opener."""

    def __init__(
        self,
        sites: SiteOpener | None = None,
        aggregator: Callable[[OpenAggregator], Party] | None = None,
    ) -> None:
        self._sites, self._aggregator = sites, aggregator
        self._parties: dict[str, Party] = {}

    def call(self, party: str, request: bytes, parcels: Sequence[Parcel]) -> tuple[bytes, Parcel]:
        """Let `party` act. A failure closes it, and only a fixed code says why."""
        if party != AGGREGATOR and not SITE_NAME.fullmatch(party):
            # The name becomes a folder, so nothing may be done with it, not even logging.
            return encode_reply(Reply(code="protocol")), ()
        try:
            return self._call(party, request, parcels)
        except Exception as error:
            return self.fail(party, error), ()

    def party(self, name: str) -> Party | None:
        return self._parties.get(name)

    def drop(self, party: str) -> None:
        if closing := self._parties.pop(party, None):
            closing.close()

    def close(self) -> None:
        for party in list(self._parties):
            self.drop(party)

    def _call(self, name: str, raw: bytes, parcels: Sequence[Parcel]) -> tuple[bytes, Parcel]:
        request = (AGGREGATOR_REQUESTS if name == AGGREGATOR else SITE_REQUESTS).validate_json(raw)
        if opening := isinstance(request, OpenSite | OpenAggregator):
            self.open(name, request)
        if (party := self._parties.get(name)) is None:
            return encode_reply(Reply(code="not_open")), ()
        journal = party.journal
        journal.record(Received(type="request", **_size_and_hash(raw), step=request.step))
        for message in (message for parcel in parcels for message in parcel):
            journal.record(Received(**_described(message)))
        reply, parcel = (party.opened(), ()) if opening else party.handle(request, parcels)
        to = request.to if isinstance(request, Delivery) else (AGGREGATOR,)
        for message in parcel:
            journal.record(Sent(**_described(message), to=to))
        return _depart(journal, reply), parcel

    def open(self, name: str, request: object) -> Party:
        self.drop(name)
        if isinstance(request, OpenAggregator) and self._aggregator:
            self._parties[name] = self._aggregator(request)
        elif isinstance(request, OpenSite) and self._sites:
            self._parties[name] = self._sites.open(name, request)
        else:
            raise Refusal("protocol")
        return self._parties[name]

    def fail(self, name: str, error: Exception) -> bytes:
        """Close the party, and return its reply."""
        if isinstance(error, Refusal) and not str(error):
            error.args = (MEANINGS[error.code].text,)
        if self._sites and name != AGGREGATOR and not isinstance(error, JobFailed):
            note_failure(self._sites.home(name), error)
        code = code_of(error)
        about = error.site if isinstance(error, MismatchError) else None
        reply = Reply(code=code, about=about)
        if name == AGGREGATOR:
            detail = str(error) if isinstance(error, SecureFLError) else repr(error)
            reply = AggregatorReply(code=code, about=about, detail=detail)
        raw = encode_reply(reply)
        if party := self._parties.get(name):
            # The journal itself may be what failed.
            with contextlib.suppress(Exception):
                party.journal.record(Failed(code=code))
                _depart(party.journal, reply)
        with contextlib.suppress(Exception):
            self.drop(name)
        return raw


def _depart(journal: Recorder, reply: Reply) -> bytes:
    """Encode the reply, once it and all that goes with it are on disk in the journal."""
    if isinstance(reply, SiteReply):
        if reply.metrics:
            journal.record(_shared(reply.metrics))
        sent, received = journal.traffic["sent"], journal.traffic["received"]
        reply = reply.model_copy(update={"bytes_sent": sent, "bytes_received": received})
    raw = encode_reply(reply)
    journal.record(Sent(type="reply", **_size_and_hash(raw), code=reply.code))
    journal.sync()
    return raw


def _shared(metrics: Metrics) -> Shared:
    figures = metrics.model_dump(exclude_defaults=True, exclude={"test", "test_global"})
    return Shared.model_validate(figures | ({"test": metrics.scores()} if metrics.scores() else {}))


def _size_and_hash(raw: bytes) -> dict[str, Any]:
    return {"size": len(raw), "sha256": hashlib.sha256(raw).hexdigest()}


def _described(message: bytes) -> dict[str, Any]:
    fields = vars(describe(message)).copy()
    return {"type": fields.pop("kind"), **fields}

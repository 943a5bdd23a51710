"""The border of a party. All that enters or leaves passes here, and is journalled."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from secure_fl.errors import DataError, InputError, SecureFLError
from secure_fl.federation.codes import Code, Refusal, is_disk_full
from secure_fl.federation.messages import (
    REQUESTS,
    AggregatorReply,
    Ask,
    OpenAggregator,
    OpenSite,
    Reply,
    Request,
    SiteReply,
    encode_reply,
)
from secure_fl.federation.site_log import diverted, diverted_descriptors, note_failure
from secure_fl.federation.transport import AGGREGATOR, Parcel
from secure_fl.files.records import StorageError
from secure_fl.protocol.errors import MismatchError, PeerError
from secure_fl.protocol.wire import describe
from secure_fl.storage.home import site_home
from secure_fl.storage.journal import Journal
from secure_fl.storage.lock import FolderInUse
from secure_fl.storage.run_state import AGGREGATOR_FOLDER, SITES

if TYPE_CHECKING:
    from secure_fl.data.samples import SiteData
    from secure_fl.site.trainee import Learners

_CODES: tuple[tuple[type[Exception], Code], ...] = (
    (MismatchError, "mismatch"),
    (PeerError, "protocol"),
    (StorageError, "damaged"),
    (FolderInUse, "in_use"),
    (DataError, "data"),
    (InputError, "config"),
    (MemoryError, "memory"),
)


class Party(Protocol):
    journal: Journal

    def opened(self) -> Reply: ...

    def handle(self, ask: Ask, parcels: Sequence[Parcel]) -> tuple[Reply, Parcel]: ...

    def close(self) -> None: ...


class Host:
    """Keeps the parties of one worker. Where they store things is set here, never by a request.

    For benchmarks and tests, `learners` stands in for the class `Learner`, and `data` for reading
    the sites' files. `own_process` says that it does not share the driver's.
    """

    def __init__(
        self,
        out: Path,
        simulated: bool,
        learners: "Learners | None" = None,
        data: "Mapping[str, SiteData] | None" = None,
        own_process: bool = False,
    ) -> None:
        self._out, self._simulated, self._own_process = out, simulated, own_process
        self._learners, self._data = learners, data or {}
        self._parties: dict[str, Party] = {}

    def call(self, party: str, request: bytes, parcels: Sequence[Parcel]) -> tuple[bytes, Parcel]:
        """Let `party` act. A failure closes it, and only a fixed code says why."""
        with contextlib.ExitStack() as stack:
            if party != AGGREGATOR:
                stack.enter_context(diverted(self._home(party)))
                if self._own_process:
                    stack.enter_context(diverted_descriptors(self._home(party)))
            try:
                return self._call(party, request, parcels)
            except Exception as error:
                return self._fail(party, error), ()

    def drop(self, party: str) -> None:
        if closing := self._parties.pop(party, None):
            closing.close()

    def close(self) -> None:
        for party in list(self._parties):
            self.drop(party)

    def _call(self, name: str, raw: bytes, parcels: Sequence[Parcel]) -> tuple[bytes, Parcel]:
        request = REQUESTS.validate_json(raw)
        if not isinstance(request, Ask):
            self.drop(name)
            self._parties[name] = self._open(name, request)
        if (party := self._parties.get(name)) is None:
            return encode_reply(Reply(code="not_open")), ()
        journal = party.journal
        _record_control(journal, "received", "request", raw, step=request.step)
        for parcel in parcels:
            _record_messages(journal, "received", parcel)
        if isinstance(request, Ask):
            reply, parcel = party.handle(request, parcels)
            # What a site's journal says must not be the driver's to choose.
            to = request.to if name == AGGREGATOR else (AGGREGATOR,)
            _record_messages(journal, "sent", parcel, to=to)
        else:
            reply, parcel = party.opened(), ()
        return _depart(journal, reply), parcel

    def _open(self, name: str, request: Request) -> Party:
        # Imported here, so that the aggregator's worker loads neither torch nor decryption.
        if isinstance(request, OpenAggregator) and name == AGGREGATOR:
            from secure_fl.coordinator.aggregator import AggregatorParty

            return AggregatorParty(request, self._out / AGGREGATOR_FOLDER)
        if isinstance(request, OpenSite) and name != AGGREGATOR:
            from secure_fl.site.party import Site
            from secure_fl.site.trainee import StandIns

            stand_ins = StandIns(self._learners, self._data.get(name))
            return Site(name, request, self._home(name), self._simulated, stand_ins)
        raise Refusal("protocol")

    def _home(self, site: str) -> Path:
        return self._out / SITES / site if self._simulated else site_home(site)

    def _fail(self, name: str, error: Exception) -> bytes:
        code = _code(error)
        about = error.site if isinstance(error, MismatchError) else None
        reply = Reply(code=code, about=about)
        if name == AGGREGATOR:
            detail = str(error) if isinstance(error, SecureFLError) else repr(error)
            reply = AggregatorReply(code=code, about=about, detail=detail)
        else:
            note_failure(self._home(name), error)
        raw = encode_reply(reply)
        if party := self._parties.get(name):
            # The journal itself may be what failed.
            with contextlib.suppress(Exception):
                party.journal.record("failed", code=code)
                _depart(party.journal, reply)
        with contextlib.suppress(Exception):
            self.drop(name)
        return raw


def _code(error: Exception) -> Code:
    if is_disk_full(error):
        return "disk_full"
    if isinstance(error, Refusal):
        return error.code
    return next((code for kind, code in _CODES if isinstance(error, kind)), "failed")


def _depart(journal: Journal, reply: Reply) -> bytes:
    """Nothing leaves that is not on disk in the journal."""
    if isinstance(reply, SiteReply):
        if reply.metrics:
            journal.record("metrics_shared", **reply.metrics.model_dump(exclude_defaults=True))
        sent, received = journal.traffic["sent"], journal.traffic["received"]
        reply = reply.model_copy(update={"bytes_sent": sent, "bytes_received": received})
    raw = encode_reply(reply)
    _record_control(journal, "sent", "reply", raw, code=reply.code)
    journal.sync()
    return raw


def _record_control(journal: Journal, event: str, kind: str, raw: bytes, **fields: str) -> None:
    sha256 = hashlib.sha256(raw).hexdigest()
    journal.record(event, type=kind, size=len(raw), sha256=sha256, **fields)


def _record_messages(journal: Journal, event: str, parcel: Parcel, **fields: object) -> None:
    for message in map(describe, parcel):
        journal.record(
            event,
            type=message.kind,
            size=message.size,
            sha256=message.sha256,
            sender=message.sender,
            epoch=message.epoch,
            round=message.round,
            cohort=message.cohort,
            **fields,
        )

"""A site's loop under `join`: fetch a call, have the site act on it once, deliver the answer."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError

from secure_fl.errors import InputError, RunError
from secure_fl.federation import steps
from secure_fl.federation.codes import MEANINGS, Code
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.messages import Reply, SiteReply, encode_reply
from secure_fl.federation.progress import Listener, Notice
from secure_fl.federation.site_log import LOG, PROBLEM
from secure_fl.federation.transport import Parcel
from secure_fl.gate.diagnosis import LinkError, altered
from secure_fl.gate.enrolment import Enrolment
from secure_fl.gate.intake import Intake
from secure_fl.gate.link import Link, Timing, Unreachable
from secure_fl.gate.stall import Stall
from secure_fl.network import limits
from secure_fl.network.bodies import NumberedAnswer, NumberedCall, PartList, RequestRefused
from secure_fl.network.live import SiteLive, repeating
from secure_fl.network.parts import assemble, cut, list_parts, part_size
from secure_fl.network.words import describe_step

_IDLE = "waiting for the coordinator"
_AFTER_EXPORT_SECONDS = 600.0
_LAST_ANSWER_SECONDS = 24 * 3600.0
"""Far longer, since a coordinator that has not heard of the export cannot end the study."""
_UNWRITTEN: frozenset[Code] = frozenset({"died", "late", "memory"})
"""The site may have had no chance to write down what happened."""
_CRASHES: frozenset[Code] = _UNWRITTEN | {"failed"}
_MOST_CRASHES = 3
_LOGGED = (steps.OpenSite, steps.SayHello, steps.Train, steps.MergeSums, steps.Finish)


@dataclass(frozen=True)
class _Kept:
    """The last answer. It is sent again for as long as the coordinator asks for it."""

    answer: NumberedAnswer
    parcel: Parcel
    code: Code


class Courier:
    def __init__(
        self, enrolment: Enrolment, link: Link, host: Hosting, listener: Listener, timing: Timing
    ) -> None:
        self._enrolment, self._link, self._host = enrolment, link, host
        self._listener, self._timing = listener, timing
        self._intake = Intake(enrolment.config, timing.clock)
        self._activity, self._since = _IDLE, time.time()
        self._kept: _Kept | None = None
        self._crashes = 0
        self._heartbeat_problem: LinkError | None = None
        joined = enrolment.current()
        self._exported = joined is not None and joined.stage != "joined"

    def snapshot(self) -> SiteLive:
        problem = self._link.problem or self._heartbeat_problem
        return SiteLive(
            url=self._link.client.destination.url,
            activity=self._activity,
            since=self._since,
            problem=str(problem) if problem else None,
        )

    def serve(self) -> None:
        """Return once the site has its model, and the coordinator has finished or is gone."""
        try:
            while not self._turn():
                pass
        except Unreachable:
            self._listener(Notice("The coordinator is gone. Run `join` again if it needs more."))
            return
        if not self._exported:
            raise RunError(
                "the coordinator has ended the run without asking this site for its model. Ask "
                "its operator why; the site's checkpoints are kept."
            )
        self._enrolment.record(self._link.client.run, "finished")

    def _turn(self) -> bool:
        """Poll once, and answer what comes. Returns whether the run has finished."""
        link, began = self._link, self._timing.clock()
        with contextlib.suppress(RequestRefused):  # The call is gone, and another will follow.
            polled = link.persist(link.client.poll, self._patience)
            link.accept(polled.offer)
            self._heartbeat_problem = None
            if polled.finished:
                return True
            if polled.call and self._answer(polled.call):
                return False
        # However quickly the coordinator answers, an idle site stays idle.
        self._timing.sleep(max(0.0, began + 0.5 - self._timing.clock()))
        return False

    @property
    def _patience(self) -> float:
        return _AFTER_EXPORT_SECONDS if self._exported else float("inf")

    def _answer(self, call: NumberedCall) -> bool:
        """Act on a new call, and deliver its answer. Returns whether the call was new."""
        last = self._kept.answer.id if self._kept else None
        is_new = (
            last is None or last.generation != call.id.generation or last.number < call.id.number
        )
        try:
            if is_new:
                self._kept = None
                self._kept = self._perform(call)
            if self._kept and self._kept.answer.id == call.id:
                with contextlib.suppress(RequestRefused):
                    self._deliver(self._kept)
                self._stop_if_stuck(self._kept.code)
        finally:
            self._activity, self._since = _IDLE, time.time()
        return is_new

    def _perform(self, call: NumberedCall) -> _Kept:
        while not self._intake.may_take_call():
            self._timing.sleep(1 / limits.CALLS_A_SECOND)
        raw, parcel = self._act(call)
        reply = SiteReply.model_validate_json(raw)
        self._intake.note(reply)
        answer = NumberedAnswer(id=call.id, reply=raw.decode(), parcel=list_parts(parcel))
        return _Kept(answer, parcel, reply.code)

    def _act(self, call: NumberedCall) -> tuple[bytes, Parcel]:
        try:
            step = steps.SITE_REQUESTS.validate_json(call.request)
        except ValidationError:
            return self._decline("a request that is not a step of the study")
        if not (self._intake.is_open or isinstance(step, steps.OpenSite)):
            return encode_reply(Reply(code="not_open")), ()
        if not self._intake.fits(call.parcels):
            return self._decline("more data than this study's sums can hold")
        self._activity, self._since = describe_step(step), time.time()
        if isinstance(step, _LOGGED):
            self._listener(Notice(f"{self._enrolment.site} is {self._activity}."))
        parcels = [self._download(listed) for listed in call.parcels]
        site = self._enrolment.site
        is_charged = isinstance(step, steps.Train) and self._enrolment.config.dp_at(site)
        with (
            self._heartbeats(),
            self._finishing_first() if is_charged else contextlib.nullcontext(),
        ):
            raw, parcel = self._host.call(site, call.request.encode(), parcels)
        self._note_outcome(step, SiteReply.model_validate_json(raw).code)
        return raw, parcel

    def _decline(self, what: str) -> tuple[bytes, Parcel]:
        self._listener(Notice(f"The coordinator sent {what}, which was refused."))
        return encode_reply(Reply(code="protocol")), ()

    def _note_outcome(self, step: steps.Request, code: Code) -> None:
        if code not in ("ok", "not_open"):
            self._crashes += code in _CRASHES
            self._listener(Notice(self._explain(code)))
        elif code == "ok" and isinstance(step, steps.MergeSums):
            self._crashes = 0
        elif code == "ok" and isinstance(step, steps.Finish):
            self._exported = True
            self._enrolment.record(self._link.client.run, "exported")
            self._listener(Notice("The model is exported. Waiting for the other sites to finish."))

    def _stop_if_stuck(self, code: Code) -> None:
        """Once the coordinator has the code, end for whatever only the operator can fix."""
        if code in ("ok", "mismatch"):  # A mismatch may be another site's.
            return
        error = MEANINGS[code].error
        is_lasting = issubclass(error, InputError) or code in ("damaged", "ledger", "disk_full")
        if is_lasting or self._crashes >= _MOST_CRASHES:
            raise error(self._explain(code))

    def _explain(self, code: Code) -> str:
        config, site, home = self._enrolment.config, self._enrolment.site, self._enrolment.home
        device = config.resources_at(site).wanted_device
        text = f"{site} {MEANINGS[code].text.format(device=device)}"
        with contextlib.suppress(OSError):
            # This file never names a patient. Ray keeps a job's output where others can read it.
            detail = (home / PROBLEM).read_text("utf-8")
            if code not in _UNWRITTEN and detail not in text:
                text = f"{site}: {detail.rstrip('.')}."
        return f"{text} See {home / LOG}."

    def _download(self, listed: PartList) -> Parcel:
        link = self._link
        parts = (
            link.persist(partial(link.client.download, name, part_size(listed, index)))
            for index, name in enumerate(listed.parts)
        )
        return assemble(listed, parts)

    def _deliver(self, kept: _Kept) -> None:
        patience = _LAST_ANSWER_SECONDS if self._exported else float("inf")
        self._link.persist(partial(self._try_delivery, kept), patience)
        self._heartbeat_problem = None

    def _try_delivery(self, kept: _Kept) -> None:
        """Each try asks which parts are missing, and sends only those."""
        client = self._link.client
        if missing := set(client.announce(kept.answer).parts):
            for name, part in zip(kept.answer.parcel.parts, cut(kept.parcel), strict=True):
                if name in missing:
                    client.upload(name, part)
            if client.announce(kept.answer).parts:
                raise altered()

    @contextlib.contextmanager
    def _heartbeats(self) -> Iterator[None]:
        stall = Stall(self._enrolment, self._listener, self._timing.clock)

        def beat() -> None:
            if stall.check():
                return
            problem = None
            with contextlib.closing(self._link.client.twin()) as client:
                try:
                    with contextlib.suppress(RequestRefused):
                        client.heartbeat()
                except LinkError as error:
                    problem = error
            self._heartbeat_problem = problem

        with repeating(beat, self._timing.heartbeat_seconds):
            yield

    @contextlib.contextmanager
    def _finishing_first(self) -> Iterator[None]:
        """Hold back the first SIGTERM, because stopping would waste a round's privacy budget."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        held, previous = False, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

        def hold(number: int, frame: object) -> None:
            nonlocal held
            held = True
            signal.signal(signal.SIGTERM, previous)
            self._listener(Notice("Stopping once this round is stored, as its budget is spent."))

        signal.signal(signal.SIGTERM, hold)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
        if held:
            signal.raise_signal(signal.SIGTERM)

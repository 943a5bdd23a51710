"""A site's life under `join`: when it waits, when it gives up, and what its operator is told."""

import contextlib
import math
from collections.abc import Sequence
from typing import cast

from secure_fl.errors import ConfigError, InputError, RunError
from secure_fl.federation import steps
from secure_fl.federation.codes import Code
from secure_fl.federation.host import Host
from secure_fl.federation.meanings import GPU_UNUSABLE, MEANINGS
from secure_fl.federation.messages import SiteReply
from secure_fl.federation.signals import storing_first
from secure_fl.files.records import StorageError
from secure_fl.gate.courier import Courier
from secure_fl.gate.intake import Intake
from secure_fl.gate.record import RunRecord, read_run_record
from secure_fl.gate.site import Gate
from secure_fl.network.bodies import NumberedCall, PollResponse, RequestRefused
from secure_fl.network.live import SiteLive
from secure_fl.network.waits import ORDINARY, Reminder, describe_waits
from secure_fl.planning.report import PAGE
from secure_fl.results.report import RESULTS
from secure_fl.site.activity import Activity
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.heartbeats import Heartbeats
from secure_fl.site.link import Link, Unreachable
from secure_fl.site.terms import hashes_of, is_dismissed
from secure_fl.site.words import explain
from secure_fl.storage.survey_warnings import read_survey_warnings

_BEFORE_EXPORT_SECONDS = 30.0
"""How long a site tries to deliver its last decision before it exports its model anyway."""
_AFTER_REPORT_SECONDS = 600.0
_UNTIL_REPORT_SECONDS = 24 * 3600.0
"""Far longer, since a coordinator that has not heard of the export cannot end the study."""
_CRASHES: frozenset[Code] = frozenset({"died", "late", "memory", "gpu_fault", "failed"})
_MOST_CRASHES = 3
_LOGGED = ("open_site", "hello")
_IDLE_SECONDS, _BLOCKED_SECONDS = 0.5, 15.0
_WAYS_OUT = (
    "If a site is gone for good, the coordinator can drop it from the study, or you can "
    "stop `join`, and end the run here with `secure-fl finish`."
)


class Service:
    def __init__(self, enrolment: Enrolment, link: Link, host: Host, activity: Activity) -> None:
        self._enrolment, self._link, self._host, self._tell = enrolment, link, host, link.tell
        intake = Intake(enrolment.config, link.timing.clock)
        self._courier = Courier(link, intake, self._act, link.tell, link.timing)
        self._activity = activity
        self._code: Code = "ok"
        self._crashes = self._round = 0
        self._asked_since, self._has_told_of_survey = math.inf, False
        self._heartbeats = Heartbeats(link, enrolment.config.deadlines.stall)
        self._reminder, self._waiting = Reminder(link.tell, link.timing.clock), ""
        joined = enrolment.current() or enrolment.exported_before_amendment()
        self._reported = joined is not None and joined.stage != "joined"
        self._hashes = hashes_of(enrolment.config, enrolment.run_folder())
        link.stop_if_forbidden = self._stop_if_revoked

    def snapshot(self) -> SiteLive:
        problem = self._link.problem or self._heartbeats.problem
        return SiteLive(
            url=self._link.client.destination.url,
            activity=self._activity.text,
            since=self._activity.since,
            problem=str(problem) if problem else None,
            waiting=self._heartbeats.hang or self._waiting,
        )

    def serve(self) -> None:
        """Return once the site has its model, and the coordinator has finished or is gone."""
        try:
            while not (last := self._poll()):
                pass
        except Unreachable:
            self._tell("The coordinator is gone. Run `join` again if it needs more.")
            return
        except ConfigError as error:
            if not self._reported or self._code not in ("ok", "not_open"):
                raise
            self._tell(f"This site has its model, and leaves, since {error}")
            return
        self._waiting = ""
        if left_out := [site for site in self._enrolment.config.site_names if site in last.waits]:
            self._tell(f"The run has ended without {', '.join(left_out)}.")
        if not self._is_exported():
            raise RunError(
                "the coordinator has ended the run, and this site has not seen its end. Ask its "
                "operator why. `secure-fl finish` exports the model of the last stored round."
            )
        folder = self._enrolment.folder(self._link.client.run)
        if self._enrolment.config.results and (left_out or not (folder / RESULTS).exists()):
            self._tell("There are no results yet. Run `join` again if the coordinator resumes.")
        elif self._enrolment.site not in left_out:
            self._enrolment.record(self._link.client.run, "finished")

    def _poll(self) -> PollResponse | None:
        """Poll once, and answer what comes. Returns the response if the run has finished."""
        link, timing = self._link, self._link.timing
        self._stop_if_revoked()
        self._export_if_due()
        began, is_open = timing.clock(), link.is_open()
        with contextlib.suppress(RequestRefused):  # The call is gone, and another will follow.
            after_report = _AFTER_REPORT_SECONDS if self._reported else None
            polled = link.persist(link.poll, after_report or self._patience())
            link.accept(polled.offer)
            if polled.finished:
                return polled
            self._note_waits(polled)
            # A coordinator that no second site tells of this run is as good as gone.
            self._asked_since = min(self._asked_since, began) if polled.offer.asks else math.inf
            if polled.offer.asks and began - self._asked_since > (after_report or self._patience()):
                raise Unreachable
            if polled.call and is_open and self._answer(polled.call, polled.enclosed):
                return None
        # However quickly the coordinator answers, an idle site stays idle.
        pause = _IDLE_SECONDS if is_open else _BLOCKED_SECONDS
        timing.sleep(max(0.0, began + pause - timing.clock()))
        return None

    def _note_waits(self, polled: PollResponse) -> None:
        """The names come from this site's own study, so the coordinator chooses no text."""
        names = () if polled.call else self._enrolment.config.site_names
        waits = {site: polled.waits[site] for site in names if site in polled.waits}
        self._waiting, unusual = describe_waits(waits), not ORDINARY.issuperset(waits.values())
        if unusual and polled.paused:
            then = "This site has its model, and the run will end by itself."
            self._waiting += f" {then if self._reported else _WAYS_OUT}"
        self._reminder.note(self._waiting, at_once=unusual)

    def _patience(self) -> float:
        return _UNTIL_REPORT_SECONDS if self._is_exported() else float("inf")

    def _answer(self, call: NumberedCall, enclosed: Sequence[bytes]) -> bool:
        """Act on a new call, and deliver its answer. Returns whether the call was new."""
        self._code = "ok"
        self._stop_if_revoked()
        is_new = self._courier.perform(call, enclosed)
        # A site that has to stop, or to export its model, does not wait for the next call.
        goes_on = self._code == "ok" and self._round < self._enrolment.config.rounds
        try:
            self._link.ahead = self._courier.deliver(call, _BEFORE_EXPORT_SECONDS, goes_on)
        except Unreachable:
            self._export_if_due()
            self._courier.deliver(call, self._patience(), then_poll=False)
        self._stop_if_stuck()
        return is_new

    def _act(
        self, step: steps.OpenSite | steps.SiteStep, raw: bytes, parcels: Sequence[steps.Parcel]
    ) -> tuple[bytes, steps.Parcel]:
        site, config = self._enrolment.site, self._enrolment.config
        is_charged = isinstance(step, steps.Contribute) and config.dp_at(site)
        with (
            self._activity.doing(steps.describe_step(step), logged=step.step in _LOGGED),
            self._heartbeats.beating(),
            storing_first(self._tell) if is_charged else contextlib.nullcontext(),
        ):
            answer, parcel = self._host.call(site, raw, parcels)
        self._note(reply := SiteReply.model_validate_json(answer))
        if reply.plan and not self._has_told_of_survey:
            self._tell_of_survey()
        if reply.round > self._round:
            self._round, self._crashes = reply.round, self._crashes * (not self._round)
            self._tell(f"{site} has stored round {reply.round} of {config.rounds}.")
        if reply.ending and not self._reported:
            self._reported = True
            self._enrolment.record(self._link.client.run, "exported")
            self._tell("The model is exported. Waiting for the other sites to finish.")
        return answer, parcel

    def _tell_of_survey(self) -> None:
        self._has_told_of_survey, folder = True, self._enrolment.folder(self._link.client.run)
        self._tell(f"The plan from the survey, and its reasons, are in {folder / PAGE}.")
        for text in read_survey_warnings(folder):
            self._tell(f"Warning: {text}")

    def _record(self) -> RunRecord | None:
        joined = self._enrolment.current()
        with contextlib.suppress(StorageError):
            return read_run_record(self._enrolment.folder(joined.run)) if joined else None
        return None

    def _is_exported(self) -> bool:
        return self._reported or bool((record := self._record()) and record.results)

    def _export_if_due(self) -> None:
        """A site that has merged the last round exports its model, without being asked."""
        record, joined = self._record(), self._enrolment.current()
        if not (record and joined) or record.results:
            return
        if record.state.merged < self._enrolment.config.rounds:
            return
        with self._heartbeats.beating():
            # No coordinator may be there to ask again, so a job that has crashed is replaced here.
            while self._export(joined.run) in _CRASHES:
                pass

    def _export(self, run: str) -> Code:
        host, site = self._host, self._enrolment.site
        try:
            with self._activity.doing(steps.LOADING, logged=not host.party(site)):
                gate = host.party(site) or host.open(site, steps.OpenSite(run=run, config={}))
            cast(Gate, gate).run.finish({})
        except Exception as error:
            self._note(SiteReply.model_validate_json(host.fail(site, error)))
            self._stop_if_stuck()
            return self._code
        if self._is_exported():
            self._tell(f"The model is in {self._enrolment.folder(run) / 'model'}.")
        return "ok"

    def _note(self, reply: SiteReply) -> None:
        self._code = reply.code
        if reply.gpu_unusable:
            self._tell(f"{self._enrolment.site} {GPU_UNUSABLE}")
        if reply.code not in ("ok", "not_open"):
            self._crashes += reply.code in _CRASHES
            self._tell(self._explanation())

    def _stop_if_revoked(self) -> None:
        if is_dismissed(self._enrolment.home, self._hashes):
            raise InputError(
                "this study was revoked, so nothing more of it leaves the site. Its stored rounds "
                "are kept, and it can go on if you approve it again."
            )

    def _stop_if_stuck(self) -> None:
        """Once the coordinator has the code, end for whatever only the operator can fix."""
        if self._code in ("ok", "mismatch"):  # A mismatch may be another site's.
            return
        error = MEANINGS[self._code].error
        lasts = issubclass(error, InputError) or self._code in ("damaged", "ledger", "disk_full")
        if lasts or self._crashes >= _MOST_CRASHES:
            raise error(self._explanation())

    def _explanation(self) -> str:
        enrolment = self._enrolment
        return explain(enrolment.config, enrolment.site, enrolment.ledger_folder, self._code)

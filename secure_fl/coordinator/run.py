"""A whole study, from its output folder to its summary."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from secure_fl.config.history import LABELS_DISAGREE, warning_codes
from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.dispatch import Dispatcher
from secure_fl.coordinator.explanations import UNSURE, describe_global
from secure_fl.coordinator.findings import Findings
from secure_fl.coordinator.folder import claim, reporting_a_full_disk, settings_for
from secure_fl.coordinator.parties import Parties
from secure_fl.coordinator.results import Pooling
from secure_fl.coordinator.retries import ATTEMPTS, Retries
from secure_fl.coordinator.rounds import Played, Rounds
from secure_fl.coordinator.survey import survey
from secure_fl.errors import ConfigError, RunError, RunStopped
from secure_fl.federation.aggregator_steps import EndRun
from secure_fl.federation.amendment import Amendment, roster_change
from secure_fl.federation.lines import duration
from secure_fl.federation.messages import Metrics, SiteReply
from secure_fl.federation.programme import STEP, UPDATE
from secure_fl.federation.progress import (
    Listener,
    Notice,
    RoundFinished,
    SiteProgress,
    Started,
    ignore,
)
from secure_fl.federation.signals import storing_first
from secure_fl.federation.simulation_only import simulation_settings
from secure_fl.federation.steps import Finish
from secure_fl.federation.transport import Transport
from secure_fl.liveness import Clock
from secure_fl.protocol.sums import Turn
from secure_fl.storage.run_state import RunState, write_run_state
from secure_fl.storage.summary import SUMMARY, SiteSummary, Summary, read_summary, write_summary

Engine = Callable[[], Transport]


class SitesLeftOut(RunStopped):
    """The run has ended, and `sites` have not reported a model, or their part of the results."""

    def __init__(self, text: str, sites: tuple[str, ...] = ()) -> None:
        super().__init__(text)
        self.sites = sites


def run(
    config: StudyConfig,
    out: Path,
    *,
    engine: Engine,
    resume: bool = False,
    listener: Listener = ignore,
) -> Summary:
    """Run a study with real sites, each of which brings its own identity, policy and data."""
    refuse_simulation_settings(config)
    return conduct(config, out, simulated=False, resume=resume, engine=engine, listener=listener)


def refuse_simulation_settings(config: StudyConfig) -> None:
    if keys := simulation_settings(config):
        raise ConfigError(
            f"{', '.join(keys)}: for simulations only, and never done to a real site. "
            "Remove, or use `secure-fl simulate`."
        )


def conduct(
    config: StudyConfig,
    out: Path,
    *,
    simulated: bool,
    resume: bool,
    engine: Engine,
    listener: Listener,
    clock: Clock = time.monotonic,
    waits_for_sites: bool = False,
) -> Summary:
    """Run a study. `engine` is called only once `out` is known to be usable, and is locked.

    With `waits_for_sites` no site has a deadline: the transport answers `away` if it is gone.
    When no sum is possible it pauses, by `Transport.wait` with no calls, and goes on by itself.
    """
    config = settings_for(out, config, resume=resume)
    with (
        reporting_a_full_disk(out),
        claim(
            out, config, simulated=simulated, resume=resume, waits_for_sites=waits_for_sites
        ) as stored,
    ):
        if stored.status == "finished" and config.rounds == stored.config.rounds:
            listener(Notice("This run had already finished."))
            return read_summary(out)
        began = clock()
        listener(Started(config.cohort_members, config.rounds, stored.completed))
        if amendment := roster_change(stored.config, config):
            listener(Notice(_describe(amendment)))
        endings = stored.endings if config.rounds == stored.config.rounds else {}
        ever = dict.fromkeys((*stored.dropped, *stored.config.site_names))
        dropped = tuple(site for site in ever if site not in config.site_names)
        state = stored.model_copy(update={"config": config, "endings": endings, "dropped": dropped})
        with _interruptible():
            transport = engine()
        # Entered afresh, since an engine may have installed a handler of its own.
        with contextlib.closing(transport), _interruptible():
            dispatcher = Dispatcher(transport, clock)
            parties = Parties(state, out, dispatcher, listener, waits_for_sites)
            if config.needs_survey:
                state = survey(parties, out, listener)
                # Every party is opened again, with the complete settings.
                parties = Parties(state, out, dispatcher, listener, waits_for_sites)
            return _Study(parties, out, listener, lambda: stored.seconds + clock() - began).run()


class _Study:
    def __init__(self, parties: Parties, out: Path, listener: Listener, elapsed: Clock) -> None:
        self._parties, self._out, self._listener, self._elapsed = parties, out, listener, elapsed
        self._config, self._retries = parties.state.config, Retries(parties, listener)
        self._findings = Findings(parties, out, listener, self._summarise_so_far)
        self._rounds = Rounds(parties, self._retries, self._findings, listener)
        self._began: float | None = None

    @property
    def _state(self) -> RunState:
        return self._parties.state

    def run(self) -> Summary:
        parties, finished = self._parties, self._finished_earlier()
        if not finished:
            self._rounds.start()
        self._commit(status="running")
        while not self._state.endings and self._state.stored < parties.programme.last:
            with self._holding_signals():
                if not self._play():
                    break
        trained = any(site.trains and site.name in self._state.held for site in self._config.sites)
        if self._config.rounds and not trained:
            raise RunError(
                "no round was trained, so there is no model: the sites' privacy budgets were "
                "spent or lost. See each site's log and ledger, and start a new run."
            )
        if self._state.completed < self._config.rounds:
            cause = "has privacy budget left" if parties.capped else "trains any further"
            self._listener(Notice(f"No site {cause}, so the study ends here."))
        summary = self._finish(finished)
        self._commit(status="finished")
        for site, result in summary.sites.items():
            if result.status == "finished" and result.rounds < summary.rounds_completed:
                behind = f"that of round {result.rounds}" if result.rounds else "untrained"
                self._listener(Notice(f"{site} missed the end: its model is {behind}."))
        if self._config.global_model and self._config.rounds:
            self._listener(Notice(describe_global(self._config, self._state.endings)))
        return summary

    def _holding_signals(self) -> contextlib.AbstractContextManager[None]:
        """Sites that this driver has started end with it. Under `coordinate` they train on."""
        if self._parties.waits_for_sites or not any(
            map(self._config.dp_at, self._config.site_names)
        ):
            return contextlib.nullcontext()
        return storing_first(lambda text: self._listener(Notice(text)))

    def _play(self) -> bool:
        """Play a turn, and store it. Returns False if the sites had none left to play."""
        parties = self._parties
        self._began = began = self._elapsed() if self._began is None else self._began
        played, programme = self._rounds.play(), parties.programme
        replies = {site: parties.latest[site] for site in parties.playing or parties.present}
        positions = {site: reply.position for site, reply in replies.items()}
        turn = played.turn if played else programme.front(positions)
        completed, slot = max(self._state.stored, turn)
        held = self._state.held | {
            site: reply.round for site, reply in replies.items() if reply.round
        }
        agreed = self._state.mask_agreed or bool(programme.outcome(positions))
        self._commit(
            completed=completed,
            slot=slot,
            held=held,
            mask_agreed=agreed,
            missed=self._missed(played),
        )
        parties.turn = Turn(turn.round + 1, 0)
        # A round's time includes its joint steps.
        self._began = began if programme.kind(turn) is STEP else None
        if played and programme.kind(turn) is UPDATE:
            cohorts = range(len(self._config.summed_cohorts) * self._config.merge_rule.uploads)
            skipped = tuple(cohort for cohort in cohorts if cohort not in played.summed)
            self._listener(
                RoundFinished(turn.round, self._elapsed() - began, skipped, played.sites)
            )
        self._findings.report()
        return played is not None

    def _summarise_so_far(self) -> None:
        """A study that waits for a site's labels may never end, and its summary must say why."""
        summary = self._summarise(self._finished_earlier())
        write_summary(self._out, summary.model_copy(update={"left_out": {}}))

    def _missed(self, played: Played | None) -> dict[str, tuple[int, ...]]:
        parties, missed = self._parties, dict(self._state.missed)
        if played and parties.programme.kind(played.turn) is UPDATE:
            excused = {*played.sites, *parties.capped, *self._state.capped}
            for site in self._config.sites:
                if site.trains and site.name not in excused:
                    missed[site.name] = (*missed.get(site.name, ()), played.turn.round)
        # A site may have stored a round, and been lost before it could say so.
        for name, reply in parties.opened.items():
            missed[name] = tuple(each for each in missed.get(name, ()) if each != reply.round)
        return {name: rounds for name, rounds in missed.items() if rounds}

    def _finish(self, finished: dict[str, SiteSummary]) -> Summary:
        """Collect every site's result. The summary is written even if some site is absent."""
        parties, patience, end = self._parties, self._config.deadlines.round, math.inf
        for attempt in itertools.count(1):
            if len(finished) < len(self._config.sites):
                parties.open_sites(everyone=True)
                # A site may need its peers' endings: if it is behind, and for the global model.
                self._collect(finished, is_last=not self._config.global_model)
                self._collect(finished, is_last=True)
            self._findings.report()
            write_summary(self._out, summary := self._summarise(finished))
            absent = tuple(site for site in self._config.site_names if site not in finished)
            unsure = [f"Site {site} {UNSURE}" for site in absent if site in parties.present]
            why = " ".join([parties.absences(), *unsure]).strip()
            if not absent or (attempt == ATTEMPTS and not parties.waits_for_sites):
                break
            if parties.waits_for_sites:
                end = min(end, self._elapsed() + patience)
                if self._elapsed() >= end and not parties.some_are_opening:
                    break
                then = f"The run ends without them after {duration(patience)} (`deadlines.round`)."
                self._retries.pause(absent, f"{why} {then}".strip())
        if not absent:
            self._retries.go_on()
        pooling = Pooling(parties, self._retries, self._out, self._listener, self._elapsed)
        no_results = pooling.release(everyone=not absent)
        self._retries.keep_trying("The end", self._end)
        if no_results:
            raise SitesLeftOut(*no_results)
        if absent:
            others = "; the other sites have theirs" if finished else ""
            others += ". The results need every site" * bool(self._config.results)
            raise SitesLeftOut(
                f"{', '.join(absent)} exported no model{others}. {why} Fix that, and finish with "
                "--resume. A site can also export its model alone, with `secure-fl finish`.",
                absent,
            )
        return summary

    def _collect(self, finished: dict[str, SiteSummary], is_last: bool) -> None:
        parties, step = self._parties, Finish(endings=tuple(self._state.endings.values()))
        sites = [site for site in parties.present if site not in finished]
        for ticket in parties.ask_sites(step, sites, seconds=self._config.deadlines.round):
            if ending := ticket.reply.ending:
                self._commit(endings=self._state.endings | {ticket.party: ending})
            if ending and is_last:
                finished[ticket.party] = self._site_summary(ticket.party, finished=True)
                self._listener(SiteProgress(ticket.party, "finished"))
                if parties.waits_for_sites:
                    write_summary(self._out, self._summarise(finished))

    def _end(self, again: bool) -> None:
        self._parties.open_aggregator()
        self._parties.ask_aggregator(EndRun(round=self._state.completed))

    def _finished_earlier(self) -> dict[str, SiteSummary]:
        """The sites that exported before a restart. They may have left, and are not awaited."""
        if not (self._parties.waits_for_sites and (self._out / SUMMARY).exists()):
            return {}
        summary, config = read_summary(self._out), self._config
        if (summary.rounds, summary.rounds_completed) != (config.rounds, self._state.completed):
            return {}
        results = ((site, summary.sites.get(site)) for site in config.site_names)
        return {site: result for site, result in results if result and result.status != "absent"}

    def _commit(self, **changes: Any) -> None:
        unheard = set(self._state.capped) - self._parties.latest.keys()
        changes |= {"capped": tuple(sorted(self._parties.capped | unheard))}
        state = self._state.model_copy(update={**changes, "seconds": self._elapsed()})
        write_run_state(self._out, state)
        self._parties.state = state

    def _summarise(self, finished: Mapping[str, SiteSummary]) -> Summary:
        config = self._config
        generated = any(site.is_phantom for site in config.sites)
        absent = [site for site in config.site_names if site not in finished]
        return Summary(
            left_out={
                s: "absent" if s in absent else "dropped" for s in (*absent, *self._state.dropped)
            },
            missed_rounds={s: r for s, r in self._missed(None).items() if s in config.site_names},
            rounds_completed=self._state.completed,
            rounds=config.rounds,
            seconds=round(self._elapsed(), 1),
            synthetic=config.rehearsal or (generated and self._state.simulated),
            cohorts=config.cohort_members,
            sites={
                site: finished.get(site) or self._site_summary(site, finished=False)
                for site in config.site_names
            },
        )

    def _site_summary(self, site: str, finished: bool) -> SiteSummary:
        parties = self._parties
        opened, last = parties.opened.get(site, SiteReply()), parties.latest.get(site, SiteReply())
        metrics = last.metrics or Metrics()
        rounds = last.round if site in parties.latest else self._state.held.get(site, 0)
        return SiteSummary(
            status="absent" if not finished else "capped" if site in parties.capped else "finished",
            rounds=rounds,
            warnings=(LABELS_DISAGREE,) * last.position.at_fault
            + warning_codes(rounds, self._config.rounds) * finished,
            lost_rounds=last.lost_rounds,
            bytes_sent=last.bytes_sent,
            bytes_received=last.bytes_received,
            shared_parameters=last.shared_parameters or opened.shared_parameters,
            device=opened.device,
            epsilon=metrics.epsilon,
            metrics=metrics.scores(),
        )


def _describe(amendment: Amendment) -> str:
    changes = [f"{site} joins" for site in amendment.added]
    changes += [f"{site} leaves" for site in amendment.dropped]
    return (
        f"The roster is amended: {', '.join(changes)}. The sums before and after this "
        "approximately reveal the update of a site that differs, and the audit will say so."
    )


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Make SIGTERM unwind as Ctrl-C does, so that it too ends the workers and frees the locks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)

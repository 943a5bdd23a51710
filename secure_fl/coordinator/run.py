"""A whole study, from its output folder to its summary."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.dispatch import Dispatcher
from secure_fl.coordinator.folder import claim, settings_for
from secure_fl.coordinator.parties import Parties
from secure_fl.coordinator.rounds import Rounds
from secure_fl.errors import ConfigError, RunError, RunStopped
from secure_fl.federation.amendment import Amendment, roster_change
from secure_fl.federation.codes import is_disk_full
from secure_fl.federation.messages import Metrics, SiteReply
from secure_fl.federation.progress import Listener, Notice, RoundFinished, Started, ignore
from secure_fl.federation.simulation_only import simulation_settings
from secure_fl.federation.transport import Transport
from secure_fl.liveness import Clock
from secure_fl.storage.run_state import RunState, write_run_state
from secure_fl.storage.summary import SUMMARY, SiteSummary, Summary, read_summary, write_summary

Engine = Callable[[], Transport]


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
    patient: bool = False,
) -> Summary:
    """Run a study. `engine` is called only once `out` is known to be usable, and is locked.

    A `patient` study sets its sites no deadline: the transport answers `away` for one that is gone.
    When no sum is possible it pauses, by `Transport.wait` with no calls, and goes on by itself.
    """
    config = settings_for(out, config, resume=resume)
    with (
        _reporting_a_full_disk(out),
        claim(out, config, simulated=simulated, resume=resume, patient=patient) as stored,
    ):
        if stored.status == "finished" and config.rounds == stored.config.rounds:
            listener(Notice("This run had already finished."))
            return read_summary(out)
        began = clock()
        listener(Started(config.cohort_members, config.rounds, stored.completed))
        if amendment := roster_change(stored.config, config):
            listener(Notice(_describe(amendment)))
        state = stored.model_copy(update={"config": config})
        with _interruptible():
            transport = engine()
        # Entered afresh, since an engine may have installed a handler of its own.
        with contextlib.closing(transport), _interruptible():
            parties = Parties(state, out, Dispatcher(transport, clock), listener, patient)
            return _Study(parties, out, listener, lambda: stored.seconds + clock() - began).run()


class _Study:
    def __init__(self, parties: Parties, out: Path, listener: Listener, elapsed: Clock) -> None:
        self._parties, self._out, self._listener, self._elapsed = parties, out, listener, elapsed
        self._config = parties.state.config
        self._rounds = Rounds(parties, listener)

    @property
    def _state(self) -> RunState:
        return self._parties.state

    def run(self) -> Summary:
        finished = self._finished_earlier()
        if finished and self._state.completed < self._config.rounds:
            # The study had ended early, and the sites that could say why may have left.
            self._parties.capped.update(site.name for site in self._config.sites if site.trains)
        if len(finished) < len(self._config.sites):
            self._rounds.start()
        self._commit(status="running")
        while self._state.completed < self._config.rounds and not self._parties.budgets_spent:
            self._play(self._state.completed + 1)
        if not any(site.trains and site.name in self._state.held for site in self._config.sites):
            raise RunError(
                "no round was trained, so there is no model: the sites' privacy budgets were "
                "spent or lost. See each site's log and ledger, and start a new run."
            )
        if self._state.completed < self._config.rounds:
            self._listener(Notice("No site has privacy budget left, so the study ends here."))
        summary = self._finish(finished)
        self._commit(status="finished")
        for site, result in summary.sites.items():
            if result.status == "finished" and result.rounds < summary.rounds_completed:
                behind = f"that of round {result.rounds}" if result.rounds else "untrained"
                self._listener(Notice(f"{site} missed the end: its model is {behind}."))
        if self._config.global_model:
            self._listener(Notice(self._describe_global()))
        return summary

    def _describe_global(self) -> str:
        newest, latest = self._state.endorsed, self._parties.latest
        if newest is None:
            return "There is no global model: in no round did most sites accept any sum."
        cohorts = ", ".join(map(str, newest.cohorts))
        text = f"The global model is the mean of cohort {cohorts} in round {newest.round}."
        lacking = [site for site, reply in latest.items() if reply.endorsed != newest]
        return (
            f"{text} {', '.join(lacking)} missed that round, and exported none."
            if lacking
            else text
        )

    def _finish(self, finished: dict[str, SiteSummary]) -> Summary:
        """Collect every site's model. The summary is written even if some site is absent."""
        while True:
            for site in self._rounds.finish(finished):
                finished[site] = self._site_summary(site, finished=True)
                if self._parties.patient:
                    write_summary(self._out, self._summarise(finished))
            summary = self._summarise(finished)
            write_summary(self._out, summary)
            absent = [site for site in self._config.site_names if site not in finished]
            if not (absent and self._parties.patient):
                break
            self._rounds.pause(absent)
        self._rounds.end()
        if absent:
            raise RunStopped(
                f"{', '.join(absent)} exported no model; the other sites have theirs. "
                f"{self._parties.absences()} Fix that, and finish with --resume."
            )
        return summary

    def _finished_earlier(self) -> dict[str, SiteSummary]:
        """The sites that exported before a restart. They may have left, and are not awaited."""
        if not (self._parties.patient and (self._out / SUMMARY).exists()):
            return {}
        summary, config = read_summary(self._out), self._config
        if (summary.rounds, summary.rounds_completed) != (config.rounds, self._state.completed):
            return {}
        results = ((site, summary.sites.get(site)) for site in config.site_names)
        return {site: result for site, result in results if result and result.status != "absent"}

    def _play(self, round_: int) -> None:
        began = self._elapsed()
        played = self._rounds.play(round_)
        if played is None:
            return
        held = self._state.held | dict.fromkeys(played.sites, round_)
        agreed, endorsed = played.local_units_agreed, self._rounds.newest_global()
        self._commit(completed=round_, held=held, mask_agreed=agreed, endorsed=endorsed)
        seconds = self._elapsed() - began
        self._listener(RoundFinished(round_, seconds, played.skipped, played.sites))

    def _commit(self, **changes: Any) -> None:
        state = self._state.model_copy(update={**changes, "seconds": self._elapsed()})
        write_run_state(self._out, state)
        self._parties.state = state

    def _summarise(self, finished: Mapping[str, SiteSummary]) -> Summary:
        config = self._config
        generated = any(site.is_phantom for site in config.sites)
        return Summary(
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
        return SiteSummary(
            status="absent" if not finished else "capped" if site in parties.capped else "finished",
            rounds=max(last.round, self._state.held.get(site, 0)),
            lost_rounds=last.lost_rounds,
            bytes_sent=last.bytes_sent,
            bytes_received=last.bytes_received,
            shared_parameters=last.shared_parameters or opened.shared_parameters,
            device=opened.device,
            epsilon=metrics.epsilon,
            metrics=metrics.test,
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


@contextlib.contextmanager
def _reporting_a_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise RunStopped(f"{out}: the disk is full. Free some space, and use --resume.") from None

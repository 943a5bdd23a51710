"""`coordinate`: the round loop and the aggregator, behind one HTTPS port."""

import contextlib
import functools
import time
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path

from secure_fl import __version__
from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.coordinator.explanations import spending_notice
from secure_fl.coordinator.folder import reporting_a_full_disk, settings_for, take_up
from secure_fl.coordinator.lobby import Lobby
from secure_fl.coordinator.port import Port
from secure_fl.coordinator.run import SitesLeftOut, conduct, refuse_simulation_settings
from secure_fl.coordinator.server import Server
from secure_fl.coordinator.signatures import SignatureCheck
from secure_fl.coordinator.spool import Spool
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.coordinator.transport import HttpTransport
from secure_fl.coordinator.which_run import ask_which_run
from secure_fl.errors import InputError
from secure_fl.federation.host import Host
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.progress import (
    Event,
    Listener,
    Notice,
    Paused,
    Resumed,
    RoundStarted,
    SiteProgress,
)
from secure_fl.federation.steps import LOADING
from secure_fl.liveness import Clock
from secure_fl.network.bodies import Offer, Reason
from secure_fl.network.keys import study_keys
from secure_fl.network.limits import QUOTA_MEGABYTES
from secure_fl.network.live import CoordinatorLive, publishing
from secure_fl.network.waits import CAUSES, Reminder, describe_waits
from secure_fl.planning.complete import unplanned
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.run_state import RUN, RunState, read_run_state
from secure_fl.storage.summary import Summary

SPOOL = "spool"
_FAREWELL_SECONDS = 30.0
_SILENT = "has fallen silent"
_TROUBLES: dict[Reason, str] = {
    "quota": "An upload from {site} is above its quota. Restart with a higher --quota.",
    "disk": "An upload from {site} cannot be stored. Free some disk space, and it will go on.",
    "copy": "A second `join` for {site}, from a copy of its home, is refused. The first goes on.",
}


def aggregator_host(out: Path) -> Host:
    return Host(aggregator=aggregator_in(out, deployment="coordinate"))


def serve_study(
    config: StudyConfig,
    out: Path,
    port: Port,
    aggregator: AbstractContextManager[Hosting],
    *,
    resume: bool = False,
    quota: int = QUOTA_MEGABYTES,
    listener: Listener,
    clock: Clock = time.monotonic,
) -> Summary:
    """Run the study to its end. `aggregator` is entered only once `out` is locked."""
    refuse_simulation_settings(config)
    if quota < 1:
        raise InputError("--quota: must be at least 1 MB. Raise it, or leave it out.")
    if (out / SPOOL).exists() and not (out / RUN).exists():
        raise InputError(
            f"{out}: already holds {SPOOL}, which a run would delete. Choose another --out."
        )
    watch, asks = _Watch(port.url, listener, clock), False
    with reporting_a_full_disk(out), contextlib.ExitStack() as stack:
        config = settings_for(out, _enrolled(config, out, port, watch, clock), resume=resume)
        study_keys(config)
        lobby = Lobby(config, out, watch.tell, clock)

        def offer() -> Offer:
            study, run = unplanned(config).digest().hex(), read_run_state(out).run
            return Offer(release=__version__, study=study, run=run, asks=asks)

        @functools.cache
        def listen() -> tuple[Switchboard, Spool]:
            spool, first = Spool(out / SPOOL, quota << 20), offer()
            lobby.propose(unplanned(config))
            watch.board = board = Switchboard(first, config.site_names, spool, clock)
            stack.enter_context(_server(port, lobby, board, watch, clock).running())
            if notice := spending_notice(config):
                listener(Notice(notice))
            listener(Notice(f"Listening on {port.url} for run {first.run} of study {first.study}."))
            stack.enter_context(publishing(out, lambda: watch.snapshot(board)))
            return board, spool

        def ask(new: RunState) -> RunState:
            return ask_which_run(new, listen()[0], watch, clock)

        def start() -> HttpTransport:
            host, (board, spool) = stack.enter_context(aggregator), listen()
            board.offer = offer()
            lobby.propose(unplanned(config))
            for site in board.sites:
                board.ring(site)
            return HttpTransport(board, spool, host, config.deadlines.silence, clock)

        if asks := resume:
            take_up(out, config, ask)
            config, asks = settings_for(out, config, resume=True), False
        try:
            summary = conduct(
                config,
                out,
                simulated=False,
                resume=resume,
                engine=start,
                listener=watch,
                clock=clock,
                waits_for_sites=True,
            )
        except SitesLeftOut as ended:
            if watch.board:
                watch.board.pause(dict.fromkeys(ended.sites, "away"))
                _say_farewell(watch.board, clock)
            raise
        if watch.board:
            _say_farewell(watch.board, clock)
        return summary


def _enrolled(
    config: StudyConfig, out: Path, port: Port, watch: "_Watch", clock: Clock
) -> StudyConfig:
    """Return the study with every invited site's key, once each has enrolled one."""
    lobby = Lobby(config, out, watch.tell, clock)
    if not (lobby.awaited and all(map(lobby.is_invited, lobby.awaited))):
        return lobby.config
    with lock_folder(out), _server(port, lobby, None, watch, clock).running():
        watch.tell(f"Listening on {port.url}. Waiting for {', '.join(lobby.awaited)} to enrol.")
        while lobby.awaited:
            watch.remind(lobby.awaited)
            lobby.news.wait(0.5)
            lobby.news.clear()
            lobby.reload()
        return lobby.config


def _server(
    port: Port, lobby: Lobby, board: Switchboard | None, watch: "_Watch", clock: Clock
) -> Server:
    return Server(port, SignatureCheck(lobby.key_for, clock), board, watch.refused, clock, lobby)


def _say_farewell(board: Switchboard, clock: Clock) -> None:
    """Stay until every site has heard that the run is over, so that its `join` can end."""
    board.finish()
    end = clock() + _FAREWELL_SECONDS
    while not board.all_know_finished() and clock() < end:
        board.news.wait(0.5)
        board.news.clear()


class _Watch:
    """Follows the run and the server, for the log and for `status`."""

    def __init__(self, url: str, listener: Listener, clock: Clock) -> None:
        self._url, self._listener = url, listener
        self.board: Switchboard | None = None
        self._round = 0
        self._missing: tuple[str, ...] = ()
        self._paused, self._said_paused = Paused(()), False
        self._ready: set[str] = set()
        self._reminder = Reminder(self.tell, clock)
        self._links: dict[str, str] = {}
        """What was last said of each site's connection."""
        self._refused: Counter[str] = Counter()
        self._reported: set[tuple[Reason, str]] = set()

    def __call__(self, event: Event) -> None:
        match event:
            case RoundStarted(round_):
                self._round = round_
            case SiteProgress(site, "ready"):
                self._ready.add(site)
            case SiteProgress(site, "absent"):
                self._ready.discard(site)
            case Paused():
                self._paused = event
                self._pause(event)
            case Resumed():
                self._paused, self._missing = Paused(()), ()
        if self.board:
            causes = ((s, self._paused.causes.get(s, "fault")) for s in self._paused.missing)
            self.board.pause({s: c for s, c in causes if c != "fault" or s not in self._ready})
        if event == Resumed() and self._said_paused:
            self._said_paused = False
            self._listener(event)
        elif not isinstance(event, Paused | Resumed):
            self._listener(event)

    def tell(self, text: str) -> None:
        self._listener(Notice(text))

    def remind(self, unenrolled: list[str]) -> None:
        self._reminder.note(f"Still waiting for {', '.join(unenrolled)} to enrol.")

    def _pause(self, pause: Paused) -> None:
        """A site that is there, and only loading, needs nobody's attention."""
        loading = [site for site in pause.missing if self._is_loading(site)]
        self._missing = tuple(site for site in pause.missing if site not in loading)
        if loading:
            self._listener(Notice(f"Still loading data and model: {', '.join(loading)}."))
        if self._missing:
            self._said_paused = True
            self._listener(Paused(self._missing, pause.reason))

    def _is_loading(self, site: str) -> bool:
        found = self.board.presence(site) if self.board else None
        return bool(found and found.connected and not found.blocked and found.task == LOADING)

    def refused(self, reason: Reason, site: str | None) -> None:
        """Strangers are only counted, so that they cannot fill the log."""
        if reason not in ("stale", "gone"):  # Both are part of ordinary traffic.
            self._refused[reason] += 1
        if site and reason in _TROUBLES and (reason, site) not in self._reported:
            self._reported.add((reason, site))
            self._listener(Notice(_TROUBLES[reason].format(site=site)))

    def snapshot(self, board: Switchboard) -> CoordinatorLive:
        sites = {site: board.presence(site) for site in board.sites}
        for site, presence in sites.items():
            link = "is connected" if presence.connected else _SILENT
            link = CAUSES[presence.blocked] if presence.blocked else link
            if link != self._links.get(site, _SILENT):
                self._links[site] = link
                self._listener(Notice(f"{site} {link}."))
        missing = tuple(site for site in self._missing if not self._is_loading(site))
        reason = self._paused.reason if missing else ""
        self._reminder.note(f"{describe_waits(board.waits())} {reason}".strip())
        return CoordinatorLive(
            url=self._url,
            round=self._round,
            missing=missing,
            reason=reason,
            sites=sites,
            refused=dict(self._refused),
        )

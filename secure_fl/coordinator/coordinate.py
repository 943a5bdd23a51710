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
from secure_fl.coordinator.folder import settings_for, take_up
from secure_fl.coordinator.port import Port
from secure_fl.coordinator.run import conduct, refuse_simulation_settings
from secure_fl.coordinator.server import Server
from secure_fl.coordinator.signatures import SignatureCheck
from secure_fl.coordinator.spool import Spool
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.coordinator.transport import HttpTransport
from secure_fl.coordinator.which_run import ask_which_run
from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import InputError
from secure_fl.federation.host import Host
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.progress import Event, Listener, Notice, Paused, Resumed, RoundStarted
from secure_fl.federation.steps import LOADING
from secure_fl.liveness import Clock
from secure_fl.network.bodies import Offer, Reason
from secure_fl.network.keys import study_keys
from secure_fl.network.limits import QUOTA_MEGABYTES
from secure_fl.network.live import CoordinatorLive, publishing
from secure_fl.storage.run_state import RUN, RunState, read_run_state
from secure_fl.storage.summary import Summary

SPOOL = "spool"
_FAREWELL_SECONDS = 30.0
_TROUBLES: dict[Reason, str] = {
    "quota": "An upload from {site} is above its quota. Restart with a higher --quota.",
    "disk": "An upload from {site} cannot be stored. Free some disk space, and it will go on.",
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
    config = settings_for(out, config, resume=resume)
    keys, watch, asks = study_keys(config), _Watch(port.url, listener), False
    with contextlib.ExitStack() as stack:

        def offer() -> Offer:
            study, run = config.digest().hex(), read_run_state(out).run
            return Offer(release=__version__, study=study, run=run, asks=asks)

        @functools.cache
        def listen() -> tuple[Switchboard, Spool]:
            spool, first = Spool(out / SPOOL, quota << 20), offer()
            watch.board = board = Switchboard(first, config.site_names, spool, clock)
            signatures = SignatureCheck(
                {site: PublicKey.parse(key) for site, key in keys.items()}, clock
            )
            stack.enter_context(Server(port, signatures, board, watch.refused, clock).running())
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
            for site in board.sites:
                board.ring(site)
            return HttpTransport(board, spool, host, config.deadlines.silence, clock)

        if asks := resume:
            take_up(out, config, ask)
            config, asks = settings_for(out, config, resume=True), False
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
        if watch.board:
            _say_farewell(watch.board, clock)
        return summary


def _say_farewell(board: Switchboard, clock: Clock) -> None:
    """Stay until every site has heard that the run is over, so that its `join` can end."""
    board.finish()
    end = clock() + _FAREWELL_SECONDS
    while not board.all_know_finished() and clock() < end:
        board.news.wait(0.5)
        board.news.clear()


class _Watch:
    """Follows the run and the server, for the log and for `status`."""

    def __init__(self, url: str, listener: Listener) -> None:
        self._url, self._listener = url, listener
        self.board: Switchboard | None = None
        self._round = 0
        self._missing: tuple[str, ...] = ()
        self._connected: set[str] = set()
        self._refused: Counter[str] = Counter()
        self._reported: set[tuple[Reason, str]] = set()

    def __call__(self, event: Event) -> None:
        match event:
            case RoundStarted(round_):
                self._round = round_
            case Paused():
                self._pause(event)
                return
            case Resumed():
                if not self._missing:
                    return
                self._missing = ()
        self._listener(event)

    def _pause(self, pause: Paused) -> None:
        """A site that is there, and only loading, needs nobody's attention."""
        loading = [site for site in pause.missing if self._is_loading(site)]
        self._missing = tuple(site for site in pause.missing if site not in loading)
        if loading:
            self._listener(Notice(f"Still loading data and model: {', '.join(loading)}."))
        if self._missing:
            self._listener(Paused(self._missing, pause.reason))

    def _is_loading(self, site: str) -> bool:
        presence = self.board.presence(site) if self.board else None
        return presence is not None and presence.connected and presence.task == LOADING

    def refused(self, reason: Reason, site: str | None) -> None:
        """Strangers are only counted, so that they cannot fill the log."""
        if reason not in ("stale", "gone"):  # Both are part of ordinary traffic.
            self._refused[reason] += 1
        if site and reason in _TROUBLES and (reason, site) not in self._reported:
            self._reported.add((reason, site))
            self._listener(Notice(_TROUBLES[reason].format(site=site)))

    def snapshot(self, board: Switchboard) -> CoordinatorLive:
        sites = {site: board.presence(site) for site in board.sites}
        connected = {site for site, presence in sites.items() if presence.connected}
        for site in sorted(connected ^ self._connected):
            change = "is connected" if site in connected else "has fallen silent"
            self._listener(Notice(f"{site} {change}."))
        self._connected = connected
        return CoordinatorLive(
            url=self._url,
            round=self._round,
            missing=tuple(site for site in self._missing if not self._is_loading(site)),
            sites=sites,
            refused=dict(self._refused),
        )

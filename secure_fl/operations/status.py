"""`status`: read where a run stands from its folder, while another process is working on it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from secure_fl.audit.words import at_most
from secure_fl.config.exported import rounds_warnings
from secure_fl.config.history import LABELS_DISAGREE
from secure_fl.coordinator.invitations import read_invitations
from secure_fl.coordinator.suspension import suspended
from secure_fl.errors import InputError
from secure_fl.federation.lines import describe_gaps, duration
from secure_fl.files.ledger_folders import home_around, ledger_folders
from secure_fl.files.records import read_record
from secure_fl.network.live import STATUS, CoordinatorLive, LiveState, Presence, SiteLive
from secure_fl.network.waits import CAUSES
from secure_fl.operations.serving import read_service
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.enrolment import JOIN_FOLDER, joined_runs
from secure_fl.storage.finding import CASES, read_finding
from secure_fl.storage.home import IDENTITY, LEDGER_FOLDER, LEDGER_WITNESS, REHEARSALS, RUNS
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.place import SITE
from secure_fl.storage.policy_file import load_terms
from secure_fl.storage.run_state import RUN, read_run_state
from secure_fl.storage.site_state import read_site_state
from secure_fl.storage.summary import SUMMARY, read_summary
from secure_fl.storage.survey_warnings import read_survey_warnings

_Live = TypeVar("_Live", bound=LiveState)
_BARS = "▁▂▃▄▅▆▇█"
_LONGEST_CURVE = 50


@dataclass(frozen=True)
class Status:
    """Where a run stands. Printing it gives the whole report."""

    run: str | None
    completed: int
    """Stored rounds."""
    running: bool
    """Whether `coordinate` or `join` is at work on it."""
    connected: tuple[str, ...]
    awaited: tuple[str, ...]
    """Both are empty at a site, which does not know about the others."""
    text: str

    def __str__(self) -> str:
        return self.text


def read_status(folder: Path) -> Status:
    """`folder` is a coordinator's --out, a site's home, or one run in that home."""
    if (folder / RUN).exists():
        return _of_coordinator(folder)
    if invited := _describe_invitations(folder):
        return Status(None, 0, False, (), (), "\n".join(["No run has begun.", *invited]))
    if (folder / SITE).exists():
        return _of_site(_home_of(folder), folder)
    if (folder / IDENTITY).exists():
        kinds = (folder / REHEARSALS, *(each / RUNS for each in ledger_folders(folder)))
        runs = [path for kind in kinds for path in kind.glob(f"*/{SITE}")]
        latest = max(runs, key=lambda path: path.stat().st_mtime_ns, default=None)
        return _of_site(folder, latest.parent if latest else None, whole_home=True)
    raise InputError(
        f"{folder}: holds no run. Give the coordinator's --out, or a site's home, such as "
        "~/.secure-fl/NAME."
    )


def _home_of(run: Path) -> Path:
    """A simulated site's folder is its home. A real one's is HOME/runs/RUN."""
    return run if (run / IDENTITY).exists() else home_around(run.resolve().parents[1])


def read_live(folder: Path, kind: type[_Live]) -> _Live | None:
    """Return what `coordinate` or `join` says of itself; None unless it is running."""
    live = read_record(folder / STATUS, kind) if (folder / STATUS).exists() else None
    return live if live and live.is_running else None


def _of_coordinator(folder: Path) -> Status:
    state, live = read_run_state(folder), read_live(folder, CoordinatorLive)
    lines = describe_gaps(dict.fromkeys(state.dropped, "dropped"), state.missed)
    if ended := not live and bool(state.endings) and (folder / SUMMARY).exists():
        summary = read_summary(folder)
        lines = describe_gaps(summary.left_out, summary.missed_rounds)
    lines.append(f"Run {state.run}: {state.completed} of {state.config.rounds} rounds stored.")
    warnings = [*read_summary(folder).warning_lines()] if (folder / SUMMARY).exists() else []
    lines[:0] = (text for text in warnings if LABELS_DISAGREE in text)
    if state.status == "finished":
        lines += ["It has finished.", *(text for text in warnings if text not in lines)]
    elif live:
        lines += _describe_coordinator(live, state.completed)
        if set_aside := suspended(folder):
            lines.append(f"Suspended: {', '.join(sorted(set_aside))}")
    elif ended:
        lines.append("To collect the rest, use --resume. A site can also run `secure-fl finish`.")
    elif (folder / STATUS).exists():
        lines.append("`coordinate` is not running. Start it again with --resume.")
    lines += _describe_invitations(folder) if state.status == "starting" else ()
    sites = live.sites if live else {}
    connected = tuple(site for site in sites if sites[site].connected)
    awaited = tuple(site for site in sites if sites[site].task or (live and site in live.missing))
    return Status(state.run, state.completed, bool(live), connected, awaited, "\n".join(lines))


def _describe_invitations(folder: Path) -> list[str]:
    if not (found := read_invitations(folder)):
        return []
    width = max(map(len, found.sites))
    lines = [f"  {site:<{width}}  {found.state_of(site)}" for site in found.sites]
    return ["Invitations:", *lines, *([f"Phrase: {found.phrase}"] if found.phrase else [])]


def _describe_service(home: Path) -> list[str]:
    if not (live := read_service(home)):
        return []
    lines = [
        f"  {name[:12]}  {s.state}  {s.problem or ''}".rstrip() for name, s in live.studies.items()
    ]
    return ["`serve` is running.", *lines]


def _describe_coordinator(live: CoordinatorLive, completed: int) -> Iterator[str]:
    doing = f" Round {live.round} is under way." if live.round > completed else ""
    paused = f" Paused, waiting for {', '.join(live.missing)}." if live.missing else ""
    yield f"Listening on {live.url}.{paused or doing}"
    if live.reason:
        yield live.reason
    width = max(map(len, live.sites))
    for site, presence in live.sites.items():
        yield f"  {site:<{width}}  {_describe_presence(presence)}"
    if live.refused:
        yield "Refused requests: " + ", ".join(f"{n} {why}" for why, n in live.refused.items())


def _describe_presence(presence: Presence) -> str:
    link = "connected" if presence.connected else f"not heard for {duration(presence.silent_for)}"
    if presence.blocked:
        return f"{link}; {CAUSES[presence.blocked]}"
    if presence.awaited_for is None:
        return link
    return f"{link}; awaited for {duration(presence.awaited_for)}: {presence.task}"


def running_joins(home: Path) -> Iterator[tuple[str | None, SiteLive]]:
    """Each `join` that is running in a home, with its run if it has been offered one."""
    studies = joined_runs(home).studies
    for path in sorted((home / JOIN_FOLDER).glob(f"*/{STATUS}")):
        if live := read_live(path.parent, SiteLive):
            joined = studies.get(path.parent.name)
            yield joined.run if joined else None, live


def _describe_join(live: SiteLive) -> list[str]:
    if live.problem:
        return [f"`join` cannot reach the coordinator: {live.problem}"]
    spent = duration(time.time() - live.since)
    connected = f"`join` is connected to {live.url}: {live.activity} for {spent}."
    return [connected, *filter(None, [live.waiting])]


def _of_site(home: Path, folder: Path | None, whole_home: bool = False) -> Status:
    run, rounds = None, read_metrics(folder) if folder else []
    completed = rounds[-1].round if rounds else 0
    lines = ["This site has not begun a run."]
    if folder:
        state = read_site_state(folder)
        run = state.run
        lines = [f"{state.site}, run {run}: {completed} of {state.config.rounds} rounds stored."]
        lines += [f"Warning: {text}" for text in read_survey_warnings(folder)]
        if (folder / "model").is_dir():
            lines.append(f"Its model is in {folder / 'model'}.")
            lines += [f"Warning: {text}" for text in rounds_warnings(folder / "model")]
        if (finding := read_finding(folder)) and finding.disagrees:
            lines.insert(0, finding.warning)
        if (folder / CASES).exists():
            lines.append(f"Some cases look mislabelled, or are hard: see {folder / CASES}.")
    joins = [(of, live) for of, live in running_joins(home) if whole_home or of in (run, None)]
    own = [live for of, live in joins if run is None or of in (run, None)]
    lines += [line for live in own for line in _describe_join(live)]
    has_ended = folder and (folder / "model").is_dir() and completed >= state.config.rounds
    if not (own or has_ended or read_service(home)) and (home / JOIN_FOLDER).exists():
        lines.append("Neither `serve` nor `join` is running.")
    for name in ("loss", "validation_loss", "validation_score", "epsilon"):
        if values := [value for each in rounds if (value := getattr(each, name)) is not None]:
            lines.append(f"  {name.replace('_', ' '):<17} {_curve(values)}")
    for of, live in joins:
        if run and of not in (run, None):
            lines += [f"Also run {of}:", *(f"  {line}" for line in _describe_join(live))]
    lines += _describe_service(home) if whole_home else ()
    lines += (_budget(home, each) for each in ledger_folders(home))
    return Status(run, completed, bool(joins), (), (), "\n".join(lines))


def _curve(values: Sequence[float]) -> str:
    low, span = min(values), (max(values) - min(values)) or 1.0
    shown = values[:: -(-len(values) // _LONGEST_CURVE)]
    bars = "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in shown)
    return f"{values[0]:.3f} {bars} {values[-1]:.3f}"


def _budget(home: Path, folder: Path) -> str:
    ledger = read_ledger(folder / LEDGER_FOLDER, folder / LEDGER_WITNESS)
    title = "Privacy budget" + f" of the dataset {folder.name}" * (folder != home)
    if ledger is None or not ledger.entries:
        return f"{title}: the ledger holds no charge."
    policy = load_terms(home)
    cap = f" of {policy.epsilon_cap:g}" if policy.epsilon_cap else ""
    spent = epsilon(ledger.releases(), delta := policy.delta_cap)
    text = f"{title}: all runs have spent epsilon {at_most(spent)}{cap}, at delta {delta:g}."
    if (alone := epsilon(ledger.releases(), delta, alone=True)) > spent:
        text += f" That relies on shared noise. If all other sites collude, it is {at_most(alone)}."
    return text

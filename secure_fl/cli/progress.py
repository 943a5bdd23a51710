"""What `simulate` and `run` show: a live table on a terminal, plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from secure_fl.caveat_sentences import SENTENCES
from secure_fl.caveats import SUMMARY_KEY
from secure_fl.config.text import visible
from secure_fl.errors import InputError, RunStopped
from secure_fl.federation.lines import Lines, count, describe_gaps, describe_start, duration, mean
from secure_fl.federation.progress import (
    Event,
    Listener,
    Notice,
    RoundFinished,
    RoundStarted,
    SiteProgress,
    SiteRound,
    Started,
)
from secure_fl.storage.summary import SiteSummary, Summary

HEADLINES = {
    "dice": "test Dice",
    "accuracy": "test accuracy",
    "balanced_accuracy": "balanced",
    "auc": "AUC",
}
STYLES = {"absent": "red", "capped": "yellow", "finished": "green", "merged": "green"}
RESTING = ("absent", "capped", "finished")


@contextlib.contextmanager
def watching(out: Path) -> Iterator[Listener]:
    """Show a study's events. If it stops once it has begun, the error says how to go on."""
    # Bound to the stream as it is now: an in-process site diverts `sys.stdout` to its own log.
    console, begun = Console(file=sys.stdout, highlight=False, markup=False), False
    with contextlib.ExitStack() as stack:
        show: Listener = Lines()
        if sys.stdout.isatty() and console.is_interactive:
            show = board = Board(console)
            stack.enter_context(Live(board, console=console, refresh_per_second=2, transient=True))

        def listener(event: Event) -> None:
            nonlocal begun
            begun = begun or isinstance(event, Started)
            show(event)

        try:
            yield listener
        except (Exception, KeyboardInterrupt) as error:
            if begun and not isinstance(error, InputError | RunStopped):
                error.add_note(f"Every finished round is stored in {out}: add --resume to go on.")
            raise


class Board:
    """A listener that Rich can draw."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._began = time.monotonic()
        self._rounds = self._completed = 0
        self._heading = "Starting"
        self._seconds: list[float] = []
        self._cohorts: dict[str, int] = {}
        self._activity: dict[str, str] = {}
        self._latest: dict[str, SiteRound] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case Started(cohorts, rounds, completed):
                self._rounds, self._completed = rounds, completed
                self._cohorts = {name: i for i, cohort in enumerate(cohorts) for name in cohort}
                self._console.print(describe_start(event))
            case SiteProgress(site, activity):
                self._activity[site] = activity
            case RoundStarted(round_):
                self._heading = f"Round {round_}/{self._rounds}"
                self._activity |= {
                    site: "training" for site, now in self._activity.items() if now not in RESTING
                }
            case RoundFinished(round_, seconds, _, sites):
                self._completed = round_
                self._seconds.append(seconds)
                self._latest |= sites
                if round_ == self._rounds:
                    self._heading = "Testing and exporting"
            case Notice(text):
                self._console.print(visible(text), style="yellow")

    def __rich__(self) -> RenderableType:
        if not self._cohorts:
            return Text(self._heading)
        line = Table.grid(padding=(0, 2))
        bar = ProgressBar(self._rounds, self._completed, width=24)
        line.add_row(Text(self._heading, style="bold"), bar, self._times())
        return Group(line, self._table())

    def _times(self) -> str:
        elapsed = duration(time.monotonic() - self._began)
        if not self._seconds or self._completed >= self._rounds:
            return elapsed
        left = (mean(self._seconds[-5:]) or 0) * (self._rounds - self._completed)
        return f"{elapsed}, about {duration(left)} left"

    def _table(self) -> Table:
        # With more sites than lines, those in trouble come first.
        names = list(self._cohorts)
        room = max(3, self._console.height - 8)
        if len(names) > room:
            names.sort(key=lambda name: self._activity.get(name) != "absent")
        table = _table([self._row(name) for name in names[:room]])
        if len(names) > room:
            table.caption = f"and {count(len(names) - room, 'more site')}"
        return table

    def _row(self, name: str) -> dict[str, Text | str | None]:
        activity, latest = self._activity.get(name, "waiting"), self._latest.get(name)
        row: dict[str, Text | str | None] = {
            "site": name,
            "cohort": str(self._cohorts[name]),
            "state": Text(f"{activity:<8}", style=STYLES.get(activity, "")),
        }
        if latest is None:
            return row
        judged = len(latest.accepted) + len(latest.rejected)
        accepted = Text(f"{len(latest.accepted)}/{judged}", "yellow" if latest.rejected else "")
        return row | {
            "loss": _figure(latest.loss),
            "val": _figure(latest.validation_score),
            "accepted": accepted if judged else None,
            "epsilon": _figure(latest.epsilon, 2),
            "sent": decimal(latest.bytes_sent),
        }


def print_summary(summary: Summary) -> None:
    """The closing table."""
    for line in describe_gaps(summary.left_out, summary.missed_rounds):
        print(line)
    rows = [_closing_row(name, site, summary) for name, site in summary.sites.items()]
    means = {
        title: _figure(mean(_metric(site, key) for site in summary.sites.values()))
        for key, title in HEADLINES.items()
    }
    if len(rows) > 1 and any(means.values()):
        rows.append({"site": Text("mean", style="bold"), **means})
    # A log is not 80 columns wide, and a name that is cut short cannot be searched for.
    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as drawn:
        console.print(_table(rows))
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
    rounds = f"{summary.rounds_completed} of {count(summary.rounds, 'round')}"
    print(f"{rounds if summary.rounds else 'Evaluated'} in {duration(summary.seconds)}.")
    for line in summary.warning_lines():
        print(line)
    _print_data_warnings(summary)


def _print_data_warnings(summary: Summary) -> None:
    lists = {name: site.metrics.get(SUMMARY_KEY) for name, site in summary.sites.items()}
    for code, sentence in SENTENCES.items():
        if names := [name for name, own in lists.items() if isinstance(own, list) and code in own]:
            print(f"Warning at {', '.join(names)}: {sentence} The site's site.log has the details.")


def _closing_row(name: str, site: SiteSummary, summary: Summary) -> dict[str, Text | str | None]:
    sites, last = summary.sites.values(), summary.rounds_completed
    usual = all(each.status == "finished" and each.rounds == last for each in sites)
    return {
        "site": name,
        "state": None if usual else Text(site.status, style=STYLES.get(site.status, "")),
        "rounds": None if usual else str(site.rounds),
        **{title: _figure(_metric(site, key)) for key, title in HEADLINES.items()},
        "epsilon": _figure(site.epsilon, 2),
        "device": site.device if any(each.device not in ("cpu", None) for each in sites) else None,
        "shared": f"{site.shared_parameters:,}" if site.shared_parameters else None,
        "sent": decimal(site.bytes_sent),
        "received": decimal(site.bytes_received),
    }


def _table(rows: list[dict[str, Text | str | None]]) -> Table:
    """Columns in which no row has a value are left out."""
    widest = max(rows, key=len)
    titles = [title for title in widest if any(row.get(title) for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="left" if title in ("site", "state") else "right")
    for row in rows:
        table.add_row(*(row.get(title) or "" for title in titles))
    return table


def _metric(site: SiteSummary, key: str) -> float | None:
    value = site.metrics.get(key)
    return value if isinstance(value, int | float) else None


def _figure(value: float | None, digits: int = 3) -> str | None:
    return None if value is None else f"{value:.{digits}f}"

"""A study's progress as plain lines, for logs and notebooks."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from secure_fl.config.text import visible
from secure_fl.federation.progress import Event, Notice, Paused, Resumed, RoundFinished, Started


class Lines:
    """A listener that prints a line a round, and whatever needs the operator's attention."""

    def __init__(self, show: Callable[[str], None] | None = None) -> None:
        # Bound now, because a site in this process diverts `sys.stdout` while it works.
        stream = sys.stdout
        self._show = show or (lambda text: print(visible(text), file=stream, flush=True))
        self._rounds = 0

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._rounds = event.rounds
                self._show(describe_start(event))
            case RoundFinished():
                self._show(describe_round(event, self._rounds))
            case Notice(text):
                self._show(text)
            case Paused():
                self._show(describe_pause(event))
            case Resumed():
                self._show("The study goes on.")


def describe_start(event: Started) -> str:
    sites = sum(len(cohort) for cohort in event.cohorts)
    if not event.rounds:
        return f"{count(sites, 'site')}, and no training."
    plan = f"{count(sites, 'site')} in {count(len(event.cohorts), 'cohort')}"
    resuming = f", resuming after round {event.completed}" if event.completed else ""
    return f"{plan}, {count(event.rounds, 'round')}{resuming}."


def describe_pause(event: Paused) -> str:
    return f"Paused, waiting for {', '.join(event.missing)}. {event.reason}".rstrip()


def describe_gaps(left_out: Mapping[str, str], missed: Mapping[str, Sequence[int]]) -> list[str]:
    """The line that comes first in any report of a run that lacked a site, or else no line."""
    fates = {"absent": "has reported no model", "dropped": "was dropped from the study"}
    gaps = [f"{site} {fates[fate]}" for site, fate in left_out.items()]
    gaps += [f"{site} missed {count(len(rounds), 'round')}" for site, rounds in missed.items()]
    return [f"Incomplete: {'; '.join(gaps)}."] if gaps else []


def describe_round(event: RoundFinished, rounds: int) -> str:
    sites = event.sites.values()
    parts = [f"Round {event.round:>{len(str(rounds))}}/{rounds}", f"{event.seconds:5.1f} s"]
    if (loss := mean(site.loss for site in sites)) is not None:
        parts.append(f"loss {loss:.3f}")
    if (score := mean(site.validation_score for site in sites)) is not None:
        parts.append(f"validation {score:.3f}")
    if spent := [site.epsilon for site in sites if site.epsilon is not None]:
        parts.append(f"highest epsilon {max(spent):.2f}")
    if judged := sum(len(site.accepted) + len(site.rejected) for site in sites):
        parts.append(f"{sum(len(site.accepted) for site in sites)}/{judged} sums accepted")
    if event.skipped:
        parts.append(f"no sum from cohort {', '.join(map(str, event.skipped))}")
    return "  ".join(parts)


def mean(values: Iterable[float | None]) -> float | None:
    """The mean over the sites that share the figure. None if no site does."""
    shared = [value for value in values if value is not None]
    return fmean(shared) if shared else None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"

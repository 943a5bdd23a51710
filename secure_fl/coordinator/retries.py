"""What the driver does when a step of the study fails: try again, pause, or stop."""

from collections.abc import Callable
from typing import Literal, TypeVar

from secure_fl.coordinator.parties import Parties, Setback
from secure_fl.errors import RunStopped
from secure_fl.federation.progress import Listener, Notice, Paused, Resumed

ATTEMPTS = 3
_NO_SUM = (
    "has no sum, though every site is there, and is tried until it has. If that lasts, run "
    "`secure-fl audit` on this folder, and ask the sites what their logs say."
)
_WAYS_OUT = (
    "If a site is gone for good, drop it from `sites` and go on with --resume, or have each of "
    "the others end its run with `secure-fl finish`."
)

_T = TypeVar("_T")


class SitesMissing(Setback):
    """Too few sites are there."""


class SitesHoldBack(Exception):
    """Sites' own rules allow no sum, and trying again at once would not help."""

    def __init__(self, reasons: dict[str, str]) -> None:
        self.sites = tuple(reasons)
        super().__init__(" ".join(f"Site {site} {reason}" for site, reason in reasons.items()))


class Retries:
    def __init__(self, parties: Parties, listener: Listener) -> None:
        self._parties, self._listener = parties, listener
        self._pause: Paused | None = None

    def keep_trying(self, what: str, attempt: Callable[[bool], _T]) -> _T:
        """Call `attempt`, which is told whether it is a repeat, until it succeeds.

        Raises `RunStopped` after a few failures. A driver that `waits_for_sites` pauses instead.
        """
        parties, tries, failures, warned = self._parties, 0, 0, False
        while True:
            tries += 1
            try:
                return attempt(tries > 1)
            except SitesHoldBack as held:
                if not parties.waits_for_sites:
                    raise self._stopped(f"{what.lower()} can have no sum. {held}") from None
                self.pause(held.sites, str(held))
                continue
            except Setback as setback:
                cause, waits = (
                    str(setback),
                    parties.waits_for_sites and isinstance(setback, SitesMissing),
                )
            # A step is never taken twice in one epoch, so that no pad is used twice.
            parties.epoch = ()
            if waits:
                if not (parties.missing() or warned):
                    warned = True
                    self._listener(Notice(f"{what} {_NO_SUM}"))
                if tries > 1:
                    self.pause(parties.missing(), f"{parties.absences()} {_WAYS_OUT}".strip())
            elif (failures := failures + 1) < ATTEMPTS:
                self._listener(Notice(f"{what} is tried again, since {cause}."))
            else:
                raise self._stopped(f"{what.lower()} failed {ATTEMPTS} times: {cause}.")

    def pause(self, missing: tuple[str, ...], reason: str) -> None:
        """Say who is awaited, unless that has been said, and let some time pass."""
        causes = {site: self._cause(site) for site in missing}
        if missing and (pause := Paused(missing, reason, causes)) != self._pause:
            self._pause = pause
            self._listener(pause)
        self._parties.idle()

    def go_on(self) -> None:
        if self._pause:
            self._pause = None
            self._listener(Resumed())

    def _cause(self, site: str) -> Literal["fault", "suspended", "holding_back", "aside"]:
        if site in self._parties.aside:
            return "aside"
        if site in self._parties.suspended:
            return "suspended"
        return "holding_back" if site in self._parties.present else "fault"

    def _stopped(self, text: str) -> RunStopped:
        state = self._parties.state
        sentences = [text, self._parties.absences()]
        if state.status == "starting":
            return RunStopped(" ".join(filter(None, [*sentences, "Fix that, and start again."])))
        if any(map(state.config.dp_at, state.config.site_names)):
            sentences.append(
                "No round is charged twice. A site has lost this round's privacy budget only if "
                "it failed in the middle of training."
            )
        sentences.append(f"Fix that, and go on after round {state.completed} with --resume.")
        return RunStopped(" ".join(filter(None, sentences)))

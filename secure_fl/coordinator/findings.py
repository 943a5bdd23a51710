"""The driver's part when a site finds its own labels wrong: it only relays and tells."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from secure_fl.config.history import LABELS_DISAGREE
from secure_fl.coordinator.explanations import HELD_BACK
from secure_fl.coordinator.parties import Parties, Setback
from secure_fl.coordinator.retries import SitesHoldBack
from secure_fl.federation.aggregator_steps import RecordFindings
from secure_fl.federation.progress import Listener, Notice
from secure_fl.federation.steps import StatePosition
from secure_fl.files.records import StorageError
from secure_fl.storage.finding import read_finding
from secure_fl.storage.run_state import SITES

_NO_SUM = (
    "The others can go on without it only under `absence: continue`, with at least three sites "
    "left in its cohort, and within their policies' `member_changes`."
)


class Findings:
    """`summarise` writes the summary of the run so far."""

    def __init__(
        self, parties: Parties, out: Path, listener: Listener, summarise: Callable[[], None]
    ) -> None:
        self._summarise = summarise
        self._parties, self._out, self._listener = parties, out, listener
        self._told: dict[str, str] = {}
        self._recorded: tuple[str, ...] = ()

    def signed(self) -> tuple[str, ...]:
        """The newest statement of each site that has ever stood aside."""
        return tuple(each.finding for each in self._parties.latest.values() if each.finding)

    def ask_again(self) -> None:
        """A site that stands aside has no part in a round, so its return must be asked for."""
        parties = self._parties
        list(parties.ask_sites(StatePosition(), [s for s in parties.present if s in parties.aside]))

    def require_a_sum(self) -> None:
        """Raise `SitesHoldBack` if sites that stand aside leave no cohort complete."""
        parties = self._parties
        rounds_left = parties.turn.round <= parties.state.config.rounds
        if parties.aside and rounds_left and not (parties.members() or parties.sums_are_over):
            reason = f"{HELD_BACK['aside']} {_NO_SUM}"
            raise SitesHoldBack(dict.fromkeys(sorted(parties.aside), reason))

    def report(self) -> None:
        """Say what has changed, and have the aggregator journal the sites' own statements."""
        for site, reply in self._parties.latest.items():
            if reply.finding and self._told.get(site) != reply.finding:
                if reply.position.at_fault or site in self._told:
                    self._listener(Notice(self._describe(site)))
                self._told[site] = reply.finding
        if (signed := self.signed()) != self._recorded:
            self._summarise()
            with contextlib.suppress(Setback):
                self._parties.open_aggregator()
                self._parties.ask_aggregator(RecordFindings(findings=signed))
                self._recorded = signed

    def _describe(self, site: str) -> str:
        position = self._parties.latest[site].position
        if not position.at_fault:
            return f"{site} has put right what it found, and returns."
        then = "It stands aside" if position.onward == "aside" else "Its model says so"
        text = f"{site} reports `{LABELS_DISAGREE}`. {then}, and its operator has been told why."
        if self._parties.state.simulated:
            # A simulated site's folder is on this machine, and this text names no patient.
            with contextlib.suppress(StorageError):
                finding = read_finding(self._out / SITES / site)
                text += f" {finding.text}" if finding else ""
        return text

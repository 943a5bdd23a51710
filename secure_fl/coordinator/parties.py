"""The driver's view of who is there: starting parties, losing them, and letting them rejoin."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from secure_fl.coordinator.dispatch import Dispatcher, Ticket
from secure_fl.errors import RunError, SecureFLError
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import LOST, MEANINGS, Code
from secure_fl.federation.messages import (
    AggregatorReply,
    FailedTag,
    Reply,
    SiteReply,
)
from secure_fl.federation.progress import Listener, Notice, SiteProgress
from secure_fl.federation.site_log import LOG, PROBLEM
from secure_fl.federation.steps import AggregatorStep, OpenAggregator, OpenSite, SiteStep
from secure_fl.federation.transport import AGGREGATOR, Handle
from secure_fl.storage.run_state import SITES, RunState

_FATAL: frozenset[Code] = frozenset({"config", "ledger", "mismatch"})
"""Going on without the site would only hide these from the operator."""


class Setback(Exception):
    """What was under way is lost, but may succeed if it is tried again."""


class Parties:
    """`state` is the last stored round, which is what a party that starts is told."""

    def __init__(
        self, state: RunState, out: Path, dispatcher: Dispatcher, listener: Listener
    ) -> None:
        self.state, self._config = state, state.config
        self._out, self._dispatcher, self._listener = out, dispatcher, listener
        self._deadlines = state.config.deadlines
        self._present: set[str] = set()
        self._opening: dict[str, Ticket[SiteReply]] = {}
        self._absences: dict[str, str] = {}
        self._aggregator_open = False
        self.epoch_is_good = False
        self.opened: dict[str, SiteReply] = {}
        self.latest: dict[str, SiteReply] = {}
        self.capped: set[str] = set()

    @property
    def present(self) -> tuple[str, ...]:
        return tuple(site for site in self._config.site_names if site in self._present)

    @property
    def training(self) -> tuple[str, ...]:
        return tuple(site for site in self.present if site not in self.capped)

    @property
    def budgets_spent(self) -> bool:
        return len(self.capped) == len(self._config.sites)

    def complete_cohorts(self, sites: Iterable[str]) -> list[int]:
        """The cohorts whose members are all among `sites`, and all have privacy budget left."""
        there = set(sites) - self.capped
        return [c for c, cohort in enumerate(self._config.summed_cohorts) if there >= set(cohort)]

    def absences(self) -> str:
        """A sentence for each absent site, saying why."""
        return " ".join(text for site, text in self._absences.items() if site not in self._present)

    def open_sites(self, *, strict: bool = False, patient: bool = False) -> None:
        """Start every absent site. With `strict`, one that refuses ends the run.

        Unless `patient`, a slow start holds up nobody for long: the site joins in a later round.
        """
        begun = [site for site in self._config.site_names if self._begin_opening(site)]
        patient = patient or not self.complete_cohorts(self._present)
        patience = float("inf") if patient else self._deadlines.message if begun else 0.0
        for ticket in self._dispatcher.as_done(self._opening.values(), patience):
            site, reply = ticket.party, ticket.reply
            del self._opening[site]
            if strict and reply.code != "ok" and reply.code not in LOST:
                raise self._error(site, reply)
            if self._hear(ticket):
                self._present.add(site)
                self.opened[site], self.epoch_is_good = reply, False
                self._listener(SiteProgress(site, "ready"))

    def _begin_opening(self, site: str) -> bool:
        if site in self._present or site in self._opening:
            return False
        state, seconds = self.state, self._deadlines.start
        request = OpenSite(
            run=state.run,
            config=without_paths(self._config),
            completed=state.completed,
            held=state.held.get(site, 0),
        )
        self._opening[site] = self._dispatcher.submit(site, request, (), seconds, SiteReply)
        self._listener(SiteProgress(site, "loading"))
        return True

    def open_aggregator(self) -> None:
        if self._aggregator_open:
            return
        if not self.opened:
            raise Setback("no site is there")
        # The driver knows no key. Any site that has pinned other ones is named in the handshake.
        rosters = Counter(tuple(sorted(reply.roster.items())) for reply in self.opened.values())
        request = OpenAggregator(
            run=self.state.run,
            config=without_paths(self._config),
            completed=self.state.completed,
            roster=dict(rosters.most_common(1)[0][0]),
        )
        seconds = self._deadlines.start
        self.settle([self._dispatcher.submit(AGGREGATOR, request, (), seconds, AggregatorReply)])
        self._aggregator_open = True

    def ask_sites(
        self,
        step: SiteStep,
        parcels: Sequence[Handle] = (),
        *,
        sites: Sequence[str] | None = None,
        seconds: float | None = None,
    ) -> Iterator[Ticket[SiteReply]]:
        """The answers as they come. A site that gives none is absent from then on."""
        seconds = seconds or self._deadlines.message
        tickets = [
            self._dispatcher.submit(site, step, parcels, seconds, SiteReply)
            for site in (self.present if sites is None else sites)
        ]
        return filter(self._hear, self._dispatcher.as_done(tickets))

    def tell_aggregator(
        self, step: AggregatorStep, parcels: Sequence[Handle] = ()
    ) -> Ticket[AggregatorReply]:
        """Queue a step without waiting for it. Pass the ticket to `settle`."""
        seconds = self._deadlines.message
        return self._dispatcher.submit(AGGREGATOR, step, parcels, seconds, AggregatorReply)

    def ask_aggregator(
        self, step: AggregatorStep, parcels: Sequence[Handle] = ()
    ) -> Ticket[AggregatorReply]:
        ticket = self.tell_aggregator(step, parcels)
        self.settle([ticket])
        return ticket

    def settle(self, tickets: Sequence[Ticket[AggregatorReply]]) -> None:
        """Wait for the aggregator, and raise `Setback` if it is lost."""
        failures = [t.reply for t in self._dispatcher.as_done(tickets) if t.reply.code != "ok"]
        if not failures:
            return
        self._aggregator_open = self.epoch_is_good = False
        reply = failures[0]
        meaning = MEANINGS[reply.code]
        if reply.code == "mismatch":
            raise meaning.error(f"{reply.detail}.")
        if reply.code in ("disk_full", "damaged", "identity", "config"):
            raise RunError(f"the aggregator cannot go on: {reply.detail}")
        raise Setback(f"the aggregator {meaning.text} {reply.detail}".rstrip(". "))

    def _hear(self, ticket: Ticket[SiteReply]) -> bool:
        """Take note of a site's reply, and say whether it is still there."""
        site, reply = ticket.party, ticket.reply
        if reply.code != "ok":
            self._lose(site, reply)
            return False
        sent = reply.bytes_sent + ticket.reply_size
        self.latest[site] = reply.model_copy(update={"bytes_sent": sent})
        if reply.failed_tag:
            self.epoch_is_good = False
            self._listener(Notice(self._describe_failed_tag(site, reply.failed_tag)))
        if reply.capped and site not in self.capped:
            self.capped.add(site)
            self._listener(SiteProgress(site, "capped"))
            self._listener(
                Notice(f"{site} has spent its privacy budget, and its cohort gives no more sums.")
            )
        return True

    def _lose(self, site: str, reply: Reply) -> None:
        error = self._error(site, reply)
        # Simulated sites share the driver's disk.
        if reply.code in _FATAL or (reply.code == "disk_full" and self.state.simulated):
            raise error
        self._present.discard(site)
        self._listener(SiteProgress(site, "absent"))
        text = f"S{str(error)[1:]}"
        if self._absences.get(site) != text:
            self._absences[site] = text
            self._listener(Notice(f"{text} Its cohort is skipped until it is back."))

    def _error(self, site: str, reply: Reply) -> SecureFLError:
        meaning = MEANINGS[reply.code]
        resources = self._config.site(site).resources or self._config.resources
        text = f"site {reply.about or site} {meaning.text.format(device=resources.wanted_device)}"
        if reply.code in LOST or reply.about:
            return meaning.error(text)
        if not self.state.simulated:
            return meaning.error(f"{text} See {LOG} in that site's own folder.")
        # A simulated site's folder is on this machine, and this file never names a patient.
        folder = self._out / SITES / site
        with contextlib.suppress(OSError):
            if reply.code in ("config", "ledger", "damaged", "policy_file", "identity"):
                return meaning.error(f"site {site}: {(folder / PROBLEM).read_text('utf-8')}")
        return meaning.error(f"{text} See {folder / LOG}.")

    def _describe_failed_tag(self, site: str, failure: FailedTag) -> str:
        what = "the votes" if failure.cohort is None else f"cohort {failure.cohort}"
        then = "It will not decrypt that sum again." if failure.banned else "A new epoch follows."
        return (
            f"At {site}, the sum of {what} failed its tag, so the aggregator or a site in that "
            f"sum is at fault. {then}"
        )

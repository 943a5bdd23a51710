"""The driver's view of who is there: starting parties, losing them, and letting them rejoin."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from secure_fl.coordinator.dispatch import Dispatcher, Ticket
from secure_fl.coordinator.explanations import (
    describe_failed_tag,
    describe_loss,
    describe_restored,
    site_error,
)
from secure_fl.coordinator.folder import full_disk
from secure_fl.coordinator.members import Rests, choose_members
from secure_fl.coordinator.suspension import suspended
from secure_fl.errors import RunError
from secure_fl.federation.aggregator_steps import AggregatorReply, AggregatorStep, OpenAggregator
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import LOST, Code
from secure_fl.federation.meanings import GPU_UNUSABLE, MEANINGS
from secure_fl.federation.messages import Reply, SiteReply
from secure_fl.federation.programme import Programme
from secure_fl.federation.progress import Listener, Notice, SiteProgress
from secure_fl.federation.steps import OpenSite, SiteStep
from secure_fl.federation.transport import AGGREGATOR, Handle
from secure_fl.protocol.sums import Turn
from secure_fl.storage.run_state import RunState

PAUSE_SECONDS = 30.0
"""How long a paused study lets pass before it looks again."""

_FATAL: frozenset[Code] = frozenset({"config", "ledger", "mismatch"})
"""Going on without the site would only hide these from the operator."""


class Setback(Exception):
    """What was under way is lost, but may succeed if it is tried again."""


class Parties:
    """`state` is the last stored round, which is what a party that starts is told.

    A driver that `waits_for_sites` sets them no deadline, since its transport knows whether they
    are alive, and it waits for a site that refuses as for one that is away.
    """

    def __init__(
        self,
        state: RunState,
        out: Path,
        dispatcher: Dispatcher,
        listener: Listener,
        waits_for_sites: bool = False,
    ) -> None:
        self.state, self._config, self.waits_for_sites = state, state.config, waits_for_sites
        self._out, self._dispatcher, self._listener = out, dispatcher, listener
        self._deadlines = state.config.deadlines
        self._present: set[str] = set()
        self._opening: dict[str, Ticket[SiteReply]] = {}
        self._absences: dict[str, str] = {}
        self._aggregator_open = False
        self._rests = Rests()
        self.suspended: frozenset[str] = frozenset()
        self.epoch: tuple[str, ...] = ()
        """The sites that share the current epoch's keys. Empty when a new epoch is needed."""
        self.opened: dict[str, SiteReply] = {}
        self.latest: dict[str, SiteReply] = {}
        self.capped: set[str] = set()
        """The sites that have said at some point that their privacy budget is spent."""
        self.programme = Programme(state.config)
        self.turn = Turn(state.completed + 1, 0)
        """The turn that the sites are about to play, as far as the driver knows."""
        self.fresh_losses: dict[str, str] = {}
        """For each site that has just lost a charged round, the cause and the cost."""

    @property
    def present(self) -> tuple[str, ...]:
        return tuple(site for site in self._config.site_names if site in self._present)

    @property
    def some_are_opening(self) -> bool:
        return bool(self._opening)

    @property
    def playing(self) -> tuple[str, ...]:
        """The sites of the epoch that are still there."""
        return tuple(site for site in self.epoch if site in self._present)

    @property
    def training(self) -> tuple[str, ...]:
        return tuple(site for site in self.playing if site not in self._done | self.aside)

    @property
    def aside(self) -> set[str]:
        """The sites that have found their own labels or weights at fault, and wait for a remedy."""
        at = ((site, reply.position) for site, reply in self.latest.items())
        return {site for site, each in at if each.onward == "aside" and each.turn < self.turn}

    @property
    def _done(self) -> set[str]:
        """The sites that will train no further."""
        at = ((site, reply.position) for site, reply in self.latest.items())
        return {s for s, p in at if p.onward in ("capped", "finished") and p.turn < self.turn}

    @property
    def sums_are_over(self) -> bool:
        """Whether no sum is to be expected, even with every site there."""
        done = self._done
        return not self._config.merge_rule.uploads or all(
            len(set(cohort) - done) < self._fewest(cohort) for cohort in self._config.summed_cohorts
        )

    def members(self, sites: Collection[str] | None = None) -> dict[int, tuple[str, ...]]:
        """The members of each sum that `sites` can give. By default, the sites present."""
        able = set(self._present if sites is None else sites) - self.suspended
        able -= self._done | self.aside
        chosen = (self._members(cohort, able) for cohort in self._config.summed_cohorts)
        return {index: members for index, members in enumerate(chosen) if members}

    def groups(self, turn: Turn) -> dict[int | None, tuple[str, ...]]:
        """The members of each sum that the sites of the epoch can give in this turn."""
        if not self.programme.kind(turn).everyone:
            return dict(self.members(self.playing).items())
        return {None: self.playing} if len(self.playing) == len(self._config.sites) else {}

    def wanted(self) -> tuple[str, ...]:
        """The sites that belong in the epoch. One whose cohort gives no sum opens the others'."""
        cohorts, kind = self._config.summed_cohorts, self.programme.kind(self.turn)
        chosen = {} if kind.everyone and not kind.settles else self.members()
        left_out = {s for c, members in chosen.items() for s in cohorts[c] if s not in members}
        return tuple(site for site in self.present if site not in left_out | self.suspended)

    def vouchers(self) -> dict[str, str]:
        """The sites' signatures of the survey's plan."""
        replies = (*self.opened.items(), *self.latest.items())
        return self.state.vouchers | {site: each.voucher for site, each in replies if each.voucher}

    def missing(self) -> tuple[str, ...]:
        there = self._present - self.suspended
        return tuple(site for site in self._config.site_names if site not in there)

    def given_up(self) -> bool:
        """Whether every site that is not there has been waited for, and has failed to come."""
        return {*self._absences, *self._present} >= set(self._config.site_names)

    def absences(self) -> str:
        """A sentence for each site that is absent or suspended, saying why."""
        texts = [text for site, text in self._absences.items() if site not in self._present]
        return " ".join([*texts, *(f"Site {s} is suspended." for s in sorted(self.suspended))])

    def read_suspensions(self) -> None:
        before, self.suspended = self.suspended, suspended(self._out) & {*self._config.site_names}
        for site in sorted(before ^ self.suspended):
            now = "is suspended" if site in self.suspended else "is no longer suspended"
            self._listener(Notice(f"{site} {now}."))

    def merged(self, site: str, sent: bool) -> None:
        if sent:
            self._rests.merged(site)
        else:
            self._rests.failed(site, self.turn.round)

    def idle(self) -> None:
        self._dispatcher.idle(PAUSE_SECONDS)

    def open_sites(self, *, strict: bool = False, everyone: bool = False) -> None:
        """Start every absent site. With `strict`, one that refuses ends the run.

        Unless `everyone` is needed, a slow start holds up nobody for long: it joins a later round.
        """
        begun = [site for site in self._config.site_names if self._begin_opening(site)]
        patience = self._deadlines.message if begun else 0.0
        if everyone or not self.members():
            patience = PAUSE_SECONDS if self.waits_for_sites else math.inf
        for ticket in self._dispatcher.as_done(self._opening.values(), patience):
            site, reply = ticket.party, ticket.reply
            del self._opening[site]
            if (
                strict
                and not self.waits_for_sites
                and reply.code != "ok"
                and reply.code not in LOST
            ):
                raise site_error(self.state, self._out, site, reply)
            if self._hear(ticket):
                self._present.add(site)
                if reply.gpu_unusable and not self.opened.get(site, SiteReply()).gpu_unusable:
                    self._listener(Notice(f"{site} {GPU_UNUSABLE}"))
                self.opened[site] = reply
                if reply.round < (held := self.state.held.get(site, 0)):
                    self._listener(Notice(describe_restored(site, reply.round, held)))
                if site in self.epoch:
                    self.epoch = ()
                self._listener(SiteProgress(site, "ready"))

    def open_aggregator(self) -> None:
        if self._aggregator_open:
            return
        request = OpenAggregator(
            run=self.state.run,
            config=without_paths(self._config),
            completed=self.state.completed,
            roster=self._roster(),
        )
        seconds = self._deadlines.start
        self.settle([self._dispatcher.submit(AGGREGATOR, request, (), seconds, AggregatorReply)])
        self._aggregator_open = True

    def ask_sites(
        self,
        step: SiteStep,
        sites: Sequence[str],
        parcels: Sequence[Handle] | Mapping[str, Sequence[Handle]] = (),
        seconds: float | None = None,
    ) -> Iterator[Ticket[SiteReply]]:
        """The answers as they come. A site that gives none is absent from then on.

        `parcels` are the same for all, or given by site.
        """
        seconds = math.inf if self.waits_for_sites else seconds or self._deadlines.message
        given = parcels if isinstance(parcels, Mapping) else dict.fromkeys(sites, parcels)
        tickets = [
            self._dispatcher.submit(site, step, given.get(site, ()), seconds, SiteReply)
            for site in sites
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
        self._aggregator_open, self.epoch = False, ()
        reply = failures[0]
        meaning = MEANINGS[reply.code]
        if reply.code == "mismatch":
            raise meaning.error(f"{reply.detail}.")
        if reply.code == "disk_full":
            raise full_disk(self._out)
        if reply.code in ("damaged", "identity", "config"):
            raise RunError(f"the aggregator cannot go on: {reply.detail}")
        raise Setback(f"the aggregator {meaning.text} {reply.detail}".rstrip(". "))

    def _members(self, cohort: tuple[str, ...], able: set[str]) -> tuple[str, ...]:
        if self._config.absence == "wait":
            return cohort if able >= set(cohort) else ()
        # Those that have come furthest know best who the members last were.
        replies = sorted(self.latest.items(), key=lambda each: each[1].position.turn)
        said = {s: reply.attendance for s, reply in replies if s in cohort and reply.attendance}
        left = min((each.changes_left for each in said.values()), default=0)
        round_ = self.state.completed + 1
        fresh = {site for site in able if not self._rests.resting(site, round_, left)}
        return choose_members(cohort, fresh, said) or choose_members(cohort, able, said)

    def _fewest(self, cohort: tuple[str, ...]) -> int:
        replies = (self.latest.get(site) for site in cohort)
        said = [reply.attendance.fewest for reply in replies if reply and reply.attendance]
        return max(said, default=len(cohort))

    def _roster(self) -> dict[str, str]:
        """The study's keys, or else those that most sites have pinned. Each checks for itself."""
        keys = {site.name: site.key for site in self._config.sites if site.key}
        if len(keys) == len(self._config.sites) and not self.state.simulated:
            return keys
        if not self.opened:
            raise Setback("no site is there")
        rosters = Counter(tuple(sorted(reply.roster.items())) for reply in self.opened.values())
        return dict(rosters.most_common(1)[0][0])

    def _begin_opening(self, site: str) -> bool:
        if site in self._present or site in self._opening:
            return False
        state, seconds = self.state, math.inf if self.waits_for_sites else self._deadlines.start
        request = OpenSite(
            run=state.run,
            config=without_paths(self._config),
            vouchers=self.vouchers(),
        )
        self._opening[site] = self._dispatcher.submit(site, request, (), seconds, SiteReply)
        self._listener(SiteProgress(site, "loading"))
        return True

    def _hear(self, ticket: Ticket[SiteReply]) -> bool:
        """Take note of a site's reply, and say whether it is still there."""
        site, reply = ticket.party, ticket.reply
        if reply.code != "ok":
            self._lose(site, reply)
            return False
        before, sent = self.latest.get(site), reply.bytes_sent + ticket.reply_size
        self.latest[site] = reply.model_copy(update={"bytes_sent": sent})
        if reply.lost_rounds > (before.lost_rounds if before else 0):
            cost = describe_loss(site, reply.lost_rounds, self._config.rounds)
            self._listener(Notice(cost))
            if before:
                self.fresh_losses[site] = f"{self._absences.get(site, '')} {cost}".strip()
        if reply.failed_tag:
            self._listener(Notice(describe_failed_tag(site, reply.failed_tag)))
        if reply.position.onward == "finished" and site in self.state.capped:
            self.capped.add(site)
        if reply.position.onward == "capped" and site not in self.capped:
            self.capped.add(site)
            self._listener(SiteProgress(site, "capped"))
            self._listener(Notice(f"{site} has spent its privacy budget, and uploads no more."))
        return True

    def _lose(self, site: str, reply: Reply) -> None:
        error = site_error(self.state, self._out, site, reply)
        fatal = reply.code == "mismatch" if self.waits_for_sites else reply.code in _FATAL
        # Simulated sites share the driver's disk.
        if fatal or (reply.code == "disk_full" and self.state.simulated):
            raise error
        if site in self._present and reply.code != "not_open":
            self._rests.failed(site, self.state.completed + 1)
        self._present.discard(site)
        self._listener(SiteProgress(site, "absent"))
        text = f"S{str(error)[1:]}"
        if self._absences.get(site) != text:
            self._absences[site] = text
            then = "Its cohort is skipped until it is back."
            if self._config.absence == "continue":
                then = "Its cohort goes on without it, if enough sites are left."
            self._listener(Notice(f"{text} {then}"))

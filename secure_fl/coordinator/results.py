"""The driver's part in a study's results, once the sites have exported their models."""

import math
from pathlib import Path

from secure_fl.coordinator.epochs import shake_hands
from secure_fl.coordinator.parties import Parties, Setback
from secure_fl.coordinator.retries import ATTEMPTS, Retries
from secure_fl.federation import aggregator_steps as hub
from secure_fl.federation.programme import RESULTS_SLOT
from secure_fl.federation.progress import Listener, Notice
from secure_fl.federation.steps import Pool
from secure_fl.federation.transport import Handle
from secure_fl.liveness import Clock
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import LAST_SLOT
from secure_fl.results.compose import compose
from secure_fl.results.report import read_results, write_results
from secure_fl.results.sums import Figures
from secure_fl.storage.summary import read_summary

_SENT_BEFORE = (
    "began to pool the results with other sites or other patients, and two such totals could be "
    "subtracted from each other. Undo that change and use --resume. If no scores were summed yet, "
    "a new study with `rounds: 0` and `results.of_run` can also give them."
)


class _NoResults(Exception):
    """Trying again at once would not help. `sites` are those that were not there."""

    def __init__(self, text: str, sites: tuple[str, ...] = ()) -> None:
        super().__init__(text)
        self.sites = sites


class Pooling:
    def __init__(
        self, parties: Parties, retries: Retries, out: Path, listener: Listener, elapsed: Clock
    ) -> None:
        self._parties, self._retries, self._out = parties, retries, out
        self._config, self._listener, self._elapsed = parties.state.config, listener, elapsed

    def release(self, everyone: bool) -> tuple[str, tuple[str, ...]] | None:
        """Get what the study releases. If the results fail, return why, and who was not there."""
        if not (wanted := self._config.results):
            return None
        if wanted.release_model:
            self._retries.keep_trying("The release of the global model", self._fetch_model)
        try:
            if everyone:
                self._pool(wanted.against_alone)
        except _NoResults as failure:
            return f"every site has finished, but there are no results: {failure}", failure.sites
        return None

    def _fetch_model(self, again: bool) -> None:
        """Two sites suffice, so a lost site does not keep the model from the coordinator."""
        parties, seconds = self._parties, self._config.deadlines.round
        parties.open_sites()
        parties.open_aggregator()
        holders = [site for site in parties.present if parties.latest[site].position.endorsed]
        parcels = [
            each.take() for each in parties.ask_sites(Pool(model=True), holders, (), seconds)
        ]
        if not parties.ask_aggregator(hub.TakeRelease(model=True), parcels).reply.released:
            self._listener(Notice("The global model is not released, since no two sites sent it."))

    def _pool(self, trains: bool) -> None:
        """Write results.json, or raise `_NoResults`. A lost site is awaited for a while."""
        parties, patience, failures = self._parties, self._config.deadlines.round, 0
        done = read_results(self._out)
        if done and (done.run, done.rounds) == (parties.state.run, self._config.rounds):
            return
        also = " Each first trains a model alone." * trains
        self._listener(Notice(f"The sites pool their results.{also}"))
        end, cause = math.inf, ""
        while failures < ATTEMPTS:
            parties.open_sites(everyone=True)
            absent = tuple(site for site in self._config.site_names if site not in parties.present)
            if absent and parties.waits_for_sites:
                end = min(end, self._elapsed() + patience)
                if self._elapsed() >= end and not parties.some_are_opening:
                    break
                self._retries.pause(absent, f"The results need every site. {parties.absences()}")
                continue
            try:
                if absent:
                    raise Setback("they need every site")
                self._retries.go_on()
                figures = Figures.model_validate_json(self._sum_up())
                warnings = tuple(read_summary(self._out).warning_lines())
                results = compose(self._config, figures, parties.state.run, warnings)
                return write_results(self._out, results)
            except Setback as setback:
                failures, cause = failures + 1, f"{setback}. "
        why = f"{cause or 'they need every site. '}{parties.absences()}".strip()
        raise _NoResults(f"{why} Fix that, and use --resume.", absent)

    def _sum_up(self) -> str:
        """One attempt, in an epoch of its own. The sites decide how many sums there are."""
        parties, sites = self._parties, self._config.site_names
        parties.open_aggregator()
        parties.epoch = shake_hands(parties, sites)
        total: list[Handle] = []
        for slot in range(RESULTS_SLOT, LAST_SLOT):
            tickets = list(
                parties.ask_sites(Pool(), parties.epoch, total, self._config.deadlines.round)
            )
            if bound := [each.party for each in tickets if each.reply.readiness == "regrouped"]:
                raise _NoResults(f"{', '.join(bound)} {_SENT_BEFORE}")
            if len(tickets) < len(sites):
                raise Setback("a site was lost")
            parcels = [ticket.take() for ticket in tickets]
            if any(ticket.reply.readiness == "finished" for ticket in tickets):
                if figures := parties.ask_aggregator(hub.TakeRelease(), parcels).reply.released:
                    return figures
                raise Setback("the sites did not all sign the same figures")
            parties.ask_aggregator(hub.StartTurn(turn=Turn(self._config.rounds, slot)))
            parties.ask_aggregator(hub.Add(), parcels)
            if not parties.ask_aggregator(hub.CloseTurn()).reply.cohorts:
                break
            total = [parties.ask_aggregator(hub.GiveSum(cohort=None, to=sites)).take()]
        raise Setback("the sites' uploads gave no sum")

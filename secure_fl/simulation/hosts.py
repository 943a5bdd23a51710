"""The host of a simulation, whose sites live in the output folder and may crash or be slow."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.federation.codes import Refusal
from secure_fl.federation.host import Host, Party
from secure_fl.federation.messages import Reply
from secure_fl.federation.steps import OpenSite, SiteStep, Train
from secure_fl.federation.transport import Parcel
from secure_fl.storage.run_state import SITES

if TYPE_CHECKING:
    from secure_fl.gate.party import Site
    from secure_fl.jobs.factories import Workshop

# Sites and faults are imported where they are used, so that a worker that hosts only the
# aggregator never loads torch.


def simulated_host(
    out: Path, workshop: "Workshop | None" = None, own_process: bool = False
) -> Host:
    """A host for every party of the simulation in `out`."""
    return Host(_SimulatedSites(out, workshop), aggregator_in(out), own_process)


def simulated_workshop(**changes: Any) -> "Workshop":
    """The workshop of a simulated site, with `changes` to its fields."""
    from secure_fl.jobs.factories import Workshop
    from secure_fl.simulation.faulty_learner import FaultyLearner

    return replace(Workshop(learner=FaultyLearner), **changes)


class _SimulatedSites:
    def __init__(self, out: Path, workshop: "Workshop | None") -> None:
        self._out, self._workshop = out, workshop

    def home(self, name: str) -> Path:
        return self._out / SITES / name

    def open(self, name: str, request: OpenSite) -> Party:
        from secure_fl.gate.party import Site

        workshop = self._workshop or simulated_workshop()
        site = Site(name, request, self.home(name), workshop, simulated=True)
        return _UnreliableSite(site, name, StudyConfig.model_validate(request.config))


class _UnreliableSite:
    """A real site that crashes before training, or is late after it, as its `fault` says."""

    def __init__(self, site: "Site", name: str, config: StudyConfig) -> None:
        self._site, self._config, self._entry = site, config, config.site(name)
        self.journal = site.journal

    def opened(self) -> Reply:
        return self._site.opened()

    def handle(self, step: SiteStep, parcels: Sequence[Parcel]) -> tuple[Reply, Parcel]:
        fault = self._fault(step) if isinstance(step, Train) else None
        if fault == "crash":
            raise Refusal("died", "A simulated crash.")
        reply, parcel = self._site.handle(step, parcels)
        # Nothing sleeps, since other sites may share the worker.
        return reply.model_copy(update={"code": "late"}) if fault == "slow" else reply, parcel

    def close(self) -> None:
        self._site.close()

    def _fault(self, step: Train) -> str | None:
        from secure_fl.simulation.faults import fires

        fault = self._entry.fault
        # A fault that comes by chance has passed by the time the round is repeated.
        if not fault or (step.repeat and fault.probability < 1):
            return None
        return fires(self._config, self._entry, step.round)

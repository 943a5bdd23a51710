"""The host of a simulation, whose sites live in the output folder and may crash or be slow."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.federation import work
from secure_fl.federation.codes import Refusal
from secure_fl.federation.host import Host, Party
from secure_fl.federation.messages import Reply
from secure_fl.federation.programme import UPDATE
from secure_fl.federation.steps import Contribute, OpenSite, Parcel, SiteStep
from secure_fl.protocol.position import read_position
from secure_fl.protocol.wire import parse
from secure_fl.storage.run_state import SITES

# Gates, jobs and faults are imported where they are used, so that a worker that hosts only the
# aggregator loads neither torch nor the code that decrypts.
if TYPE_CHECKING:
    from secure_fl.gate.site import Gate


def simulated_host(
    out: Path, job: Callable[[StudyConfig], work.Job] | None = None, own_process: bool = False
) -> Host:
    """A host for every party of the simulation in `out`. Each job shares its gate's process."""
    return Host(_SimulatedSites(out, job or partial(_job, own_process)), aggregator_in(out))


def _job(own_process: bool, config: StudyConfig) -> work.Job:
    from secure_fl.simulation.job import SimulatedJob

    return SimulatedJob(own_process)


class _SimulatedSites:
    def __init__(self, out: Path, job: Callable[[StudyConfig], work.Job]) -> None:
        self._homes, self._job = out / SITES, job
        self._struck: set[tuple[str, int]] = set()

    def home(self, name: str) -> Path:
        return self._homes / name

    def open(self, name: str, request: OpenSite) -> Party:
        from secure_fl.site.opening import Sites

        gate = Sites(self._job, self.home, simulated=True).open(name, request)
        return _UnreliableSite(gate, self._struck)


class _UnreliableSite:
    """A real site that crashes before training, or is late after it, as its `fault` says."""

    def __init__(self, gate: "Gate", struck: set[tuple[str, int]]) -> None:
        self.gate, self._struck = gate, struck
        self.journal, self.opened, self.close = gate.journal, gate.opened, gate.close

    def handle(self, step: SiteStep, parcels: Sequence[Parcel]) -> tuple[Reply, Parcel]:
        fault = self._fault(parcels) if isinstance(step, Contribute) else None
        if fault == "crash":
            raise Refusal("died", "A simulated crash.")
        reply, parcel = self.gate.handle(step, parcels)
        # Nothing sleeps, since other sites may share the worker.
        return reply.model_copy(update={"code": "late"}) if fault == "slow" else reply, parcel

    def _fault(self, parcels: Sequence[Parcel]) -> str | None:
        from secure_fl.simulation.faults import fires

        programme, name = self.gate.run.role.programme, self.gate.run.role.site
        config = cast(StudyConfig, programme.config)
        if not (site := config.site(name)).fault:
            return None
        messages = map(parse, chain.from_iterable(parcels))
        turn = programme.next_turn({each.sender: read_position(each) for each in messages})
        if turn is None or programme.kind(turn) is not UPDATE:
            return None
        # A fault that comes by chance has passed by the time the round is repeated.
        if (name, turn.round) in self._struck and site.fault.probability < 1:
            return None
        self._struck.add((name, turn.round))
        return fires(config, site, turn.round)

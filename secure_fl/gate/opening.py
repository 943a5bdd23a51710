"""Opening real sites, each from its own home."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from secure_fl.federation.host import Party
from secure_fl.federation.steps import OpenSite
from secure_fl.storage.home import site_home

if TYPE_CHECKING:
    from secure_fl.jobs.factories import Workshop


class RealSites:
    """A `SiteOpener` for real sites. By default their homes are under $SECURE_FL_HOME."""

    def __init__(
        self,
        workshop: "Workshop | None" = None,
        home: Callable[[str], Path] = site_home,
        deployment: str | None = None,
    ) -> None:
        self._workshop, self._home, self._deployment = workshop, home, deployment

    def home(self, name: str) -> Path:
        return self._home(name)

    def open(self, name: str, request: OpenSite) -> Party:
        # Imported here, so that a worker that hosts only the aggregator never loads torch.
        from secure_fl.gate.party import Site
        from secure_fl.jobs.factories import Workshop

        home, workshop = self.home(name), self._workshop or Workshop()
        return Site(name, request, home, workshop, simulated=False, deployment=self._deployment)

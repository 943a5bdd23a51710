"""A run's settings, as a site keeps them in site.json and in its journal."""

from dataclasses import dataclass

from secure_fl.config.study import StudyConfig
from secure_fl.federation.pinned import pin
from secure_fl.federation.recorder import Recorder
from secure_fl.gate.admission import with_own_paths
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy
from secure_fl.storage.site_state import read_site_state, run_hashes, write_site_state


@dataclass(frozen=True)
class Settings:
    """The gate's `StoredSettings`. `deployment` names the command that runs the site."""

    config: StudyConfig
    place: RunPlace
    simulated: bool
    deployment: str | None

    def hashes(self) -> set[str]:
        return run_hashes(self.place.folder, self.config)

    def read(self) -> StudyConfig:
        return read_site_state(self.place.folder).config

    def write(self, policy: Policy, journal: Recorder) -> None:
        config = with_own_paths(self.config, policy)
        terms = policy.model_dump(exclude={"version", "site", "data", "roster", "cohorts"})
        details = {"policy": terms, "simulated": self.simulated, "deployment": self.deployment}
        pin(journal, policy.site, self.place.run, config, policy.roster, **details)
        write_site_state(self.place, policy.site, config)

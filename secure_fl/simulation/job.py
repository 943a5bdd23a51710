"""The job of a simulated site, which has the fault that the study gives it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.jobs.output import diverted_descriptors
from secure_fl.jobs.site_job import SiteJob
from secure_fl.simulation.faulty_joint import FaultyJointLearner
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.storage.run_state import SITES
from secure_fl.training.learner import Learner


class SimulatedJob(SiteJob):
    """`own_process` says that it does not share the driver's process."""

    def __init__(self, own_process: bool = False) -> None:
        super().__init__()
        self._own_process = own_process

    def learner(self, config: StudyConfig, *arguments: Any, **settings: Any) -> Learner:
        kind = FaultyJointLearner if config.joint_steps else FaultyLearner
        return kind(config, *arguments, **settings)

    def earlier_run(self, run: str, site: str, folder: Path) -> Path:
        if not (earlier := Path(run, SITES, site)).is_dir():
            raise ConfigError(
                f"results.of_run: there is no {earlier}. In a simulation, name the --out folder of "
                "an earlier simulation with the same sites"
            )
        return earlier

    @contextlib.contextmanager
    def quietly(self, home: Path) -> Iterator[None]:
        native = diverted_descriptors(home) if self._own_process else contextlib.nullcontext()
        with native, super().quietly(home):
            yield

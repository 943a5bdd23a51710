"""A site's job in a study that has yet to be configured: it surveys the data, and has no model."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig
from secure_fl.data.measure import survey_of
from secure_fl.federation import work
from secure_fl.federation.programme import Shape
from secure_fl.federation.site_log import note
from secure_fl.jobs.gate_link import GateLink
from secure_fl.planning.report import write_survey
from secure_fl.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from secure_fl.storage.survey_warnings import write_survey_warnings

OWN_SURVEY = "survey.safetensors"
NO_MODEL = Shape(digest=hashlib.sha256(b"survey").hexdigest(), weights=0, units=0)


class Surveying:
    """`config` has this site's own path to its data."""

    def __init__(self, config: StudyConfig, site: str, home: Path, folder: Path) -> None:
        self._config, self._home, self._folder = config, home, folder
        path = folder / OWN_SURVEY
        # Kept, since a site may never give one sum two contributions, even if its data changes.
        if not path.exists():
            own = survey_of(config, config.site(site), home)
            write_checkpoint(path, Checkpoint(0, {"histograms": own}, {}))
        self._own: NDArray[np.int64] = read_checkpoint(path).arrays["histograms"]

    def handle(self, request: work.Work, gate: GateLink) -> work.Work:
        match request:
            case work.Make():
                gate.secure_sum("histograms", self._own)
                return work.Made()
            case work.Take():
                total = request.arrays["all/histograms"].astype(np.int64)
                warnings = write_survey(self._folder, total, self._own, self._config)
                write_survey_warnings(self._folder, warnings)
                for text in warnings:
                    note(self._home, f"Warning: {text}")
                return work.Taken()
        return work.Work()

"""One run's scores are pooled over one set of sites and patients, however often they are asked for.

A gate binds the attempts at one release. This binds those that follow it: after more rounds, and in
each study that names the run in `results.of_run`.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.config.text import fold, fold_id
from secure_fl.data.samples import SiteData
from secure_fl.errors import DataError
from secure_fl.files.records import Versioned, read_record, write_record

POOLED = "pooled.json"


class Coverage(Versioned):
    """What a site has pooled a run's scores over. It is kept in that run's folder."""

    release: str
    """The folder and the length of the run that last did."""
    hashes: dict[str, str]
    """Of the sites, the patients, and each column's values."""


class Repeats:
    """`scores` is the folder of the run that is reported on, and `folder` that of this run."""

    def __init__(self, config: StudyConfig, data: SiteData, folder: Path, scores: Path) -> None:
        self._path, self._release = scores / POOLED, f"{folder}, {config.rounds} round(s)"
        test, others = (
            {fold_id(origin.patient) for split in splits for origin in split.origins}
            for splits in ([data.test], [data.train, data.val])
        )
        self._hashes = {
            "other sites": _hash(config.site_names),
            "other test patients": _hash(test),
            "other training and validation patients": _hash(others),
        }
        for number, column in enumerate(config.results.subgroups if config.results else ()):
            values = (f"{key}\0{fold_id(data.subgroups[key][number])}" for key in test | others)
            self._hashes[f"other values or bands of {fold(column)!r}"] = _hash(values)

    def check(self) -> None:
        """Raise `DataError` if this release could be subtracted from an earlier one."""
        before = self._before()
        if before is None or before.release == self._release:
            return
        for what, now in self._hashes.items():
            if before.hashes.get(what, now) != now:
                raise DataError(
                    f"results: this site has already pooled the scores in {self._path.parent} with "
                    f"{what}, and the difference would show one site's or a few patients' figures. "
                    "Undo that change, or use the earlier results.json, of which each site has a "
                    "copy"
                )

    def record(self) -> None:
        """Call it before any score leaves."""
        before = self._before()
        hashes = self._hashes | (before.hashes if before else {})
        write_record(self._path, Coverage(release=self._release, hashes=hashes), mode=0o600)

    def _before(self) -> Coverage | None:
        return read_record(self._path, Coverage) if self._path.exists() else None


def _hash(items: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(sorted(items)).encode()).hexdigest()

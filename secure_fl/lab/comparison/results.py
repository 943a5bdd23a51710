"""A comparison's folder: the settings that all its runs share, and one file for each run."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from secure_fl import __version__
from secure_fl.config.hashed import hashed_settings
from secure_fl.config.migration import in_full
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.resumed import from_agreed, resumed
from secure_fl.files.records import Record, StorageError, Versioned, read_record, write_record
from secure_fl.files.versions import Format

SETTINGS = "settings.json"
RESULTS = "results"

SplitName = Literal["val", "test"]


class Settings(Versioned):
    FORMAT = Format(2, {1: lambda fields: fields | {"study": in_full(fields["study"])}})

    version: int = FORMAT.version
    release: str
    split: SplitName
    study: dict[str, Any]
    data: dict[str, str]
    """A hash of each site's preprocessed samples and their split."""
    initial_weights: str


class SiteScore(Record):
    """Dice, the mean AUC of findings, or counts by true class and then by predicted class."""

    dice: float | None = None
    auc: float | None = None
    confusion: tuple[tuple[int, ...], ...] | None = None


class Tally(Record):
    """How often `judge` accepted and rejected a candidate, by fault and by first round or later."""

    judge: str
    candidate: tuple[str, ...]
    faulty: bool
    first_round: bool
    accepted: int
    rejected: int


class Measured(Record):
    sites: dict[str, SiteScore]
    tallies: tuple[Tally, ...]
    cpu_seconds: float
    screening_share: float | None


class Result(Versioned):
    method: str
    encrypted: bool
    cohorts: tuple[tuple[str, ...], ...] | None
    scenario: str
    fault: str
    placement: str
    faulty: tuple[str, ...]
    seed: int
    work: str
    """Equal for runs that compute the same thing, whatever they are called."""
    measured: Measured

    @property
    def honest(self) -> dict[str, SiteScore]:
        return {name: s for name, s in self.measured.sites.items() if name not in self.faulty}


def check_folder(out: Path) -> None:
    """Refuse a place that holds anything but a comparison."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file. Give a folder to --out")
    visible = out.is_dir() and any(not entry.name.startswith(".") for entry in out.iterdir())
    if visible and not (out / SETTINGS).is_file():
        raise InputError(f"{out}: holds files, and no comparison. Choose another --out")


def as_compared(out: Path, config: StudyConfig) -> StudyConfig:
    """Return the study with the settings of another release's comparison in `out`, if it is one."""
    stored = read_record(out / SETTINGS, Settings) if (out / SETTINGS).is_file() else None
    if stored is None or stored.release == __version__:
        return config
    return resumed(from_agreed(stored.study), config)


def claim(out: Path, settings: Settings, *, adding: bool) -> None:
    """Start a comparison in `out`, or check that the one there has these settings.

    Another release may train otherwise, so its runs can be reported on, but not added to.
    """
    if not (out / SETTINGS).exists():
        write_record(out / SETTINGS, settings)
    stored = read_record(out / SETTINGS, Settings)
    if stored.release != settings.release:
        # Its hash may have covered how each site reads its labels.
        stored = stored.model_copy(update={"study": hashed_settings(stored.study)})
        if adding:
            raise InputError(
                f"{out}: was made by release {stored.release}, and new runs would not compare "
                "fairly with its own. Choose another --out, or name only the runs that it holds"
            )
        settings = stored.model_copy(update={"split": settings.split, "study": settings.study})
    if changes := list(_differences(stored.model_dump(), settings.model_dump())):
        more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
        raise InputError(
            f"{out}: holds a comparison made with other settings: {'; '.join(changes[:3])}{more}. "
            "Choose another --out, or change one method only: `--methods NAME:key=value`"
        )
    (out / RESULTS).mkdir(exist_ok=True)


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        short = max(len(str(old)), len(str(new))) < 40
        yield path.removeprefix("study.") + (f" was {old}, is {new}" if short else " differs")


def store(out: Path, result: Result) -> None:
    name = f"{result.method} {result.scenario} seed {result.seed}"
    readable = re.sub(r"[^\w.=]+", "-", name)[:120]
    unique = hashlib.sha256(name.encode()).hexdigest()[:8]
    write_record(out / RESULTS / f"{readable}-{unique}.json", result)


def stored_results(out: Path) -> list[Result]:
    try:
        return [read_record(path, Result) for path in sorted((out / RESULTS).glob("[!.]*.json"))]
    except StorageError as error:
        error.add_note("Or delete the file, and that run is made again.")
        raise

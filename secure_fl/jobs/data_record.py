"""Recording a run's data warnings, and noticing data that has changed since the run began."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from secure_fl.caveats import Caveat
from secure_fl.data.cases import SIDES
from secure_fl.data.layouts.patients import as_key
from secure_fl.data.layouts.split import FILE_NAME as SPLIT
from secure_fl.data.samples import SiteData
from secure_fl.federation.codes import Refusal
from secure_fl.federation.site_log import note
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import Versioned, read_record
from secure_fl.jobs.joint_training import GRADIENT
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.patient_record import (
    PatientRecord,
    Stay,
    read_patient_record,
    write_patient_record,
)

FILE_NAME = "data.json"


class DataRecord(Versioned):
    """What a run last read. It names the site's files, so it stays there."""

    images: dict[str, str]
    """As `SiteData.contents`."""
    caveats: tuple[Caveat, ...]
    """Those journalled so far. They hold for the rest of the run, since the model has seen it."""


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> dict[Caveat, list[str]]:
    """Name the images that differ. One that has only been renamed does not."""
    old, new = set(before.values()), set(now.values())
    changes: dict[Caveat, list[str]] = {
        "images_removed": [name for name in before if name not in now and before[name] not in new],
        "images_added": [name for name in now if name not in before and now[name] not in old],
        "images_changed": [name for name in now if before.get(name, now[name]) != now[name]],
    }
    return {code: names for code, names in changes.items() if names}


def _describe(code: Caveat, names: list[str], contents: Mapping[str, str]) -> str:
    sides = Counter(contents[name].rpartition("/")[2] for name in names)
    counts = ", ".join(f"{count} in {side}" for side, count in sides.items())
    return (
        f"{len(names)} image(s) were {code.removeprefix('images_')} since this run last read its "
        f"data ({counts}): {', '.join(names)}"
    )


def _present(data: SiteData) -> dict[str, Stay]:
    sides, images = {}, defaultdict(list)
    for side, split in zip(SIDES, (data.train, data.val, data.test), strict=True):
        for origin in split.origins:
            sides[key := as_key(origin.patient)] = side
            name = origin.name.encode(errors="backslashreplace").decode()
            # Blank images have no hash, and neither have a volume's later slices.
            if (digest := data.contents.get(name, "None").partition("/")[0]) != "None":
                images[key].append(digest)
    return {key: Stay(side=side, images=tuple(images[key])) for key, side in sides.items()}


def _keep_patients(folder: Path, before: PatientRecord, present: Mapping[str, Stay]) -> None:
    stored = played[-1].round if (played := read_metrics(folder)) else 0
    record = before.updated(present, stored, stored + (folder / GRADIENT).exists())
    if record != before:
        write_patient_record(folder, record)


def require_split(home: Path) -> None:
    """For a site whose ledger holds a charge, which must never make a new split."""
    if not (home / SPLIT).exists():
        raise Refusal(
            "ledger",
            f"{home / SPLIT} is lost. A new split could make training patients validation "
            "patients, whom the ledger's epsilon does not cover. Restore it.",
        )


def recorded(
    data: SiteData, home: Path, folder: Path, warn: Callable[[Caveat, int | None], None]
) -> SiteData:
    """Add the caveats of the run's past, and record everything once the data is put to use.

    Until `keep_split` nothing is stored, since the site may yet refuse the study.
    """
    path = folder / FILE_NAME
    before = read_record(path, DataRecord) if path.exists() else None
    changes = _changes(before.images, data.contents) if before else {}
    known = before.caveats if before else ()
    caveats = tuple(dict.fromkeys((*known, *data.caveats, *changes)))
    present, is_new = _present(data), not (before or read_metrics(folder))
    patients = read_patient_record(folder) or PatientRecord(patients={}, complete=is_new)

    def keep() -> None:
        data.keep_split()
        _keep_patients(folder, patients, present)
        for text in data.warnings:
            note(home, f"Warning: {text}")
        for code in data.caveats:
            if code not in known:
                warn(code, None)
        for code, names in changes.items():
            contents = {**(before.images if before else {}), **data.contents}
            note(home, f"Warning: {_describe(code, names, contents)}")
            warn(code, len(names))
        record = DataRecord(images=dict(data.contents), caveats=caveats)
        if record != before:
            write_atomically(path, record.model_dump_json(indent=1).encode(), mode=0o600)

    return replace(data, caveats=caveats, departed=patients.departed(present), keep_split=keep)

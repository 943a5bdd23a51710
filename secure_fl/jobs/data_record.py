"""Recording a run's data warnings, and noticing data that has changed since the run began."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from secure_fl.caveats import Caveat
from secure_fl.data.layouts.split import FILE_NAME as SPLIT
from secure_fl.data.samples import SiteData
from secure_fl.federation.codes import Refusal
from secure_fl.federation.site_log import note
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import Versioned, read_record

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

    def keep() -> None:
        data.keep_split()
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

    return replace(data, caveats=caveats, keep_split=keep)

"""Keeping what a run exported at each of its ends, when more rounds lead to another."""

from pathlib import Path

from pydantic import NonNegativeInt

from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.storage.site_state import GLOBAL_FOLDER, LEAKAGE_FILE

EXPORTED = "exported.json"
IN_HOUSE, IN_HOUSE_SCORES = "in-house", "evaluation-in-house.json"
_KEPT: tuple[str, ...] = (
    "model",
    GLOBAL_FOLDER,
    "evaluation.json",
    "evaluation.md",
    "evaluation-global.json",
    LEAKAGE_FILE,
)
_KEPT += (IN_HOUSE, IN_HOUSE_SCORES)


class Exported(Versioned):
    round: NonNegativeInt
    """The last round that the site had merged when it began its latest export."""


def note_export(folder: Path, round_: int) -> None:
    write_record(folder / EXPORTED, Exported(round=round_))


def set_aside(folder: Path, round_: int) -> None:
    """Before the export of `round_`, move an earlier round's into `round-N/`, replacing nothing."""
    path = folder / EXPORTED
    earlier = read_record(path, Exported).round if path.exists() else round_
    for name in _KEPT if earlier != round_ else ():
        target = folder / f"round-{earlier}" / name
        if (folder / name).exists() and not target.exists():
            target.parent.mkdir(exist_ok=True)
            (folder / name).rename(target)
    note_export(folder, round_)

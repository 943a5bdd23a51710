"""What a manifest or a folder lists, and what is wrong with it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Side = Literal["train", "val", "test"]
SIDES: tuple[Side, ...] = ("train", "val", "test")
SIDE_NAMES: dict[str, Side] = {
    **dict.fromkeys(("train", "training"), SIDES[0]),
    **dict.fromkeys(("val", "valid", "validation"), SIDES[1]),
    **dict.fromkeys(("test", "testing"), SIDES[2]),
}
MAX_CASES = 1_000_000


@dataclass(frozen=True, repr=False)
class Case:
    """One image with its label, not yet read."""

    name: str
    """The image's path from the manifest or the folder."""
    images: tuple[Path, ...]
    """One file or DICOM folder, or one for each channel."""
    label: Path | str
    """A mask, or a class as the site spells it."""
    patient: str | None = None
    side: Side | None = None


@dataclass(frozen=True, repr=False)
class Listing:
    """The cases that a site's manifest or folder lists."""

    layout: str
    cases: tuple[Case, ...]
    identified: bool = False
    """The patients come from real ids, not from file or folder names."""
    label_names: dict[int, str] = field(default_factory=dict)
    """What the data set's own description calls each mask value."""


@dataclass(repr=False)
class Findings:
    """Problems and warnings about a site's data. They name files, so they stay at the site."""

    problems: list[str] = field(default_factory=list)
    """Each one stops a study."""
    warnings: list[str] = field(default_factory=list)


def some(items: Iterable[object], most: int = 5) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")

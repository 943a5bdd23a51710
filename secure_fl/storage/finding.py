"""labels.json: a site's finding that its own labels are wrong. It names files, so it stays here."""

from pathlib import Path
from typing import Literal

from secure_fl.config.history import LABELS_DISAGREE
from secure_fl.files.records import Versioned, read_record, write_record

FINDING = "labels.json"
PICTURE = "labels.png"
CASES = "labels.csv"

Standing = Literal["aside", "private", "overruled", "resolved"]

_NEXT: dict[Standing, str] = {
    "aside": "The site sends no further update. {remedy}",
    "private": "Under differential privacy nobody else is told, and the site goes on training. "
    "Correct the data and start the site again, or end its run with `secure-fl finish`.",
    "overruled": "The site's operator has let it go on, with `secure-fl clear --labels`.",
    "resolved": "That has since been put right.",
}
_FIX_DATA = (
    "Correct the data and start the site again: it checks once more, and returns by itself. If the "
    "labels are right, run `secure-fl clear --labels` for this site."
)
_FIX_MACHINE = "Once the cause is gone, run `secure-fl clear --labels` for this site."


class Finding(Versioned):
    round: int
    kind: str
    """One of `screening.reasons.Kind`."""
    reason: str
    standing: Standing
    cases: tuple[str, ...] = ()
    """The images in the picture, worst first."""
    data: str = ""
    """A hash of the images and labels that it is about."""
    pooled: tuple[float, float, float] | None = None
    """What the other sites' figures were, for checking the data again."""

    @property
    def disagrees(self) -> bool:
        return self.standing != "resolved"

    @property
    def text(self) -> str:
        """What was found, and what the operator can do. It names no file of a patient."""
        remedy = _FIX_MACHINE if self.kind == "weights" else _FIX_DATA
        picture = f"{PICTURE} in the run's folder shows the worst cases. " * bool(self.cases)
        return f"{self.reason} {picture}{_NEXT[self.standing].format(remedy=remedy)}"

    @property
    def warning(self) -> str:
        if not self.disagrees:
            return f"What this site found in round {self.round} has been put right, and it goes on."
        return f"Warning ({LABELS_DISAGREE}, round {self.round}): {self.text}"


def read_finding(folder: Path) -> Finding | None:
    return read_record(folder / FINDING, Finding) if (folder / FINDING).exists() else None


def write_finding(folder: Path, finding: Finding) -> None:
    write_record(folder / FINDING, finding, mode=0o600)


def overrule(folder: Path) -> Finding | None:
    """Let a site that stands aside go on. Returns the finding, if one held it back."""
    finding = read_finding(folder)
    if finding is None or finding.standing != "aside":
        return None
    # No check can show that a machine has been repaired, so the operator's word settles that.
    standing = "resolved" if finding.kind == "weights" else "overruled"
    write_finding(folder, finding.model_copy(update={"standing": standing}))
    return finding

"""How a site stands apart in its study's survey. The sentences stay in the run's folder."""

from collections.abc import Sequence
from pathlib import Path

from secure_fl.config.text import visible
from secure_fl.files.atomic import write_atomically

FILE_NAME = "survey-warnings.txt"


def write_survey_warnings(folder: Path, warnings: Sequence[str]) -> None:
    if warnings:
        write_atomically(folder / FILE_NAME, "\n".join(warnings).encode(), mode=0o600)


def read_survey_warnings(folder: Path) -> list[str]:
    path = folder / FILE_NAME
    return visible(path.read_text("utf-8", "replace")).splitlines() if path.exists() else []

"""Where a run lies at a site."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from secure_fl.files.records import Record

SITE = "site.json"

RunId = Annotated[str, Field(pattern=r"^[0-9]{8}-[0-9]{6}-[0-9a-f]{8}$")]


@dataclass(frozen=True)
class RunPlace:
    """Where a site keeps what outlives runs, and what belongs to this one."""

    home: Path
    folder: Path
    run: str


class Endorsed(Record):
    """The sums that a global model is the mean of."""

    round: NonNegativeInt
    cohorts: tuple[NonNegativeInt, ...]

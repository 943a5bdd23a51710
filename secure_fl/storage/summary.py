"""summary.json: what a run achieved, as far as its sites chose to say."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from secure_fl.config.history import WARNINGS
from secure_fl.files.records import Record, Versioned, read_record, write_record

SUMMARY = "summary.json"


class SiteSummary(Record):
    """One site's result. In the file, the keys of `metrics` stand beside the others."""

    status: Literal["finished", "capped", "absent"]
    """`capped`: stopped early at its privacy budget. `absent`: has not exported its model."""
    rounds: int = 0
    """The last round that the site finished."""
    lost_rounds: int = 0
    """Rounds that its privacy ledger was charged for, and whose training never ended."""
    warnings: tuple[str, ...] = ()
    """Codes, the gravest first: `labels_disagree`, `untrained` and `ended_early`."""
    bytes_sent: int = 0
    bytes_received: int = 0
    shared_parameters: int = 0
    device: str | None = None
    epsilon: float | None = None
    """None without differential privacy, or if the site does not share metrics."""
    metrics: dict[str, JsonValue] = Field(default_factory=dict)
    """Test results, such as `dice` or `accuracy`. Empty if the site does not share metrics."""

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "metrics" in fields:
            return fields
        own = {name: value for name, value in fields.items() if name in cls.model_fields}
        return {**own, "metrics": {name: fields[name] for name in fields if name not in own}}

    @model_serializer(mode="wrap")
    def _flatten(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialise(self)
        if not self.lost_rounds:
            fields.pop("lost_rounds", None)
        return {**fields.pop("metrics", {}), **fields}


class Summary(Versioned):
    """The result of a study."""

    left_out: dict[str, Literal["absent", "dropped"]] = Field(default_factory=dict)
    """The sites that have reported no model."""
    missed_rounds: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The rounds that went on without each site."""
    rounds_completed: int
    rounds: int
    """As configured."""
    seconds: float
    """Wall time, over every start and resume."""
    synthetic: bool = False
    """Whether any site's images were generated."""
    cohorts: tuple[tuple[str, ...], ...] = ()
    sites: dict[str, SiteSummary]

    def warning_lines(self) -> Iterator[str]:
        for code, sentence in WARNINGS.items():
            rounds = {name: s.rounds for name, s in self.sites.items() if code in s.warnings}
            if sites := [f"{name} (round {n} of {self.rounds})" for name, n in rounds.items()]:
                yield f"Warning at {', '.join(sites)}: {sentence}"


def write_summary(folder: Path, summary: Summary) -> None:
    write_record(folder / SUMMARY, summary)


def read_summary(folder: Path) -> Summary:
    return read_record(folder / SUMMARY, Summary)

"""What a site must remember across epochs and restarts."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from secure_fl.errors import RunError

FAILURES_BEFORE_BAN = 2

_Counts = dict[str, Annotated[int, Field(ge=0)]]


class Strikes(BaseModel):
    """Store it after every rejected sum, before anyone can learn of the rejection."""

    model_config = ConfigDict(extra="forbid", strict=True)

    version: Literal[1] = 1
    failures: _Counts = Field(default_factory=dict)
    """Rejected sums, by the members' names: unlike an index, these survive an amendment."""
    saturated: _Counts = Field(default_factory=dict)
    """Uploads in a row that were clipped, by setting."""

    @classmethod
    def load(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError:
            raise RunError(
                "the site's record of rejected sums is damaged, or from a newer release. "
                "Restore it from a backup, or upgrade secure-fl"
            ) from None

    def dump(self) -> bytes:
        return self.model_dump_json().encode()

    def fail(self, members: Sequence[str]) -> None:
        self.failures[_key(members)] = self.failures.get(_key(members), 0) + 1

    def banned(self, members: Sequence[str]) -> bool:
        return self.failures.get(_key(members), 0) >= FAILURES_BEFORE_BAN


def _key(members: Sequence[str]) -> str:
    return "+".join(sorted(members))

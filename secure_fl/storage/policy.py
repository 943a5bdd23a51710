"""A site's own terms for taking part. Only its operator writes them; a study cannot."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from secure_fl.config.agreed import SiteName
from secure_fl.config.base import Count, Positive
from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT, Cohorts
from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import ConfigError
from secure_fl.files.records import Versioned
from secure_fl.files.versions import Format

POLICY = "policy.yaml"


class PolicyError(ConfigError):
    """The policy file is missing or wrong."""


def _is_a_hash(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("is not a hash. Copy all 64 characters that `secure-fl plan` prints")
    return text.lower()


def _is_a_key(text: str) -> str:
    return str(PublicKey.parse(text))


class Terms(Versioned):
    """The standing terms in policy.yaml. Every default is the cautious choice."""

    FORMAT = Format(error=PolicyError, remedy="Correct the file")

    site: SiteName
    smallest_cohort: Count = SMALLEST_HIDING_COHORT
    require_dp: bool = True
    epsilon_cap: Positive | None = None
    """The most that all studies together may spend. If unset, the current study's epsilon."""
    delta_cap: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    shared_noise: bool = False
    """Whether epsilon, and so the cap, may rest on the noise that other sites add."""
    each_image_is_a_patient: bool = False
    configurations: tuple[Annotated[str, AfterValidator(_is_a_hash)], ...] = ()
    model_code: tuple[str, ...] = ()
    model_weights: tuple[str, ...] = ()
    share_metrics: bool = False
    allow_absence: bool = False
    member_changes: Annotated[int, Field(ge=0)] = 4
    """How often in a run the sites in its cohort's sum may change. Leaving and returning is two."""


class Policy(Terms):
    """The terms for one study, with its data and partners: an approval's, or policy.yaml's."""

    data: Annotated[str, Field(min_length=1)]
    roster: dict[SiteName, Annotated[str, AfterValidator(_is_a_key)]]
    cohorts: Cohorts

    @field_validator("roster")
    @classmethod
    def _keys_differ(cls, roster: dict[str, str]) -> dict[str, str]:
        if len(set(roster.values())) < len(roster):
            raise ValueError("two sites have the same key. Give each its own")
        return roster

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.site not in self.roster:
            raise ValueError(f"the roster lacks {self.site!r} itself. Add its entry")
        listed = [name for cohort in self.cohorts for name in cohort]
        if sorted(listed) != sorted(self.roster) or not all(self.cohorts):
            raise ValueError("`cohorts` must list each site of `roster` exactly once")
        return self

"""What a site's gate reads of a study. The rest is for the job, and the gate only hashes it.

`StudyConfig` fits `Study`, as mypy checks, so the gate need not import the whole schema.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Protocol, Self, TypeVar

from pydantic import Field

from secure_fl.config.cohorts import Cohorts
from secure_fl.config.dp import DpConfig
from secure_fl.config.scope import Scope
from secure_fl.merge.table import MergeRule

SiteName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$")]

PHANTOM = "phantom:"
"""How a site's `data` begins if its images are generated."""
WITHHELD = "(at the site)"
"""A site's `data` wherever only the site itself knows it."""


class Part(Protocol):
    def model_copy(self, *, update: Mapping[str, Any]) -> Self: ...
    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


class Site(Part, Protocol):
    name: str
    data: str
    key: str | None
    dp: DpConfig | None
    layout: Any

    @property
    def trains(self) -> bool: ...
    @property
    def tests(self) -> bool: ...


class Model(Part, Protocol):
    weights: str | None


class Training(Part, Protocol):
    steps: int | None
    fewest_steps: int | None
    epochs: float | None
    batch_size: int
    learning_rate: float
    optimiser: Any
    schedule: Any
    keep: Any
    metrics: Any


class Fca(Protocol):
    warmup_rounds: int
    max_local_share: float


class Quantisation(Protocol):
    weights: float
    moments: float


class Study(Part, Protocol):
    task: Any
    classes: tuple[str, ...]
    regions: Any
    rounds: int
    allow_peer_visibility: bool
    absence: Any
    global_model: bool
    dp: DpConfig | None
    rehearsal: bool

    @property
    def training(self) -> Training: ...
    @property
    def fca(self) -> Fca: ...
    @property
    def quantisation(self) -> Quantisation: ...
    @property
    def model(self) -> Model: ...
    @property
    def sites(self) -> Sequence[Site]: ...
    @property
    def site_names(self) -> tuple[str, ...]: ...
    @property
    def cohort_members(self) -> Cohorts: ...
    @property
    def summed_cohorts(self) -> Cohorts: ...
    @property
    def merge_rule(self) -> MergeRule: ...
    @property
    def joint_steps(self) -> bool: ...
    @property
    def shares_noise(self) -> bool: ...
    @property
    def uploads_moments(self) -> bool: ...
    @property
    def scope(self) -> Scope | None: ...
    @property
    def code(self) -> tuple[str, ...]: ...
    @property
    def needs_survey(self) -> bool: ...
    @property
    def surveys(self) -> bool: ...
    @property
    def pools_opinions(self) -> bool: ...
    def site(self, name: str) -> Site: ...
    def cohort_of(self, name: str) -> tuple[str, ...]: ...
    def dp_at(self, name: str) -> DpConfig | None: ...
    def dp_for(self, name: str) -> DpConfig | None: ...
    def dp_charged(self, name: str) -> DpConfig | None: ...
    def agreed(self) -> dict[str, Any]: ...
    def digest(self) -> bytes: ...


AnyStudy = TypeVar("AnyStudy", bound=Study)

"""The journal entries that say under which terms, and with whom, a party takes part."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from secure_fl import __version__
from secure_fl.config.agreed import SiteName
from secure_fl.config.base import Positive
from secure_fl.config.cohorts import Cohorts
from secure_fl.config.rehearsal import approved_as
from secure_fl.config.study import StudyConfig
from secure_fl.federation.amendment import roster_change, without_paths
from secure_fl.federation.events import Delta, Line, Members
from secure_fl.federation.recorder import Recorder
from secure_fl.files.records import StorageError
from secure_fl.protocol.wire import VERSION as WIRE_VERSION
from secure_fl.storage.chain import JOURNAL
from secure_fl.storage.journal import migrated
from secure_fl.storage.place import RunId


class PolicyTerms(BaseModel):
    """A site's policy, without its data path and roster. Terms not named here are kept too."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    smallest_cohort: int
    require_dp: bool
    epsilon_cap: Positive | None
    delta_cap: Delta
    each_image_is_a_patient: bool
    configurations: tuple[str, ...]
    model_code: tuple[str, ...]
    model_weights: tuple[str, ...]
    share_metrics: bool
    allow_absence: bool = False
    shared_noise: bool = False
    member_changes: int = 0


class Pinned(Line):
    """The terms under which a party takes part. Always a journal's first line."""

    event = "pinned"
    party: SiteName
    run: RunId
    release: str
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """As the release that wrote this line computed it."""
    hashes: tuple[str, ...] = ()
    """Those that approve the run. For a rehearsal, the hash of the study itself is among them."""
    config: StudyConfig
    """Without any site's data path."""
    roster: dict[SiteName, str]
    cohorts: Cohorts
    wire: int = 1
    """The version of the protocol. Release 0.1.0 spoke version 1, and did not say so."""
    deployment: str | None = None
    """`join` or `coordinate`; None under `simulate` and `run`."""
    simulated: bool = False
    policy: PolicyTerms | None = None
    """None at the aggregator."""

    @property
    def approved(self) -> bool:
        """Whether the site's own policy lists this configuration's hash."""
        hashes = {self.digest, *self.hashes}
        return self.policy is not None and not hashes.isdisjoint(self.policy.configurations)

    def members(self, cohort: int | None) -> Members:
        """The sites of a cohort. None stands for the whole study, which votes."""
        if cohort is None:
            return self.config.site_names
        return dict(enumerate(self.config.cohort_members)).get(cohort, ())


class Amended(Line):
    event = "amendment"
    added: Members
    dropped: Members
    cohorts_before: Cohorts
    cohorts: Cohorts


def pin(
    journal: Recorder,
    party: str,
    run: str,
    config: StudyConfig,
    roster: Mapping[str, str],
    **terms: Any,
) -> None:
    """Record the study's terms if they are new, and the amendment that changed them."""
    pinned = Pinned(
        party=party,
        run=run,
        release=__version__,
        digest=config.digest().hex(),
        hashes=tuple(sorted(approved_as(config))),
        config=StudyConfig.model_validate(without_paths(config)),
        roster=dict(roster),
        cohorts=config.cohort_members,
        wire=WIRE_VERSION,
        **{name: value for name, value in terms.items() if value is not None},
    )
    before = _last_pinned(journal)
    if before and before.stored() == pinned.stored():
        return
    if before and (change := roster_change(before.config, config)):
        journal.record(
            Amended(
                added=change.added,
                dropped=change.dropped,
                cohorts_before=before.cohorts,
                cohorts=pinned.cohorts,
            )
        )
    journal.record(pinned)


def _last_pinned(journal: Recorder) -> Pinned | None:
    last = journal.last(Pinned.event)
    try:
        return Pinned.model_validate(migrated(Pinned.event, *last, JOURNAL)) if last else None
    except ValidationError:
        raise StorageError(
            f"{JOURNAL} holds a 'pinned' entry that this release cannot read. "
            "Resume with the release that began the run."
        ) from None

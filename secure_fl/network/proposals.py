"""What a site and a coordinator say to each other before a run: enrolment, and the proposal."""

import json
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, ValidationError, field_validator

from secure_fl import __version__
from secure_fl.config.base import spell
from secure_fl.config.hashed import hash_of
from secure_fl.config.limits import require_limits
from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.config.yaml import MAX_BYTES, MAX_DEPTH
from secure_fl.crypto.derive import digest, frame
from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import ConfigError
from secure_fl.federation.resumed import from_agreed
from secure_fl.files.records import Record
from secure_fl.network.bodies import Sha256

ENROL = "/v1/enrol"
PROPOSAL = "/v1/proposal"
PROOF_LABEL = "enrol/v1"
MOST_SITES = 1000
MOST_DP_SETTINGS = 32
"""To show a proposal, a site works out the noise of each, which can take seconds."""
_LONGEST_NAME = 200
_PHRASE_BYTES = 20
"""A coordinator could search for two rosters with one phrase. This makes that 2^80 tries."""

Key = Annotated[str, Field(pattern=r"^ed25519:[0-9a-f]{64}$")]
Decision = Literal["undecided", "approved", "declined", "revoked"]


class EnrolRequest(Record):
    """The invitation's key signs this request, and the site's own key signs `proof`."""

    key: Key
    proof: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]


def proven(site: str, invitation: PublicKey) -> bytes:
    """What a site signs, to show that it holds the key which it enrols."""
    return frame(PROOF_LABEL, site, invitation.raw)


class EnrolResponse(Record):
    result: Literal["enrolled", "used", "other_key", "key_taken"]


class ProposalRequest(Record):
    """All that a site tells a coordinator outside a run."""

    coordinator: Annotated[str, Field(max_length=2000)]
    """The address that the site dials, so that one coordinator cannot pass this on to another."""
    study: Sha256 | None = None
    decision: Decision = "undecided"


class Proposal(Record):
    """A study as plain data. Only an approval of its hash lets any of it take effect."""

    release: Annotated[str, Field(pattern=r"^[0-9A-Za-z.+!-]{1,40}$")]
    settings: dict[str, JsonValue]
    """All that the hash covers. A site that has not enrolled has no `key` yet."""
    reading: dict[str, JsonValue] = Field(default_factory=dict)
    """How the author expects this site's labels to be read."""

    @field_validator("settings", "reading")
    @classmethod
    def _can_be_stored(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """One that a site could store and not read again would stop all its other studies."""
        if _depth(value) > MAX_DEPTH or len(json.dumps(value, allow_nan=False)) > MAX_BYTES:
            raise ValueError("is past the limits of a study's file")
        return value

    @classmethod
    def of(cls, config: StudyConfig, site: str) -> Self:
        reading = Reading.of(config.site(site)).stated
        return cls(release=__version__, settings=config.agreed(), reading=reading)

    @property
    def study(self) -> str:
        return hash_of(self.settings).hex()

    def read(self, site: str, key: str) -> StudyConfig:
        """Return the study as `site` reads it. This opens no file, and imports nothing."""
        if self.release != __version__:
            raise ConfigError(
                f"the coordinator runs secure-fl {self.release}, and this site {__version__}. "
                "Install the same release everywhere."
            )
        try:
            config, reading = self._validated(), Reading.model_validate(self.reading)
            require_limits(config)
            _require_harmless(config)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join(filter(None, [spell(first["loc"]), first["msg"]]))
            raise _invalid(cause) from None
        except Exception as error:  # The checks were written for files, and not for a stranger.
            raise _invalid(str(error)) from None
        if site not in config.site_names or config.site(site).key != key:
            raise ConfigError(
                f"the proposed study does not list {site} with this site's key. Somebody else may "
                "have used its invitation. Tell the study's author."
            )
        return reading.applied(config, site)

    def _validated(self) -> StudyConfig:
        sites = self.settings.get("sites")
        if not isinstance(sites, list) or len(sites) > MOST_SITES:
            raise ValueError(f"`sites` is not a list of at most {MOST_SITES}")
        config = from_agreed(self.settings)
        # Or else it could set what no hash covers, or be shown as another study than is approved.
        if config.digest().hex() != self.study:
            raise ValueError("its settings are not exactly those that its hash covers")
        return config


def _require_harmless(config: StudyConfig) -> None:
    """Refuse what would make a site read a file, or work for long, merely to show the study."""
    weights = config.model.weights or ""
    # A file's local weights are hashed as `(local)`, so no author's study has such a name.
    if weights.startswith((".", "~")) or ".." in weights or len(weights.encode()) > _LONGEST_NAME:
        raise ValueError("`model.weights` is a path, which only each site itself may choose")
    if len({site.dp for site in config.sites if site.dp}) > MOST_DP_SETTINGS:
        raise ValueError(f"its sites have more than {MOST_DP_SETTINGS} different `dp` sections")


def _depth(value: JsonValue) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


def _invalid(cause: str) -> ConfigError:
    text = " ".join(cause.split())[:300].rstrip(".")
    return ConfigError(f"the proposed study is not valid: {text}. Tell its author.")


def roster_phrase(roster: Mapping[str, str]) -> str:
    """Fifteen words that stand for every site's name and key, from the word list of BIP 39."""
    from mnemonic import Mnemonic

    fields = [part for site in sorted(roster) for part in (site, roster[site])]
    return Mnemonic("english").to_mnemonic(digest("phrase/v1", *fields)[:_PHRASE_BYTES])

"""A site's own terms for taking part. Only its operator writes them; a job cannot."""

from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, ValidationError, field_validator, model_validator

from secure_fl.config.base import Count, Positive
from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT, Cohorts
from secure_fl.config.study import SiteName
from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import ConfigError
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import Versioned
from secure_fl.files.versions import Format

POLICY = "policy.yaml"
_LARGEST_FILE = 2**20

_TEMPLATE = """\
# The terms on which {name} takes part. A job that asks for more is refused.
version: 1
site: "{name}"

# This site's manifest or folder, relative to this file. A job cannot choose other data.
data: null

# Every site's public key, from `secure-fl keygen`. Confirm each with its owner.
roster:
  "{name}": {key}

# The cohorts, in the order in which `secure-fl plan` lists them.
cohorts:
  - ["{name}"]

# The fewest sites in this site's cohort. Below 3, peers can work out its update.
smallest_cohort: 3

require_dp: true
# The most that all studies together may spend, measured at a delta of at most delta_cap.
epsilon_cap: 8
delta_cap: 1.0e-5
# Whether DP may count each image as a patient, where the data has no patient ids.
each_image_is_a_patient: false

# Approved configurations, by the hash that `secure-fl plan` prints. Empty allows any,
# even one whose settings keep this site's cohort-mates from learning, and so from hiding it.
configurations: []
# Allowed `package.module:factory` models. The built-in backbones are always allowed.
model_code: []
# Allowed values of `model.weights`, besides each backbone's usual ones.
model_weights: []

# Whether losses, scores and epsilon may be sent to whoever runs the study.
share_metrics: false
"""


class PolicyError(ConfigError):
    """The policy file is missing or wrong."""


class Policy(Versioned):
    """Every default is the cautious choice."""

    FORMAT = Format(error=PolicyError, remedy="Correct the file")

    site: SiteName
    data: Annotated[str, Field(min_length=1)]
    roster: dict[SiteName, str]
    cohorts: Cohorts
    smallest_cohort: Count = SMALLEST_HIDING_COHORT
    require_dp: bool = True
    epsilon_cap: Positive | None = None
    """Without one, the ledger may hold no more than the epsilon of the study at hand."""
    delta_cap: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    each_image_is_a_patient: bool = False
    configurations: tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")], ...] = ()
    model_code: tuple[str, ...] = ()
    model_weights: tuple[str, ...] = ()
    share_metrics: bool = False

    @field_validator("roster")
    @classmethod
    def _holds_keys(cls, roster: dict[str, str]) -> dict[str, str]:
        keys = {name: str(PublicKey.parse(key)) for name, key in roster.items()}
        if len(set(keys.values())) < len(keys):
            raise ValueError("two sites have the same key")
        return keys

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.site not in self.roster:
            raise ValueError(f"the roster lacks {self.site!r} itself")
        listed = [name for cohort in self.cohorts for name in cohort]
        if sorted(listed) != sorted(self.roster) or not all(self.cohorts):
            raise ValueError("`cohorts` must list each site of `roster` exactly once")
        return self


class _Loader(yaml.SafeLoader):
    """YAML lets a later key replace an earlier one, which here could loosen a term unseen."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(
                problem="a key is given twice in the mapping", problem_mark=node.start_mark
            )
        return mapping


def load_policy(folder: Path) -> Policy:
    """Read the policy in a site's long-lived folder, and make its data path absolute."""
    path = folder / POLICY
    fields = _read(path)
    Policy.FORMAT.check(fields.get("version", 1), path)
    try:
        policy = Policy.model_validate(fields)
    except ValidationError as error:
        problems = [": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors()]
        raise PolicyError(f"{path}: {'; '.join(problems)}. Correct the file.") from None
    if policy.data.startswith("phantom:"):
        return policy
    try:
        data = folder / Path(policy.data).expanduser()
    except (RuntimeError, ValueError):
        raise PolicyError(f"{path}: data: its `~` names no user. Give the whole path.") from None
    return policy.model_copy(update={"data": str(data)})


def _read(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise PolicyError(f"{path}: larger than 1 MB, so not a policy. Replace it.")
        fields = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}. `secure-fl keygen` writes one.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: {error}. Correct the file.") from None
    except (LookupError, AttributeError, OverflowError):
        # PyYAML lets these through for a value that does not fit its type, as in `!!bool x`.
        raise PolicyError(f"{path}: a value does not fit its type. Correct the file.") from None
    if not isinstance(fields, dict):
        raise PolicyError(f"{path}: holds no `key: value` lines. Correct the file.")
    return fields


def write_policy(folder: Path, policy: Policy, comment: str = "") -> None:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text = yaml.dump(policy.model_dump(mode="json"), Dumper=dumper, sort_keys=False)
    write_atomically(folder / POLICY, (f"# {comment}\n{text}" if comment else text).encode())


def write_policy_template(folder: Path, name: str, key: str) -> None:
    """Leave a commented policy to fill in, unless there is a policy already."""
    if not (folder / POLICY).exists():
        write_atomically(folder / POLICY, _TEMPLATE.format(name=name, key=key).encode())

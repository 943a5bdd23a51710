"""Reading and writing policy.yaml."""

from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from secure_fl.config.agreed import PHANTOM
from secure_fl.config.conform import Converter
from secure_fl.config.dp import STARTER_CAP
from secure_fl.config.reader import list_mistakes, read_tree
from secure_fl.files.atomic import write_atomically
from secure_fl.storage.policy import POLICY, Policy, PolicyError, Terms

_T = TypeVar("_T", bound=Terms)

_TEMPLATE = """\
# The terms on which {name} takes part. A study that asks for more is refused.
# `secure-fl approve` never changes this file. It keeps each study's data, partners and exceptions
# in approvals/. Fill in `data`, `roster` and `cohorts` only to allow studies without it.
version: 1
site: "{name}"

# This site's manifest or folder, relative to this file. A study cannot choose other data.
data: null

# Every site's public key, from `secure-fl keygen`. Confirm each with its owner.
roster:
  "{name}": {key}

# The cohorts, in the order in which `secure-fl plan` lists them.
cohorts:
  - ["{name}"]

# The fewest sites in this site's cohort. Below 3, peers can work out its update.
smallest_cohort: 3

# Whether a study may go on without an absent site (`absence: continue`). The sums with and
# without a site reveal something of what sets it apart, and a coordinator can make any site look
# absent. So the sites in a sum may change only this often in a run; leaving and returning is two.
allow_absence: false
member_changes: 4

require_dp: true
# Whether a study may share its noise (`dp.noise: shared`). Its epsilon, and so the cap below, then
# holds only while few enough of the other sites work against this one.
shared_noise: false
# The most that all studies together may ever spend, measured at a delta of at most delta_cap.
# One study at this epsilon spends all of it. Try a study with --rehearse, which spends nothing.
epsilon_cap: {cap:g}
delta_cap: 1.0e-5
# Whether DP may count each image as a patient, where the data has no patient ids.
each_image_is_a_patient: false

# Approved configurations, by the hash that `secure-fl plan` prints. Until a study is approved,
# empty allows any, even one that keeps its cohort-mates from learning, and so from hiding it.
configurations: []
# The `package.module:factory` models, losses, transforms and metrics that may run here.
# `secure-fl check` prints each with a hash, which allows it only while its content is the same.
model_code: []
# Allowed values of `model.weights`, besides each backbone's usual ones.
model_weights: []

# Whether losses, scores and epsilon may be sent to whoever runs any study.
# `secure-fl approve --share-metrics` allows it for one study.
share_metrics: false
"""


def load_policy(folder: Path) -> Policy:
    """Read a policy that names data and partners itself, and make its data path absolute."""
    policy = _read(folder / POLICY, Policy)
    return policy.model_copy(update={"data": data_path(folder, policy.data)})


def load_terms(folder: Path) -> Terms:
    """Read the standing terms alone, which need neither data nor partners."""
    return _read(folder / POLICY, Terms)


def data_path(folder: Path, data: str) -> str:
    """Return the place that `data` stands for in the policy in `folder`."""
    try:
        return data if data.startswith(PHANTOM) else str(folder / Path(data).expanduser())
    except (RuntimeError, ValueError):
        raise PolicyError(
            f"{folder / POLICY}: data: its `~` names no user. Give the whole path."
        ) from None


def read_policy_draft(folder: Path) -> dict[str, Any]:
    """Return the keys that are set in a policy, which may still be incomplete."""
    tree = read_tree(folder / POLICY, PolicyError, "keygen")
    fields = dict(Converter(Policy).convert(tree, Policy))
    if str(fields.get("data")).casefold() in ("null", "~", "none", ""):
        fields.pop("data", None)
    return fields


def _read(path: Path, kind: type[_T]) -> _T:
    root = read_tree(path, PolicyError, "keygen")
    converter = Converter(Policy)
    fields = converter.convert(root, Policy)
    for key in Policy.model_fields.keys() - kind.model_fields.keys():
        fields.pop(key, None)
    if type(version := fields.get("version")) is int:
        Policy.FORMAT.check(version, path)
    if str(fields.get("data")).casefold() in ("null", "~"):
        converter.mistakes[("data",)] = "is not set. Name this site's manifest or folder"
    try:
        policy = kind.model_validate(fields)
    except ValidationError as error:
        converter.add(error)
    if converter.mistakes:
        raise PolicyError(list_mistakes(path, converter))
    return policy


def write_policy(folder: Path, policy: Policy, comment: str = "") -> None:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text = yaml.dump(policy.model_dump(mode="json"), Dumper=dumper, sort_keys=False)
    write_atomically(folder / POLICY, (f"# {comment}\n{text}" if comment else text).encode())


def write_policy_template(folder: Path, name: str, key: str) -> None:
    """Leave a commented policy to fill in, unless there is a policy already."""
    if not (folder / POLICY).exists():
        write_atomically(
            folder / POLICY, _TEMPLATE.format(name=name, key=key, cap=STARTER_CAP).encode()
        )

"""`approve`: fill in a site's policy from a study file, keeping the operator's own lines."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fl.config.exported import start_warnings
from secure_fl.config.study import PHANTOM, StudyConfig
from secure_fl.config.text import decode
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.codes import Code
from secure_fl.files.atomic import write_atomically
from secure_fl.gate.admission import broken_terms
from secure_fl.network.keys import home_of, study_keys
from secure_fl.privacy.exposure import peers_see
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import load_identity
from secure_fl.storage.pins import PIN, not_allowed, pinned
from secure_fl.storage.policy import POLICY, Policy, PolicyError
from secure_fl.storage.policy_file import load_policy, read_policy_draft

_PEERS_CAN_TELL = (
    "This study has no differential privacy at this site. A partner who holds a labelled image "
    "can test, from the sums that it receives in each round, whether this site trained on it. "
    "Encryption does not prevent that. With a few dozen training patients or fewer, expect the "
    "test to succeed; a larger site is harder to attack, but not safe. Have `dp` added to the "
    "study, unless you trust every partner with that knowledge."
)


@dataclass(frozen=True)
class PolicyUpdate:
    """What approving a study changes in a site's policy."""

    path: Path
    study: str
    """The hash that the policy will pin."""
    data: str
    roster: dict[str, str]
    replaced_keys: tuple[str, ...]
    """Sites for which the policy held another key until now."""
    loosened: dict[str, tuple[Any, Any]]
    """The terms that the study would break, each with its present and its needed value."""
    warnings: tuple[str, ...]
    """Risks that the operator accepts by approving."""
    text: str

    def write(self, loosen: bool) -> None:
        if self.loosened and not loosen:
            raise ConfigError(
                f"{self.path}: the study needs looser terms ({', '.join(self.loosened)}), so "
                "nothing was changed. Have the study changed, or agree to them with --loosen."
            )
        write_atomically(self.path, self.text.encode(), self.path.stat().st_mode & 0o777)


def propose_update(config: StudyConfig, site: str, data: str | None) -> PolicyUpdate:
    """Without `data`, the policy keeps its own, or else takes the study's entry for this site."""
    home = home_of(config, site)
    config = Enrolment(site, config, home).to_approve()
    roster, own = study_keys(config), str(load_identity(home).public)
    if roster[site] != own:
        raise ConfigError(
            f"sites: the study gives {site} another key than the one in {home}. Send this one to "
            f"whoever keeps the study file: {own}"
        )
    draft, study = read_policy_draft(home), config.digest().hex()
    filled: dict[str, Any] = {"roster": roster, "cohorts": config.cohort_members}
    if data or "data" not in draft:
        filled["data"] = _existing(data or config.site(site).data)
    text = _with_keys(decode((home / POLICY).read_bytes()), filled)
    if study not in (approved := _parsed(text, home).configurations):
        text = _with_keys(text, {"configurations": (*approved, study)})
    loosened = _loosened(config, _parsed(text, home))
    text = _with_keys(text, {key: needed for key, (_, needed) in loosened.items()})
    # Approving reads no image, so a site of any size is told.
    exposed = peers_see(config, site) and not config.dp_at(site)
    return PolicyUpdate(
        path=home / POLICY,
        study=study,
        data=_parsed(text, home).data,
        roster=roster,
        replaced_keys=_replaced_keys(draft.get("roster"), roster),
        loosened=loosened,
        warnings=(*[_PEERS_CAN_TELL] * exposed, *start_warnings(config)),
        text=text,
    )


def _replaced_keys(before: object, roster: dict[str, str]) -> tuple[str, ...]:
    held = before if isinstance(before, dict) else {}
    return tuple(name for name, key in roster.items() if str(held.get(name, key)).lower() != key)


def _existing(data: str) -> str:
    if data.startswith(PHANTOM):
        return data
    if not (path := Path(data).expanduser().absolute()).exists():
        raise InputError(f"{path} does not exist. Name this site's manifest or folder with --data.")
    return str(path)


def _loosened(config: StudyConfig, policy: Policy) -> dict[str, tuple[Any, Any]]:
    """The least that each term must give way, if the study breaks it."""
    dp = config.dp_at(policy.site)
    cohort = config.cohort_of(policy.site)
    code = not_allowed(config.code, policy.model_code)
    # A pin of code that has changed since would still refuse it.
    kept = [entry for entry in policy.model_code if entry.partition(PIN)[0] not in code]
    remedies: dict[Code, dict[str, Any]] = {
        "policy_smallest_cohort": {"smallest_cohort": len(cohort)},
        # Training without DP spends without limit, so it rules out a cap.
        "policy_require_dp": {"require_dp": False, "epsilon_cap": None},
        "policy_epsilon_cap": {"epsilon_cap": dp and dp.epsilon},
        "policy_delta_cap": {"delta_cap": dp and dp.delta},
        "policy_patients": {"each_image_is_a_patient": True},
        "policy_allow_absence": {"allow_absence": True},
        "policy_model_code": {"model_code": (*kept, *map(pinned, code))},
        "policy_model_weights": {"model_weights": (*policy.model_weights, config.model.weights)},
    }
    return {
        key: (getattr(policy, key), needed)
        for broken in broken_terms(policy.site, config, policy)
        for key, needed in remedies.get(broken, {}).items()
        if needed != getattr(policy, key)
    }


def _with_keys(text: str, values: dict[str, Any]) -> str:
    """Replace top-level keys in YAML text, or append them. Comments above them stay."""
    for key, value in values.items():
        entry = f"{key}: {_flow(value)}\n"
        if isinstance(value, dict):
            entry = "".join([f"{key}:\n", *(f"  {_flow(k)}: {v}\n" for k, v in value.items())])
        block = rf"^[\"']?{key}[\"']? *:.*\n(?:(?:(?:#.*)?\n)*[ \t-].*\n)*"
        text = text.replace("\r\n", "\n").removesuffix("\n") + "\n"
        found = re.search(block, text, re.MULTILINE | re.IGNORECASE)
        text = text[: found.start()] + entry + text[found.end() :] if found else text + entry
    return text


def _flow(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parsed(text: str, home: Path) -> Policy:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, POLICY).write_text(text, "utf-8")
        try:
            policy = load_policy(Path(folder))
        except PolicyError as error:
            raise PolicyError(str(error).replace(folder, str(home))) from None
    return policy.model_copy(update={"data": policy.data.replace(folder, str(home))})

"""`approve`: fill in a site's policy from a study file, keeping the operator's own lines."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fl.config.study import StudyConfig
from secure_fl.config.text import decode
from secure_fl.errors import ConfigError, InputError
from secure_fl.files.atomic import write_atomically
from secure_fl.network.keys import home_of, study_keys
from secure_fl.simulation.simulate import permissive_policy
from secure_fl.storage.home import load_identity
from secure_fl.storage.policy import POLICY, Policy, PolicyError, load_policy, read_policy_draft

_FILLED_IN = ("version", "site", "data", "roster", "cohorts", "configurations")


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
    roster, own = study_keys(config), str(load_identity(home).public)
    if roster[site] != own:
        raise ConfigError(
            f"sites: the study gives {site} another key than the one in {home}. Send this one to "
            f"whoever keeps the study file: {own}"
        )
    draft = read_policy_draft(home)
    needed = permissive_policy(config, config.site(site), roster)
    filled: dict[str, Any] = {"roster": roster, "cohorts": config.cohort_members}
    if data or "data" not in draft:
        filled["data"] = _existing(data or needed.data)
    text = _with_keys(decode((home / POLICY).read_bytes()), filled)
    before = _parsed(text, home)
    loosened = _loosened(before, needed)
    terms = {key: wanted for key, (_, wanted) in loosened.items()}
    terms["configurations"] = _union(before.configurations, needed.configurations)
    text = _with_keys(text, terms)
    pinned = draft.get("roster")
    pinned = pinned if isinstance(pinned, dict) else {}
    replaced = [
        name for name in roster if str(pinned.get(name, roster[name])).lower() != roster[name]
    ]
    _parsed(text, home)
    chosen = filled.get("data", draft.get("data"))
    return PolicyUpdate(
        home / POLICY, config.digest().hex(), chosen, roster, tuple(replaced), loosened, text
    )


def _existing(data: str) -> str:
    if data.startswith("phantom:"):
        return data
    if not (path := Path(data).expanduser().absolute()).exists():
        raise InputError(f"{path} does not exist. Name this site's manifest or folder with --data.")
    return str(path)


def _loosened(policy: Policy, needed: Policy) -> dict[str, tuple[Any, Any]]:
    changes = {}
    for key in Policy.model_fields:
        present = getattr(policy, key)
        if key not in _FILLED_IN and (wanted := _looser(key, present, needed)) != present:
            changes[key] = present, wanted
    return changes


def _looser(key: str, present: Any, needed: Policy) -> Any:
    """The value of a term that allows both what it did and the study."""
    wanted = getattr(needed, key)
    match key:
        case "require_dp" | "smallest_cohort":
            return min(present, wanted)
        case "epsilon_cap":
            # Training without DP spends without limit, so it rules out a cap.
            return wanted and max(present or 0, wanted)
        case "delta_cap":
            return max(present, wanted) if needed.require_dp else present
        case "each_image_is_a_patient" | "allow_absence":
            return present or wanted
    return _union(present, wanted) if isinstance(present, tuple) else present


def _union(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second))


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
            return load_policy(Path(folder))
        except PolicyError as error:
            raise PolicyError(str(error).replace(folder, str(home))) from None

"""What a site signs of its plan, so that a peer without the survey's total can rely on it."""

import json

from secure_fl.config.agreed import Study
from secure_fl.config.plan import Plan
from secure_fl.crypto.derive import digest

LABEL = "plan/v1"
_MAY_CHANGE = {
    *("image_size", "channels", "preprocessing", "model", "training", "fca"),  # By the plan.
    *("sites", "cohort_size", "cohorts", "allow_peer_visibility", "rounds", "dp"),  # By amendment.
}


def subject(config: Study, run: str, plan: Plan) -> bytes:
    """It is the same before and after the study is planned, and outlasts amendments."""
    settings = {key: value for key, value in config.agreed().items() if key not in _MAY_CHANGE}
    settings["planning"] |= {"stated": None, "plan": plan.model_dump(mode="json")}
    settings["private"] = any(map(config.dp_at, config.site_names))
    return digest(LABEL, run, json.dumps(settings, sort_keys=True))

"""A site's terms, in words for someone who has never seen policy.yaml."""

from collections.abc import Iterator, Mapping
from typing import Any

from secure_fl.audit.words import small
from secure_fl.storage.approvals import Approval
from secure_fl.storage.policy import Terms

_TITLES = {
    "require_dp": "Differential privacy",
    "epsilon_cap": "Lifetime privacy budget",
    "delta_cap": "Largest chance that the privacy bound fails",
    "smallest_cohort": "Fewest hospitals in a sum",
    "shared_noise": "Relying on other hospitals' privacy noise",
    "each_image_is_a_patient": "Counting each image as a patient",
    "allow_absence": "Going on while a hospital is absent",
    "share_metrics": "Sending this hospital's scores to the coordinator",
    "model_code": "A study's own program code",
    "model_weights": "Starting weights, besides the usual ones",
}


def standing(terms: Terms) -> Iterator[tuple[str, str]]:
    """Yield each term's title and value."""
    for key, value in terms:
        if key in _TITLES:
            yield _TITLES[key], _in_words(key, value)


def exceptions(loosened: Mapping[str, tuple[Any, Any]]) -> list[tuple[str, str, str]]:
    """Return each term's title, its standing value, and its value for one study."""
    return [
        (_TITLES.get(key, key), _in_words(key, before), _in_words(key, after))
        for key, (before, after) in loosened.items()
    ]


def granted(approval: Approval) -> list[tuple[str, str, str]]:
    """Return an approval's exceptions, as `exceptions` does."""
    terms = {key: (each.standing, each.granted) for key, each in approval.exceptions.items()}
    lists = {"model_code": approval.model_code, "model_weights": approval.model_weights}
    return exceptions(terms | {key: ((), added) for key, added in lists.items() if added})


def _in_words(key: str, value: Any) -> str:
    match key:
        case "require_dp":
            return "required" if value else "not required"
        case "epsilon_cap":
            return f"epsilon {value:g}" if value else "no limit"
        case "delta_cap":
            return f"delta {small(value)}"
    if isinstance(value, tuple):
        return ", ".join(value) or "not allowed"
    return ("not allowed", "allowed")[value] if isinstance(value, bool) else str(value)

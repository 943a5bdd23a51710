"""The fixed codes by which a party says that it cannot go on.

An exception's text may name a patient, so it never leaves a site. A code does.
"""

from typing import Literal

from secure_fl.errors import SecureFLError

Code = Literal[
    "ok",
    "died",
    "late",
    "not_open",
    "away",
    "blocked",
    "failed",
    "memory",
    "gpu_fault",
    "disk_full",
    "in_use",
    "damaged",
    "ledger",
    "protocol",
    "data",
    "config",
    "device",
    "identity",
    "wrong_key",
    "mismatch",
    "changed",
    "simulation_only",
    "policy_file",
    "policy_roster",
    "policy_smallest_cohort",
    "policy_require_dp",
    "policy_epsilon_cap",
    "policy_budget",
    "policy_delta_cap",
    "policy_patients",
    "policy_allow_absence",
    "policy_shared_noise",
    "policy_configurations",
    "policy_model_code",
    "policy_model_weights",
]

LOST: frozenset[Code] = frozenset({"died", "late", "not_open", "away", "blocked"})
"""The party said nothing, so starting it again may well be enough."""


class Refusal(SecureFLError):
    """Raised inside a party. The code leaves it; the text goes to its own log."""

    def __init__(self, code: Code, text: str = "") -> None:
        super().__init__(text)
        self.code: Code = code


class JobFailed(Refusal):
    """A job has failed, and has itself written the cause in the site's log."""

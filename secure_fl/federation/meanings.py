"""What each code means, in the words that an operator is told."""

from dataclasses import dataclass

from secure_fl.errors import ConfigError, DataError, InputError, RunError, SecureFLError
from secure_fl.federation.codes import Code


@dataclass(frozen=True)
class Meaning:
    error: type[SecureFLError]
    text: str
    """The rest of a sentence that begins with the party's name."""


def _policy(cause: str, key: str) -> Meaning:
    remedy = f"Change the study, or ask the site to change `{key}` in its policy."
    return Meaning(ConfigError, f"refuses the study: {cause}. {remedy}")


MEANINGS: dict[Code, Meaning] = {
    "died": Meaning(RunError, "died."),
    "late": Meaning(RunError, "missed its deadline. If it is only slow, raise `deadlines`."),
    "not_open": Meaning(RunError, "was lost with its worker."),
    "away": Meaning(RunError, "is not connected."),
    "blocked": Meaning(
        RunError,
        "is connected, but its call or its answer does not get through. A proxy may be refusing "
        "large bodies; `secure-fl status` at the site gives the cause.",
    ),
    "failed": Meaning(RunError, "met an unexpected error."),
    "memory": Meaning(RunError, "ran out of memory. Give it more, or lower `training.batch_size`."),
    "gpu_fault": Meaning(
        RunError,
        "met a fault on its GPU, and needs a new process. If that recurs, have the GPU checked, "
        "or set `resources.device` to `cpu`.",
    ),
    "disk_full": Meaning(RunError, "has a full disk. Free some space."),
    "in_use": Meaning(RunError, "is in use by another run. Wait for that to end."),
    "damaged": Meaning(
        RunError, "has lost its journal or checkpoint, or finds it damaged. Restore its folder."
    ),
    "ledger": Meaning(
        RunError, "cannot use its privacy ledger, which is lost, damaged, unwritable or in use."
    ),
    "protocol": Meaning(RunError, "received a message that breaks the protocol."),
    "data": Meaning(
        DataError,
        "cannot use its `data`. The reason may name patients, so it stays at the site, where "
        "`secure-fl check` lists every problem.",
    ),
    "config": Meaning(ConfigError, "cannot honour the configuration."),
    "device": Meaning(
        ConfigError,
        "has no `{device}` device. Give it one, or change `resources`; it will not fall back to "
        "the CPU.",
    ),
    "identity": Meaning(InputError, "has no usable identity. Run `secure-fl keygen` at the site."),
    "wrong_key": Meaning(
        ConfigError, "holds a key other than the one in its roster. Correct its policy or its key."
    ),
    "mismatch": Meaning(
        ConfigError,
        "differs from the other sites in its key, roster, configuration or initial weights. "
        "Compare their policies, releases and `model.weights`.",
    ),
    "changed": Meaning(
        ConfigError, "began this run under another configuration. Resume with that one."
    ),
    "simulation_only": Meaning(
        ConfigError, "refuses `fault` and `shift`, which are for simulations. Remove them."
    ),
    "policy_file": Meaning(ConfigError, "has no valid policy.yaml. Complete it at the site."),
    "policy_roster": _policy("it has pinned other sites or cohorts, or other keys", "roster"),
    "policy_smallest_cohort": _policy("its cohort is too small", "smallest_cohort"),
    "policy_require_dp": _policy("it requires `dp`", "require_dp"),
    "policy_epsilon_cap": _policy("`dp.epsilon` is above its cap", "epsilon_cap"),
    "policy_budget": _policy("what is left of its cap cannot pay for every round", "epsilon_cap"),
    "policy_delta_cap": _policy("`dp.delta` is above its cap", "delta_cap"),
    "policy_patients": _policy("it needs patient ids for DP", "each_image_is_a_patient"),
    "policy_shared_noise": _policy("it does not allow `dp.noise: shared`", "shared_noise"),
    "policy_allow_absence": _policy("it does not allow `absence: continue`", "allow_absence"),
    "policy_configurations": _policy(
        "it has not approved this configuration, as it must if its policy lists any, or if the "
        "study gives it a `layout`. An upgrade of secure-fl changes the hash, so a study that had "
        "not begun before it must be approved again",
        "configurations",
    ),
    "policy_model_code": _policy(
        "it does not list all the code that the study names, or that code has changed", "model_code"
    ),
    "policy_model_weights": _policy("it does not allow these `model.weights`", "model_weights"),
}

GPU_UNUSABLE = (
    "trains on the CPU, although its machine has a GPU: its build of PyTorch cannot use that GPU "
    "or its driver. `scripts/setup` installs a build that fits, and the site's site.log says more."
)

"""A site's check of a job against its own policy, made before it reads any data."""

from collections.abc import Set
from pathlib import Path

from secure_fl.config.agreed import AnyStudy, Study
from secure_fl.config.limits import require_limits
from secure_fl.config.rehearsal import approved_as, generated_data
from secure_fl.crypto.identity import Identity
from secure_fl.errors import ConfigError
from secure_fl.federation.codes import Code, Refusal
from secure_fl.federation.simulation_only import simulation_settings
from secure_fl.storage.pins import not_allowed
from secure_fl.storage.policy import Policy


def admit(
    config: Study, identity: Identity, policy: Policy, earlier: Set[str], simulated: bool
) -> Policy:
    """Raise a `Refusal` that names the first term broken.

    If the run was approved under one of its `earlier` hashes, the result lists today's as well.
    """
    name = policy.site
    if policy.roster[name] != str(identity.public):
        raise Refusal("wrong_key")
    if name not in config.site_names:
        raise Refusal("policy_roster")
    if not simulated and simulation_settings(config):
        raise Refusal("simulation_only")
    if not simulated and any(s.key not in (None, policy.roster.get(s.name)) for s in config.sites):
        raise Refusal("policy_roster")
    try:
        require_limits(config)
    except ConfigError as error:
        raise Refusal("config", str(error)) from None
    listed = policy.configurations
    if approved_as(config).isdisjoint(listed) and not earlier.isdisjoint(listed):
        policy = policy.model_copy(update={"configurations": (*listed, config.digest().hex())})
    if broken := broken_terms(name, config, policy):
        raise Refusal(broken[0])
    return policy


def with_own_paths(config: AnyStudy, policy: Policy) -> AnyStudy:
    """An admitted study, with the data and the weights where this site's policy says they are."""
    name = policy.site
    data = generated_data(config, name) if config.rehearsal else policy.data
    sites = [s.model_copy(update={"data": data}) if s.name == name else s for s in config.sites]
    model = config.model.model_copy(update={"weights": _own_weights(config, policy)})
    return config.model_copy(update={"sites": tuple(sites), "model": model})


def _own_weights(config: Study, policy: Policy) -> str | None:
    """Where this site keeps `model.weights`. None if there are none, or its policy lists none.

    A local path is that of whoever wrote the study, so it also stands for the one listed path that
    ends in the same name. The handshake then compares the content.
    """
    weights = config.model.weights
    if weights is None or weights in policy.model_weights:
        return weights
    listed = {Path(entry) for entry in policy.model_weights if Path(entry).is_absolute()}
    copies = [path for path in listed if path.name == Path(weights).name]
    return str(copies[0]) if Path(weights).is_absolute() and len(copies) == 1 else None


def broken_terms(name: str, config: Study, policy: Policy) -> list[Code]:
    """The codes of the terms of the policy that the job breaks."""
    return [code for code, broken in _terms(name, config, policy).items() if broken]


def _terms(name: str, config: Study, policy: Policy) -> dict[Code, bool]:
    """For each term of the policy, by its code, whether the job breaks it."""
    dp, model, cap = config.dp_charged(name), config.model, policy.epsilon_cap
    cohort = config.cohort_of(name)
    # A site that only tests sends no update, so only results can cost it anything.
    trains = config.site(name).trains and config.rounds > 0
    exact = dp is None and (trains or config.scope is not None)
    # A layout says which files and columns are read, and who is one patient.
    needs_approval = (
        bool(policy.configurations or config.scope) or config.site(name).layout is not None
    )
    return {
        "policy_smallest_cohort": trains and len(cohort) < policy.smallest_cohort,
        "policy_shared_noise": config.shares_noise and not policy.shared_noise,
        "policy_roster": list(map(set, config.cohort_members)) != list(map(set, policy.cohorts)),
        # Training without DP spends without limit, so a cap forbids it too.
        "policy_require_dp": exact and (policy.require_dp or cap is not None),
        "policy_epsilon_cap": dp is not None and cap is not None and dp.epsilon > cap,
        "policy_delta_cap": dp is not None and dp.delta > policy.delta_cap,
        "policy_patients": (
            dp is not None and dp.each_image_is_a_patient and not policy.each_image_is_a_patient
        ),
        "policy_allow_absence": config.absence == "continue" and not policy.allow_absence,
        "policy_model_code": bool(not_allowed(config.code, policy.model_code)),
        "policy_model_weights": bool(model.weights) and not _own_weights(config, policy),
        "policy_configurations": (
            needs_approval and approved_as(config).isdisjoint(policy.configurations)
        ),
    }

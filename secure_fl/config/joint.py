"""Whether a study's sites can take their DP steps together, and share the noise."""

from typing import TYPE_CHECKING

from secure_fl.config.dp import DpConfig
from secure_fl.merge.table import rule_named

if TYPE_CHECKING:
    from secure_fl.config.study import StudyConfig

MOST_JOINT_STEPS = 1000
_OF_A_STEP = {"steps", "sample_rate", "clip_norm", "learning_rate"}
_OF_THE_NOISE = {"epsilon", "delta", "noise", "colluders"}


def obstacle(config: "StudyConfig") -> str | None:
    """Why the sites cannot take joint steps; None if they can."""
    found = [site.dp or config.dp for site in config.sites if site.trains]
    every, rule = [dp for dp in found if dp], rule_named(config.merge)
    obstacles = {
        "a site trains without DP": len(every) < max(len(found), 1),
        f"`merge: {config.merge}` keeps weights at each site": rule.votes or not rule.uploads,
        "`model.local` or `model.shared` keeps weights at each site": (
            bool(config.model.local) or config.model.shared is not None
        ),
        "`gamma` or `training.proximal` is set": config.gamma < 1 or config.training.proximal > 0,
        "the sites differ in `steps`, `sample_rate`, `clip_norm` or `learning_rate`": (
            _differ(every, _OF_A_STEP)
        ),
        f"`dp.steps` is above {MOST_JOINT_STEPS}": any(d.steps > MOST_JOINT_STEPS for d in every),
        "`dp.method` is `separate`": any(dp.method == "separate" for dp in every),
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def dependent_defaults(config: "StudyConfig") -> dict[str, object]:
    """The study's settings whose defaults follow from `dp`. Stored, they outlast an amendment."""
    if not obstacle(config):
        shared = config.shares_noise and "cohort_size" not in config.model_fields_set
        return {"cohort_size": "all"} if shared else {}
    sites = (s.model_copy(update={"dp": _separate(s.dp)}) if s.dp else s for s in config.sites)
    return {"sites": tuple(sites), "dp": config.dp and _separate(config.dp)}


def _separate(dp: DpConfig) -> DpConfig:
    return dp.with_defaults(method="separate")


def check_dp(config: "StudyConfig") -> None:
    """Raise `ValueError` unless every sum will hold all the noise that the study promises."""
    every = [dp for site in config.sites if (dp := site.dp or config.dp)]
    cause, trainers = obstacle(config), len(config.sites) - len(config.testers)
    if cause and config.shares_noise:
        raise ValueError(f"dp.noise: `shared` needs joint steps, but {cause}. Use `local`")
    if cause and any(dp.method == "joint" for dp in every):
        raise ValueError(f"dp.method: cannot be `joint`, since {cause}. Use `separate`")
    if not config.shares_noise:
        if any(dp.colluders != 1 for dp in every):
            raise ValueError("dp.colluders: is for `noise: shared`. Set that, or remove this")
        return
    if _differ(every, _OF_THE_NOISE):
        raise ValueError(
            "dp.noise: with `shared`, all sites need the same `epsilon`, `delta`, `noise` and "
            "`colluders`. Remove the sites' own `dp`, or use `local`"
        )
    if every[0].colluders >= trainers:
        raise ValueError(
            f"dp.colluders: must be below the number of sites that train, which is {trainers}. "
            "Lower it, or use `noise: local`"
        )
    if len(config.summed_cohorts) > 1 or config.absence == "continue":
        raise ValueError(
            "dp.noise: with `shared`, a sum lacks noise unless every site is in it. Remove "
            "`cohort_size`, `cohorts` and `absence`, or use `local`"
        )


def _differ(every: list[DpConfig], keys: set[str]) -> bool:
    return any(getattr(dp, key) != getattr(every[0], key) for dp in every for key in keys)

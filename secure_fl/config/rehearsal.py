"""A rehearsal: the study as it is, on generated images, touching no site's data or ledger.

`rehearsal` is part of the study's hash. If it were not, a coordinator could have a site's
cohort-mates rehearse, and subtract their predictable updates from the sum.
"""

from secure_fl.config.agreed import PHANTOM, AnyStudy, Study

_FEWEST_PATIENTS = 20


def rehearsed(config: AnyStudy) -> AnyStudy:
    """Return the rehearsal of a study."""
    sites = [s.model_copy(update={"data": generated_data(config, s.name)}) for s in config.sites]
    return config.model_copy(update={"rehearsal": True, "sites": tuple(sites)})


def generated_data(config: Study, site: str) -> str:
    """Return the `data` that a site rehearses on."""
    patients = max(_FEWEST_PATIENTS, 4 * len(config.classes))
    return f"{PHANTOM}{config.site_names.index(site)}:{patients}"


def approved_as(config: Study) -> set[str]:
    """Return the hashes that approve this study. Approving a study approves its rehearsal."""
    real = [config.model_copy(update={"rehearsal": False})] if config.rehearsal else []
    return {each.digest().hex() for each in (config, *real)}

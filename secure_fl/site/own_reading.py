"""How a site reads its data in a study. No hash covers that, so the site's own records decide."""

from pathlib import Path

from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Refusal
from secure_fl.site.terms import approval_of
from secure_fl.storage.approvals import read_approvals
from secure_fl.storage.datasets import read_dataset, read_datasets
from secure_fl.storage.policy import Policy
from secure_fl.storage.site_state import begun_in


def with_own_reading(
    config: StudyConfig, policy: Policy, home: Path, folder: Path | None, *, own_copy: bool
) -> StudyConfig:
    """Return the study with the `layout`, `label_map` and `ignore_values` that hold at this site.

    `own_copy` says that the site's operator gave `config`, and not the driver of `secure-fl run`.
    Raises `Refusal` if it states a reading that the operator has not agreed to.
    """
    site, stated = policy.site, Reading.of(config.site(policy.site))
    if config.rehearsal:
        return config
    if approval := approval_of(read_approvals(home), config, folder):
        dataset = read_dataset(home, approval.dataset)
        if stated.stated not in ({}, approval.stated.stated, dataset.reading.stated):
            raise Refusal(
                "policy_configurations",
                f"The study now gives {site} another `layout`, `label_map` or `ignore_values` than "
                f"its dataset {dataset.name} has. If that is meant, approve it again at this site. "
                "No other site needs to.",
            )
        if misfit := dataset.reading.misfit(config):
            raise Refusal(
                "config",
                f"The dataset {dataset.name} does not fit this study: {misfit}. Correct it with "
                "`secure-fl dataset`.",
            )
        return dataset.reading.applied(config, site)
    if own_copy or not (policy.configurations or stated.layout):
        return config
    begun = begun_in(folder) if folder else None
    earlier = Reading.of(begun.config.site(site)) if begun else Reading()
    saved = (each.reading for each in read_datasets(home).values() if each.data == policy.data)
    if stated.stated and stated.stated not in (each.stated for each in (earlier, *saved)):
        raise Refusal(
            "policy_configurations",
            f"The study gives {site} a `layout`, `label_map` or `ignore_values`, and a hash in "
            "policy.yaml does not cover those. Run `secure-fl approve` on the study.",
        )
    return config if stated.stated else earlier.applied(config, site)

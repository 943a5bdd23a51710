"""Whether a site's training reaches its peers at all."""

from secure_fl.config.study import StudyConfig


def peers_see(config: StudyConfig, site: str) -> bool:
    """Whether other sites receive sums that hold this site's weights."""
    return config.merge_rule.uploads and config.site(site).trains and len(config.sites) > 1

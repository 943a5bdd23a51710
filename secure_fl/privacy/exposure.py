"""Whether a site's training reaches its peers at all."""

from secure_fl.config.study import StudyConfig


def peers_see(config: StudyConfig, site: str) -> bool:
    """Whether other sites receive sums that hold this site's weights."""
    trains = config.rounds > 0 and config.site(site).trains
    return config.merge_rule.uploads and trains and len(config.sites) > 1

"""How much noise the total of a sum holds."""

import math
from collections.abc import Sequence

from secure_fl.config.study import StudyConfig
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.plan import NOTHING_EARLIER, Earlier, site_plan


def own_noise(
    config: StudyConfig, site: str, kind: ReleaseKind, earlier: Earlier = NOTHING_EARLIER
) -> float:
    """The deviation of the noise that one site adds, for each unit of sensitivity."""
    plan = site_plan(config, site, None, earlier)
    release = plan.release(kind, 1) if plan else None
    return release.own_noise if release else 0.0


def total_noise(
    config: StudyConfig,
    kind: ReleaseKind,
    sites: Sequence[str] | None = None,
    earlier: Earlier = NOTHING_EARLIER,
) -> float:
    """The same for a sum over `sites`, by default all. For an extended run, give `earlier`."""
    return math.hypot(*(own_noise(config, s, kind, earlier) for s in sites or config.site_names))

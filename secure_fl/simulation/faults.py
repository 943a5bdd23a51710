"""Simulated malfunctions. They are seeded, so that every method in a comparison meets the same."""

from secure_fl.config.learning import FaultKind
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.training.seeds import seeded

_DYNAMIC: tuple[FaultKind, ...] = ("noise", "sign_flip", "random")


def fires(config: StudyConfig, site: SiteConfig, round_: int) -> FaultKind | None:
    """What goes wrong at `site` in this round; `dynamic` is resolved to one of its kinds."""
    fault = site.fault
    if fault is None or round_ < fault.start_round:
        return None
    rng = seeded(config, site, round_, "fault")
    if rng.random() >= fault.probability:
        return None
    return _DYNAMIC[rng.integers(len(_DYNAMIC))] if fault.kind == "dynamic" else fault.kind

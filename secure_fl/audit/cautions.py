"""What someone who approves a study should weigh in its settings, before the run or after."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from secure_fl.audit.disclosure import Exposure, unhidden
from secure_fl.audit.words import EVERY_SITE, count, listed, whom
from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.dp import DpConfig
from secure_fl.config.study import StudyConfig
from secure_fl.federation.simulation_only import simulation_settings
from secure_fl.privacy.guarantee import weak_hiding
from secure_fl.results.words import released

# Where a bound of e^epsilon on the odds is commonly taken to say little.
_LARGE_EPSILON = 10
_FAR_BELOW = 0.1

UNPINNED = "Any job is then run, even one made to probe the site's labels or expose its update."

ABSENCE_PRICE = (
    "Sums with and without a site reveal part of what sets it apart, and more if a dishonest "
    "coordinator times them. Its differential privacy, if it has any, still holds."
)

Cautions = Iterator[tuple[str, str]]
"""Warnings, each as a code and a text."""


def cautions(config: StudyConfig, exposures: Sequence[Exposure]) -> Cautions:
    """Yield the warnings about a study that has yet to run, besides `privacy_cautions`."""
    if texts := released(config):
        yield "results", " ".join(texts)
    if exposures and config.absence == "continue":
        yield (
            "absence",
            "Sums go on while a site is absent (`absence: continue`), and the coordinator can make "
            f"any site look absent. {ABSENCE_PRICE} Each policy must allow this, and limits how "
            "often the members change: by default, 4 times in a run.",
        )
    if idle := [name for each in exposures for name in _slow_learners(config, each.sites)]:
        yield (
            "uneven_settings",
            f"The learning rate or clipping norm of {listed(idle)} is far below a cohort-mate's. "
            "A site that hardly learns does not hide the others in a sum.",
        )
    yield from (("weak_hiding", text) for text in weak_hiding(config) if config.rounds)
    if exposures:
        yield from _robustness(config)
    if config.code:
        yield (
            "model_code",
            f"Every site will run the study's own code, {listed(config.code)}, beside "
            "its data. The hash covers the names, not the code. Review it, and pin its content "
            "in the site's policy.",
        )
    if keys := simulation_settings(config):
        yield (
            "simulation_only",
            f"Real sites will refuse this study. Only a simulation may have {listed(keys)}.",
        )


def sites_by_dp(config: StudyConfig, names: Iterable[str]) -> list[tuple[str, ...]]:
    """Group the sites in `names` that have DP by their DP settings."""
    alike: dict[DpConfig, list[str]] = {}
    for name in names:
        if name in config.site_names and (dp := config.dp_at(name)):
            alike.setdefault(dp, []).append(name)
    return list(map(tuple, alike.values()))


def privacy_cautions(
    exposures: Sequence[Exposure],
    settings: Mapping[str, DpConfig | None],
    everyone: Collection[str],
) -> Cautions:
    if seen := unhidden(exposures):
        yield (
            "peer_visibility",
            f"Another site can read the single updates of {whom(seen, everyone)}: a sum of "
            "one or two updates hides nobody from the other sites.",
        )
    if bare := [name for name, dp in settings.items() if not dp]:
        where = "any site" if whom(bare, everyone) == EVERY_SITE else listed(bare)
        yield (
            "no_dp",
            f"There is no differential privacy at {where}, so nothing limits what the models "
            "reveal about one patient.",
        )
    if weak := [name for name, dp in settings.items() if dp and dp.epsilon > _LARGE_EPSILON]:
        yield (
            "large_epsilon",
            f"The budget for epsilon is above {_LARGE_EPSILON} at {whom(weak, everyone)}, which "
            "is a very weak guarantee.",
        )
    if by_image := [name for name, dp in settings.items() if dp and dp.each_image_is_a_patient]:
        yield (
            "each_image_is_a_patient",
            f"At {whom(by_image, everyone)}, it is declared that no two images share a patient. "
            "Where two do, epsilon protects an image and not a patient.",
        )


def _slow_learners(config: StudyConfig, cohort: Sequence[str]) -> Iterator[str]:
    """Yield the members that would learn far less than a mate. Only `dp` differs by site."""
    settings = {name: config.dp_at(name) for name in cohort}
    rate = max((dp or config.training).learning_rate for dp in settings.values())
    norm = max((dp.clip_norm for dp in settings.values() if dp), default=0)
    for name, dp in settings.items():
        slow = (dp or config.training).learning_rate < _FAR_BELOW * rate
        if slow or (dp and dp.clip_norm < _FAR_BELOW * norm):
            yield name


def _robustness(config: StudyConfig) -> Cautions:
    cohorts = config.summed_cohorts
    largest, sites = max(map(len, cohorts)), sum(map(len, cohorts))
    if config.screening == "none":
        yield "no_screening", "Screening is off, so sites merge whatever a faulty site sends."
    goes_on = config.absence == "continue" and min(map(len, cohorts)) > SMALLEST_HIDING_COHORT
    if len(cohorts) == 1:
        absent = "" if goes_on else "While one site is absent, no round can finish. "
        yield (
            "cohort_cost",
            f"All {sites} sites form one cohort, which hides each best and is least robust. "
            f"{absent}One faulty site spoils the only sum, and sites that reject it are left "
            "training alone.",
        )
    elif largest > 1:
        fault = "faulty" if goes_on else "faulty or absent"
        yield (
            "cohort_cost",
            f"Cohorts hide sites at a cost in robustness. One {fault} site costs the "
            f"others its entire cohort: up to {largest} of the {sites} sites' updates. "
            f"{count(len(cohorts), 'faulty site')}, one in each cohort, can leave every site "
            "training alone.",
        )

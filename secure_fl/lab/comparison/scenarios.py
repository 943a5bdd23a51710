"""Which sites are faulty, and how, in each part of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import Literal

from secure_fl.config.learning import Fault
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.lab.comparison.methods import labelled, split_settings, validated

Placement = Literal["packed", "spread"]


@dataclass(frozen=True)
class Scenario:
    """`fault` and `placement` are empty outside a sweep."""

    faults: Mapping[str, Fault]
    fault: str = ""
    placement: str = ""

    @property
    def label(self) -> str:
        if self.fault:
            return f"{len(self.faults)} x {self.fault}, {self.placement}"
        return "the study's own faults" if self.faults else "no faults"


def with_faults(config: StudyConfig, faults: Mapping[str, Fault]) -> StudyConfig:
    sites = tuple(site.model_copy(update={"fault": faults.get(site.name)}) for site in config.sites)
    return config.model_copy(update={"sites": sites})


def failing_order(config: StudyConfig, placement: Placement) -> list[str]:
    """Sites in the order in which a sweep makes them faulty, from the last one backwards.

    It follows the study's own cohorts, so that every method meets the same faulty sites.
    """
    cohorts = [cohort[::-1] for cohort in config.cohort_members[::-1]]
    rows = cohorts if placement == "packed" else zip_longest(*cohorts)
    return [name for row in rows for name in row if name]


def parse_scenarios(
    config: StudyConfig,
    faults: Sequence[str],
    counts: Sequence[int],
    placements: Sequence[Placement],
) -> list[Scenario]:
    own = {site.name: site.fault for site in config.sites if site.fault}
    if not faults:
        if any(counts):
            raise InputError("--faulty: does not say how the sites fail. Add `--faults dynamic`")
        return [_checked(Scenario(own), config)]
    if own:
        raise InputError(
            f"--faults: site {next(iter(own))} has a `fault` in the study already. Remove either"
        )
    scenarios = []
    for text, placement, count in product(faults, placements, counts or (1,)):
        kind, settings = split_settings(text, "--faults")
        fault = validated(Fault, {**settings, "kind": kind}, f"--faults {text}")
        if not 0 <= count < len(config.sites):
            raise InputError(
                f"--faulty {count}: honest sites are scored, and the study has "
                f"{len(config.sites)} sites. Give 0 to {len(config.sites) - 1}"
            )
        faulty = dict.fromkeys(failing_order(config, placement)[:count], fault)
        swept = Scenario(faulty, labelled(kind, settings), placement)
        scenarios.append(_checked(swept, config) if count else Scenario({}))
    return list({scenario.label: scenario for scenario in scenarios}.values())


def _checked(scenario: Scenario, config: StudyConfig) -> Scenario:
    if absent := [f.kind for f in scenario.faults.values() if f.kind in ("crash", "slow")]:
        raise InputError(
            f"fault: `{absent[0]}` tests the runtime, not a method. Try `secure-fl simulate`"
        )
    if all(site.name in scenario.faults for site in config.sites if site.tests):
        raise InputError(
            "sites: all that have test patients would be faulty, but only honest ones are scored. "
            "Make fewer faulty"
        )
    return scenario

"""Loading one site's data."""

from collections import defaultdict
from pathlib import Path

from secure_fl.caveats import ABOUT_PIXELS
from secure_fl.config.rehearsal import generated_data
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import SIDES, Side
from secure_fl.data.layouts.split import keep, read_kept
from secure_fl.data.samples import SiteData, Split
from secure_fl.data.survey import Survey, refuse_problems, survey_site


def _split(survey: Survey, side: Side) -> Split:
    entries = [entry for entry in survey.entries if survey.sides[entry.key] == side]
    positions = defaultdict(list)
    for position, entry in enumerate(entries):
        positions[entry.key].append(position)
    return Split(
        tuple(entry.sample for entry in entries),
        tuple(map(tuple, positions.values())),
        tuple(entry.origin for entry in entries),
    )


def _contents(survey: Survey) -> dict[str, str]:
    # A file's name need not be valid text.
    names = (entry.origin.name.encode(errors="backslashreplace") for entry in survey.entries)
    return {
        name.decode(): f"{entry.digest}/{entry.label_digest}/{survey.sides[entry.key]}"
        for name, entry in zip(names, survey.entries, strict=True)
    }


def for_generated_images(config: StudyConfig, site: SiteConfig) -> tuple[StudyConfig, SiteConfig]:
    """Return what to load a rehearsal's images with: none of the settings that describe files."""
    kept = site.model_dump(include={"name", "role", "annotates", "shift"})
    unspaced = config.preprocessing.model_copy(update={"spacing": None})
    return (
        config.model_copy(update={"preprocessing": unspaced}),
        SiteConfig(**kept, data=generated_data(config, site.name)),
    )


def load_site(config: StudyConfig, site: SiteConfig, folder: Path | None = None) -> SiteData:
    """Read, check, split and preprocess a site's data.

    `folder` is the site's long-lived folder, where the split is kept. A `DataError` may name
    files and patients.
    """
    data = read_site(config, site, folder)
    data.keep_split()
    return data


def read_site(
    config: StudyConfig, site: SiteConfig, folder: Path | None = None, run: Path | None = None
) -> SiteData:
    """As `load_site`, but store no split until `keep_split`: the study may yet be refused.

    The prepared images outlast this process only for `run`, a run's folder, or in a lasting cache.
    """
    if config.rehearsal:
        config, site = for_generated_images(config, site)
    survey = survey_site(config, site, read_kept(folder), folder, run)
    refuse_problems(site, survey.concerns.problems)

    def keep_split() -> None:
        # A site that only tests binds no patient to a side: nothing learns from them.
        if folder is None or not site.trains:
            return
        keep(folder, survey.patients, survey.sides)

    train, val, test = (_split(survey, side) for side in SIDES)
    withheld = ABOUT_PIXELS if config.dp_for(site.name) else frozenset()
    return SiteData(
        train,
        val,
        test if site.tests else Split((), ()),
        survey.identified,
        warnings=tuple(survey.concerns.warnings),
        caveats=tuple(each for each in survey.concerns.caveats if each not in withheld),
        contents=_contents(survey),
        subgroups=survey.subgroups,
        keep_split=keep_split,
    )

"""One pass over a site's data: read every case, and note everything that is wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from secure_fl.config.agreed import WITHHELD
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.data.cases import Case, Concerns, Listing, Side, some
from secure_fl.data.labels.classes import Labels
from secure_fl.data.labels.label_clashes import ValueUse
from secure_fl.data.labels.site_labels import SiteLabels
from secure_fl.data.layouts.patients import judge_ids, key_of, settle
from secure_fl.data.layouts.recognise import Wanted, list_cases
from secure_fl.data.layouts.roles import deal_by_role, needed_sides, splits_by_lot
from secure_fl.data.layouts.split import KeptSplit, Patient, take_part
from secure_fl.data.prepare.case_reader import CaseReader
from secure_fl.data.prepare.intake import Intake, UsableCase
from secure_fl.data.prepare.phantom import Phantoms
from secure_fl.data.prepare.pipeline import Recipe
from secure_fl.data.subgroups import Subgroups, subgroups_of
from secure_fl.errors import ConfigError, DataError

_PROBLEMS_SHOWN = 10


@dataclass(repr=False)
class Survey:
    """What one site's data holds."""

    layout: str = ""
    identified: bool = False
    entries: list[UsableCase] = field(default_factory=list)
    patients: list[Patient] = field(default_factory=list)
    sides: dict[str, Side] = field(default_factory=dict)
    concerns: Concerns = field(default_factory=Concerns)
    value_use: ValueUse = field(default_factory=ValueUse)
    subgroups: Subgroups = field(default_factory=dict)


def _patients(cases: Sequence[Case], labels: SiteLabels, concerns: Concerns) -> list[Patient]:
    grouped: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        grouped[key_of(case)].append(case)
    patients = []
    for key, own in grouped.items():
        sides = {case.side: case.name for case in own}
        if len(sides) > 1:
            where = " and ".join(f"{side} ({name})" for side, name in sides.items())
            concerns.problems.append(
                f"patient {own[0].patient or own[0].name!r} is in {where}. "
                "Put all of a patient's images in one split"
            )
        patients.append(Patient(key, max(map(labels.stratum, own)), own[0].side))
    return patients


def _find_duplicates(entries: Sequence[UsableCase], concerns: Concerns) -> None:
    first: dict[str, UsableCase] = {}
    for entry in entries:
        if entry.digest is None or (other := first.setdefault(entry.digest, entry)) is entry:
            continue
        name, twin = entry.origin.name, other.origin.name
        cause = f"{name}: is listed twice" if name == twin else f"{name}: is a duplicate of {twin}"
        concerns.problems.append(f"{cause}. Remove one, so that no image counts twice")


def _judge_split(survey: Survey, config: StudyConfig, site: SiteConfig, kept: KeptSplit) -> None:
    counts = Counter(survey.sides.values())
    empty = [side for side in needed_sides(site) if not counts[side]]
    # Nobody can change sides to fill the gap, and one withdrawal must not stop a whole cohort.
    left = {kept.patients.get(key) for key in kept.withdrawn.patients} - {"train"}
    if empty and splits_by_lot(config, site):
        text = f"under DP no patient is moved to fill a side, which leaves {some(empty)} empty. "
        text += "Give every patient's side in a manifest's `split` column"
        if not counts["train"]:
            survey.concerns.problems.append(text)
            return
        survey.concerns.warn(text, None)
    elif empty and counts["train"] and left.issuperset(empty):
        lost = {"val": "merges every sum unscreened", "test": "has no test results"}
        text = " and ".join(lost[side] for side in empty)
        survey.concerns.warn(
            f"withdrawals have left {some(empty)} empty, so this site {text}", None
        )
    elif empty:
        survey.concerns.problems.append(
            f"{len(survey.sides)} patient(s) leave {some(empty)} empty. Add patients, correct "
            "the patient ids, or give a small site `role: train_only` or `role: test_only`"
        )
        return
    trained = {c for e in survey.entries if survey.sides[e.key] == "train" for c in e.classes}
    outputs = config.outputs
    own = {name for index in outputs.annotated(site.annotates) for name in outputs.members[index]}
    expected = [(i, n) for i, n in enumerate(config.classes) if n in own or not site.annotates]
    if site.trains and (absent := [name for index, name in expected if index not in trained]):
        hint = ". If this site does not outline it, list what it does in `annotates`"
        unsaid = outputs.per_pixel and not site.annotates and len(config.classes) > 2
        text = f"no usable training image shows {some(absent)}{hint * unsaid}"
        survey.concerns.warn(text, "absent_class")
    shown = {config.classes[index] for e in survey.entries for index in e.classes if index}
    if outputs.per_pixel and site.annotates and shown and not shown & own:
        survey.concerns.problems.append(
            f"the masks show {some(sorted(shown))}, and nothing that `annotates` lists. Give this "
            "site a `label_map` that names the class of each mask value"
        )


def _phantom_listing(phantoms: Phantoms, config: StudyConfig) -> Listing:
    names = [f"phantom-{phantoms.site}-{number:03}" for number in range(phantoms.patients)]
    kinds = len(config.classes) if config.task == "classification" else 1
    cases = (Case(name, (), (), config.classes[i % kinds], name) for i, name in enumerate(names))
    return Listing("synthetic phantoms", tuple(cases), identified=True)


def _listing(config: StudyConfig, site: SiteConfig, concerns: Concerns) -> Listing:
    if site.data == WITHHELD:
        raise ConfigError("data: is missing. Name this site's manifest or folder")
    labels = Labels(config.classes, site.label_map, site.ignore_values)
    wanted = Wanted(config.task, len(config.image_size), labels=labels)
    if config.results:
        wanted = replace(wanted, subgroups=config.results.subgroups)
    if site.layout:
        wanted = replace(wanted, layout=site.layout)
    return list_cases(Path(site.data), wanted, concerns)


@dataclass(frozen=True, repr=False)
class Selection:
    """The cases that a site brings to a study, before any is read."""

    listing: Listing
    cases: list[Case]
    patients: list[Patient]
    reader: CaseReader
    subgroups: Subgroups

    def with_digests(self, images: Iterable[tuple[str, str | None]]) -> list[Patient]:
        """Return the patients as the split needs them, given each image's patient and hash."""
        digests: dict[str, list[str]] = defaultdict(list)
        for key, digest in images:
            digests[key] += [digest] if digest else []
        return [replace(each, digests=tuple(digests[each.key])) for each in self.patients]


def select(config: StudyConfig, site: SiteConfig, kept: KeptSplit, concerns: Concerns) -> Selection:
    """List a site's cases. The survey and the run both start here, so they see the same."""
    phantoms = Phantoms.parse(site.data) if site.is_phantom else None
    if phantoms and site.layout:
        raise ConfigError("layout: phantoms have no files. Remove it")
    listing = _phantom_listing(phantoms, config) if phantoms else _listing(config, site, concerns)
    gone = {c.name for c in listing.cases if key_of(c) in kept.withdrawn.patients}
    listing = settle(listing, kept.patients, concerns)
    judge_ids(listing, config.dp_charged(site.name), site.trains, concerns)
    labels = SiteLabels(config, site, listing)
    patients = _patients(listing.cases, labels, concerns)
    # The withdrawn leave only now, so that nobody else changes parts.
    withdrawn = {*kept.withdrawn.patients, *(key_of(c) for c in listing.cases if c.name in gone)}
    chosen = take_part(patients, site.part or "1/1") - withdrawn
    cases = sorted((c for c in listing.cases if key_of(c) in chosen), key=lambda c: fold_id(c.name))
    reader = CaseReader(Recipe.of(config, site), labels, phantoms)
    subgroups = subgroups_of(config, site, listing.headings, cases, concerns)
    return Selection(listing, cases, [p for p in patients if p.key in chosen], reader, subgroups)


def refuse_problems(site: SiteConfig, problems: Sequence[str]) -> None:
    if problems:
        lines = [f"site {site.name}: {site.data} cannot be used:", *problems[:_PROBLEMS_SHOWN]]
        if more := problems[_PROBLEMS_SHOWN:]:
            lines.append(f"and {len(more)} more. `secure-fl check` lists every kind")
        raise DataError("\n  ".join(lines))


def _survey(
    config: StudyConfig, site: SiteConfig, kept: KeptSplit, folder: Path | None, run: Path | None
) -> Survey:
    concerns = Concerns()
    chosen = select(config, site, kept, concerns)
    listing, place = chosen.listing, (Path(site.data).absolute(), site.part)
    entries = Intake(chosen.reader, concerns).read(chosen.cases, place, folder, run)
    _find_duplicates(entries, concerns)
    patients = chosen.with_digests((entry.key, entry.digest) for entry in entries)
    sides = deal_by_role(config, site, patients, kept, concerns)
    values = chosen.reader.labels.value_use()
    survey = Survey(listing.layout, listing.identified, entries, patients, sides, concerns, values)
    survey.subgroups = chosen.subgroups
    if listing.cases or not concerns.problems:
        _judge_split(survey, config, site, kept)
    concerns.shorten()
    return survey


def survey_site(
    config: StudyConfig,
    site: SiteConfig,
    kept: KeptSplit,
    folder: Path | None,
    run: Path | None = None,
) -> Survey:
    """Read all of a site's data, through the cache of the run in `run` or a lasting one.

    What no cache takes goes into a nameless file in `folder`.
    """
    try:
        return _survey(config, site, kept, folder, run)
    except ConfigError as error:
        raise ConfigError(f"site {site.name}: {error}") from None

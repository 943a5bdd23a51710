"""The model card: what a person needs to know before using an exported model."""

from collections.abc import Sequence

from secure_fl import __version__
from secure_fl.caveat_sentences import SENTENCES
from secure_fl.config.history import History, Protection
from secure_fl.config.model import FROM_SCRATCH
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.formats.scan import by
from secure_fl.data.prepare.intensity import DEVIATIONS, PERCENTILES
from secure_fl.data.samples import SiteData
from secure_fl.export.card_results import Scores, as_text, results_section
from secure_fl.export.description import Description
from secure_fl.privacy.guarantee import shared_noise_terms
from secure_fl.privacy.plan import make_plan

_TEMPLATE = """\
# Model card: {site}

{warning}A {dims}D {task} model that secure-fl {version} trained for the site `{site}`.
It is for research: it is not a medical device, and it was tested on no other site's patients.

    secure-fl predict THIS_FOLDER IMAGE... --out DIR{trust}

{model}

## Results on the test patients

{results}

## Privacy

{privacy}

## Limits

{limits}"""

_GLOBAL_TEMPLATE = """\
# Model card: the global model

{warning}A {dims}D {task} model that secure-fl {version} trained at several sites. It is for
research, and is not a medical device. It is tailored to no site, and this card holds no site's test
results: measure it on your own patients before you use it.

    secure-fl evaluate THIS_FOLDER DATA --out DIR{trust}
    secure-fl predict THIS_FOLDER IMAGE... --out DIR{trust}

{model}

## Privacy

{privacy}
"""

_MODEL = """\
## Model

| | |
|---|---|
{outputs}
| Backbone | `{backbone}`{licence} |
| Code | {code} |
| Input | {channels}; {fit} |
| Intensity | {intensity} |
| Training | {training} |
| Rounds | {rounds} |
| Data | {data} |"""

_HISTORY = """\
### History

{origin} These studies then trained them, oldest first. Each epsilon is that study's own budget.

| Study | Last round | Sites that trained | Protection of their training patients |
|---|---|---|---|
{rows}"""

OWN_RESULTS = "evaluation.md"
"""Under DP, the file beside `model/` that holds what its card must not."""
_OWN_RESULTS = """\
# Results of `model/` at {site}

**No epsilon covers these counts and scores, so they should stay at the site.**

{patients}.

{results}
"""
_WITHHELD = (
    "They have no noise, and differential privacy would not cover them. So the site keeps them, "
    f"with its counts of patients, in `{OWN_RESULTS}` beside this folder."
)

_ORIGINS = {
    "random": "The weights began as random numbers.",
    "public": "The weights began as the backbone's usual public ones.",
    "unknown": "**The earlier history of the weights is unknown.**",
}


def _outputs(config: StudyConfig) -> str:
    classes = ", ".join(f"{index} {as_text(name)}" for index, name in enumerate(config.classes))
    regions = "; ".join(
        f"{as_text(name)} is {' and '.join(map(as_text, members))}"
        for name, members in (config.regions or {}).items()
    )
    return f"| Classes | {classes} |" + (f"\n| Regions | {regions} |" if regions else "")


def _channels(config: StudyConfig) -> str:
    names = ", ".join(map(as_text, config.channel_names or ()))
    if config.preprocessing.neighbours:
        return "3 channels: the slice before, the slice itself and the slice after"
    return f"{config.input_channels} channel(s)" + f": {names}" * bool(names)


def _fit(config: StudyConfig) -> str:
    size, spacing = by(config.image_size), config.preprocessing.spacing
    acquired = config.preprocessing.volume_axes == "acquired"
    axes = ", with thick or oblique slices along the last axis" if acquired else ", in RAS axes"
    axes *= len(config.image_size) == 3
    if not config.preprocessing.patches:
        return f"resized to {size}{axes}"
    return f"sliding windows of {size}" + (f" at {by(spacing)} mm" if spacing else "") + axes


def _intensity(config: StudyConfig) -> str:
    windows = config.preprocessing.windows
    rules = [_scaling(config, window) for window in windows]
    if len(rules) == 1:
        return rules[0]
    return "; ".join(f"channel {number}: {rule}" for number, rule in enumerate(rules, 1))


def _scaling(config: StudyConfig, window: tuple[float, float] | None) -> str:
    if window:
        return f"{window[0]:g} to {window[1]:g} becomes 0 to 1"
    if config.preprocessing.intensity == "zscore":
        return f"each image's mean less and plus {DEVIATIONS} standard deviations become 0 and 1"
    rule = "each image's percentiles {} to {} become 0 to 1".format(*PERCENTILES)
    plain = config.preprocessing.intensity == "auto" and len(config.image_size) == 2
    return f"8-bit images are divided by 255; otherwise {rule}" if plain else rule


def _privacy(config: StudyConfig, site: SiteConfig, epsilon: float | None) -> str:
    if not site.trains:
        return (
            "This site only tested: none of its patients shaped the weights. They may reveal "
            "information about the patients of any site that trained without differential privacy."
        )
    dp = config.dp_at(site.name)
    if dp is None:
        return (
            "This site trained without differential privacy. The weights may reveal information "
            "about its training patients, and about those of any other site that did the same."
        )
    spent = f"and had spent epsilon {epsilon:.2f}" if epsilon is not None else "and a budget"
    return (
        f"This site trained with patient-level differential privacy at delta {dp.delta:g}, {spent} "
        f"(the study allowed epsilon {dp.epsilon:g}). {_terms(config, site.name)}"
    )


def _terms(config: StudyConfig, site: str) -> str:
    """A run with separate steps may be from an earlier release, which used validation patients."""
    dp, plan = config.dp_at(site), make_plan(config, site) if config.shares_noise else None
    shared = ""
    if dp and plan:
        shared = (
            f"{shared_noise_terms(dp.colluders, plan.epsilon_alone)} That figure is higher if "
            "more sites once shared the noise, and each site's audit has its own. "
        )
    if config.joint_steps:
        return f"{shared}Epsilon covers the training patients, and no others shaped the weights."
    return "That covers training patients. It does not cover validation and test patients."


def _protection(protection: Protection) -> str:
    if not (dp := protection.dp):
        return "**none**"
    unit = ", for each image" * dp.each_image_is_a_patient
    shared = f", if at most {dp.colluders} site(s) colluded" if dp.colluders else ""
    return f"differential privacy: epsilon {dp.epsilon:g}, delta {dp.delta:g}{unit}{shared}"


def _with_history(privacy: str, history: History) -> str:
    """Add what this study's epsilon leaves out, and every study behind the weights."""
    *earlier, own = history.studies
    gaps = []
    if any(each.dp for each in own.protection):
        gaps.append(History(origin=history.origin, studies=tuple(earlier)).not_covered)
        if own.without_dp:
            gaps.append(
                "No epsilon covers the sites that trained without differential privacy in this "
                f"study ({', '.join(own.without_dp)}), even for a patient whom other sites share."
            )
        elif not own.dp_required:
            gaps.append(
                "The study did not require differential privacy of every site. A site that left "
                "it may be missing below, and may have trained without."
            )
    rows = (
        f"| `{study.study[:16]}` | {study.rounds.last} of {study.rounds.planned} | "
        f"{as_text(', '.join(each.sites))} | {_protection(each)} |"
        for study in history.studies
        for each in study.protection
    )
    table = _HISTORY.format(origin=_ORIGINS[history.origin], rows="\n".join(rows))
    return "\n\n".join([privacy, *(f"**{as_text(gap)}**" for gap in gaps if gap), table])


def _warning(description: Description) -> str:
    texts = description.history.studies[-1].warnings
    return "".join(f"**Warning: {text}**\n\n" for text in texts)


def _limits(config: StudyConfig, site: SiteConfig, data: SiteData) -> str:
    outputs = config.outputs
    unscored = sorted(set(outputs.annotated(None)) - set(outputs.annotated(site.annotates)))
    unlabelled = ", ".join(as_text(outputs.names[index]) for index in unscored)
    tailored = site.trains and not config.joint_steps
    limits = {
        "The model is tailored to this site.": tailored and not unscored,
        "Measure it again before using it on another scanner, protocol or population.": True,
        "Few test patients make for wide and unreliable intervals.": site.tests,
        f"Learnt only from other sites, and not tested here: {unlabelled}.": unscored,
        **dict.fromkeys((SENTENCES[caveat] for caveat in data.caveats), True),
        "The images were synthetic, so the results say nothing about real ones.": site.is_phantom,
        f"The site simulated the shift `{site.shift}`, which `predict` applies too.": site.shift,
        "The site simulated a fault. Do not use this model.": site.fault,
    }
    return "".join(f"- {text}\n" for text, applies in limits.items() if applies)


def _model_section(config: StudyConfig, description: Description, ending: str, data: str) -> str:
    code, rounds = description.code, description.history.studies[-1].rounds
    pretrained = config.model.backbone not in FROM_SCRATCH or config.model.weights
    merged = "joint steps" if config.joint_steps else f"merge `{config.merge}`"
    return _MODEL.format(
        outputs=_outputs(config),
        backbone=config.model.backbone,
        code=f"loading it runs `{code}`" if code else "none from outside secure-fl and MONAI",
        licence="; any pretrained weights in it keep their own licence" if pretrained else "",
        channels=_channels(config),
        fit=_fit(config),
        intensity=_intensity(config),
        training=f"{len(config.sites)} site(s), {merged}, screening `{config.screening}`{ending}",
        rounds=rounds.counts,
        data=data,
    )


def global_card(config: StudyConfig, description: Description, cohorts: Sequence[int]) -> str:
    """Return the global model's card in Markdown. It is the same at every site."""
    trainers = [site for cohort in config.summed_cohorts for site in cohort]
    bare = sum(config.dp_at(site) is None for site in trainers)
    privacy = (
        f"Of the {len(trainers)} sites that trained, {bare} did so without differential privacy. "
        "The weights may reveal information about their training patients."
        if bare
        else "Every site that was in the study at its end trained with patient-level differential "
        f"privacy, and its own audit gives its epsilon. {_terms(config, trainers[0])}"
    )
    generated = "; the images were generated for a rehearsal" * config.rehearsal
    round_ = description.history.studies[-1].rounds.last
    ending = f"; the mean of cohort {', '.join(map(str, cohorts))} in round {round_}"
    return _GLOBAL_TEMPLATE.format(
        dims=len(config.image_size),
        task=config.task,
        version=__version__,
        trust=" --trust-code" * bool(description.code),
        warning=_warning(description),
        model=_model_section(
            config, description, ending, f"it stayed at {len(trainers)} site(s){generated}"
        ),
        privacy=_with_history(privacy, description.history),
    )


def _counts(data: SiteData) -> str:
    train, val, test = (len(split.patients) for split in (data.train, data.val, data.test))
    gone = [data.departed.get(side, 0) for side in ("train", "val")]
    patients = f"{train + gone[0]} training, {val + gone[1]} validation and {test} test patients"
    patients += " at this site"
    if any(gone):
        patients += (
            f"; of those, {gone[0]} training and {gone[1]} validation patients were withdrawn or "
            "removed during the run, and the model keeps what it had learnt from them"
        )
    return patients


def _results(data: SiteData, evaluation: Scores | None) -> str:
    identified = data.identified and "doubtful_patient_ids" not in data.caveats
    return results_section(evaluation, identified)


def own_results(site: SiteConfig, data: SiteData, evaluation: Scores) -> str:
    """Return the counts and scores that the card leaves out under DP, in Markdown."""
    return _OWN_RESULTS.format(
        site=site.name, patients=_counts(data), results=_results(data, evaluation)
    )


def model_card(
    config: StudyConfig,
    description: Description,
    site: SiteConfig,
    data: SiteData,
    evaluation: Scores | None,
    epsilon: float | None,
) -> str:
    """Return a site's card in Markdown. It names no file or patient.

    Only without DP does it hold counts and scores. `evaluation` is None until the model is tested.
    """
    private = config.dp_for(site.name) is not None
    patients = "it stayed at this site" if private else _counts(data)
    patients += "" if data.identified else "; it had no patient ids, so file names stood in"
    kept_round = description.history.studies[-1].rounds.kept
    kept = f"; kept from round {kept_round}, the best on validation patients" * bool(kept_round)
    return _TEMPLATE.format(
        site=site.name,
        dims=len(config.image_size),
        task=config.task,
        version=__version__,
        trust=" --trust-code" * bool(description.code),
        warning=_warning(description),
        model=_model_section(config, description, kept, patients),
        results=_WITHHELD if private and evaluation and site.tests else _results(data, evaluation),
        privacy=_with_history(_privacy(config, site, epsilon), description.history),
        limits=_limits(config, site, data),
    )
